import json
import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY, edit_json, file_of, size_of

VIEWS = {
    "stored": lambda ds: ds,
    "training": lambda ds: ds.undistorted().resized(width=240, height=151).relabeled("a2d2-18"),
    "cropped": lambda ds: ds.cropped(left=100, top=90, width=200, height=130),
}


def everything(sample):
    has = set(sample.modalities)
    found = {name: getattr(sample, name)() for name in has & {"image", "label", "instances", "bus"}}
    if "lidar" in has:
        found |= {"cloud": vars(sample.lidar("vehicle")), "depth": sample.depth()}
    if {"lidar", "label"} <= has:
        found["point_labels"] = sample.point_labels()
    if "label" in has:
        found["derived"] = sample.instances(derived=True)
    if "boxes" in has:
        found["boxes"] = [vars(box) for box in sample.boxes()]
    return found | {"has": has, "time": sample.timestamp_us, "camera": sample.camera}


def assert_equal_datasets(pack, source):
    assert (pack.keys(), pack.taxonomy, pack.rig) == (source.keys(), source.taxonomy, source.rig)
    for packed, original in zip(pack, source, strict=True):
        np.testing.assert_equal(everything(packed), everything(original))


def packed(dataset, folder, **options):
    ta.convert(dataset, folder, to="hdf5", **options)
    return ta.open(folder)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("data", ["real", "labelled"])
def test_a_pack_reads_back_as_equal_samples(request, data, view, tmp_path):
    source = VIEWS[view](request.getfixturevalue(data))
    assert_equal_datasets(packed(source, tmp_path / "pack"), source)


def test_views_work_on_a_pack_and_a_pack_of_a_pack(labelled, tmp_path):
    pack = packed(packed(labelled, tmp_path / "first"), tmp_path / "second")
    for view in (*VIEWS.values(), lambda ds: ds.relabeled("a2d2-55")):
        assert_equal_datasets(view(pack), view(labelled))
    assert pack.splits().keys() == labelled.splits().keys()


def test_several_packs_open_as_one(labelled, tmp_path):
    packed(labelled[::2], tmp_path / "even")
    packed(labelled[1::2], tmp_path / "odd")
    assert_equal_datasets(ta.open(tmp_path / "odd", tmp_path / "even"), labelled)
    with pytest.raises(ta.RequestError, match="two hold"):
        ta.open(tmp_path / "odd", *labelled.roots)


@pytest.mark.parametrize("seed", range(4))
def test_any_selection_in_any_view_comes_back(labelled, tmp_path, seed):
    rng = np.random.default_rng(seed)
    source = labelled[np.sort(rng.choice(len(labelled), 2, replace=False))]
    source = source.undistorted() if seed % 2 else source
    left, top, width, height = rng.integers(1, 150, 4)
    source = source.resized(width=rng.integers(300, 500), height=rng.integers(300, 500))
    source = source.cropped(left=left, top=top, width=width, height=height)
    assert_equal_datasets(packed(source, tmp_path), source)


def test_seconds_count_from_the_same_image_in_a_pack_of_a_part(drive_folder, tmp_path):
    source = ta.open(drive_folder).select(camera="side_left", start=0.6)
    expected = source.select(end=0.8).keys()
    assert len(expected) == 6
    assert packed(source, tmp_path).select(end=0.8).keys() == expected


def test_a_pack_of_format_version_1_opens_whole():
    """The stored pack must never be written again: it stands for those that users have."""
    folder = Path(__file__).parent / "version-1"
    expected = np.load(folder / "expected.npz")
    (sample,) = ta.open(folder / "pack")
    for name in "image", "label", "instances":
        np.testing.assert_array_equal(getattr(sample, name)(), expected[name])
    for name in "point_labels", "depth":
        np.testing.assert_array_equal(getattr(sample, name)(keep_hidden=True), expected[name])
    np.testing.assert_array_equal(sample.instances(derived=True) >> 10, expected["derived"] >> 10)
    np.testing.assert_allclose(sample.lidar("vehicle").xyz, expected["xyz"])
    np.testing.assert_allclose([box.corners for box in sample.boxes()], expected["corners"])
    assert sample.bus()["vehicle_speed"] == pytest.approx(expected["speed"])


