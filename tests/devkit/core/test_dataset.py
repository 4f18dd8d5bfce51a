import multiprocessing
import operator
import pickle
import shutil

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY, LIDAR_KEY, file_of, touch_frame


def test_a_frame_spread_over_renamed_roots_is_one_sample(tmp_path):
    touch_frame(tmp_path / "one", "20180101_120000", 10)
    touch_frame(tmp_path / "one", "20180101_120000", 9, "camera")
    touch_frame(tmp_path / "two/deep", "20180101_120000", 10)
    touch_frame(tmp_path / "two/deep", "20180101_120000", 10, "label3D", suffix=".json")
    for ds in ta.open(tmp_path), ta.open(tmp_path / "two", tmp_path / "one"):
        assert ds.keys() == [f"20180101_120000/front_center/{n}" for n in (9, 10)]
        assert [s.modalities for s in ds] == [("image",), ("label", "boxes")]


def test_indexing(incomplete):
    ds = incomplete
    assert ds[3].key == ds[np.int64(-2)].key == ds[IMAGE_KEY].key == IMAGE_KEY
    assert ds[1:4:2].keys() == ds[[1, 3]].keys() == [LIDAR_KEY, IMAGE_KEY]
    assert ds[[IMAGE_KEY, LIDAR_KEY]].keys() == [IMAGE_KEY, LIDAR_KEY]
    assert IMAGE_KEY in ds and IMAGE_KEY not in ds[:2] and "nonsense" not in ds
    assert (ds[3].scene, ds[3].frame_number, ds[3].timestamp_us) == (IMAGE_KEY[:15], 250, None)
    with pytest.raises(IndexError):
        ds[5]
    with pytest.raises(ta.Error, match="Keys look like"):
        ds[:2][IMAGE_KEY]


def test_selection(incomplete):
    assert incomplete.select(has=["image", "label"], camera="front_center").keys() == [IMAGE_KEY]
    assert incomplete.select(scene=LIDAR_KEY[:15]).keys() == [LIDAR_KEY]
    assert len(incomplete.select(has=["image", "lidar"])) == 0
    for wrong, listed in [("camera", "front_center"), ("scene", "20181107"), ("has", "lidar")]:
        with pytest.raises(ta.RequestError, match=listed):
            incomplete.select(**{wrong: "nonsense"})


def test_a_copy_beside_the_data_does_not_replace_the_original(incomplete, incomplete_copy):
    original = file_of(incomplete_copy, IMAGE_KEY, "label", ".png")
    for folder in "augmented", "backup/20181107_133258/label/cam_front_center":
        (incomplete_copy / folder).mkdir(parents=True)
        cv2.imwrite(incomplete_copy / folder / original.name, cv2.imread(original)[:, ::-1])
    expected = incomplete[IMAGE_KEY].label()
    np.testing.assert_array_equal(ta.open(incomplete_copy)[IMAGE_KEY].label(), expected)
    chosen = ta.open(incomplete_copy / "augmented", incomplete_copy)[IMAGE_KEY]
    np.testing.assert_array_equal(chosen.label()[:, ::-1], expected)


def test_one_damaged_json_does_not_stop_a_selection_by_time(drive_folder, tmp_path, caplog):
    source = shutil.copytree(drive_folder, tmp_path / "d", ignore=shutil.ignore_patterns("*.npz"))
    whole = ta.open(drive_folder).select(camera="front_right")
    file_of(source, whole[-1].key, "camera", ".json").write_text("{")
    part = ta.open(source).select(camera="front_right", end=0.5)
    assert part.keys() == whole.select(end=0.5).keys()
    assert "1 frame whose camera JSON" in caplog.text


def test_images_and_labels_need_no_calibration(incomplete, incomplete_copy, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    shutil.move(incomplete_copy / "cams_lidars.json", tmp_path / "elsewhere/rig.json")
    sample = ta.open(incomplete_copy).resized(width=96, height=60)[IMAGE_KEY]
    assert sample.image().shape[:2] == sample.label().shape == (60, 96)
    with pytest.raises(ta.MissingError, match=r"cams_lidars\.json.*--calibration"):
        sample.undistorted().image()
    calibrated = ta.open(incomplete_copy, calibration=tmp_path / "elsewhere/rig.json")
    assert calibrated.rig == incomplete.rig


def test_one_scene_finds_the_calibration_above_it(incomplete, incomplete_folder):
    camera_folder = file_of(incomplete_folder, IMAGE_KEY, "camera", ".png").parent
    assert ta.open(camera_folder).rig == incomplete.rig


def test_a_missing_modality_is_named(incomplete):
    with pytest.raises(ta.MissingError, match=f"{IMAGE_KEY} has no lidar"):
        incomplete[IMAGE_KEY].depth()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_datasets_pickle_small_and_work_in_other_processes(incomplete, method, tmp_path):
    ta.convert(incomplete, tmp_path / "pack", to="hdf5")
    for ds in incomplete.undistorted(), ta.open(tmp_path / "pack"):
        expected = ds[IMAGE_KEY].label()
        assert len(pickle.dumps(ds)) < 10_000
        with multiprocessing.get_context(method).Pool(1) as pool:
            label = pool.apply(operator.methodcaller("label"), [ds[IMAGE_KEY]])
        np.testing.assert_array_equal(label, expected)


@pytest.mark.parametrize("dtype", [str, object, np.dtypes.StringDType()])
def test_an_array_of_keys_selects_like_a_list(labelled, dtype):
    keys = labelled.keys()[::-2]
    assert labelled[np.array(keys, dtype)].keys() == keys
    assert labelled[np.array([], dtype)].keys() == []
    with pytest.raises(ta.RequestError, match="float64"):
        labelled[np.array([0.5])]
