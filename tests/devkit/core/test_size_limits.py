"""Every file that a user names is refused from its size or its kind, before it is read."""

import os
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from baselines.recipes import load_recipe
from devkit.datasets.a2d2.bus import read_bus
from devkit.formats import images
from devkit.storage.folder import file_at

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs sparse files and pipes")
MIB = 1 << 20


def network(**fields):
    pytest.importorskip("torch")
    return lambda: ta.baselines.build_network(load_recipe("quick", **fields), 2)


def masks(path, data):
    mask = path.with_name(f"{data[0].key.replace('/', '_')}.png")
    cv2.imwrite(mask, data[0].label())
    return lambda: ta.evaluate(data[:1], predictions=path.parent)


def lens(path):
    out = path.with_name("out")
    return lambda: ta.calibrate_intrinsics(path, out, board=(9, 6), lens="telecam")


# The file's name, its limit, and how to prepare the call that reads it.
READERS = {
    "taxonomy.toml": (MIB, lambda path, data: lambda: data.relabeled(path)),
    "split.toml": (32 * MIB, lambda path, data: lambda: data.select(split=f"{path}/train")),
    "recipe.toml": (MIB, lambda path, data: lambda: load_recipe(path)),
    "poses.tum": (128 * MIB, lambda path, data: lambda: ta.Trajectory.read_tum(path)),
    "cams_lidars.json": (16 * MIB, lambda path, data: lambda: ta.open(".", calibration=path)),
    "classes.json": (MIB, masks),
    "bus.json": (2048 * MIB, lambda path, data: lambda: read_bus(file_at(path))),
    "board.png": (512 * MIB, lambda path, data: lens(path)),
    "weights.pth": (2048 * MIB, lambda path, data: network(weights=str(path))),
    "model.py": (MIB, lambda path, data: network(model=f"{path}:make")),
}


def grown(path, size):
    path.touch()
    os.truncate(path, size)
    return path


def peak_bytes_of_refusal(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(ta.DataError, match=message):
            call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", READERS)
def test_a_file_past_its_limit_is_refused(labelled, tmp_path, name):
    limit, prepare = READERS[name]
    message = f"{name}: holds {limit + 1:,} bytes; the limit is {limit:,}"
    with pytest.raises(ta.DataError, match=message):
        prepare(grown(tmp_path / name, limit + 1), labelled)()


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: Path(path).symlink_to("/dev/zero")])
@pytest.mark.parametrize("name", READERS)
def test_a_pipe_or_a_device_is_refused(labelled, tmp_path, name, make):
    make(tmp_path / name)
    with pytest.raises(ta.DataError, match=f"{name}: is a pipe or a device"):
        READERS[name][1](tmp_path / name, labelled)()


def test_a_file_of_exactly_the_limit_is_read(tmp_path):
    (path := tmp_path / "own.toml").write_text('classes = ["road"]\n#'.ljust(MIB))
    assert ta.taxonomy(path).names == ("road",)


def test_a_huge_description_of_an_image_folder_is_refused(tmp_path):
    Image.new("RGB", (8, 6)).save(tmp_path / "0.png")
    grown(tmp_path / "dataset.toml", 3 << 30)
    assert peak_bytes_of_refusal(lambda: ta.open(tmp_path), "limit is 1,048,576") < 20 * MIB


@pytest.mark.parametrize(
    ("size", "message"), [(3 << 30, "limit is 536,870,912"), (512 * MIB, "no PNG, JPEG or TIFF")]
)
def test_a_huge_file_that_is_no_picture_is_not_read_for_its_size(tmp_path, size, message):
    file = file_at(grown(tmp_path / "0.png", size))
    assert peak_bytes_of_refusal(lambda: images.read_size(file), message) < 20 * MIB


def test_a_bus_file_within_the_limit_that_is_no_json_is_not_read(tmp_path):
    file = file_at(grown(tmp_path / "bus.json", 200 * MIB))
    assert peak_bytes_of_refusal(lambda: read_bus(file), "does not start with a JSON") < MIB


@pytest.mark.parametrize("ending", ["png", "jpg", "tif"])
def test_the_size_comes_from_the_header_of_any_format(tmp_path, ending):
    Image.fromarray(np.zeros((6, 8, 3), np.uint8)).save(path := tmp_path / f"picture.{ending}")
    assert images.read_size(file_at(path)) == (8, 6)
    with pytest.raises(ta.DataError, match="is empty"):
        images.read_size(file_at(grown(path, 0)))
