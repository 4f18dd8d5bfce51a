"""A picture whose colours spell their own position shows where each view takes its pixels from."""

import json

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import optical

WIDTH, HEIGHT = 240, 150
RAW = [[140, 0, 121], [0, 139, 78], [0, 0, 1]]
UNDISTORTED = [[125, 0, 119], [0, 131, 80], [0, 0, 1]]
LENSES = {"Telecam": [-0.12, 0, 0, 0, 0], "Fisheye": [-0.04, 0.01, 0, 0]}
VIEWS = {
    "stored": lambda s: s,
    "undistorted": lambda s: s.undistorted(),
    "cropped": lambda s: s.cropped(left=30, top=70, width=150, height=70),
    "halved": lambda s: s.resized(width=120, height=75),
    "enlarged": lambda s: s.resized(width=333, height=301),
    "fractional": lambda s: s.resized(width=170, height=91).cropped(
        left=11, top=7, width=120, height=61
    ),
    "all": lambda s: (
        s.undistorted().cropped(left=9, top=20, width=210, height=120).resized(width=70, height=48)
    ),
}


@pytest.fixture(scope="module", params=LENSES)
def ramp(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ramp")
    view = {"origin": [0, 0, 0], "x-axis": [1, 0, 0], "y-axis": [0, 1, 0]}
    camera = {
        "view": view,
        "Lens": request.param,
        "CamMatrixOriginal": RAW,
        "CamMatrix": UNDISTORTED,
        "Distortion": [LENSES[request.param]],
        "Resolution": [WIDTH, HEIGHT],
    }
    calibration = {"cameras": {"side_left": camera}, "lidars": {}}
    (folder / "cams_lidars.json").write_text(json.dumps(calibration))
    v, u = np.mgrid[:HEIGHT, :WIDTH].astype(np.uint16)
    name = str(folder / "20180101120000_{}_sideleft_000000001.png").format
    cv2.imwrite(name("camera"), np.dstack([u * 0 + 65535, v * 256, u * 256]))
    cv2.imwrite(name("instance"), v << 8 | u)
    return ta.open(folder)[0], request.param


def stored_position(sample, lens):
    """Where the ray of each of the view's pixels meets the stored image, by OpenCV."""
    v, u = np.mgrid[: sample.camera.height, : sample.camera.width]
    rays = optical(sample.camera.unproject(np.column_stack([u.ravel(), v.ravel()])))[:, None]
    project = cv2.fisheye.projectPoints if lens == "Fisheye" else cv2.projectPoints
    uv = project(rays, np.zeros(3), np.zeros(3), np.array(RAW, float), np.array(LENSES[lens]))[0]
    uv = uv.reshape(*u.shape, 2)
    return uv, ((uv > 3) & (uv < (WIDTH - 4, HEIGHT - 4))).all(axis=-1)


@pytest.mark.parametrize("view", VIEWS)
def test_pixels_and_camera_move_together(ramp, view):
    sample = VIEWS[view](ramp[0])
    uv, inside = stored_position(sample, ramp[1])
    assert inside.mean() > 0.5
    assert np.abs(sample.image()[..., :2] / 256 - uv)[inside].max() < 0.1
    ids = sample.instances()
    assert np.abs(np.dstack([ids & 255, ids >> 8]) - uv)[inside].max() < 0.51


def test_an_undistorted_camera_is_a_pinhole_with_m(ramp):
    camera = ramp[0].undistorted().undistorted().camera
    assert (camera.model, camera.distortion.any()) == ("pinhole", False)
    np.testing.assert_array_equal(camera.matrix, UNDISTORTED)


def test_a_chain_resamples_once(ramp):
    sample = ramp[0]
    there_and_back = sample.resized(width=31, height=17).resized(width=WIDTH, height=HEIGHT)
    np.testing.assert_array_equal(there_and_back.image(), sample.image())


def test_stored_overrides_what_the_pictures_are(ramp):
    sample = ta.open(ramp[0].roots, stored="undistorted")[0]
    np.testing.assert_array_equal(sample.camera.matrix, UNDISTORTED)
    np.testing.assert_array_equal(sample.undistorted().image(), ramp[0].image())


@pytest.mark.parametrize(
    "view",
    [
        lambda s: s.cropped(left=200, top=0, width=41, height=10),
        lambda s: s.cropped(left=-1, top=0, width=10, height=10),
        lambda s: s.resized(width=0, height=10),
        lambda s: s.resized(width=10.5, height=10),
        lambda s: s.resized(width=30_000, height=30_000),
    ],
)
def test_impossible_views_are_refused(ramp, view):
    with pytest.raises(ta.RequestError):
        view(ramp[0]).image()
