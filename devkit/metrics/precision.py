"""Precision-recall curves of ranked detections, and the ways to average their precision.

A curve can have several rows, one for each bootstrap resample. The same code then gives a figure
and its interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints

KITTI_RECALLS = np.arange(1, 41) / 40
RECALLS = np.linspace(0, 1, 101)
"""The recalls at which COCO and nuScenes read the precision."""
FIRST_NUSCENES_RECALL = 11
"""nuScenes leaves out the recalls up to 10%, which are the entries of `RECALLS` before this."""
_MIN_NUSCENES_PRECISION = 0.1
_RESAMPLED_HITS = 150  # a resampled curve is read at this many hits, which bounds its cost


@dataclass(frozen=True)
class Curve:
    """The counts of hits and false alarms at T falling score thresholds, in R rows."""

    hits: Floats
    """(R, T) cumulative true positives."""
    false_alarms: Floats
    """(R, T) cumulative false positives."""
    positives: Floats
    """(R,) the number of true objects. The figures of a row without any are NaN."""

    def interpolated(self, recalls: Floats) -> Floats:
        """Return the (R, len(recalls)) best precision at each recall or above, as KITTI does."""
        best = np.maximum.accumulate(self._precision[:, ::-1], axis=1)[:, ::-1]
        recall, wanted = self._in_one_line(recalls)
        places = recall.ravel().searchsorted(wanted).clip(max=best.size - 1)
        return self._within_reach(best.ravel()[places], recall, wanted)

    def average_precision(self, recalls: Floats) -> Floats:
        """Return the (R,) mean of `interpolated`, in percent."""
        return np.asarray(100 * self.interpolated(recalls).mean(axis=1))

    def nuscenes_average_precision(self) -> Floats:
        """Return the (R,) area under the curve above 10% recall and precision, in percent."""
        precision = self._precision
        recall, wanted = self._in_one_line(RECALLS[FIRST_NUSCENES_RECALL:])
        read = np.interp(wanted, recall.ravel(), precision.ravel())
        read = np.where(wanted < recall[:, :1], precision[:, :1], read)
        above = (self._within_reach(read, recall, wanted) - _MIN_NUSCENES_PRECISION).clip(min=0)
        return np.asarray(100 * above.mean(axis=1) / (1 - _MIN_NUSCENES_PRECISION))

    @property
    def _precision(self) -> Floats:
        return np.asarray(self.hits / np.maximum(self.hits + self.false_alarms, 1))

    def _in_one_line(self, recalls: Floats) -> tuple[Floats, Floats]:
        """Shift each row's own and wanted recalls past the last row's, for one search in all."""
        shift = 2.0 * np.arange(len(self.hits))[:, None]
        recall = np.maximum.accumulate(self.hits, axis=1) / np.maximum(self.positives, 1)[:, None]
        return recall + shift, recalls + shift

    def _within_reach(self, precision: Floats, recall: Floats, wanted: Floats) -> Floats:
        reached = np.where(wanted <= recall[:, -1:], precision, 0)
        return np.where(self.positives[:, None] > 0, reached, np.nan)


@dataclass(frozen=True)
class Ranking:
    """The N detections of one class that count, by falling score."""

    scores: Floats
    hits: Array
    """(N,) the number of true positives that each detection adds."""
    false_alarms: Array
    """(N,) the number of false positives that each detection adds."""
    groups: Array
    """(N,) the group of frames, such as the scene, that each detection is in."""
    positives: Ints
    """(G,) the number of true objects in each group."""

    @classmethod
    def of(
        cls, scores: Floats, hits: Array, false_alarms: Array, groups: Array, positives: Ints
    ) -> Self:
        """Make a ranking from sorted detections, without those that count neither way."""
        counted = np.flatnonzero(hits | false_alarms)
        return cls(
            scores[counted], hits[counted], false_alarms[counted], groups[counted], positives
        )

    def curve(self, *, join_ties: bool = False) -> Curve:
        """Return the exact curve. With `join_ties`, no threshold divides equal scores."""
        ends = self._ends(join_ties, most=None)
        hits, false_alarms = (
            np.cumsum(column, dtype=np.float64)[None, ends] if len(column) else np.zeros((1, 1))
            for column in (self.hits, self.false_alarms)
        )
        return Curve(hits, false_alarms, np.array([self.positives.sum()], np.float64))

    def resampled(self, weights: Floats, *, join_ties: bool = False) -> Curve:
        """Return a coarser curve for each row of `weights`, the (R, G) draws of each group."""
        ends, count = self._ends(join_ties, _RESAMPLED_HITS), len(self.positives)
        steps = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=-1))[: len(self.scores)]
        cells = self.groups.astype(np.intp) * len(ends) + steps
        hits, false_alarms = (
            weights @ np.bincount(cells, column, count * len(ends)).reshape(count, -1).cumsum(1)
            for column in (self.hits, self.false_alarms)
        )
        return Curve(hits, false_alarms, weights @ self.positives)

    def _ends(self, join_ties: bool, most: int | None) -> Ints:
        """Find the detections at which the curve bends: each hit, the one before, and the last."""
        hits = np.flatnonzero(self.hits)
        if most and len(hits) > most:
            hits = hits[np.linspace(0, len(hits) - 1, most).astype(int)]
        is_end: Bools = np.zeros(max(len(self.scores), 1), bool)
        is_end[hits] = is_end[(hits - 1).clip(min=0)] = is_end[[0, -1]] = True
        ends = np.flatnonzero(is_end)
        if join_ties and len(self.scores):
            ends = np.unique((-self.scores).searchsorted(-self.scores[ends], "right") - 1)
        return ends


def join_frames(frames: Sequence[Any], groups: Ints) -> tuple[list[Array], Array, Array]:
    """Join the matches of many frames, which are named tuples with `scores` and `true_classes`.

    Returns:
        The fields joined along their last axis, each prediction's group, and each true object's.
    """
    fields = [np.concatenate(parts, axis=-1) for parts in zip(*frames, strict=True)]
    numbers = groups.astype(np.uint16)
    of_predicted = numbers.repeat([len(frame.scores) for frame in frames])
    return fields, of_predicted, numbers.repeat([len(frame.true_classes) for frame in frames])


def mean_of_present(values: Array, axis: int = 0) -> Floats:
    """Average along an axis without the NaNs of absent classes. All absent gives NaN."""
    present = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(present, values, 0).sum(axis) / present.sum(axis))
