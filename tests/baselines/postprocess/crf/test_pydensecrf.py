"""Against pydensecrf, on real images with probabilities made from their labels."""

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

from baselines.postprocess.crf import dense_crf
from benchmarks.crf import plain_pydensecrf, read_resized, read_scene
from devkit.errors import RequestError
from tests.baselines.postprocess.crf.scenes import blocks

pytest.importorskip("pydensecrf.densecrf", reason="needs the pydensecrf extra")

SIZE = 480, 300


def assert_agrees(result, expected, probs):
    agree = result.argmax(0) == expected.argmax(0)
    changed = expected.argmax(0) != probs.argmax(0)
    assert changed.mean() > 0.05
    assert agree.mean() >= 0.999
    assert agree[changed].mean() >= 0.999
    assert np.abs(result - expected).mean() < 1e-4


@pytest.mark.parametrize(
    ("name", "classes", "theta_alpha"), [("A2D2", 9, 80), ("CamVid", 12, 10), ("GOOSE", 23, 10)]
)
def test_agrees_with_its_image_call(real_data, name, classes, theta_alpha):
    probs, image = read_scene(real_data, name, SIZE, classes)
    expected = plain_pydensecrf(probs, image, theta_alpha)
    assert_agrees(dense_crf(probs, image, theta_alpha), expected, probs)


@pytest.mark.parametrize("channels", [[3], [0, 1, 2, 3, 4]], ids=["nir", "vis+nir+ndvi"])
def test_back_ends_agree_where_nir_covers_part_of_the_image(real_data, channels):
    probs, image = read_scene(real_data, "GOOSE", SIZE, 8)
    nir = read_resized(real_data, "goose/**/*_nir.png", SIZE, cv2.IMREAD_GRAYSCALE).astype(
        np.float32
    )
    nir[:40] = nir[:, -70:] = np.nan
    guide = np.dstack([image, nir, 255 * nir / (nir + image[..., 2] + 1)])[..., channels]
    assert_agrees(dense_crf(probs, guide), dense_crf(probs, guide, backend="pydensecrf"), probs)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 6])
@pytest.mark.parametrize("weights", [(2, 1), (2, 0), (0, 1)])
def test_back_ends_give_the_same_probabilities(channels, weights):
    probs, guide = blocks(70, 32, channels=channels)
    arguments = probs, guide, 7.3, 11.1, 2.3, *weights, 3
    assert_allclose(dense_crf(*arguments), dense_crf(*arguments, "pydensecrf"), atol=1e-3)


def test_widths_that_overflow_its_keys_are_refused():
    with pytest.raises(RequestError, match="too small for pydensecrf"):
        dense_crf(*blocks(), theta_beta=1e-3, backend="pydensecrf")
