"""Finds the simplex of the permutohedral lattice that holds each pixel.

In d dimensions the lattice is the integer grid of d + 1 dimensions, seen along its diagonal. A
point's simplex starts at the floor of its coordinates and steps along each axis in turn, largest
fraction first. The gaps between the sorted fractions are the barycentric weights.
"""

import numpy as np

from baselines.crf.simd import helper, kernel
from baselines.crf.table import KeyTable
from devkit.arrays import Array, Floats, Floats32

RUN = 256  # pixels whose scratch stays in the first-level cache
BATCH = 32 * RUN  # pixels between two returns to Python


def axis_steps(dimensions: int) -> Array:
    """What a step along each axis adds to a vertex's key, modulo 2**64.

    Random steps make the key a hash of the coordinates, which no width or channel count can
    overflow; two given vertices share one with a chance of 2**-64. The steps sum to zero because
    the diagonal leads back to the same vertex.
    """
    steps: Array = np.random.PCG64(0).random_raw(dimensions)
    return np.append(steps, -steps.sum(keepdims=True))


def enclose(features: Floats, steps: Array, corners: Array, weights: Floats32) -> Array:
    """Fill `corners` and `weights`, both (pixels, d + 1), and return the keys that they number."""
    table = KeyTable()
    keys = np.empty((BATCH, len(steps)), np.uint64)
    scratch = tuple(np.empty((len(steps), RUN), kind) for kind in ("f8", "f4", "u4"))
    for start in range(0, len(corners), BATCH):
        batch = slice(start, start + BATCH)
        _locate(features, start, steps, keys, weights[batch], *scratch)
        numbers = corners[batch].ravel()
        table.add(keys.ravel()[: len(numbers)], numbers)
    return table.keys.copy()


@kernel
def _locate(
    features: Floats,
    first: int,
    steps: Array,
    keys: Array,
    weights: Floats32,
    floors: Floats,
    fractions: Floats32,
    ranks: Array,
) -> None:
    for start in range(0, len(weights), RUN):
        count = min(RUN, len(weights) - start)
        _elevate(features, first + start, count, floors, fractions)
        _rank(fractions, ranks)
        _walk(floors, fractions, ranks, steps, keys[start:], weights[start : start + count])


@helper
def _elevate(features: Floats, start: int, count: int, floors: Floats, fractions: Floats32) -> None:
    """Rotate features into the plane across the diagonal, scaled so that the blur has width 1."""
    total = floors[0]
    for pixel in range(RUN):
        total[pixel] = 0
    for axis in range(len(features), 0, -1):
        scale = (2 / (3 * axis * (axis + 1))) ** 0.5
        values = features[axis - 1, start:]
        for pixel in range(count):
            floors[axis, pixel] = total[pixel] - axis * scale * values[pixel]
            total[pixel] += scale * values[pixel]
    for axis in range(len(floors)):
        for pixel in range(count):
            floor = np.floor(floors[axis, pixel])
            fractions[axis, pixel] = floors[axis, pixel] - floor
            floors[axis, pixel] = floor


@helper
def _rank(fractions: Floats32, ranks: Array) -> None:
    """Give the largest fraction rank 0. Counting vectorises, where sorting would branch."""
    for axis in range(len(ranks)):
        for pixel in range(RUN):
            ranks[axis, pixel] = axis
        for earlier in range(axis):
            for pixel in range(RUN):
                overtakes = fractions[axis, pixel] > fractions[earlier, pixel]
                ranks[axis, pixel] -= overtakes
                ranks[earlier, pixel] += overtakes


@helper
def _walk(
    floors: Floats, fractions: Floats32, ranks: Array, steps: Array, keys: Array, weights: Floats32
) -> None:
    """Sort each pixel's steps and fractions by rank, then turn them into keys and weights."""
    for pixel in range(len(weights)):
        key = np.uint64(0)
        for axis in range(len(steps)):
            key += np.uint64(np.int64(floors[axis, pixel])) * steps[axis]
            keys[pixel, ranks[axis, pixel]] = steps[axis]
            weights[pixel, ranks[axis, pixel]] = fractions[axis, pixel]
        previous = weights[pixel, len(steps) - 1] + np.float32(1)
        for corner in range(len(steps)):
            step, fraction = keys[pixel, corner], weights[pixel, corner]
            keys[pixel, corner], weights[pixel, corner] = key, previous - fraction
            key, previous = key + step, fraction
