"""The best and the worst frames, kept small.

Score every row on the test frames, in one pass.

The whole benchmark of one checkpoint.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from baselines.benchmark.fit import Splits, Validated, frames_of, validate
from baselines.benchmark.results import (
    BINS,
    Bootstrap,
    CalibrationScores,
    Checkpoint,
    FrameCounts,
    Reliability,
    Results,
    Row,
    Settings,
    interval,
    reliability_sums,
)
from baselines.inference.predictor import Run
from baselines.models import BUILT_IN_MODELS
from baselines.postprocess.nir_fusion import ScoredFrame
from baselines.postprocess.pipeline import BEST, NETWORK, TEMPERATURES, group_of
from baselines.postprocess.stages import Refiner, Stages
from devkit.arrays import Floats, Floats32, Ints, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import if_present
from devkit.metrics.masks import Scores, confusion

_EACH = 3
_LONGEST_SIDE = 420


@dataclass(frozen=True, eq=False)
class Example:
    key: str
    miou: float
    network_miou: float
    image: UInt8s
    masks: tuple[UInt8s, ...]
    """The label, the network's prediction and the best row's."""

    @classmethod
    def of(
        cls, frame: ScoredFrame, predicted: Sequence[UInt8s], network: float, best: float
    ) -> "Example":
        scale = min(1, _LONGEST_SIDE / max(frame.sample.size))
        size = [max(1, round(side * scale)) for side in frame.sample.size]
        image = np.asarray(cv2.resize(frame.image, size, interpolation=cv2.INTER_AREA), np.uint8)
        masks = tuple(
            np.asarray(cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
            for mask in (frame.label, *predicted)
        )
        return cls(frame.sample.key, best, network, image, masks)


def extremes(examples: Sequence[Example]) -> list[Example]:
    """The few at either end, from best to worst."""
    ranked = sorted(examples, key=lambda example: -example.miou)
    return ranked[:_EACH] + ranked[_EACH:][-_EACH:]


class RowScores:
    """Sums over the test frames, of a size that does not depend on their number."""

    def __init__(self, validated: Validated, test: Dataset, score_classes: tuple[str, ...]) -> None:
        self._validated, self._stages = validated, validated.stages
        self._taxonomy, self._score_classes = test.taxonomy, score_classes
        self._names, classes = list(self._stages.rows), len(test.taxonomy)
        self._matrices = np.zeros((len(self._names), classes, classes + 1), np.int64)
        self._reliability = np.zeros((len(TEMPERATURES), 2, 4, BINS))
        class_ids = [test.taxonomy.index(name) for name in score_classes]
        self._bootstrap = Bootstrap(len(test), len(self._names), class_ids)
        self.examples: list[Example] = []

    def add(self, frame: ScoredFrame) -> None:
        refiner, rows = Refiner(self._stages, frame), self._stages.rows
        distinct = {pipeline: refiner.labels(pipeline) for pipeline in dict.fromkeys(rows.values())}
        labels = {name: distinct[pipeline] for name, pipeline in rows.items()}
        classes = len(self._taxonomy)
        matrices = np.array([confusion(frame.label, ids, classes) for ids in labels.values()])
        self._matrices += matrices
        self._bootstrap.add(matrices)
        self._add_reliability(frame, labels[NETWORK])
        self._add_example(frame, labels, matrices)

    def rows(self) -> list[Row]:
        resampled = dict(zip(self._names, self._bootstrap.mious(), strict=True))
        return [self._row(name, resampled) for name in self._names]

    def calibration(self) -> list[CalibrationScores]:
        return [
            CalibrationScores(temperature, *map(Reliability.of, sums))
            for temperature, sums in zip(TEMPERATURES, self._reliability, strict=True)
        ]

    def _add_reliability(self, frame: ScoredFrame, predicted: UInt8s) -> None:
        for sums, temperature in zip(self._reliability, TEMPERATURES, strict=True):
            scaled = self._stages.temperature.scaled(frame.logits, frame.image, temperature)
            sums += reliability_sums(scaled.log_softmax(0).numpy(), frame.label, predicted)

    def _add_example(self, frame: ScoredFrame, labels: dict[str, UInt8s], matrices: Ints) -> None:
        if mious := if_present(lambda: [self._scores(matrices, n).miou for n in (NETWORK, BEST)]):
            example = Example.of(frame, (labels[NETWORK], labels[BEST]), *mious)
            self.examples = extremes([*self.examples, example])

    def _scores(self, matrices: Ints, row: str) -> Scores:
        return Scores(matrices[self._names.index(row)], self._taxonomy, self._score_classes)

    def _row(self, name: str, resampled: dict[str, Floats]) -> Row:
        scores, plain = (self._scores(self._matrices, row) for row in (name, NETWORK))
        gains = [
            None if math.isnan(g) else g for g in (scores.class_iou - plain.class_iou).tolist()
        ]
        validated_as = self._validated.best if name == BEST else name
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
            validation_miou=self._validated.miou[validated_as],
            held_out_miou=self._validated.held_out_miou[validated_as],
            pipeline=self._stages.rows[name],
        )


@dataclass(frozen=True, eq=False)
class Trial:
    run: Run
    results: Results
    stages: Stages
    examples: list[Example]


def run_trial(run: Run, splits: Splits, settings: Settings) -> Trial:
    clock, test = _Clock(run), splits.test
    validated = validate(clock.logits, splits.validation, settings, splits.with_nir)
    clock.book("fitting")
    tally = RowScores(validated, test, settings.score_classes)
    for frame in frames_of(clock.logits, test, "score"):
        tally.add(frame)
    clock.book("scoring")
    counts = len(test), len(splits.validation), validated.held_out_frames, splits.skipped
    results = Results(
        data=tuple(test.roots),
        split=splits.split,
        fit_split=splits.fit_split,
        frames=FrameCounts(*counts, splits.training_frames),
        checkpoint=_described(run),
        settings=settings,
        best=validated.best,
        rows=tally.rows(),
        global_temperature=validated.stages.temperature.overall.item(),
        calibration=tally.calibration(),
        timings=clock.seconds,
    )
    return Trial(run, results, validated.stages, tally.examples)


class _Clock:
    """Keeps the network's time apart from that of the phase in which it runs."""

    def __init__(self, run: Run) -> None:
        self._run, self._start = run, time.perf_counter()
        self.seconds = {"network": 0.0}

    def logits(self, sample: Sample) -> Floats32:
        start = time.perf_counter()
        logits = self._run.logits(sample)
        self.seconds["network"] += time.perf_counter() - start
        return logits

    def book(self, phase: str) -> None:
        self.seconds[phase] = time.perf_counter() - self._start - sum(self.seconds.values())


def _described(run: Run) -> Checkpoint:
    card, recipe = run.card, run.card.recipe
    model = (
        f"{recipe.backbone} + {recipe.model}" if recipe.model in BUILT_IN_MODELS else recipe.model
    )
    start = "pre-trained" if recipe.pretrained else "from scratch"
    training = f"{start}, {card.step:,} steps on {len(card.frames):,} frames"
    precision = str(run.dtype).removeprefix("torch.")
    return Checkpoint(
        str(run.file), run.digest, model + " with NIR" * recipe.nir, training, precision
    )
