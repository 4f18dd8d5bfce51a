import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from benchmarks.checking import distorter
from tasnir_a2d2.checks.distortion import lidar_edges
from tasnir_a2d2.synthetic.rig import Misalignment
from tests.support import LIDAR_KEY, edit_npz
from tests.tasnir_a2d2.checks.damage import KEY, repaint

SCENE = "20180810_150607"
CAMERAS = ("front_center", "side_left")  # the telecam and a fisheye
KEYS = [f"{SCENE}/{camera}" for camera in CAMERAS]


def write(folder, **options):
    usual = {"seconds": 3, "every": 20, "scale": 0.2, "lidar_density": 0.5, "cameras": CAMERAS}
    ta.synthetic.write_drive(folder, **usual | options)
    return folder


def images_of(folder, camera):
    return sorted(folder.rglob(f"cam_{camera}/*.png"))


def distort(folder, cameras=CAMERAS):
    for camera in cameras:
        change = distorter(folder, camera)
        for path in images_of(folder, camera):
            repaint(path, change)
    return folder


def measured(*sources, **options):
    report = ta.check(ta.open(*sources, **options), workers=1)
    return [images.measured for images in report.stored.values()]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Undistorted, and with a calibration that is a little off, as a real one is."""
    errors = dict.fromkeys(CAMERAS, Misalignment((0.2, -0.3, 0.4)))
    return write(tmp_path_factory.mktemp("published"), seed=40, camera_errors=errors)


@pytest.fixture
def copy(published, tmp_path):
    return shutil.copytree(published, tmp_path / "drive")


@pytest.fixture
def raw(copy):
    return distort(copy)


def test_agreement_is_shown_as_measured(a2d2, published, tmp_path):
    printed = a2d2("check", published, "-o", tmp_path / "report.json").stdout
    assert f"{SCENE} images against lidar: undistorted (front_center, side_left)\n" in printed
    stored = json.loads((tmp_path / "report.json").read_text())["stored"]
    assert stored[KEYS[0]] == {"read_as": "undistorted", "measured": "undistorted", "frames": 5}
    assert ta.CheckReport.load(tmp_path / "report.json") == ta.check(ta.open(published), workers=2)


def test_raw_images_are_an_error_until_the_option_says_so(a2d2, raw):
    findings = json.loads(a2d2("check", raw, "--json", status=1).stdout)["findings"]
    errors = [finding for finding in findings if finding["severity"] == "error"]
    assert [(error["key"], error["kind"]) for error in errors] == [(k, "stored") for k in KEYS]
    assert all("Use --stored raw" in error["message"] for error in errors)
    assert "lidar: raw (front_center, side_left)" in a2d2("check", raw, "--stored", "raw").stdout


def test_a_wrong_option_is_an_error(published):
    errors = ta.check(ta.open(published, stored="raw").undistorted()).errors
    assert [error.key for error in errors] == KEYS
    assert all("Use --stored undistorted" in error.message for error in errors)


def test_each_camera_is_measured_on_its_own(copy):
    (error,) = ta.check(ta.open(distort(copy, ["side_left"]))).errors
    assert error.key == KEYS[1] and "select this one alone" in error.message


def test_a_wrong_reading_is_not_fixed_by_leaving_frames_out(raw):
    images_of(raw, "front_center")[0].write_bytes(b"")
    report, right = ta.check(ta.open(raw)), ta.open(raw, stored="raw")
    with pytest.raises(ta.RequestError, match="use --stored raw"):
        report.usable_frames(ta.open(raw))
    assert report.usable_frames(right).keys() == right[1:].keys()


def test_exclude_refuses_a_wrong_reading(a2d2, raw, tmp_path):
    a2d2("check", raw, "-o", report := tmp_path / "report.json", status=1)
    assert "use --stored raw" in a2d2("info", raw, "--exclude", report, status=2).stderr
    a2d2("info", raw, "--exclude", report, "--stored", "raw")


def test_a_pack_is_told_to_be_made_again(a2d2, raw, tmp_path):
    wrong, right = tmp_path / "wrong", tmp_path / "right"
    a2d2("convert", raw, "--to", "hdf5", "--size", "320x200", "-o", wrong)
    errors = ta.check(ta.open(wrong)).errors
    assert [error.key for error in errors] == KEYS
    assert all("Convert its source again with --stored raw" in error.message for error in errors)
    a2d2("convert", raw, "--to", "hdf5", "--stored", "raw", "--undistort", "-o", right)
    assert measured(right) == ["undistorted"] * 2
    assert len(ta.check(ta.open(raw)).usable_frames(ta.open(right))) == len(ta.open(raw))


@pytest.mark.parametrize(
    "change",
    [
        np.zeros_like,
        lambda image: np.random.default_rng(0).integers(256, size=image.shape, dtype=np.uint8),
        lambda image: cv2.flip(image, 1),
    ],
    ids=["black", "noise", "mirrored"],
)
def test_images_that_fit_neither_reading_are_undecided(a2d2, copy, change):
    for path in copy.rglob("*.png"):
        repaint(path, change)
    assert "lidar: undecided (front_center, side_left)" in a2d2("check", copy).stdout


@pytest.mark.parametrize("count", [0, 1, 40])
def test_a_few_returns_are_undecided(copy, count):
    for path in copy.rglob("*.npz"):
        edit_npz(path, lambda arrays: arrays.update({n: a[:count] for n, a in arrays.items()}))
    assert measured(copy) == ["undecided"] * 2


@pytest.mark.filterwarnings("error")
def test_returns_without_their_own_times_are_undecided(copy):
    for path in copy.rglob("*.npz"):
        edit_npz(path, lambda arrays: arrays["pcloud_attr.timestamp"].fill(1))
    assert measured(copy) == ["undecided"] * 2


def test_a_partial_download_is_no_error(copy):
    shutil.rmtree(next(copy.rglob("lidar/cam_side_left")))
    report = ta.check(ta.open(copy))
    assert not report.errors
    assert (report.stored[KEYS[1]].measured, report.stored[KEYS[1]].frames) == ("undecided", 0)
    (copy / "cams_lidars.json").unlink()
    assert measured(copy) == []


def test_a_large_yaw_error_is_not_taken_for_distortion(tmp_path):
    """In this drive, the wrong reading fits one half of the image well."""
    errors = {"front_center": Misalignment((0, 0, 2))}
    sparse = {"seconds": 6, "scale": 0.125, "lidar_density": 0.3}
    write(tmp_path, seed=7, cameras=["front_center"], camera_errors=errors, **sparse)
    assert measured(distort(tmp_path, ["front_center"])) == ["undecided"]


def test_a_standing_car_is_measured_on_a_bounded_number_of_frames(tmp_path):
    write(tmp_path, seed=41, seconds=1.2, stationary=1.2, every=1, cameras=["front_center"])
    (images,) = ta.check(ta.open(tmp_path)).stored.values()
    assert (images.measured, images.frames) == ("undistorted", 32)


def test_an_edge_that_is_put_into_a_real_cloud_is_found(real):
    """A board hides a strip of the road. The real file's timing has to link the rings."""
    cloud = real[LIDAR_KEY].lidar()
    slope = cloud.xyz[:, 1] / cloud.xyz[:, 0]
    hidden = (np.abs(slope) < 0.1) & (cloud.xyz[:, 0] > 5)
    xyz = np.where(hidden[:, None], cloud.xyz * 3 / cloud.xyz[:, :1], cloud.xyz)
    plain = replace(cloud, xyz=xyz, reflectance=np.zeros_like(cloud.reflectance))
    points, _ = lidar_edges(plain)
    on_board = points[np.isclose(points[:, 0], 3)]
    at_rim = np.abs(np.abs(on_board[:, 1]) - 0.3) < 0.02
    rings = (hidden & (np.abs(slope) > 0.1 - np.radians(0.2))).sum()  # one return of each
    assert at_rim.sum() > 0.6 * rings and len(on_board) < hidden.sum() / 5


def test_a_report_of_the_first_release_opens_whole():
    path = Path(__file__).parent / "stored/report-version-1.json"
    report = ta.CheckReport.load(path)
    assert report.as_json() == json.loads(path.read_text()) | {"stored": {}}
    assert report.error_keys == [KEY]


def test_a_huge_report_is_refused_unread(tmp_path):
    with (path := tmp_path / "report.json").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(ta.DataError, match=r"report\.json.*limit"):
        ta.CheckReport.load(path)
