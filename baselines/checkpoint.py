"""Checkpoints: safetensors files, with the card as JSON in their metadata."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import msgspec
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from baselines.card import FORMAT_VERSION, Card
from devkit.errors import DataError, RequestError, reading

MODEL_FILE = "model.safetensors"
_CARD_KEY = "tasnir_a2d2"
_EXPECTED = "a checkpoint of `a2d2 train`"


class _AnyVersion(msgspec.Struct):
    format_version: int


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
    with reading(file, _EXPECTED), safe_open(file, "pt") as opened:
        text = (opened.metadata() or {}).get(_CARD_KEY)
        if text is None:
            raise DataError(file, f"is not {_EXPECTED}: it does not say what model it holds")
        if (version := msgspec.json.decode(text, type=_AnyVersion).format_version) > FORMAT_VERSION:
            raise DataError(file, f"has the format version {version}. Upgrade tasnir-a2d2")
        return msgspec.json.decode(text, type=Card)


def read_tensors(file: Path) -> dict[str, Tensor]:
    with reading(file, _EXPECTED):
        return load_file(file)
