"""The drive, read as the format describes it."""

import json

import cv2
import numpy as np
import pyproj
import pytest

from tasnir_a2d2.synthetic import CAMERAS, LIDARS, Misalignment, write_drive
from tests.support import optical


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    return write_drive(
        tmp_path_factory.mktemp("drive"), seconds=0.6, scale=0.05, lidar_density=0.05
    )


def lidar(truth, frame):
    with np.load(truth.folder / frame.path("camera_lidar", "lidar", ".npz")) as file:
        return {name.removeprefix("pcloud_").removeprefix("attr."): file[name] for name in file}


def world_points(truth, frame, points):
    mount = truth.written_rig.cameras[frame.camera].vehicle_from_camera
    pose = truth.world_from_vehicle(frame.timestamp_us) @ mount
    return points @ pose[:3, :3].T + pose[:3, 3]


def indices(truth, cloud):
    return truth.returns.find(np.array(LIDARS)[cloud["lidar_id"]], cloud["rectime"])


def bus(truth):
    path = truth.folder / "camera_lidar/20180810_150607/bus/20180810150607_bus_signals.json"
    return {name: np.array(s["values"]).T for name, s in json.loads(path.read_text()).items()}


def test_files_repeat_exactly_the_true_returns(truth):
    counts = {camera: np.zeros(len(truth.returns), int) for camera in CAMERAS}
    for frame in truth.frames.values():
        cloud = lidar(truth, frame)
        found, valid = indices(truth, cloud), cloud["valid"]
        np.testing.assert_array_equal(found >= 0, valid)
        world = world_points(truth, frame, cloud["points"])
        np.testing.assert_allclose(world[valid], truth.returns[found[valid]].xyz, atol=1e-4)
        np.add.at(counts[frame.camera], found[valid], 1)
    assert sum(counts.values()).min() >= 1
    assert np.bincount(counts["side_left"])[1:].argmax() + 1 == 6
    assert (counts["front_left"] * counts["front_center"]).any()
    assert truth.surface_distance(truth.returns.xyz).max() < 1e-4


def test_lidar_times_and_invalid_points(truth):
    frame = truth.frames["20180810_150607/front_left/90"]
    cloud = lidar(truth, frame)
    assert set(cloud["rectime"] - cloud["timestamp"]) == {37_000_000}
    delays = [lidar(truth, f)["rectime"] - f.timestamp_us for f in [*truth.frames.values()][::5]]
    delay_ms = np.concatenate(delays) / 1000
    assert (delay_ms.min(), delay_ms.max()) == pytest.approx((-124, 77), abs=0.5)
    ghosts = world_points(truth, frame, cloud["points"][~cloud["valid"]])
    assert np.median(truth.surface_distance(ghosts)) > 0.3


def test_cameras_count_and_start_on_their_own(truth):
    firsts = []
    for camera in CAMERAS:
        frames = [frame for frame in truth.frames.values() if frame.camera == camera]
        np.testing.assert_allclose(np.diff([f.timestamp_us for f in frames]), 33_333, atol=50)
        firsts.append(frames[0])
    assert len({frame.number for frame in firsts}) == 6
    assert np.ptp([frame.timestamp_us for frame in firsts]) > 100_000
    images, notes = (list(truth.folder.glob(f"*/*/camera/*/*.{end}")) for end in ("png", "json"))
    assert len(images) == len(truth.frames) == len(notes) + 2
    assert {"image_zoom", "image_png", "pcld_npz", "pcld_view"} < {
        *json.loads(notes[0].read_text())
    }


def test_images_are_undistorted(tmp_path):
    """Returns land on sky only where the image and the lidar's pixels disagree."""
    truth = write_drive(tmp_path, seconds=0.03, scale=0.2, cameras=["front_right"])
    [frame] = truth.frames.values()
    cloud, camera = lidar(truth, frame), truth.rig.cameras["front_right"]
    image = cv2.imread(str(tmp_path / frame.path("camera_lidar", "camera", ".png")))
    points = optical(cloud["points"])[:, None]
    raw = cv2.fisheye.projectPoints(
        points, np.zeros(3), np.zeros(3), camera.raw_matrix, camera.distortion
    )[0]

    def on_sky(u, v):
        blue, _, red = image[v.round().astype(int).clip(0, 241), u.round().astype(int)].T
        return np.mean(((blue > 215) & (red < 150))[cloud["valid"]])

    assert on_sky(cloud["col"], cloud["row"]) < min(0.005, on_sky(*raw[:, 0].T) / 3)


