"""Checkpoints: safetensors files whose metadata holds a JSON header with a version and a checksum.

The header of a model is its `Card`. safetensors has no checksum of its own. This one covers the
values and not the file's bytes, so it still holds after a tool has saved the same content again.
"""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from isal import isal_zlib
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from baselines.card import FORMAT_VERSION, Card
from devkit.errors import DataError, RequestError, reading
from devkit.storage.folder import file_at, names_a_file

T = TypeVar("T")
Tensors = dict[str, Tensor]
MODEL_FILE = "model.safetensors"
_CARD_KEY = "tasnir_a2d2"
_CHECKSUM = "crc32"


class Versioned(msgspec.Struct):
    """The field that the header of every tensor file has."""

    format_version: int


def encode_tensor_file(tensors: Mapping[str, Tensor], key: str, header: msgspec.Struct) -> bytes:
    """Encode tensors as a safetensors file, with the header under `key` in its metadata."""
    # The tensors are copied, since safetensors refuses shared memory, as in tied weights.
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    fields = json.loads(msgspec.json.encode(header))
    # A second metadata key would make the bytes vary, since safetensors writes keys in any order.
    return save(plain, {key: json.dumps({**fields, _CHECKSUM: _checksum(fields, plain)})})


def read_tensor_file(
    file: Path, key: str, kind: type[T], newest: int, expected: str
) -> tuple[T, Tensors]:
    """Read a tensor file and verify its checksum. Files of release 0.1.0 have none.

    Args:
        file: A file that `encode_tensor_file` made.
        key: The header's key in the metadata.
        kind: The header's type.
        newest: The highest format version that `kind` describes.
        expected: What the file should be, for error messages.

    Returns:
        The header, and the tensors by name.

    Raises:
        DataError: The file is damaged, is of another kind, or has a later format version.
    """
    file_at(file).state()  # refuses a pipe, which safetensors would wait for
    with reading(file, expected), safe_open(file, "pt") as opened:
        if (text := (opened.metadata() or {}).get(key)) is None:
            raise DataError(file, f"is not {expected}: it does not say what it holds")
        fields, names = json.loads(text), opened.keys()
        tensors = {name: opened.get_tensor(name) for name in names}
        if _CHECKSUM in fields and fields.pop(_CHECKSUM) != _checksum(fields, tensors):
            raise DataError(file, "is damaged: its content does not match its checksum")
        # The version is read first, since a later one may have other fields.
        if (version := msgspec.json.decode(text, type=Versioned).format_version) > newest:
            raise DataError(file, f"has the format version {version}. Upgrade tasnir-a2d2")
        return msgspec.json.decode(text, type=kind), tensors


def _checksum(fields: dict[str, Any], tensors: Tensors) -> int:
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), tensors[name].shape) for name in names]
    crc = isal_zlib.crc32(json.dumps([fields, layout], sort_keys=True).encode())
    for name in names:
        crc = isal_zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def checkpoint_file(run: str | PathLike[str]) -> Path:
    """Return the path of the model file, given a run's folder or the file itself."""
    path = Path(run).expanduser().absolute()
    file = path / MODEL_FILE if path.is_dir() else path
    if not names_a_file(file):
        raise RequestError(f"{file} does not exist. Name the folder that `a2d2 train` wrote.")
    return file


def encode_checkpoint(tensors: Mapping[str, Tensor], card: Card) -> bytes:
    """Encode the weights of a model, or the state of a run, with their card."""
    return encode_tensor_file(tensors, _CARD_KEY, card)


def read_checkpoint(file: Path) -> tuple[Card, Tensors]:
    """Read the card and tensors of a model or a run's state. Damage raises `DataError`."""
    return read_tensor_file(file, _CARD_KEY, Card, FORMAT_VERSION, "a checkpoint of `a2d2 train`")
