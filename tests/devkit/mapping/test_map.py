import json
import shutil

import numpy as np
import pytest

pytest.importorskip("small_gicp", reason="needs the mapping extra")

import tasnir_a2d2 as ta
from devkit.mapping import icp
from devkit.mapping.icp import register
from devkit.mapping.voxels import VoxelMap
from tasnir_a2d2.synthetic import write_drive
from tasnir_a2d2.synthetic.rig import pose
from tests.devkit.mapping.scenes import NOISY, gap, keep_only_the_road
from tests.support import edit_npz

BAD_BUS = NOISY | {"gyro_bias": 0.02, "speed_error": 0.05, "gps_noise": 5.0}


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    folder = tmp_path_factory.mktemp("town")
    return write_drive(folder, seconds=3, seed=2, scale=0.06, lidar_density=0.1, **BAD_BUS)


@pytest.fixture(scope="module")
def result(truth, tmp_path_factory):
    return ta.map(ta.open(truth.folder), tmp_path_factory.mktemp("map"))


def from_start(matrices):
    return np.linalg.inv(matrices[0]) @ matrices


def test_drift_is_less_than_that_of_the_bus_and_of_kiss_icp(truth, result):
    pytest.importorskip("kiss_icp")
    files = pytest.importorskip("evo.tools.file_interface")
    from benchmarks.mapping import drift, kiss_icp_poses

    drive, times = ta.open(truth.folder).drive(), result.trajectory.timestamps_us
    tum = files.read_tum_trajectory_file(result.folder / "trajectory.tum")
    kitti = files.read_kitti_poses_file(result.folder / "trajectory.kitti")
    assert np.allclose(tum.poses_se3, kitti.poses_se3, atol=1e-6)
    ours, bus, peer = (
        max(drift(truth.world_from_vehicle(times), poses).values())
        for poses in (tum.poses_se3, drive.poses().matrices_at(times), kiss_icp_poses(drive, times))
    )
    assert ours < 0.5 < bus
    assert ours < peer


def test_the_map_lies_on_the_true_surfaces_in_the_images_colours(truth, result):
    start = result.trajectory.timestamps_us[0]
    to_truth = truth.world_from_vehicle(start) @ result.trajectory.at(start).inverse().matrix
    xyz = icp.moved(result.xyz, to_truth)
    assert np.quantile(np.abs(truth.surface_distance(xyz[::50])), 0.9) < 0.06
    red, green, blue = result.rgb[result.seen].T.astype(int)
    leafy = (green > red + 25) & (green > blue + 25)
    on_the_road = (np.abs(xyz[result.seen, :2]).max(axis=1) < 5) & (xyz[result.seen, 2] < 0.05)
    assert leafy.mean() > 0.03
    assert on_the_road.sum() > 500
    assert leafy[on_the_road].mean() < 0.005
    assert f"element vertex {len(xyz)}\n".encode() in (result.folder / "map.ply").read_bytes()


def test_the_trajectory_serves_the_drive(truth, result):
    drive = ta.open(truth.folder).drive().with_poses(result.folder / "trajectory.tum")
    times = [drive.start_us, drive.end_us]
    step, true = from_start(drive.poses().matrices_at(times)), truth.world_from_vehicle(times)
    assert gap(step[1], from_start(true)[1])[1] < 0.06


def test_an_open_road_keeps_the_bus_estimate_and_says_so(truth, tmp_path, a2d2):
    keep_only_the_road(folder := shutil.copytree(truth.folder, tmp_path / "road"), truth)
    said = a2d2("map", folder, "-o", tmp_path / "out", "--no-color", "--end", 2).stdout
    assert "keep the bus estimate: 0.1 to 1.9 s" in said
    drive = ta.open(folder).drive()
    poses = drive.with_poses(tmp_path / "out/trajectory.tum").poses()
    bus = drive.poses().matrices_at(poses.timestamps_us)
    assert np.abs(from_start(poses.matrices) - from_start(bus)).max() < 0.02
    assert len(json.loads((tmp_path / "out/report.json").read_text())["unconstrained_us"]) == 1


def test_a_tunnel_fixes_all_but_the_way_along_it():
    rng = np.random.default_rng(0)

    def tunnel():
        xyz = rng.uniform((-30, -4, -1), (30, 4, 4), (9000, 3))
        xyz[:3000, 2], xyz[3000:6000, 1], xyz[6000:, 1] = -1, -4, 4
        return xyz + rng.normal(0, 0.01, xyz.shape)

    guess = pose((0.5, 0.2, -0.1), (1, -1, 1))
    fit = register(tunnel()[::4], icp.Surface(tunnel()), guess, np.eye(6), np.zeros(9000, bool))
    assert fit.free == 1
    assert fit.pose == pytest.approx(pose((0.5, 0, 0), (0, 0, 0)), abs=0.01)


def test_a_damaged_file_costs_only_its_sweeps(truth, tmp_path, a2d2):
    folder = shutil.copytree(truth.folder, tmp_path / "data")
    (damaged := sorted(folder.rglob("cam_front_center/*.npz"))[3]).write_bytes(b"PK")
    said = a2d2("map", folder, "-o", tmp_path / "out", "--no-color", "--end", 1.5, status=1)
    assert damaged.name in said.stderr
    assert (tmp_path / "out/map.ply").exists()


def test_files_without_reflectance_give_the_same_map_in_one_grey(truth, tmp_path):
    folder = shutil.copytree(truth.folder, tmp_path / "data")
    for path in folder.rglob("*.npz"):
        edit_npz(path, lambda fields: fields.pop("pcloud_attr.reflectance"))
    plain, whole = (ta.map(ta.open(f).select(end=1), color=False) for f in (folder, truth.folder))
    assert np.array_equal(plain.xyz, whole.xyz)
    assert len(np.unique(plain.rgb)) == 1 < len(np.unique(whole.rgb))


def test_wrong_calls(truth, result, labelled, tmp_path, a2d2):
    assert "exists already" in a2d2("map", truth.folder, "-o", result.folder, status=2).stderr
    assert "inside" in a2d2("map", truth.folder, "-o", truth.folder / "map", status=2).stderr
    assert "voxel" in a2d2("map", truth.folder, "-o", tmp_path, "--voxel", "nan", status=2).stderr
    with pytest.raises(ta.MissingError, match="needs a drive"):
        ta.map(labelled.select(scene=labelled.scenes[0]))


def test_a_voxel_keeps_its_best_point_however_often_it_is_seen():
    voxels, xyz = VoxelMap(1.0), np.mgrid[-20:20, -20:20, -5:5].reshape(3, -1).T + 0.5
    for number in range(30):
        voxels.add(xyz, number, seen=number in (7, 9), distance=30 - number)
    points = voxels.points()
    assert len(np.unique(points["xyz"], axis=0)) == len(points) == len(xyz)
    assert (points["rgb"] == 9).all()
