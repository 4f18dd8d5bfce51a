"""The metrics of 3D detection: KITTI's AP in 3D and from above, and nuScenes' AP and errors.

Each frame is matched once. A hit then counts in the range of its true box, and a false alarm in its
own, so an object on the border of two ranges is never both a miss and a false alarm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints, UInt8s
from devkit.metrics import box_matching
from devkit.metrics.precision import (
    FIRST_NUSCENES_RECALL,
    KITTI_RECALLS,
    RECALLS,
    Ranking,
    join_frames,
)
from devkit.metrics.ranges import range_index

CENTER_LIMITS_M = 0.5, 1.0, 2.0, 4.0
ERRORS = "translation_error", "size_error", "heading_error"
# The rows of a `BoxMatches`: two by overlap, and then one for each of `CENTER_LIMITS_M`.
IN_3D, FROM_ABOVE, _BY_CENTER = 0, 1, range(2, 6)
_FOR_ERRORS = _BY_CENTER[CENTER_LIMITS_M.index(2.0)]


class BoxArrays(NamedTuple):
    """The N upright boxes of one frame, in a coordinate frame whose z axis points up."""

    values: Floats
    """(N, 7) x, y and z of the centre, length, width and height in metres, and yaw in radians."""
    classes: Ints
    """(N,) class ids."""
    counted: Bools
    """(N,) False for a true box that may be missed, or a prediction that is no false alarm."""
    scores: Floats
    """(N,) confidences. Those of true boxes are not used."""

    @property
    def ranges(self) -> UInt8s:
        """The (N,) index of each box's range."""
        return range_index(np.hypot(self.values[:, 0], self.values[:, 1]))

    def take(self, which: Array | slice) -> Self:
        """Select boxes by indices, by a mask or by a slice."""
        values, classes, counted, scores = self
        return type(self)(values[which], classes[which], counted[which], scores[which])

    def ranked(self) -> Self:
        """Sort by falling score. Of equal scores the later comes first, as in nuScenes."""
        return self.take(_ranking(self.scores))


class BoxMatches(NamedTuple):
    """What P predictions add to the counts of each of the six ways to match, and the T truths."""

    scores: Floats
    classes: Array
    hits: Array
    """(6, P) the true positives that each prediction adds."""
    false_alarms: Array
    """(6, P) the false positives that each prediction adds."""
    ranges: UInt8s
    """(6, P) the range in which each prediction counts."""
    errors: Floats
    """(3, H) the `ERRORS` of the predictions that hit within 2 m."""
    true_classes: Array
    """(T,) the class of each true box that counts."""
    true_ranges: UInt8s


def allowed_overlaps(truth: BoxArrays, predicted: BoxArrays, min_iou: Floats) -> Floats:
    """Return the (2, P, T) IoU in 3D and from above, or 0 unless it exceeds the class's limit."""
    same = predicted.classes[:, None] == truth.classes
    overlap = box_matching.overlaps(predicted.values, truth.values, same)
    return np.asarray(overlap * (overlap > min_iou[truth.classes]))


def match_boxes(truth: BoxArrays, predicted: BoxArrays, min_iou: Floats) -> BoxMatches:
    """Match the boxes of one frame.

    Args:
        truth: The true boxes.
        predicted: The predictions, in any order.
        min_iou: (K,) the IoU that a match must exceed, by class.

    Returns:
        The matches, by rising score. Those of many frames go into `BoxScores`.
    """
    predicted = predicted.ranked()
    out = np.empty((6, 3, len(predicted.scores)), np.int64)
    scope = truth.counted, predicted.counted
    for row, overlap in enumerate(allowed_overlaps(truth, predicted, min_iou)):
        box_matching.match_by_overlap(overlap, *scope, out[row])
    dx, dy = (predicted.values[:, axis, None] - truth.values[:, axis] for axis in (0, 1))
    same = predicted.classes[:, None] == truth.classes
    distance = np.where(same, np.sqrt(dx * dx + dy * dy), np.inf)
    for row, limit in zip(_BY_CENTER, CENTER_LIMITS_M, strict=True):
        box_matching.match_by_distance(distance, limit, *scope, out[row])

    # The reversed order lets one stable sort rank the predictions of all frames as nuScenes does.
    hits, false_alarms, partners = out[..., ::-1].swapaxes(0, 1)
    predicted, true_ranges = predicted.take(slice(None, None, -1)), truth.ranges
    ranges = np.where(partners < 0, predicted.ranges, np.append(true_ranges, 0)[partners])
    is_hit = hits[_FOR_ERRORS] > 0
    return BoxMatches(
        predicted.scores.copy(),
        predicted.classes.astype(np.uint8),
        hits.astype(np.int8),
        false_alarms.astype(np.int8),
        ranges.astype(np.uint8),
        _errors(predicted.values[is_hit], truth.values[partners[_FOR_ERRORS, is_hit]]),
        truth.classes[truth.counted].astype(np.uint8),
        true_ranges[truth.counted],
    )


def _ranking(scores: Floats) -> Ints:
    return np.argsort(scores, kind="stable")[::-1]


