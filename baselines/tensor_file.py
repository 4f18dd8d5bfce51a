"""safetensors files whose metadata holds a JSON header with a version and a checksum.

safetensors has no checksum of its own. This one covers the values and not the file's bytes, so it
still holds after a tool has saved the same content again. The tensors are NumPy's or PyTorch's,
and this module needs no torch.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
from isal import isal_zlib
from safetensors import safe_open

from devkit.errors import DataError, reading
from devkit.storage.folder import file_at

T = TypeVar("T")
_CHECKSUM = "crc32"


class Versioned(msgspec.Struct):
    """The field that the header of every tensor file has."""

    format_version: int


def encode_tensor_file(
    tensors: dict[str, Any], key: str, header: msgspec.Struct, save: Callable[..., bytes]
) -> bytes:
    """Encode contiguous tensors with safetensors' `save`, and put the header under `key`."""
    fields = json.loads(msgspec.json.encode(header))
    # A second metadata key would make the bytes vary, since safetensors writes keys in any order.
    return save(tensors, {key: json.dumps({**fields, _CHECKSUM: _checksum(fields, tensors)})})


def read_tensor_file(
    file: Path, key: str, kind: type[T], newest: int, expected: str, framework: Literal["np", "pt"]
) -> tuple[T, dict[str, Any]]:
    """Read a tensor file and verify its checksum. Files of release 0.1.0 have none.

    Args:
        file: A file that `encode_tensor_file` made.
        key: The header's key in the metadata.
        kind: The header's type.
        newest: The highest format version that `kind` describes.
        expected: What the file should be, for error messages.
        framework: `np` for NumPy arrays, or `pt` for PyTorch tensors.

    Returns:
        The header, and the tensors by name.

    Raises:
        DataError: The file is damaged, is of another kind, or has a later format version.
    """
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
    """Decode a file's JSON header, or raise `DataError` if its version is above `newest`."""
    # The version is read first, since a later one may have other fields.
    if (version := msgspec.json.decode(text, type=Versioned).format_version) > newest:
        raise DataError(file, f"has the format version {version}. Upgrade tasnir-a2d2")
    return msgspec.json.decode(text, type=kind)


def _checksum(fields: dict[str, Any], tensors: Mapping[str, Any]) -> int:
    names = sorted(tensors)
    layout = [(name, _type_name(tensors[name]), tensors[name].shape) for name in names]
    crc = isal_zlib.crc32(json.dumps([fields, layout], sort_keys=True).encode())
    for name in names:
        crc = isal_zlib.crc32(_raw_bytes(tensors[name].reshape(-1)), crc)
    return crc


def _type_name(tensor: Any) -> str:
    """Name the element type as PyTorch does, so that the checksum is the same in both libraries."""
    return f"torch.{str(tensor.dtype).removeprefix('torch.')}"


def _raw_bytes(flat: Any) -> memoryview:
    if isinstance(flat, np.ndarray):
        return flat.view(np.uint8).data
    import torch  # NumPy has no bfloat16, so the bytes are taken first

    return memoryview(flat.view(torch.uint8).numpy())
