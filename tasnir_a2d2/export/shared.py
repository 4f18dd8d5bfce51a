"""What several formats need of a sample.

The instance masks that exports write.

What the formats with a trajectory share.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from devkit.arrays import Bools, Ints, UInt16s
from devkit.core.dataset import Dataset, as_dataset
from devkit.core.drive import Drive
from devkit.core.sample import Sample
from devkit.datasets.a2d2.index import CONVENTIONS
from devkit.datasets.a2d2.instances import (
    has_sub_colors,
    is_crowd,
    remnants_as_crowd,
    without_crowds,
)
from devkit.drive.times import NO_TIME, Timeline
from devkit.errors import MAX_SPLIT_BYTES, MAX_TRAJECTORY_BYTES, RequestError, if_present, reading
from devkit.formats import images
from devkit.formats.images import PNG_SIGNATURE, encode_png
from devkit.lru import LruCache
from devkit.storage.folder import file_at
from tasnir_a2d2.jobs import Job

NO_SPLIT = "other"
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_EXIF_ORIENTATION = 0x0112


@dataclass(frozen=True)
class SplitJob(Job):
    """A format that sorts frames into splits."""

    scheme: str | None = None
    """`authors` (the default on A2D2), `xmuda` or a TOML file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheme not in CONVENTIONS.split_schemes and self._scheme_digest:
            # A cluster's workers have other working folders.
            object.__setattr__(self, "scheme", str(Path(str(self.scheme)).expanduser().absolute()))

    def prepare(self, dataset: Dataset) -> Dataset:
        dataset.split_masks(self.scheme)  # a wrong scheme fails at once
        return in_key_order(super().prepare(dataset))

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "scheme": self._scheme_digest or self.scheme}

    def split_of(self, sample: Sample) -> str:
        masks = self._split_masks.get(
            None, lambda: as_dataset(sample).whole().split_masks(self.scheme)
        )
        return next((name for name, mask in masks.items() if mask[sample.row]), NO_SPLIT)

    @cached_property
    def _split_masks(self) -> LruCache[None, dict[str, Bools]]:
        return LruCache(1)

    @cached_property
    def _scheme_digest(self) -> str | None:
        return file_digest(self.scheme, MAX_SPLIT_BYTES)


def file_digest(path: str | Path | None, limit: int) -> str | None:
    """For settings, so that a run is not resumed with an edited file."""
    if path is None or not (file := Path(path).expanduser()).is_file():
        return None  # whatever reads the file says what is wrong
    return hashlib.sha256(file_at(file).read(limit)).hexdigest()[:16]


