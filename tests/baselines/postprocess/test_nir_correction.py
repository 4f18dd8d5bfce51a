"""The correction of NIR, on the real GOOSE frame, whose NIR is changed in known ways."""

import os
from pathlib import Path

import numpy as np
import pytest

import tasnir_a2d2 as ta
from baselines.postprocess.frame import FrameImages
from baselines.postprocess.nir_correction import NirReference
from baselines.postprocess.nir_fusion import NirBands


def exposed(values, gain):
    return (values * float(gain)).round().clip(0, 255).astype(np.uint8)


class Scene:
    def __init__(self, sample):
        frame = FrameImages(sample.resized(width=1024, height=500))
        self.image, self.nir, self.label = frame.image, frame.bands.nir, frame.label
        self.classes = len(sample.taxonomy)
        self.reference = NirReference.fit([(frame.bands, self.label)], self.classes)

    def bands(self, nir, image=None):
        return NirBands.of(self.image if image is None else image, nir, np.ones(nir.shape, bool))

    def probabilities(self, grid):
        """A network that gives the true class 60%."""
        is_true = np.arange(self.classes)[:, None, None] == self.label[grid]
        return np.float32(0.6 * is_true + 0.4 / self.classes)

    def mask(self, nir):
        return self.reference.corrected(self.bands(nir), self.probabilities).mask


@pytest.fixture(scope="module")
def scene():
    if "A2D2_TEST_DATA" not in os.environ:
        pytest.skip("needs the real files in A2D2_TEST_DATA")
    return Scene(ta.open(Path(os.environ["A2D2_TEST_DATA"]) / "goose").relabeled("tas500")[0])


@pytest.mark.parametrize(("nir_gain", "image_gain"), [(0.35, 1), (1, 1), (2, 1), (0.5, 0.7)])
def test_both_gains_are_recovered(scene, nir_gain, image_gain):
    bands = scene.bands(exposed(scene.nir, nir_gain), exposed(scene.image, image_gain))
    found = scene.reference.gains(bands, scene.probabilities)
    assert found == pytest.approx([nir_gain / image_gain, nir_gain], rel=0.08)


def test_16_bits_give_the_gains_of_8(scene):
    eight, sixteen = (
        scene.reference.corrected(scene.bands(nir), scene.probabilities).index("ndvi")
        for nir in (scene.nir, scene.nir * np.uint16(257))
    )
    assert np.nanmax(np.abs(eight - sixteen)) < 0.01


def test_10_bits_in_a_16_bit_file_are_brightened_by_six_stops(scene):
    found = scene.reference.gains(scene.bands(scene.nir * np.uint16(4)), scene.probabilities)
    assert found == pytest.approx([4 / 257, 4 / 257], rel=0.08)


def test_validation_frames_may_differ_in_exposure(scene):
    frames = [(scene.bands(exposed(scene.nir, gain)), scene.label) for gain in (0.25, 1, 0.5)]
    reference = NirReference.fit(frames, scene.classes)
    found = reference.gains(scene.bands(scene.nir), scene.probabilities)
    assert found == pytest.approx([2, 2], rel=0.08)  # against the median frame


@pytest.mark.parametrize(
    "damage",
    [
        np.zeros_like,
        lambda nir: np.full_like(nir, 255),
        lambda nir: np.roll(nir, (23, 40), (0, 1)),
        lambda nir: np.random.default_rng(0).integers(20, 200, nir.shape, np.uint8),
    ],
    ids=["black", "saturated", "shifted", "noise"],
)
def test_only_the_damaged_part_is_left_out(scene, damage):
    assert scene.mask(scene.nir).mean() > 0.85
    assert scene.mask(damage(scene.nir)).mean() < 0.1
    mask = scene.mask(np.hstack([damage(scene.nir)[:, :512], scene.nir[:, 512:]]))
    assert mask[:, :448].mean() < 0.15
    assert mask[:, 576:].mean() > 0.75