def test_a_pack_says_which_frames_failed(labelled_folder, tmp_path):
    folder = shutil.copytree(labelled_folder, tmp_path / "data")
    key = "20181016_125231/front_center/730"
    file_of(folder, key, "camera", ".png").write_bytes(b"")
    with pytest.raises(ta.FramesFailedError):
        ta.convert(ta.open(folder), tmp_path / "pack", to="hdf5")
    assert key in ta.info(ta.open(tmp_path / "pack"))["notes"][0]


def test_a_pack_is_at_most_a_quarter_larger(real, real_data, tmp_path):
    packed(real, tmp_path / "pack")
    assert size_of(tmp_path / "pack") <= 1.25 * size_of(real_data / "a2d2")


def test_jpeg_is_small_and_leaves_labels_exact(real, tmp_path):
    sample = packed(real.select(key=IMAGE_KEY), tmp_path / "pack", jpeg=95)[0]
    assert size_of(tmp_path / "pack") < 1_000_000
    assert 35 < cv2.PSNR(sample.image(), real[IMAGE_KEY].image()) < 60
    np.testing.assert_array_equal(sample.label(), real[IMAGE_KEY].label())


@pytest.mark.parametrize("jpeg", [None, 95])
@pytest.mark.parametrize("part", ["image", "lidar"])
def test_one_flipped_bit_is_noticed(labelled, tmp_path, part, jpeg):
    key = labelled[0].key
    ta.convert(labelled[:1], tmp_path, to="hdf5", jpeg=jpeg)
    with h5py.File(tmp_path / "shard-00000.h5", "r+") as shard:
        shard[f"{key.replace('/', '%2F')}.{part}"][5_000] ^= 1
    with pytest.raises(ta.DataError, match=rf"shard-00000\.h5.*{part} of {key}"):
        getattr(ta.open(tmp_path)[key], part)()


@pytest.mark.parametrize("checksum", [np.uint32(1), np.zeros(1000, np.uint32), "text"])
def test_a_changed_checksum_is_noticed(labelled, tmp_path, checksum):
    ta.convert(labelled[:1], tmp_path, to="hdf5")
    with h5py.File(tmp_path / "shard-00000.h5", "r+") as shard:
        for entry in shard.values():
            entry.attrs["crc32"] = checksum
    with pytest.raises(ta.DataError, match=r"shard-00000\.h5.*image of"):
        ta.open(tmp_path)[0].image()


def test_no_flipped_bit_in_a_header_of_version_1_gives_other_pixels(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "version-1/pack", tmp_path / "pack")
    whole = (shard := folder / "shard-00000.h5").read_bytes()
    expected, errors = ta.open(folder)[0].image(), 0
    for bit in range(20 * 8):
        damaged = bytearray(whole)
        damaged[whole.index(b"ROWS") + bit // 8] ^= 1 << bit % 8
        shard.unlink()  # HDF5 would reuse a file that is still open
        shard.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(ta.open(folder)[0].image(), expected)
        except ta.DataError:
            errors += 1
    assert errors > 140


def test_a_damaged_name_or_table_of_contents_is_noticed(labelled, tmp_path):
    ta.convert(labelled[:1].resized(width=60, height=40), tmp_path, to="hdf5")
    shard, table = tmp_path / "shard-00000.h5", tmp_path / "pack.json"
    shard.write_bytes(shard.read_bytes().replace(b".point_labels", b".point_labelr"))
    table.write_text(json.dumps(json.loads(table.read_text()), indent=2))  # this changes no value
    with pytest.raises(ta.DataError, match="shard-00000"):
        ta.open(tmp_path)[0].point_labels()
    edit_json(table, lambda content: content["cameras"][0]["matrix"][0].__setitem__(0, 50.0))
    with pytest.raises(ta.DataError, match=r"pack\.json: was changed or damaged"):
        ta.open(tmp_path)


def test_newer_and_unfinished_packs_say_what_to_do(labelled, tmp_path):
    ta.convert(labelled[:1], tmp_path, to="hdf5")
    (tmp_path / "pack.json").write_text(json.dumps({"format": "tasnir-a2d2 pack", "version": 2}))
    with pytest.raises(ta.DataError, match=r"version 2.*Upgrade"):
        ta.open(tmp_path)
    (tmp_path / "pack.json").unlink()
    with pytest.raises(ta.DataError, match="same convert again"):
        ta.open(tmp_path)
