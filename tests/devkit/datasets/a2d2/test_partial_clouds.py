"""A lidar file without times, sensors or reflectance gives its points, and nothing is made up."""

import pickle
import shutil

import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY, LIDAR_KEY, edit_npz, file_of

ATTRIBUTES = {
    "reflectance": {"reflectance"},
    "timestamp": {"timestamp_us", "lidar_clock_us"},
    "lidar_id": {"sensor_id"},
}


def drop(folder, *keys):
    for path in folder.rglob("*.npz"):
        edit_npz(path, lambda fields: [*map(fields.pop, keys)])
    return ta.open(folder)


@pytest.fixture
def folder(labelled_folder, tmp_path):
    return shutil.copytree(labelled_folder, tmp_path / "data")


@pytest.fixture
def drive(drive_folder, tmp_path):
    others = shutil.ignore_patterns("cam_side*", "cam_rear*", "cam_front_left", "cam_front_right")
    return shutil.copytree(drive_folder, tmp_path / "drive", ignore=others)


@pytest.mark.parametrize("key", ATTRIBUTES)
def test_points_survive_a_pack_and_the_rest_names_the_file(folder, labelled, tmp_path, key):
    dataset, whole = drop(folder, key).select(key=IMAGE_KEY), labelled[IMAGE_KEY]
    ta.convert(dataset, tmp_path / "pack", to="hdf5")
    name = file_of(folder, IMAGE_KEY, "lidar", ".npz").name
    for sample in dataset[0], ta.open(tmp_path / "pack")[0]:
        cloud = pickle.loads(pickle.dumps(sample.lidar("vehicle")[::2]))
        np.testing.assert_array_equal(cloud.xyz, whole.lidar("vehicle").xyz[::2])
        np.testing.assert_array_equal(*(s.depth(keep_hidden=True) for s in (sample, whole)))
        assert (sample.point_labels() != 255).mean() > 0.5
        assert set(cloud.missing) == ATTRIBUTES[key]
        assert (set(cloud.sensor) == {"unknown"}) == (key == "lidar_id")
        for attribute in ATTRIBUTES[key] - {"sensor_id"}:
            with pytest.raises(ta.DataError, match=f"{name}: has no"):
                getattr(cloud, attribute)


def test_the_real_file_with_nothing_but_points(real_copy, npz):
    sample = drop(real_copy, *set(npz) - {"points"})[LIDAR_KEY]
    np.testing.assert_array_equal(sample.lidar().xyz, npz["points"])
    assert sample.depth().any()
    assert ta.draw.sheet(sample).ndim == 3


def test_joined_clouds_lack_what_one_of_them_lacks(folder, labelled):
    whole, bare = labelled[IMAGE_KEY].lidar(), drop(folder, *ATTRIBUTES)[IMAGE_KEY].lidar()
    joined = ta.PointCloud.concatenate([whole, bare])
    assert (len(joined), list(joined.columns())) == (2 * len(whole), ["xyz"])
    assert not ta.PointCloud.concatenate([bare[:0], whole]).missing
    assert "reflectance" not in bare.replaced(reflectance=whole.reflectance).missing


@pytest.mark.parametrize(
    ("key", "to"),
    [("reflectance", "kitti"), ("reflectance", "semantic-kitti"), ("timestamp", "mcap")],
)
def test_an_export_that_needs_the_values_fails(folder, tmp_path, key, to):
    with pytest.raises(ta.FramesFailedError, match=rf"\.npz: has no .*{key}"):
        ta.convert(drop(folder, key).select(key=IMAGE_KEY), tmp_path / "out", to=to)


def test_exports_that_can_do_without_and_check(folder, tmp_path):
    dataset = drop(folder, "timestamp", "lidar_id").select(key=IMAGE_KEY)
    assert ta.convert(dataset, tmp_path / "kitti", to="kitti").written == 1
    dataset = drop(folder, "reflectance").select(key=IMAGE_KEY)
    ta.project(dataset, tmp_path / "points", kind="points")
    header = (tmp_path / f"points/{IMAGE_KEY}.ply").read_bytes().partition(b"end_header")[0]
    assert b"comment the source has no reflectance" in header
    assert b"uchar reflectance" not in header
    assert b"uchar sensor" not in header
    [finding] = ta.check(dataset).findings
    assert (finding.kind, finding.severity) == ("missing", "warning")
    assert "gives no reflectance, timestamp_us, lidar_clock_us, sensor_id" in finding.message


@pytest.mark.parametrize("keys", [["rectime"], ["rectime", "valid"], ["timestamp"], ["lidar_id"]])
def test_a_sweep_names_what_it_lacks(drive, keys):
    dataset = drop(drive, *(f"pcloud_attr.{key}" for key in keys))
    assert len(dataset[5].lidar())
    with pytest.raises(ta.DataError, match=f"has no .*'{keys[0]}'"):
        dataset.drive().sweep(dataset.drive().start_us + 300_000)


@pytest.mark.parametrize("to", ["semantic-kitti", "mcap"])
@pytest.mark.parametrize(("saved_as", "cause"), [("f4", "float32"), ("i8", "s from the image's")])
def test_times_that_went_through_float32_give_no_empty_scans(drive, tmp_path, to, saved_as, cause):
    name = "pcloud_attr.rectime"
    for path in drive.rglob("*.npz"):
        edit_npz(path, lambda f: f.update({name: f[name].astype("f4").astype(saved_as)}))
    with pytest.raises(ta.FramesFailedError, match=cause):
        ta.convert(ta.open(drive)[:6], tmp_path / "out", to=to, workers=1)
