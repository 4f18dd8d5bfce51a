import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import optical

ZERO = np.zeros(3)


def random_camera(model, rng):
    matrix = [[rng.uniform(900, 1100), 0, 950], [0, rng.uniform(900, 1100), 620], [0, 0, 1]]
    scales = [0.05, 0.01, 0.002, 0.002, 0.001] if model == "telecam" else [0.03, 0.005, 1e-3, 1e-4]
    distortion = rng.uniform(-1, 1, len(scales)) * scales
    return ta.Camera("test", model, 1920, 1208, matrix, distortion, matrix)


def opencv_pixels(camera, xyz):
    project = cv2.fisheye.projectPoints if camera.model == "fisheye" else cv2.projectPoints
    return project(optical(xyz)[:, None], ZERO, ZERO, camera.matrix, camera.distortion)[0][:, 0]


def points_ahead(rng, count=500):
    rays = np.column_stack([np.ones(count), rng.uniform(-0.9, 0.9, (count, 2))])
    return rays * rng.uniform(1, 90, (count, 1))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("model", ["telecam", "fisheye"])
def test_both_lenses_agree_with_opencv_in_both_directions(model, seed):
    rng = np.random.default_rng(seed)
    camera, xyz = random_camera(model, rng), points_ahead(rng)
    expected = opencv_pixels(camera, xyz)
    np.testing.assert_allclose(camera.project(xyz).uv, expected, atol=1e-8)
    np.testing.assert_allclose(camera.unproject(expected, xyz[:, 0]), xyz, atol=1e-5)


def test_every_real_camera_unprojects_its_whole_image(real):
    uv = np.stack(np.meshgrid(np.linspace(0, 1919, 25), np.linspace(0, 1207, 25)), -1).reshape(
        -1, 2
    )
    assert {camera.model for camera in real.rig.cameras.values()} == {"telecam", "fisheye"}
    for camera in real.rig.cameras.values():
        xyz = camera.unproject(uv, 7.0)
        np.testing.assert_allclose(opencv_pixels(camera, xyz), uv, atol=1e-3)
        assert camera.project(xyz).visible.all()


def test_a_point_where_the_polynomial_turns_back_is_not_visible():
    matrix = [[1845, 0, 964], [0, 1840, 680], [0, 0, 1]]
    camera = ta.Camera("test", "telecam", 1920, 1208, matrix, [-0.26, 0, 0, 0, 0], matrix)
    point = np.array([[1, -np.tan(np.radians(60)), 0]])
    assert opencv_pixels(camera, point)[0, 0] == pytest.approx(1667, abs=1)
    assert not camera.project(point).visible[0]


@pytest.mark.parametrize("model", ["telecam", "fisheye"])
def test_only_points_ahead_and_inside_are_visible(model):
    camera = random_camera(model, np.random.default_rng(0))
    points = [[5, 0, 0], [-5, 0, 0], [0, 0, 0], [0, 1, 0], [1, 0, 5], [np.nan, 0, 0]]
    assert camera.project(points).visible.tolist() == [True] + [False] * 5
    assert camera.project(np.empty((0, 3))).uv.shape == (0, 2)


def test_points_of_the_wrong_shape_are_refused():
    with pytest.raises(ta.Error, match=r"\(N, 3\)"):
        random_camera("telecam", np.random.default_rng(0)).project(np.ones((3, 7)))
