import re

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import file_of
from tests.tasnir_a2d2.checks.damage import KEY, only_error, repaint, shifted, undistorted


def offset(finding):
    assert finding.kind == "misaligned"
    return int(re.search(r"about (\d+) px", finding.message)[1])


@pytest.mark.parametrize(("times", "words"), [(1, "once"), (2, "twice"), (7, "7 times")])
def test_real_image_undistorted_without_its_label(real_copy, times, words):
    repaint(
        file_of(real_copy, KEY, "camera", ".png"), lambda i: undistorted(i, real_copy, times=times)
    )
    error = only_error(real_copy)
    assert error.kind == "misaligned" and f"image was undistorted {words}" in error.message
    (real_copy / "cams_lidars.json").unlink()
    assert only_error(real_copy).kind == "misaligned"


@pytest.mark.parametrize(("right", "down"), [(12, 0), (-30, 40), (0, -150)])
def test_real_image_shifted(real_copy, right, down):
    repaint(file_of(real_copy, KEY, "camera", ".png"), lambda image: shifted(image, right, down))
    assert offset(only_error(real_copy)) == pytest.approx(np.hypot(right, down), abs=3)


@pytest.mark.parametrize(
    ("name", "step", "modalities"),
    [
        ("a2d2", 1, ["label"]),
        ("camvid", 20, ["label"]),
        ("cwfid", 10, ["label", "nir"]),
        ("goose", 1, ["label", "nir"]),
        ("epfl", 1, ["nir"]),
    ],
)
def test_real_data_is_aligned(real_data, name, step, modalities):
    report = ta.check(ta.open(real_data / name)[::step], workers=1)
    assert not report.errors and list(report.alignment) == modalities
    assert all(states["aligned"] > 5 * states["undecided"] for states in report.alignment.values())


@pytest.mark.parametrize("key", [KEY, "20181107_133258/front_left/400"])
def test_both_lenses(frames, key):
    camera = key.split("/")[1]
    repaint(file_of(frames, key, "camera", ".png"), lambda i: undistorted(i, frames, camera))
    assert "undistorted once" in only_error(frames, key).message


def test_packs_keep_the_fault_in_any_view(frames, tmp_path):
    repaint(
        file_of(frames, KEY, "camera", ".png"), lambda image: undistorted(image, frames, times=2)
    )
    view = ta.open(frames).undistorted().cropped(left=20, top=30, width=440, height=250)
    ta.convert(view.resized(width=400, height=200), tmp_path / "pack", to="hdf5")
    report = ta.check(ta.open(tmp_path / "pack"))
    assert report.error_keys == [KEY]
    assert report.alignment["label"] == {"aligned": 5, "misaligned": 1, "undecided": 0}


def test_label_of_another_frame(frames):
    other = file_of(frames, "20181107_133258/front_left/400", "label", ".png")
    file_of(frames, KEY, "label", ".png").write_bytes(other.read_bytes())
    assert only_error(frames).kind == "misaligned"


@pytest.mark.parametrize(
    "change",
    [
        np.zeros_like,
        lambda image: cv2.GaussianBlur(image, (0, 0), 25),
        lambda image: np.random.default_rng(0).integers(0, 9, image.shape, np.uint8),
        lambda image: np.random.default_rng(0).integers(0, 256, image.shape, np.uint8),
    ],
    ids=["black", "blurred", "dark", "noise"],
)
def test_images_without_edges_are_undecided(frames, change):
    repaint(file_of(frames, KEY, "camera", ".png"), change)
    (finding,) = ta.check(ta.open(frames).select(key=KEY)).findings
    assert (finding.kind, finding.severity) == ("undecided", "warning")


@pytest.mark.parametrize("length", [9, 15, 21])
def test_motion_blur_is_no_error(frames, length):
    for path in frames.rglob("*_camera_*.png"):
        repaint(path, lambda image: cv2.blur(image, (length, 1)))
    assert not ta.check(ta.open(frames)).errors


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (1500, 1), (12, 12)])
def test_tiny_images(pairs, size):
    for path in pairs.rglob("*.png"):
        repaint(path, lambda image: cv2.resize(image, size, interpolation=cv2.INTER_NEAREST))
    assert ta.check(ta.open(pairs)).alignment["nir"]["undecided"] == 2


def test_nir_shifted(pairs):
    repaint(pairs / "train/000001_nir.png", lambda nir: shifted(nir, 4, -3))
    (error,) = ta.check(ta.open(pairs)).findings
    assert (error.key, offset(error)) == ("train/000001", 5) and error.message.startswith("NIR")


def test_nir_warped(pairs):
    homography = np.array([[1.03, 0.02, -6], [0.01, 0.97, 2], [6e-5, 0, 1]])
    repaint(
        pairs / "train/000000_nir.png", lambda n: cv2.warpPerspective(n, homography, (480, 192))
    )
    assert only_error(pairs, "train/000000").kind == "misaligned"


def test_nir_may_be_inverted_smaller_and_deeper(pairs):
    path = pairs / "train/000000_nir.png"
    repaint(path, lambda nir: cv2.resize(255 - nir, (240, 96)).astype(np.uint16) * 257)
    assert ta.check(ta.open(pairs)).alignment["nir"]["aligned"] == 2
