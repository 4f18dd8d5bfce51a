import numpy as np
import pytest

from baselines.stages.fusion import count_levels, fused, levels_of, likelihood_ratios
from baselines.stages.pipeline import Fusion

MEANS, SPREAD = np.array([0.1, 0.16]), 0.03  # both would share one of the paper's bins


@pytest.fixture(scope="module")
def scene():
    """A large and a small class with normal index values. A third has no pixels."""
    random = np.random.default_rng(0)
    label = (random.random((400, 500)) < 0.1).astype(np.uint8)
    values = random.normal(MEANS[label], SPREAD).astype(np.float32)
    label[0], values[1] = 255, np.nan
    return label, values, random.dirichlet([1, 1, 1], label.shape).transpose(2, 0, 1).astype("f4")


def fuse(scene, method, index="ndvi", weight=1.0):
    label, values, probs = scene
    levels = levels_of(values, index)
    return fused(probs, levels, count_levels(levels, label, 3), Fusion(method, index, weight))


@pytest.mark.parametrize(
    ("index", "edges"), [("ndvi", np.linspace(-1, 1, 17)), ("evi", np.linspace(-1 / 3, 2, 21))]
)
def test_equation_9(scene, index, edges):
    label, values, probs = (part[..., 2:, :] for part in scene)
    expected = probs.astype(float)
    for k in (0, 1):
        counts = np.histogram(values[label == k], edges)[0]
        expected[k] += 0.75 * (counts / counts.sum())[np.digitize(values, edges) - 1]
    found = fuse(scene, "histogram", index, 0.75)[:, 2:]
    np.testing.assert_allclose(found, expected / expected.sum(0), atol=1e-6)


def test_evidence_is_bayes_rule(scene):
    _, values, probs = scene
    density = np.exp(-0.5 * ((values[2:] - MEANS[:, None, None]) / SPREAD) ** 2)
    exact, found = probs[:2, 2:] * density, fuse(scene, "evidence")[:2, 2:]
    assert np.abs(found[1] / found.sum(0) - exact[1] / exact.sum(0)).mean() < 0.02


@pytest.mark.parametrize("method", ["histogram", "evidence"])
def test_pixels_without_nir_keep_their_probabilities(scene, method):
    np.testing.assert_allclose(fuse(scene, method)[:, 1], scene[2][:, 1], atol=1e-6)


def test_no_class_is_ruled_out_and_an_absent_one_has_no_evidence(scene):
    counts = count_levels(levels_of(scene[1], "ndvi"), scene[0], 3)
    assert counts.sum() == 398 * 500
    assert likelihood_ratios(counts).min() >= 0.01
    np.testing.assert_allclose(likelihood_ratios(counts)[2], 1)
    np.testing.assert_allclose(likelihood_ratios(0 * counts), 1)


def test_the_ends_of_a_range_are_inside_it():
    counts = count_levels(levels_of(np.float32([-1 / 3, 2]), "evi"), np.uint8([0, 0]), 1)
    assert (counts[0, 0], counts[0, -1]) == (1, 1)
