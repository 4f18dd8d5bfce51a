"""An uncompressed tar as a store, which is read without unpacking it.

One pass over the tar's headers finds where each file lies. The result, a `TarIndex`, is kept in the
disk cache, so that later runs and worker processes do not repeat the pass.
"""

import errno
import json
import os
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO, FileIO
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from typing_extensions import override

from devkit.arrays import Ints
from devkit.errors import DataError, reading, require_within
from devkit.reporting import progress_bar
from devkit.storage import cache
from devkit.storage.folder import Folder
from devkit.storage.store import (
    File,
    NameSequence,
    Store,
    is_hidden,
    range_stream,
    runs_in,
    split_name,
)

_Spans = dict[str, tuple[int, int]]
"""For each path, the offset of the file's content in the tar, and its size in bytes."""

_MAX_LINK_STEPS = 8
_MAX_PADDING = 4 << 20
_MEGABYTE = 1_000_000
_FIRST_FILES = 50
_CACHE_FORMAT = 3


@dataclass(frozen=True)
class Tar(Store):
    """A store of the files in a tar. Each read reopens it, so threads share no file position."""

    path: Path
    size: int
    changed_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        """Make the store for the tar at a path. Its headers are read on first use."""
        with reading(path):
            status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    @cached_property
    def _index(self) -> "TarIndex":
        with reading(self.path):
            self._require_unchanged(self.path.stat())
        identity = str(self.path.resolve()), self.size, self.changed_ns, _CACHE_FORMAT
        if cached := cache.load(file := cache.cache_path("tars", *identity)):
            return _deserialize(cached)
        index = TarIndex.of(*_scan(self.path, self.size))
        cache.store(file, _serialize(index))
        return index

    def __reduce__(self) -> tuple[object, ...]:
        return Tar, (self.path, self.size, self.changed_ns)  # a worker loads the cached index

    def __str__(self) -> str:
        return f"{self.path}/{self._index.top}".removesuffix("/")

    @property
    @override
    def broken_links(self) -> tuple[str, ...]:
        # Sparse files and devices count too, since they cannot be read in place either.
        return tuple(f"{self.path}/{name}" for name in self._index.broken_links)

    @property
    @override
    def damage(self) -> dict[str, str]:
        return {str(self.path): self._index.damage} if self._index.damage else {}

    @override
    def runs(self) -> Iterator[NameSequence | str]:
        return self._index.runs()

    @override
    def walk(self) -> Iterator[tuple[str, list[str]]]:
        groups = ([run] if isinstance(run, str) else run.paths() for run in self.runs())
        yield from _by_folder(path for group in groups for path in group)

    @override
    def has(self, path: str) -> bool:
        return self._index.find(path) is not None

    @override
    def open(self, path: str) -> BinaryIO:
        offset, size = self._span(path)
        return range_stream(
            size, lambda start, stop: self._read_range(offset + start, stop - start)
        )

    @override
    def read(self, path: str, limit: int) -> bytes:
        offset, size = self._span(path)
        require_within(File(self, path), size, limit, "bytes")
        return self._read_range(offset, size)

    @override
    def state(self, path: str) -> tuple[int, str]:
        offset, size = self._span(path)
        return size, f"{self.changed_ns}+{offset}"

    @override
    def above(self, name: str) -> File | None:
        return Folder(self.path).above(name)

    def _span(self, path: str) -> tuple[int, int]:
        if (span := self._index.find(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file in the tar")
        return span

    def _read_range(self, offset: int, count: int) -> bytes:
        with FileIO(self.path) as stream:  # a buffer would only add calls
            self._require_unchanged(os.fstat(stream.fileno()))
            stream.seek(offset)
            content = stream.read(count)
            while len(content) < count and (more := stream.read(count - len(content))):
                content += more
            return content

    def _require_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self.changed_ns):
            cause = "has changed since it was opened. Let its download finish, and open it again"
            raise DataError(self.path, cause)


def is_unpacked(path: Path) -> bool:
    """Check whether a tar's first files lie beside it, or in a folder that is named after it."""
    with suppress(tarfile.TarError, OSError), tarfile.open(path, "r:") as archive:
        names = (_normalize(member.name) for member in archive if member.isfile())
        first = list(islice(filter(_is_visible, names), _FIRST_FILES))
        folders = path.parent, path.with_suffix("")
        return bool(first) and any(all((f / name).is_file() for name in first) for f in folders)
    return False


@dataclass(frozen=True, eq=False)
class TarIndex:
    """The position of each file in a tar. Numbered files are held in arrays, to save memory."""

    top: str
    """The folder that holds everything else, if there is one. Paths start inside it."""
    numbered: dict[tuple[str, str], tuple[int, int]]
    """For the head and suffix of each `NameSequence`, its start and stop row in the arrays."""
    numbers: Ints
    """(N,) file numbers, which ascend within each sequence."""
    spans: Ints
    """(N, 2) offset and size of each numbered file, in bytes."""
    others: _Spans
    """The files that are not numbered."""
    damage: str | None
    """A message, if the tar is cut off."""
    broken_links: list[str]

    @classmethod
    def of(cls, spans: _Spans, damage: str | None, broken_links: list[str]) -> Self:
        """Build the index from the results of `_scan`."""
        tops = {name.partition("/")[0] for name in spans}
        top = f"{tops.pop()}/" if len(tops) == 1 and tops.isdisjoint(spans) else ""
        numbered, others, rows = {}, {}, 0
        numbers, columns = [np.empty(0, np.int64)], [np.empty((0, 2), np.int64)]
        for folder, names in _by_folder(name.removeprefix(top) for name in sorted(spans)):
            for run in runs_in(folder, names):
                if isinstance(run, str):
                    others[run] = spans[top + run]
                    continue
                numbered[run.head, run.suffix] = rows, (rows := rows + len(run.numbers))
                numbers.append(run.numbers)
                columns.append(np.array([spans[top + path] for path in run.paths()]))
        arrays = np.concatenate(numbers), np.concatenate(columns)
        return cls(top, numbered, *arrays, others, damage, broken_links)

    def runs(self) -> Iterator[NameSequence | str]:
        """List the numbered files as sequences, and each other file by its path."""
        for (head, suffix), (start, stop) in self.numbered.items():
            yield NameSequence(head, suffix, self.numbers[start:stop].astype(np.int32))
        yield from self.others

    def find(self, path: str) -> tuple[int, int] | None:
        """Return a file's offset and size in bytes, or None if the tar has no such file."""
        if path in self.others:
            return self.others[path]
        head, number, suffix = split_name(path) or ("", -1, "")
        first, end = self.numbered.get((head, suffix), (0, 0))
        row = first + int(self.numbers[first:end].searchsorted(number))
        if row == end or self.numbers.item(row) != number:
            return None
        return self.spans.item(row, 0), self.spans.item(row, 1)


def _by_folder(paths: Iterable[str]) -> list[tuple[str, list[str]]]:
    folders = defaultdict(list)
    for path in paths:
        folder, slash, name = path.rpartition("/")
        folders[folder + slash].append(name)
    return sorted(folders.items(), key=lambda item: item[0].split("/"))


def _serialize(index: TarIndex) -> bytes:
    runs = list(index.numbered.items())
    text = json.dumps([index.top, runs, index.others, index.damage, index.broken_links])
    content = BytesIO()
    np.savez(content, text=np.bytes_(text), numbers=index.numbers, spans=index.spans)
    return content.getvalue()


def _deserialize(content: memoryview) -> TarIndex:
    with np.load(BytesIO(content)) as arrays:
        top, runs, others, *faults = json.loads(arrays["text"].item())
        numbered = {tuple(pattern): tuple(rows) for pattern, rows in runs}
        return TarIndex(top, numbered, arrays["numbers"], arrays["spans"], others, *faults)


def _scan(path: Path, size: int) -> tuple[_Spans, str | None, list[str]]:
    """List a tar's whole, visible files. Of two with the same name, the later wins.

    Returns:
        The files, a message if the tar is cut off, and the links that lead to no file.
    """
    spans: _Spans = {}
    links: dict[str, str | None] = {}
    with reading(path, "a tar"), path.open("rb") as stream, _open_archive(stream, path) as archive:
        end, name = 0, ""
        for member in _members(archive, stream, path.name, size):
            name, end = _normalize(member.name), archive.offset
            spans.pop(name, None)
            links.pop(name, None)
            if member.islnk() and (target := _normalize(member.linkname)) in spans:
                spans[name] = spans[target]
            elif member.isreg() and not member.issparse():
                if member.offset_data + member.size <= size:
                    spans[name] = member.offset_data, member.size
            elif not member.isdir():
                links[name] = _link_target(name, member)
        stream.seek(min(end, size))
        if len(rest := stream.read(_MAX_PADDING)) == _MAX_PADDING:
            spans.pop(name, None)  # a download that reserved its space may have stopped inside it
        broken_links = _resolve_links(links, spans)
    visible = {name: span for name, span in spans.items() if _is_visible(name)}
    return visible, _describe_damage(rest, min(end, size)), broken_links


def _open_archive(stream: BinaryIO, path: Path) -> tarfile.TarFile:
    try:
        return tarfile.TarFile(fileobj=stream, encoding="utf-8")
    except tarfile.ReadError as error:
        raise DataError(path, f"is not a tar, or is cut off at its start ({error})") from error


def _members(
    archive: tarfile.TarFile, stream: BinaryIO, name: str, size: int
) -> Iterator[tarfile.TarInfo]:
    title, done = f"Indexing {name} (MB, only once)", 0
    with progress_bar(title, size // _MEGABYTE) as advance, suppress(tarfile.ReadError):
        # The loop ends at a bad header, which `_describe_damage` then reports.
        while member := archive.next() or _first_of_next_tar(archive, stream):
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            yield member
            if steps := member.offset // _MEGABYTE - done:
                advance(steps)
                done += steps
        advance(size // _MEGABYTE - done)


def _first_of_next_tar(archive: tarfile.TarFile, stream: BinaryIO) -> tarfile.TarInfo | None:
    """Read on after the closing zeros, where another tar follows if they were joined by `cat`."""
    stream.seek(archive.offset)
    rest = stream.read(_MAX_PADDING)
    blocks = (len(rest) - len(rest.lstrip(b"\0"))) // tarfile.BLOCKSIZE
    if blocks < 2 or blocks * tarfile.BLOCKSIZE == len(rest):
        return None
    archive.offset += blocks * tarfile.BLOCKSIZE
    return archive.next()


def _describe_damage(rest: bytes, end: int) -> str | None:
    """Describe a tar's damage, or return None if `rest`, after its last member, is only padding."""
    if tarfile.BLOCKSIZE <= len(rest) < _MAX_PADDING and not rest.strip(b"\0"):
        return None
    cause = "is cut off" if len(rest) < _MAX_PADDING else "is cut off or damaged"
    return (
        f"{cause} at byte {end:,}. The whole files before that are read; "
        "finish its download, or download it again, to get the rest"
    )


def _link_target(name: str, member: tarfile.TarInfo) -> str | None:
    if member.issym() and not member.linkname.startswith("/"):
        return posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
    return _normalize(member.linkname) if member.islnk() else None


def _resolve_links(links: dict[str, str | None], spans: _Spans) -> list[str]:
    """Give each link the span of its file, and return the links that have none."""
    for _ in range(_MAX_LINK_STEPS):
        spans.update({name: spans[target] for name, target in links.items() if target in spans})
    return [name for name in links if name not in spans and _is_visible(name)]


def _normalize(name: str) -> str:
    """Normalise a member's name, and remove a leading `./`, `../` or `/`."""
    return posixpath.normpath("/" + name.lstrip("/"))[1:]


def _is_visible(name: str) -> bool:
    return not any(map(is_hidden, name.split("/")))
