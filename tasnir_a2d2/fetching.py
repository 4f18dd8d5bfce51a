"""The plan of a download: which files of Audi's bucket a selection or the sample needs.

The bucket's listing is indexed like a local copy of A2D2, so a selection means the same as in
`Dataset.select`. `commands/download.py` then fetches the files.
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

_LABELLED_ROOTS = tuple(
    f"camera_lidar_semantic{end}" for end in ("", "_bboxes", "_bus", "_instance")
)
_DRIVE_ROOTS = ("camera_lidar",)
_ESSENTIAL = re.compile(
    rf"{CALIBRATION_NAME}|class_list\.json|(licen[cs]e|readme).*", re.IGNORECASE
)
SUBSETS = {"labelled": _LABELLED_ROOTS, "boxes": _LABELLED_ROOTS, "drives": _DRIVE_ROOTS}
_FOLDERS = {"label": "label", "instances": "instance", "lidar": "lidar", "boxes": "label3d"}
MODALITIES = ("image", *_FOLDERS, "bus")

# The size of the sample.
_SPLIT_BYTES, _DRIVE_BYTES, _BUS_BYTES = 20_000_000, 30_000_000, 40_000_000
_SAMPLE_CAMERA = "front_center"
_DRIVE_NAMES = 400  # only this many names are listed in each folder of the drive


@dataclass
class FileList:
    """The files that a download needs, by path, while they are being collected."""

    frames: int = 0
    files: dict[str, ObjectInfo] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, entries: Iterable[ObjectInfo]) -> None:
        """Add files. A file that is added twice counts once."""
        self.files.update((entry.name, entry) for entry in entries)

    def add_frames(
        self, listing: "_MirrorListing", frames: Dataset, parts: Collection[str]
    ) -> None:
        """Add these parts of the frames, with the calibration, licence and class lists."""
        self.frames += len(frames)
        self.add(listing.essentials())
        self.add(entry for row in frames.rows.tolist() for entry in listing.files(row, parts))


@dataclass(frozen=True, repr=False)
class Download:
    """The files that a download needs, and their size.

    Attributes:
        out: The folder that receives the files.
        frames: The number of selected frames.
        files: All files of the selection. Each has a `name`, which is its path in `out`, a `size`
            in bytes and an `etag`.
        missing_bytes: The size of the files that were not yet in `out` when the download began.
        notes: Remarks for the user, such as on files that were left out.
    """

    out: Path
    frames: int
    files: tuple[ObjectInfo, ...]
    missing_bytes: int
    notes: tuple[str, ...]

    @classmethod
    def of(cls, out: Path, wanted: FileList) -> Self:
        """Plan a download, by comparing the files that it needs with those in the folder.

        Args:
            out: The folder that receives the files. It need not exist.
            wanted: The frames and files that were selected in the bucket.

        Returns:
            The plan. Nothing is fetched or written.

        Raises:
            Error: The folder cannot be accessed.
        """
        files = tuple(wanted.files.values())
        with writing(out):
            missing = sum(entry.size for entry in files if not (out / entry.name).exists())
        return cls(out, wanted.frames, files, missing, (*wanted.notes, *_caveats(files)))

    @property
    def total_bytes(self) -> int:
        """The size of all `files` in bytes, including those that are already in `out`."""
        return _size_of(self.files)

    def __repr__(self) -> str:
        frames = f"{self.frames:,} frame{'s' * (self.frames != 1)}"
        return f"{frames}, {len(self.files):,} files, {format_size(self.total_bytes)}"


def _size_of(entries: Iterable[ObjectInfo]) -> int:
    return sum(entry.size for entry in entries)


def format_size(size: int) -> str:
    """Format a number of bytes as MB or GB."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def md5_of(entry: ObjectInfo) -> str | None:
    """Return a file's MD5, or None if it was uploaded in parts, so that its ETag is not an MD5."""
    return entry.etag.lower() if len(entry.etag) == 32 and "-" not in entry.etag else None


def _caveats(files: tuple[ObjectInfo, ...]) -> Iterable[str]:
    if not any(entry.name.lower().endswith(CALIBRATION_NAME) for entry in files):
        yield f"The source has no {CALIBRATION_NAME}; get it at a2d2-dataset.github.io."
    if count := sum(md5_of(entry) is None for entry in files):
        yield f"Files that have no MD5, and are checked by their size alone: {count:,}."


