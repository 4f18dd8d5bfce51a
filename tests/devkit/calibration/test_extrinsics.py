import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

pytest.importorskip("small_gicp", reason="needs the mapping extra")

import tasnir_a2d2 as ta
from devkit.calibration.cameras import edge_views, refine_cameras
from tasnir_a2d2.synthetic import Misalignment, write_drive
from tests.devkit.mapping.scenes import NOISY, gap, keep_only_the_road


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    errors = {
        "front_right": Misalignment((-1.2, 1.2, 1.1), (0.03, 0.03, -0.027)),
        "rear_left": Misalignment((0, 0, -2), (0, 0, 0.05)),
    }
    return write_drive(
        tmp_path_factory.mktemp("standing"), seconds=1.0, stationary=1.0, seed=2, images=False,
        lidar_density=0.3, lidar_errors=errors, **NOISY,
    )  # fmt: skip


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    return write_drive(
        tmp_path_factory.mktemp("moving"), seconds=2.0, seed=2, cameras=["front_center"],
        lidar_density=0.6, camera_errors={"front_center": Misalignment((-0.5, 0.7, 0.5))}, **NOISY,
    )  # fmt: skip


def test_lidars_are_recovered_and_then_agree(standing, tmp_path, a2d2):
    a2d2("calibrate", "lidars", standing.folder, "-o", tmp_path / "first")
    refined = ta.open(standing.folder, calibration=tmp_path / "first/cams_lidars.json")
    second = ta.calibrate_lidars(refined, tmp_path / "second")
    for rig in refined.rig, ta.open(standing.folder, calibration=second.path).rig:
        for name, true in standing.rig.lidars.items():
            degrees, metres = gap(rig.mounts[f"lidar/{name}"].matrix, true)
            assert degrees < 0.1
            assert metres < 0.01
    assert max(figures["before_m"] for figures in second.sensors.values()) < 0.02


def test_lidars_need_a_stop(moving, tmp_path, a2d2):
    said = a2d2("calibrate", "lidars", moving.folder, "-o", tmp_path / "out", status=1)
    assert "not stationary" in said.stderr
    assert not (tmp_path / "out").exists()


def test_lidars_need_more_than_a_road(standing, tmp_path):
    keep_only_the_road(folder := shutil.copytree(standing.folder, tmp_path / "road"), standing)
    with pytest.raises(ta.UndeterminedError, match="too little overlap"):
        ta.calibrate_lidars(ta.open(folder), tmp_path / "out")


def test_a_camera_is_recovered(moving, tmp_path, a2d2):
    a2d2("calibrate", "cameras", moving.folder, "-o", tmp_path)
    rig = ta.open(moving.folder, calibration=tmp_path / "cams_lidars.json").rig
    true = moving.rig.cameras["front_center"].vehicle_from_camera
    degrees, metres = gap(rig.mounts["camera/front_center"].matrix, true)
    assert degrees < 0.15
    assert metres < 1e-9


@pytest.fixture(scope="module")
def views(moving):
    return edge_views(ta.open(moving.folder).drive())


def test_a_turn_past_the_search_is_refused(moving, views):
    roll = cv2.Rodrigues(np.radians([4.2, 0, 0]))[0]
    rolled = [replace(v, xyz=v.xyz @ roll.T) for v in views]
    with pytest.raises(ta.UndeterminedError, match="within 3 degrees"):
        refine_cameras(rolled, ta.open(moving.folder).rig)


def test_cameras_need_edges_that_belong_to_the_cloud(moving, views):
    data, rng = ta.open(moving.folder), np.random.default_rng(0)
    for spoil in np.zeros_like, np.fliplr, lambda image: rng.permuted(image, axis=0):
        with pytest.raises(ta.UndeterminedError, match="edges"):
            refine_cameras([replace(view, image=spoil(view.image)) for view in views], data.rig)


def test_cameras_need_motion(tmp_path):
    write_drive(tmp_path / "data", seconds=0.4, stationary=0.4, scale=0.02, lidar_density=0.01)
    with pytest.raises(ta.UndeterminedError, match="vehicle that moves"):
        ta.calibrate_cameras(ta.open(tmp_path / "data"), tmp_path / "out")


@pytest.mark.parametrize("job", ["map", "calibrate_lidars", "calibrate_cameras"])
def test_wrong_calls_fail_before_the_work(job, labelled, moving, tmp_path):
    run = getattr(ta, job)
    (file := tmp_path / "file").touch()
    with pytest.raises(ta.RequestError, match=r"ta\.open"):
        run(str(moving.folder), tmp_path / "out")
    with pytest.raises(ta.MissingError, match="needs a drive"):
        run(labelled[0], tmp_path / "out")
    with pytest.raises(ta.MissingError, match="selection holds no frames"):
        run(ta.open(moving.folder)[:0], tmp_path / "out")
    with pytest.raises(ta.Error, match="cannot be written"):
        run(ta.open(moving.folder)[:1], file / "out")


def test_a_camera_is_recovered_past_a_local_optimum(tmp_path):
    """A single coarse-to-fine search ends 0.32 degrees from the truth here."""
    errors = {"front_center": Misalignment((-0.5, 0.7, 0.5))}
    errors["front_left"] = Misalignment((0.6, -0.5, 0.6))
    cameras = [*errors, "front_right"]
    truth = write_drive(tmp_path, seconds=3, seed=5, cameras=cameras, camera_errors=errors, **NOISY)
    data = ta.open(tmp_path)
    mounts = refine_cameras(edge_views(data.drive()), data.rig).after.mounts
    for name in cameras:
        true = truth.rig.cameras[name].vehicle_from_camera
        assert gap(mounts[f"camera/{name}"].matrix, true)[0] < 0.08
