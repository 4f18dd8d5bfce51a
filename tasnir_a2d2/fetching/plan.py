"""What a download consists of."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from devkit.a2d2.index import CALIBRATION_NAME
from devkit.storage.s3 import Entry
from devkit.writing import writing


@dataclass
class Wanted:
    frames: int = 0
    files: dict[str, Entry] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, entries: Iterable[Entry]) -> None:
        self.files.update((entry.name, entry) for entry in entries)


@dataclass(frozen=True, repr=False)
class Download:
    """The files that a selection needs, and their size."""

    out: Path
    frames: int
    files: tuple[Entry, ...]
    """Each has a `name`, which is its path in `out`, a `size` in bytes and an `etag`."""
    missing_bytes: int
    """Of the files that were not yet there at the start."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, out: Path, wanted: Wanted) -> Self:
        files = tuple(wanted.files.values())
        with writing(out):
            missing = sum(entry.size for entry in files if not (out / entry.name).exists())
        return cls(out, wanted.frames, files, missing, (*wanted.notes, *_caveats(files)))

    @property
    def total_bytes(self) -> int:
        return size_of(self.files)

    def __repr__(self) -> str:
        frames = f"{self.frames:,} frame{'s' * (self.frames != 1)}"
        return f"{frames}, {len(self.files):,} files, {readable(self.total_bytes)}"


def size_of(entries: Iterable[Entry]) -> int:
    return sum(entry.size for entry in entries)


def readable(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def md5_of(entry: Entry) -> str | None:
    """The ETag of a file that was uploaded in parts has a dash, and is no MD5."""
    return entry.etag.lower() if len(entry.etag) == 32 and "-" not in entry.etag else None


def _caveats(files: tuple[Entry, ...]) -> Iterable[str]:
    if not any(entry.name.lower().endswith(CALIBRATION_NAME) for entry in files):
        yield f"The source has no {CALIBRATION_NAME}; get it at a2d2-dataset.github.io."
    if count := sum(md5_of(entry) is None for entry in files):
        yield f"Files that have no MD5, and are checked by their size alone: {count:,}."
