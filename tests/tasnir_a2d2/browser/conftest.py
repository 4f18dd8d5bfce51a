import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.tasnir_a2d2.browser.client import serve

MARKUP = "<img src=x onerror=window.hacked=1>"


@pytest.fixture(scope="package")
def server(labelled):
    with serve(labelled) as running:
        yield running


def write_field(folder, names):
    """VIS+NIR frames. Frame n has the grey value 3n, and plants in its first n % 8 columns."""
    for kind in "rgb", "nir", "labels":
        (folder / "train" / kind).mkdir(parents=True)
    for number, name in enumerate(names):
        label = np.zeros((12, 16), np.uint8)
        label[:, : number % 8] = 1
        rgb, nir = np.full((12, 16, 3), 3 * number, np.uint8), np.full((12, 16), 210, np.uint8)
        for kind, pixels in ("rgb", rgb), ("nir", nir), ("labels", label):
            cv2.imwrite(folder / "train" / kind / f"{name}.png", pixels)
    return ta.open(folder, classes=["soil", MARKUP])


@pytest.fixture
def field(tmp_path):
    """Seventy frames, which fill more than one page of the grid."""
    return write_field(tmp_path / "field", [f"f{number:02}" for number in range(70)])
