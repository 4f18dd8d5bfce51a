"""Tiling grey patterns that vary a surface's brightness."""

from enum import IntEnum
from functools import cache

import cv2
import numpy as np

from devkit.arrays import Array, Floats32

TEXELS = 256


class Texture(IntEnum):
    CLOUDS = 0
    GRAIN = 1
    TILES = 2
    LEAVES = 3


@cache
def textures() -> Floats32:
    """(len(Texture), TEXELS, TEXELS), each with mean 0 and deviation 1."""
    rng = np.random.default_rng(7)
    patterns = np.stack(
        [
            _noise(rng, {12: 1.0, 5: 0.55, 2: 0.27, 0.8: 0.13}),
            _noise(rng, {20: 0.6, 5: 0.3, 0.5: 0.8}),
            _tiles(rng),
            _noise(rng, {7: 0.6, 2: 1.0}),
        ]
    )
    patterns -= patterns.mean(axis=(1, 2), keepdims=True)
    return np.asarray(patterns / patterns.std(axis=(1, 2), keepdims=True), np.float32)


def _noise(rng: np.random.Generator, weight_by_width: dict[float, float]) -> Array:
    frequency_squared = np.add.outer(*2 * [np.fft.fftfreq(TEXELS) ** 2])
    total = np.zeros((TEXELS, TEXELS))
    for width, weight in weight_by_width.items():
        low_pass = np.exp(-2 * (np.pi * width) ** 2 * frequency_squared)
        octave = np.fft.ifft2(np.fft.fft2(rng.normal(size=total.shape)) * low_pass).real
        total += weight * octave / octave.std()
    return total


def _tiles(rng: np.random.Generator) -> Array:
    """Eight rows of slabs in running bond."""
    slabs = np.kron(rng.normal(size=(8, 8)), np.ones((32, 32)))
    slabs[:2] = slabs[:, ::32] = slabs[:, 1::32] = slabs[::32] = slabs[1::32] = -4
    courses = [np.roll(course, 16 * n, axis=1) for n, course in enumerate(np.split(slabs, 8))]
    return cv2.blur(np.concatenate(courses), (2, 2))
