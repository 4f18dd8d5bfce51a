"""The benchmark of one model, which scores every row on the test frames in one pass.

Besides the IoU, it measures the calibration errors, a bootstrap interval for the mIoU, and the
scores under another exposure of NIR. Memory does not grow with the number of frames.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Self

import cv2
import numpy as np
from typing_extensions import override

from baselines.benchmark.fit import StageFit, fit_stages
from baselines.benchmark.results import (
    CalibrationScores,
    Checkpoint,
    ExposureScores,
    FrameCounts,
    NirEffect,
    Reliability,
    Results,
    Row,
    Settings,
)
from baselines.benchmark.splits import BenchmarkSplits
from baselines.benchmark.statistics import CONFIDENCE_BINS, Bootstrap, interval, reliability_sums
from baselines.inference.predictor import Run
from baselines.postprocess.external_model import ExternalModel
from baselines.postprocess.frame import LogitFrame
from baselines.postprocess.pipeline import (
    BEST,
    CONTROL,
    NETWORK,
    PAPER_ROWS,
    TEMPERATURES,
    group_of,
)
from baselines.postprocess.runner import PipelineRunner
from baselines.postprocess.stages import Stages
from baselines.postprocess.temperature import log_softmax
from baselines.read_ahead import ReadAhead
from devkit.arrays import Array, Floats, Floats32, Ints, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import if_present
from devkit.metrics.masks import Scores, confusion
from devkit.reporting import progress_bar

_EXAMPLES = 3  # the report shows this many of the best frames, and of the worst
_EXAMPLE_SIDE = 420  # the longest side of their images, in pixels
_NIR_GAINS = 0.35, 0.5, 2.0


@dataclass(frozen=True, eq=False)
class ExampleFrame:
    """A small copy of one of the best or worst test frames, for the report."""

    key: str
    miou: float
    network_miou: float
    image: UInt8s
    masks: tuple[UInt8s, ...]
    """The label, the network's prediction and the best row's prediction."""
    nir: UInt8s | None
    ndvi: Floats32 | None

    @classmethod
    def of(
        cls, frame: LogitFrame, predicted: Sequence[UInt8s], network: float, best: float
    ) -> Self:
        """Shrink a frame and its two predictions, whose mIoUs are `network` and `best`."""
        scale = min(1, _EXAMPLE_SIDE / max(frame.sample.size))
        size = [max(1, round(side * scale)) for side in frame.sample.size]

        def small(pixels: Array, how: int = cv2.INTER_AREA) -> Array:
            return np.asarray(cv2.resize(pixels, size, interpolation=how))

        masks = tuple(small(mask, cv2.INTER_NEAREST_EXACT) for mask in (frame.label, *predicted))
        nir = ndvi = None
        if "nir" in frame.sample.modalities:
            nir, ndvi = small(frame.bands.brightness), small(frame.bands.index("ndvi"))
        return cls(frame.sample.key, best, network, small(frame.image), masks, nir, ndvi)


@dataclass(frozen=True, eq=False)
class RunBenchmark:
    """The outcome for one model: its results, its fitted stages and the report's examples."""

    results: Results
    stages: Stages
    examples: list[ExampleFrame]


def benchmark_run(
    model: Run | ExternalModel, splits: BenchmarkSplits, settings: Settings
) -> RunBenchmark:
    """Fit one model's stages on the validation frames, and score them on the test frames."""
    timed, test = _TimedModel(model, len(splits.test.taxonomy)), splits.test
    fit = fit_stages(timed.frames, splits.validation, settings, splits.nir_frames > 0)
    timed.end_phase("fitting")
    scorer = _RowScorer(fit, test, settings.score_classes, timed)
    for frame in timed.frames(test, "score"):
        scorer.add(frame)
    timed.end_phase("scoring")
    counts = len(test), len(splits.validation), fit.held_out_frames, splits.skipped
    results = Results(
        data=tuple(test.roots),
        split=splits.split,
        fit_split=splits.fit_split,
        frames=FrameCounts(*counts, splits.training_frames),
        checkpoint=_describe(model),
        settings=settings,
        best=fit.best,
        rows=scorer.rows(),
        nir=scorer.nir_effect(),
        global_temperature=fit.stages.temperature.overall,
        calibration=scorer.calibration(),
        timings=timed.seconds,
    )
    return RunBenchmark(results, fit.stages, scorer.examples)


class _TimedModel:
    """A model whose time is counted apart from the phase in which it runs."""

    def __init__(self, model: Run | ExternalModel, classes: int) -> None:
        self._model, self._classes, self._start = model, classes, time.perf_counter()
        self.reads_nir = isinstance(model, Run) and "nir" in model.card.needs
        self.seconds = {"network": 0.0}

    def frame(self, sample: Sample) -> LogitFrame:
        start = time.perf_counter()
        logits = self._model.logits(sample)
        self.seconds["network"] += time.perf_counter() - start
        return LogitFrame.of(sample, logits, self._classes)

    def frames(self, dataset: Dataset, title: str) -> Iterator[LogitFrame]:
        reader = ReadAhead.for_model(self._model, ("image", "nir", "label"))
        with progress_bar(title, len(dataset)) as advance:
            for position in range(len(dataset)):
                yield self.frame(reader.sample(dataset, position))
                advance(1)

    def end_phase(self, phase: str) -> None:
        self.seconds[phase] = time.perf_counter() - self._start - sum(self.seconds.values())


