"""Moves beliefs from pixels to a lattice's vertices (splat), and messages back (slice).

Corners go in threes, written out: a loop over so few would cost as much as its work.
"""

from typing import Any, NamedTuple

import numpy as np

from baselines.crf.lattice import Lattice
from baselines.crf.simd import LANES, add_scaled, helper, load, store
from devkit.arrays import Array, Floats32

_Three = tuple[Any, Any, Any]


class Term(NamedTuple):
    """A kernel's part in an update."""

    lattice: Lattice
    strength: float  # its weight, for logits in base 2
    blurred: Floats32  # (vertices, padded classes) from the previous update
    sums: Floats32  # (copies, padded classes) for the next


@helper
def exchange(term: Term, band: int, first: int, rows: Floats32, to_lattice: bool) -> None:
    """Splat or slice. Where the width is a constant, the compiler unrolls the loops over it."""
    if rows.shape[1] == LANES:
        _exchange(term, band, first, rows, to_lattice, LANES)
    elif rows.shape[1] == 2 * LANES:
        _exchange(term, band, first, rows, to_lattice, 2 * LANES)
    elif rows.shape[1] == 3 * LANES:
        _exchange(term, band, first, rows, to_lattice, 3 * LANES)
    else:
        _exchange(term, band, first, rows, to_lattice, rows.shape[1])


@helper
def _exchange(
    term: Term, band: int, first: int, rows: Floats32, to_lattice: bool, width: int
) -> None:
    if to_lattice:
        _splat(term, band, first, rows, width)
    else:
        _slice_into(term, band, first, rows, width)


@helper
def _splat(term: Term, band: int, first: int, rows: Floats32, width: int) -> None:
    """Add `rows` (pixels from `first` on, padded classes) to the band's sums."""
    corners, weights = term.lattice.corners[first:], term.lattice.weights[first:]
    sums = term.sums[term.lattice.band_starts[band] :]
    for done in range(0, corners.shape[1], 3):
        i, scales = _next_three(done, corners.shape[1], 1.0)
        for pixel in range(len(rows)):
            a, b, c = _three(corners, pixel, i)
            weight_a, weight_b, weight_c = _scaled(_three(weights, pixel, i), scales)
            for lane in range(0, width, LANES):
                beliefs = load(rows, pixel * width + lane)
                _accumulate(sums, a * width + lane, beliefs, weight_a)
                _accumulate(sums, b * width + lane, beliefs, weight_b)
                _accumulate(sums, c * width + lane, beliefs, weight_c)


@helper
def _slice_into(term: Term, band: int, first: int, rows: Floats32, width: int) -> None:
    """Add the term's messages to `rows` (pixels from `first` on, padded classes)."""
    corners, weights = term.lattice.corners[first:], term.lattice.weights[first:]
    vertex_of = term.lattice.vertex_of[term.lattice.band_starts[band] :]
    blurred = term.blurred
    for done in range(0, corners.shape[1], 3):
        i, scales = _next_three(done, corners.shape[1], term.strength)
        for pixel in range(len(rows)):
            a, b, c = _three(corners, pixel, i)
            a, b, c = vertex_of[a], vertex_of[b], vertex_of[c]
            weight_a, weight_b, weight_c = _scaled(_three(weights, pixel, i), scales)
            for lane in range(0, width, LANES):
                total = load(rows, pixel * width + lane)
                total = add_scaled(total, load(blurred, a * width + lane), weight_a)
                total = add_scaled(total, load(blurred, b * width + lane), weight_b)
                total = add_scaled(total, load(blurred, c * width + lane), weight_c)
                store(rows, pixel * width + lane, total)


@helper
def _next_three(done: int, size: int, scale: float) -> tuple[int, _Three]:
    """The first of three corners, and their scales. The last three may repeat some, at scale 0."""
    i = max(min(done, size - 3), 0)
    return i, (
        np.float32(scale * (i >= done)),
        np.float32(scale * (i + 1 >= done)),
        np.float32(scale),
    )


@helper
def _three(table: Array, pixel: int, i: int) -> _Three:
    return table[pixel, i], table[pixel, i + 1], table[pixel, i + 2]


@helper
def _scaled(weights: _Three, scales: _Three) -> _Three:
    return weights[0] * scales[0], weights[1] * scales[1], weights[2] * scales[2]


@helper
def _accumulate(sums: Floats32, at: int, vector: Any, weight: float) -> None:
    store(sums, at, add_scaled(load(sums, at), vector, weight))
