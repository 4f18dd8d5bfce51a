"""Geometry that users build by hand says at once what is wrong with it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import tasnir_a2d2 as ta

EYE, ONES, XYZ = np.eye(3), np.ones(3), np.ones((5, 3))
FRAMES = {"target": "a", "source": "b"}


@pytest.mark.parametrize("yaw", [0, 1e-9, 0.7, np.float32(-2.5), np.array(3.0)])
def test_a_box_from_a_yaw(yaw):
    box = ta.Box.from_yaw("Car", [1, 2, 3], (4, 2, 1.5), yaw, "vehicle")
    assert_allclose(box.rotation, Rotation.from_euler("z", float(yaw)).as_matrix(), atol=1e-12)
    assert box.yaw == pytest.approx(yaw)
    assert (box.center.tolist(), box.size.tolist()) == ([1, 2, 3], [4, 2, 1.5])
    assert (box.category, box.frame) == ("Car", "vehicle")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ta.Box("Car", ONES, ONES, 0.5, "a"), r"3x3 matrix.*Box\.from_yaw"),
        (lambda: ta.Box("Car", ONES, ONES, [0, 0, 0, 1], "a"), r"\(4,\).*Box\.from_yaw"),
        (lambda: ta.Box("Car", [1, 2], ONES, EYE, "a"), r"center.*\(2,\).*x, y and z"),
        (lambda: ta.Box("Car", ONES, [ONES], EYE, "a"), "size.*length, width and height"),
        (lambda: ta.Box.from_yaw("Car", ONES, ONES, EYE, "a"), "one finite angle"),
        (lambda: ta.Box.from_yaw("Car", ONES, ONES, np.nan, "a"), "one finite angle"),
        (lambda: ta.Box.from_yaw("Car", ONES, ONES, "north", "a"), "one finite angle"),
        (lambda: ta.Camera("c", "pinhole", 4, 3, np.eye(3, 4), np.zeros(5), EYE), "3x3"),
        (lambda: ta.Camera("c", "pinhole", 4, 3, EYE, np.zeros(5), None), "undistorted_matrix"),
        (lambda: ta.Camera("c", "telecam", 4, 3, EYE, np.zeros((1, 5)), EYE), r"be \(5,\)"),
        (lambda: ta.Camera("c", "fisheye", 4, 3, EYE, np.zeros(5), EYE), r"be \(4,\)"),
        (lambda: ta.Camera("c", "plumb_bob", 4, 3, EYE, np.zeros(5), EYE), "pinhole, telecam"),
        (lambda: ta.Transform(np.eye(3, 4), **FRAMES), "4x4"),
        (lambda: ta.Transform.from_parts([0, 0, 0, 1], ONES, **FRAMES), "3x3 rotation"),
        (lambda: ta.Transform.from_parts(EYE, [1, 2], **FRAMES), r"\(2,\)"),
        (lambda: ta.PointCloud(np.ones((5, 4)), frame="a"), r"xyz.*\(N, 3\)"),
        (lambda: ta.PointCloud(ONES, frame="a"), r"xyz.*\(N, 3\)"),
        (lambda: ta.PointCloud(XYZ, np.ones((5, 1)), frame="a"), r"reflectance.*not \(5,\)"),
        (lambda: ta.PointCloud(XYZ, timestamp_us=7, frame="a"), r"timestamp_us.*not \(5,\)"),
    ],
)
def test_a_wrong_shape_is_named(build, message):
    with pytest.raises(ta.RequestError, match=message):
        build()


def test_a_translation_may_be_a_column_as_in_opencv():
    step = ta.Transform.from_parts(EYE, [[1], [2], [3]], **FRAMES)
    assert step.translation.tolist() == [1, 2, 3]
