import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from benchmarks.registration import error, real_pairs, warped
from devkit.calibration.nir.pyramid import Pyramid
from devkit.calibration.nir.registration import ImagePair, register
from tests.tasnir_a2d2.commands.two_cameras import scene


def fit(*pairs):
    return register({f"p{n}": ImagePair(*map(Pyramid.of, pair)) for n, pair in enumerate(pairs)})


@pytest.mark.parametrize(("name", "limit"), [("epfl", 1), ("goose", 2)])
def test_a_real_pair_is_registered_after_a_random_warp(real_data, name, limit):
    pairs, truth = warped(real_pairs(name), np.random.default_rng(2))
    assert error(fit(*pairs).vis_from_nir, truth, pairs[0]) < limit


@pytest.mark.parametrize(
    "nir_from_vis",
    [[[0, 1.1, -20], [-1.1, 0, 400], [0, 0, 1]], [[-0.9, 0.1, 330], [0.1, 0.9, 0], [0, 2e-4, 1]]],
    ids=["quarter turn", "mirrored"],
)
def test_any_mounting_with_reversed_contrast_and_12_bits(nir_from_vis):
    vis, warp = scene(0), np.array(nir_from_vis)
    pair = vis, cv2.warpPerspective((255 - vis).astype(np.uint16) * 16, warp, (340, 340))
    assert error(fit(pair).vis_from_nir, np.linalg.inv(warp), pair) < 0.2


def moved(image, pixels=5):
    noise = np.random.default_rng(0).normal(0, 2, image.shape)
    return image, (np.roll(image, pixels, axis=1) + noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        ([(scene(0), scene(1))], "could not be matched in p0"),
        ([(scene(0), 0 * scene(0))], "could not be matched"),
        ([(scene(0)[:1, :9], scene(0)[:1, :9])], "could not be matched"),
        ([moved(np.tile(scene(0)[:1], (300, 1)))], "could not be matched"),
        ([moved(np.tile(scene(0)[:60, :50], (5, 8)))], "pattern that repeats"),
        (
            [moved(np.pad(scene(0)[:150, :170], [(0, 330), (0, 470)], "edge"))],
            "Too little of the view",
        ),
        ([moved(scene(0)), moved(scene(1), 11)], r"disagree: .* up to [56]\.\d px"),
    ],
    ids=["unrelated", "blank", "tiny", "stripes", "tiles", "corner", "camera moved"],
)
def test_it_refuses_where_it_cannot_tell(pairs, cause):
    with pytest.raises(ta.UndeterminedError, match=cause):
        fit(*pairs)


def test_parallax_is_no_disagreement():
    rows, columns = np.indices(scene(0).shape, np.float32)
    pairs = []
    for seed, share_of_ground in enumerate([0.15, 0.85, 0.2, 0.8]):  # the rest is far away
        shifts = np.where(columns < 400 * share_of_ground, 2 + rows / 75, 0)
        pairs.append(
            (scene(seed), cv2.remap(scene(seed), columns + shifts, rows, cv2.INTER_LINEAR))
        )
    assert not fit(*pairs).left_out


def test_a_few_bad_pairs_are_named_and_do_not_shift_the_result():
    good = [moved(scene(seed)) for seed in range(5)]
    found = fit((scene(7), 0 * scene(7)), moved(scene(6), 25), *good)
    assert list(found.left_out) == ["p0", "p1"] and "px from the others" in found.left_out["p1"]
    assert error(found.vis_from_nir, np.array([[1, 0, -5.0], [0, 1, 0], [0, 0, 1]]), good[0]) < 0.1
