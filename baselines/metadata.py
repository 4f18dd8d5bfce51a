"""The JSON header of our safetensors files."""

from pathlib import Path
from typing import TypeVar

import msgspec
from safetensors import safe_open

from devkit.errors import DataError, reading

T = TypeVar("T")


class Versioned(msgspec.Struct):
    format_version: int


def read_header(file: Path, key: str, kind: type[T], newest: int, expected: str) -> T:
    """The version is read first, since a later one may have other fields."""
    with reading(file, expected), safe_open(file, "pt") as opened:
        if (text := (opened.metadata() or {}).get(key)) is None:
            raise DataError(file, f"is not {expected}: it does not say what it holds")
        if (version := msgspec.json.decode(text, type=Versioned).format_version) > newest:
            raise DataError(file, f"has the format version {version}. Upgrade tasnir-a2d2")
        return msgspec.json.decode(text, type=kind)