def _errors(predicted: Floats, truth: Floats) -> Floats:
    """Return the (3, N) distance, 1 - IoU of the aligned sizes, and difference of the headings."""
    difference = predicted - truth
    shared = np.minimum(predicted[:, 3:6], truth[:, 3:6]).prod(axis=1)
    union = predicted[:, 3:6].prod(axis=1) + truth[:, 3:6].prod(axis=1) - shared
    turn = np.abs((difference[:, 6] + np.pi) % (2 * np.pi) - np.pi)
    size = 1 - shared / np.maximum(union, np.finfo(float).tiny)
    return np.array([np.hypot(difference[:, 0], difference[:, 1]), size, turn])


@dataclass(frozen=True)
class BoxScores:
    """The matches of one class over all frames, by falling score."""

    matches: BoxMatches
    groups: Array
    """(P,) the group of frames that each prediction is in."""
    true_groups: Array
    group_count: int

    @classmethod
    def by_class(cls, frames: Sequence[BoxMatches], groups: Ints) -> dict[int, Self]:
        """Join the frames' matches, for each class that has a true box.

        Args:
            frames: The matches of each frame. Their order decides only between equal scores.
            groups: The number of each frame's group, such as its scene, from 0.

        Returns:
            The scores by class id.
        """
        fields, of_predicted, of_true = join_frames(frames, groups)
        joined = BoxMatches(*fields)
        with_errors = np.flatnonzero(joined.hits[_FOR_ERRORS])
        scores = {}
        for class_id in np.unique(joined.true_classes).tolist():
            own, true = np.flatnonzero(joined.classes == class_id), joined.true_classes == class_id
            own = own[_ranking(joined.scores[own])]
            errors = joined.errors[
                :, with_errors.searchsorted(own[joined.hits[_FOR_ERRORS, own] > 0])
            ]
            ranked = (column.take(own, axis=-1) for column in joined[:5])
            matches = BoxMatches._make([*ranked, errors, *(column[true] for column in joined[6:])])
            scores[class_id] = cls(matches, of_predicted[own], of_true[true], int(groups.max()) + 1)
        return scores

    def positives(self, within: int | None = None) -> Ints:
        """Count the true boxes of each group, in all ranges or in the one with this index."""
        true = slice(None) if within is None else self.matches.true_ranges == within
        return np.bincount(self.true_groups[true], minlength=self.group_count)

    def ranking(self, row: int, within: int | None = None) -> Ranking:
        """Rank the predictions for one way to match, in all ranges or in one."""
        matches = self.matches
        own = slice(None) if within is None else np.flatnonzero(matches.ranges[row] == within)
        counts = matches.hits[row, own], matches.false_alarms[row, own]
        return Ranking.of(matches.scores[own], *counts, self.groups[own], self.positives(within))

    def average_precisions(
        self, within: int | None = None, weights: Floats | None = None
    ) -> dict[str, Floats]:
        """Compute `ap_3d`, `ap_bev` and `ap_center` in percent.

        Args:
            within: The index of a range, or None for all.
            weights: (R, G) how often each of R bootstrap resamples draws each group.

        Returns:
            (R,) values, or (1,) without `weights`. They are NaN where there is no true box.
        """
        curves = [
            ranking.curve(join_ties=row not in _BY_CENTER)
            if weights is None
            else ranking.resampled(weights, join_ties=row not in _BY_CENTER)
            for row in range(6)
            for ranking in [self.ranking(row, within)]
        ]
        by_center = [curves[row].nuscenes_average_precision() for row in _BY_CENTER]
        return {
            "ap_3d": curves[IN_3D].average_precision(KITTI_RECALLS),
            "ap_bev": curves[FROM_ABOVE].average_precision(KITTI_RECALLS),
            "ap_center": np.mean(by_center, axis=0),
        }

    def errors(self, within: int | None = None) -> dict[str, float]:
        """Average each of the `ERRORS` over the recalls, as nuScenes does.

        Returns:
            The errors in metres, as 1 - IoU, and in radians. Each is 1 if the recall stays under
            10%, and NaN if there is no true box.
        """
        ranking, matches = self.ranking(_FOR_ERRORS, within), self.matches
        if not (positives := ranking.positives.sum()) or not ranking.hits.any():
            return dict.fromkeys(ERRORS, 1.0 if positives else np.nan)
        recall = np.cumsum(ranking.hits, dtype=np.float64) / positives
        reached = RECALLS[FIRST_NUSCENES_RECALL:][RECALLS[FIRST_NUSCENES_RECALL:] <= recall[-1]]
        if not len(reached):
            return dict.fromkeys(ERRORS, 1.0)
        errors = matches.errors
        if within is not None:
            errors = errors[:, matches.ranges[_FOR_ERRORS, matches.hits[_FOR_ERRORS] > 0] == within]
        running = errors.cumsum(axis=1) / np.arange(1, errors.shape[1] + 1)
        thresholds = np.interp(reached, recall, ranking.scores)
        rising = ranking.scores[ranking.hits > 0][::-1]
        means = (np.interp(thresholds, rising, values[::-1]).mean() for values in running)
        return dict(zip(ERRORS, map(float, means), strict=True))