@dataclass(frozen=True, eq=False)
class _MirrorListing:
    """A listed part of the bucket: its frames, and the size and ETag of each file."""

    frames: Dataset
    index: Index
    entries: dict[str, ObjectInfo]
    """The files by their paths. The `name` of each entry is its path too."""

    @classmethod
    def of(cls, bucket: Bucket, roots: Collection[str], extent: Extent) -> Self | None:
        """List and index a part of a bucket, or return None if it has no frames."""
        builder, entries = IndexBuilder(), {}
        for folder, listed, _ in _only_roots(bucket, roots, extent).listings():
            builder.add(bucket, runs_in(folder, [entry.name for entry in listed]))
            entries.update({folder + e.name: e._replace(name=folder + e.name) for e in listed})
        if not (index := builder.build()):
            return None
        return cls(Dataset.of(A2D2Source(index, (str(bucket),), (), None)), index, entries)

    def files(self, row: int, parts: Collection[str] = PARTS) -> list[ObjectInfo]:
        """Return the files of a frame. If it is unclear which copy is read, all are included."""
        found = (self.index.candidates(row, part) for part in PARTS if part in parts)
        return [self.entries[file.path] for files in found for file in files]

    def bus(self, scene: str) -> list[ObjectInfo]:
        """Return the bus files of a scene."""
        return [self.entries[file.path] for file in self.index.bus_candidates(scene)]

    def essentials(self) -> Iterator[ObjectInfo]:
        """Yield the calibration, the licence, the class lists and the READMEs."""
        for path, entry in self.entries.items():
            if path.count("/") <= 2 and _ESSENTIAL.fullmatch(path.rpartition("/")[2]):
                yield entry


def _only_roots(bucket: Bucket, roots: Collection[str], extent: Extent | None = None) -> Bucket:
    """Narrow a bucket, so that it skips those of A2D2's top folders that are not in `roots`."""
    others = {f"{root}/" for root in (*_LABELLED_ROOTS, *_DRIVE_ROOTS) if root not in roots}
    return replace(bucket, extent=lambda f: 0 if f in others else extent(f) if extent else None)


@dataclass(frozen=True)
class DownloadSelection:
    """The frames and modalities to download, as the arguments of `download` give them."""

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
        """The top folders of A2D2 that can hold the selected frames."""
        if self.subset is None and self.scenes:
            return *_LABELLED_ROOTS, *_DRIVE_ROOTS
        return SUBSETS[self.subset or "labelled"]

    @property
    def wanted(self) -> tuple[str, ...]:
        """The modalities to download, which are all of them if none was named."""
        return self.modalities or MODALITIES

    def files_in(self, bucket: Bucket) -> FileList:
        """Find the selected files. Scenes are listed one by one, so that a limit ends it early."""
        scenes = scenes_in(_only_roots(bucket, self.roots))
        for name in set(self.scenes).difference(scenes):
            raise RequestError(unknown("scene", name, scenes))
        scenes, found = sorted(set(self.scenes or scenes)), FileList()
        # The camera's JSON has the frame's time and the names of the lidars.
        parts = () if set(self.wanted) == {"bus"} else (*self.wanted, "info")
        with progress_bar("Listing scenes", len(scenes)) as advance:
            for scene in scenes:
                if found.frames != self.limit and (listing := self._list_scene(bucket, scene)):
                    frames = self._filter(listing.frames)[
                        : self.limit and self.limit - found.frames
                    ]
                    found.add_frames(listing, frames, parts)
                    if "bus" in self.wanted:
                        found.add(entry for name in frames.scenes for entry in listing.bus(name))
                advance(1)
        if not found.frames:
            raise MissingError(f"{bucket} has no frame that matches this selection.")
        return found

    def _list_scene(self, bucket: Bucket, scene: str) -> _MirrorListing | None:
        needed = {*self.wanted, "boxes"} if self.subset == "boxes" else self.wanted
        unneeded = tuple(f"/{folder}/" for name, folder in _FOLDERS.items() if name not in needed)
        scope = Scope([scene], self.cameras or None)
        return _MirrorListing.of(
            bucket, self.roots, lambda f: 0 if f.lower().endswith(unneeded) else scope(f)
        )

    def _filter(self, frames: Dataset) -> Dataset:
        """Keep the frames that are selected and have any of the wanted modalities."""
        keep: Bools = frames.has(*self.wanted)
        if self.split is not None:  # `select` would raise for a scene that is not in the split
            scheme, name = splits.scheme_and_name(self.split)
            masks = {splits.EVERY_FRAME: np.ones(len(frames), bool)} | frames.split_masks(scheme)
            if name not in masks:
                raise RequestError(unknown("split", self.split, masks))
            keep &= masks[name]
        cameras = set(self.cameras or CAMERAS).intersection(frames.cameras)
        return frames[keep].select(camera=cameras, has=["boxes"] if self.subset == "boxes" else ())


