"""Intersection over union (IoU) of segmentation masks, from one confusion matrix."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.core.taxonomy import IGNORE, Taxonomy
from devkit.errors import MissingError, RequestError, if_present

_CLASS_PRESETS = {
    "tas-nir-9": (
        *("asphalt", "gravel", "soil", "low grass", "high grass"),
        *("bush", "tree crown", "tree trunk", "forest"),
    )
}
"""The classes that Table II of the TAS-NIR paper averages."""

ScoreClasses = str | Sequence[str] | None
"""A preset, class names in a list or joined by commas, or None for all classes."""
_EXACT_IN_FLOAT32 = 1 << 24  # OpenCV returns its counts as float32


def confusion(label: Array, predicted: Array, classes: int) -> Ints:
    """Count the confusion matrix of one prediction. The matrices of several frames can be added.

    Args:
        label: The true class ids, in any shape. Pixels with 255 are left out.
        predicted: The predicted class ids, in the same shape.
        classes: The number of classes, K.

    Returns:
        (K, K + 1) pixel counts, with the true class by row and the predicted class by column. The
        last column counts the pixels that were predicted as 255.

    Raises:
        RequestError: The shapes differ, or an id is neither a class nor 255.
    """
    if label.shape != predicted.shape:
        raise RequestError(f"The prediction has the shape {predicted.shape}, not {label.shape}.")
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
    """Sum the confusion matrices of (label, prediction) pairs, calling `advance(1)` for each."""
    with ThreadPoolExecutor(1) as counter:  # counts one frame while the next is predicted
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
    if (invalid := ((ids >= classes) & (ids != IGNORE)) | (ids < 0)).any():
        raise RequestError(f"The id {ids[invalid][0]} is neither a class below {classes} nor 255.")


def class_iou(hits: Array, labelled: Array, predicted: Array) -> Floats:
    """Compute the IoU in percent from each class's counts, with NaN where none is labelled."""
    return np.where(labelled > 0, 100 * hits / np.maximum(labelled + predicted - hits, 1), np.nan)


def scored_classes(taxonomy: Taxonomy, which: ScoreClasses = None) -> tuple[str, ...]:
    """Return the names of the classes that the mIoU averages. The default is all of them."""
    if isinstance(which, str):
        which = _CLASS_PRESETS.get(which) or [name.strip() for name in which.split(",")]
    names = tuple(dict.fromkeys(filter(None, which or ()))) or taxonomy.names
    return tuple(taxonomy.names[taxonomy.index(name)] for name in names)


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """The IoU of each class, the mIoU and the pixel accuracy of a confusion matrix, in percent.

    A class with no labelled pixel has no IoU and is left out of the mean, so that the mean covers
    the same classes for every model. Predicting it still lowers the IoU of the true class.
    Printing the scores shows a table of the classes.
    """

    matrix: Ints
    """The (K, K + 1) pixel counts that `confusion` returns, with the true class by row."""
    taxonomy: Taxonomy
    """The K classes."""
    score_classes: ScoreClasses = None
    """The classes to average: a list, names joined by commas, `tas-nir-9`, or None for all."""

    def __repr__(self) -> str:
        count = sum(iou is not None for iou in self.iou.values())
        mean = f"mIoU {self.miou:.2f}" if count else "no mIoU"
        return f"<{type(self).__name__}: {mean} over {count} of {len(self.taxonomy)} classes>"

    def __str__(self) -> str:
        means = ("mIoU", if_present(lambda: self.miou)), ("pixel accuracy", self.pixel_accuracy)
        rows = [*self.iou.items(), *means]
        width = max(len(name) for name, _ in rows)
        lines = [f"{n:<{width}}  {'absent' if v is None else f'{v:6.2f}'}" for n, v in rows]
        return "\n".join(["IoU in percent", "", *lines[:-2], "", *lines[-2:]])

    @property
    def class_iou(self) -> Floats:
        """The (K,) IoU of all classes by id, with NaN for a class that has no labelled pixel."""
        return class_iou(self.matrix.diagonal(), self.matrix.sum(1), self.matrix.sum(0)[:-1])

    @property
    def iou(self) -> dict[str, float | None]:
        """The IoU of each scored class by name, with None for one that has no labelled pixel."""
        by_name = dict(zip(self.taxonomy.names, self.class_iou.tolist(), strict=True))
        names = scored_classes(self.taxonomy, self.score_classes)
        return {name: None if np.isnan(by_name[name]) else by_name[name] for name in names}

    @property
    def miou(self) -> float:
        """The mean of `iou`. It raises `MissingError` if no scored class has a labelled pixel."""
        present = [iou for iou in self.iou.values() if iou is not None]
        if not present:
            raise MissingError(f"No pixel is labelled as any of: {', '.join(self.iou)}.")
        return float(np.mean(present))

    @property
    def pixel_accuracy(self) -> float:
        """The share of all labelled pixels that is correct, whichever classes are scored."""
        return float(100 * self.matrix.trace() / max(self.matrix.sum(), 1))

    def as_dict(self) -> dict[str, Any]:
        """Convert the scores to plain values for JSON.

        Returns:
            A dict with `miou`, `iou` and `pixel_accuracy`.

        Raises:
            MissingError: No scored class has a labelled pixel.
        """
        return {"miou": self.miou, "iou": self.iou, "pixel_accuracy": self.pixel_accuracy}
