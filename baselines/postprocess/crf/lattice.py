"""A Gaussian kernel as a permutohedral lattice (Adams, Baek and Davis, 2010).

Filtering spreads each pixel over the corners of its simplex (splat), blurs along each axis of the
lattice, and reads the corners back (slice). Each band of image rows splats into its own copies of
the vertices, so the bands run in parallel without locks, and sums always have the same order.

In d dimensions, the lattice is the integer grid of d + 1 dimensions, seen along its diagonal. A
point's simplex starts at the floor of its coordinates, and steps along each axis in turn, largest
fraction first. The gaps between the sorted fractions are the barycentric weights.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import config

from baselines.postprocess.crf import memory
from baselines.postprocess.crf.features import Features
from baselines.postprocess.crf.simd import (
    CACHE_LINE,
    LANES,
    add_scaled,
    clear,
    helper,
    kernel,
    load,
    prefetch,
    store,
)
from devkit.arrays import Array, Floats, Floats32, Ints

_MAX_THREADS = 8  # with more, memory bandwidth limits the speed
_MIN_FLOATS_PER_THREAD = 100_000  # a smaller task takes less time than waking a thread
_BAND_ROWS = 64
_CHUNK = 256  # pixels whose scratch arrays stay in the first-level cache
_BATCH = 32 * _CHUNK  # pixels between two returns to Python
_PREFETCH_DISTANCE = 48  # vertices
_FREE = np.uint32(2**32 - 1)  # marks an empty slot of the hash table
_ENDS_CHAIN = np.uint32(2**31)
_SLOTS_PER_KEY = 4  # the table is sparse, because a second probe costs a mispredicted branch


class Threads(ThreadPoolExecutor):
    """A thread pool for one call, with one thread per core or `NUMBA_NUM_THREADS` threads.

    Numba's own pool outlives a call. It then either breaks in a forked child, or ends the process
    when two threads use it at once.
    """

    def __init__(self) -> None:
        self.count: int = min(config.NUMBA_NUM_THREADS, _MAX_THREADS)
        super().__init__(self.count)

    def run_rows(self, task: Callable[..., None], rows: int, width: int, *args: object) -> None:
        """Run `task(*args, start, stop)` in parallel over independent rows of `width` floats."""
        own, *others = _even_ranges(
            rows, min(self.count, rows * width // _MIN_FLOATS_PER_THREAD + 1)
        )
        pending = [self.submit(task, *args, *part) for part in others]
        task(*args, *own)
        for future in pending:
            future.result()


def row_bands(height: int) -> list[tuple[int, int]]:
    """Divide the image rows into one band or an even number of them, whatever the thread count."""
    return _even_ranges(height, 2 * (height // (2 * _BAND_ROWS) + 1) if height > _BAND_ROWS else 1)


def _even_ranges(count: int, parts: int) -> list[tuple[int, int]]:
    """Divide `range(count)` into nearly equal parts, and return the start and stop of each."""
    return list(pairwise(count * part // parts for part in range(parts + 1)))


class Lattice(NamedTuple):
    """The place of each pixel in a lattice. It is a named tuple, so compiled code can read it."""

    corners: Array  # (pixels, d + 1) vertex copies, counted from the band's first copy
    weights: Floats32  # (pixels, d + 1) barycentric weights, times the kernel's D^-1/2
    band_starts: Ints  # (bands + 1,) each band's first copy
    repeats: Array  # (N, 2) each further copy of a vertex, and the first copy of that vertex
    chains: Array  # (d + 1, vertices) first copies, in the order of `_list_chains`
    chain_lengths: Ints  # (d + 1,) the number of entries that each row of `chains` uses

    @property
    def value_rows(self) -> int:
        """The rows of an array of values: one for each copy, and a last one that stays zero."""
        return int(self.band_starts[-1]) + 1


def empty_lattice(height: int, width: int) -> Lattice:
    """Make a lattice without vertices, which stands for a kernel that is switched off."""
    corners = np.empty((height * width, 0), np.uint32)
    band_starts = np.zeros(len(row_bands(height)) + 1, np.int64)
    no_chains = np.empty((0, 2), np.uint32), np.empty((0, 0), np.uint32), np.empty(0, np.int64)
    return Lattice(corners, corners.astype(np.float32), band_starts, *no_chains)


def build_lattice(features: Features, threads: Threads) -> Lattice:
    """Build the lattice of the symmetrically normalised kernel D^-1/2 K D^-1/2, with D = K 1."""
    height, width = features.guide.shape[:2]
    steps = _axis_steps(features.dimensions)
    corners = memory.empty((height * width, len(steps)), np.uint32)
    weights = memory.empty(corners.shape)

    def simplices_of_band(rows: tuple[int, int]) -> Array:
        pixels = slice(rows[0] * width, rows[1] * width)
        return _find_simplices(features.of_rows(*rows), steps, corners[pixels], weights[pixels])

    band_keys = list(threads.map(simplices_of_band, row_bands(height)))
    if features.unguided is not None:
        weights[features.unguided] = 0
    band_starts = np.cumsum([0, *map(len, band_keys)])
    lattice = Lattice(corners, weights, band_starts, *_connect(band_keys, steps, threads))
    _normalise(lattice, np.array(row_bands(height)) * width, threads)
    return lattice


def _connect(band_keys: list[Array], steps: Array, threads: Threads) -> tuple[Array, Array, Ints]:
    """Merge the bands' vertex keys, and return the lattice's `repeats` and its chains."""
    keys, table = np.concatenate(band_keys), _KeyTable()
    vertex_of = np.empty(len(keys), np.uint32)
    table.add(keys, vertex_of)
    first_copies = np.empty(count := len(table.keys), np.uint32)
    repeats = np.empty((len(keys) - count, 2), np.uint32)
    _sort_copies(vertex_of, first_copies, repeats)
    chains = memory.empty((len(steps), count), np.uint32)

    def along_axis(step: np.uint64, chain: Array) -> int:
        ahead, has_behind = np.empty(count, np.uint32), np.zeros(count, bool)
        _link_neighbours(table.slots, table.keys, step, ahead, has_behind)
        return _list_chains(ahead, has_behind, first_copies, chain)

    return repeats, chains, np.array([*threads.map(along_axis, steps, chains)], np.int64)


@kernel
def _sort_copies(vertex_of: Array, first_copies: Array, repeats: Array) -> None:
    unseen = 0  # vertices are numbered in the order of their first copies
    for copy in range(len(vertex_of)):
        if vertex_of[copy] == unseen:
            first_copies[unseen] = copy
            unseen += 1
        else:
            repeats[copy - unseen, 0] = copy
            repeats[copy - unseen, 1] = first_copies[vertex_of[copy]]


@kernel
def _list_chains(ahead: Array, has_behind: Array, first_copies: Array, chain: Array) -> int:
    """List each run of neighbours along one axis, mark its end, and return the entries used."""
    used = 0  # a vertex without a neighbour is left out, since the blur would not change it
    for head in range(len(ahead)):
        if ahead[head] != _FREE and not has_behind[head]:
            vertex = np.uint32(head)
            while vertex != _FREE:
                chain[used] = first_copies[vertex]
                vertex = ahead[vertex]
                used += 1
            chain[used - 1] |= _ENDS_CHAIN
    return used


def _normalise(lattice: Lattice, band_pixels: Ints, threads: Threads) -> None:
    """Multiply each pixel's weights by D^-1/2, where D is the result of filtering ones."""
    bands = range(len(band_pixels)), *band_pixels.T
    degrees = memory.empty((lattice.value_rows, LANES))
    list(threads.map(partial(_splat_ones, lattice, degrees), *bands))
    blur(lattice, degrees, threads)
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
    own = degrees[lattice.band_starts[band] :]
    for pixel in range(len(corners)):
        degree = np.float32(1e-20)  # an unguided pixel has only zero weights
        for corner in range(corners.shape[1]):
            degree += weights[pixel, corner] * own[corners[pixel, corner], 0]
        scale = np.float32(1) / np.sqrt(degree)
        for corner in range(corners.shape[1]):
            weights[pixel, corner] *= scale


