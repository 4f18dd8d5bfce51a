import itertools

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import tasnir_a2d2 as ta
from tests.support import LIDAR_KEY, optical


def test_the_publishers_reference_transform(real):
    matrix = real.rig.transform(target="vehicle", source="camera/front_left").matrix
    expected = [0.996714314, -0.0809890350, 0.00116333982, 1.71104606]
    np.testing.assert_allclose(matrix[0], expected, atol=1e-8)


def test_a_lidar_and_a_camera_of_one_name_are_different_frames(labelled):
    step = labelled.rig.transform(target="camera/front_left", source="lidar/front_left")
    # The synthetic lidar is 5 cm to the left of the camera, and 18 cm above it.
    assert np.linalg.norm(step.translation) == pytest.approx(np.hypot(0.05, 0.18), abs=1e-3)


@pytest.mark.parametrize("data", ["labelled", "real"])
def test_any_two_frames_connect(request, data):
    rig = request.getfixturevalue(data).rig
    for a, b in itertools.combinations(rig.frames, 2):
        there, back = rig.transform(target=a, source=b), rig.transform(target=b, source=a)
        np.testing.assert_allclose((there @ back).matrix, np.eye(4), atol=1e-12)


def test_optical_frames_have_opencvs_axes(incomplete):
    sample = incomplete[LIDAR_KEY]
    moved = sample.lidar(frame="optical/front_center")
    np.testing.assert_allclose(moved.xyz, optical(sample.lidar().xyz), atol=1e-9)


def test_the_road_lies_below_the_vehicle_frame(real):
    x, y, z = real[LIDAR_KEY].lidar(frame="vehicle").xyz.T
    assert np.median(z[(x < 12) & (abs(y) < 1.5)]) == pytest.approx(-0.82, abs=0.05)


def test_mixing_frames_raises(incomplete):
    sample = incomplete[LIDAR_KEY]
    in_vehicle, box = sample.lidar(frame="vehicle"), sample.boxes()[0]
    step = incomplete.rig.transform(target="vehicle", source="camera/front_center")
    for mistake in (
        lambda: step @ step,
        lambda: step.apply(in_vehicle),
        lambda: step.inverse().apply(box),
        lambda: sample.camera.project(in_vehicle),
        lambda: box.contains(in_vehicle),
        lambda: ta.PointCloud.concatenate([in_vehicle, sample.lidar()]),
    ):
        with pytest.raises(ta.Error, match="frame"):
            mistake()


@pytest.mark.parametrize("seed", range(10))
def test_transforms_and_boxes_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    turn, tilt, shift = Rotation.random(rng=rng), Rotation.random(rng=rng), rng.normal(size=3)
    step = ta.Transform.from_parts(turn.as_matrix(), shift, target="b", source="a")
    box = ta.Box("Car", rng.normal(size=3), np.array([4, 2, 1.5]), tilt.as_matrix(), "a")
    local = rng.uniform(-2.5, 2.5, (400, 3))
    in_b = turn.apply(tilt.apply(local) + box.center) + shift
    inside = (abs(local) <= [2, 1, 0.75]).all(axis=1)
    assert inside.any()
    np.testing.assert_array_equal(step.apply(box).contains(in_b), inside)
    assert step.apply(box).yaw == pytest.approx((turn * tilt).as_euler("ZYX")[0])


def test_a_box_beside_the_camera_is_cut_where_it_passes_it():
    matrix = [[100, 0, 100], [0, 100, 50], [0, 0, 1]]
    camera = ta.Camera("c", "pinhole", 200, 100, matrix, np.zeros(5), matrix)
    beside = ta.Box("Truck", np.array([0, 3, 0]), np.array([10, 2, 2]), np.eye(3), "camera/c")
    left, _, right, _ = beside.seen_by(camera).box2d
    assert left < 0
    assert right == pytest.approx(100 - 100 * 2 / 5)
    behind = ta.Box("Car", np.array([-9, 0, 0]), np.ones(3), np.eye(3), "camera/c")
    assert behind.seen_by(camera).box2d is None