def as_text(cell: str) -> str:
    """Escape a CSV cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def in_key_order(dataset: Dataset) -> Dataset:
    """With each frame once."""
    return dataset[np.unique(dataset.rows, return_index=True)[1]]


def image_file(sample: Sample) -> tuple[str, bytes]:
    """`png` or `jpg`, and the file. It is the stored one wherever the pixels are unchanged."""
    stored = sample.encoded() or b""
    if stored.startswith(PNG_SIGNATURE) and images.decode_header(stored, sample.key).is_plain:
        return "png", stored
    if stored.startswith(_JPEG_SIGNATURE) and _is_upright(stored, sample.key):
        return "jpg", stored
    return "png", encode_png(sample.image())


def png_file(sample: Sample) -> bytes:
    ending, content = image_file(sample)
    return content if ending == "png" else encode_png(sample.image())


def _is_upright(jpeg: bytes, key: str) -> bool:
    """Loaders turn a JPEG as its Exif says, and it would then no longer fit its label."""
    with reading(key, "an image"), images.opened(jpeg, key) as image:
        return bool(image.getexif().get(_EXIF_ORIENTATION, 1) == 1)


@dataclass(frozen=True)
class InstanceMasks:
    """The objects and crowd regions of a sample. Only derived instances have crowd regions."""

    values: UInt16s
    """(H, W) `class << 10 | index` of objects and crowd regions alike, and 0 elsewhere."""
    derived: bool
    """Whether they come from the label, because the frame has no instance file."""

    def is_crowd(self, value: int) -> bool:
        """Whether this one of `values` is a crowd region."""
        return self.derived and is_crowd(value)

    def objects(self) -> UInt16s:
        """(H, W) `values`, with 0 in the crowd regions."""
        return without_crowds(self.values) if self.derived else self.values


def instance_masks(sample: Sample) -> InstanceMasks | None:
    """The stored instances, or else the derived ones, or None if the label has no sub-colours.

    A derived object of which the view leaves only a few pixels becomes a crowd region.
    """
    if "instances" in sample.modalities:
        return InstanceMasks(sample.instances(), derived=False)
    derived = if_present(lambda: sample.instances(derived=True))
    return None if derived is None else InstanceMasks(remnants_as_crowd(derived), derived=True)


def derivation_notes(dataset: Dataset) -> tuple[str, ...]:
    """Say how many frames get derived instances, if any do."""
    labelled = dataset.select(has="label")
    count = len(labelled) - len(labelled.select(has="instances"))
    if not count or not has_sub_colors(labelled.stored_taxonomy):
        return ()
    return (
        f"The instances of {count:,} of {len(labelled):,} labelled frames are derived from the "
        "label, because they have no instance file. Very small objects and undecided pieces "
        "become crowd regions. A2D2's own instances are in camera_lidar_semantic_instance.",
    )


def best_instances(sample: Sample) -> UInt16s | None:
    """The objects of `instance_masks`, for formats in which a crowd region has no instance."""
    masks = instance_masks(sample)
    return masks.objects() if masks else None


ESTIMATED_POSES = "A2D2 has no poses: these are estimated from the bus, or come from --poses."
SWEEP_REACH_US = 250_000  # half a sweep, and the 0.125 s that a file reaches from its image
_UNTIMED_NEIGHBOURS = np.arange(-5, 6)  # sweeps use so many files in a row without a time


@dataclass(frozen=True)
class DriveJob(Job):
    poses: str | Path | None = None
    """A TUM file to use instead of the trajectory that the bus gives."""

    @property
    def reach_us(self) -> int:
        """How far from its frames' times the job reads a drive's lidar, of any camera."""
        return SWEEP_REACH_US

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.poses is not None:  # a cluster's workers have other working folders
            object.__setattr__(self, "poses", Path(self.poses).expanduser().absolute())

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "poses": self._poses_digest}

    def prepare(self, dataset: Dataset) -> Dataset:
        usable = super().prepare(dataset)
        if self.poses:
            if not usable.drives:
                raise RequestError(f"{self.poses} is a trajectory, but the selection has no drive.")
            if len(usable.drives) > 1:
                raise RequestError(
                    f"{self.poses} is the trajectory of one drive, but the selection has "
                    f"{len(usable.drives)}. Choose one with --scene."
                )
            self.drive_of(usable.select(scene=usable.drives)[0])  # a bad file fails at once
        return usable

    def rows_read(self, samples: Dataset) -> Ints:
        around = (self._with_untimed(part) for part in self._drives_in(samples))
        return np.concatenate([samples.rows, *around])

    def count_neighbours(self, samples: Dataset) -> int:
        return sum(len(self._around(part)) for part in self._drives_in(samples))

    def _drives_in(self, samples: Dataset) -> list[Dataset]:
        return [samples.select(scene=name) for name in samples.drives if self.reach_us]

    def drive_of(self, sample: Sample) -> Drive:
        """With all cameras, whichever were selected, since each has a part of a sweep."""

        def opened() -> Drive:
            is_posed = self.poses and sample.in_drive
            return sample.drive().with_poses(str(self.poses)) if is_posed else sample.drive()

        return self._drives.get(str(sample.scene), opened)

    def _around(self, frames: Dataset) -> Ints:
        """Return the timed lidar rows, of all cameras, around some frames of one drive."""
        times = frames.readable_timestamps_us()
        if not (times := times[times != NO_TIME]).size:
            return frames.rows[:0]
        return (
            self._lidar_of(frames)[1]
            .between(times.min() - self.reach_us, times.max() + self.reach_us + 1)
            .rows
        )

    def _with_untimed(self, frames: Dataset) -> Ints:
        """Add the rows next to those of `_around`, whose time may be interpolated."""
        if (frames.readable_timestamps_us() == NO_TIME).all():
            return frames.rows
        rows = self._lidar_of(frames)[0]
        wanted = np.unique(self._around(frames)[:, None] + _UNTIMED_NEIGHBOURS)
        return wanted[rows.searchsorted(wanted, "right") > rows.searchsorted(wanted)]

    def _lidar_of(self, frames: Dataset) -> tuple[Ints, Timeline]:
        """Return all rows of the drive that have lidar, in ascending order and by their time."""

        def listed() -> tuple[Ints, Timeline]:
            drive = frames[0].drive().dataset.select(has="lidar")
            return drive.rows, Timeline.of(drive.rows, drive.readable_timestamps_us())

        return self._lidar_files.get(str(frames[0].scene), listed)

    @cached_property
    def _drives(self) -> LruCache[str, Drive]:
        return LruCache()

    @cached_property
    def _lidar_files(self) -> LruCache[str, tuple[Ints, Timeline]]:
        return LruCache()

    @cached_property
    def _poses_digest(self) -> str | None:
        return file_digest(self.poses, MAX_TRAJECTORY_BYTES)
