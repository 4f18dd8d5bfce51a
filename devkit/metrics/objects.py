"""The metrics of 2D boxes and instance masks: COCO's AP, from hotcoco, and panoptic quality."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self

import hotcoco
import numpy as np
from hotcoco import mask as rle

from devkit.arrays import Array, Bools, Floats, Ints
from devkit.metrics.precision import RECALLS, Ranking, join_frames

Rle = dict[str, Any]
"""A mask in COCO's run-length encoding."""
SIZES = "small", "medium", "large"
"""COCO's sizes of objects, which end at 32 x 32 and at 96 x 96 pixels."""
MAX_DETECTIONS = 100
"""COCO scores this many detections of each class in a frame."""
PANOPTIC_MIN_SCORE = 0.5
_IOU_LEVELS = 10  # from 0.5 to 0.95
_LEVEL_BITS = 1 << np.arange(_IOU_LEVELS, dtype=np.uint16)


class ObjectArrays(NamedTuple):
    """The N true or predicted objects of one image."""

    classes: Ints
    boxes: Floats
    """(N, 4) left, top, width and height, with the image's top left corner at (0, 0)."""
    masks: list[Rle] | None
    scores: Floats
    """(N,) confidences. Those of true objects are not used."""
    is_crowd: Bools
    areas: Floats | None = None
    """(N,) the pixels that decide a true object's size, if they are not those of its box."""

    def take(self, which: Array) -> Self:
        """Select objects by their indices."""
        masks = None if self.masks is None else [self.masks[index] for index in which]
        areas = None if self.areas is None else self.areas[which]
        columns = self.classes[which], self.boxes[which], masks, self.scores[which]
        return type(self)(*columns, self.is_crowd[which], areas)


class ObjectMatches(NamedTuple):
    """How COCO matches P predictions to T true objects, for all sizes and for each of `SIZES`."""

    scores: Floats
    classes: Array
    hits: Array
    """(4, P) a bit for each level of IoU, which is set if the prediction is a true positive."""
    false_alarms: Array
    """(4, P) the same bits for false positives."""
    true_classes: Array
    counted: Bools
    """(4, T) whether each true object has this size, and is no crowd."""
    found: Bools
    """(T,) whether each true object is matched at an IoU of 0.5."""


def match_objects(
    truth: ObjectArrays, predicted: ObjectArrays, size: tuple[int, int]
) -> ObjectMatches:
    """Match the objects of one image, by their masks if the predictions have any.

    Args:
        truth: The true objects.
        predicted: The predictions.
        size: The width and height of the image.

    Returns:
        The matches, in the order of the arguments. Those of many frames go into `ObjectScores`.
    """
    count, by_mask = len(predicted.scores), predicted.masks is not None
    hits, false_alarms = np.zeros((2, 4, count), np.uint16)
    counted, found = np.zeros((4, len(truth.classes)), bool), np.zeros(len(truth.classes), bool)
    if len(present := np.union1d(truth.classes, predicted.classes)):
        images = [{"id": 1, "width": size[0], "height": size[1]}]
        categories = [{"id": number, "name": str(number)} for number in present.tolist()]
        true = hotcoco.COCO.from_arrays(
            images, categories, np.ones_like(truth.classes), truth.classes, truth.boxes,
            ids=np.arange(len(found)) + 1, area=truth.areas, iscrowd=truth.is_crowd,
            segmentation=[*(truth.masks or ())] if by_mask else None,
        )  # fmt: skip
        evaluation = hotcoco.COCOeval(
            true, _results(true, predicted), "segm" if by_mask else "bbox"
        )
        evaluation.evaluate()
        rows = {tuple(areas): row for row, areas in enumerate(evaluation.params.area_rng)}
        for cell in filter(None, evaluation.eval_imgs):
            row = rows[tuple(cell["aRng"])]
            own, true_ones = (np.array(cell[ids], np.intp) - 1 for ids in ("dtIds", "gtIds"))
            counted[row, true_ones] = cell["gtInDenominator"]
            if len(own):
                matched, scored = np.array(cell["dtMatched"]), ~np.array(cell["dtIgnore"])
                hits[row, own] = _LEVEL_BITS @ (matched & scored)
                false_alarms[row, own] = _LEVEL_BITS @ (~matched & scored)
                if row == 0:
                    found[true_ones] = cell["gtMatched"][0]
    classes, true_classes = (objects.classes.astype(np.uint8) for objects in (predicted, truth))
    return ObjectMatches(
        predicted.scores, classes, hits, false_alarms, true_classes, counted, found
    )