def blur(lattice: Lattice, values: Floats32, threads: Threads) -> None:
    """Sum the copies of each vertex, blur along every axis, and give each copy the result.

    It works in place on `values`, since memory bandwidth limits its speed.
    """

    def blur_part(chain: Array, start: int, stop: int) -> None:
        _blur_chains(chain, values, np.zeros(values.shape[1], np.float32), start, stop)

    values[-1] = 0
    _merge_copies(lattice.repeats, values, False)
    for chain, length in zip(lattice.chains, lattice.chain_lengths.tolist(), strict=True):
        threads.run_rows(blur_part, length, values.shape[1], chain[:length])
    _merge_copies(lattice.repeats, values, True)


@kernel
def _merge_copies(repeats: Array, values: Floats32, back: bool) -> None:
    """Add each further copy to the first one or, with `back`, set it to the first one."""
    width = values.shape[1]
    for repeat in range(len(repeats)):
        copy, first = repeats[repeat, 0] * width, repeats[repeat, 1] * width
        for lane in range(0, width, LANES):
            total = load(values, first + lane)
            if back:
                store(values, copy + lane, total)
            else:
                store(values, first + lane, add_scaled(total, load(values, copy + lane), 1.0))


@kernel
def _blur_chains(chain: Array, values: Floats32, behind: Floats32, start: int, stop: int) -> None:
    """Blur the chains that begin from `start` to `stop`. `behind` keeps the last old value."""
    start, stop = _next_head(chain, start), _next_head(chain, stop)
    width, zero_row, behind_weight = values.shape[1], len(values) - 1, np.float32(0)
    for entry in range(start, stop):
        soon = (chain[min(entry + _PREFETCH_DISTANCE, stop - 1)] & ~_ENDS_CHAIN) * width
        for lane in range(0, width + CACHE_LINE - LANES, CACHE_LINE):
            prefetch(values, soon + lane)
        is_end = chain[entry] >= _ENDS_CHAIN
        following = chain[min(entry + 1, stop - 1)] & ~_ENDS_CHAIN
        at = (chain[entry] & ~_ENDS_CHAIN) * width
        ahead = (following + is_end * (zero_row - following)) * width  # a branch would mispredict
        for lane in range(0, width, LANES):
            old = load(values, at + lane)
            total = add_scaled(old, load(values, ahead + lane), 0.5)
            store(values, at + lane, add_scaled(total, load(behind, lane), behind_weight))
            store(behind, lane, old)
        behind_weight = np.float32(0.5) * np.float32(not is_end)


