"""The calibration errors and the bootstrap of a benchmark, both accumulated frame by frame."""

import cv2
import numpy as np

from baselines.benchmark.results import Interval
from devkit.arrays import Bools, Floats, Floats32, Ints, UInt8s
from devkit.core.taxonomy import IGNORE

CONFIDENCE_BINS = 15
_BOUNDARY_RADIUS = 2  # pixels
_RESAMPLES = 1000


def reliability_sums(log_probs: Floats32, label: UInt8s, predicted: UInt8s) -> Floats:
    """Compute the sums of one frame from which the calibration errors follow.

    Returns:
        (2, 4, bins) sums, first of all labelled pixels and then of the boundary pixels. For each
        confidence bin, they are the count, the confidence, the correct predictions and the loss.
    """
    confidence = np.exp(log_probs.max(0))
    loss = -np.take_along_axis(log_probs, label.clip(max=len(log_probs) - 1)[None], 0)[0]
    bins = (confidence * CONFIDENCE_BINS).astype(np.intp).clip(max=CONFIDENCE_BINS - 1)
    terms = np.ones_like(loss), confidence, predicted == label, loss
    masks = label != IGNORE, boundaries(label)
    sums = [[np.bincount(bins[m], term[m], CONFIDENCE_BINS) for term in terms] for m in masks]
    return np.array(sums, np.float64)


def boundaries(label: UInt8s) -> Bools:
    """Find the labelled pixels that have another class within 2 pixels, not counting ignore."""
    square = np.ones((2 * _BOUNDARY_RADIUS + 1,) * 2, np.uint8)
    labelled = label != IGNORE
    return np.asarray(labelled & (cv2.erode(label, square) != cv2.dilate(label * labelled, square)))


class Bootstrap:
    """A streaming bootstrap of the mIoU over whole frames, with the same resamples for all rows.

    When a frame is added, it draws how often that frame occurs in each resample.
    """

    def __init__(self, frames: int, rows: int, class_ids: list[int]) -> None:
        self._rng, self._class_ids = np.random.default_rng(0), class_ids
        self._frames_left = frames
        self._draws_left = np.full(_RESAMPLES, frames)
        self._sums = np.zeros((3, rows, len(class_ids), _RESAMPLES), np.int64)

    def add(self, matrices: Ints) -> None:
        """Add one frame, given as its (rows, K, K + 1) confusion matrices."""
        draws = self._rng.binomial(self._draws_left, 1 / self._frames_left)
        self._draws_left, self._frames_left = self._draws_left - draws, self._frames_left - 1
        counts = matrices.diagonal(0, 1, 2), matrices.sum(2), matrices.sum(1)[:, :-1]
        self._sums += np.array(counts)[..., self._class_ids, None] * draws

    def mious(self) -> Floats:
        """Compute the (rows, resamples) mIoUs in percent, for the resamples with a scored pixel."""
        hits, labelled, predicted = self._sums
        total = (100 * hits / np.maximum(labelled + predicted - hits, 1)).sum(1)
        present = np.count_nonzero(labelled[0], axis=0)
        return np.asarray(total[:, present > 0] / present[present > 0])


def interval(resampled: Floats) -> Interval:
    """Return the interval that holds the central 95% of the resampled values."""
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return low, high
