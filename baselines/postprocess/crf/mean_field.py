"""Mean-field inference on permutohedral lattices, compiled with Numba.

An update reads the messages from the lattices (slice), applies the softmax, and writes the beliefs
back (splat). It does all three for a short chunk of pixels at a time, which stays in the cache, so
the beliefs of the whole image are stored only as the result. The lattices need a pixel's classes
side by side (`rows`), and the softmax needs a class's pixels side by side (`planes`).

The softmax is computed in base 2 with a polynomial, because calls to the C library's `exp` would
prevent vectorisation. Splat and slice handle three corners at once, without a loop over them,
because so short a loop would cost as much as its work.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from baselines.postprocess.crf import memory
from baselines.postprocess.crf.features import Features
from baselines.postprocess.crf.lattice import (
    Lattice,
    Threads,
    blur,
    build_lattice,
    empty_lattice,
    row_bands,
)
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
    transpose_tile,
)
from devkit.arrays import Array, Floats32

_Three = tuple[Any, Any, Any]

_CHUNK = 224  # pixels; a power of two would put every class's plane in the same cache sets
_MAX_KEPT_PIXELS = 2_500_000  # such a smoothness kernel takes about 65 MB
_MANTISSA_BITS = 23
_SMALLEST = np.finfo(np.float32).smallest_normal
_ONE_BITS = np.float32(1).view(np.int32)
_NEGLIGIBLE = np.float32(-80)  # smaller powers would lead to subnormal numbers, which are slow
# The Taylor coefficients of 2**x, highest power first.
_EXP_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


class _Term(NamedTuple):
    """One kernel's lattice, weight and buffers in an update."""

    lattice: Lattice
    strength: float  # the kernel's weight, for logits in base 2
    blurred: Floats32  # (copies, padded classes) from the previous update
    sums: Floats32  # (copies, padded classes) for the next update


class _Scratch(NamedTuple):
    """The working memory of one thread for one chunk of pixels."""

    rows: Floats32  # (chunk, padded classes)
    planes: Floats32  # (padded classes, chunk)
    softmax: Floats32  # (2, chunk)


