"""The synthetic car's cameras and lidars, placed like A2D2's, as plain matrices.

The lens models are OpenCV's, so that they are independent of the library's own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from devkit.arrays import Bools, Floats
from devkit.errors import RequestError, unknown
from tasnir_a2d2.synthetic.output import require_range

ORIGIN_HEIGHT = 0.82  # of the vehicle frame's origin above the road, in metres

# Each sensor's position in metres, and its roll, pitch and yaw in degrees, in the vehicle frame.
_LIDARS = {
    "front_center": ((1.72, 0.0, 1.12), (-11, 0.5, -90.5)),
    "front_left": ((1.71, 0.63, 1.12), (-36, 0.5, -1)),
    "front_right": ((1.71, -0.65, 1.12), (-37, -1, 179)),
    "rear_left": ((-0.43, 0.59, 1.15), (-14, -19, -0.5)),
    "rear_right": ((-0.43, -0.6, 1.12), (-16, 19, 179)),
}
_CAMERAS = {
    "front_left": ((1.71, 0.58, 0.94), (0.5, 0, 4.5)),
    "front_right": ((1.71, -0.58, 0.94), (-0.5, 0.2, -0.5)),
    "front_center": ((1.71, 0.0, 0.94), (-1.2, 0.3, 1.2)),
    "side_left": ((0.65, 0.58, 0.94), (-0.5, 12, 91)),
    "side_right": ((0.65, -0.58, 0.94), (0.7, 12, -93)),
    "rear_center": ((-0.41, 0.0, 0.94), (0, -1.3, 179.5)),
}
# (fx, fy, cx, cy) of the raw and of the undistorted image, and the distortion.
_LENSES = {
    "front_left": ((972, 971, 960, 631), (825, 824, 959, 642), (-0.04, -0.005)),
    "front_right": ((967, 965, 976, 637), (812, 811, 999, 651), (-0.055, 0.01)),
    "front_center": ((1845, 1840, 964, 680), (1690, 1785, 965, 684), (-0.26, 0)),
    "side_left": ((970, 970, 972, 640), (822, 822, 990, 655), (-0.045, 0)),
    "side_right": ((966, 966, 978, 634), (818, 818, 1004, 646), (-0.045, 0)),
    "rear_center": ((967, 969, 976, 635), (820, 822, 995, 648), (-0.05, 0.02)),
}
LIDARS = tuple(_LIDARS)
CAMERAS = tuple(_CAMERAS)

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class TrueCamera:
    """The true pose and lens of a synthetic camera. Its frame has x forward, y left and z up."""

    vehicle_from_camera: Floats  # (4, 4)
    lens: str  # "Telecam" or "Fisheye"
    raw_matrix: Floats  # (3, 3) intrinsics of the raw image
    undistorted_matrix: Floats  # (3, 3) intrinsics of the undistorted image
    distortion: Floats  # OpenCV's coefficients
    size: tuple[int, int]  # width, height

    def undistorted_pixels(self, xyz: Floats) -> tuple[Floats, Floats, Bools]:
        """Project (3, N) points of the camera's frame to columns, rows and an in-view mask."""
        (fx, _, cx), (_, fy, cy), _ = self.undistorted_matrix
        col, row = cx - fx * xyz[1] / xyz[0], cy - fy * xyz[2] / xyz[0]
        width, height = self.size
        inside = (col > -0.5) & (col < width - 0.5) & (row > -0.5) & (row < height - 0.5)
        return col, row, inside & (xyz[0] > 0)

    def rays(self, *, raw: bool) -> Floats:
        """Compute the (H, W, 3) direction of each pixel of the raw or the undistorted image."""
        rays = pinhole_rays(self.raw_matrix if raw else self.undistorted_matrix, self.size)
        if raw:
            radius, slope = self._radial_profile()
            seen = np.hypot(rays[..., 1], rays[..., 2])
            rays[..., 1:] *= np.interp(seen, radius, slope / radius)[..., None]
        return rays

    def _radial_profile(self) -> tuple[Floats, Floats]:
        """Tabulate OpenCV's distorted radius, and the undistorted one, at a focal length of 1."""
        fisheye = self.lens == "Fisheye"
        slope = np.tan(np.linspace(1e-6, 1.45 if fisheye else 0.8, 4000))
        points = np.column_stack([slope, 0 * slope, np.ones_like(slope)])[:, None]
        project = cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
        pixels = project(points, np.zeros(3), np.zeros(3), np.eye(3), self.distortion)[0]
        return np.asarray(pixels[:, 0, 0], np.float64), slope


def pinhole_rays(matrix: Floats, size: tuple[int, int]) -> Floats:
    """Compute the (H, W, 3) direction of each pixel of a pinhole camera, with x = 1 forward."""
    (fx, _, cx), (_, fy, cy), _ = matrix
    rays = np.ones((size[1], size[0], 3))
    rays[..., 1] = (cx - np.arange(size[0])) / fx
    rays[..., 2] = (cy - np.arange(size[1]))[:, None] / fy
    return rays


