"""The task `boxes`, which scores 3D boxes in the coordinate frame of the camera."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from typing_extensions import override

from devkit.arrays import Bools, Floats
from devkit.core.sample import Sample
from devkit.errors import MAX_JSON_BYTES, RequestError, reading
from devkit.formats.text import decode_text
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.rig import CAMERA_FROM_OPTICAL
from devkit.metrics import box_matching
from devkit.metrics.boxes import (
    CENTER_LIMITS_M,
    FROM_ABOVE,
    IN_3D,
    BoxArrays,
    BoxMatches,
    BoxScores,
    allowed_overlaps,
    match_boxes,
)
from devkit.metrics.precision import RECALLS
from devkit.metrics.ranges import MAX_RANGE_M, range_names
from devkit.storage import File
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

_LARGE_VEHICLES = {
    *("car", "van", "vansuv", "truck", "bus", "tram", "trailer"),
    *("caravantransporter", "emergencyvehicle", "utilityvehicle"),
}
_KITTI_COLUMNS = 16
_FOOTPRINT = np.array([(0, 0), (1, 1), (1, -1), (-1, -1), (-1, 1)]) / 2  # the centre and corners
_HINT_BELOW_AP, _HINT_FROM_IOU = 5, 0.2


@dataclass(frozen=True)
class BoxTask(ScoringTask[BoxArrays, BoxMatches]):
    """3D detection."""

    name = "boxes"
    title = "3D detection, with AP in percent,"
    figures = (
        Figure("map_3d", "mAP 3D"),
        Figure("map_bev", "mAP BEV"),
        Figure("map_center", "mAP centre"),
        Figure("translation_error", "ATE (m)", 3, lower_is_better=True),
        Figure("size_error", "ASE", 3, lower_is_better=True),
        Figure("heading_error", "AOE (rad)", 3, lower_is_better=True),
    )
    frame_figure = ERROR_COUNT
    counted = "boxes"
    uses_pixels = False

    names: tuple[str, ...]
    """The classes."""
    merged: Mapping[str, str]
    """The class of each category that has another name, as in KITTI's types."""
    classes: tuple[str, ...]
    """The classes that are scored."""
    min_score: float = MIN_SCORE

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return ("boxes",)

    @override
    def settings(self) -> dict[str, Any]:
        min_iou = dict(zip(self.names, self._min_iou.tolist(), strict=True))
        return {
            "min_iou": {name: min_iou[name] for name in self.classes},
            "merged_classes": {a: b for a, b in self.merged.items() if a != b},
            "center_limits_m": CENTER_LIMITS_M,
            "max_range_m": MAX_RANGE_M,
        }

    @override
    def read(self, file: File, sample: Sample) -> BoxArrays:
        lines = enumerate(decode_text(file.read(MAX_JSON_BYTES)).splitlines(), 1)
        rows = {n: line for n, line in lines if line.strip() and not line.startswith("DontCare")}
        require_few(len(rows))
        numbers = _kitti_numbers(rows) if rows else np.empty((0, _KITTI_COLUMNS - 1))
        height, width, length, *bottom, rotation_y, scores = numbers[:, 7:].T
        center = np.transpose(bottom) @ CAMERA_FROM_OPTICAL.T + np.outer(height / 2, (0, 0, 1))
        values = np.column_stack([center, length, width, height, -rotation_y - np.pi / 2])
        return self._predicted(
            [row.split(None, 1)[0] for row in rows.values()], values, scores, sample
        )

    @override
    def checked(self, value: Any, sample: Sample) -> BoxArrays:
        if not isinstance(value, Sequence) or not all(isinstance(box, Box) for box in value):
            raise RequestError("is not a list of ta.Box. Box.from_yaw makes one")
        require_few(len(value))
        if None in (scores := [box.score for box in value]):
            raise RequestError("has a box without a score")
        centers, sizes, rotations = _columns(value)
        frames = np.array([box.frame for box in value])
        for frame in {*frames.tolist()} - {f"camera/{sample.camera_name}"}:
            try:
                transform, own = sample.transform_into(frame).inverse(), frames == frame
            except RequestError as error:
                raise RequestError(f"has a box in a frame that cannot be used. {error}") from None
            centers[own] = transform.apply(centers[own])
            rotations[own] = transform.rotation @ rotations[own]
        values = _upright(centers, sizes, rotations)
        return self._predicted([box.category for box in value], values, scores, sample)

    @override
    def count(self, sample: Sample, prediction: BoxArrays) -> tuple[float, BoxMatches]:
        matches = match_boxes(self._truth(sample), prediction, self._min_iou)
        sure = matches.scores >= self.min_score
        hits, false_alarms = (c[IN_3D, sure].sum() for c in (matches.hits, matches.false_alarms))
        return float(len(matches.true_classes) - hits + false_alarms), matches

    @override
    def summarize(
        self, counts: Iterable[tuple[int, BoxMatches]], bootstrap: SceneBootstrap
    ) -> Summary:
        frames = [matches for _, matches in sorted(counts, key=lambda pair: pair[0])]
        by_id = BoxScores.by_class(frames, bootstrap.groups)
        scores = {self.names[class_id]: of_class for class_id, of_class in by_id.items()}
        ways = {"3D": IN_3D, "BEV": FROM_ABOVE}
        return detection_summary(
            self.figures,
            {n: _row(scores[n]) if n in scores else {"count": 0} for n in self.classes},
            {n: {r: _row(s, i) for i, r in enumerate(range_names())} for n, s in scores.items()},
            {n: s.average_precisions(weights=bootstrap.weights) for n, s in scores.items()},
            curves={
                name: {
                    way: of_class.ranking(row).curve(join_ties=True).interpolated(RECALLS)[0]
                    for way, row in ways.items()
                }
                for name, of_class in scores.items()
            },
            never_predicted=[name for name, s in scores.items() if not len(s.matches.scores)],
        )

    @override
    def outcome(self, sample: Sample, prediction: BoxArrays) -> DetectionOutcome[Box]:
        truth = self._truth(sample)
        sure = prediction.take(prediction.scores >= self.min_score).ranked()
        overlap = allowed_overlaps(truth, sure, self._min_iou)[IN_3D]
        partners = box_matching.assign_by_overlap(overlap, len(overlap))
        is_hit = np.append(truth.counted, False)[partners]
        is_false = (partners == box_matching.UNMATCHED) & sure.counted
        is_found = np.isin(np.arange(len(truth.counted)), partners[is_hit])

        def boxes(arrays: BoxArrays, which: Bools) -> list[Box]:
            return [
                Box.from_yaw(
                    self.names[arrays.classes[i]], row[:3], row[3:6], row[6], sample.camera.frame,
                    float(arrays.scores[i]) if arrays is sure else None,
                )
                for i, row in enumerate(arrays.values) if which[i]
            ]  # fmt: skip

        return DetectionOutcome(
            sample,
            hits=boxes(sure, is_hit),
            found=boxes(truth, is_found),
            misses=boxes(truth, truth.counted & ~is_found),
            false_alarms=boxes(sure, is_false),
            ignored=boxes(truth, ~truth.counted) + boxes(sure, ~is_hit & ~is_false),
            in_3d=True,
        )

    @override
    def hints(self, summary: Summary, pairs: Iterable[tuple[Sample, BoxArrays]]) -> tuple[str, ...]:
        if summary.figures["map_3d"] >= _HINT_BELOW_AP:
            return ()
        best: dict[str, list[float]] = {}
        for sample, predicted in pairs:
            truth = self._truth(sample)
            same = (predicted.classes[:, None] == truth.classes) & truth.counted
            for mistake, undo in _mistakes(sample).items():
                iou = box_matching.overlaps(undo(predicted.values), truth.values, same)[IN_3D]
                best.setdefault(mistake, []).extend(iou.max(axis=0, initial=0)[same.any(axis=0)])
        means = {mistake: np.mean(values or [0]) for mistake, values in best.items()}
        likeliest = max(means, key=means.__getitem__)
        if means[likeliest] > max(_HINT_FROM_IOU, 1.25 * means[""]):
            return (f"The boxes fit far better if {likeliest}.",)
        if means[""] < _HINT_FROM_IOU / 4 and best[""]:
            return (
                "The boxes hardly touch the true ones. Check their coordinate frame and units, and "
                "that they were predicted for these frames and for this export.",
            )
        return ()

    def _truth(self, sample: Sample) -> BoxArrays:
        boxes = sample.stored_boxes()
        values = _upright(*(columns := _columns(boxes)))
        with reading(f"The boxes of {sample.key}"):
            classes = class_ids([box.category for box in boxes], self._ids, self.names)
        counted = _in_scope(values, sample) & self._is_scored[classes]
        if counted.any() and "lidar" in sample.modalities:
            points = np.require(sample.lidar().xyz, np.float64, ["C", "W"])
            counted &= box_matching.hold_a_point(values, columns[2], points)
        return BoxArrays(values, classes, counted, np.ones(len(boxes)))

    def _predicted(
        self, names: list[str], values: Floats, scores: Any, sample: Sample
    ) -> BoxArrays:
        if (finite(values, "a box")[:, 3:6] < 0).any():
            raise RequestError("has a box with a negative size")
        classes = class_ids(names, self._ids, self.names)
        counted = _in_scope(values, sample) & self._is_scored[classes]
        return BoxArrays(values, classes, counted, finite(scores, "a score"))

    @cached_property
    def _ids(self) -> dict[str, int]:
        names = {**self.merged, **{name: name for name in self.names}}
        ids = {a.lower(): self.names.index(b) for a, b in names.items() if b in self.names}
        return ids | {"_".join(name.split()): class_id for name, class_id in ids.items()}

    @cached_property
    def _min_iou(self) -> Floats:
        return np.array([0.7 if name.lower() in _LARGE_VEHICLES else 0.5 for name in self.names])

    @cached_property
    def _is_scored(self) -> Bools:
        return np.isin(self.names, self.classes)


