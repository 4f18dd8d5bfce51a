"""The tasks `boxes2d` and `instances`, which score the objects in an image as COCO does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from hotcoco import mask as rle
from typing_extensions import override

from devkit.arrays import Bools, Floats
from devkit.core.sample import Sample
from devkit.errors import MAX_JSON_BYTES, RequestError
from devkit.formats.text import decode_text
from devkit.metrics.objects import (
    MAX_DETECTIONS,
    PANOPTIC_MIN_SCORE,
    SIZES,
    ObjectArrays,
    ObjectMatches,
    ObjectScores,
    match_objects,
    panoptic_counts,
)
from devkit.metrics.precision import RECALLS
from devkit.storage import File
from tasnir_a2d2.export.objects import ObjectChoice
from tasnir_a2d2.scoring.detection import (
    Detection,
    as_detection,
    box_sides,
    encoded_mask,
    encoded_patch,
    yolo_detection,
)
from tasnir_a2d2.scoring.task import (
    ERROR_COUNT,
    MIN_SCORE,
    DetectionOutcome,
    Figure,
    Row,
    SceneBootstrap,
    ScoringTask,
    Summary,
    class_ids,
    detection_summary,
    finite,
    require_few,
)

_AVERAGE_PRECISIONS = Figure("map", "mAP"), Figure("map_50", "mAP 50"), Figure("map_75", "mAP 75")
_HINT_BELOW_AP = 5
_FIRST_PIXELS, _FAR_OUTSIDE = 0.01, 1.25  # as shares of the image
Counts = tuple[ObjectMatches, Floats | None]


@dataclass(frozen=True)
class Box2dTask(ScoringTask[ObjectArrays, Counts]):
    """2D detection. A frame's counts are its matches and, for instances, its `panoptic_counts`."""

    name = "boxes2d"
    title = "2D detection, with AP in percent,"
    figures: ClassVar[tuple[Figure, ...]] = _AVERAGE_PRECISIONS
    frame_figure = ERROR_COUNT
    counted = "objects"
    ranges_are = "size"
    by_mask: ClassVar[bool] = False

    objects: ObjectChoice
    classes: tuple[str, ...]
    """The classes that are scored."""
    min_score: float = MIN_SCORE

    def __post_init__(self) -> None:
        if self.by_mask and not self.objects.has_masks:
            raise RequestError("Projected 3D boxes have no masks. Use --task boxes2d.")

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return (self.objects.modality,)

    @override
    def settings(self) -> dict[str, Any]:
        classes = {"objects": self.objects.origin, "score_classes": self.classes}
        panoptic = {"pq_min_score": PANOPTIC_MIN_SCORE} if self.by_mask else {}
        return {**classes, "max_detections": MAX_DETECTIONS, **panoptic}

    @override
    def read(self, file: File, sample: Sample) -> ObjectArrays:
        lines, size = decode_text(file.read(MAX_JSON_BYTES)).splitlines(), sample.size
        require_few(len(lines))
        rows = ((number, line.split()) for number, line in enumerate(lines, 1))
        return self.checked([yolo_detection(row, n, size) for n, row in rows if row], sample)

    @override
    def checked(self, value: Any, sample: Sample) -> ObjectArrays:
        if isinstance(value, str) or not isinstance(value, Sequence):
            raise RequestError("is not a list of ta.Detection")
        require_few(len(value))
        detections, names = [*map(as_detection, value)], self.objects.names
        if None in (scores := [detection.score for detection in detections]):
            raise RequestError("has a detection without a score")
        for detection in detections:
            if isinstance(index := detection.category, int) and not 0 <= index < len(names):
                raise RequestError(
                    f"has the unknown class {index} (COCO's category_id {index + 1}). The classes "
                    f"are, from 0: {', '.join(names)}. Does --export name the model's export?"
                )
        classes = class_ids([detection.category for detection in detections], self._ids, names)
        masks = [encoded_mask(d.mask, sample.size) for d in detections] if self.by_mask else None
        sides = (
            [rle.to_bbox(m) for m in masks] if masks else [box_sides(d, sample) for d in detections]
        )
        if ((boxes := finite(sides, "a box").reshape(-1, 4))[:, 2:] < 0).any():
            raise RequestError("has a box with a negative width or height")
        crowds = np.zeros(len(classes), bool)
        return self._scored(ObjectArrays(classes, boxes, masks, finite(scores, "a score"), crowds))

    @override
    def count(self, sample: Sample, prediction: ObjectArrays) -> tuple[float, Counts]:
        matches = match_objects(truth := self._truth(sample), prediction, sample.size)
        sure = matches.scores >= self.min_score
        hits, false_alarms = ((c[0, sure] & 1).sum() for c in (matches.hits, matches.false_alarms))
        classes = len(self.objects.names)
        panoptic = panoptic_counts(truth, prediction, classes) if self.by_mask else None
        return float(matches.counted[0].sum() - int(hits) + int(false_alarms)), (matches, panoptic)

    @override
    def summarize(self, counts: Iterable[tuple[int, Counts]], bootstrap: SceneBootstrap) -> Summary:
        frames, names = [c for _, c in sorted(counts, key=lambda pair: pair[0])], self.objects.names
        by_id = ObjectScores.by_class([matches for matches, _ in frames], bootstrap.groups)
        scores = {names[class_id]: of_class for class_id, of_class in by_id.items()}
        rows: dict[str, Row] = {
            n: _row(scores[n]) if n in scores else {"count": 0} for n in self.classes
        }
        resampled = {n: s.average_precisions(weights=bootstrap.weights) for n, s in scores.items()}
        if self.by_mask:
            sums = np.zeros((bootstrap.count, 2, len(names)))
            np.add.at(sums, bootstrap.groups, np.array([panoptic for _, panoptic in frames]))
            for class_id, of_class in by_id.items():
                iou, weight = sums[..., class_id].T
                rows[name := names[class_id]]["pq"] = float(100 * iou.sum() / weight.sum())
                drawn = bootstrap.weights @ np.array([iou, weight, of_class.positives[0]]).T
                resampled[name]["pq"] = (
                    100 * drawn[:, 0] / np.where(drawn[:, 2], drawn[:, 1], np.nan)
                )
        return detection_summary(
            self.figures,
            rows,
            {n: {size: _row(s, i) for i, size in enumerate(SIZES)} for n, s in scores.items()},
            resampled,
            curves={
                name: {
                    way: of_class.ranking(level).curve().interpolated(RECALLS)[0]
                    for way, level in (("IoU 0.5", 0), ("IoU 0.75", 5))
                }
                for name, of_class in scores.items()
            },
            never_predicted=[name for name, s in scores.items() if not len(s.scores)],
        )

    @override
    def outcome(self, sample: Sample, prediction: ObjectArrays) -> DetectionOutcome[Detection]:
        sure = prediction.take(np.flatnonzero(prediction.scores >= self.min_score))
        matches = match_objects(truth := self._truth(sample), sure, sample.size)
        is_hit, is_false = (bits[0] & 1 > 0 for bits in (matches.hits, matches.false_alarms))

        def listed(objects: ObjectArrays, which: Bools) -> list[Detection]:
            return [
                Detection(
                    self.objects.names[objects.classes[i]],
                    float(objects.scores[i]) if objects is sure else None,
                    (left, top, left + width, top + height),
                    objects.masks[i] if objects.masks else None,
                )
                for i, (left, top, width, height) in enumerate(objects.boxes.tolist())
                if which[i]
            ]

        return DetectionOutcome(
            sample,
            hits=listed(sure, is_hit),
            found=listed(truth, matches.counted[0] & matches.found),
            misses=listed(truth, matches.counted[0] & ~matches.found),
            false_alarms=listed(sure, is_false),
            ignored=listed(truth, ~matches.counted[0]) + listed(sure, ~is_hit & ~is_false),
        )

    @override
    def hints(
        self, summary: Summary, pairs: Iterable[tuple[Sample, ObjectArrays]]
    ) -> tuple[str, ...]:
        if summary.figures["map_50"] >= _HINT_BELOW_AP:
            return ()
        # The left, top, width and height of each box, as shares of its image.
        shares = np.vstack([predicted.boxes / np.tile(s.size, 2) for s, predicted in pairs])
        if not len(shares):
            return ()
        if 0 < shares.max() < _FIRST_PIXELS:
            return ("All boxes lie in the first few pixels. They must be in pixels, not in 0..1.",)
        if (shares[:, :2] + shares[:, 2:]).max() > _FAR_OUTSIDE:
            return (
                "Boxes reach far outside the image. Were they predicted for an export of another "
                "size? COCO's bbox is left, top, width and height.",
            )
        return (
            "Hardly any detection lies on a true object of its class. Check that they were "
            "predicted for this export, with its classes and its image size.",
        )

    def _truth(self, sample: Sample) -> ObjectArrays:
        objects = self.objects.objects_in(sample)
        boxes = np.array([o.box for o in objects], np.float64).reshape(-1, 4)
        boxes[:, 2:] -= boxes[:, :2]
        areas = [np.count_nonzero(o.patch) for o in objects if o.patch is not None]
        return self._scored(
            ObjectArrays(
                np.array([o.class_index for o in objects], np.int64),
                boxes,
                [encoded_patch(o, sample.size) for o in objects] if self.by_mask else None,
                np.ones(len(objects)),
                np.array([o.is_crowd for o in objects], bool),
                np.array(areas, np.float64)
                if self.objects.has_masks
                else boxes[:, 2:].prod(axis=1),
            )
        )

    def _scored(self, objects: ObjectArrays) -> ObjectArrays:
        ids = [*map(self.objects.names.index, self.classes)]
        return objects.take(np.flatnonzero(np.isin(objects.classes, ids)))

    @cached_property
    def _ids(self) -> dict[str, int]:
        names = self.objects.names
        return {str(i): i for i in range(len(names))} | {n.lower(): i for i, n in enumerate(names)}


@dataclass(frozen=True)
class InstanceTask(Box2dTask):
    """Instance segmentation."""

    name = "instances"
    title = "Instance segmentation, with AP and PQ in percent,"
    figures = *_AVERAGE_PRECISIONS, Figure("pq", "PQ")
    by_mask = True


def _row(scores: ObjectScores, size: int | None = None) -> Row:
    precisions = {name: float(ap[0]) for name, ap in scores.average_precisions(size).items()}
    return {**precisions, "count": int(scores.positives[0 if size is None else size + 1].sum())}
