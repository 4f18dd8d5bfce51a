"""A Gaussian kernel as a permutohedral lattice (Adams, Baek and Davis, 2010).

Filtering spreads each pixel over the corners of its simplex (splat), blurs along each axis of the
lattice, and reads the corners back (slice). Each band of rows splats into its own copies of the
vertices, so bands run at once without locks and sums keep one order.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from baselines.crf.blur import blur
from baselines.crf.features import Features
from baselines.crf.simd import LANES, aligned_empty, clear, kernel
from baselines.crf.simplex import axis_steps, enclose
from baselines.crf.table import KeyTable, link_neighbours
from baselines.crf.threads import Threads, row_bands
from devkit.arrays import Array, Floats32, Ints


class Lattice(NamedTuple):
    """Where each pixel lies in a lattice. A named tuple, which compiled code can read."""

    corners: Array  # (pixels, d + 1) copies, counted from the band's first
    weights: Floats32  # (pixels, d + 1) barycentric, times the kernel's D^-1/2
    band_starts: Ints  # (bands + 1,) each band's first copy
    vertex_of: Array  # (copies,)
    neighbours: Array  # (d + 1, vertices, 2); a missing one is the spare row of `new_values`

    def new_values(self, width: int) -> Floats32:
        """Room for `width` floats at every copy, and a spare row that stays zero."""
        values = aligned_empty(len(self.vertex_of) + 1, width)
        values[-1] = 0
        return values


def empty_lattice(height: int, width: int) -> Lattice:
    """The kernel that links nothing."""
    corners = np.empty((height * width, 0), np.uint32)
    band_starts = np.zeros(len(row_bands(height)) + 1, np.int64)
    vertex_of, neighbours = np.empty(0, np.uint32), np.empty((0, 0, 2), np.uint32)
    return Lattice(corners, corners.astype(np.float32), band_starts, vertex_of, neighbours)


def build_lattice(features: Features, threads: Threads) -> Lattice:
    """The symmetrically normalised kernel, D^-1/2 K D^-1/2 with D = K 1."""
    height, width = features.guide.shape[:2]
    steps = axis_steps(features.dimensions)
    corners = np.empty((height * width, len(steps)), np.uint32)
    weights = np.empty(corners.shape, np.float32)

    def enclose_band(rows: tuple[int, int]) -> Array:
        pixels = slice(rows[0] * width, rows[1] * width)
        return enclose(features.of_rows(*rows), steps, corners[pixels], weights[pixels])

    band_keys = list(threads.map(enclose_band, row_bands(height)))
    if features.blind is not None:
        weights[features.blind] = 0
    band_starts = np.cumsum([0, *map(len, band_keys)])
    lattice = Lattice(corners, weights, band_starts, *_connect(band_keys, steps, threads))
    _normalise(lattice, np.array(row_bands(height)) * width, threads)
    return lattice


def _connect(band_keys: list[Array], steps: Array, threads: Threads) -> tuple[Array, Array]:
    keys, table = np.concatenate(band_keys), KeyTable()
    vertex_of = np.empty(len(keys), np.uint32)
    table.add(keys, vertex_of)
    neighbours = np.full((len(steps), len(table.keys), 2), len(keys), np.uint32)
    list(threads.map(partial(link_neighbours, table.slots, table.keys), steps, neighbours))
    return vertex_of, neighbours


def _normalise(lattice: Lattice, band_pixels: Ints, threads: Threads) -> None:
    bands = range(len(band_pixels)), *band_pixels.T
    sums = lattice.new_values(LANES)
    list(threads.map(partial(_splat_ones, lattice, sums), *bands))
    degrees, _ = blur(
        lattice.vertex_of, lattice.neighbours, sums, lattice.new_values(LANES), threads
    )
    list(threads.map(partial(_divide_by_root, lattice, degrees), *bands))


@kernel
def _splat_ones(lattice: Lattice, sums: Floats32, band: int, start: int, stop: int) -> None:
    corners, weights = lattice.corners[start:stop], lattice.weights[start:stop]
    own = sums[lattice.band_starts[band] : lattice.band_starts[band + 1]]
    clear(own)
    for pixel in range(len(corners)):
        for corner in range(corners.shape[1]):
            own[corners[pixel, corner], 0] += weights[pixel, corner]


@kernel
def _divide_by_root(lattice: Lattice, degrees: Floats32, band: int, start: int, stop: int) -> None:
    corners, weights = lattice.corners[start:stop], lattice.weights[start:stop]
    vertex_of = lattice.vertex_of[lattice.band_starts[band] :]
    for pixel in range(len(corners)):
        degree = np.float32(1e-20)  # a blind pixel has none
        for corner in range(corners.shape[1]):
            degree += weights[pixel, corner] * degrees[vertex_of[corners[pixel, corner]], 0]
        scale = np.float32(1) / np.sqrt(degree)
        for corner in range(corners.shape[1]):
            weights[pixel, corner] *= scale