def _row(scores: BoxScores, within: int | None = None) -> Row:
    precisions = {name: float(ap[0]) for name, ap in scores.average_precisions(within).items()}
    return {**precisions, **scores.errors(within), "count": int(scores.positives(within).sum())}


def _kitti_numbers(rows: Mapping[int, str]) -> Floats:
    """Parse the (N, 15) numbers that follow the class in a KITTI result file's numbered lines."""
    try:
        numbers = np.loadtxt(
            rows.values(), converters={0: len}, comments=None, ndmin=2, encoding=None
        )
        if numbers.shape[1] == _KITTI_COLUMNS:
            return numbers[:, 1:]
    except ValueError as error:
        if all(len(row.split()) == _KITTI_COLUMNS for row in rows.values()):
            raise RequestError(f"has a value that is no number: {error}") from None
    line, count = next((n, c) for n, r in rows.items() if (c := len(r.split())) != _KITTI_COLUMNS)
    cause = "has no score" if count == _KITTI_COLUMNS - 1 else f"has {count} columns"
    raise RequestError(
        f"{cause} in line {line}. A KITTI result has 16 columns, with the score last"
    )


def _columns(boxes: Sequence[Box]) -> tuple[Floats, Floats, Floats]:
    """Stack the (N, 3) centres, (N, 3) sizes and (N, 3, 3) rotations of boxes."""
    return (
        np.array([box.center for box in boxes], np.float64).reshape(-1, 3),
        np.array([box.size for box in boxes], np.float64).reshape(-1, 3),
        np.array([box.rotation for box in boxes], np.float64).reshape(-1, 3, 3),
    )


