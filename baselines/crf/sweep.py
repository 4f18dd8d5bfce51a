"""One mean-field update of a band: slice, softmax and splat, a short run of pixels at a time.

A run stays in the cache through all three, so the beliefs of a whole image are only ever stored as
the result. The lattices want a pixel's classes side by side (`rows`), and the softmax wants a
class's pixels side by side (`planes`).
"""

from typing import NamedTuple

from baselines.crf.exchange import Term, exchange
from baselines.crf.simd import LANES, clear, helper, kernel, transpose_tile
from baselines.crf.softmax import posterior
from devkit.arrays import Floats32


class Scratch(NamedTuple):
    """One thread's room for a run."""

    rows: Floats32  # (run, padded classes)
    planes: Floats32  # (padded classes, run)
    softmax: Floats32  # (2, run)


@kernel
def sweep(
    probs: Floats32,
    terms: tuple[Term, ...],
    out: Floats32,
    is_first: bool,
    is_last: bool,
    scratch: Scratch,
    band: int,
    start: int,
    stop: int,
) -> None:
    """Update pixels `start` to `stop` into the terms' sums or, the last time, into `out`."""
    rows, planes, softmax = scratch
    for term in terms:
        clear(term.sums[term.lattice.band_starts[band] : term.lattice.band_starts[band + 1]])
    for first in range(start, stop, len(rows)):
        count = min(len(rows), stop - first)
        clear(planes if is_first else rows)
        if not is_first:
            for term in terms:
                exchange(term, band, first, rows[:count], False)
            _transpose(rows, planes)
        posterior(probs, first, count, planes, softmax)
        if is_last:
            _write(planes, first, count, out)
        else:
            _transpose(planes, rows)
            for term in terms:
                exchange(term, band, first, rows[:count], True)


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
