"""The benchmark of one checkpoint, which scores every row on the test frames in one pass.

Besides the IoU, it measures the calibration errors and a bootstrap interval for the mIoU. All are
accumulated frame by frame, so memory does not grow with the number of frames.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from baselines.benchmark.fit import BenchmarkSplits, StageFit, fit_stages, logit_frames
from baselines.benchmark.results import (
    CalibrationScores,
    Checkpoint,
    FrameCounts,
    Interval,
    Reliability,
    Results,
    Row,
    Settings,
)
from baselines.inference.predictor import Run
from baselines.models import BUILT_IN_MODELS
from baselines.postprocess.pipeline import BEST, NETWORK, TEMPERATURES, group_of
from baselines.postprocess.stages import LogitFrame, PipelineRunner, Stages
from devkit.arrays import Bools, Floats, Floats32, Ints, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.errors import if_present
from devkit.metrics.masks import Scores, confusion

_CONFIDENCE_BINS = 15
_BOUNDARY_RADIUS = 2  # pixels
_RESAMPLES = 1000
_EXAMPLES = 3  # the report shows this many of the best frames, and of the worst
_EXAMPLE_SIDE = 420  # the longest side of their images, in pixels


@dataclass(frozen=True, eq=False)
class ExampleFrame:
    """A small copy of one of the best or worst test frames, for the report."""

    key: str
    miou: float
    network_miou: float
    image: UInt8s
    masks: tuple[UInt8s, ...]
    """The label, the network's prediction and the best row's prediction."""

    @classmethod
    def of(
        cls, frame: LogitFrame, predicted: Sequence[UInt8s], network: float, best: float
    ) -> Self:
        """Shrink a frame and its two predictions, whose mIoUs are `network` and `best`."""
        scale = min(1, _EXAMPLE_SIDE / max(frame.sample.size))
        size = [max(1, round(side * scale)) for side in frame.sample.size]
        image = np.asarray(cv2.resize(frame.image, size, interpolation=cv2.INTER_AREA), np.uint8)
        masks = tuple(
            np.asarray(cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
            for mask in (frame.label, *predicted)
        )
        return cls(frame.sample.key, best, network, image, masks)


@dataclass(frozen=True, eq=False)
class RunBenchmark:
    """The outcome for one checkpoint: its results, its fitted stages and the report's examples."""

    run: Run
    results: Results
    stages: Stages
    examples: list[ExampleFrame]


def benchmark_run(run: Run, splits: BenchmarkSplits, settings: Settings) -> RunBenchmark:
    """Fit one network's stages on the validation frames, and score them on the test frames."""
    timer, test = _PhaseTimer(run), splits.test
    fit = fit_stages(timer.logits, splits.validation, settings, splits.nir_frames > 0)
    timer.end_phase("fitting")
    scorer = _RowScorer(fit, test, settings.score_classes)
    for frame in logit_frames(timer.logits, test, "score"):
        scorer.add(frame)
    timer.end_phase("scoring")
    counts = len(test), len(splits.validation), fit.held_out_frames, splits.skipped
    results = Results(
        data=tuple(test.roots),
        split=splits.split,
        fit_split=splits.fit_split,
        frames=FrameCounts(*counts, splits.training_frames),
        checkpoint=_describe(run),
        settings=settings,
        best=fit.best,
        rows=scorer.rows(),
        global_temperature=fit.stages.temperature.overall.item(),
        calibration=scorer.calibration(),
        timings=timer.seconds,
    )
    return RunBenchmark(run, results, fit.stages, scorer.examples)


class _PhaseTimer:
    """A timer that counts the network's time apart from the phase in which the network runs."""

    def __init__(self, run: Run) -> None:
        self._run, self._start = run, time.perf_counter()
        self.seconds = {"network": 0.0}

    def logits(self, sample: Sample) -> Floats32:
        start = time.perf_counter()
        logits = self._run.logits(sample)
        self.seconds["network"] += time.perf_counter() - start
        return logits

    def end_phase(self, phase: str) -> None:
        self.seconds[phase] = time.perf_counter() - self._start - sum(self.seconds.values())


def _describe(run: Run) -> Checkpoint:
    card, recipe = run.card, run.card.recipe
    backbone = f"{recipe.backbone} + " if recipe.model in BUILT_IN_MODELS else ""
    model = backbone + recipe.model + " with NIR" * recipe.nir
    start = "pre-trained" if recipe.pretrained else "from scratch"
    training = f"{start}, {card.step:,} steps on {len(card.frames):,} frames"
    precision = str(run.dtype).removeprefix("torch.")
    return Checkpoint(str(run.file), run.digest, model, training, precision)