def sample_files(bucket: Bucket) -> FileList:
    """Choose the sample's files: complete frames of each split, and the start of a drive."""
    wanted = FileList()
    buses: dict[str, list[ObjectInfo]] = {}
    for listing, frames in (*_sample_labelled(bucket), *_sample_drive(bucket)):
        wanted.add_frames(listing, frames, PARTS)
        buses.update({scene: listing.bus(scene) for scene in frames.scenes})
    if not wanted.frames:
        raise MissingError(f"{bucket} has no frames of A2D2's {_SAMPLE_CAMERA} camera.")
    _add_buses(wanted, buses)
    return wanted


def _sample_labelled(bucket: Bucket) -> Iterator[tuple[_MirrorListing, Dataset]]:
    """Pick evenly spaced frames from each split. One scene is used, as each adds a bus file."""
    if listing := _MirrorListing.of(bucket, _LABELLED_ROOTS, Scope(cameras=[_SAMPLE_CAMERA])):
        for split in _of_camera(listing).splits().values():
            frames = _most_complete(listing, split)
            frames = frames.select(scene=frames.scenes[0])
            count = _count_within(listing, frames, _SPLIT_BYTES)
            yield listing, frames[np.arange(count) * len(frames) // count]


def _sample_drive(bucket: Bucket) -> Iterator[tuple[_MirrorListing, Dataset]]:
    """Pick the first frames of the first drive."""
    scope = Scope(scenes_in(_only_roots(bucket, _DRIVE_ROOTS))[:1], [_SAMPLE_CAMERA])

    def start(folder: str) -> int | None:
        return _DRIVE_NAMES if folder.endswith(f"cam_{_SAMPLE_CAMERA}/") else scope(folder)

    if (listing := _MirrorListing.of(bucket, _DRIVE_ROOTS, start)) and (
        frames := _of_camera(listing)
    ):
        frames = _most_complete(listing, frames)
        yield listing, frames[: _count_within(listing, frames, _DRIVE_BYTES)]


def _of_camera(listing: _MirrorListing) -> Dataset:
    return listing.frames.select(camera={_SAMPLE_CAMERA}.intersection(listing.frames.cameras))


def _most_complete(listing: _MirrorListing, frames: Dataset) -> Dataset:
    """Keep the frames that have the largest number of files."""
    has_bus = frames.has("bus")
    counts = (listing.index.locations[frames.rows] >= 0).sum(axis=1) + has_bus
    is_best: Bools = counts == counts.max()
    return frames[is_best]


def _count_within(listing: _MirrorListing, frames: Dataset, budget: int) -> int:
    """Estimate how many frames fit into `budget` bytes. The result is at least 1."""
    each = max(_size_of(listing.files(int(frames.rows[0]))), 1)
    return min(len(frames), max(1, round(budget / each)))


def _add_buses(wanted: FileList, buses: dict[str, list[ObjectInfo]]) -> None:
    """Add the bus files that fit, smallest first. A drive's is larger than the whole sample."""
    room = _BUS_BYTES
    for size, scene in sorted((_size_of(files), scene) for scene, files in buses.items()):
        if (room := room - size) >= 0:
            wanted.add(buses[scene])
        else:
            wanted.notes.append(
                f"The bus signals of {scene} ({format_size(size)}) are left out. "
                f"Add them with --scene {scene} --modality bus."
            )
