"""The names that A2D2 uses, and the index from its file names to frames.

A name alone identifies a file, so folders may have any names. Folder names only rank the copies
of a file (see copies.py) and let a `Scope` skip parts of a bucket.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from devkit.arrays import Array
from devkit.core.catalog import Catalog, Group, modality_bits
from devkit.core.source import Conventions
from devkit.datasets.a2d2.copies import Overlap, Place, Series, best_placed
from devkit.errors import RequestError, unknown
from devkit.storage import File, Store
from devkit.storage.store import NameSequence

if TYPE_CHECKING:
    from devkit.storage.s3 import Bucket

DRIVES = ("20180810_150607", "20190401_121727", "20190401_145936")
LABELLED_SCENES = (
    "20180807_145028", "20180810_142822", "20180925_101535", "20180925_112730", "20180925_124435",
    "20180925_135056", "20181008_095521", "20181016_082154", "20181016_095036", "20181016_125231",
    "20181107_132300", "20181107_132730", "20181107_133258", "20181107_133445", "20181108_084007",
    "20181108_091945", "20181108_103155", "20181108_123750", "20181108_141609", "20181204_135952",
    "20181204_154421", "20181204_170238", "20181204_191844",
)  # fmt: skip
CATEGORIES = (
    "Animal", "Bicycle", "Bus", "Car", "CaravanTransporter", "Cyclist", "EmergencyVehicle",
    "MotorBiker", "Motorcycle", "Pedestrian", "Trailer", "Truck", "UtilityVehicle", "VanSUV",
)  # fmt: skip
"""The classes of the 3D boxes."""
SCENE = re.compile(r"[0-9]{8}_[0-9]{6}")
CALIBRATION_NAME = "cams_lidars.json"
CAMERAS = ("front_center", "front_left", "front_right", "rear_center", "side_left", "side_right")
CONVENTIONS = Conventions(
    scenes=(*LABELLED_SCENES, *DRIVES),
    cameras=CAMERAS,
    split_schemes={
        name: Path(__file__).parent / "splits" / f"{name}.toml"
        for name in ("authors", "xmuda", "gcfs", "curvecloudnet")
    },
    scenes_without_lidar=("20181016_095036", "20181204_191844"),
    time_file="camera JSON",
    box_categories=CATEGORIES,
)
_PART_BY_KIND = {
    ("camera", ".png"): "image",
    ("camera", ".jpg"): "image",
    ("camera", ".jpeg"): "image",
    ("camera", ".json"): "info",
    ("label", ".png"): "label",
    ("instance", ".png"): "instances",
    ("lidar", ".npz"): "lidar",
    ("label3d", ".json"): "boxes",
}
PARTS = tuple(dict.fromkeys(_PART_BY_KIND.values()))
"""The files that a frame can have. `info` is the camera JSON."""
_CAMERA_BY_TAG = {camera.replace("_", ""): camera for camera in CAMERAS}
_STAMP = r"([0-9]{8})([0-9]{6})"
_FRAME_FILE_HEAD = re.compile(rf"{_STAMP}_([a-z0-9]+)_([a-z]+)")
_BUS_NAME = re.compile(rf"{_STAMP}_bus_signals\.json|bus_signals_{_STAMP}\.json")


@dataclass(frozen=True, eq=False)
class Index:
    """The frames that were found, and the location of each of their files."""

    catalog: Catalog
    series: tuple[Series, ...]
    locations: Array
    """For each row and each of `PARTS`, the index of the preferred series, or -1."""
    overlaps: dict[int, list[Overlap]]
    """The overlaps between series, by the index of their `first` series."""
    buses: dict[str, list[Series]]
    """The bus files of each scene, with the preferred one first."""
    calibrations: tuple[File, ...]

    def file(self, row: int, part: str) -> File | None:
        """Return one of the `candidates`, or None if the frame lacks this part."""
        location = self.locations.item(row, PARTS.index(part))
        return self.series[location].file(self.catalog.ids.item(row)) if location >= 0 else None

    def candidates(self, row: int, part: str) -> list[File]:
        """List the copies of a frame's file that have the highest priority, usually one or none."""
        location, number = self.locations.item(row, PARTS.index(part)), self.catalog.ids.item(row)
        if location not in self._tied:
            return [self.series[location].file(number)] if location >= 0 else []
        return [series.file(number) for series in best_placed(self.copies(row, part))]

    def copies(self, row: int, part: str) -> list[Series]:
        """List all series that have a frame's file."""
        if (location := self.locations.item(row, PARTS.index(part))) < 0:
            return []
        number, overlaps = self.catalog.ids.item(row), self.overlaps.get(location, ())
        return [self.series[location], *(o.second for o in overlaps if number in o.numbers)]

    def bus_candidates(self, scene: str) -> list[File]:
        """List the copies of a scene's bus file that have the highest priority."""
        return [series.file() for series in best_placed(self.buses.get(scene, ()))]

    def all_overlaps(self) -> list[Overlap]:
        """List the overlaps of the frames' files, and those of the bus files."""
        return [overlap for group in self.overlaps.values() for overlap in group] + [
            Overlap(first, other, "bus", np.zeros(1, np.int32))
            for first, *others in self.buses.values()
            for other in others
        ]

    @cached_property
    def _tied(self) -> set[int]:
        """The indices of the series that share files with another series of equal priority."""
        return {first for first, group in self.overlaps.items() if any(o.is_tie for o in group)}


