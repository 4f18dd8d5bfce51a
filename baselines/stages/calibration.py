"""How well confidence matches accuracy, pooled over pixels."""

from typing import Self

import cv2
import numpy as np
from msgspec import Struct

from devkit.arrays import Array, Bools, Floats, Floats32, UInt8s
from devkit.taxonomy import IGNORE

BINS = 15
BOUNDARY_REACH = 2  # pixels


class Reliability(Struct, frozen=True):
    """Errors, confidences and accuracies in percent, the latter by bin; None for an empty bin."""

    ece: float
    mce: float
    nll: float
    """Nats for each pixel."""
    pixels: list[int]
    confidence: list[float | None]
    accuracy: list[float | None]

    @classmethod
    def of(cls, sums: Floats) -> Self | None:
        """From `reliability_sums` of any number of frames, added up; None without pixels."""
        pixels, confidence, hits, losses = sums
        if not (total := pixels.sum()):
            return None
        gaps = 100 * np.abs(confidence - hits)
        errors = gaps.sum() / total, (gaps / np.maximum(pixels, 1)).max(), losses.sum() / total
        ece, mce, nll = map(float, errors)
        counts = pixels.astype(int).tolist()
        return cls(ece, mce, nll, counts, _percent(confidence, pixels), _percent(hits, pixels))


def reliability_sums(log_probs: Floats32, label: UInt8s, predicted: UInt8s) -> Floats:
    """(2, 4, BINS): pixels, confidence, hits and loss by bin, everywhere and at boundaries."""
    confidence = np.exp(log_probs.max(0))
    loss = -np.take_along_axis(log_probs, label.clip(max=len(log_probs) - 1)[None], 0)[0]
    bins = (confidence * BINS).astype(np.intp).clip(max=BINS - 1)
    terms = np.ones_like(loss), confidence, predicted == label, loss
    return np.array(
        [
            [np.bincount(bins[where], term[where], BINS) for term in terms]
            for where in (label != IGNORE, boundaries(label))
        ],
        np.float64,
    )


def boundaries(label: UInt8s) -> Bools:
    """Labelled pixels with another class within reach. Ignored pixels are no class."""
    square = np.ones((2 * BOUNDARY_REACH + 1,) * 2, np.uint8)
    labelled = label != IGNORE
    return np.asarray(labelled & (cv2.erode(label, square) != cv2.dilate(label * labelled, square)))


def _percent(sums: Array, pixels: Array) -> list[float | None]:
    return [float(100 * part / n) if n else None for part, n in zip(sums, pixels, strict=True)]
