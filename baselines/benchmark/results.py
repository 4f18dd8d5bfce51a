"""What a benchmark found, as results.json holds it. Needs no torch. Scores are in percent."""

from msgspec import Struct

from baselines.benchmark.bootstrap import Interval
from baselines.stages.calibration import Reliability
from baselines.stages.pipeline import Pipeline, Temperature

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


class Calibration(Struct, frozen=True):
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
    calibration: list[Calibration]
    timings: dict[str, float]
    """Seconds."""

    def row(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]
