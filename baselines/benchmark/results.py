"""What a benchmark found, as results.json holds it. Needs no torch. Scores are in percent.

How well confidence matches accuracy, pooled over pixels.

Intervals for mIoU from resampling whole frames, in memory that does not grow with them.
"""

from typing import Self

import cv2
import numpy as np
from msgspec import Struct

from baselines.postprocess.pipeline import Pipeline, Temperature
from devkit.arrays import Array, Bools, Floats, Floats32, Ints, UInt8s
from devkit.core.taxonomy import IGNORE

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


RESAMPLES = 1000
Interval = tuple[float, float]


class Bootstrap:
    """Draws how often each frame occurs in each resample as it passes. All rows share the draws."""

    def __init__(self, frames: int, rows: int, class_ids: list[int]) -> None:
        self._rng, self._class_ids = np.random.default_rng(0), class_ids
        self._frames_left = frames
        self._draws_left = np.full(RESAMPLES, frames)
        self._sums = np.zeros((3, rows, len(class_ids), RESAMPLES), np.int64)

    def add(self, matrices: Ints) -> None:
        """One frame's confusion matrix for each row."""
        draws = self._rng.binomial(self._draws_left, 1 / self._frames_left)
        self._draws_left, self._frames_left = self._draws_left - draws, self._frames_left - 1
        counts = matrices.diagonal(0, 1, 2), matrices.sum(2), matrices.sum(1)[:, :-1]
        self._sums += np.array(counts)[..., self._class_ids, None] * draws

    def mious(self) -> Floats:
        """(rows, resamples) in percent, without the resamples that have no scored pixel."""
        hits, labelled, predicted = self._sums
        total = (100 * hits / np.maximum(labelled + predicted - hits, 1)).sum(1)
        present = np.count_nonzero(labelled[0], axis=0)
        return np.asarray(total[:, present > 0] / present[present > 0])


def interval(resampled: Floats) -> Interval:
    """The central 95%."""
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return low, high


FORMAT_VERSION = 1


class Settings(Struct, frozen=True):
    score_classes: tuple[str, ...]
    fit_frames: int
    crf_backend: str


class Row(Struct, frozen=True, kw_only=True):
    name: str
    group: str
    miou: float
    miou_interval: Interval
    gain: float
    """Points of mIoU over the network."""
    gain_interval: Interval
    iou: dict[str, float | None]
    """Of the scored classes; None for one without test pixels."""
    class_gain: dict[str, float | None]
    """Points of IoU over the network, for every class."""
    pixel_accuracy: float
    validation_miou: float
    held_out_miou: float | None
    pipeline: Pipeline


class CalibrationScores(Struct, frozen=True):
    temperature: Temperature
    everywhere: Reliability | None
    boundaries: Reliability | None


class Checkpoint(Struct, frozen=True):
    file: str
    digest: str
    model: str
    training: str
    precision: str


class FrameCounts(Struct, frozen=True):
    test: int
    validation: int
    held_out: int
    skipped: int
    """Frames of either split that lack a label, or an input of a network."""
    training: int = 0
    """Test frames that the network was trained on, or that the stages were fitted on."""


class Results(Struct, frozen=True, kw_only=True):
    """Of one checkpoint."""

    format_version: int = FORMAT_VERSION
    data: tuple[str, ...]
    split: str
    fit_split: str
    frames: FrameCounts
    checkpoint: Checkpoint
    settings: Settings
    best: str
    """The row that `best` repeats."""
    rows: list[Row]
    global_temperature: float
    calibration: list[CalibrationScores]
    timings: dict[str, float]
    """Seconds."""

    def row(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]
