"""`Store`, the interface to a folder, tar or bucket, and `File`, one file in a store.

A2D2 has over a million files, whose names differ mostly in a frame number. `NameSequence` holds
such names as an array of numbers, so that a few hundred objects describe them all.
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
from typing_extensions import override

from devkit.arrays import Array
from devkit.errors import MAX_FILE_BYTES, reading, require_within

SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
_DIGITS = 9
_POWERS = 10 ** np.arange(_DIGITS - 1, -1, -1, dtype=np.int32)
_NUMBERED = re.compile(rf"(.*)_([0-9]{{{_DIGITS}}})(?![0-9])([^_]*)", re.DOTALL)


class Store(ABC):
    """The files of one folder, tar or S3 bucket, which are all read in the same way.

    `Source.open` receives a store. Use `walk` or `has` to find your files, and `open` to read one.
    A path is relative to the store's root and has forward slashes, such as `image_2/000000.png`.
    `str(store)` is the root's path or URL. Threads may share a store, and its pickle is small, so a
    source can keep it and still be sent to worker processes.
    """

    is_remote: ClassVar[bool] = False
    """Whether each access sends a request over the network."""

    @abstractmethod
    def __str__(self) -> str:
        """Return the path or URL of the root, for messages."""

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, list[str]]]:
        """List all files, folder by folder. In a bucket, each folder costs at least one request.

        Names that start with a dot, and system folders such as `__MACOSX`, are left out.

        Yields:
            A folder and the names of the files directly in it, in no fixed order. The folder is
            `""` for the root and otherwise ends in a slash, so `folder + name` is a file's path.

        Raises:
            DataError: A folder cannot be listed.
        """

    @abstractmethod
    def has(self, path: str) -> bool:
        """Check whether a file exists, without reading it.

        Args:
            path: The file's path in the store.

        Returns:
            True for a file, and False for a folder or a path that does not exist.

        Raises:
            DataError: The store cannot be read.
        """

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """Open a file for reading. `File(store, path).read()` reads a whole file in one call.

        Args:
            path: The file's path in the store.

        Returns:
            A seekable binary stream, which the caller closes. It fetches only what is read.

        Raises:
            OSError: The file is missing or unreadable, in a folder or tar.
            DataError: The file is missing or unreadable in a bucket, or the tar has changed.
        """

    @abstractmethod
    def state(self, path: str) -> tuple[int, str]:
        """Get a file's size and version, without reading it. The errors are those of `open`.

        Args:
            path: The file's path in the store.

        Returns:
            The size in bytes, and a text that changes whenever the file's content does.
        """

    @abstractmethod
    def above(self, name: str) -> "File | None":
        """Search the folders above the root for a file, such as a shared calibration.

        Args:
            name: The file's name, without a folder.

        Returns:
            The file in the nearest folder that has one, or None.
        """

    @property
    def broken_links(self) -> tuple[str, ...]:
        """The full paths of the links that cannot be followed. They are known after a `walk`."""
        return ()

    @property
    def damage(self) -> dict[str, str]:
        """The damaged files that hide other files from `walk`, each with its cause."""
        return {}

    def runs(self) -> Iterator["NameSequence | str"]:
        """List the files of `walk`: numbered files as sequences, and the others by path."""
        return (run for folder, names in self.walk() for run in runs_in(folder, names))

    def read(self, path: str, limit: int) -> bytes:
        """Read a whole file, or raise a `DataError` if it has more than `limit` bytes."""
        File(self, path).check_size(limit)
        with self.open(path) as stream:
            return stream.read()


@dataclass(frozen=True)
class File:
    """One file in a store. Its methods raise a `DataError` that names the file if they fail."""

    store: Store
    path: str

    def __str__(self) -> str:
        return f"{self.store}/{self.path}"

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return self.path.rpartition("/")[2]

    def state(self) -> tuple[int, str]:
        """Return the size in bytes, and a text that changes whenever the content does."""
        with reading(self):
            return self.store.state(self.path)

    def check_size(self, limit: int = MAX_FILE_BYTES) -> None:
        """Refuse a file of more than `limit` bytes, a pipe or a device, without opening it."""
        require_within(self, self.state()[0], limit, "bytes")

    def read(self, limit: int = MAX_FILE_BYTES) -> bytes:
        """Read the whole file, unless `check_size` refuses it."""
        with reading(self):
            return self.store.read(self.path, limit)


@dataclass(frozen=True, eq=False)
class NameSequence:
    """A run of files whose paths differ only in a number: `{head}_{9 digits}{suffix}`."""

    head: str
    suffix: str
    numbers: Array

    def paths(self) -> list[str]:
        """Return the path of each file."""
        return [join_name(self.head, number, self.suffix) for number in self.numbers.tolist()]


def join_name(head: str, number: int, suffix: str) -> str:
    """Build the path of a numbered file from the parts that a `NameSequence` holds."""
    return f"{head}_{number:0{_DIGITS}d}{suffix}"


def split_name(path: str) -> tuple[str, int, str] | None:
    """Split a path into head, number and suffix, or return None if it is not numbered."""
    match = _NUMBERED.fullmatch(path)
    return (match[1], int(match[2]), match[3]) if match else None


def is_hidden(name: str) -> bool:
    """Check whether a name is empty, starts with a dot or belongs to a system folder."""
    return name[:1] in ("", ".") or name in SYSTEM_FOLDERS


def runs_in(folder: str, names: list[str]) -> Iterator[NameSequence | str]:
    """Group a folder's numbered files into sequences, and yield the path of each other file."""
    for _, group in groupby(sorted(names, key=len), key=len):
        run = _as_one_sequence(folder, alike := list(group))
        yield from [run] if run else _group_by_pattern(folder, alike)


