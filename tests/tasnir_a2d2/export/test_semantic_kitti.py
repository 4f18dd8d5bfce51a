import shutil

import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.tasnir_a2d2.export.outputs import files_of

pykitti = pytest.importorskip("pykitti")
yaml = pytest.importorskip("yaml")


def moved(matrix, points):
    return points[:, :3] @ matrix[:3, :3].T + matrix[:3, 3]


@pytest.mark.parametrize("source", ["labelled", "real_frame"])
def test_pykitti_projects_scans_onto_their_labels(source, request, tmp_path):
    dataset = request.getfixturevalue(source).relabeled("a2d2-18")
    ta.convert(dataset, tmp_path, to="semantic-kitti")
    config = yaml.safe_load((tmp_path / "semantic-kitti.yaml").read_text())
    scans = files_of(tmp_path, ".label")
    assert len(scans) == len(dataset.select(has="lidar"))
    for key, path in scans.items():
        sample, theirs = dataset.undistorted()[key], pykitti.odometry(tmp_path, path.parts[-3])
        pixels = moved(theirs.calib.T_cam2_velo, theirs.get_velo(0)) @ theirs.calib.K_cam2.T
        expected = sample.camera.project(sample.lidar()).uv
        assert np.abs(pixels[:, :2] / pixels[:, 2:] - expected).max() < 0.01
        assert np.array_equal(theirs.get_cam2(0), sample.image())
        labels = np.fromfile(path, np.uint32)
        names = np.array([*dataset.taxonomy.names, *["unlabeled"] * 238])[sample.point_labels()]
        assert [config["labels"][number] for number in labels & 0xFFFF] == names.tolist()
        on_cars = labels >> 26 == 1
        assert on_cars.any() and set(names[on_cars]) == {dataset.taxonomy.names[4]}
    assert config["color_map"][5] == list(dataset.taxonomy.colors[4][::-1])
    assert sum(config["content"].values()) == pytest.approx(1)
    splits = {"train": [0, 2, 3], "valid": [4], "test": [1]}
    assert config["split"] == splits or source == "real_frame"


@pytest.mark.parametrize("refined", [False, True])
def test_a_drive_has_each_return_once_and_its_poses(refined, drive_truth, true_poses, tmp_path):
    poses = true_poses if refined else None
    ta.convert(ta.open(drive_truth.folder), tmp_path, to="semantic-kitti", poses=poses)
    theirs, keys = pykitti.odometry(tmp_path, "00"), list(files_of(tmp_path))
    times = np.array([drive_truth.frames[key].timestamp_us for key in keys])
    assert len(theirs) == len(theirs.poses) == len(theirs.cam2_files) == 10
    assert [t.total_seconds() for t in theirs.timestamps] == pytest.approx((times - times[0]) / 1e6)
    lidar = theirs.calib.T_cam0_velo
    world_from_first = drive_truth.world_from_camera(keys[0]) @ np.linalg.inv(lidar)
    for key, pose, scan in zip(keys, theirs.poses, theirs.velo, strict=True):
        world_from_scan = world_from_first @ pose @ lidar
        error = np.abs(world_from_scan - drive_truth.world_from_camera(key)).max()
        assert error < (1e-3 if refined else 0.15)
        if refined:
            distances = drive_truth.surface_distance(moved(world_from_scan, scan[::20]))
            assert np.median(distances) < 0.01
    returns = drive_truth.returns.time_us
    during = (returns >= times[0] - 50_000) & (returns < times[-1] + 50_000)
    assert sum(map(len, theirs.velo)) == during.sum()


def test_an_edited_trajectory_is_not_resumed(drive_folder, true_poses, tmp_path):
    poses, dataset = shutil.copy(true_poses, tmp_path), ta.open(drive_folder)
    ta.convert(dataset, tmp_path / "out", to="semantic-kitti", poses=poses, limit=1)
    (tmp_path / true_poses.name).write_text("\n".join(true_poses.read_text().splitlines()[:-1]))
    with pytest.raises(ta.RequestError, match=r"other settings \(poses"):
        ta.convert(dataset, tmp_path / "out", to="semantic-kitti", poses=poses, limit=1)


def test_poses_need_a_drive(labelled, true_poses, tmp_path):
    with pytest.raises(ta.RequestError, match="selection has no drive"):
        ta.convert(labelled, tmp_path, to="semantic-kitti", poses=true_poses)


def test_real_scans_without_a_time_or_label(real, tmp_path):
    ta.convert(real, tmp_path, to="semantic-kitti")
    (scan,) = pykitti.odometry(tmp_path, "00").velo
    assert np.allclose(scan[:, :3], real.select(has="lidar")[0].lidar().xyz)


def test_a_failed_scan_does_not_shift_times_and_poses(drive_truth, true_poses, tmp_path):
    folder, out = shutil.copytree(drive_truth.folder, tmp_path / "drive"), tmp_path / "out"
    sorted(folder.rglob("*_camera_frontcenter_*.png"))[3].write_bytes(b"damaged")
    with pytest.raises(ta.FramesFailedError):
        ta.convert(ta.open(folder), out, to="semantic-kitti", poses=true_poses, limit=3)
    theirs = pykitti.odometry(out, "00")
    assert len(theirs.velo_files) == len(theirs.timestamps) == len(theirs.poses) == 2
    assert theirs.timestamps[1].total_seconds() == pytest.approx(0.2, abs=0.01)
    first, last = map(drive_truth.world_from_camera, files_of(out))
    lidar = theirs.calib.T_cam0_velo
    assert first @ np.linalg.inv(lidar) @ theirs.poses[1] @ lidar == pytest.approx(last, abs=1e-3)


@pytest.mark.parametrize(("has_bus", "sequence"), [(True, "00"), (False, "11")])
def test_kiss_icp_loads_a_drive_with_or_without_poses(has_bus, sequence, drive_folder, tmp_path):
    kiss = pytest.importorskip("kiss_icp.datasets.kitti")
    skipped = None if has_bus else shutil.ignore_patterns("bus")
    folder = shutil.copytree(drive_folder, tmp_path / "drive", ignore=skipped)
    out = ta.convert(ta.open(folder), tmp_path / "out", to="semantic-kitti", limit=2).out
    theirs = kiss.KITTIOdometryDataset(out, sequence)
    assert len(theirs) == 2 and len(theirs[1][0]) > 100
    assert hasattr(theirs, "gt_poses") == has_bus
    assert (out / "ids.csv").read_text().splitlines()[2].startswith(f"{sequence}/000001,")
