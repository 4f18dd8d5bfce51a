"""Tests on Audi's own files, which store each projection twice and so provide the truth."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY, LIDAR_KEY, file_of, optical


@pytest.fixture(scope="module")
def folder(real_data):
    return real_data / "a2d2"


@pytest.fixture(scope="module")
def lens(folder):
    entry = json.loads((folder / "cams_lidars.json").read_text())["cameras"]["front_center"]
    return [np.array(entry[key]) for key in ("CamMatrixOriginal", "Distortion", "CamMatrix")]


def test_points_match_the_stored_rows_and_columns_once_undistorted(real, npz):
    sample = real.undistorted()[LIDAR_KEY]
    projection = sample.camera.project(sample.lidar())
    np.testing.assert_allclose(projection.uv, np.column_stack([npz["col"], npz["row"]]), atol=0.01)
    np.testing.assert_allclose(projection.depth, npz["depth"])
    assert projection.visible.all()


def test_points_match_opencv_in_the_stored_view(real, npz, lens):
    sample = real[LIDAR_KEY]
    expected = cv2.projectPoints(optical(npz["points"]), np.zeros(3), np.zeros(3), *lens[:2])[0]
    np.testing.assert_allclose(sample.camera.project(sample.lidar()).uv, expected[:, 0], atol=1e-6)


def test_the_cloud_has_the_files_fields(real, npz):
    cloud = real[LIDAR_KEY].lidar()
    np.testing.assert_array_equal(cloud.reflectance, npz["reflectance"])
    np.testing.assert_array_equal(cloud.timestamp_us, npz["timestamp"])
    assert list(cloud.sensor) == [f"unknown_{i:.0f}" for i in npz["lidar_id"]]  # it has no JSON


def test_the_nearest_return_wins_a_pixel(real, npz):
    expected = np.zeros((151, 240), np.float32)
    for i in np.argsort(-npz["depth"]):
        expected[int((npz["row"][i] + 0.5) / 8), int((npz["col"][i] + 0.5) / 8)] = npz["depth"][i]
    assert np.count_nonzero(expected) < len(npz["depth"])
    depth = real.undistorted().resized(width=240, height=151)[LIDAR_KEY].depth(keep_hidden=True)
    np.testing.assert_array_equal(depth, expected, strict=True)


def test_boxes_match_their_stored_corners(real, folder):
    stored = json.loads(file_of(folder, LIDAR_KEY, "label3D", ".json").read_text()).values()
    for box, entry in zip(real.undistorted()[LIDAR_KEY].boxes(), stored, strict=True):
        assert box.category == entry["class"]
        np.testing.assert_allclose(box.corners, entry["3d_points"], atol=1e-9)
        np.testing.assert_allclose(box.box2d, entry["2d_bbox"], atol=0.2)
        assert box.yaw == pytest.approx(-entry["rot_angle"])  # the axis points down


def test_2d_boxes_follow_the_lens(real, lens):
    for box in real[LIDAR_KEY].boxes():
        uv = cv2.projectPoints(optical(box.corners), np.zeros(3), np.zeros(3), *lens[:2])[0][:, 0]
        np.testing.assert_allclose(box.box2d, [*uv.min(axis=0), *uv.max(axis=0)], atol=0.3)


def test_images_match_opencv_raw_and_undistorted(real, folder, lens):
    expected = cv2.imread(str(file_of(folder, IMAGE_KEY, "camera", ".png")))[..., ::-1]
    np.testing.assert_array_equal(real[IMAGE_KEY].image(), expected)
    expected = cv2.undistort(np.ascontiguousarray(expected), *lens[:2], None, lens[2])
    difference = cv2.absdiff(real.undistorted()[IMAGE_KEY].image(), expected)
    assert difference.mean() < 0.02


def test_labels_match_the_publishers_class_list(real, folder):
    classes = json.loads((folder / "camera_lidar_semantic/class_list.json").read_text())
    colors = np.array([list(bytes.fromhex(color[1:])) for color in classes], np.uint8)
    merged = [name.rstrip(" 1234") for name in classes.values()]
    assert ta.taxonomy("a2d2-55").names == tuple(classes.values())
    assert real.taxonomy.names == tuple(dict.fromkeys(merged))
    for sample in real.select(has="label"):
        fine = sample.relabeled("a2d2-55").label()
        stored = np.array(Image.open(file_of(folder, sample.key, "label", ".png")))
        assert (colors[fine] == stored).all()
        assert (np.array([*map(real.taxonomy.index, merged)])[fine] == sample.label()).all()


def test_undistorted_labels_gain_no_class(real):
    for sample in real.select(has="label").relabeled("a2d2-55"):
        before, after = sample.label(), sample.undistorted().label()
        assert (before != after).any()
        assert set(np.unique(after)) <= set(np.unique(before))


def test_touching_cars_are_separate_instances(real):
    from scipy.ndimage import label as components

    sample = real.relabeled("a2d2-55")[IMAGE_KEY]
    label, instances = sample.label(), sample.instances(derived=True)
    regions = sum(components(label == car, np.ones((3, 3)))[1] for car in range(4))
    assert regions > components(label < 4, np.ones((3, 3)))[1]
    assert len(np.unique(instances[label < 4])) == regions
    assert ((instances >> 10 == 1) == (label < 4)).all()
