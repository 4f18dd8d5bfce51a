"""The fitted post-processing stages of a network: how they are applied, saved and loaded.

They are stored in a safetensors file, which is named after the digest of the network's weights.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import torch

from baselines.checkpoint import Versioned, encode_tensor_file, read_tensor_file
from baselines.inference.predictor import Run
from baselines.postprocess.crf import DenseCrf
from baselines.postprocess.nir_fusion import CELL_SHAPE, NirBands, count_cells, fuse_index
from baselines.postprocess.pipeline import BEST, INDICES, Band, Crf, Index, Pipeline, Temperature
from baselines.postprocess.temperature import TemperatureNetwork
from devkit.arrays import Array, Floats32, Ints, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import DataError, MissingError, RequestError, reading, unknown
from devkit.formats.images import as_8_bits
from devkit.reporting import warn
from devkit.writing import WriteError, require_outside, write_file

_FORMAT_VERSION = 1
_KEY = "tasnir_a2d2_stages"  # of the header in the file's metadata
_EXPECTED = "the stages of `a2d2 benchmark`"


@dataclass(frozen=True, eq=False)
class LogitFrame:
    """A sample and a network's logits for it. Each image is read once, and then kept."""

    sample: Sample
    logits: Floats32
    """The (K, H, W) logits, in the sample's pixels."""

    def __post_init__(self) -> None:
        key, (width, height) = self.sample.key, self.sample.size
        if self.logits.shape[1:] != (height, width):
            raise RequestError(
                f"{key} needs logits of shape (K, {height}, {width}), not {self.logits.shape}."
            )
        if not np.isfinite(self.logits).all():
            raise RequestError(f"The logits of {key} hold NaN or infinity. Try --precision fp32.")

    @cached_property
    def image(self) -> UInt8s:
        """The (H, W, 3) RGB image, in 8 bits."""
        return as_8_bits(self.sample.image())

    @cached_property
    def label(self) -> UInt8s:
        """The (H, W) class ids of the ground truth."""
        return self.sample.label()

    @cached_property
    def bands(self) -> NirBands:
        """The NIR image and the vegetation indices."""
        return NirBands.of(self.sample)

    def guide(self, crf: Crf) -> Array:
        """Build a CRF's (H, W, C) guide on a scale of 0..255, with NaN where there is no NIR."""
        return np.dstack([self._band(band, crf.index_gain) for band in crf.guide])

    def _band(self, band: Band, index_gain: float) -> Array:
        if band == "vis":
            return self.image
        return self.bands.nir_guide() if band == "nir" else self.bands.index_guide(band, index_gain)


@dataclass(frozen=True, eq=False)
class Stages:
    """The post-processing that a benchmark fitted for one network. `load_stages` reads it.

    A row is a named combination of temperature scaling, NIR fusion and the CRF.
    """

    temperature: TemperatureNetwork
    """The network that gives the global and the local temperature."""
    counts: Mapping[Index, Ints]
    """For `ndvi` and `evi`, the (K, 16, 640) validation pixels by class, NIR brightness and index
    value. It is empty if the data has no NIR.
    """
    frames: tuple[str, ...]
    """The keys of the validation frames."""
    rows: Mapping[str, Pipeline] = field(default_factory=dict)
    """The settings of each row, by its name."""
    crf_backend: str = "numba"
    """The implementation of the CRF: `numba` or `pydensecrf`."""

    @property
    def classes(self) -> int:
        """The number of classes, K."""
        return self.temperature.classes

    def pipeline(self, row: str) -> Pipeline:
        """Look up the settings of a row.

        Args:
            row: The row's name, such as `lts+evidence`.

        Returns:
            The row's `temperature`, `fusion` and `crf`.

        Raises:
            RequestError: No row of this name was fitted.
        """
        if row not in self.rows:
            raise RequestError(unknown("fitted row", row, self.rows))
        return self.rows[row]

    def probabilities(self, sample: Sample, logits: Floats32, row: str = BEST) -> Floats32:
        """Apply the stages of a row to a network's logits.

        Args:
            sample: The frame, whose image and NIR the stages read.
            logits: The network's (K, H, W) logits, in the sample's pixels.
            row: The name of one of the `rows`.

        Returns:
            (K, H, W) class probabilities that sum to 1 over K.

        Raises:
            RequestError: The row is unknown, or the logits have a wrong shape or are not finite.
        """
        return self._runner(sample, logits).probabilities(self.pipeline(row))

    def labels(self, sample: Sample, logits: Floats32, row: str = BEST) -> UInt8s:
        """Apply the stages of a row, and pick the most likely class of each pixel.

        Args:
            sample: The frame, whose image and NIR the stages read.
            logits: The network's (K, H, W) logits, in the sample's pixels.
            row: The name of one of the `rows`.

        Returns:
            (H, W) class ids.

        Raises:
            RequestError: The row is unknown, or the logits have a wrong shape or are not finite.
        """
        return self._runner(sample, logits).labels(self.pipeline(row))

    def without(self, frame: LogitFrame) -> Self:
        """Subtract a validation frame from `counts`, so that its own label cannot help its score.

        Args:
            frame: One of the frames that were counted, with its logits.

        Returns:
            The stages with the other frames' counts, or unchanged if no counts would remain.
        """
        rest = {
            index: counts - count_cells(frame.bands.cells[index], frame.label, len(counts))
            for index, counts in self.counts.items()
        }
        return replace(self, counts=rest) if any(map(np.any, rest.values())) else self

    def _runner(self, sample: Sample, logits: Floats32) -> "PipelineRunner":
        frame = LogitFrame(sample, np.ascontiguousarray(logits, np.float32))
        if len(logits) != self.classes:
            raise RequestError(f"The stages are for {self.classes} classes, not {len(logits)}.")
        return PipelineRunner(self, frame)


