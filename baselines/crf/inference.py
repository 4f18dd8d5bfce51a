"""Mean-field inference on two lattices."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from baselines.crf.blur import blur
from baselines.crf.exchange import Term
from baselines.crf.features import Features
from baselines.crf.lattice import Lattice, build_lattice, empty_lattice
from baselines.crf.simd import LANES, aligned_empty
from baselines.crf.sweep import Scratch, sweep
from baselines.crf.threads import Threads, row_bands
from devkit.arrays import Floats32

RUN = 224  # pixels; a power of two would put every class's plane in the same cache sets


class MeanField:
    """Builds each kernel's lattice when it first has a weight, and keeps it."""

    def __init__(self, kernels: Sequence[Features]) -> None:
        self._kernels = kernels
        self._lattices: dict[Features, Lattice] = {}

    def infer(self, probs: Floats32, weights: Sequence[float], iterations: int) -> Floats32:
        """(K, H, W) beliefs, from C-ordered, read-only `probs` of that shape."""
        padded = -(-len(probs) // LANES) * LANES
        with Threads() as threads:
            terms = tuple(
                self._term(kernel, weight, padded, threads)
                for kernel, weight in zip(self._kernels, weights, strict=True)
            )
            return _iterate(probs, terms, iterations, threads)

    def _term(self, kernel: Features, weight: float, padded: int, threads: Threads) -> Term:
        if weight and kernel not in self._lattices:
            self._lattices[kernel] = build_lattice(kernel, threads)
        lattice = self._lattices[kernel] if weight else empty_lattice(*kernel.guide.shape[:2])
        values = lattice.new_values(padded), lattice.new_values(padded)
        return Term(lattice, weight / math.log(2), *values)


def _iterate(
    probs: Floats32, terms: tuple[Term, ...], iterations: int, threads: Threads
) -> Floats32:
    classes, height, width = probs.shape
    flat, out = probs.reshape(classes, -1), np.empty((classes, height * width), np.float32)
    starts, stops = np.array(row_bands(height)).T * width
    scratches = [_scratch(padded=terms[0].sums.shape[1]) for _ in starts]
    for update in range(iterations + 1):  # the first only splats `probs`
        if update:
            terms = tuple(_blurred(term, threads) for term in terms)
        task = partial(sweep, flat, terms, out, update == 0, update == iterations)
        list(threads.map(task, scratches, range(len(starts)), starts, stops))
    return out.reshape(probs.shape)


def _scratch(padded: int) -> Scratch:
    return Scratch(aligned_empty(RUN, padded), aligned_empty(padded, RUN), aligned_empty(2, RUN))


def _blurred(term: Term, threads: Threads) -> Term:
    lattice = term.lattice
    values = blur(lattice.vertex_of, lattice.neighbours, term.sums, term.blurred, threads)
    return Term(lattice, term.strength, *values)
