"""Against pydensecrf, on real images with probabilities made from their labels."""

import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

from baselines.crf import dense_crf
from devkit.errors import RequestError
from tests.crf.scenes import blocks, noisy_probs

densecrf = pytest.importorskip("pydensecrf.densecrf", reason="needs the pydensecrf extra")

SIZE = 480, 300
SCENES = {
    "a2d2": ("a2d2/**/*camera_frontcenter_000000250.png", "a2d2/**/*label_*_000000250.png", 9),
    "camvid": ("camvid/test/0001TP_008550.jpg", "camvid/testannot/0001TP_008550.png", 12),
    "goose": ("goose/**/*_vis.png", "goose/**/*_labelids.png", 23),
}


def read(pattern, flags):
    if "A2D2_TEST_DATA" not in os.environ:
        pytest.skip("set A2D2_TEST_DATA to the folder of real data")
    image = cv2.imread(str(next(Path(os.environ["A2D2_TEST_DATA"]).glob(pattern))), flags)
    return cv2.resize(image, SIZE, interpolation=cv2.INTER_NEAREST)


def scene(name):
    image, label, classes = SCENES[name]
    return noisy_probs(read(label, cv2.IMREAD_GRAYSCALE), classes), read(image, cv2.IMREAD_COLOR)


def assert_agrees(result, expected, probs):
    agree = result.argmax(0) == expected.argmax(0)
    changed = expected.argmax(0) != probs.argmax(0)
    assert changed.mean() > 0.1
    assert agree.mean() >= 0.999
    assert agree[changed].mean() >= 0.999
    assert np.abs(result - expected).mean() < 1e-4


@pytest.mark.parametrize(("name", "theta_alpha"), [("a2d2", 80), ("camvid", 10), ("goose", 10)])
def test_agrees_with_its_image_call(name, theta_alpha):
    probs, image = scene(name)
    model = densecrf.DenseCRF2D(*SIZE, len(probs))
    model.setUnaryEnergy(-np.log(probs).reshape(len(probs), -1))
    model.addPairwiseGaussian(sxy=3, compat=3)
    model.addPairwiseBilateral(sxy=theta_alpha, srgb=13, rgbim=image, compat=10)
    expected = np.array(model.inference(5)).reshape(probs.shape)
    assert_agrees(dense_crf(probs, image, theta_alpha), expected, probs)


@pytest.mark.parametrize("channels", [[3], [0, 1, 2, 3, 4]], ids=["nir", "vis+nir+ndvi"])
def test_back_ends_agree_where_nir_covers_part_of_the_image(channels):
    probs, image = scene("goose")
    nir = read("goose/**/*_nir.png", cv2.IMREAD_GRAYSCALE).astype(np.float32)
    nir[:40] = nir[:, -70:] = np.nan
    guide = np.dstack([image, nir, 255 * nir / (nir + image[..., 2] + 1)])[..., channels]
    probs = probs[:8]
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