def _results(true: hotcoco.COCO, predicted: ObjectArrays) -> hotcoco.COCO:
    if predicted.masks is None:
        ones = np.ones(len(predicted.scores))
        return true.load_res(
            np.column_stack([ones, predicted.boxes, predicted.scores, predicted.classes])
        )
    # Without a box, the mask gives a prediction its size.
    columns = zip(
        predicted.classes.tolist(), predicted.masks, predicted.scores.tolist(), strict=True
    )
    return true.load_res(
        [{"image_id": 1, "category_id": c, "segmentation": m, "score": s} for c, m, s in columns]
    )


@dataclass(frozen=True)
class ObjectScores:
    """The matches of one class over all frames, by falling score."""

    scores: Floats
    hits: Array
    false_alarms: Array
    groups: Array
    """(P,) the group of frames that each prediction is in."""
    positives: Ints
    """(4, G) the number of true objects of each size in each group."""

    @classmethod
    def by_class(cls, frames: Sequence[ObjectMatches], groups: Ints) -> dict[int, Self]:
        """Join the frames' matches as `BoxScores.by_class` does."""
        fields, of_predicted, of_true = join_frames(frames, groups)
        joined, count = ObjectMatches(*fields), int(groups.max()) + 1
        scores = {}
        for class_id in np.unique(joined.true_classes[joined.counted[0]]).tolist():
            own = np.flatnonzero(joined.classes == class_id)
            own = own[np.argsort(-joined.scores[own], kind="stable")]
            true = joined.counted & (joined.true_classes == class_id)
            positives = np.array([np.bincount(of_true[row], minlength=count) for row in true])
            counts = joined.hits[:, own], joined.false_alarms[:, own]
            scores[class_id] = cls(joined.scores[own], *counts, of_predicted[own], positives)
        return scores

    def ranking(self, level: int, size: int | None = None) -> Ranking:
        """Rank the predictions at the IoU 0.5 + 0.05 * `level`, for all or one of `SIZES`."""
        row = 0 if size is None else size + 1
        hits, false_alarms = (bits[row] >> level & 1 for bits in (self.hits, self.false_alarms))
        return Ranking.of(self.scores, hits, false_alarms, self.groups, self.positives[row])

    def average_precisions(
        self, size: int | None = None, weights: Floats | None = None
    ) -> dict[str, Floats]:
        """Compute `ap`, `ap_50` and `ap_75` in percent, as `BoxScores.average_precisions` does."""
        rankings = (self.ranking(level, size) for level in range(_IOU_LEVELS))
        if weights is None:
            levels = np.array([[_coco_average_precision(ranking)] for ranking in rankings])
        else:
            levels = np.array([r.resampled(weights).average_precision(RECALLS) for r in rankings])
        return {"ap": levels.mean(axis=0), "ap_50": levels[0], "ap_75": levels[5]}


def _coco_average_precision(ranking: Ranking) -> float:
    if not (positives := int(ranking.positives.sum())):
        return np.nan
    return 100 * hotcoco.metrics.average_precision(ranking.scores, ranking.hits > 0, positives)


def panoptic_counts(truth: ObjectArrays, predicted: ObjectArrays, classes: int) -> Floats:
    """Count what the panoptic quality of one image needs.

    Panoptic quality ignores scores and allows no overlap. So predictions under
    `PANOPTIC_MIN_SCORE` are dropped, and a pixel goes to the surest prediction that covers it.

    Args:
        truth: The true objects, with masks that do not overlap.
        predicted: The predictions, with masks.
        classes: The number of classes, K.

    Returns:
        (2, K): the sum of the matches' IoU, and the matches plus half the misses and false alarms.
    """
    order = np.argsort(-predicted.scores, kind="stable")
    predicted = predicted.take(order[predicted.scores[order] >= PANOPTIC_MIN_SCORE])
    # What a prediction adds to the union of the surer ones is its own part. No mask is decoded.
    unions = [*accumulate(predicted.masks or (), lambda a, b: rle.merge([a, b]))]
    true_masks = truth.masks or []
    areas, true_areas = np.diff(_areas(unions), prepend=0), _areas(true_masks)
    shared = np.zeros((len(true_masks), len(unions)))
    if shared.size:
        inside = rle.iou(true_masks, unions, [True] * len(unions)) * true_areas[:, None]
        shared = np.diff(np.rint(inside), axis=1, prepend=0)
    shared *= truth.classes[:, None] == predicted.classes
    iou = shared / np.maximum(true_areas[:, None] + areas - shared, 1)
    iou *= (iou > 0.5) & ~truth.is_crowd[:, None]
    is_false = ~iou.any(axis=0) & (areas > 0) & (2 * shared[truth.is_crowd].sum(axis=0) <= areas)
    halves = np.bincount(truth.classes, ~truth.is_crowd * (1 + iou.any(axis=1)), classes)
    halves = halves + np.bincount(predicted.classes, is_false, classes)
    return np.array([np.bincount(truth.classes, iou.sum(axis=1), classes), halves / 2])


def _areas(masks: list[Rle]) -> Floats:
    return np.array([rle.area(mask) for mask in masks], np.float64)
