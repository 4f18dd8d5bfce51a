"""Maps of drives with gaps, few data or far-away coordinates."""

import shutil

import numpy as np
import pytest

pytest.importorskip("small_gicp", reason="needs the mapping extra")

import tasnir_a2d2 as ta
from tests.devkit.mapping.roads import ROADS, write_road
from tests.support import edit_npz


@pytest.fixture(scope="module")
def road(tmp_path_factory):
    folder = tmp_path_factory.mktemp("road")
    motion = write_road(folder, ROADS["walls and trunks"], seconds=4, speed=20, lidar_density=0.06)
    return folder, motion


def lidar_files(folder, start, end):
    for sample in ta.open(folder).select(start=start, end=end, has="lidar"):
        yield next(folder.rglob(f"cam_{sample.camera_name}/*{sample.frame_number:09d}.npz"))


def largest_error(result, motion):
    poses = result.trajectory
    true = motion.world_from_vehicle(poses.timestamps_us)
    ours, true = (np.linalg.inv(matrices[0]) @ matrices for matrices in (poses.matrices, true))
    return np.linalg.norm((ours - true)[:, :3, 3], axis=1).max()


def test_the_sweeps_before_a_lidar_gap_stay_in_the_map(road, tmp_path):
    folder = shutil.copytree(road[0], tmp_path / "data")
    for path in list(lidar_files(folder, 0.1, 3.5)):
        path.unlink()
    result = ta.map(ta.open(folder), color=False)
    assert (result.free[5:30] == 6).all()
    ahead = result.xyz[:, 0] - result.trajectory.positions[0, 0]
    assert (ahead < 15).sum() > 100  # the car is over 70 m on when the lidar is back


def test_empty_clouds_are_a_gap_like_missing_files(road, tmp_path):
    folder = shutil.copytree(road[0], tmp_path / "data")
    for path in list(lidar_files(folder, 1.2, 2.2)):
        edit_npz(path, lambda fields: fields.update({k: v[:0] for k, v in fields.items()}))
    assert largest_error(ta.map(ta.open(folder).select(end=3), color=False), road[1]) < 0.15
    with pytest.raises(ta.MissingError, match="no lidar returns"):
        ta.map(ta.open(folder).select(start=1.5, end=2))


def test_utm_coordinates_keep_their_precision(road, tmp_path):
    drive, shift = ta.open(road[0]).select(end=1).drive(), np.array([678_000, 5_405_000, 0])
    poses = drive.poses()
    matrices = poses.matrices.copy()
    matrices[:, :3, 3] += shift
    near = ta.map(drive.with_poses(poses), color=False)
    far = ta.map(drive.with_poses(ta.Trajectory(poses.timestamps_us, matrices)), tmp_path)
    assert far.trajectory.positions - shift == pytest.approx(near.trajectory.positions, abs=0.02)
    assert len(far.xyz) == pytest.approx(len(near.xyz), rel=0.02)
    assert (near.xyz.dtype, far.xyz.dtype) == (np.float32, np.float64)

    header, body = (tmp_path / "map.ply").read_bytes().split(b"end_header\n", 1)
    stored = np.frombuffer(body, [("xyz", "<f4", 3), ("rgb", "u1", 3)])["xyz"]
    assert np.abs(stored + far.offset - far.xyz).max() < 1e-4
    assert "[678000.0, 5405000.0, 0.0]" in str(far)
    assert b"[678000.0, 5405000.0, 0.0]" in header


@pytest.mark.parametrize(("frames", "poses"), [(1, 1), (2, 3)])
def test_one_or_two_frames_of_one_camera_give_a_map(road, frames, poses):
    result = ta.map(ta.open(road[0]).select(camera="front_center")[5 : 5 + frames])
    assert len(result.trajectory) == poses
    assert largest_error(result, road[1]) < 0.25  # the wheels alone are 0.2 m off
