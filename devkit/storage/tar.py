"""An uncompressed tar, read in place."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import BinaryIO, Self

from devkit.errors import DataError, reading
from devkit.limits import require_within
from devkit.storage import ranges
from devkit.storage.folder import Folder
from devkit.storage.names import Run
from devkit.storage.store import File, Store
from devkit.storage.tar_table import Table, by_folder, table_of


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

    def runs(self) -> Iterator[Run | str]:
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
