"""Checkpoints: safetensors files, with the card as JSON in their metadata."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from torch import Tensor

from baselines.card import FORMAT_VERSION, Card
from baselines.tensor_files import Tensors, encode_tensor_file, read_tensor_file
from devkit.errors import RequestError
from devkit.storage.folder import names_a_file

MODEL_FILE = "model.safetensors"
_CARD_KEY = "tasnir_a2d2"
_EXPECTED = "a checkpoint of `a2d2 train`"


def checkpoint_file(run: str | PathLike[str]) -> Path:
    """The model's file, from a run's folder or the file itself."""
    path = Path(run).expanduser().absolute()
    file = path / MODEL_FILE if path.is_dir() else path
    if not names_a_file(file):
        raise RequestError(f"{file} does not exist. Name the folder that `a2d2 train` wrote.")
    return file


def encode_checkpoint(tensors: Mapping[str, Tensor], card: Card) -> bytes:
    return encode_tensor_file(tensors, _CARD_KEY, card)


def read_checkpoint(file: Path) -> tuple[Card, Tensors]:
    """Read a model or a run's saved state. A damaged file raises `DataError`."""
    return read_tensor_file(file, _CARD_KEY, Card, FORMAT_VERSION, _EXPECTED)


def read_card(file: Path) -> Card:
    return read_checkpoint(file)[0]


def read_tensors(file: Path) -> Tensors:
    return read_checkpoint(file)[1]
