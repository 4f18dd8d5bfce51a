"""The table of frames that a source holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from devkit.arrays import Array, Ints, UInt8s
from devkit.errors import unknown

MODALITIES = ("image", "nir", "label", "instances", "lidar", "boxes", "bus")


def modality_bits(names: Iterable[str]) -> int:
    wanted = set(names)
    for name in wanted.difference(MODALITIES):
        raise unknown("modality", name, MODALITIES)
    return sum(1 << MODALITIES.index(name) for name in wanted)


def modality_names(bits: int) -> tuple[str, ...]:
    return tuple(name for place, name in enumerate(MODALITIES) if bits >> place & 1)


@dataclass(frozen=True)
class Group:
    """Frames whose keys differ only in the last part: a scene's camera, or a folder's split."""

    scene: str | None = None
    camera: str | None = None
    split: str | None = None

    @property
    def prefix(self) -> str:
        return f"{self.scene}/{self.camera}" if self.scene else str(self.split)


@dataclass(frozen=True, eq=False)
class Catalog:
    """One row for each frame, in key order. It is held in columns, since there are a million."""

    groups: tuple[Group, ...]
    starts: Ints
    """The first row of each group, and then the number of rows."""
    ids: Array
    """The last part of each key: ascending frame numbers, or strings."""
    modalities: UInt8s
    """See `modality_bits`."""

    @classmethod
    def of(cls, groups: Sequence[Group], ids: Sequence[Array], modalities: Sequence[Array]) -> Self:
        """Join the columns of each group."""
        starts = np.cumsum([0, *map(len, ids)])
        return cls(tuple(groups), starts, np.concatenate(ids), np.concatenate(modalities))

    def __len__(self) -> int:
        return len(self.ids)

    def group_numbers(self, rows: Ints) -> Ints:
        return self.starts.searchsorted(rows, side="right") - 1

    def group_number(self, row: int) -> int:
        return int(self.starts.searchsorted(row, side="right")) - 1

    def group(self, row: int) -> Group:
        return self.groups[self.group_number(row)]

    def rows_of(self, scene: str) -> Ints:
        numbers = [number for number, group in enumerate(self.groups) if group.scene == scene]
        return np.arange(self.starts[numbers[0]], self.starts[numbers[-1] + 1])

    def key(self, row: int) -> str:
        return f"{self.group(row).prefix}/{self.ids[row]}"

    def keys(self, rows: Ints) -> list[str]:
        prefixes = [group.prefix for group in self.groups]
        pairs = zip(self.group_numbers(rows).tolist(), self.ids[rows].tolist(), strict=True)
        return [f"{prefixes[number]}/{last}" for number, last in pairs]

    def find(self, key: str) -> int | None:
        for number, group in enumerate(self.groups):
            if key.startswith(prefix := f"{group.prefix}/"):
                start, stop = self.starts[number : number + 2]
                last = key.removeprefix(prefix)
                wanted = int(last) if group.scene and last.isdecimal() and len(last) < 19 else last
                if len(found := np.flatnonzero(self.ids[start:stop] == wanted)):
                    return int(start + found[0])
        return None
