"""Score every row on the test frames, in one pass."""

import math

import numpy as np

from baselines.benchmark.bootstrap import Bootstrap, interval
from baselines.benchmark.gallery import Example, extremes
from baselines.benchmark.results import Calibration, Row
from baselines.benchmark.validation import Validated
from baselines.metrics import Scores, confusion
from baselines.stages.calibration import BINS, Reliability, reliability_sums
from baselines.stages.fitted import Refiner
from baselines.stages.frame import Frame
from baselines.stages.pipeline import BEST, NETWORK, TEMPERATURES, group_of
from devkit.arrays import Floats, Ints, UInt8s
from devkit.dataset import Dataset
from devkit.errors import if_present


class Tally:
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

    def add(self, frame: Frame) -> None:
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

    def calibration(self) -> list[Calibration]:
        return [
            Calibration(temperature, *map(Reliability.of, sums))
            for temperature, sums in zip(TEMPERATURES, self._reliability, strict=True)
        ]

    def _add_reliability(self, frame: Frame, predicted: UInt8s) -> None:
        for sums, temperature in zip(self._reliability, TEMPERATURES, strict=True):
            scaled = self._stages.temperature.scaled(frame.logits, frame.image, temperature)
            sums += reliability_sums(scaled.log_softmax(0).numpy(), frame.label, predicted)

    def _add_example(self, frame: Frame, labels: dict[str, UInt8s], matrices: Ints) -> None:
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