def _upright(centers: Floats, sizes: Floats, rotations: Floats) -> Floats:
    return np.column_stack([centers, sizes, np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0])])


def _in_scope(boxes: Floats, sample: Sample) -> Bools:
    """Find the boxes within range whose centre or a corner lies in the camera's horizontal view."""
    camera: Camera = sample.rig.cameras[str(sample.camera_name)]
    focal, _, middle = camera.undistorted_matrix[0]
    x, y, _, length, width, _, yaw = boxes.T
    along, across = _FOOTPRINT[:, :1] * length, _FOOTPRINT[:, 1:] * width
    cos, sin = np.cos(yaw), np.sin(yaw)
    ahead, left = x + cos * along - sin * across, y + sin * along + cos * across
    seen = (focal * left <= middle * ahead) & (focal * left >= (middle - camera.width) * ahead)
    return np.asarray(seen.any(axis=0) & (np.hypot(x, y) <= MAX_RANGE_M))


def _mistakes(sample: Sample) -> dict[str, Callable[[Floats], Floats]]:
    """List common mistakes, each with the function that undoes it. The empty text is none."""
    vehicle = sample.transform_into("vehicle")

    def moved(boxes: Floats, centers: Floats, yaw: Floats) -> Floats:
        return np.column_stack([centers, boxes[:, 3:6], yaw])

    def raised(boxes: Floats, halves: int) -> Floats:
        return boxes + np.outer(halves * boxes[:, 5] / 2, (0, 0, 1, 0, 0, 0, 0))

    def from_optical(boxes: Floats, *, turned: bool = True) -> Floats:
        yaw = -boxes[:, 6] - np.pi / 2 if turned else boxes[:, 6]
        return moved(boxes, boxes[:, :3] @ CAMERA_FROM_OPTICAL.T, yaw)

    def to_optical(boxes: Floats) -> Floats:
        return moved(
            boxes, raised(boxes, -1)[:, :3] @ CAMERA_FROM_OPTICAL, -boxes[:, 6] - np.pi / 2
        )

    optical = "they are read in optical axes (x right, y down, z forward)"
    return {
        "": lambda b: b,
        "they are read in the frame `vehicle`. Their frame may be wrong": lambda b: moved(
            b, vehicle.inverse().apply(b[:, :3]), b[:, 6]
        ),
        "they are read in the camera's frame, and not in `vehicle`": lambda b: moved(
            b, vehicle.apply(b[:, :3]), b[:, 6]
        ),
        f"{optical}. A camera's frame has x forward, y left and z up": from_optical,
        "their centres are moved from optical axes into the camera's frame": lambda b: from_optical(
            b, turned=False
        ),
        f"{optical} as in KITTI's files, and not in a camera's frame": lambda b: raised(
            from_optical(b), 1
        ),
        "they are read in the lidar's frame. KITTI's files need optical axes": to_optical,
        "y is mirrored. In a camera's frame, y points left": lambda b: b * (1, -1, 1, 1, 1, 1, -1),
        "they are raised by half their height. A Box has its centre, and not its bottom": (
            lambda b: raised(b, 1)
        ),
        "they are lowered by half their height. KITTI's files give a box's bottom": (
            lambda b: raised(b, -1)
        ),
        "length and width are swapped, or the heading is turned by 90 degrees": (
            lambda b: np.ascontiguousarray(b[:, [0, 1, 2, 4, 3, 5, 6]])
        ),
    }