@helper
def _next_head(chain: Array, entry: int) -> int:
    while entry > 0 and chain[entry - 1] < _ENDS_CHAIN:
        entry += 1
    return entry


def _axis_steps(dimensions: int) -> Array:
    """Draw the number that a step along each axis adds to a vertex's key, modulo 2**64."""
    # Random steps make the key a hash of the coordinates, which no width or channel count can
    # overflow. Two given vertices share a key with a chance of 2**-64. The steps sum to zero,
    # because the diagonal leads back to the same vertex.
    steps: Array = np.random.PCG64(0).random_raw(dimensions)
    return np.append(steps, -steps.sum(keepdims=True))


def _find_simplices(features: Floats, steps: Array, corners: Array, weights: Floats32) -> Array:
    """Fill the (pixels, d + 1) `corners` and `weights`, and return the key of each corner."""
    table = _KeyTable()
    keys = np.empty((_BATCH, len(steps)), np.uint64)
    scratch = tuple(np.empty((len(steps), _CHUNK), kind) for kind in ("f8", "f4", "u4"))
    for start in range(0, len(corners), _BATCH):
        batch = slice(start, start + _BATCH)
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
    for start in range(0, len(weights), _CHUNK):
        count = min(_CHUNK, len(weights) - start)
        _elevate(features, first + start, count, floors, fractions)
        _rank(fractions, ranks)
        _keys_and_weights(
            floors, fractions, ranks, steps, keys[start:], weights[start : start + count]
        )


