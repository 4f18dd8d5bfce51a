"""Against mean-field inference with the full kernel matrices, and cases with a known answer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import softmax

from baselines.postprocess.crf import dense_crf
from tests.baselines.postprocess.crf.scenes import blocks


def exact(probs, guide, theta_alpha=10, theta_beta=13, theta_gamma=3, weights=(10, 3), steps=5):
    position = np.indices(probs.shape[1:]).reshape(2, -1).T
    values = guide.reshape(len(position), -1).astype(np.float64)
    appearance = np.hstack([position / theta_alpha, values / theta_beta])
    pairwise = 0
    for features, weight in zip((appearance, position / theta_gamma), weights, strict=True):
        kernel = np.exp(-cdist(features, features, "sqeuclidean") / 2)
        degree = kernel.sum(axis=1)
        pairwise += weight * kernel / np.sqrt(np.outer(degree, degree))
    beliefs = prior = probs.reshape(len(probs), -1).astype(np.float64)
    for _ in range(steps):
        beliefs = softmax(np.log(prior) + beliefs @ pairwise, axis=0)
    return beliefs.reshape(probs.shape)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 6])
def test_follows_exact_inference(channels):
    probs, guide = blocks(channels=channels)
    result, expected = dense_crf(probs, guide), exact(probs, guide)
    assert (expected.argmax(0) != probs.argmax(0)).mean() > 0.2
    assert (result.argmax(0) == expected.argmax(0)).mean() > 0.98


@pytest.mark.parametrize("weights", [(2, 0), (0, 2), (2, 1)])
def test_one_update_is_close_to_the_exact_one(weights):
    probs, guide = blocks()
    result = dense_crf(probs, guide, 10, 13, 3, *weights, iterations=1)
    expected = exact(probs, guide, weights=weights, steps=1)
    assert np.abs(result - expected).mean() < 0.05 * np.abs(probs - expected).mean()


@pytest.mark.parametrize(
    "widths",
    [(1e-3, 13, 1e-3), (1e-9, 1e-9, 1e-9), (1e9, 1e9, 1e9), (1e9, 1e-3, 1e-2), (1e300, 1e-9, 1e30)],
)
@pytest.mark.parametrize("channels", [1, 5])
def test_extreme_widths_leave_nothing_to_approximate(widths, channels):
    probs, guide = blocks(channels=channels)
    result = dense_crf(probs, guide, *widths, 2, 1)
    assert_allclose(result, exact(probs, guide, *widths, weights=(2, 1)), atol=1e-4)


def test_tiny_widths_keep_every_pixel_of_a_large_image_apart():
    probs, guide = blocks(150, 700, classes=2, channels=5)
    result = dense_crf(probs, guide, 5e-324, 5e-324, 5e-324, iterations=1)
    assert_allclose(result, softmax(np.log(probs) + 13 * probs, axis=0), atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (2, 2), (65, 3), (1, 225)])
@pytest.mark.parametrize("classes", [1, 8, 9, 55])
def test_odd_shapes(size, classes):
    probs, guide = blocks(*size, classes)
    widths = 1e9, 1e9, 1e-3
    result = dense_crf(probs, guide, *widths, 2, 1)
    assert result.dtype == np.float32
    assert_allclose(result, exact(probs, guide, *widths, weights=(2, 1)), atol=1e-5)


@pytest.mark.parametrize(
    "off", [{"iterations": 0}, {"appearance_weight": 0, "smoothness_weight": 0}]
)
def test_switched_off_it_only_normalises(off):
    probs, guide = blocks()
    assert_allclose(dense_crf(7 * probs, guide, **off), probs, rtol=1e-6)


@pytest.mark.parametrize("weight", [10, 1e9])
def test_pixels_without_a_preference_follow_their_surroundings(weight):
    probs = np.zeros((3, 20, 20))
    probs[1] = 1
    probs[:, 8:11, 8:11] = 0
    result = dense_crf(probs, np.zeros((20, 20)), appearance_weight=weight)
    assert result[1].min() > 0.99
    assert_allclose(result.sum(axis=0), 1, atol=1e-6)


def test_pixels_without_any_channel_get_smoothness_alone():
    probs, guide = blocks(channels=1)
    guide[:, 20:] = np.nan
    result = dense_crf(probs, guide, smoothness_weight=0)
    assert_allclose(result[..., 20:], probs[..., 20:], rtol=1e-5)
    alone = dense_crf(probs[..., :20], guide[:, :20], smoothness_weight=0)
    assert_allclose(result[..., :20], alone, atol=1e-4)
    assert_array_equal(
        dense_crf(probs, np.full_like(guide, np.nan)), dense_crf(probs, guide, appearance_weight=0)
    )


@pytest.mark.parametrize("theta_beta", [13, 1e9])
def test_pixels_without_nir_are_compared_on_the_other_channels(theta_beta):
    probs, guide = blocks(channels=4)
    guide[:, 20:, 3] = np.nan
    result = dense_crf(probs, guide, theta_beta=theta_beta, appearance_weight=2, iterations=1)
    apart = np.nan_to_num(guide, nan=1e15)
    expected = exact(probs, apart, theta_beta=theta_beta, weights=(2, 3), steps=1)
    assert np.abs(result - expected).mean() < 0.05 * np.abs(probs - expected).mean()
