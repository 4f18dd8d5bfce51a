"""An uncompressed tar, read in place.

One pass over a tar's headers.

Where each file lies in a tar, in the form that is cached.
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

from devkit.arrays import Ints
from devkit.errors import DataError, reading, require_within
from devkit.reporting import progress_bar
from devkit.storage import cache
from devkit.storage import store as ranges
from devkit.storage.folder import Folder
from devkit.storage.store import File, NameSequence, Store, is_hidden, runs_in, split

Spans = dict[str, tuple[int, int]]
"""By path, where a file's content starts in the tar, and its size."""

_MOST_LINK_STEPS = 8
_MOST_PADDING = 4 << 20
_MEGABYTE = 1_000_000
_FIRST_FILES = 50


def scan(path: Path, size: int) -> tuple[Spans, str | None, list[str]]:
    """List a tar's whole, visible files. Of two with the same name, the later wins.

    Returns:
        The files, a message if the tar is cut off, and the links that lead to no file.
    """
    spans: Spans = {}
    links: dict[str, str | None] = {}
    with reading(path, "a tar"), path.open("rb") as stream, _opened(stream, path) as archive:
        end, name = 0, ""
        for member in _members(archive, stream, path.name, size):
            name, end = _normal(member.name), archive.offset
            spans.pop(name, None)
            links.pop(name, None)
            if member.islnk() and (target := _normal(member.linkname)) in spans:
                spans[name] = spans[target]
            elif member.isreg() and not member.issparse():
                if member.offset_data + member.size <= size:
                    spans[name] = member.offset_data, member.size
            elif not member.isdir():
                links[name] = _target(name, member)
        stream.seek(min(end, size))
        if len(rest := stream.read(_MOST_PADDING)) == _MOST_PADDING:
            spans.pop(name, None)  # a download that reserved its space may have stopped inside it
        lost_links = _follow(links, spans)
    visible = {name: span for name, span in spans.items() if _is_visible(name)}
    return visible, _bad_end(rest, min(end, size)), lost_links


def is_unpacked(path: Path) -> bool:
    """Whether the tar's first files lie beside it, or in a folder that is named after it."""
    with suppress(tarfile.TarError, OSError), tarfile.open(path, "r:") as archive:
        names = (_normal(member.name) for member in archive if member.isfile())
        first = list(islice(filter(_is_visible, names), _FIRST_FILES))
        folders = path.parent, path.with_suffix("")
        return bool(first) and any(all((f / name).is_file() for name in first) for f in folders)
    return False


def _opened(stream: BinaryIO, path: Path) -> tarfile.TarFile:
    try:
        return tarfile.TarFile(fileobj=stream, encoding="utf-8")
    except tarfile.ReadError as error:
        raise DataError(path, f"is no tar, or cut off at its start ({error})") from error


