"""The results of a benchmark, as `results.json` holds them. Scores are in percent.

The names of the fields are the keys of that file.
"""

from typing import Self

import numpy as np
from msgspec import Struct

from baselines.postprocess.pipeline import (
    BEST,
    CONTROL,
    NETWORK,
    Architecture,
    Pipeline,
    Temperature,
)
from devkit.arrays import Array, Floats

Interval = tuple[float, float]

_FORMAT_VERSION = 1
_MIN_FRAMES_FOR_VERDICT = 3


class Settings(Struct, frozen=True, repr_omit_defaults=True):
    """The options that decide a benchmark's results. Its repr is part of the request's hash."""

    score_classes: tuple[str, ...]
    fit_frames: int
    crf_backend: str
    temperature_network: Architecture = "ranked"


class Row(Struct, frozen=True, kw_only=True):
    """The scores of one pipeline on the test frames, and on the validation frames."""

    name: str
    group: str
    miou: float
    miou_interval: Interval
    gain: float
    """The mIoU minus that of the plain network, in percentage points."""
    gain_interval: Interval
    iou: dict[str, float | None]
    """The IoU of each scored class, or None for a class without test pixels."""
    class_gain: dict[str, float | None]
    """The IoU of every class minus that of the plain network, in percentage points."""
    pixel_accuracy: float
    validation_miou: float
    held_out_miou: float | None
    """The cross-validated mIoU on the validation frames."""
    pipeline: Pipeline


class Reliability(Struct, frozen=True):
    """The calibration errors of a set of pixels, and the bins of their reliability diagram."""

    ece: float
    """The expected calibration error: the mean gap between confidence and accuracy."""
    mce: float
    """The maximum calibration error: the largest gap of any bin."""
    nll: float
    """The mean negative log-likelihood of a pixel, in nats."""
    pixels: list[int]
    """The pixels in each bin. Where it is 0, `confidence` and `accuracy` are None."""
    confidence: list[float | None]
    accuracy: list[float | None]

    @classmethod
    def of(cls, sums: Floats) -> Self | None:
        """Compute the errors from (4, bins) `reliability_sums`. Return None without pixels."""
        pixels, confidence, hits, losses = sums
        if not (total := pixels.sum()):
            return None
        gaps = 100 * np.abs(confidence - hits)
        errors = gaps.sum() / total, (gaps / np.maximum(pixels, 1)).max(), losses.sum() / total
        ece, mce, nll = map(float, errors)
        counts = pixels.astype(int).tolist()
        return cls(ece, mce, nll, counts, _percent(confidence, pixels), _percent(hits, pixels))


def _percent(sums: Array, pixels: Array) -> list[float | None]:
    return [float(100 * part / n) if n else None for part, n in zip(sums, pixels, strict=True)]


class CalibrationScores(Struct, frozen=True):
    """The calibration errors of one kind of temperature, on all pixels and at class boundaries."""

    temperature: Temperature
    everywhere: Reliability | None
    boundaries: Reliability | None


class Checkpoint(Struct, frozen=True):
    """A description of the network that was benchmarked."""

    file: str
    digest: str
    model: str
    training: str
    precision: str


class FrameCounts(Struct, frozen=True):
    """The numbers of frames that a benchmark used and skipped."""

    test: int
    validation: int
    held_out: int
    """The validation frames beyond `fit_frames`, which were not used for tuning."""
    skipped: int
    """The frames of either split that lack a label, or an input of a network."""
    training: int = 0
    """The test frames that the network was trained on, or that the stages were fitted on."""


class ExposureScores(Struct, frozen=True):
    """The test scores of some rows after every NIR image was multiplied by a gain."""

    gain: float
    miou: dict[str, float]


class NirEffect(Struct, frozen=True):
    """What NIR adds to the post-processing, on the test frames."""

    gain: float
    """The mIoU of `best` minus that of `control`, in percentage points."""
    gain_interval: Interval
    exposure: list[ExposureScores]
    """The scores of `network`, `best` and the paper's best row with NIR, by rising gain."""
    in_network: bool
    """Whether the network reads NIR too. It then gets the changed exposure, but no flat grey."""


class Results(Struct, frozen=True, kw_only=True):
    """The results of one checkpoint."""

    format_version: int = _FORMAT_VERSION
    data: tuple[str, ...]
    split: str
    fit_split: str
    frames: FrameCounts
    checkpoint: Checkpoint
    settings: Settings
    best: str
    """The name of the row that was chosen on the validation frames, and that `best` repeats."""
    rows: list[Row]
    nir: NirEffect | None = None
    """The effect of NIR, or None if the data has none."""
    global_temperature: float
    calibration: list[CalibrationScores]
    timings: dict[str, float]
    """The seconds spent in the network, in fitting and in scoring."""

    def row(self, name: str) -> Row:
        """Return the row with this name."""
        return {row.name: row for row in self.rows}[name]

    def nir_verdict(self) -> str:
        """Answer the question whether NIR helps, in a few sentences."""
        if self.nir is None:
            return "This cannot be told, since the validation or the test frames have no NIR."
        network, control, best = (self.row(name).miou for name in (NETWORK, CONTROL, BEST))
        low, high = self.nir.gain_interval
        scope = " The network reads NIR itself, so this is only what fusion adds to that."
        scope *= self.nir.in_network
        if not self.row(BEST).pipeline.uses_nir:
            return f"No. On the validation frames, a row without NIR was the best.{scope}"
        answer = "Yes" if low > 0 else "No" if high < 0 else "The test frames do not show it"
        if self.frames.test < _MIN_FRAMES_FOR_VERDICT:
            answer = "There are too few test frames to tell"
        scores = [each.miou[BEST] for each in self.nir.exposure]
        darkest, *_, brightest = (each.gain for each in self.nir.exposure)
        return (
            f"{answer}. With NIR the best row scores {best:.1f} mIoU, and the control without NIR "
            f"{control:.1f}: a gain of {self.nir.gain:+.1f} (95% interval {low:+.1f} to "
            f"{high:+.1f}). The network alone scores {network:.1f}. With NIR {darkest:g} to "
            f"{brightest:g} times as bright, the best row scores {min(scores):.1f} to "
            f"{max(scores):.1f}.{scope}"
        )
