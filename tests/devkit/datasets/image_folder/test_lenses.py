import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.datasets.image_folder.layout import Layout
from tests.tasnir_a2d2.commands.two_cameras import (
    LENSES,
    VIS_FROM_NIR,
    lens_table,
    mismatch,
    write_pairs,
)

REGISTRATION = f"[registration]\nhomography = {VIS_FROM_NIR.tolist()}\n"


@pytest.fixture
def opened(tmp_path):
    data = write_pairs(tmp_path / "data", 1, has_lenses=True)

    def open_with(description):
        (data / "dataset.toml").write_text(description)
        return ta.open(data)

    return open_with


@pytest.mark.parametrize("model", ["standard", "fisheye"])
def test_undistortion_agrees_with_opencv(opened, model):
    size, matrix, _ = LENSES["image"]
    distortion = np.array([[-0.2, 0.05, 0.002, -0.001]])
    table = f"size = {list(size)}\nmatrix = {matrix}\ndistortion = {distortion.tolist()}"
    sample, matrix = opened(f'[Image-Lens]\n{table}\nmodel = "{model}"')[0], np.array(matrix, float)
    if model == "fisheye":
        expected = cv2.fisheye.undistortImage(sample.image(), matrix, distortion, Knew=matrix)
    else:
        expected = cv2.undistort(sample.image(), matrix, distortion)
    assert np.abs(sample.undistorted().image() - expected.astype(float)).mean() < 0.3
    assert sample.undistorted().camera.model == "pinhole"


def test_nir_follows_both_lenses_also_in_a_pack(opened, tmp_path):
    assert mismatch(opened(REGISTRATION)[0]) > 10
    dataset = opened(lens_table("image") + lens_table("nir") + REGISTRATION)
    ta.convert(dataset, tmp_path / "pack", to="hdf5", workers=1)
    for frames in dataset, ta.open(tmp_path / "pack"):
        assert mismatch(frames[0]) < 3 and mismatch(frames.undistorted()[0]) < 3
        assert not ta.check(frames, workers=1).findings


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("size = [400, 300]", "size = [800, 600]", "is 400x300, but .* is for size"),
        ("size = [400, 300]", "", "size"),
        ("[0, 0, 1]", "[204, 147, 1]", "must have the form"),
        (", -0.001, 0]", ", -0.001]", "fit two models"),
        (", -0.001, 0]", ", 0, 0, 0.1, 0, 0]", "has 8 coefficients"),
        ("size", 'model = ""\nsize', "no lens model"),
        ("size", "nir_bits = 12\nsize", r"Move it above \[image_lens\]"),
    ],
)
def test_a_wrong_lens_is_refused(opened, old, new, cause):
    with pytest.raises(ta.DataError, match=cause):
        opened(lens_table("image").replace(old, new)).undistorted()[0].image()


def test_what_is_missing_is_named(opened):
    with pytest.raises(ta.MissingError, match="image_lens"):
        opened(lens_table("nir")).undistorted()[0].image()
    with pytest.raises(ta.DataError, match="calibrate nir"):
        opened(lens_table("nir"))[0].nir()


def test_only_a_stated_lens_changes_the_stored_hash(opened):
    assert repr(Layout()).endswith("nir_channel=None, nir_stretch=False, registration=None)")
    stamps = {opened(lens_table(role)).source.stamp(0) for role in LENSES}
    assert len(stamps | {opened("").source.stamp(0)}) == 3


def test_a_job_undistorts_by_the_stated_lens(opened, tmp_path):
    dataset = opened(lens_table("image") + lens_table("nir") + REGISTRATION).undistorted()
    ta.convert(dataset, tmp_path / "pack", to="hdf5", workers=1)
    assert np.array_equal(ta.open(tmp_path / "pack")[0].image(), dataset[0].image())
    with pytest.raises(ta.MissingError, match="image_lens"):
        ta.convert(opened(REGISTRATION).undistorted(), tmp_path / "other", to="hdf5")