class MeanField:
    """The Numba back end. It builds a kernel's lattice when it is first used, and keeps it."""

    def __init__(self, kernels: Sequence[Features]) -> None:
        self._kernels = kernels
        self._lattices: dict[Features, Lattice] = {}

    def infer(self, probs: Floats32, weights: Sequence[float], iterations: int) -> Floats32:
        """Compute the (K, H, W) beliefs from C-ordered, read-only `probs` of that shape."""
        padded = -(-len(probs) // LANES) * LANES
        with Threads() as threads:
            terms = tuple(
                self._term(features, weight, padded, threads)
                for features, weight in zip(self._kernels, weights, strict=True)
            )
            return _iterate(probs, terms, iterations, threads)

    def _term(self, features: Features, weight: float, padded: int, threads: Threads) -> _Term:
        if weight and features not in self._lattices:
            height, width, channels = features.guide.shape
            self._lattices[features] = (
                build_lattice(features, threads)
                if channels or height * width > _MAX_KEPT_PIXELS
                else _smoothness_lattice(height, width, features.position_width)
            )
        lattice = self._lattices[features] if weight else empty_lattice(*features.guide.shape[:2])
        values = (memory.empty((lattice.value_rows, padded)) for _ in range(2))
        return _Term(lattice, weight / math.log(2), *values)


@lru_cache(maxsize=1)
def _smoothness_lattice(height: int, width: int, theta: float) -> Lattice:
    """Build the kernel that depends only on positions, which all frames of one size share."""
    with Threads() as threads:
        return build_lattice(Features(np.empty((height, width, 0)), theta), threads)


def _iterate(
    probs: Floats32, terms: tuple[_Term, ...], iterations: int, threads: Threads
) -> Floats32:
    classes, height, width = probs.shape
    flat, out = probs.reshape(classes, -1), memory.empty((classes, height * width))
    starts, stops = np.array(row_bands(height)).T * width
    padded = terms[0].sums.shape[1]
    shapes = (_CHUNK, padded), (padded, _CHUNK), (2, _CHUNK)
    scratches = [_Scratch(*(memory.empty(shape) for shape in shapes)) for _ in starts]
    for update in range(iterations + 1):  # update 0 only splats `probs`
        if update:
            terms = tuple(_blurred(term, threads) for term in terms)
        task = partial(_update_band, flat, terms, out, update == 0, update == iterations)
        list(threads.map(task, scratches, range(len(starts)), starts, stops))
    return out.reshape(probs.shape)


def _blurred(term: _Term, threads: Threads) -> _Term:
    blur(term.lattice, term.sums, threads)
    return term._replace(blurred=term.sums, sums=term.blurred)


@kernel
def _update_band(
    probs: Floats32,
    terms: tuple[_Term, ...],
    out: Floats32,
    is_first: bool,
    is_last: bool,
    scratch: _Scratch,
    band: int,
    start: int,
    stop: int,
) -> None:
    """Update the pixels `start` to `stop` into the terms' sums, or the last time into `out`."""
    rows, planes, softmax = scratch
    for term in terms:
        clear(term.sums[term.lattice.band_starts[band] : term.lattice.band_starts[band + 1]])
    for first in range(start, stop, len(rows)):
        count = min(len(rows), stop - first)
        clear(planes if is_first else rows)
        if not is_first:
            for term in terms:
                _splat_or_slice(term, band, first, rows[:count], False)
            _transpose(rows, planes)
        _softmax(probs, first, count, planes, softmax)
        if is_last:
            _write(planes, first, count, out)
        else:
            _transpose(planes, rows)
            for term in terms:
                _splat_or_slice(term, band, first, rows[:count], True)


@helper
def _transpose(source: Floats32, target: Floats32) -> None:
    for row in range(0, source.shape[0], LANES):
        for column in range(0, source.shape[1], LANES):
            transpose_tile(source, target, row, column)


@helper
def _write(planes: Floats32, first: int, count: int, out: Floats32) -> None:
    for label in range(len(out)):
        target = out[label, first:]
        for pixel in range(count):
            target[pixel] = planes[label, pixel]


@helper
def _splat_or_slice(term: _Term, band: int, first: int, rows: Floats32, to_lattice: bool) -> None:
    """Splat or slice. The usual widths are constants, so that the compiler unrolls their loops."""
    if rows.shape[1] == LANES:
        _splat_or_slice_with_width(term, band, first, rows, to_lattice, LANES)
    elif rows.shape[1] == 2 * LANES:
        _splat_or_slice_with_width(term, band, first, rows, to_lattice, 2 * LANES)
    elif rows.shape[1] == 3 * LANES:
        _splat_or_slice_with_width(term, band, first, rows, to_lattice, 3 * LANES)
    else:
        _splat_or_slice_with_width(term, band, first, rows, to_lattice, rows.shape[1])


@helper
def _splat_or_slice_with_width(
    term: _Term, band: int, first: int, rows: Floats32, to_lattice: bool, width: int
) -> None:
    if to_lattice:
        _splat(term, band, first, rows, width)
    else:
        _slice_into(term, band, first, rows, width)


@helper
def _splat(term: _Term, band: int, first: int, rows: Floats32, width: int) -> None:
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
def _slice_into(term: _Term, band: int, first: int, rows: Floats32, width: int) -> None:
    """Add the term's messages to `rows` (pixels from `first` on, padded classes)."""
    corners, weights = term.lattice.corners[first:], term.lattice.weights[first:]
    blurred = term.blurred[term.lattice.band_starts[band] :]
    for done in range(0, corners.shape[1], 3):
        i, scales = _next_three(done, corners.shape[1], term.strength)
        for pixel in range(len(rows)):
            a, b, c = _three(corners, pixel, i)
            weight_a, weight_b, weight_c = _scaled(_three(weights, pixel, i), scales)
            for lane in range(0, width, LANES):
                total = load(rows, pixel * width + lane)
                total = add_scaled(total, load(blurred, a * width + lane), weight_a)
                total = add_scaled(total, load(blurred, b * width + lane), weight_b)
                total = add_scaled(total, load(blurred, c * width + lane), weight_c)
                store(rows, pixel * width + lane, total)


@helper
def _next_three(done: int, size: int, scale: float) -> tuple[int, _Three]:
    """Return the first of three corners, and their scales. A repeated corner has the scale 0."""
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


@helper
def _softmax(probs: Floats32, start: int, count: int, planes: Floats32, scratch: Floats32) -> None:
    """Turn the (classes, pixels) messages in `planes` into the normalised `probs * 2**message`.

    They belong to the `count` pixels of `probs` (classes, all pixels) from `start` on.
    """
    peak, total = scratch[0], scratch[1]
    for pixel in range(count):
        peak[pixel], total[pixel] = 0, 0
    for label in range(len(probs)):
        prior, plane = probs[label, start:], planes[label]
        for pixel in range(count):
            logit = plane[pixel] + _exponent(prior[pixel])
            plane[pixel] = logit
            peak[pixel] = logit if logit > peak[pixel] else peak[pixel]
    for label in range(len(probs)):
        prior = probs[label, start:]
        for ahead in range(count, 2 * count, CACHE_LINE):  # the processor follows too few rows
            prefetch(prior, ahead)
        for pixel in range(count):
            power = _mantissa(prior[pixel]) * _exp2(planes[label, pixel] - peak[pixel])
            planes[label, pixel] = power
            total[pixel] += power
    for pixel in range(count):
        total[pixel] = np.float32(1) / total[pixel]
    for label in range(len(probs)):
        for pixel in range(count):
            planes[label, pixel] *= total[pixel]


@helper
def _exponent(x: np.float32) -> np.float32:
    """Return the biased exponent of a float. With `_mantissa`, it saves taking a logarithm."""
    return np.float32(np.int32(_bits(x) >> _MANTISSA_BITS))


@helper
def _mantissa(x: np.float32) -> np.float32:
    return np.int32(_bits(x) & ((1 << _MANTISSA_BITS) - 1) | _ONE_BITS).view(np.float32)


@helper
def _bits(x: np.float32) -> np.int32:
    return np.float32(x if x > _SMALLEST else _SMALLEST).view(np.int32)


@helper
def _exp2(x: np.float32) -> np.float32:
    whole = np.rint(x)
    power = np.int32((np.int32(whole) + 127) << _MANTISSA_BITS).view(np.float32)
    result = power * _polynomial(_EXP_SERIES, x - whole)
    return result if x > _NEGLIGIBLE else np.float32(0)


@helper
def _polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total
