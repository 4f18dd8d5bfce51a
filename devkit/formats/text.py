"""JSON and TOML files, parsed into typed values."""

import json
import tomllib
from typing import Annotated, TypeVar

import msgspec

T = TypeVar("T")
Finite = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]
Vector = tuple[Finite, Finite, Finite]


def parse_json(content: bytes, kind: type[T]) -> T:
    """Parse a small JSON file, in whichever Unicode form an editor saved it."""
    return msgspec.convert(json.loads(content), kind, strict=False)


def decode_text(content: bytes) -> str:
    return content.decode("utf-8-sig")


def parse_toml(content: bytes, kind: type[T]) -> T:
    return msgspec.convert(tomllib.loads(decode_text(content)), kind)
