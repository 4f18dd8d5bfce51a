import json
import shutil
import tomllib

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import tasnir_a2d2 as ta
from benchmarks.registration import error
from tasnir_a2d2.cli import main
from tests.tasnir_a2d2.commands.two_cameras import (
    VIS_FROM_NIR,
    lens_table,
    mismatch,
    scene,
    write_pairs,
)


@pytest.fixture
def data(tmp_path):
    return write_pairs(tmp_path / "data")


def adopt(data, out):
    result = ta.calibrate_nir(ta.open(data), out)
    shutil.copy(result.path, result.destination)
    return result


def test_the_command_writes_a_description_that_aligns_the_folder(data, tmp_path):
    before, out = sorted(data.iterdir()), tmp_path / "out"
    assert "a2d2 calibrate nir" in ta.check(ta.open(data), workers=1).findings[0].message
    run = CliRunner().invoke(main, ["calibrate", "nir", str(data), "-o", str(out)])
    assert run.exit_code == 0 and f"copy {out}/dataset.toml to {data}/dataset.toml" in run.output
    assert sorted(data.iterdir()) == before and Image.open(out / "before_after.png").width > 1800
    pairs = json.loads((out / "report.json").read_text())["pairs"]
    assert [row["after_px"] < 0.3 < 10 < row["before_px"] for row in pairs.values()] == [True] * 2
    shutil.copy(out / "dataset.toml", data)
    assert mismatch(ta.open(data)[0]) < 3
    assert not ta.check(ta.open(data), workers=1).findings


@pytest.mark.parametrize(
    "old",
    [
        "[Registration]\nhomography = [\n[1, 0, 0],\n[0, 1, 0],\n[0, 0, 1]]\n",
        "registration = { homography = [[1, 0, 0], [0, 1, 0], [0, 0, 1]] }\n",
    ],
)
def test_other_settings_and_comments_are_kept(data, tmp_path, old):
    own = f'# our rig\nexclude = "old/"  # blurred\n{old}[splits]\nall = "val"\n'
    (data / "dataset.toml").write_bytes(own.replace("\n", "\r\n").encode("utf-8-sig"))
    text = adopt(data, tmp_path / "out").path.read_text()
    assert text.startswith('# our rig\nexclude = "old/"  # blurred\n')
    assert list(tomllib.loads(text)) == ["exclude", "splits", "registration"]
    assert mismatch(ta.open(data)["val/1"]) < 3


def test_stated_lenses_are_removed_first(tmp_path):
    data = write_pairs(tmp_path / "data", 1, has_lenses=True)
    assert "[image_lens]" in ta.calibrate_nir(ta.open(data), tmp_path / "without").notes[-1]
    (data / "dataset.toml").write_text(lens_table("image") + lens_table("nir"))
    result = adopt(data, tmp_path / "with")
    assert error(result.homography, VIS_FROM_NIR, (scene(0), np.zeros((280, 320)))) < 0.2
    assert not result.notes and mismatch(ta.open(data)[0]) < 3


@pytest.mark.parametrize("description", ["", 'orientation = "stored"'])
def test_a_turned_image_keeps_fitting(data, tmp_path, description):
    (tags := Image.Exif())[274] = 6
    for path in data.glob("*_rgb.png"):
        Image.open(path).copy().save(path, exif=tags)
    (data / "dataset.toml").write_text(description)
    size = ta.open(data)[0].size
    adopt(data, tmp_path / "out")
    assert mismatch(ta.open(data)[0]) < 3
    assert ta.open(data)[0].size == ((400, 300) if description else size)


def test_check_points_to_the_command_if_nir_is_shifted(tmp_path):
    cv2.imwrite(str(tmp_path / "0_rgb.png"), scene(0))
    cv2.imwrite(str(tmp_path / "0_nir.png"), np.roll(scene(0), 9, axis=1))
    (finding,) = ta.check(ta.open(tmp_path), workers=1).findings
    assert finding.kind == "misaligned" and "a2d2 calibrate nir" in finding.message


def test_nothing_is_written_after_a_refusal(data, tmp_path):
    dataset, out = ta.open(data), tmp_path / "out"
    with pytest.raises(ta.RequestError, match="inside the data set"):
        ta.calibrate_nir(dataset, data / "out")
    with pytest.raises(ta.RequestError, match="cannot be cropped"):
        ta.calibrate_nir(dataset.resized(width=40, height=30), out)
    with pytest.raises(ta.RequestError, match="from 1 to 100"):
        ta.calibrate_nir(dataset, out, pairs=0)
    with pytest.raises(ta.RequestError, match="one folder of images"):
        ta.calibrate_nir(ta.Sample.from_arrays(scene(0), scene(0)), out)
    cv2.imwrite(str(data / "1_nir.png"), scene(5))
    with pytest.raises(ta.DataError, match=r"1_nir.png.* is 400x300, but 0_nir.png is 320x280"):
        ta.calibrate_nir(ta.open(data), out)
    with pytest.raises(ta.UndeterminedError):
        ta.calibrate_nir(ta.open(data)[1], out)
    assert not out.exists()
