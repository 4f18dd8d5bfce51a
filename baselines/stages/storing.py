"""Fitted stages on disk: a safetensors file, named after the weights that it belongs to."""

from os import PathLike
from pathlib import Path

import torch

from baselines.inference.loading import Run
from baselines.stages.fitted import Stages
from baselines.stages.fusion import LEVELS, SHADES
from baselines.stages.pipeline import INDICES, Pipeline
from baselines.stages.temperature import TemperatureNetwork
from baselines.tensor_files import Versioned, encode_tensor_file, read_tensor_file
from devkit.errors import DataError, MissingError, reading

FORMAT_VERSION = 1
_HEADER_KEY = "tasnir_a2d2_stages"
_EXPECTED = "the stages of `a2d2 benchmark`"


class _Header(Versioned):
    checkpoint: str
    rows: dict[str, Pipeline]
    frames: tuple[str, ...]


def stages_file(run: Run, folder: str | PathLike[str] | None = None) -> Path:
    """By default beside the checkpoint."""
    return (
        Path(folder or run.file.parent).expanduser().absolute() / f"stages-{run.digest}.safetensors"
    )


def encode_stages(stages: Stages, run: Run) -> bytes:
    header = _Header(FORMAT_VERSION, run.digest, dict(stages.rows), stages.frames)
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
        header, tensors = read_tensor_file(file, _HEADER_KEY, _Header, FORMAT_VERSION, _EXPECTED)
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