@helper
def _elevate(features: Floats, start: int, count: int, floors: Floats, fractions: Floats32) -> None:
    """Rotate features into the plane normal to the diagonal, scaled so the blur has width 1."""
    total = floors[0]
    for pixel in range(_CHUNK):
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
    """Rank each pixel's fractions, largest first. Counting vectorises, while sorting branches."""
    for axis in range(len(ranks)):
        for pixel in range(_CHUNK):
            ranks[axis, pixel] = axis
        for earlier in range(axis):
            for pixel in range(_CHUNK):
                overtakes = fractions[axis, pixel] > fractions[earlier, pixel]
                ranks[axis, pixel] -= overtakes
                ranks[earlier, pixel] += overtakes


@helper
def _keys_and_weights(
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


class _KeyTable:
    """A growing hash table that numbers 64-bit keys in the order in which they are added.

    `keys` lists them. `slots` holds their numbers, and its length is a power of two.
    """

    def __init__(self) -> None:
        self.slots = _empty_slots(1)
        self._keys = np.empty(0, np.uint64)
        self._count = 0

    @property
    def keys(self) -> Array:
        return self._keys[: self._count]

    def add(self, new_keys: Array, numbers: Array) -> None:
        """Add `new_keys` (uint64), and write the number of each into `numbers` (uint32)."""
        if self._count + len(new_keys) > len(self._keys):
            self._grow(self._count + len(new_keys))
        self._count = _number_keys(new_keys, numbers, self.slots, self._keys, self._count)

    def _grow(self, capacity: int) -> None:
        known = self.keys
        self.slots = _empty_slots(capacity)
        self._keys = memory.empty((len(self.slots) // _SLOTS_PER_KEY,), np.uint64)
        _number_keys(known, np.empty(len(known), np.uint32), self.slots, self._keys, 0)


def _empty_slots(capacity: int) -> Array:
    slots = memory.empty((1 << (_SLOTS_PER_KEY * capacity - 1).bit_length(),), np.uint32)
    slots.fill(_FREE)
    return slots


@helper
def _find_slot(slots: Array, keys: Array, key: np.uint64) -> np.uint64:
    """Find the slot that holds `key`, or else the free slot where it belongs."""
    mask = np.uint64(len(slots) - 1)
    half = np.uint64(32)
    slot = ((key ^ (key >> half)) * np.uint64(0x9E3779B97F4A7C15) >> half) & mask
    while slots[slot] != _FREE and keys[slots[slot]] != key:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def _number_keys(new_keys: Array, numbers: Array, slots: Array, keys: Array, count: int) -> int:
    """Add `new_keys` to a table of `count` keys, write their `numbers`, and return the count."""
    for index in range(len(new_keys)):
        key = new_keys[index]
        slot = _find_slot(slots, keys, key)
        if slots[slot] == _FREE:
            slots[slot] = count
            keys[count] = key
            count += 1
        numbers[index] = slots[slot]
    return count


@kernel
def _link_neighbours(
    slots: Array, keys: Array, step: np.uint64, ahead: Array, has_behind: Array
) -> None:
    """Fill in the number of each key's neighbour at plus `step`, and mark those neighbours."""
    for number in range(len(keys)):
        ahead[number] = slots[_find_slot(slots, keys, keys[number] + step)]
        if ahead[number] != _FREE:
            has_behind[ahead[number]] = True
