"""The tasks `boxes2d` and `instances`, which score the objects in an image as COCO does."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from hotcoco import mask as rle
from numpy.typing import ArrayLike
from typing_extensions import override

from devkit.arrays import Bools, Floats
from devkit.core.sample import Sample
from devkit.errors import MAX_JSON_BYTES, RequestError
from devkit.formats.images import Size
from devkit.formats.text import decode_text
from devkit.geometry.box import Box
from devkit.metrics.objects import (
    MAX_DETECTIONS,
    PANOPTIC_MIN_SCORE,
    SIZES,
    ObjectArrays,
    ObjectMatches,
    ObjectScores,
    Rle,
    match_objects,
    panoptic_counts,
)
from devkit.metrics.precision import RECALLS
from devkit.storage import File
from tasnir_a2d2.export.objects import ImageObject, ObjectChoice
from tasnir_a2d2.scoring.task import (
    ERROR_COUNT,
    MIN_SCORE,
    SceneBootstrap,
    DetectionOutcome,
    Figure,
    Row,
    Summary,
    Task,
    class_ids,
    detection_summary,
    finite,
    require_few,
)

_AVERAGE_PRECISIONS = Figure("map", "mAP"), Figure("map_50", "mAP 50"), Figure("map_75", "mAP 75")
_YOLO_BOX_COLUMNS = 6
_YOLO_MARGIN = 0.5  # coordinates lie in 0..1, but not every tool clips them
_HINT_BELOW_AP = 1
Counts = tuple[ObjectMatches, Floats | None]


@dataclass(frozen=True, eq=False)
class Detection:
    """One predicted object in an image, for the tasks `boxes2d` and `instances`."""

    category: str | int
    """The name of its class, or the index of that class from 0."""
    score: float | None
    """The confidence, where higher is surer."""
    box: ArrayLike | None = None
    """Left, top, right and bottom in pixels. The image's corners are (0, 0) and (W, H)."""
    mask: Any = None
    """An (H, W) boolean array, COCO's run-length encoding, or a list of COCO's polygons."""

    @classmethod
    def from_coco(cls, entry: Mapping[str, Any]) -> "Detection":
        """Convert one entry of COCO's results.

        Args:
            entry: A dict with `score`, with `category_id` from 1 or a `category` name, and with
                `bbox` (left, top, width and height) or `segmentation`.

        Returns:
            The detection.

        Raises:
            RequestError: The entry has no class.
        """
        if "category" not in entry and not isinstance(entry.get("category_id"), Integral):
            raise RequestError("has a detection without a whole number as its category_id")
        category = entry["category"] if "category" in entry else entry["category_id"] - 1
        box = entry.get("box")
        if (sides := entry.get("bbox")) is not None and len(sides):
            left, top, width, height = sides
            box = left, top, left + width, top + height
        return cls(category, entry.get("score"), box, entry.get("segmentation", entry.get("mask")))