def test_the_bus_describes_the_true_motion(truth):
    signals, times = bus(truth), [frame.timestamp_us for frame in truth.frames.values()]
    assert len(signals) == 22
    assert all(t[0] < min(times) and t[-1] > max(times) for t, _ in signals.values())
    t, rate = signals["angular_velocity_omega_z"]
    first, last = truth.world_from_vehicle(t[[0, -1]])
    turned = np.degrees(cv2.Rodrigues(first[:3, :3].T @ last[:3, :3])[0].ravel()[2])
    assert np.trapezoid(rate, t / 1e6) == pytest.approx(turned, abs=0.05) and turned > 80
    (t, latitude), (_, longitude) = signals["latitude_degree"], signals["longitude_degree"]
    east_north = pyproj.Proj(proj="tmerc", lat_0=48.8075, lon_0=11.369)(longitude, latitude)
    np.testing.assert_allclose(east_north, truth.world_from_vehicle(t)[:, :2, 3].T, atol=0.002)
    assert np.diff(t).mean() == pytest.approx(200_000, rel=0.05) and np.diff(t).std() > 10_000


def test_a_right_turn_after_standing_with_faulty_sensors(tmp_path):
    faults = {"gyro_bias": 0.01, "speed_error": 0.02, "range_noise": 0.03, "stationary": 1}
    truth = write_drive(
        tmp_path, seconds=8, seed=1, every=60, images=False, lidar_density=0.05, **faults
    )
    signals, first = bus(truth), min(truth.frames.values(), key=lambda frame: frame.timestamp_us)
    assert not list(tmp_path.rglob("*.png"))
    assert (
        np.ptp(truth.world_from_vehicle(first.timestamp_us + np.array([0, 990_000])), axis=0).max()
        == 0
    )
    assert signals["angular_velocity_omega_z"][1][0] == pytest.approx(np.degrees(0.01), abs=1e-3)
    t, speed = signals["vehicle_speed"]
    np.testing.assert_allclose(speed, truth.bus(t)["vehicle_speed"] * 3.6 * 1.02, atol=1e-3)
    (t, angle), (_, sign) = (signals[f"steering_angle_calculated{end}"] for end in ("", "_sign"))
    real = angle < 614
    assert set(angle[~real]) == {614.10, 614.25} and sign[np.argmax(angle * real)] == 1
    true = truth.bus(t[real])["steering_wheel_angle"]
    np.testing.assert_allclose(np.radians(angle * (1 - 2 * sign))[real], true, atol=1e-5)
    cloud = lidar(truth, first)
    errors = world_points(truth, first, cloud["points"]) - truth.returns[indices(truth, cloud)].xyz
    assert np.sqrt((errors[cloud["valid"]] ** 2).sum(axis=1).mean()) == pytest.approx(
        0.03, rel=0.15
    )


def test_misaligned_sensors_keep_the_written_calibration(tmp_path, truth):
    moved = write_drive(
        tmp_path,
        seconds=0.03,
        scale=0.05,
        cameras=["front_center"],
        lidar_density=0.05,
        lidar_errors={"front_left": Misalignment(shift=(0.05, 0, 0))},
        camera_errors={"front_center": Misalignment(rotation_deg=(0, 0, 1))},
    )
    assert len({(f / "cams_lidars.json").read_text() for f in (tmp_path, truth.folder)}) == 1
    [frame] = moved.frames.values()
    cloud = lidar(moved, frame)
    true = moved.returns[indices(moved, cloud)[cloud["valid"]]]
    errors = np.linalg.norm(
        world_points(moved, frame, cloud["points"][cloud["valid"]]) - true.xyz, axis=1
    )
    np.testing.assert_allclose(errors, 0.05 * (true.sensor == "front_left"), atol=1e-4)
    written, real = (
        r.cameras["front_center"].vehicle_from_camera for r in (moved.written_rig, moved.rig)
    )
    turn = cv2.Rodrigues(written[:3, :3].T @ real[:3, :3])[0].ravel()
    np.testing.assert_allclose(np.degrees(turn), [0, 0, 1], atol=1e-6)


@pytest.mark.parametrize("seed", [4, 5])
def test_a_long_drive_stays_between_houses_and_hits_nothing(tmp_path, seed):
    options = {"cameras": ["side_left"], "images": False, "lidar_density": 0.01, "every": 150}
    truth = write_drive(tmp_path, seconds=45, seed=seed, **options)
    times = [frame.timestamp_us for frame in truth.frames.values()]
    poses = truth.world_from_vehicle(np.arange(times[0], times[-1], 50_000))
    outline = np.array([(x, y, 0, 1) for x in (-1, 0.5, 2, 3.8) for y in (-0.9, 0.9)])
    assert truth.surface_distance((poses @ outline.T)[:, :3].transpose(0, 2, 1)).min() > 0.2
    for time in times:
        assert truth.returns.xyz[np.abs(truth.returns.time_us - time) < 200_000, 2].max() > 4