@dataclass(frozen=True)
class Misalignment:
    """The true pose of a sensor, relative to the pose that the calibration file gives it."""

    rotation_deg: Triple = (0, 0, 0)  # roll, pitch, yaw
    shift: Triple = (0, 0, 0)  # x, y, z in metres


@dataclass(frozen=True)
class TrueRig:
    """The cameras and lidars of the synthetic car, by name."""

    cameras: Mapping[str, TrueCamera]
    lidars: Mapping[str, Floats]  # (4, 4) vehicle_from_lidar

    def misaligned(
        self, lidars: Mapping[str, Misalignment], cameras: Mapping[str, Misalignment]
    ) -> "TrueRig":
        """Return the rig with the named sensors moved, or the same object if none is named."""
        for what, errors, names in ("lidar", lidars, LIDARS), ("camera", cameras, CAMERAS):
            for name in set(errors) - set(names):
                raise RequestError(unknown(what, name, names))
        if not lidars and not cameras:
            return self
        moved_cameras, moved_lidars = dict(self.cameras), dict(self.lidars)
        for name, error in lidars.items():
            moved_lidars[name] = self.lidars[name] @ pose(error.shift, error.rotation_deg)
        for name, error in cameras.items():
            mount = self.cameras[name].vehicle_from_camera @ pose(error.shift, error.rotation_deg)
            moved_cameras[name] = replace(self.cameras[name], vehicle_from_camera=mount)
        return TrueRig(moved_cameras, moved_lidars)

    def as_json(self) -> dict[str, Any]:
        """Return the content of A2D2's `cams_lidars.json` for this rig."""
        extent = {"x-range": [-1.0, 4.0], "y-range": [-1.25, 1.25], "z-range": [-0.75, 1.5]}
        return {
            "vehicle": {"view": view_json(np.eye(4)), "ego-dimensions": extent},
            "lidars": {name: {"view": view_json(mount)} for name, mount in self.lidars.items()},
            "cameras": {name: _camera_json(name, camera) for name, camera in self.cameras.items()},
        }


def nominal_rig(scale: float) -> TrueRig:
    """Build the rig that the calibration file describes, with images of `scale` times 1920x1208."""
    require_range("scale", scale, 0.01, 2)
    cameras = {}
    for name, (raw, undistorted, radial) in _LENSES.items():
        lens, zeros = ("Telecam", 3) if name == "front_center" else ("Fisheye", 2)
        matrices = _matrix(raw, scale), _matrix(undistorted, scale)
        size = round(1920 * scale), round(1208 * scale)
        distortion = np.pad(np.array(radial, float), (0, zeros))
        cameras[name] = TrueCamera(pose(*_CAMERAS[name]), lens, *matrices, distortion, size)
    return TrueRig(cameras, {name: pose(*mount) for name, mount in _LIDARS.items()})


def pose(position: Triple, roll_pitch_yaw_deg: Triple) -> Floats:
    """Build the (4, 4) transform that rolls about x, pitches about y, yaws about z, then shifts."""
    roll, pitch, yaw = (cv2.Rodrigues(turn)[0] for turn in np.diag(np.radians(roll_pitch_yaw_deg)))
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = yaw @ pitch @ roll, position
    return matrix


def view_json(mount: Floats) -> dict[str, list[float]]:
    """Describe a (4, 4) sensor pose as an A2D2 `view`: its origin, x axis and y axis."""
    x_axis, y_axis, _, origin = mount[:3].T.tolist()
    return {"origin": origin, "x-axis": x_axis, "y-axis": y_axis}


def _matrix(intrinsics: tuple[float, ...], scale: float) -> Floats:
    fx, fy, cx, cy = scale * (np.array(intrinsics) + np.array([0, 0, 0.5, 0.5]))
    return np.array([[fx, 0, cx - 0.5], [0, fy, cy - 0.5], [0, 0, 1]])


def _camera_json(name: str, camera: TrueCamera) -> dict[str, Any]:
    entry = {
        "tstamp_delay": 25000,
        "view": view_json(camera.vehicle_from_camera),
        "Lens": camera.lens,
        "CamMatrix": camera.undistorted_matrix.tolist(),
        "CamMatrixOriginal": camera.raw_matrix.tolist(),
        "Distortion": [camera.distortion.tolist()],
        "Resolution": list(camera.size),
    }
    if name not in ("front_left", "front_right"):  # the real file has these unused keys too
        entry["view_"] = view_json(camera.vehicle_from_camera @ pose((0, 0, 0), (0.5, 0.4, 0.2)))
    if name in ("side_left", "rear_center"):
        entry["CorrectedImagePort"] = None
    return entry
