"""The fitted post-processing stages of a network, and the file that holds them.

The file is a safetensors file, which is named after the digest of the network's weights. Version 2
added the correction of NIR, the classes and the scale of the frames. Stages of version 1 have none
of them, and run as they always did.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from baselines.card import InputGeometry
from baselines.inference.predictor import Run
from baselines.postprocess.frame import LogitFrame
from baselines.postprocess.nir_correction import HISTOGRAM_BINS, NirReference
from baselines.postprocess.nir_fusion import CELL_SHAPE
from baselines.postprocess.pipeline import (
    BEST,
    Architecture,
    Histogram,
    Index,
    NirInput,
    Pipeline,
    histograms_of,
)
from baselines.postprocess.runner import PipelineRunner
from baselines.postprocess.temperature import TemperatureNetwork
from baselines.tensor_file import Versioned, encode_tensor_file, read_tensor_file
from devkit.arrays import Floats32, Ints, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.errors import DataError, MissingError, RequestError, reading, unknown
from devkit.reporting import warn
from devkit.writing import WriteError, require_outside, write_file

_FORMAT_VERSION = 2
_KEY = "tasnir_a2d2_stages"  # of the header in the file's metadata
_EXPECTED = "the stages of `a2d2 benchmark`"
_EXTERNAL = "logits"  # in place of a digest, for a model that was not trained here


@dataclass(frozen=True, eq=False)
class Stages:
    """The post-processing that a benchmark fitted for one network. `load_stages` reads it.

    A row is a named combination of temperature scaling, NIR fusion and the CRF. Applying one needs
    no torch.
    """

    temperature: TemperatureNetwork
    """The network that gives the global and the local temperature."""
    frames: tuple[str, ...]
    """The keys of the validation frames."""
    taxonomy: Taxonomy
    """The classes of the logits."""
    geometry: InputGeometry | None = None
    """The scale of the validation frames, which stages of version 1 do not know."""
    references: Mapping[NirInput, NirReference] = field(default_factory=dict)
    """What the validation frames' NIR looks like, for the correction of other frames."""
    histograms: Mapping[Histogram, Ints] = field(default_factory=dict)
    """The (K, 16, 640) validation pixels by class, NIR brightness and index value, for each kind
    of NIR and each index. It is empty if the data has no NIR.
    """
    rows: Mapping[str, Pipeline] = field(default_factory=dict)
    """The settings of each row, by its name."""
    crf_backend: str = "numba"
    """The implementation of the CRF: `numba` or `pydensecrf`."""
    tables: dict[object, Floats32] = field(default_factory=dict, init=False, repr=False)
    """A cache of the fusion tables that were computed from the `histograms`."""

    @property
    def classes(self) -> int:
        """The number of classes, K."""
        return len(self.taxonomy)

    @property
    def counts(self) -> dict[Index, Ints]:
        """The `histograms` of `ndvi` and `evi` from the raw NIR."""
        return {index: counts for (nir, index), counts in self.histograms.items() if nir == "raw"}

    def pipeline(self, row: str) -> Pipeline:
        """Look up the settings of a row.

        Args:
            row: The row's name, such as `lts+evidence`.

        Returns:
            The row's `temperature`, `fusion`, `crf` and `nir`.

        Raises:
            RequestError: No row of this name was fitted.
        """
        if row not in self.rows:
            raise RequestError(unknown("fitted row", row, self.rows))
        return self.rows[row]

    def probabilities(self, sample: Sample, logits: Any, row: str = BEST) -> Floats32:
        """Apply the stages of a row to a network's logits.

        Args:
            sample: The frame, whose image and NIR the stages read. It may have any resolution.
            logits: The network's (K, H, W) logits or probabilities, as an array or a tensor. They
                are resized if they have another resolution than the sample.
            row: The name of one of the `rows`.

        Returns:
            (K, H, W) class probabilities in the sample's pixels, which sum to 1 over K.

        Raises:
            RequestError: The row is unknown, or the logits have a wrong shape or are not finite.
        """
        return self._runner(sample, logits).probabilities(self.pipeline(row))

    def labels(self, sample: Sample, logits: Any, row: str = BEST) -> UInt8s:
        """Apply the stages of a row, and pick the most likely class of each pixel.

        Args:
            sample: The frame, whose image and NIR the stages read. It may have any resolution.
            logits: The network's (K, H, W) logits or probabilities, as an array or a tensor. They
                are resized if they have another resolution than the sample.
            row: The name of one of the `rows`.

        Returns:
            (H, W) class ids, in the sample's pixels.

        Raises:
            RequestError: The row is unknown, or the logits have a wrong shape or are not finite.
        """
        return self._runner(sample, logits).labels(self.pipeline(row))

    def _runner(self, sample: Sample, logits: Any) -> PipelineRunner:
        return PipelineRunner(self, LogitFrame.of(sample, logits, self.classes))


class _StagesHeader(Versioned):
    checkpoint: str
    rows: dict[str, Pipeline]
    frames: tuple[str, ...]
    taxonomy: Taxonomy | None = None
    geometry: InputGeometry | None = None
    architecture: Architecture = "ranked"
    edge_agreements: dict[NirInput, float] = {}  # noqa: RUF012


def stages_file(run: Run | None, folder: str | PathLike[str] | None = None) -> Path:
    """Return the path of a run's stages, or without a run that of another model's stages."""
    parent = Path(folder or (run.file.parent if run else ".")).expanduser().absolute()
    return parent / f"stages-{run.digest if run else _EXTERNAL}.safetensors"