class PipelineRunner:
    """A runner of pipelines on one frame. It reuses the softmax and the last CRF's kernels."""

    def __init__(self, stages: Stages, frame: LogitFrame) -> None:
        self._stages, self._frame = stages, frame
        self._calibrated: dict[Temperature, Floats32] = {}
        self._last_crf: dict[object, DenseCrf] = {}

    def labels(self, pipeline: Pipeline) -> UInt8s:
        """Compute the (H, W) class ids after the stages of a pipeline."""
        changes_labels = pipeline.fusion or pipeline.crf
        scores = self.probabilities(pipeline) if changes_labels else self._frame.logits
        best = cv2.reduceArgMax(scores.reshape(len(scores), -1), 0)  # NumPy's would copy first
        return best.reshape(scores.shape[1:]).astype(np.uint8)

    def probabilities(self, pipeline: Pipeline) -> Floats32:
        """Compute the (K, H, W) class probabilities after the stages of a pipeline."""
        probs = self._softmax(pipeline.temperature)
        if fusion := pipeline.fusion:
            cells, counts = self._frame.bands.cells[fusion.index], self._stages.counts[fusion.index]
            probs = fuse_index(probs, cells, counts, fusion)
        if crf := pipeline.crf:
            weights = crf.appearance_weight, crf.smoothness_weight
            probs = self._dense_crf(crf).refine(probs, *weights, crf.iterations)
        return probs

    def _softmax(self, temperature: Temperature) -> Floats32:
        if temperature not in self._calibrated:
            frame = self._frame
            scaled = self._stages.temperature.scaled(frame.logits, frame.image, temperature)
            self._calibrated[temperature] = scaled.softmax(0).numpy()
        return self._calibrated[temperature]

    def _dense_crf(self, crf: Crf) -> DenseCrf:
        widths = crf.theta_alpha, crf.theta_beta, crf.theta_gamma
        if (kernels := (crf.guide, crf.index_gain, widths)) not in self._last_crf:
            # The range is stated, so that a dark frame or a large gain is not scaled.
            guide, backend = self._frame.guide(crf), self._stages.crf_backend
            model = DenseCrf(guide, *widths, backend, guide_range=(0, 255))
            self._last_crf = {kernels: model}
        return self._last_crf[kernels]


class _StagesHeader(Versioned):
    checkpoint: str
    rows: dict[str, Pipeline]
    frames: tuple[str, ...]


def stages_file(run: Run, folder: str | PathLike[str] | None = None) -> Path:
    """Return the path of a run's stages in `folder`, or by default beside its checkpoint."""
    parent = Path(folder or run.file.parent).expanduser().absolute()
    return parent / f"stages-{run.digest}.safetensors"


def encode_stages(stages: Stages, run: Run) -> bytes:
    """Encode the stages of a run as the bytes of a safetensors file."""
    header = _StagesHeader(_FORMAT_VERSION, run.digest, dict(stages.rows), stages.frames)
    counts = {str(index): torch.tensor(counts) for index, counts in stages.counts.items()}
    tensors = {**stages.temperature.state_dict(), **counts}
    return encode_tensor_file(tensors, _KEY, header)


