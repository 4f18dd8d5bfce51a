"""A folder on disk."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from devkit.errors import reading
from devkit.storage.names import SYSTEM_FOLDERS
from devkit.storage.store import File, Store

_LEVELS_ABOVE = 5  # from a camera's folder up to the top of a download


@dataclass(frozen=True)
class Folder(Store):
    root: Path

    def __str__(self) -> str:
        return str(self.root)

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
                    if (name := entry.name)[0] != ".":
                        (children if entry.is_dir() else names).append(name)
        yield folder, names
        for child in sorted(set(children) - SYSTEM_FOLDERS):
            yield from self._walk(f"{folder}{child}/", parents | {identity})

    def has(self, path: str) -> bool:
        with reading(self.root):
            return (self.root / path).is_file()

    def open(self, path: str) -> BinaryIO:
        return open(f"{self.root}/{path}", "rb")  # noqa: PTH123 (pathlib doubles a small read)

    def state(self, path: str) -> tuple[int, str]:
        status = os.stat(f"{self.root}/{path}")  # noqa: PTH116
        return status.st_size, str(status.st_mtime_ns)

    def above(self, name: str) -> File | None:
        parents = (*self.root.parents[:_LEVELS_ABOVE], *self.root.resolve().parents[:_LEVELS_ABOVE])
        any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in name)
        paths = (path for p in parents for path in chain([p / name], p.glob(any_case)))
        return next((file_at(path) for path in paths if path.is_file()), None)


def file_at(path: str | os.PathLike[str]) -> File:
    absolute = Path(path).expanduser().absolute()
    return File(Folder(absolute.parent), absolute.name)
