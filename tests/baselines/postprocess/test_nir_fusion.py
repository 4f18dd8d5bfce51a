import numpy as np
import pytest
from scipy import stats

from baselines.postprocess.nir_fusion import count_cells, fuse_index, fusion_table, histogram_cells
from baselines.postprocess.pipeline import Fusion

MEANS, SPREAD = np.array([0.1, 0.16]), 0.03  # both would share one of the paper's bins


@pytest.fixture(scope="module")
def scene():
    """A large and a small class with normal index values. A third has no pixels."""
    random = np.random.default_rng(0)
    label = (random.random((400, 500)) < 0.1).astype(np.uint8)
    values = random.normal(MEANS[label], SPREAD).astype(np.float32)
    label[0], values[1] = 255, np.nan
    return label, values, random.dirichlet([1, 1, 1], label.shape).transpose(2, 0, 1).astype("f4")


def fuse(scene, method, index="ndvi", weight=1.0, nir=None, **settings):
    label, values, probs = scene
    cells = histogram_cells(values, 0 * label if nir is None else nir, index)
    fusion = Fusion(method, index, weight, **settings)
    return fuse_index(probs, cells, fusion_table(count_cells(cells, label, 3), fusion), fusion)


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
    label, values, probs = scene
    found = fuse((label, np.where(label == 1, 0.9, values), np.ones_like(probs)), "evidence")[:, 2:]
    factors = found / found[2]  # two classes that never meet: twice their mixture, or nothing
    np.testing.assert_allclose(factors[:2].max(0), 2, atol=0.03)
    np.testing.assert_allclose(factors[:2].min(0), 0.015, atol=0.006)


def test_brightness_parts_classes_of_one_index_value(scene):
    label, values, probs = scene
    flat = label, np.zeros_like(values), np.ones_like(probs)
    found = fuse(flat, "evidence", nir=label * np.uint8(100), brightness=True)
    assert (found.argmax(0) == label)[1:].all()
    np.testing.assert_allclose(fuse(flat, "evidence", nir=label * np.uint8(100)), 1 / 3, atol=1e-6)


def test_the_prior_follows_the_class_sizes(scene):
    found = fuse((*scene[:2], np.ones_like(scene[2])), "evidence", weight=0, prior=1)
    assert found[:, 5, 5] == pytest.approx(np.array([9, 1, 3]) / 13, abs=0.01)


def test_a_saturated_pixel_counts_as_a_lower_bound(scene):
    label, values, probs = scene
    fusion = Fusion("evidence", "ndvi", 1)
    table = fusion_table(count_cells(histogram_cells(values, 0 * label, "ndvi"), label, 3), fusion)
    cells = histogram_cells(values, 0 * label, "ndvi", saturated=np.ones(label.shape, bool))
    found = fuse_index(np.ones_like(probs), cells, table, fusion)[:2, 2:]
    above = stats.norm.sf(values[2:], MEANS[:, None, None], SPREAD)
    assert np.abs(found[1] / found.sum(0) - above[1] / above.sum(0)).mean() < 0.03


def test_the_ends_of_a_range_are_inside_it():
    cells = histogram_cells(np.float32([-1 / 3, 2, np.nan]), np.uint8([0, 255, 0]), "evi")
    [counts] = count_cells(cells, np.uint8([0, 0, 0]), 1)
    assert (counts[0, 0], counts[-1, -1], counts.sum()) == (1, 1, 2)
