"""Noise, errors and images with a known truth."""

import cv2
import numpy as np

from tasnir_a2d2.synthetic.rig import nominal_rig, pose
from tests.support import edit_npz

NOISY = {"range_noise": 0.02, "gyro_bias": 0.003, "speed_error": 0.02, "gps_noise": 1.0, "every": 6}
BOARD = (9, 6)


def gap(one, other):
    """Degrees and metres between two (4, 4) poses."""
    step = np.linalg.inv(one) @ other
    return np.degrees(np.linalg.norm(cv2.Rodrigues(step[:3, :3])[0])), np.linalg.norm(step[:3, 3])


def keep_only_the_road(folder, truth):
    for camera in truth.written_rig.cameras:
        mount = truth.written_rig.cameras[camera].vehicle_from_camera

        def flatten(fields, mount=mount):
            heights = fields["pcloud_points"] @ mount[2, :3] + mount[2, 3]
            fields["pcloud_attr.valid"] &= heights < -0.79

        for path in folder.rglob(f"cam_{camera}/*.npz"):
            edit_npz(path, flatten)


def write_boards(folder, name, *, seed=0, count=12, scale=0.375):
    """Raw images of a board of 10 by 7 squares, by ray casting. Returns the true camera."""
    camera, rng = nominal_rig(scale).cameras[name], np.random.default_rng(seed)
    rays = nominal_rig(2 * scale).cameras[name].rays(raw=True).astype(np.float32)
    half_field = np.degrees(camera.size[0] / 2 / camera.raw_matrix[0, 0])
    folder.mkdir(exist_ok=True)
    for number in range(count):
        around = 2 * np.pi * number / count
        pitch, yaw = half_field * np.array([0.25 * np.sin(around), 0.5 * np.cos(around)])
        towards = pose((0, 0, 0), (0, pitch, yaw))
        distance = 800 / half_field * rng.uniform(0.95, 1.1)
        board = towards @ pose((distance, 0, 0), rng.uniform(-1, 1, 3) * (15, 30, 30))
        grey = cv2.resize(_board_seen(rays, board), camera.size, interpolation=cv2.INTER_AREA)
        noisy = cv2.GaussianBlur(grey, (0, 0), 0.7) + rng.normal(0, 2, grey.shape)
        cv2.imwrite(str(folder / f"{number:02d}.png"), noisy.clip(0, 255).astype(np.uint8))
    return camera


def _board_seen(rays, camera_from_board):
    inverse = np.linalg.inv(camera_from_board).astype(np.float32)
    along, origin = rays @ inverse[:3, :3].T, inverse[:3, 3]
    reach = -origin[0] / along[..., 0]
    y, z = origin[1] + reach * along[..., 1] + 5, origin[2] + reach * along[..., 2] + 3.5
    squares = (reach > 0) & (y > 0) & (y < 10) & (z > 0) & (z < 7)
    return np.where(squares & ((np.floor(y) + np.floor(z)) % 2 == 0), 30, 220).astype(np.float32)