class IndexBuilder:
    """A builder that collects the file names of several stores into one `Index`."""

    def __init__(self) -> None:
        self.file_count = 0
        self._series: list[Series] = []
        self._found: dict[Group, list[tuple[int, str, Array]]] = defaultdict(list)
        self._buses: dict[str, list[Series]] = defaultdict(list)
        self._calibrations: list[File] = []

    def add(
        self, store: Store, runs: Iterable[NameSequence | str], source: int = 0
    ) -> list[NameSequence | str]:
        """Index the files of a store that have A2D2's names.

        Args:
            store: The folder, tar or bucket.
            runs: Its paths, with numbered files grouped into sequences.
            source: The position of the store, or of its folder, among the arguments of `ta.open`.

        Returns:
            The entries of `runs` that do not belong to A2D2.
        """
        unknown: list[NameSequence | str] = []
        for run in runs:
            if isinstance(run, NameSequence) and self._add_series(store, run, source):
                self.file_count += len(run.numbers)
            elif isinstance(run, str) and self._add_other(store, run, source):
                self.file_count += 1
            else:
                unknown.append(run)
        return unknown

    def build(self) -> Index | None:
        """Return the index, or None without frames. A frame in several folders gets one row."""
        if not self._found:
            return None
        groups = sorted(self._found, key=lambda group: group.prefix)
        overlaps: dict[int, list[Overlap]] = {}
        numbers, locations = zip(*(self._merge_group(g, overlaps) for g in groups), strict=True)
        bits = np.array([modality_bits({part} - {"info"}) for part in PARTS], np.uint8)
        modalities = [
            (located >= 0) @ bits | np.uint8(modality_bits(["bus"]) * (group.scene in self._buses))
            for group, located in zip(groups, locations, strict=True)
        ]
        return Index(
            Catalog.of(groups, numbers, modalities),
            (*self._series,),
            np.concatenate(locations),
            overlaps,
            {scene: sorted(files, key=lambda s: s.place) for scene, files in self._buses.items()},
            (*self._calibrations,),
        )

    def _add_series(self, store: Store, run: NameSequence, source: int) -> bool:
        """Index a sequence of frame files, and return whether its names are A2D2's."""
        if not (match := _FRAME_FILE_HEAD.fullmatch(run.head.rpartition("/")[2].lower())):
            return False
        day, time, kind, tag = match.groups()
        part, camera = _PART_BY_KIND.get((kind, run.suffix.lower())), _CAMERA_BY_TAG.get(tag)
        if not (part and camera):
            return False
        scene, file = f"{day}_{time}", File(store, run.head + run.suffix)
        place = Place.of(file, source, [f"{scene}/{kind}/cam_{camera}"])
        self._found[Group(scene, camera)].append((len(self._series), part, np.sort(run.numbers)))
        self._series.append(Series(place, store, run.head, run.suffix))
        return True

    def _add_other(self, store: Store, path: str, source: int) -> bool:
        """Index a calibration or a bus file, and return whether the path is one of those."""
        if (name := path.rpartition("/")[2].lower()) == CALIBRATION_NAME:
            self._calibrations.append(File(store, path))
        elif match := _BUS_NAME.fullmatch(name):
            scene = "_".join(filter(None, match.groups()))
            place = Place.of(File(store, path), source, [f"{scene}/bus", scene])
            self._buses[scene].append(Series(place, store, path, None))
        else:
            return False
        return True

    def _merge_group(self, group: Group, overlaps: dict[int, list[Overlap]]) -> tuple[Array, Array]:
        """Return a group's frame numbers and their locations, and add to `overlaps`."""
        found = sorted(self._found[group], key=lambda files: self._series[files[0]].place)
        repeated = np.sort(np.concatenate([numbers for _, _, numbers in found]))
        frames = repeated[np.diff(repeated, prepend=-1) > 0]
        locations = np.full((len(frames), len(PARTS)), -1, np.int32)
        for series, part, numbers in found:
            column, rows = locations[:, PARTS.index(part)], frames.searchsorted(numbers)
            earlier = column[rows]
            column[rows[earlier < 0]] = series
            for first in set(earlier[earlier >= 0].tolist()):
                pair = self._series[first], self._series[series]
                overlap = Overlap(*pair, part, numbers[earlier == first])
                overlaps.setdefault(first, []).append(overlap)
        return frames, locations


