"""The table of frames that a source holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from devkit.arrays import Array, Ints, UInt8s
from devkit.errors import RequestError, unknown

MODALITIES = ("image", "nir", "label", "instances", "lidar", "boxes", "bus")
_DIGITS = re.compile(r"(\d+)")
SCENE_KEY = re.compile(r"([^/]+)/([^/]+)/([0-9]{1,18})")
"""Matches a key of the form `scene/camera/number`."""


def modality_bits(names: Iterable[str]) -> int:
    """Encode modalities as a bit mask, in the order of `MODALITIES`."""
    wanted = set(names)
    for name in wanted.difference(MODALITIES):
        raise RequestError(unknown("modality", name, MODALITIES))
    return sum(1 << MODALITIES.index(name) for name in wanted)


def modality_names(bits: int) -> tuple[str, ...]:
    """Decode a bit mask of `modality_bits`."""
    return tuple(name for place, name in enumerate(MODALITIES) if bits >> place & 1)


@dataclass(frozen=True)
class Group:
    """Frames whose keys differ only in the last part: a scene's camera, or a folder's split."""

    scene: str | None = None
    camera: str | None = None
    split: str | None = None

    @property
    def prefix(self) -> str:
        """The part of the keys that the group's frames share."""
        return f"{self.scene}/{self.camera}" if self.scene else str(self.split)


@dataclass(frozen=True, eq=False)
class Catalog:
    """A table with one row for each frame, in key order. Columns keep a million rows small."""

    groups: tuple[Group, ...]
    starts: Ints
    """The first row of each group, and then the number of rows."""
    ids: Array
    """The last part of each key: ascending frame numbers, or strings in natural order."""
    modalities: UInt8s
    """The `modality_bits` of each frame."""

    @classmethod
    def of(cls, groups: Sequence[Group], ids: Sequence[Array], modalities: Sequence[Array]) -> Self:
        """Join the columns of each group."""
        starts = np.cumsum([0, *map(len, ids)])
        return cls(tuple(groups), starts, np.concatenate(ids), np.concatenate(modalities))

    @classmethod
    def from_keys(cls, frames: Mapping[str, Iterable[str]]) -> tuple[Self, list[str]]:
        """Build a catalog from the modalities of each key, and list the keys in its row order."""
        has_scenes = all(map(SCENE_KEY.fullmatch, frames))
        members: dict[Group, dict[int | str, str]] = defaultdict(dict)
        for key in frames:
            first, *others = key.split("/")
            if not (has_scenes or len(others) == 1):
                raise RequestError(
                    f"The key {key!r} is invalid. The keys of a source must all have the form "
                    "scene/camera/number, or all the form split/name."
                )
            group = Group(first, others[0]) if has_scenes else Group(split=first)
            last = int(others[1]) if has_scenes else others[0]
            if (other := members[group].setdefault(last, key)) != key:
                raise RequestError(f"The keys {other!r} and {key!r} name the same frame.")
        if not (groups := sorted(members, key=lambda group: (group.scene or "", group.prefix))):
            raise RequestError("A source needs at least one frame.")
        order: Any = None if has_scenes else natural_order
        ids = [sorted(members[group], key=order) for group in groups]
        keys = [[members[g][last] for last in lasts] for g, lasts in zip(groups, ids, strict=True)]
        bits = [np.array([modality_bits(frames[key]) for key in some], np.uint8) for some in keys]
        return cls.of(groups, list(map(np.array, ids)), bits), [k for some in keys for k in some]

    def __len__(self) -> int:
        return len(self.ids)

    def group_numbers(self, rows: Ints) -> Ints:
        """Return the index into `groups` of each row."""
        return self.starts.searchsorted(rows, side="right") - 1

    def group_number(self, row: int) -> int:
        """Return the index into `groups` of one row."""
        return int(self.starts.searchsorted(row, side="right")) - 1

    def group(self, row: int) -> Group:
        """Return the group of a row."""
        return self.groups[self.group_number(row)]

    def rows_of(self, scene: str) -> Ints:
        """Return the rows of a scene, which are consecutive."""
        numbers = [number for number, group in enumerate(self.groups) if group.scene == scene]
        return np.arange(self.starts[numbers[0]], self.starts[numbers[-1] + 1])

    def key(self, row: int) -> str:
        """Return the key of a row."""
        return f"{self.group(row).prefix}/{self.ids[row]}"

    def keys(self, rows: Ints) -> list[str]:
        """Return the key of each row."""
        prefixes = [group.prefix for group in self.groups]
        pairs = zip(self.group_numbers(rows).tolist(), self.ids[rows].tolist(), strict=True)
        return [f"{prefixes[number]}/{last}" for number, last in pairs]

    def find(self, key: str) -> int | None:
        """Return the row of a key, or None if there is no such frame."""
        for number, group in enumerate(self.groups):
            if key.startswith(prefix := f"{group.prefix}/"):
                start, stop = self.starts[number : number + 2]
                last = key.removeprefix(prefix)
                wanted = int(last) if group.scene and last.isdecimal() and len(last) < 19 else last
                if len(found := np.flatnonzero(self.ids[start:stop] == wanted)):
                    return int(start + found[0])
        return None


def natural_order(text: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts `frame2` before `frame10`."""
    parts = _DIGITS.split(text.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], text