def _describe(model: Run | ExternalModel) -> Checkpoint:
    if not isinstance(model, Run):
        return Checkpoint(model.name, model.digest, "your model", "given by its logits", "unknown")
    card, recipe = model.card, model.card.recipe
    backbone = "" if ":" in recipe.model else f"{recipe.backbone} + "  # a plug-in has none
    name = backbone + recipe.model + " with NIR" * recipe.nir
    start = "fine-tuned" if card.init else "pre-trained" if recipe.pretrained else "from scratch"
    training = f"{start}, {card.step:,} steps on {len(card.frames):,} frames"
    precision = str(model.dtype).removeprefix("torch.")
    return Checkpoint(str(model.file), model.digest, name, training, precision)


@dataclass(frozen=True, eq=False, repr=False)
class _ExposedSample(Sample):
    """A sample whose NIR is multiplied by a gain, and clipped as a camera would clip it."""

    gain: float = 1

    @override
    def nir(self) -> Array:
        values = super().nir()
        return np.asarray(cv2.multiply(values, np.array([self.gain])))


class _RowScorer:
    """An accumulator of every row's scores over the test frames."""

    def __init__(
        self, fit: StageFit, test: Dataset, score_classes: tuple[str, ...], model: _TimedModel
    ) -> None:
        self._fit, self._stages, self._model = fit, fit.stages, model
        self._taxonomy, self._score_classes = test.taxonomy, score_classes
        self._names, classes = list(self._stages.rows), len(test.taxonomy)
        self._matrices = np.zeros((len(self._names), classes, classes + 1), np.int64)
        self._reliability = np.zeros((len(TEMPERATURES), 2, 4, CONFIDENCE_BINS))
        class_ids = [test.taxonomy.index(name) for name in score_classes]
        self._bootstrap = Bootstrap(len(test), len(self._names), class_ids)
        published = [n for n in self._names if n in PAPER_ROWS and PAPER_ROWS[n].uses_nir]
        self._exposed_rows = [NETWORK, *sorted(published, key=fit.miou.__getitem__)[-1:], BEST]
        self._exposed = {gain: self._matrices[:3].copy() for gain in _NIR_GAINS if published}
        self.examples: list[ExampleFrame] = []

    def add(self, frame: LogitFrame) -> None:
        """Score every row on one frame, and keep the frame if it is among the best or worst."""
        labels, matrices = self._run(runner := PipelineRunner(self._stages, frame), self._names)
        self._matrices += matrices
        self._bootstrap.add(matrices)
        for sums, kind in zip(self._reliability, TEMPERATURES, strict=True):
            log_probs = log_softmax(frame.logits, runner.temperatures(kind))
            sums += reliability_sums(log_probs, frame.label, labels[NETWORK])
        of_row = dict(zip(self._names, map(self._scores, matrices), strict=True))
        if mious := if_present(lambda: [of_row[name].miou for name in (NETWORK, BEST)]):
            example = ExampleFrame.of(frame, (labels[NETWORK], labels[BEST]), *mious)
            ranked = sorted([*self.examples, example], key=lambda each: -each.miou)
            self.examples = ranked[:_EXAMPLES] + ranked[_EXAMPLES:][-_EXAMPLES:]
        own = {field.name: getattr(frame.sample, field.name) for field in fields(Sample)}
        for gain, total in self._exposed.items():
            sample = _ExposedSample(**own, gain=gain)
            reads_nir = self._model.reads_nir
            exposed = self._model.frame(sample) if reads_nir else LogitFrame(sample, frame.logits)
            total += self._run(PipelineRunner(self._stages, exposed), self._exposed_rows)[1]

    def rows(self) -> list[Row]:
        resampled = self._resampled()
        return [self._row(name, resampled) for name in self._names]

    def nir_effect(self) -> NirEffect | None:
        if not self._exposed:
            return None
        rows, resampled = self._exposed_rows, self._resampled()
        exposure = [ExposureScores(1.0, {name: self._total(name).miou for name in rows})]
        for gain, matrices in self._exposed.items():
            mious = (self._scores(matrix).miou for matrix in matrices)
            exposure.append(ExposureScores(gain, dict(zip(rows, mious, strict=True))))
        return NirEffect(
            self._total(BEST).miou - self._total(CONTROL).miou,
            interval(resampled[BEST] - resampled[CONTROL]),
            sorted(exposure, key=lambda each: each.gain),
            self._model.reads_nir,
        )

    def calibration(self) -> list[CalibrationScores]:
        return [
            CalibrationScores(temperature, *map(Reliability.of, sums))
            for temperature, sums in zip(TEMPERATURES, self._reliability, strict=True)
        ]

    def _run(self, runner: PipelineRunner, names: list[str]) -> tuple[dict[str, UInt8s], Ints]:
        """Compute the labels and the confusion matrices of some rows on one frame."""
        rows, truth = {name: self._stages.rows[name] for name in names}, runner.frame.label
        distinct = {pipeline: runner.labels(pipeline) for pipeline in dict.fromkeys(rows.values())}
        labels = {name: distinct[pipeline] for name, pipeline in rows.items()}
        classes = len(self._taxonomy)
        return labels, np.array([confusion(truth, ids, classes) for ids in labels.values()])

    def _scores(self, matrix: Ints) -> Scores:
        return Scores(matrix, self._taxonomy, self._score_classes)

    def _total(self, row: str) -> Scores:
        return self._scores(self._matrices[self._names.index(row)])

    def _resampled(self) -> dict[str, Floats]:
        return dict(zip(self._names, self._bootstrap.mious(), strict=True))

    def _row(self, name: str, resampled: dict[str, Floats]) -> Row:
        scores, plain = self._total(name), self._total(NETWORK)
        differences = (scores.class_iou - plain.class_iou).tolist()
        gains = [None if math.isnan(gain) else gain for gain in differences]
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
            validation_miou=self._fit.miou[name],
            held_out_miou=self._fit.held_out_miou[name],
            pipeline=self._stages.rows[name],
        )
