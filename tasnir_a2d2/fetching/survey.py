"""A listed part of the mirror: its frames, and the size and ETag of each file."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Self

from devkit.a2d2.index import CALIBRATION_NAME, PARTS, Index, IndexBuilder
from devkit.a2d2.source import A2D2Source
from devkit.dataset import Dataset
from devkit.storage.bucket import Bucket, Extent
from devkit.storage.names import runs_in
from devkit.storage.s3 import Entry

LABELLED_ROOTS = tuple(
    f"camera_lidar_semantic{end}" for end in ("", "_bboxes", "_bus", "_instance")
)
DRIVE_ROOTS = ("camera_lidar",)
_ESSENTIAL = re.compile(
    rf"{CALIBRATION_NAME}|class_list\.json|(licen[cs]e|readme).*", re.IGNORECASE
)


@dataclass(frozen=True, eq=False)
class Survey:
    frames: Dataset
    index: Index
    entries: dict[str, Entry]
    """By path, which is also each entry's name."""

    @classmethod
    def of(cls, bucket: Bucket, roots: Collection[str], extent: Extent) -> Self | None:
        """None if there is no frame."""
        builder, entries = IndexBuilder(), {}
        for folder, listed, _ in within(bucket, roots, extent).listings():
            builder.add(bucket, runs_in(folder, [entry.name for entry in listed]))
            entries.update({folder + e.name: e._replace(name=folder + e.name) for e in listed})
        if not (index := builder.build()):
            return None
        return cls(Dataset.whole(A2D2Source(index, (str(bucket),), (), None)), index, entries)

    def files(self, row: int, parts: Collection[str] = PARTS) -> list[Entry]:
        """Where the places of several copies decide nothing, all of them are fetched."""
        found = (self.index.candidates(row, part) for part in PARTS if part in parts)
        return [self.entries[file.path] for files in found for file in files]

    def bus(self, scene: str) -> list[Entry]:
        return [self.entries[file.path] for file in self.index.bus_candidates(scene)]

    def essentials(self) -> Iterator[Entry]:
        """The calibration, licence, class lists and READMEs."""
        for path, entry in self.entries.items():
            if path.count("/") <= 2 and _ESSENTIAL.fullmatch(path.rpartition("/")[2]):
                yield entry


def within(bucket: Bucket, roots: Collection[str], extent: Extent | None = None) -> Bucket:
    """The bucket without those of A2D2's roots that are not named."""
    others = {f"{root}/" for root in (*LABELLED_ROOTS, *DRIVE_ROOTS) if root not in roots}
    return replace(bucket, extent=lambda f: 0 if f in others else extent(f) if extent else None)
