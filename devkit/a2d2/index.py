"""From file names to frames. A name alone identifies a file, so folders may be called anything."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from devkit.arrays import Array
from devkit.catalog import Catalog, Group, modality_bits
from devkit.storage import File, Store
from devkit.storage.names import Run, joined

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
_HEAD = re.compile(r"([0-9]{8})([0-9]{6})_([a-z0-9]+)_([a-z]+)")
_IN_ROOT = re.compile(r"/camera_lidar(_semantic(_bboxes|_instance)?)?/[0-9]{8}_[0-9]{6}/")
_BUS = re.compile(r"([0-9]{8})([0-9]{6})_bus_signals\.json|bus_signals_([0-9]{8})([0-9]{6})\.json")


@dataclass(frozen=True)
class Series:
    """The files of one folder whose names differ only in the frame number."""

    store: Store
    head: str
    suffix: str

    def file(self, number: int) -> File:
        return File(self.store, joined(self.head, number, self.suffix))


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


class _Found(NamedTuple):
    rank: tuple[int, bool, bool]
    """Of several copies, that of the lowest rank is read."""
    series: int
    part: str
    numbers: Array


class IndexBuilder:
    def __init__(self) -> None:
        self._series: list[Series] = []
        self._stores: dict[Store, int] = {}
        self._found: dict[Group, list[_Found]] = defaultdict(list)
        self._buses: dict[str, File] = {}
        self._calibrations: list[File] = []

    @property
    def series_count(self) -> int:
        return len(self._series)

    def add(self, store: Store, runs: Iterable[Run | str] | None = None) -> bool:
        """Index a store, or only these of its files, and say whether any is A2D2's."""
        before = len(self._series), len(self._buses), len(self._calibrations)
        for run in store.runs() if runs is None else runs:
            if isinstance(run, Run):
                self._add_series(store, run)
            else:
                self._add_other(File(store, run))
        return before != (len(self._series), len(self._buses), len(self._calibrations))

    def build(self) -> Index | None:
        """A frame that several folders hold is one row."""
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

    def _add_series(self, store: Store, run: Run) -> None:
        if not (match := _HEAD.fullmatch(run.head.rpartition("/")[2].lower())):
            return
        day, time, kind, tag = match.groups()
        part, camera = KINDS.get((kind, run.suffix.lower())), _CAMERA_BY_TAG.get(tag)
        if part and camera:
            # Users keep edited copies and predictions beside the data, under the same names.
            path, scene = f"{store}/{run.head}".lower(), f"{day}_{time}"
            in_place = f"/{scene}/{kind}/cam_{camera}/" in path
            in_root = bool(_IN_ROOT.search(path))
            rank = self._stores.setdefault(store, len(self._stores)), not in_root, not in_place
            found = _Found(rank, len(self._series), part, run.numbers)
            self._found[Group(scene, camera)].append(found)
            self._series.append(Series(store, run.head, run.suffix))

    def _add_other(self, file: File) -> None:
        if (name := file.name.lower()) == CALIBRATION_NAME:
            self._calibrations.append(file)
        elif match := _BUS.fullmatch(name):
            self._buses.setdefault("_".join(filter(None, match.groups())), file)


def _merged(found: list[_Found]) -> tuple[Array, Array]:
    repeated = np.sort(np.concatenate([files.numbers for files in found]))
    frames = repeated[np.diff(repeated, prepend=-1) > 0]
    locations = np.full((len(frames), len(PARTS)), -1, np.int32)
    for _, series, part, numbers in sorted(found, reverse=True):
        locations[frames.searchsorted(np.sort(numbers)), PARTS.index(part)] = series
    return frames, locations
