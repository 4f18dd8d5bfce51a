"""What a reader may ask of a place that holds files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

from devkit.errors import reading
from devkit.limits import MAX_FILE_BYTES, require_within
from devkit.storage.names import Run, runs_in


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

    def runs(self) -> Iterator[Run | str]:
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
