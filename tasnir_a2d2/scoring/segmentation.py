"""The tasks `masks` and `points`, which are scored from one confusion matrix over all frames."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Floats, Ints, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE, Taxonomy
from devkit.errors import MAX_POINTS, RequestError
from devkit.formats.npz import read_npy
from devkit.metrics.masks import Scores, class_iou, confusion
from devkit.metrics.precision import mean_of_present
from devkit.metrics.ranges import RANGE_COUNT, range_index, range_names
from devkit.reporting import warn
from devkit.storage import File
from tasnir_a2d2.scoring.task import Figure, Row, SceneBootstrap, ScoringTask, Summary, as_array

_MIOU = Figure("miou", "mIoU")


@dataclass(frozen=True)
class ClassOutcome:
    """The true and the predicted class ids of a frame's (H, W) pixels, or of its (N,) points."""

    sample: Sample
    truth: UInt8s
    predicted: UInt8s


@dataclass(frozen=True)
class _SegmentationTask(ScoringTask[UInt8s, Ints]):
    """A frame's counts are one (K, K + 1) confusion matrix for each range."""

    title = "IoU in percent"
    frame_figure = _MIOU

    taxonomy: Taxonomy
    classes: tuple[str, ...]
    """The classes that the mean covers."""

    @override
    def settings(self) -> dict[str, Any]:
        return {"taxonomy": self.taxonomy.name, "score_classes": self.classes}

    @override
    def summarize(self, counts: Iterable[tuple[int, Ints]], bootstrap: SceneBootstrap) -> Summary:
        size = len(self.taxonomy)
        by_group, by_range = np.zeros((bootstrap.count, size, size + 1)), np.array(0)
        for position, matrices in counts:
            by_group[bootstrap.groups[position]] += matrices.sum(axis=0)
            by_range = by_range + matrices
        scores = Scores(by_range.sum(axis=0), self.taxonomy, self.classes)
        if missed := scores.matrix[:, -1].sum():
            warn(
                f"The predictions give no class to {missed:,} of {scores.matrix.sum():,} labelled "
                f"{self.counted}. These count as misses."
            )
        sums = by_group.diagonal(axis1=1, axis2=2), by_group.sum(2), by_group.sum(1)[:, :-1]
        hits, labelled, predicted = (bootstrap.weights @ part for part in sums)
        resampled = class_iou(hits, labelled, predicted)[:, self._ids]
        ranges = dict(zip(range_names(open_ended=True), by_range, strict=False))
        rows = {name: self._rows(matrix) for name, matrix in ranges.items() if len(ranges) > 1}
        return Summary(
            {"miou": scores.miou, self.figures[1].name: scores.pixel_accuracy},
            {
                "miou": mean_of_present(resampled, axis=1),
                self.figures[1].name: 100 * hits.sum(axis=1) / labelled.sum(axis=1).clip(min=1),
            },
            self._rows(scores.matrix),
            dict(zip(self.classes, resampled.T, strict=True)),
            {n: {"miou": self._miou(ranges[n]), "count": int(ranges[n].sum())} for n in rows},
            {name: {part: rows[part][name] for part in rows} for name in self.classes if rows},
            scores=scores,
        )

    def scored(self, matrices: Ints) -> tuple[float, Ints]:
        """Return the result of `count` for a frame's confusion matrices."""
        return self._miou(matrices.sum(axis=0)), matrices

    def _as_ids(self, ids: Array) -> UInt8s:
        """Check that an array holds class ids or 255, and convert it to bytes."""
        if ids.dtype.kind not in "biuf":
            raise RequestError(f"holds {ids.dtype} values, not class ids")
        if ids.dtype.kind == "f" and (ids != np.rint(ids)).any():
            raise RequestError("has NaN" if np.isnan(ids).any() else "has fractions, not class ids")
        count = len(self.taxonomy)
        all_known = 0 <= ids.min(initial=0) <= ids.max(initial=0) < count
        if not all_known and (wrong := (ids < 0) | (ids >= count) & (ids != IGNORE)).any():
            raise RequestError(
                f"has the unknown class id {ids[wrong][0]:g}. {self.taxonomy.name} has the ids 0 "
                f"to {count - 1}, and 255 for none. Does --taxonomy name the tool's classes?"
            )
        return ids.astype(np.uint8, copy=False)

    @property
    def _ids(self) -> list[int]:
        return [*map(self.taxonomy.index, self.classes)]

    def _ious(self, matrix: Ints) -> Floats:
        return Scores(matrix, self.taxonomy).class_iou[self._ids]

    def _miou(self, matrix: Ints) -> float:
        return float(mean_of_present(self._ious(matrix)))

    def _rows(self, matrix: Ints) -> dict[str, Row]:
        columns = self._ious(matrix).tolist(), matrix.sum(axis=1)[self._ids].tolist()
        rows = zip(self.classes, *columns, strict=True)
        return {name: {"iou": iou, "count": count} for name, iou, count in rows}


