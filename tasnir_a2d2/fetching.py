"""What a download consists of.

A listed part of the mirror: its frames, and the size and ETag of each file.

The files of a selection.

A first taste of A2D2: complete frames of each split, and the start of a drive.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from devkit.arrays import Bools
from devkit.core import splits
from devkit.core.dataset import Dataset
from devkit.datasets.a2d2.index import (
    CALIBRATION_NAME,
    CAMERAS,
    PARTS,
    Index,
    IndexBuilder,
    Scope,
    scenes_in,
)
from devkit.datasets.a2d2.source import A2D2Source
from devkit.errors import MissingError, RequestError, unknown
from devkit.reporting import progress_bar
from devkit.storage.s3 import Bucket, Extent, ObjectInfo
from devkit.storage.store import runs_in
from devkit.writing import writing


@dataclass
class Wanted:
    frames: int = 0
    files: dict[str, ObjectInfo] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, entries: Iterable[ObjectInfo]) -> None:
        self.files.update((entry.name, entry) for entry in entries)


@dataclass(frozen=True, repr=False)
class Download:
    """The files that a selection needs, and their size."""

    out: Path
    frames: int
    files: tuple[ObjectInfo, ...]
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


def size_of(entries: Iterable[ObjectInfo]) -> int:
    return sum(entry.size for entry in entries)


def readable(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def md5_of(entry: ObjectInfo) -> str | None:
    """The ETag of a file that was uploaded in parts has a dash, and is no MD5."""
    return entry.etag.lower() if len(entry.etag) == 32 and "-" not in entry.etag else None


def _caveats(files: tuple[ObjectInfo, ...]) -> Iterable[str]:
    if not any(entry.name.lower().endswith(CALIBRATION_NAME) for entry in files):
        yield f"The source has no {CALIBRATION_NAME}; get it at a2d2-dataset.github.io."
    if count := sum(md5_of(entry) is None for entry in files):
        yield f"Files that have no MD5, and are checked by their size alone: {count:,}."


LABELLED_ROOTS = tuple(
    f"camera_lidar_semantic{end}" for end in ("", "_bboxes", "_bus", "_instance")
)
DRIVE_ROOTS = ("camera_lidar",)
_ESSENTIAL = re.compile(
    rf"{CALIBRATION_NAME}|class_list\.json|(licen[cs]e|readme).*", re.IGNORECASE
)


@dataclass(frozen=True, eq=False)
class MirrorListing:
    frames: Dataset
    index: Index
    entries: dict[str, ObjectInfo]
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
        return cls(Dataset.of(A2D2Source(index, (str(bucket),), (), None)), index, entries)

    def files(self, row: int, parts: Collection[str] = PARTS) -> list[ObjectInfo]:
        """Where the places of several copies decide nothing, all of them are fetched."""
        found = (self.index.candidates(row, part) for part in PARTS if part in parts)
        return [self.entries[file.path] for files in found for file in files]

    def bus(self, scene: str) -> list[ObjectInfo]:
        return [self.entries[file.path] for file in self.index.bus_candidates(scene)]

    def essentials(self) -> Iterator[ObjectInfo]:
        """The calibration, licence, class lists and READMEs."""
        for path, entry in self.entries.items():
            if path.count("/") <= 2 and _ESSENTIAL.fullmatch(path.rpartition("/")[2]):
                yield entry


def within(bucket: Bucket, roots: Collection[str], extent: Extent | None = None) -> Bucket:
    """The bucket without those of A2D2's roots that are not named."""
    others = {f"{root}/" for root in (*LABELLED_ROOTS, *DRIVE_ROOTS) if root not in roots}
    return replace(bucket, extent=lambda f: 0 if f in others else extent(f) if extent else None)


SUBSETS = {"labelled": LABELLED_ROOTS, "boxes": LABELLED_ROOTS, "drives": DRIVE_ROOTS}
_FOLDERS = {"label": "label", "instances": "instance", "lidar": "lidar", "boxes": "label3d"}
MODALITIES = ("image", *_FOLDERS, "bus")


@dataclass(frozen=True)
class Choice:
    subset: str | None = None
    scenes: tuple[str, ...] = ()
    cameras: tuple[str, ...] = ()
    modalities: tuple[str, ...] = ()
    split: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.subset not in (None, *SUBSETS):
            raise RequestError(unknown("subset", self.subset, SUBSETS))
        for name in set(self.cameras).difference(CAMERAS):
            raise RequestError(unknown("camera", name, CAMERAS))
        for name in set(self.modalities).difference(MODALITIES):
            raise RequestError(unknown("modality", name, MODALITIES))
        if self.limit is not None and self.limit < 1:
            raise RequestError(f"limit must be at least 1, not {self.limit}.")

    @property
    def roots(self) -> tuple[str, ...]:
        if self.subset is None and self.scenes:
            return *LABELLED_ROOTS, *DRIVE_ROOTS
        return SUBSETS[self.subset or "labelled"]

    @property
    def wanted(self) -> tuple[str, ...]:
        return self.modalities or MODALITIES

    def survey(self, bucket: Bucket, scene: str) -> MirrorListing | None:
        needed = {*self.wanted, "boxes"} if self.subset == "boxes" else self.wanted
        unneeded = tuple(f"/{folder}/" for name, folder in _FOLDERS.items() if name not in needed)
        scope = Scope([scene], self.cameras or None)
        return MirrorListing.of(
            bucket, self.roots, lambda f: 0 if f.lower().endswith(unneeded) else scope(f)
        )

    def among(self, frames: Dataset) -> Dataset:
        """Those that are chosen, and have any of the wanted modalities."""
        keep: Bools = frames.has(*self.wanted)
        if self.split is not None:  # `select` would object to a scene that is not in the split
            scheme, name = splits.scheme_and_name(self.split)
            masks = {splits.EVERY_FRAME: np.ones(len(frames), bool)} | frames.split_masks(scheme)
            if name not in masks:
                raise RequestError(unknown("split", self.split, masks))
            keep &= masks[name]
        cameras = set(self.cameras or CAMERAS).intersection(frames.cameras)
        return frames[keep].select(camera=cameras, has=["boxes"] if self.subset == "boxes" else ())


