"""A folder on disk as a store, and single files on disk."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from typing_extensions import override

from devkit.errors import DataError, reading
from devkit.storage.store import SYSTEM_FOLDERS, File, Store

_LEVELS_ABOVE = 5  # from a camera's folder up to the top of a download


@dataclass(frozen=True)
class Folder(Store):
    """A store of the files under a folder on disk. It follows symbolic links."""

    root: Path
    _broken_links: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Folder, (self.root,)

    def __str__(self) -> str:
        return str(self.root)

    @property
    @override
    def broken_links(self) -> tuple[str, ...]:
        return tuple(sorted(self._broken_links))

    @override
    def walk(self) -> Iterator[tuple[str, list[str]]]:
        return self._walk("", frozenset())

    def _walk(self, folder: str, parents: frozenset[object]) -> Iterator[tuple[str, list[str]]]:
        path = f"{self.root}/{folder}"
        with reading(path):
            status = os.stat(path)  # noqa: PTH116
            identity = status.st_dev, status.st_ino
            if identity in parents:  # a link back up the tree
                return
            names: list[str] = []
            children: list[str] = []
            with os.scandir(path) as entries:
                for entry in entries:
                    if (name := entry.name)[0] == ".":
                        continue
                    if entry.is_symlink() and not _can_follow(entry):
                        # It counts as a file, so that a frame which needs it fails.
                        self._broken_links.add(entry.path)
                        names.append(name)
                    else:
                        (children if entry.is_dir() else names).append(name)
        yield folder, names
        for child in sorted(set(children) - SYSTEM_FOLDERS):
            yield from self._walk(f"{folder}{child}/", parents | {identity})

    @override
    def has(self, path: str) -> bool:
        with reading(self.root):
            return (self.root / path).is_file()

    @override
    def open(self, path: str) -> BinaryIO:
        return open(f"{self.root}/{path}", "rb")  # noqa: PTH123 (faster than pathlib)

    @override
    def state(self, path: str) -> tuple[int, str]:
        file = f"{self.root}/{path}"
        try:
            status = os.stat(file)  # noqa: PTH116
        except OSError as error:
            if not Path(file).is_symlink():
                raise
            cause = f"is a link to {Path(file).readlink()} that cannot be followed"
            raise DataError(file, f"{cause}: {error.strerror}") from error
        if stat.S_ISDIR(status.st_mode):
            raise DataError(file, "is a folder, not a file")
        if not stat.S_ISREG(status.st_mode):  # it has no size, and can be read only once
            raise DataError(file, "is a pipe or a device. Save its content to a file, and use that")
        return status.st_size, str(status.st_mtime_ns)

    @override
    def above(self, name: str) -> File | None:
        parents = (*self.root.parents[:_LEVELS_ABOVE], *self.root.resolve().parents[:_LEVELS_ABOVE])
        any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in name)
        paths = (path for p in parents for path in chain([p / name], p.glob(any_case)))
        return next((file_at(path) for path in paths if path.is_file()), None)


def file_at(path: str | os.PathLike[str]) -> File:
    """Make the `File` for a path on disk, which may start with `~` and need not exist."""
    absolute = Path(path).expanduser().absolute()
    return File(Folder(absolute.parent), absolute.name)


def names_a_file(path: Path) -> bool:
    """Check whether a path names anything but a folder, even a pipe or a broken link."""
    return os.path.lexists(path) and not os.path.isdir(path)  # noqa: PTH112 (never raises)


def _can_follow(link: os.DirEntry[str]) -> bool:
    try:
        link.stat()  # the entry keeps the result for `is_dir`
    except OSError:
        return False
    return True
