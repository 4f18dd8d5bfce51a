"""Points that are hidden from the camera, against the synthetic truth."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from benchmarks.visibility import open_ground, scores, town, write_world
from devkit.geometry.depth import hidden_points
from tests.support import LIDAR_KEY
from tests.tasnir_a2d2.export.outputs import files_of


@pytest.fixture(scope="module")
def sample(labelled):
    return labelled.select(has="lidar")[0]


@pytest.fixture(scope="module")
def hidden(sample):
    found = sample.camera.project(sample.lidar()).visible & ~sample.visible()
    assert found.sum() > 100
    return found


@pytest.mark.parametrize("world", [town, open_ground])
def test_few_labels_are_wrong_and_few_right_ones_are_lost(world, tmp_path):
    folders = [write_world(tmp_path, world, frames=6, scale=0.5, seed=50)]
    wrong, wrong_pedestrians, kept = scores(folders)
    assert scores(folders, keep_hidden=True)[0] > 2.5
    assert (wrong < 1.5, wrong_pedestrians < 10, kept > 95) == (True, True, True)


def test_the_lidars_need_no_names(labelled_folder, tmp_path):
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    for path in folder.rglob("*_camera_*.json"):
        path.unlink()
    for pair in zip(
        *(ta.open(f).select(has="lidar") for f in (folder, labelled_folder)), strict=True
    ):
        assert (pair[0].visible() == pair[1].visible()).mean() > 0.97


def test_a_lidar_at_the_camera_sees_nothing_hidden(sample, hidden):
    rig, cloud = sample.rig, sample.lidar()
    mounts = {f"lidar/{name}": rig.mounts[cloud.frame] for name in rig.lidars}
    assert not hidden_points(cloud, replace(rig, mounts={**rig.mounts, **mounts})).any()


def test_the_road_of_a_real_frame_does_not_hide_itself(real):
    sample = real[LIDAR_KEY]
    x, y, z = sample.lidar("vehicle").xyz.T
    lane = (x < 18) & (abs(y) < 1.5) & (z < -0.5) & sample.camera.project(sample.lidar()).visible
    assert lane.sum() > 500
    assert sample.visible()[lane].all()


def test_hidden_points_have_no_class_and_no_depth(sample, hidden):
    plain, cloud = sample.point_labels(keep_hidden=True), sample.lidar()
    np.testing.assert_array_equal(sample.point_labels(), np.where(hidden, 255, plain))
    projection = sample.camera.project(cloud[hidden])
    pixels, depths = projection.pixels(), projection.depth.astype(np.float32)
    assert not (sample.depth()[pixels] == depths).any()
    assert (sample.depth(keep_hidden=True)[pixels] == depths).mean() > 0.8


def test_a_view_changes_only_which_points_are_inside(sample):
    view = sample.undistorted().cropped(left=90, top=80, width=200, height=130)
    inside = view.camera.project(view.lidar()).visible
    np.testing.assert_array_equal(view.visible(), inside & sample.visible())


@pytest.mark.parametrize("keep_hidden", [False, True])
def test_outputs_follow_the_option(a2d2, labelled_folder, sample, hidden, keep_hidden, tmp_path):
    def written(*command, ending=""):
        out, flags = tmp_path / command[-1], ["--keep-hidden"] * keep_hidden
        a2d2(*command, labelled_folder, "--key", sample.key, "-o", out, *flags)
        return files_of(out, ending)[sample.key]

    labels = np.fromfile(written("convert", "--to", "semantic-kitti", ending=".label"), "<u4")
    assert (labels[hidden] > 0).all() if keep_hidden else not labels[hidden].any()
    depth = cv2.imread(written("project", "--as", "depth"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(depth > 0, sample.depth(keep_hidden=keep_hidden) > 0)
    ply = written("project", "--as", "points").read_bytes().partition(b"end_header\n")[2]
    rows = np.frombuffer(ply, np.uint8).reshape(len(hidden), -1)[hidden]
    assert ((rows[:, -1] == 255).all(), (rows[:, -6:-3] == 128).all()) == (not keep_hidden,) * 2
    overlay = cv2.imread(written("project", "--as", "overlay"), cv2.IMREAD_COLOR_RGB)
    cloud = sample.lidar() if keep_hidden else sample.lidar()[~hidden]
    np.testing.assert_array_equal(
        overlay, ta.draw.lidar_overlay(sample, cloud=cloud, keep_hidden=True)
    )


def test_a_pack_of_a_view_gives_both_readings(sample, tmp_path):
    ta.convert(sample.resized(width=120, height=75), tmp_path, to="hdf5")
    for keep_hidden in False, True:
        both = (s.point_labels(keep_hidden=keep_hidden) for s in (ta.open(tmp_path)[0], sample))
        np.testing.assert_array_equal(*both)


@pytest.mark.parametrize("keep_hidden", [False, True])
def test_a_torch_dataset_follows_the_option(labelled, sample, hidden, keep_hidden):
    pytest.importorskip("torch")
    frames = labelled.select(key=sample.key)
    item = ta.baselines.TorchDataset(frames, lidar=True, keep_hidden=keep_hidden)[0]
    assert (item["points_visible"][hidden] == keep_hidden).all()
    assert ((item["point_labels"][hidden] != 255) == keep_hidden).all()
