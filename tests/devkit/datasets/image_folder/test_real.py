import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta
from tests.support import ROOT, size_of


def test_ndvi_medians_of_the_goose_frame(real_data):
    sample = ta.open(real_data / "goose")[0].relabeled("tas500")
    ndvi, label = sample.ndvi(), sample.label()
    for name, median in {"tree crown": 0.25, "forest": 0.22, "gravel": -0.17, "sky": -0.58}.items():
        found = np.median(ndvi[label == sample.taxonomy.index(name)])
        assert found == pytest.approx(median, abs=0.01)


def test_goose_classes_are_the_publishers(real_data):
    rows = list(csv.DictReader((real_data / "goose-classes.csv").read_text().splitlines()))
    goose = ta.taxonomy("goose")
    assert goose.names == tuple(row["name"] for row in rows)
    assert [f"#{bytes(color).hex()}" for color in goose.colors] == [row["color"] for row in rows]


def test_goose_ids_become_tas500_ids():
    table = ta.taxonomy("tas500").lookup_from(ta.taxonomy("goose"))
    goose = [23, 24, 31, 17, 16, 50, 51, 52, 27, 28, 38, 41, 39, 12, 15, 53, 4, 45, 46, 14, 33, 8]
    assert table[goose].tolist() == [0, 1, 2, *range(4, 23)]
    assert table[0] == ta.IGNORE


def test_pixels_equal_pillows(real_data):
    pair = ta.open(real_data / "epfl")["all/0005"]
    assert np.array_equal(pair.image(), Image.open(real_data / "epfl/0005_rgb.tiff"))
    assert np.array_equal(pair.nir(), Image.open(real_data / "epfl/0005_nir.tiff"))
    stored = np.array(Image.open(real_data / "camvid/testannot/0001TP_008550.png"))
    label = ta.open(real_data / "camvid")["test/0001TP_008550"].label()
    assert np.array_equal(label, np.where(stored == 11, 255, stored))


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("camvid", {"train": 367, "val": 51, "test": 39}),
        ("cwfid", {"train": 30, "val": 10, "test": 10}),
        ("goose", {"val": 1}),
        ("epfl", {"all": 1}),
    ],
)
def test_info_and_a_pack(real_data, a2d2, tmp_path, name, splits):
    source = real_data / name
    assert json.loads(a2d2("info", source, "--json").stdout)["splits"] == splits
    if name == "camvid":  # one split is enough
        source = tmp_path / name
        for part in ("test", "testannot"):
            shutil.copytree(real_data / name / part, source / part)
        shutil.copy(real_data / name / "dataset.toml", source)
    a2d2("convert", source, "--to", "hdf5", "-o", tmp_path / "pack")
    dataset, pack = ta.open(source), ta.open(tmp_path / "pack")
    assert pack.keys() == dataset.keys()
    for one, other in zip(dataset, pack, strict=True):
        assert one.modalities == other.modalities
        for modality in one.modalities:
            assert np.array_equal(getattr(one, modality)(), getattr(other, modality)())
    assert size_of(tmp_path / "pack") <= 1.25 * size_of(source)


def test_the_example(real_data, tmp_path):
    example = ROOT / "examples/own_vis_nir_folder.py"
    command = [sys.executable, example, real_data / "goose", tmp_path]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "sky" in output
    assert len(list(tmp_path.rglob("*.png"))) == 1
