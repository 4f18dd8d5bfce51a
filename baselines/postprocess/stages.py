"""Fitted stages, and how they turn logits into labels.

Fitted stages on disk: a safetensors file, named after the weights that it belongs to.

A network followed by one row of its fitted stages.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import torch

from baselines.checkpoint import Versioned, encode_tensor_file, read_tensor_file
from baselines.inference.predictor import Run
from baselines.postprocess.crf import DenseCrf
from baselines.postprocess.nir_fusion import LEVELS, SHADES, ScoredFrame, count_cells, fused
from baselines.postprocess.pipeline import BEST, INDICES, Crf, Index, Pipeline, Temperature
from baselines.postprocess.temperature import TemperatureNetwork
from devkit.arrays import Floats32, Ints, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import DataError, MissingError, RequestError, reading, unknown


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
            raise RequestError(unknown("fitted row", row, self.rows))
        return self.rows[row]

    def probabilities(self, sample: Sample, logits: Floats32, row: str = BEST) -> Floats32:
        """(K, H, W) after a row's stages, from the network's logits of that shape."""
        return self._refiner(sample, logits).probabilities(self.pipeline(row))

    def labels(self, sample: Sample, logits: Floats32, row: str = BEST) -> UInt8s:
        """(H, W) class ids after a row's stages."""
        return self._refiner(sample, logits).labels(self.pipeline(row))

    def without(self, frame: ScoredFrame) -> Self:
        """As if this validation frame had not been counted, unless no other was."""
        rest = {
            index: counts - count_cells(frame.bands.cells[index], frame.label, len(counts))
            for index, counts in self.counts.items()
        }
        return replace(self, counts=rest) if any(map(np.any, rest.values())) else self

    def _refiner(self, sample: Sample, logits: Floats32) -> "Refiner":
        frame = ScoredFrame(sample, np.ascontiguousarray(logits, np.float32))
        if len(logits) != self.classes:
            raise RequestError(f"The stages are for {self.classes} classes, not {len(logits)}.")
        return Refiner(self, frame)


class Refiner:
    """Runs pipelines on one frame, and keeps what the next one may share."""

    def __init__(self, stages: Stages, frame: ScoredFrame) -> None:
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


FORMAT_VERSION = 1
_HEADER_KEY = "tasnir_a2d2_stages"
_EXPECTED = "the stages of `a2d2 benchmark`"


class _StagesHeader(Versioned):
    checkpoint: str
    rows: dict[str, Pipeline]
    frames: tuple[str, ...]


def stages_file(run: Run, folder: str | PathLike[str] | None = None) -> Path:
    """By default beside the checkpoint."""
    return (
        Path(folder or run.file.parent).expanduser().absolute() / f"stages-{run.digest}.safetensors"
    )


def encode_stages(stages: Stages, run: Run) -> bytes:
    header = _StagesHeader(FORMAT_VERSION, run.digest, dict(stages.rows), stages.frames)
    counts = {str(index): torch.tensor(counts) for index, counts in stages.counts.items()}
    tensors = {**stages.temperature.state_dict(), **counts}
    return encode_tensor_file(tensors, _HEADER_KEY, header)


def load_stages(run: Run, folder: str | PathLike[str] | None = None) -> Stages:
    """What the latest benchmark fitted for this run, or the one that wrote `folder`."""
    if not (file := stages_file(run, folder)).is_file():
        raise MissingError(
            f"{file.parent} holds no stages fitted for the weights in {run.file}. Fit them with "
            "`a2d2 benchmark`, or name the folder that it wrote with --stages-from."
        )
    with reading(file, _EXPECTED):
        header, tensors = read_tensor_file(
            file, _HEADER_KEY, _StagesHeader, FORMAT_VERSION, _EXPECTED
        )
        classes = len(run.taxonomy)
        if header.checkpoint != run.digest:
            raise DataError(file, f"was fitted for other weights than those in {run.file}")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise DataError(file, "holds numbers that are not finite. Run `a2d2 benchmark` again")
        indices = INDICES if any(row.fusion for row in header.rows.values()) else ()
        counts = {
            index: tensors.pop(index).numpy().reshape(classes, SHADES, LEVELS) for index in indices
        }
        temperature = TemperatureNetwork(classes)
        temperature.load_state_dict(tensors)
    return Stages(temperature, counts, header.frames, header.rows)


class StagedRun:
    """Goes to other processes by its paths."""

    def __init__(self, run: Run, row: str, folder: str | PathLike[str] | None) -> None:
        file = stages_file(run, folder)
        self._run, self.row, self._folder = run, row, file.parent
        self._stages = load_stages(run, folder)
        self._pipeline = self._stages.pipeline(row)
        self.digest = hashlib.sha256(file.read_bytes()).hexdigest()[:16]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._run, self.row, self._folder)

    def labels(self, sample: Sample) -> UInt8s:
        return self._stages.labels(sample, self._run.logits(sample), self.row)

    def require_inputs(self, dataset: Dataset) -> None:
        """Some frames may lack NIR, as in a benchmark, but not all."""
        if self._pipeline.uses_nir and not dataset.select(has="nir"):
            others = [name for name, row in self._stages.rows.items() if not row.uses_nir]
            raise MissingError(
                f"The stages {self.row!r} need NIR, which none of these frames has. "
                f"These do without: {', '.join(others)}."
            )

    def seen(self, dataset: Dataset) -> list[str]:
        """The keys of the frames in `dataset` that the stages were fitted on."""
        return sorted(set(self._stages.frames).intersection(dataset.keys()))

    def require_unseen(self, dataset: Dataset) -> None:
        if seen := self.seen(dataset):
            raise RequestError(
                f"The stages were fitted on {len(seen):,} of these frames, such as {seen[0]}. "
                "Score another --split, or pass --allow-training-frames."
            )
