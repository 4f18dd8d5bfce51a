"""The disk cache, in the user's cache folder. Its files may be deleted at any moment.

Each file ends with a CRC-32 of its name and its content, so that a damaged one is never used.
"""

import hashlib
import mmap
import os
from contextlib import suppress
from pathlib import Path

from isal import isal_zlib
from platformdirs import user_cache_path

from devkit.writing import WriteError, atomic

_CHECKSUM_BYTES = 4


def cache_path(kind: str, *identity: object) -> Path:
    """Return a cache file's path. `identity` must cover the input, its version and the format."""
    folder = Path(os.environ.get("A2D2_CACHE") or user_cache_path("tasnir-a2d2"))
    return folder / kind / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def store(path: Path, content: bytes) -> None:
    """Write `content` to the cache, or do nothing if the cache folder cannot be written."""
    with suppress(WriteError), atomic(path) as temporary:
        temporary.touch(0o600)  # it may hold images or positions that others must not read
        with temporary.open("wb") as stream:
            stream.writelines([content, _checksum(path, content)])


def load(path: Path) -> memoryview | None:
    """Map the cached content into memory, or return None if it is missing or damaged."""
    try:
        with path.open("rb") as stream:
            stored = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    crc = isal_zlib.crc32(content, isal_zlib.crc32(path.name.encode()))
    return crc.to_bytes(_CHECKSUM_BYTES, "little")
