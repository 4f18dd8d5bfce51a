"""Intervals for mIoU from resampling whole frames, in memory that does not grow with them."""

import numpy as np

from devkit.arrays import Floats, Ints

RESAMPLES = 1000
Interval = tuple[float, float]


class Bootstrap:
    """Draws how often each frame occurs in each resample as it passes. All rows share the draws."""

    def __init__(self, frames: int, rows: int, class_ids: list[int]) -> None:
        self._rng, self._class_ids = np.random.default_rng(0), class_ids
        self._frames_left = frames
        self._draws_left = np.full(RESAMPLES, frames)
        self._sums = np.zeros((3, rows, len(class_ids), RESAMPLES), np.int64)

    def add(self, matrices: Ints) -> None:
        """One frame's confusion matrix for each row."""
        draws = self._rng.binomial(self._draws_left, 1 / self._frames_left)
        self._draws_left, self._frames_left = self._draws_left - draws, self._frames_left - 1
        counts = matrices.diagonal(0, 1, 2), matrices.sum(2), matrices.sum(1)[:, :-1]
        self._sums += np.array(counts)[..., self._class_ids, None] * draws

    def mious(self) -> Floats:
        """(rows, resamples) in percent, without the resamples that have no scored pixel."""
        hits, labelled, predicted = self._sums
        total = (100 * hits / np.maximum(labelled + predicted - hits, 1)).sum(1)
        present = np.count_nonzero(labelled[0], axis=0)
        return np.asarray(total[:, present > 0] / present[present > 0])


def interval(resampled: Floats) -> Interval:
    """The central 95%."""
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return low, high
