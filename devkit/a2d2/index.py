"""From file names to frames. A name alone identifies a file, so folders may be called anything."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from devkit.arrays import Array
from devkit.catalog import Catalog, Group, modality_bits
from devkit.storage import File, Store

CALIBRATION_NAME = "cams_lidars.json"
CAMERAS = ("front_center", "front_left", "front_right", "rear_center", "side_left", "side_right")
KINDS = {
    ("camera", ".png"): "image",
    ("camera", ".json"): "info",
    ("label", ".png"): "label",
    ("instance", ".png"): "instances",
    ("lidar", ".npz"): "lidar",
    ("label3d", ".json"): "boxes",
}
PARTS = tuple(KINDS.values())
_CAMERA_BY_TAG = {camera.replace("_", ""): camera for camera in CAMERAS}
_DIGITS = 9
_HEAD = re.compile(r"([0-9]{8})([0-9]{6})_([a-z0-9]+)_([a-z]+)")
_BUS = re.compile(r"([0-9]{8})([0-9]{6})_bus_signals\.json|bus_signals_([0-9]{8})([0-9]{6})\.json")


@dataclass(frozen=True)
class Series:
    """The files of one folder whose names differ only in the frame number."""

    store: Store
    head: str
    suffix: str

    def file(self, number: int) -> File:
        return File(self.store, f"{self.head}_{number:0{_DIGITS}d}{self.suffix}")


@dataclass(frozen=True, eq=False)
class Index:
    catalog: Catalog
    series: tuple[Series, ...]
    locations: Array
    """For each row and each of `PARTS`, the series that has the file, or -1."""
    buses: dict[str, File]
    calibrations: tuple[File, ...]

    def file(self, row: int, part: str) -> File | None:
        location = self.locations[row, PARTS.index(part)]
        return self.series[location].file(int(self.catalog.ids[row])) if location >= 0 else None


class IndexBuilder:
    def __init__(self) -> None:
        self._series: list[Series] = []
        self._found: dict[Group, list[tuple[str, int, Array]]] = defaultdict(list)
        self._buses: dict[str, File] = {}
        self._calibrations: list[File] = []

    def add(self, store: Store) -> bool:
        """Index a store, and say whether it has anything of A2D2's."""
        before = len(self._series), len(self._buses), len(self._calibrations)
        for folder, names in store.walk():
            for (head, suffix), tails in _by_pattern(names).items():
                if not self._add_series(Series(store, folder + head, suffix), head, tails):
                    self._add_others(store, folder, _rejoined(head, tails))
        return before != (len(self._series), len(self._buses), len(self._calibrations))

    def build(self) -> Index | None:
        """A frame that several folders hold is one row, read from the first that has each file."""
        if not self._found:
            return None
        groups = sorted(self._found, key=lambda group: group.prefix)
        numbers, locations = zip(*(_merged(self._found[group]) for group in groups), strict=True)
        bits = np.array(
            [0 if part == "info" else modality_bits([part]) for part in PARTS], np.uint8
        )
        modalities = [
            (located >= 0) @ bits | np.uint8(modality_bits(["bus"]) * (group.scene in self._buses))
            for group, located in zip(groups, locations, strict=True)
        ]
        catalog = Catalog.of(groups, numbers, modalities)
        return Index(
            catalog,
            (*self._series,),
            np.concatenate(locations),
            self._buses,
            (*self._calibrations,),
        )

    def _add_series(self, series: Series, head: str, tails: list[str]) -> bool:
        if not (match := _HEAD.fullmatch(head.lower())):
            return False
        day, time, kind, tag = match.groups()
        part, camera = KINDS.get((kind, series.suffix.lower())), _CAMERA_BY_TAG.get(tag)
        if part and camera and len(numbers := _numbers(tails)):
            self._found[Group(f"{day}_{time}", camera)].append((part, len(self._series), numbers))
            self._series.append(series)
        return True

    def _add_others(self, store: Store, folder: str, names: Iterable[str]) -> None:
        for name in names:
            if name.lower() == CALIBRATION_NAME:
                self._calibrations.append(File(store, folder + name))
            elif match := _BUS.fullmatch(name.lower()):
                scene = "_".join(filter(None, match.groups()))
                self._buses.setdefault(scene, File(store, folder + name))


def _by_pattern(names: list[str]) -> dict[tuple[str, str], list[str]]:
    """Group names by all but the frame number. This loop is the only work done for each name."""
    patterns = defaultdict(list)
    for name in names:
        head, _, tail = name.rpartition("_")
        patterns[head, tail[_DIGITS:]].append(tail)
    return patterns


def _rejoined(head: str, tails: list[str]) -> Iterator[str]:
    return (f"{head}_{tail}" for tail in tails)


def _numbers(tails: list[str]) -> Array:
    """The frame numbers of tails that are equally long, such as `000000250.png`."""
    text = np.frombuffer("".join(tails).encode("ascii", "replace"), np.uint8)
    digits = text.reshape(len(tails), -1)[:, :_DIGITS] - np.uint8(ord("0"))
    powers = 10 ** np.arange(_DIGITS - 1, -1, -1, dtype=np.int32)
    return np.asarray(digits[(digits < 10).all(axis=1)] @ powers)


def _merged(found: list[tuple[str, int, Array]]) -> tuple[Array, Array]:
    repeated = np.sort(np.concatenate([numbers for _, _, numbers in found]))
    frames = repeated[np.diff(repeated, prepend=-1) > 0]
    locations = np.full((len(frames), len(PARTS)), -1, np.int32)
    for part, series, numbers in reversed(found):
        locations[frames.searchsorted(np.sort(numbers)), PARTS.index(part)] = series
    return frames, locations