class _RowScorer:
    """An accumulator of every row's scores over the test frames."""

    def __init__(self, fit: StageFit, test: Dataset, score_classes: tuple[str, ...]) -> None:
        self._fit, self._stages = fit, fit.stages
        self._taxonomy, self._score_classes = test.taxonomy, score_classes
        self._names, classes = list(self._stages.rows), len(test.taxonomy)
        self._matrices = np.zeros((len(self._names), classes, classes + 1), np.int64)
        self._reliability = np.zeros((len(TEMPERATURES), 2, 4, _CONFIDENCE_BINS))
        class_ids = [test.taxonomy.index(name) for name in score_classes]
        self._bootstrap = Bootstrap(len(test), len(self._names), class_ids)
        self.examples: list[ExampleFrame] = []

    def add(self, frame: LogitFrame) -> None:
        """Score every row on one frame, and keep the frame if it is among the best or worst."""
        runner, rows = PipelineRunner(self._stages, frame), self._stages.rows
        distinct = {pipeline: runner.labels(pipeline) for pipeline in dict.fromkeys(rows.values())}
        labels = {name: distinct[pipeline] for name, pipeline in rows.items()}
        classes = len(self._taxonomy)
        matrices = np.array([confusion(frame.label, ids, classes) for ids in labels.values()])
        self._matrices += matrices
        self._bootstrap.add(matrices)
        for sums, temperature in zip(self._reliability, TEMPERATURES, strict=True):
            scaled = self._stages.temperature.scaled(frame.logits, frame.image, temperature)
            sums += reliability_sums(scaled.log_softmax(0).numpy(), frame.label, labels[NETWORK])
        if mious := if_present(lambda: [self._scores(matrices, n).miou for n in (NETWORK, BEST)]):
            example = ExampleFrame.of(frame, (labels[NETWORK], labels[BEST]), *mious)
            ranked = sorted([*self.examples, example], key=lambda each: -each.miou)
            self.examples = ranked[:_EXAMPLES] + ranked[_EXAMPLES:][-_EXAMPLES:]

    def rows(self) -> list[Row]:
        resampled = dict(zip(self._names, self._bootstrap.mious(), strict=True))
        return [self._row(name, resampled) for name in self._names]

    def calibration(self) -> list[CalibrationScores]:
        return [
            CalibrationScores(temperature, *map(Reliability.of, sums))
            for temperature, sums in zip(TEMPERATURES, self._reliability, strict=True)
        ]

    def _scores(self, matrices: Ints, row: str) -> Scores:
        return Scores(matrices[self._names.index(row)], self._taxonomy, self._score_classes)

    def _row(self, name: str, resampled: dict[str, Floats]) -> Row:
        scores, plain = (self._scores(self._matrices, row) for row in (name, NETWORK))
        differences = (scores.class_iou - plain.class_iou).tolist()
        gains = [None if math.isnan(gain) else gain for gain in differences]
        validated_as = self._fit.best if name == BEST else name
        return Row(
            name=name,
            group=group_of(name),
            miou=scores.miou,
            miou_interval=interval(resampled[name]),
            gain=scores.miou - plain.miou,
            gain_interval=interval(resampled[name] - resampled[NETWORK]),
            iou=scores.iou,
            class_gain=dict(zip(self._taxonomy.names, gains, strict=True)),
            pixel_accuracy=scores.pixel_accuracy,
            validation_miou=self._fit.miou[validated_as],
            held_out_miou=self._fit.held_out_miou[validated_as],
            pipeline=self._stages.rows[name],
        )


def reliability_sums(log_probs: Floats32, label: UInt8s, predicted: UInt8s) -> Floats:
    """Compute the sums of one frame from which the calibration errors follow.

    Returns:
        (2, 4, bins) sums, first of all labelled pixels and then of the boundary pixels. For each
        confidence bin, they are the count, the confidence, the correct predictions and the loss.
    """
    confidence = np.exp(log_probs.max(0))
    loss = -np.take_along_axis(log_probs, label.clip(max=len(log_probs) - 1)[None], 0)[0]
    bins = (confidence * _CONFIDENCE_BINS).astype(np.intp).clip(max=_CONFIDENCE_BINS - 1)
    terms = np.ones_like(loss), confidence, predicted == label, loss
    masks = label != IGNORE, boundaries(label)
    sums = [[np.bincount(bins[m], term[m], _CONFIDENCE_BINS) for term in terms] for m in masks]
    return np.array(sums, np.float64)


def boundaries(label: UInt8s) -> Bools:
    """Find the labelled pixels that have another class within 2 pixels, not counting ignore."""
    square = np.ones((2 * _BOUNDARY_RADIUS + 1,) * 2, np.uint8)
    labelled = label != IGNORE
    return np.asarray(labelled & (cv2.erode(label, square) != cv2.dilate(label * labelled, square)))


class Bootstrap:
    """A streaming bootstrap of the mIoU over whole frames, with the same resamples for all rows.

    When a frame is added, it draws how often that frame occurs in each resample.
    """

    def __init__(self, frames: int, rows: int, class_ids: list[int]) -> None:
        self._rng, self._class_ids = np.random.default_rng(0), class_ids
        self._frames_left = frames
        self._draws_left = np.full(_RESAMPLES, frames)
        self._sums = np.zeros((3, rows, len(class_ids), _RESAMPLES), np.int64)

    def add(self, matrices: Ints) -> None:
        """Add one frame, given as its (rows, K, K + 1) confusion matrices."""
        draws = self._rng.binomial(self._draws_left, 1 / self._frames_left)
        self._draws_left, self._frames_left = self._draws_left - draws, self._frames_left - 1
        counts = matrices.diagonal(0, 1, 2), matrices.sum(2), matrices.sum(1)[:, :-1]
        self._sums += np.array(counts)[..., self._class_ids, None] * draws

    def mious(self) -> Floats:
        """Compute the (rows, resamples) mIoUs in percent, for the resamples with a scored pixel."""
        hits, labelled, predicted = self._sums
        total = (100 * hits / np.maximum(labelled + predicted - hits, 1)).sum(1)
        present = np.count_nonzero(labelled[0], axis=0)
        return np.asarray(total[:, present > 0] / present[present > 0])


def interval(resampled: Floats) -> Interval:
    """Return the interval that holds the central 95% of the resampled values."""
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return low, high
