"""Complete frames, fisheyes and instances exist only as synthetic data, whose truth is known."""

import cv2
import numpy as np

import tasnir_a2d2 as ta
from tests.support import file_of


def test_every_frame_is_found_once_with_its_time(labelled, labelled_truth):
    assert labelled.keys() == list(labelled_truth.frames)
    assert list(labelled.timestamps_us) == [
        frame.timestamp_us for frame in labelled_truth.frames.values()
    ]


def test_points_have_their_true_sensor_place_and_class(labelled, labelled_truth):
    samples = labelled.select(has="lidar")
    assert len({tuple(sample.lidar().sensor_names) for sample in samples}) > 1
    assert {sample.camera.model for sample in samples} == {"telecam", "fisheye"}
    for sample in samples:
        cloud = sample.lidar("vehicle")
        found = labelled_truth.returns.find(cloud.sensor, cloud.timestamp_us)
        pose = labelled_truth.world_from_vehicle(sample.timestamp_us)
        in_world = cloud.xyz @ pose[:3, :3].T + pose[:3, 3]
        np.testing.assert_allclose(in_world, labelled_truth.returns.xyz[found], atol=0.01)
        given = (labels := sample.point_labels()) != ta.IGNORE
        assert given.mean() > 0.8
        assert (labels == labelled_truth.returns.label[found])[given].mean() > 0.97


def test_point_labels_ignore_the_view(labelled):
    sample = labelled.select(has="lidar")[0]
    viewed = sample.undistorted().cropped(left=9, top=9, width=50, height=50)
    np.testing.assert_array_equal(viewed.point_labels(), sample.point_labels())


def test_instances_are_as_stored_and_derived_ones_cover_the_same_objects(labelled, labelled_folder):
    for sample in labelled:
        stored = cv2.imread(str(file_of(labelled_folder, sample.key, "instance", ".png")), -1)
        np.testing.assert_array_equal(sample.instances(), stored, strict=True)
        derived = sample.instances(derived=True)
        np.testing.assert_array_equal(derived >> 10, stored >> 10)


def test_drive_images_are_taken_as_undistorted_in_a_renamed_scene(drive_folder, tmp_path):
    known = ta.open(drive_folder)[0]
    for suffix in ".png", ".json":
        path = file_of(drive_folder, known.key, "camera", suffix)
        (tmp_path / path.name.replace("2018", "2024")).write_bytes(path.read_bytes())
    calibration = drive_folder / "cams_lidars.json"
    assert known.camera.model == ta.open(tmp_path, calibration=calibration)[0].camera.model
    assert known.camera.model == "pinhole"
    assert ta.open(drive_folder, stored="raw")[0].camera.model == "telecam"