def save_stages(stages: Stages, run: Run, folder: Path, data_roots: Sequence[str]) -> None:
    """Save the stages in `folder`, and beside the checkpoint unless a better fit is there."""
    write_file(stages_file(run, folder), content := encode_stages(stages, run))
    try:
        # A quick trial, or a fit without NIR, must not replace a full fit.
        with suppress(MissingError, DataError):
            earlier = load_stages(run)
            if (count := len(earlier.frames)) > len(stages.frames):
                raise RequestError(f"it has stages from more frames, {count:,}")
            if lost := [name for name in earlier.rows if name not in stages.rows]:
                raise RequestError(f"it has stages with more rows, such as {lost[0]}")
        write_file(require_outside(data_roots, stages_file(run)), content)
    except (WriteError, RequestError) as error:
        advice = f"To apply them, pass --stages-from {folder}"
        warn(f"The stages were not saved with the run ({error}). {advice}")


def load_stages(run: Run, folder: str | PathLike[str] | None = None) -> Stages:
    """Load the post-processing that `benchmark` fitted for a network.

    Args:
        run: The network, as `load_run` gives it.
        folder: The output folder of a benchmark. The default is the folder of the checkpoint.

    Returns:
        The fitted stages.

    Raises:
        MissingError: The folder holds no stages for these weights.
        DataError: The file is damaged, has a newer format, or was fitted for other weights.
    """
    if not (file := stages_file(run, folder)).is_file():
        raise MissingError(
            f"{file.parent} holds no stages fitted for the weights in {run.file}. Fit them with "
            "`a2d2 benchmark`, or name the folder that it wrote with --stages-from."
        )
    with reading(file, _EXPECTED):
        header, tensors = read_tensor_file(file, _KEY, _StagesHeader, _FORMAT_VERSION, _EXPECTED)
        classes = len(run.taxonomy)
        if header.checkpoint != run.digest:
            raise DataError(file, f"was fitted for other weights than those in {run.file}")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise DataError(file, "holds numbers that are not finite. Run `a2d2 benchmark` again")
        indices = INDICES if any(row.fusion for row in header.rows.values()) else ()
        counts = {name: tensors.pop(name).numpy().reshape(classes, *CELL_SHAPE) for name in indices}
        temperature = TemperatureNetwork(classes)
        temperature.load_state_dict(tensors)
    return Stages(temperature, counts, header.frames, header.rows)


class StagedRun:
    """A network followed by one row of its fitted stages, as `evaluate` and `predict` use it."""

    def __init__(self, run: Run, row: str, folder: str | PathLike[str] | None) -> None:
        file = stages_file(run, folder)
        self._run, self.row, self._folder = run, row, file.parent
        self._stages = load_stages(run, folder)
        self._pipeline = self._stages.pipeline(row)
        self.digest = hashlib.sha256(file.read_bytes()).hexdigest()[:16]

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process receives only the paths, and loads the files itself.
        return type(self), (self._run, self.row, self._folder)

    def labels(self, sample: Sample) -> UInt8s:
        """Predict the (H, W) class ids of a sample."""
        return self._stages.labels(sample, self._run.logits(sample), self.row)

    def require_inputs(self, dataset: Dataset) -> None:
        """Raise `MissingError` if the row needs NIR and no frame has it. Some may lack it."""
        if self._pipeline.uses_nir and not dataset.select(has="nir"):
            others = [name for name, row in self._stages.rows.items() if not row.uses_nir]
            raise MissingError(
                f"The stages {self.row!r} need NIR, which none of these frames has. "
                f"These rows need no NIR: {', '.join(others)}."
            )

    def seen(self, dataset: Dataset) -> list[str]:
        """List the keys of the frames in `dataset` that the stages were fitted on."""
        return sorted(set(self._stages.frames).intersection(dataset.keys()))

    def require_unseen(self, dataset: Dataset) -> None:
        """Raise `RequestError` if the stages were fitted on any frame of `dataset`."""
        if seen := self.seen(dataset):
            raise RequestError(
                f"The stages were fitted on {len(seen):,} of these frames, such as {seen[0]}. "
                "Score another --split, or pass --allow-training-frames."
            )