def _tensor_name(nir: NirInput, index: Index) -> str:
    return index if nir == "raw" else f"{nir}.{index}"


def encode_stages(stages: Stages, run: Run | None) -> bytes:
    """Encode stages as the bytes of a safetensors file."""
    network = stages.temperature
    header = _StagesHeader(
        _FORMAT_VERSION,
        run.digest if run else _EXTERNAL,
        dict(stages.rows),
        stages.frames,
        stages.taxonomy,
        stages.geometry,
        network.architecture,
        {nir: each.edge_agreement for nir, each in stages.references.items()},
    )
    tensors = {
        "overall": np.array(network.overall, np.float32),
        **network.weights,
        **{_tensor_name(*name): counts for name, counts in stages.histograms.items()},
        **{f"{nir}.reference": each.histograms for nir, each in stages.references.items()},
    }
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    return encode_tensor_file(contiguous, _KEY, header, save)


def save_stages(stages: Stages, run: Run | None, folder: Path, data_roots: Sequence[str]) -> None:
    """Save the stages in `folder`, and beside a run's checkpoint unless a better fit is there."""
    write_file(stages_file(run, folder), content := encode_stages(stages, run))
    if run is None:
        return
    try:
        # A quick trial, or a fit without NIR, must not replace a full fit.
        with suppress(MissingError, DataError):
            earlier = load_stages(run)
            if (count := len(earlier.frames)) > len(stages.frames):
                raise RequestError(f"it has stages from more frames, {count:,}")
            if (old := earlier.geometry) and (new := stages.geometry) and old.size > new.size:
                raise RequestError("it has stages from larger frames, {}x{}".format(*old.size))
            if lost := [name for name in earlier.rows if name not in stages.rows]:
                raise RequestError(f"it has stages with more rows, such as {lost[0]}")
        write_file(require_outside(data_roots, stages_file(run)), content)
    except (WriteError, RequestError) as error:
        advice = f"To apply them, pass --stages-from {folder}"
        warn(f"The stages were not saved with the run ({error}). {advice}")


def find_stages(run: Run | None, folder: str | PathLike[str] | None) -> Path:
    """Find the file of a model's stages. An ONNX file also takes those of its checkpoint."""
    file = stages_file(run, folder)
    if run and not file.is_file():
        file = file.with_name(f"stages-{run.checkpoint_digest}.safetensors")
    if not file.is_file():
        if run is None and any(file.parent.glob("stages-*.safetensors")):
            raise MissingError(
                f"{file.parent} holds only stages that were fitted for a checkpoint. Use them with "
                "--checkpoint, or in Python with load_stages(load_run(RUN), FOLDER)."
            )
        model = f"the weights in {run.file}" if run else "--logits"
        raise MissingError(
            f"{file.parent} holds no stages fitted for {model}. Fit them with "
            "`a2d2 benchmark`, or name the folder that it wrote with --stages-from."
        )
    return file


def load_stages(
    run: Run | str | PathLike[str], folder: str | PathLike[str] | None = None
) -> Stages:
    """Load the post-processing that `benchmark` fitted for a network. This needs no torch.

    Args:
        run: The network, as `load_run` gives it. For a model that was benchmarked by its `logits`,
            pass the benchmark's output folder instead.
        folder: The output folder of a run's benchmark. The default is the folder of its checkpoint
            or ONNX file.

    Returns:
        The fitted stages.

    Raises:
        MissingError: The folder holds no stages for this model.
        DataError: The file is damaged, has a newer format, or was fitted for other weights.
    """
    network, where = (run, folder) if isinstance(run, Run) else (None, folder or run)
    with reading(file := find_stages(network, where), _EXPECTED):
        header, tensors = read_tensor_file(
            file, _KEY, _StagesHeader, _FORMAT_VERSION, _EXPECTED, "np"
        )
        own = (network.digest, network.checkpoint_digest) if network else (_EXTERNAL,)
        if header.checkpoint not in own:
            model = network.file if network else "--logits"
            raise DataError(file, f"was fitted for other weights than those in {model}")
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise DataError(file, "holds numbers that are not finite. Run `a2d2 benchmark` again")
        if (taxonomy := network.taxonomy if network else header.taxonomy) is None:
            raise DataError(file, "does not name its classes")
        return _decoded(header, tensors, taxonomy)


def _decoded(header: _StagesHeader, tensors: dict[str, Any], taxonomy: Taxonomy) -> Stages:
    """Build the stages from a file's content. A tensor of a wrong shape raises `ValueError`."""
    classes, rows = len(taxonomy), header.rows
    blank = TemperatureNetwork.initial(classes, header.architecture, tensors["overall"].item())
    weights = {name: tensors[name].reshape(value.shape) for name, value in blank.weights.items()}
    temperature = TemperatureNetwork(blank.architecture, blank.overall, weights)
    references = {
        nir: NirReference(
            tensors[f"{nir}.reference"].reshape(2, classes, HISTOGRAM_BINS), agreement
        )
        for nir, agreement in header.edge_agreements.items()
    }
    histograms = {
        name: tensors[_tensor_name(*name)].reshape(classes, *CELL_SHAPE)
        for name in histograms_of(rows.values())
    }
    return Stages(
        temperature, header.frames, taxonomy, header.geometry, references, histograms, rows
    )
