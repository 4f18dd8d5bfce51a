"""Fitted stages, and how they turn logits into labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import cv2
import numpy as np

from baselines.crf import DenseCrf
from baselines.stages.frame import Frame
from baselines.stages.fusion import count_cells, fused
from baselines.stages.pipeline import BEST, Crf, Index, Pipeline, Temperature
from baselines.stages.temperature import TemperatureNetwork
from devkit.arrays import Floats32, Ints, UInt8s
from devkit.errors import RequestError, unknown
from devkit.sample import Sample


@dataclass(frozen=True, eq=False)
class Stages:
    """What a benchmark fitted for one network, and its rows by name."""

    temperature: TemperatureNetwork
    counts: Mapping[Index, Ints]
    """(K, SHADES, LEVELS) for each index; none without NIR."""
    frames: tuple[str, ...]
    """The keys of the validation frames."""
    rows: Mapping[str, Pipeline] = field(default_factory=dict)
    crf_backend: str = "numba"

    @property
    def classes(self) -> int:
        return self.temperature.classes

    def pipeline(self, row: str) -> Pipeline:
        if row not in self.rows:
            raise unknown("fitted row", row, self.rows)
        return self.rows[row]

    def probabilities(self, sample: Sample, logits: Floats32, row: str = BEST) -> Floats32:
        """(K, H, W) after a row's stages, from the network's logits of that shape."""
        return self._refiner(sample, logits).probabilities(self.pipeline(row))

    def labels(self, sample: Sample, logits: Floats32, row: str = BEST) -> UInt8s:
        """(H, W) class ids after a row's stages."""
        return self._refiner(sample, logits).labels(self.pipeline(row))

    def without(self, frame: Frame) -> Self:
        """As if this validation frame had not been counted, unless no other was."""
        rest = {
            index: counts - count_cells(frame.bands.cells[index], frame.label, len(counts))
            for index, counts in self.counts.items()
        }
        return replace(self, counts=rest) if any(map(np.any, rest.values())) else self

    def _refiner(self, sample: Sample, logits: Floats32) -> "Refiner":
        frame = Frame(sample, np.ascontiguousarray(logits, np.float32))
        if len(logits) != self.classes:
            raise RequestError(f"The stages are for {self.classes} classes, not {len(logits)}.")
        return Refiner(self, frame)


class Refiner:
    """Runs pipelines on one frame, and keeps what the next one may share."""

    def __init__(self, stages: Stages, frame: Frame) -> None:
        self._stages, self._frame = stages, frame
        self._calibrated: dict[Temperature, Floats32] = {}
        self._last_crf: dict[object, DenseCrf] = {}

    def labels(self, pipeline: Pipeline) -> UInt8s:
        changes_labels = pipeline.fusion or pipeline.crf
        scores = self.probabilities(pipeline) if changes_labels else self._frame.logits
        best = cv2.reduceArgMax(scores.reshape(len(scores), -1), 0)  # NumPy would transpose first
        return best.reshape(scores.shape[1:]).astype(np.uint8)

    def probabilities(self, pipeline: Pipeline) -> Floats32:
        probs = self._softmax(pipeline.temperature)
        if fusion := pipeline.fusion:
            cells, counts = self._frame.bands.cells[fusion.index], self._stages.counts[fusion.index]
            probs = fused(probs, cells, counts, fusion)
        if crf := pipeline.crf:
            weights = crf.appearance_weight, crf.smoothness_weight
            probs = self._model(crf).refine(probs, *weights, crf.iterations)
        return probs

    def _softmax(self, temperature: Temperature) -> Floats32:
        if temperature not in self._calibrated:
            frame = self._frame
            scaled = self._stages.temperature.scaled(frame.logits, frame.image, temperature)
            self._calibrated[temperature] = scaled.softmax(0).numpy()
        return self._calibrated[temperature]

    def _model(self, crf: Crf) -> DenseCrf:
        widths = crf.theta_alpha, crf.theta_beta, crf.theta_gamma
        if (kernels := (crf.guide, crf.index_gain, widths)) not in self._last_crf:
            # The range is stated, so that a dark frame or a large gain is not scaled.
            guide, backend = self._frame.guide(crf), self._stages.crf_backend
            model = DenseCrf(guide, *widths, backend, guide_range=(0, 255))
            self._last_crf = {kernels: model}
        return self._last_crf[kernels]
