"""Checkpoints: safetensors files, with the card as JSON in their metadata."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import msgspec
from safetensors.torch import load_file, save
from torch import Tensor

from baselines.card import FORMAT_VERSION, Card
from baselines.metadata import read_header
from devkit.errors import RequestError, reading

MODEL_FILE = "model.safetensors"
_CARD_KEY = "tasnir_a2d2"
_EXPECTED = "a checkpoint of `a2d2 train`"


def checkpoint_file(run: str | PathLike[str]) -> Path:
    """The model's file, from a run's folder or the file itself."""
    path = Path(run).expanduser().absolute()
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise RequestError(f"{file} does not exist. Name the folder that `a2d2 train` wrote.")
    return file


def encode_checkpoint(tensors: Mapping[str, Tensor], card: Card) -> bytes:
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return save(plain, {_CARD_KEY: msgspec.json.encode(card).decode()})


def read_card(file: Path) -> Card:
    return read_header(file, _CARD_KEY, Card, FORMAT_VERSION, _EXPECTED)


def read_tensors(file: Path) -> dict[str, Tensor]:
    with reading(file, _EXPECTED):
        return load_file(file)