def _as_one_sequence(folder: str, names: list[str]) -> NameSequence | None:
    """Parse equally long names at once in NumPy, or return None if they are not one sequence."""
    if not ((parts := split_name(names[0])) and (text := "".join(names)).isascii()):
        return None
    head, _, suffix = parts
    first = np.frombuffer(join_name(head, 0, suffix).encode(), np.uint8)
    excess = np.frombuffer(text.encode(), np.uint8).reshape(len(names), -1) - first
    digits = excess[:, len(head) + 1 : len(head) + 1 + _DIGITS].copy()
    if digits.max() > 9 or np.count_nonzero(excess) > np.count_nonzero(digits):
        return None
    return NameSequence(folder + head, suffix, digits @ _POWERS)


def _group_by_pattern(folder: str, names: list[str]) -> Iterator[NameSequence | str]:
    """Parse names one by one. This is the slow path, which A2D2's own folders do not need."""
    patterns = defaultdict(list)
    for name in names:
        if parts := split_name(name):
            patterns[parts[0], parts[2]].append(parts[1])
        else:
            yield folder + name
    for (head, suffix), numbers in patterns.items():
        yield NameSequence(folder + head, suffix, np.array(numbers, np.int32))


def range_stream(
    size: int, fetch: Callable[[int, int], bytes], buffer: int = io.DEFAULT_BUFFER_SIZE
) -> BinaryIO:
    """Make a seekable stream from a function that reads ranges of bytes.

    Args:
        size: The length of the stream in bytes.
        fetch: It is called with `0 <= start < stop <= size`, and returns those bytes.
        buffer: The number of bytes that a small read fetches.

    Returns:
        A buffered binary stream.
    """
    return io.BufferedReader(_RangeReader(size, fetch), buffer)


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("the position is before the start of the file")
        self._position = position
        return position

    @override
    def readall(self) -> bytes:
        return self._take(self._size)

    @override
    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _take(self, count: int) -> bytes:
        start, stop = self._position, min(self._position + count, self._size)
        content = self._fetch(start, stop) if start < stop else b""
        self._position += len(content)
        return content
