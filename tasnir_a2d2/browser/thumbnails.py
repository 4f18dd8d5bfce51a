"""The disk cache of thumbnails, which deletes the least recently used ones to keep its bound."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from devkit.storage import cache

MAX_BYTES = 500_000_000
_KIND = "thumbnails"
_STEPS = 20  # the folder is measured again after each twentieth of the bound is written


class ThumbnailCache:
    """Thumbnails of all data sets, in one folder of at most `max_bytes`."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._room = 0  # the bytes that may be written before the folder is measured again
        self._lock = threading.Lock()

    def get(self, identity: object, draw: Callable[[], bytes]) -> bytes:
        """Return a thumbnail, and draw it first if none with this identity is stored."""
        path = cache.cache_path(_KIND, identity)
        if (stored := cache.load(path)) is not None:
            with suppress(OSError):
                os.utime(path)
            return bytes(stored)
        content = draw()
        _make_private(path.parent)
        with self._lock:
            if self._room < len(content):
                self._room = self._max_bytes // _STEPS
                # A second step is left free, for checksums and for another running server.
                _shrink(path.parent, self._max_bytes - 2 * self._room)
            self._room -= len(content)
        cache.store(path, content)
        return content


def _make_private(folder: Path) -> None:
    """Create the folder for this user alone, since others may have no right to see the frames."""
    with suppress(OSError):  # the cache then cannot be written either
        folder.mkdir(0o700, parents=True, exist_ok=True)


def _shrink(folder: Path, max_bytes: int) -> None:
    """Delete the oldest files of a folder until the others fit into `max_bytes`."""
    files = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # another server may have deleted it
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (max_bytes := max_bytes - size) < 0:
            with suppress(OSError):
                Path(path).unlink()
