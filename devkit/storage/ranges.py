"""A stream over anything that can give a range of bytes."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

Fetch = Callable[[int, int], bytes]
"""From a start to a stop, which lies after it and not past the end."""


def stream(size: int, fetch: Fetch, buffer: int = io.DEFAULT_BUFFER_SIZE) -> BinaryIO:
    return io.BufferedReader(_Ranges(size, fetch), buffer)


class _Ranges(io.RawIOBase):
    def __init__(self, size: int, fetch: Fetch) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _take(self, count: int) -> bytes:
        start, stop = self._position, min(self._position + count, self._size)
        content = self._fetch(start, stop) if start < stop else b""
        self._position += len(content)
        return content