def chosen_files(bucket: Bucket, choice: Choice) -> Wanted:
    """Scene by scene, so that a limit ends the listing early."""
    scenes = scenes_in(within(bucket, choice.roots))
    for name in set(choice.scenes).difference(scenes):
        raise RequestError(unknown("scene", name, scenes))
    scenes, wanted = sorted(set(choice.scenes or scenes)), Wanted()
    with progress_bar("Listing scenes", len(scenes)) as advance:
        for scene in scenes:
            if wanted.frames != choice.limit and (survey := choice.survey(bucket, scene)):
                _add(wanted, survey, choice)
            advance(1)
    if not wanted.frames:
        raise MissingError(f"{bucket} has no frame that meets all of this selection.")
    return wanted


def _add(wanted: Wanted, survey: MirrorListing, choice: Choice) -> None:
    frames = choice.among(survey.frames)[: choice.limit and choice.limit - wanted.frames]
    # The camera's JSON has the frame's time and the names of the lidars.
    parts = () if set(choice.wanted) == {"bus"} else (*choice.wanted, "info")
    wanted.frames += len(frames)
    wanted.add(survey.essentials())
    wanted.add(entry for row in frames.rows.tolist() for entry in survey.files(row, parts))
    if "bus" in choice.wanted:
        wanted.add(entry for scene in frames.scenes for entry in survey.bus(scene))


SPLIT_BYTES, DRIVE_BYTES, BUS_BYTES = 20_000_000, 30_000_000, 40_000_000
_CAMERA = "front_center"
_DRIVE_NAMES = 400


def sample_files(bucket: Bucket) -> Wanted:
    wanted = Wanted()
    buses: dict[str, list[ObjectInfo]] = {}
    for survey, frames in (*_labelled(bucket), *_drive(bucket)):
        wanted.frames += len(frames)
        wanted.add(survey.essentials())
        wanted.add(entry for row in frames.rows.tolist() for entry in survey.files(row))
        buses.update({scene: survey.bus(scene) for scene in frames.scenes})
    if not wanted.frames:
        raise MissingError(f"{bucket} has no frames of A2D2's {_CAMERA} camera.")
    _add_buses(wanted, buses)
    return wanted


def _labelled(bucket: Bucket) -> Iterator[tuple[MirrorListing, Dataset]]:
    """From one scene of each split, since each scene brings its bus file. Far apart in time."""
    if survey := MirrorListing.of(bucket, LABELLED_ROOTS, Scope(cameras=[_CAMERA])):
        for split in _of_camera(survey).splits().values():
            frames = _most_complete(survey, split)
            frames = frames.select(scene=frames.scenes[0])
            count = _fitting(survey, frames, SPLIT_BYTES)
            yield survey, frames[np.arange(count) * len(frames) // count]


def _drive(bucket: Bucket) -> Iterator[tuple[MirrorListing, Dataset]]:
    scope = Scope(scenes_in(within(bucket, DRIVE_ROOTS))[:1], [_CAMERA])

    def start(folder: str) -> int | None:
        return _DRIVE_NAMES if folder.endswith(f"cam_{_CAMERA}/") else scope(folder)

    if (survey := MirrorListing.of(bucket, DRIVE_ROOTS, start)) and (frames := _of_camera(survey)):
        frames = _most_complete(survey, frames)
        yield survey, frames[: _fitting(survey, frames, DRIVE_BYTES)]


def _of_camera(survey: MirrorListing) -> Dataset:
    return survey.frames.select(camera={_CAMERA}.intersection(survey.frames.cameras))


def _most_complete(survey: MirrorListing, frames: Dataset) -> Dataset:
    has_bus = frames.has("bus")
    counts = (survey.index.locations[frames.rows] >= 0).sum(axis=1) + has_bus
    is_best: Bools = counts == counts.max()
    return frames[is_best]


def _fitting(survey: MirrorListing, frames: Dataset, budget: int) -> int:
    each = max(size_of(survey.files(int(frames.rows[0]))), 1)
    return min(len(frames), max(1, round(budget / each)))


def _add_buses(wanted: Wanted, buses: dict[str, list[ObjectInfo]]) -> None:
    """Smallest first. A drive's bus file alone is larger than the whole sample."""
    room = BUS_BYTES
    for size, scene in sorted((size_of(files), scene) for scene, files in buses.items()):
        if (room := room - size) >= 0:
            wanted.add(buses[scene])
        else:
            wanted.notes.append(
                f"The bus signals of {scene} ({readable(size)}) are left out. "
                f"Add them with --scene {scene} --modality bus."
            )