@dataclass(frozen=True)
class Box2dTask(Task[ObjectArrays, Counts]):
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
        return self.checked([_yolo_detection(row, n, size) for n, row in rows if row], sample)

    @override
    def checked(self, value: Any, sample: Sample) -> ObjectArrays:
        if isinstance(value, str) or not isinstance(value, Sequence):
            raise RequestError("is not a list of ta.Detection")
        require_few(len(value))
        detections, names = [*map(_as_detection, value)], self.objects.names
        if None in (scores := [detection.score for detection in detections]):
            raise RequestError("has a detection without a score")
        for detection in detections:
            if isinstance(index := detection.category, Integral) and not 0 <= index < len(names):
                raise RequestError(
                    f"has the unknown class {index} (COCO's category_id {index + 1}). The classes "
                    f"are, from 0: {', '.join(names)}. Does --export name the model's export?"
                )
        classes = class_ids([detection.category for detection in detections], self._ids, names)
        masks = [_encoded(d.mask, sample.size) for d in detections] if self.by_mask else None
        sides = (
            [rle.to_bbox(m) for m in masks] if masks else [_sides(d, sample) for d in detections]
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
        rows = {n: _row(scores[n]) if n in scores else {"count": 0} for n in self.classes}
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
        if not len(boxes := np.vstack([predicted.boxes for _, predicted in pairs])):
            return ()
        if boxes.max() <= 1 + _YOLO_MARGIN:
            return ("All boxes lie within the first pixel. They must be in pixels, not in 0..1.",)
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
                [_encoded_patch(o, sample.size) for o in objects] if self.by_mask else None,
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


def _as_detection(value: object) -> Detection:
    if isinstance(value, Detection):
        return value
    if isinstance(value, Mapping):
        return Detection.from_coco(value)
    if isinstance(value, Box) and value.box2d is not None:  # its pixels have their centres at 0
        return Detection(value.category, value.score, value.box2d + 0.5)
    raise RequestError(f"holds {value!r:.40}, which is no ta.Detection")


def _yolo_detection(row: list[str], line: int, size: Size) -> Detection:
    """Parse a class, then a box's centre and size or a polygon in 0..1, and then a score."""
    if len(row) % 2 or len(row) < _YOLO_BOX_COLUMNS:
        cause = "has no score" if len(row) % 2 and len(row) > 3 else f"has {len(row)} columns"
        raise RequestError(f"{cause} in line {line}. Ultralytics writes it with save_conf=True")
    try:
        category, *numbers, score = map(float, row)
    except ValueError as error:
        raise RequestError(f"has a value that is no number in line {line}: {error}") from None
    if not category.is_integer():
        raise RequestError(f"has the class {row[0]} in line {line}, which is no whole number")
    if max(numbers) > 1 + _YOLO_MARGIN:
        raise RequestError(f"has coordinates far outside 0..1 in line {line}")
    if len(row) > _YOLO_BOX_COLUMNS:
        points = finite(numbers, "a polygon").reshape(-1, 2) * size
        box = *points.min(axis=0), *points.max(axis=0)
        return Detection(int(category), score, box, [points.ravel().tolist()])
    (x, y, w, h), (width, height) = numbers, size
    box = (x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height
    return Detection(int(category), score, box)


def _sides(detection: Detection, sample: Sample) -> Any:
    """Return a detection's left, top, width and height. Without a box, its mask gives them."""
    if detection.box is None:
        if detection.mask is None:
            raise RequestError("has a detection with neither a box nor a mask")
        return rle.to_bbox(_encoded(detection.mask, sample.size))
    left, top, right, bottom = detection.box  # type: ignore[misc]
    return left, top, right - left, bottom - top  # type: ignore[operator]


def _encoded(mask: Any, size: Size) -> Rle:
    """Convert any form of `Detection.mask` to COCO's compressed run lengths."""
    if mask is None:
        raise RequestError("has a detection without a mask. Boxes alone are --task boxes2d")
    width, height = size
    if isinstance(mask, list):
        polygons = [finite(polygon, "a polygon").clip(-1e5, 1e5).tolist() for polygon in mask]
        parts = [rle.fr_poly(polygon, height, width) for polygon in polygons if len(polygon) > 4]
        return rle.merge(parts) if parts else _from_counts([width * height], size)
    if (shape := (*(mask["size"] if isinstance(mask, Mapping) else np.shape(mask)),)) != size[::-1]:
        raise RequestError(f"has a mask of the shape {shape}, but the image has {size[::-1]}")
    if isinstance(mask, Mapping):
        counts = mask["counts"]
        return _from_counts(counts, size) if isinstance(counts, list) else dict(mask)
    if (pixels := np.asarray(mask)).dtype.kind == "f" and (pixels != np.rint(pixels)).any():
        raise RequestError("has a mask with NaN or fractions. Apply a threshold first")
    return rle.encode(np.asfortranarray(pixels != 0))


def decoded_mask(detection: Detection) -> Bools:
    """Decode the (H, W) mask of a detection in a `DetectionOutcome`."""
    return np.asarray(rle.decode(detection.mask) > 0)


def _encoded_patch(found: ImageObject, size: Size) -> Rle:
    """Encode a true object from its own rectangle, without an array of the whole image."""
    left, top, right, bottom = map(int, found.box)
    columns = np.zeros((right - left, bottom - top + 2), bool)
    columns[:, 1:-1] = np.transpose(found.patch)  # type: ignore[arg-type]
    column, row = np.nonzero(columns[:, 1:] != columns[:, :-1])
    edges = (column + left) * size[1] + row + top
    return _from_counts(np.diff(edges, prepend=0, append=size[0] * size[1]).tolist(), size)


def _from_counts(counts: list[int], size: Size) -> Rle:
    return rle.frPyObjects({"size": [*size[::-1]], "counts": counts}, size[1], size[0])