@dataclass(frozen=True)
class MaskTask(_SegmentationTask):
    """Semantic segmentation of images."""

    name = "masks"
    figures = _MIOU, Figure("pixel_accuracy", "pixel accuracy")
    counted = "pixels"

    decode: Callable[[File], UInt8s] | None = None
    """The reader of a folder's PNG files, which depends on how they store the classes."""

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return ("label",)

    @override
    def read(self, file: File, sample: Sample) -> UInt8s:
        if self.decode is None:
            return self.checked(read_npy(file), sample)
        return fitted_to(self.decode(file), sample, "label")

    @override
    def checked(self, value: Any, sample: Sample) -> UInt8s:
        return self._as_ids(fitted_to(as_array(value), sample, "label"))

    @override
    def count(self, sample: Sample, prediction: UInt8s) -> tuple[float, Ints]:
        return self.scored(confusion(sample.label(), prediction, len(self.taxonomy))[None])

    @override
    def outcome(self, sample: Sample, prediction: UInt8s) -> ClassOutcome:
        return ClassOutcome(sample, sample.label(), prediction)


def fitted_to(pixels: Array, sample: Sample, truth: str) -> Array:
    """Return a prediction as (H, W), or raise an error if it is not of the sample's size."""
    if (shape := sample.size[::-1]) in (pixels.shape, pixels.squeeze().shape):
        return pixels.reshape(shape)
    if pixels.ndim != 2:
        raise RequestError(f"has the shape {pixels.shape}, but needs one value a pixel: {shape}")
    sizes = ["x".join(map(str, size[::-1])) for size in (pixels.shape, shape)]
    raise RequestError(f"is {sizes[0]}, but the {truth} is {sizes[1]}. Resize one (--size)")


@dataclass(frozen=True)
class PointTask(_SegmentationTask):
    """Semantic segmentation of lidar points."""

    name = "points"
    figures = _MIOU, Figure("point_accuracy", "point accuracy")
    counted = "points"

    keep_hidden: bool = False
    """Whether points that the camera cannot see are scored, with the class of what hides them."""

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return "label", "lidar"

    @override
    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "keep_hidden": self.keep_hidden}

    @override
    def read(self, file: File, sample: Sample) -> UInt8s:
        if not file.name.lower().endswith(".label"):
            return self.checked(read_npy(file), sample)
        if len(content := file.read(4 * MAX_POINTS)) % 4:
            raise RequestError(f"has {len(content):,} bytes, but each point takes 4")
        # The low half is the class, counted from 1. The format reserves 0 for no class.
        classes = np.frombuffer(content, "<u2")[::2]
        if (highest := classes.max(initial=0)) > len(self.taxonomy):
            raise RequestError(
                f"has the unknown class id {highest}. In this format, {self.taxonomy.name} has the "
                f"ids 1 to {len(self.taxonomy)}, and 0 for none"
            )
        return self.checked((classes - 1).astype(np.uint8), sample)

    @override
    def checked(self, value: Any, sample: Sample) -> UInt8s:
        ids, count = as_array(value), len(sample.lidar())
        if ids.shape not in ((count,), (count, 1), (1, count)):
            found = f"{len(ids):,} points" if ids.ndim == 1 else f"the shape {ids.shape}"
            raise RequestError(
                f"has {found}, but {sample.key} has {count:,} points. Give one class id for each, "
                "in the order of its lidar file"
            )
        return self._as_ids(ids.reshape(count))

    @override
    def count(self, sample: Sample, prediction: UInt8s) -> tuple[float, Ints]:
        sample = sample.cached()  # the labels and the ranges need the same cloud
        truth, size = sample.point_labels(keep_hidden=self.keep_hidden), len(self.taxonomy)
        x, y, _ = sample.lidar().xyz.T
        rows = range_index(np.sqrt(x * x + y * y)).astype(np.intp) * size + truth
        cells = (rows * (size + 1) + np.minimum(prediction, size))[truth != IGNORE]
        matrices = np.bincount(cells, minlength=RANGE_COUNT * size * (size + 1))
        return self.scored(matrices.reshape(RANGE_COUNT, size, size + 1))

    @override
    def outcome(self, sample: Sample, prediction: UInt8s) -> ClassOutcome:
        return ClassOutcome(sample, sample.point_labels(keep_hidden=self.keep_hidden), prediction)
