"""Windows, flips and scales, with backends whose right answer is known."""

import numpy as np
import pytest

import tasnir_a2d2 as ta
from baselines.inference.backend import Backend
from baselines.inference.passes import Passes

PIXELS = np.random.default_rng(0).integers(0, 256, (70, 101, 3), np.uint8)


class Channels(Backend):
    """Gives each pixel's colour as its logits, and records the sizes that it is given."""

    def __init__(self):
        self.sizes = []

    def logits(self, pixels):
        self.sizes.append(pixels.shape[1::-1])
        return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) / 64


@pytest.mark.parametrize(
    ("window", "sizes"),
    [(None, [(101, 70)]), ((48, 32), [(48, 32)] * 9), ((100, 500), [(100, 70)] * 2)],
)
def test_windows_are_put_back_in_their_places(window, sizes):
    logits = Passes(window).logits(backend := Channels(), PIXELS, (101, 70))
    np.testing.assert_allclose(logits, PIXELS.transpose(2, 0, 1) / 64, atol=1e-5)
    assert backend.sizes == sizes


def test_windows_that_disagree_leave_no_seam():
    class Counting(Channels):
        def logits(self, pixels):
            return np.full_like(super().logits(pixels), len(self.sizes))

    row = Passes((60, 70)).logits(Counting(), PIXELS, (101, 70))[0, 0]
    assert (row[0], row[-1]) == (1, 3)
    assert np.abs(np.diff(row)).max() < 0.1  # a plain mean would jump by 0.5


def test_only_large_frames_get_windows_by_default():
    assert len(Passes().windows(1920, 1208)) == 1
    assert len(Passes().windows(6000, 4000)) == 4 * 3


def test_flips_and_scales_average_probabilities():
    class LeftHalf(Channels):
        def logits(self, pixels):
            logits = np.zeros_like(super().logits(pixels))
            logits[0, :, : pixels.shape[1] // 2] = np.log(8)  # a probability of 0.8
            return logits

    logits = Passes(flip=True, scales=[2, 0.5]).logits(backend := LeftHalf(), PIXELS, (101, 70))
    assert backend.sizes == [(50, 35), (50, 35), (202, 140), (202, 140)]
    np.testing.assert_allclose(np.exp(logits[0, :, [5, 95]]), (0.8 + 1 / 3) / 2, atol=1e-5)


def test_a_flip_is_undone():
    logits = Passes(flip=True).logits(Channels(), PIXELS, (101, 70))
    np.testing.assert_allclose(logits[0] - logits[1], (PIXELS / 64) @ [1, -1, 0], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"window": w} for w in (512, (8, 64), (64.5, 64), (9000, 9000))]
    + [{"scales": s} for s in ([], [0], [float("nan")], [100], "1,2")],
    ids=str,
)
def test_invalid_options_are_refused(options):
    with pytest.raises(ta.RequestError):
        Passes(**options)


def test_logits_that_would_exhaust_memory_are_refused():
    Passes().require_fit((8000, 6000), (8000, 6000), 18)
    with pytest.raises(ta.RequestError, match="--size"):
        Passes(scales=[2]).require_fit((8000, 6000), (8000, 6000), 18)