def _members(
    archive: tarfile.TarFile, stream: BinaryIO, name: str, size: int
) -> Iterator[tarfile.TarInfo]:
    title, done = f"Indexing {name} once, in MB", 0
    with progress_bar(title, size // _MEGABYTE) as advance, suppress(tarfile.ReadError):
        # It stops at a bad header, which `_bad_end` tells.
        while member := archive.next() or _first_of_next_tar(archive, stream):
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            yield member
            if steps := member.offset // _MEGABYTE - done:
                advance(steps)
                done += steps
        advance(size // _MEGABYTE - done)


def _first_of_next_tar(archive: tarfile.TarFile, stream: BinaryIO) -> tarfile.TarInfo | None:
    """Go on after the closing zeros, since tars that were joined with `cat` follow each other."""
    stream.seek(archive.offset)
    rest = stream.read(_MOST_PADDING)
    blocks = (len(rest) - len(rest.lstrip(b"\0"))) // tarfile.BLOCKSIZE
    if blocks < 2 or blocks * tarfile.BLOCKSIZE == len(rest):
        return None
    archive.offset += blocks * tarfile.BLOCKSIZE
    return archive.next()


def _bad_end(rest: bytes, end: int) -> str | None:
    """`rest` follows the last member. A whole tar has some zeros there, and nothing else."""
    if tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING and not rest.strip(b"\0"):
        return None
    cause = "is cut off" if len(rest) < _MOST_PADDING else "is cut off or damaged"
    return (
        f"{cause} at byte {end:,}. The whole files before that are read; "
        "finish its download, or download it again, to get the rest"
    )


def _target(name: str, member: tarfile.TarInfo) -> str | None:
    if member.issym() and not member.linkname.startswith("/"):
        return posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
    return _normal(member.linkname) if member.islnk() else None


def _follow(links: dict[str, str | None], spans: Spans) -> list[str]:
    """Give each link the span of its file, and return the links that have none."""
    for _ in range(_MOST_LINK_STEPS):
        spans.update({name: spans[target] for name, target in links.items() if target in spans})
    return [name for name in links if name not in spans and _is_visible(name)]


def _normal(name: str) -> str:
    """Without `./`, `../` or `/` in front."""
    return posixpath.normpath("/" + name.lstrip("/"))[1:]


def _is_visible(name: str) -> bool:
    return not any(map(is_hidden, name.split("/")))


_LAYOUT = 3


@dataclass(frozen=True, eq=False)
class Table:
    top: str
    """The folder that holds everything else, if there is one. Paths start inside it."""
    numbered: dict[tuple[str, str], tuple[int, int]]
    """By head and suffix, the first and the end row of a run."""
    numbers: Ints
    """Ascending within a run."""
    spans: Ints
    """(N, 2) start and size."""
    others: Spans
    cut: str | None
    """A message, if the tar is cut off."""
    lost_links: list[str]

    @classmethod
    def of(cls, spans: Spans, cut: str | None, lost_links: list[str]) -> Self:
        tops = {name.partition("/")[0] for name in spans}
        top = f"{tops.pop()}/" if len(tops) == 1 and tops.isdisjoint(spans) else ""
        numbered, others, rows = {}, {}, 0
        numbers, columns = [np.empty(0, np.int64)], [np.empty((0, 2), np.int64)]
        for folder, names in by_folder(name.removeprefix(top) for name in sorted(spans)):
            for run in runs_in(folder, names):
                if isinstance(run, str):
                    others[run] = spans[top + run]
                    continue
                numbered[run.head, run.suffix] = rows, (rows := rows + len(run.numbers))
                numbers.append(run.numbers)
                columns.append(np.array([spans[top + path] for path in run.paths()]))
        arrays = np.concatenate(numbers), np.concatenate(columns)
        return cls(top, numbered, *arrays, others, cut, lost_links)

    def runs(self) -> Iterator[NameSequence | str]:
        for (head, suffix), (start, stop) in self.numbered.items():
            yield NameSequence(head, suffix, self.numbers[start:stop].astype(np.int32))
        yield from self.others

    def find(self, path: str) -> tuple[int, int] | None:
        if path in self.others:
            return self.others[path]
        head, number, suffix = split(path) or ("", -1, "")
        first, end = self.numbered.get((head, suffix), (0, 0))
        row = first + int(self.numbers[first:end].searchsorted(number))
        if row == end or self.numbers.item(row) != number:
            return None
        return self.spans.item(row, 0), self.spans.item(row, 1)


def table_of(path: Path, size: int, changed_ns: int) -> Table:
    file = cache.cache_path("tars", str(path.resolve()), size, changed_ns, _LAYOUT)
    if cached := cache.load(file):
        return _loaded(cached)
    table = Table.of(*scan(path, size))
    cache.store(file, _saved(table))
    return table


def by_folder(paths: Iterable[str]) -> list[tuple[str, list[str]]]:
    folders = defaultdict(list)
    for path in paths:
        folder, slash, name = path.rpartition("/")
        folders[folder + slash].append(name)
    return sorted(folders.items(), key=lambda item: item[0].split("/"))


def _saved(table: Table) -> bytes:
    runs = list(table.numbered.items())
    text = json.dumps([table.top, runs, table.others, table.cut, table.lost_links])
    content = BytesIO()
    np.savez(content, text=np.bytes_(text), numbers=table.numbers, spans=table.spans)
    return content.getvalue()


def _loaded(content: memoryview) -> Table:
    with np.load(BytesIO(content)) as arrays:
        top, runs, others, *faults = json.loads(arrays["text"].item())
        numbered = {tuple(pattern): tuple(rows) for pattern, rows in runs}
        return Table(top, numbered, arrays["numbers"], arrays["spans"], others, *faults)


@dataclass(frozen=True)
class Tar(Store):
    """Each read opens the tar anew, so threads and workers share no file position."""

    path: Path
    size: int
    changed_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        with reading(path):
            status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    @cached_property
    def _table(self) -> Table:
        with reading(self.path):
            self._require_unchanged(self.path.stat())
        return table_of(self.path, self.size, self.changed_ns)

    def __reduce__(self) -> tuple[object, ...]:
        return Tar, (self.path, self.size, self.changed_ns)  # a worker loads the cached table

    def __str__(self) -> str:
        return f"{self.path}/{self._table.top}".removesuffix("/")

    @property
    def broken_links(self) -> tuple[str, ...]:
        """Sparse files and devices count too, since they cannot be read in place either."""
        return tuple(f"{self.path}/{name}" for name in self._table.lost_links)

    @property
    def damage(self) -> dict[str, str]:
        return {str(self.path): self._table.cut} if self._table.cut else {}

    def runs(self) -> Iterator[NameSequence | str]:
        return self._table.runs()

    def walk(self) -> Iterator[tuple[str, list[str]]]:
        groups = ([run] if isinstance(run, str) else run.paths() for run in self.runs())
        yield from by_folder(path for group in groups for path in group)

    def has(self, path: str) -> bool:
        return self._table.find(path) is not None

    def open(self, path: str) -> BinaryIO:
        offset, size = self._span(path)
        return ranges.stream(size, lambda start, stop: self._bytes(offset + start, stop - start))

    def read(self, path: str, limit: int) -> bytes:
        offset, size = self._span(path)
        require_within(File(self, path), size, limit, "bytes")
        return self._bytes(offset, size)

    def state(self, path: str) -> tuple[int, str]:
        offset, size = self._span(path)
        return size, f"{self.changed_ns}+{offset}"

    def above(self, name: str) -> File | None:
        return Folder(self.path).above(name)

    def _span(self, path: str) -> tuple[int, int]:
        if (span := self._table.find(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file in the tar")
        return span

    def _bytes(self, offset: int, count: int) -> bytes:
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
