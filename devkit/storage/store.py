"""What a reader may ask of a place that holds files.

File names in columns. A million names are a few hundred runs of numbers.

A stream over anything that can give a range of bytes.
"""

import io
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, BinaryIO, ClassVar

import numpy as np

from devkit.arrays import Array
from devkit.errors import MAX_FILE_BYTES, reading, require_within

SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
_DIGITS = 9
_POWERS = 10 ** np.arange(_DIGITS - 1, -1, -1, dtype=np.int32)
_NUMBERED = re.compile(rf"(.*)_([0-9]{{{_DIGITS}}})(?![0-9])([^_]*)", re.DOTALL)


@dataclass(frozen=True, eq=False)
class NameSequence:
    """Files whose paths differ only in a number: `{head}_{9 digits}{suffix}`."""

    head: str
    suffix: str
    numbers: Array

    def paths(self) -> list[str]:
        return [joined(self.head, number, self.suffix) for number in self.numbers.tolist()]


def joined(head: str, number: int, suffix: str) -> str:
    return f"{head}_{number:0{_DIGITS}d}{suffix}"


def split(path: str) -> tuple[str, int, str] | None:
    """The inverse of `joined`."""
    match = _NUMBERED.fullmatch(path)
    return (match[1], int(match[2]), match[3]) if match else None


def is_hidden(name: str) -> bool:
    """Such as the `._` twins that macOS makes."""
    return name[:1] in ("", ".") or name in SYSTEM_FOLDERS


def runs_in(folder: str, names: list[str]) -> Iterator[NameSequence | str]:
    """Every name once: in a run if it is numbered, and else as its path."""
    for _, group in groupby(sorted(names, key=len), key=len):
        run = _as_one_run(folder, alike := list(group))
        yield from [run] if run else _one_by_one(folder, alike)


def _as_one_run(folder: str, names: list[str]) -> NameSequence | None:
    """In A2D2's folders, equally long names are one run. That takes no Python step a name."""
    if not ((parts := split(names[0])) and (text := "".join(names)).isascii()):
        return None
    head, _, suffix = parts
    first = np.frombuffer(joined(head, 0, suffix).encode(), np.uint8)
    excess = np.frombuffer(text.encode(), np.uint8).reshape(len(names), -1) - first
    digits = excess[:, len(head) + 1 : len(head) + 1 + _DIGITS].copy()
    if digits.max() > 9 or np.count_nonzero(excess) > np.count_nonzero(digits):
        return None
    return NameSequence(folder + head, suffix, digits @ _POWERS)


def _one_by_one(folder: str, names: list[str]) -> Iterator[NameSequence | str]:
    patterns = defaultdict(list)
    for name in names:
        if parts := split(name):
            patterns[parts[0], parts[2]].append(parts[1])
        else:
            yield folder + name
    for (head, suffix), numbers in patterns.items():
        yield NameSequence(folder + head, suffix, np.array(numbers, np.int32))


class Store(ABC):
    """Files under one root, by relative paths with forward slashes. Stores pickle small."""

    is_remote: ClassVar[bool] = False
    """Whether each access is a request over the network."""

    @abstractmethod
    def __str__(self) -> str:
        """The root, as messages name it."""

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, list[str]]]:
        """Each folder ("" or ending in a slash) with its file names. Hidden ones are left out."""

    @abstractmethod
    def has(self, path: str) -> bool: ...

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """The file as a seekable stream."""

    @abstractmethod
    def state(self, path: str) -> tuple[int, str]:
        """The file's size, and a text that changes when its content does."""

    @abstractmethod
    def above(self, name: str) -> "File | None":
        """A file of this name in the folders that hold the root, nearest first."""

    @property
    def broken_links(self) -> tuple[str, ...]:
        """The full paths of links that cannot be followed. They are known after a `walk`."""
        return ()

    @property
    def damage(self) -> dict[str, str]:
        """The cause by file, for damage that hides other files from `walk`."""
        return {}

    def runs(self) -> Iterator[NameSequence | str]:
        """The files of `walk`: the numbered ones in runs, and the others by path."""
        return (run for folder, names in self.walk() for run in runs_in(folder, names))

    def read(self, path: str, limit: int) -> bytes:
        File(self, path).check_size(limit)
        with self.open(path) as stream:
            return stream.read()


@dataclass(frozen=True)
class File:
    store: Store
    path: str

    def __str__(self) -> str:
        return f"{self.store}/{self.path}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def state(self) -> tuple[int, str]:
        with reading(self):
            return self.store.state(self.path)

    def check_size(self, limit: int = MAX_FILE_BYTES) -> None:
        """Refuse a file of more than `limit` bytes, a pipe or a device, without opening it."""
        require_within(self, self.state()[0], limit, "bytes")

    def read(self, limit: int = MAX_FILE_BYTES) -> bytes:
        """Read the whole file, unless `check_size` refuses it."""
        with reading(self):
            return self.store.read(self.path, limit)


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