@dataclass(frozen=True)
class Scope:
    """The scenes and cameras that a selection needs, so that a bucket is listed only in part.

    None means all of them. A folder whose name does not follow A2D2's pattern is always listed.
    """

    scenes: Collection[str] | None = None
    cameras: Collection[str] | None = None

    def __call__(self, folder: str) -> int | None:
        """Return how many names of a folder to list: 0 to skip it, or None for all."""
        name = folder.lower().removesuffix("/").rpartition("/")[2]
        if SCENE.fullmatch(name) and self.scenes is not None:
            return None if name in self.scenes else 0
        if name.startswith("cam_") and self.cameras is not None:
            return None if name.removeprefix("cam_") in self.cameras else 0
        return None

    def narrow(self, stores: Sequence[Store]) -> list[Store]:
        """Return the stores, with each bucket limited to this scope."""
        from devkit.storage.s3 import Bucket

        buckets = [store for store in stores if isinstance(store, Bucket)]
        # Check the names first, while an error can still list the scenes that exist.
        if self.scenes and len(buckets) == len(stores):
            of_each_bucket = [scenes_in(bucket) for bucket in buckets]
            present = sorted(set().union(*of_each_bucket))
            if all(of_each_bucket) and (missing := set(self.scenes).difference(present)):
                raise RequestError(unknown("scene", min(missing), present))
        return [replace(s, extent=self) if isinstance(s, Bucket) else s for s in stores]


def scenes_in(bucket: "Bucket") -> list[str]:
    """List the scenes that have a folder in a bucket, without listing their contents."""
    outer, above_scenes = bucket.extent or Scope(), Scope(scenes=())
    narrowed = replace(bucket, extent=lambda f: 0 if outer(f) == 0 else above_scenes(f))
    names = {name for listing in narrowed.listings() for name in listing.children}
    return sorted(filter(SCENE.fullmatch, names))
