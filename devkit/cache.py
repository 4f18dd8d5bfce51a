"""Files that only save time, in the user's cache folder. They may be deleted at any moment."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from devkit.writing import WriteError, write_file


def cache_path(kind: str, *identity: object) -> Path:
    """`identity` must name the source, its state, and the layout of what is cached."""
    folder = Path(os.environ.get("A2D2_CACHE") or user_cache_path("tasnir-a2d2"))
    return folder / kind / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def store(path: Path, content: bytes) -> None:
    with suppress(WriteError):  # a read-only home only costs time
        write_file(path, content)
