"""Intersection over union, from one confusion matrix. Needs no torch."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.core.taxonomy import IGNORE, Taxonomy
from devkit.errors import MissingError, RequestError

CLASS_PRESETS = {
    "tas-nir-9": (
        *("asphalt", "gravel", "soil", "low grass", "high grass"),
        *("bush", "tree crown", "tree trunk", "forest"),
    )
}
"""The classes that Table II of the TAS-NIR paper averages."""

ScoreClasses = str | Sequence[str] | None
_EXACT_IN_FLOAT32 = 1 << 24  # in which OpenCV returns its counts


def confusion(label: Array, predicted: Array, classes: int) -> Ints:
    """(K, K + 1) pixel counts, true class by row. Matrices of several frames add up.

    Ignored pixels of `label` are left out. The last column holds pixels predicted as ignore.
    """
    if label.shape != predicted.shape:
        raise RequestError(f"A prediction of shape {predicted.shape} for a {label.shape} label.")
    sides = [_as_bytes(ids, classes).ravel() for ids in (label, predicted)]
    counts = np.zeros((256, 256), np.int64)
    for start in range(0, label.size, _EXACT_IN_FLOAT32):
        parts = [ids[None, start : start + _EXACT_IN_FLOAT32] for ids in sides]
        counts += cv2.calcHist(parts, [0, 1], None, [256, 256], [0, 256] * 2).astype(np.int64)
    _require_ids(np.flatnonzero(counts.any(0) | counts.any(1)), classes)
    return counts[:classes, [*range(classes), IGNORE]]


def summed_confusion(
    pairs: Iterable[tuple[Array, Array]],
    classes: int,
    advance: Callable[[int], None] = lambda frames: None,
) -> Ints:
    """Over each frame's label and prediction. A frame is counted while the next is predicted."""
    with ThreadPoolExecutor(1) as counter:
        total = counter.submit(np.zeros, (classes, classes + 1), np.int64)
        for label, predicted in pairs:
            total = counter.submit(_plus_confusion, total.result(), label, predicted)
            advance(1)
    return total.result()


def _plus_confusion(matrix: Ints, label: Array, predicted: Array) -> Ints:
    return matrix + confusion(label, predicted, len(matrix))


def _as_bytes(ids: Array, classes: int) -> Array:
    if ids.dtype != np.uint8:
        _require_ids(ids, classes)
    return ids.astype(np.uint8, copy=False)


def _require_ids(ids: Array, classes: int) -> None:
    if (strange := ((ids >= classes) & (ids != IGNORE)) | (ids < 0)).any():
        raise RequestError(f"The id {ids[strange][0]} is neither a class below {classes} nor 255.")


def scored_classes(taxonomy: Taxonomy, which: ScoreClasses = None) -> tuple[str, ...]:
    """The classes that a mean covers: all, a preset, or names in a list or joined by commas."""
    if isinstance(which, str):
        which = CLASS_PRESETS.get(which) or [name.strip() for name in which.split(",")]
    names = tuple(dict.fromkeys(filter(None, which or ()))) or taxonomy.names
    return tuple(taxonomy.names[taxonomy.index(name)] for name in names)


@dataclass(frozen=True, eq=False)
class Scores:
    """What a confusion matrix says, in percent.

    A class with no labelled pixel has no IoU and is left out of the mean, so that the mean covers
    the same classes for every model. Predicting it still costs the true class.
    """

    matrix: Ints
    taxonomy: Taxonomy
    score_classes: ScoreClasses = None

    @property
    def class_iou(self) -> Floats:
        """(K,) by id, NaN for an absent class."""
        hits, labelled = self.matrix.diagonal(), self.matrix.sum(1)
        union = labelled + self.matrix.sum(0)[:-1] - hits
        return np.where(labelled > 0, 100 * hits / np.maximum(union, 1), np.nan)

    @property
    def iou(self) -> dict[str, float | None]:
        """By name, for the scored classes; None for an absent one."""
        by_name = dict(zip(self.taxonomy.names, self.class_iou.tolist(), strict=True))
        names = scored_classes(self.taxonomy, self.score_classes)
        return {name: None if np.isnan(by_name[name]) else by_name[name] for name in names}

    @property
    def miou(self) -> float:
        present = [iou for iou in self.iou.values() if iou is not None]
        if not present:
            raise MissingError(f"No pixel is labelled as any of: {', '.join(self.iou)}.")
        return float(np.mean(present))

    @property
    def pixel_accuracy(self) -> float:
        """Over all labelled pixels, whichever classes are scored."""
        return float(100 * self.matrix.trace() / max(self.matrix.sum(), 1))

    def as_dict(self) -> dict[str, Any]:
        return {"miou": self.miou, "iou": self.iou, "pixel_accuracy": self.pixel_accuracy}
