"""JSON and TOML files, parsed into typed values."""

import json
import re
import tomllib
from typing import Annotated, Any, TypeVar

import msgspec

T = TypeVar("T")
Finite = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]
Vector = tuple[Finite, Finite, Finite]

BACKSLASH_HINT = "In double quotes, a backslash starts an escape sequence. Write paths with /"
_TOML_HINTS = {
    r"[\u2018-\u201f\u00ab\u00bb]": 'Replace the typographic quotes with straight ones (")',
    r"\u00a0": "Replace the non-breaking spaces with plain ones",
    r'"[^"]*\\': BACKSLASH_HINT,
}
"""Advice for an invalid line of TOML, by a regular expression that finds the likely mistake."""


def parse_json(content: bytes, kind: type[T]) -> T:
    """Parse a small JSON file, in whichever Unicode form an editor saved it."""
    return msgspec.convert(json.loads(content), kind, strict=False)


def decode_text(content: bytes) -> str:
    """Decode UTF-8, without the byte order mark that some Windows editors add."""
    return content.decode("utf-8-sig")


def parse_toml(content: bytes, kind: type[T]) -> T:
    """Parse a TOML file, and convert it to the type `kind`."""
    return msgspec.convert(parse_toml_table(decode_text(content)), kind)


def parse_toml_table(text: str) -> dict[str, Any]:
    """Parse TOML, or raise a `ValueError` that gives the line and the cause of a syntax error."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lines = text.rstrip().split("\n")
        cause = str(error).replace("at end of document", f"at line {len(lines)}, the last one")
        number = min(int(re.findall(r"at line (\d+)", cause)[-1]), len(lines))
        hints = [hint for sign, hint in _TOML_HINTS.items() if re.search(sign, lines[number - 1])]
        raise ValueError(". ".join([cause, *hints])) from error
