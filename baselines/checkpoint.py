"""Checkpoints: safetensors files whose metadata holds a JSON header with a version and a checksum.

The header of a model is its `Card`. safetensors has no checksum of its own. This one covers the
values and not the file's bytes, so it still holds after a tool has saved the same content again.
A file of NumPy arrays is written and read without torch.
"""

import hashlib
import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import msgspec
import numpy as np
from isal import isal_zlib

from baselines.card import FORMAT_VERSION, Card
from devkit.errors import DataError, RequestError, needs_extra, reading
from devkit.storage.folder import file_at, names_a_file

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Tensors = dict[str, "Tensor"]
MODEL_FILE = "model.safetensors"
CARD_KEY = "tasnir_a2d2"
_CHECKSUM = "crc32"


class Versioned(msgspec.Struct):
    """The field that the header of every tensor file has."""

    format_version: int


def encode_tensor_file(tensors: Mapping[str, Any], key: str, header: msgspec.Struct) -> bytes:
    """Encode tensors or NumPy arrays as a safetensors file, with the header under `key`."""
    # The values are copied, since safetensors refuses shared memory, as in tied weights.
    save: Any
    plain: dict[str, Any]
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        with needs_extra("onnx"):
            from safetensors.numpy import save
        plain = {name: array.copy() for name, array in tensors.items()}
    else:
        from safetensors.torch import save

        plain = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    fields = json.loads(msgspec.json.encode(header))
    # A second metadata key would make the bytes vary, since safetensors writes keys in any order.
    return bytes(save(plain, {key: json.dumps({**fields, _CHECKSUM: _checksum(fields, plain)})}))


def read_tensor_file(
    file: Path,
    key: str,
    kind: type[T],
    newest: int,
    expected: str,
    framework: Literal["pt", "np"] = "pt",
) -> tuple[T, dict[str, Any]]:
    """Read a tensor file and verify its checksum. Files of release 0.1.0 have none.

    Args:
        file: A file that `encode_tensor_file` made.
        key: The header's key in the metadata.
        kind: The header's type.
        newest: The highest format version that `kind` describes.
        expected: What the file should be, for error messages.
        framework: `pt` for tensors, or `np` for NumPy arrays, which needs no torch.

    Returns:
        The header, and the tensors by name.

    Raises:
        DataError: The file is damaged, is of another kind, or has a later format version.
    """
    with needs_extra("onnx"):
        from safetensors import safe_open

    file_at(file).state()  # refuses a pipe, which safetensors would wait for
    with reading(file, expected), safe_open(file, framework) as opened:
        if (text := (opened.metadata() or {}).get(key)) is None:
            raise DataError(file, f"is not {expected}: it does not say what it holds")
        fields, names = json.loads(text), opened.keys()
        tensors = {name: opened.get_tensor(name) for name in names}
        if _CHECKSUM in fields and fields.pop(_CHECKSUM) != _checksum(fields, tensors):
            raise DataError(file, "is damaged: its content does not match its checksum")
        return decode_header(file, text, kind, newest), tensors


def decode_header(file: Path, text: str, kind: type[T], newest: int) -> T:
    """Decode the JSON header of a file. A format version above `newest` raises `DataError`."""
    # The version is read first, since a later one may have other fields.
    if (version := msgspec.json.decode(text, type=Versioned).format_version) > newest:
        raise DataError(file, f"has the format version {version}. Upgrade tasnir-a2d2")
    return msgspec.json.decode(text, type=kind)


def _checksum(fields: dict[str, Any], tensors: Mapping[str, Any]) -> int:
    """Compute the CRC-32 of a header and its tensors. An array counts as the equal tensor."""
    names = sorted(tensors)
    types = {name: "torch." + str(tensors[name].dtype).removeprefix("torch.") for name in names}
    layout = [(name, types[name], tensors[name].shape) for name in names]
    crc = isal_zlib.crc32(json.dumps([fields, layout], sort_keys=True).encode())
    for name in names:
        crc = isal_zlib.crc32(_bytes_of(tensors[name].reshape(-1)), crc)
    return crc


def _bytes_of(values: Any) -> memoryview:
    if isinstance(values, np.ndarray):
        return values.view(np.uint8).data
    import torch  # NumPy lacks some of its types, such as bfloat16

    return memoryview(values.view(torch.uint8).numpy())


def checkpoint_file(run: str | PathLike[str]) -> Path:
    """Return the path of the model file, given a run's folder or the file itself."""
    path = Path(run).expanduser().absolute()
    file = path / MODEL_FILE if path.is_dir() else path
    if not names_a_file(file):
        raise RequestError(
            f"{file} does not exist. Name the folder that `a2d2 train` wrote, or the file that "
            "`a2d2 export-model` wrote."
        )
    return file


def file_digest(file: Path) -> str:
    """Return the first 16 hexadecimal digits of a file's SHA-256."""
    with reading(file), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def encode_checkpoint(tensors: Mapping[str, "Tensor"], card: Card) -> bytes:
    """Encode the weights of a model, or the state of a run, with their card."""
    return encode_tensor_file(tensors, CARD_KEY, card)


def read_checkpoint(file: Path) -> tuple[Card, Tensors]:
    """Read the card and tensors of a model or a run's state. Damage raises `DataError`."""
    return read_tensor_file(file, CARD_KEY, Card, FORMAT_VERSION, "a checkpoint of `a2d2 train`")
