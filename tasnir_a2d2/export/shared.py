"""Base classes and helpers that several export formats share.

Subclass `SplitJob` for a format with splits, and `DriveJob` for one that needs a drive's sweeps or
poses. The functions write `ids.csv`, and give a sample's image file and instance masks.
"""

import csv
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from devkit.arrays import Bools, Ints, UInt16s
from devkit.core.dataset import Dataset, as_dataset
from devkit.core.drive import Drive
from devkit.core.sample import Sample
from devkit.datasets.a2d2.index import CONVENTIONS
from devkit.datasets.a2d2.instances import has_sub_colors, remnants_as_crowd, without_crowds
from devkit.drive.times import NO_TIME, Timeline
from devkit.errors import MAX_SPLIT_BYTES, MAX_TRAJECTORY_BYTES, RequestError, if_present, reading
from devkit.formats.images import PNG_SIGNATURE, decode_header, encode_png, opened
from devkit.lru import LruCache
from devkit.storage.folder import file_at
from tasnir_a2d2.jobs import Job, JobFrame, Output

ESTIMATED_POSES = "A2D2 has no poses: these are estimated from the bus, or come from --poses."
SWEEP_REACH_US = 250_000  # covers half a sweep, and a file's points 0.125 s from its image
_UNTIMED_NEIGHBOURS = np.arange(-5, 6)  # a sweep uses up to 5 untimed files in a row
_NO_SPLIT = "other"
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_EXIF_ORIENTATION = 0x0112


@dataclass(frozen=True)
class SplitJob(Job):
    """Base class of jobs that sort frames into splits. They write the frames in key order."""

    training_lists: ClassVar[tuple[str, ...]] = ()
    """The lists without which the format's tools cannot train. An empty one causes a warning."""

    scheme: str | None = None
    """The split scheme: `authors` (the default on A2D2), `xmuda` or a TOML file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheme not in CONVENTIONS.split_schemes and self._scheme_digest:
            # A cluster's workers have other working folders.
            object.__setattr__(self, "scheme", str(Path(str(self.scheme)).expanduser().absolute()))

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        dataset.split_masks(self.scheme)  # a wrong scheme fails at once
        return in_key_order(super().prepare(dataset))

    @override
    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "scheme": self._scheme_digest or self.scheme}

    @override
    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        counts = Counter(self.lists_of(dataset))
        empty = [name for name in self.training_lists if name not in counts]
        if not empty and counts.keys() & {"train", "val", "test"}:
            unused = (
                f"The scheme has no split for {counts[_NO_SPLIT]:,} of the frames. They are in "
                f"`{_NO_SPLIT}`, which training does not read. To use them, give another --scheme."
            )
            return (unused,) if _NO_SPLIT in counts else ()
        places = ", ".join(f"{count:,} in {name}" for name, count in counts.items())
        return (
            f"This export cannot be trained on as it is, because no frame is in "
            f"{' or '.join(empty or ['train'])}: there are {places}. To train, select more frames, "
            "or give a --scheme that divides them into train and val, such as authors for A2D2.",
        )

    def lists_of(self, dataset: Dataset) -> list[str]:
        """Name the list that each frame is in. By default, this is its split."""
        return [self.split_of(sample) for sample in dataset]

    def split_of(self, sample: Sample) -> str:
        """Return the name of a frame's split, or `other` if it is in none."""
        masks = self._split_masks.get(
            None, lambda: as_dataset(sample).whole().split_masks(self.scheme)
        )
        return next((name for name, mask in masks.items() if mask[sample.row]), _NO_SPLIT)

    @cached_property
    def _split_masks(self) -> LruCache[None, dict[str, Bools]]:
        return LruCache(1)

    @cached_property
    def _scheme_digest(self) -> str | None:
        return _file_digest(self.scheme, MAX_SPLIT_BYTES)


@dataclass(frozen=True)
class DriveJob(Job):
    """Base class of jobs that read a drive's poses, or the lidar of neighbouring frames."""

    poses: str | Path | None = None
    """A TUM file to use instead of the trajectory that the bus gives."""

    @property
    def reach_us(self) -> int:
        """The time in microseconds around a frame in which the job reads any camera's lidar."""
        return SWEEP_REACH_US

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.poses is not None:  # a cluster's workers have other working folders
            object.__setattr__(self, "poses", Path(self.poses).expanduser().absolute())

    @override
    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "poses": self._poses_digest}

    @override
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

    @override
    def rows_read(self, samples: Dataset) -> Ints:
        around = (self._neighbours_with_untimed(part) for part in self._drives_in(samples))
        return np.concatenate([samples.rows, *around])

    @override
    def count_neighbours(self, samples: Dataset) -> int:
        return sum(len(self._neighbours(part)) for part in self._drives_in(samples))

    def drive_of(self, sample: Sample) -> Drive:
        """Open a sample's drive with `poses`. It has all cameras, since sweeps need them all."""

        def open_drive() -> Drive:
            has_poses = self.poses and sample.in_drive
            return sample.drive().with_poses(str(self.poses)) if has_poses else sample.drive()

        return self._drives.get(str(sample.scene), open_drive)

    def _drives_in(self, samples: Dataset) -> list[Dataset]:
        """Divide a task's frames by drive. The list is empty if the job reads no neighbours."""
        return [samples.select(scene=name) for name in samples.drives if self.reach_us]

    def _neighbours(self, frames: Dataset) -> Ints:
        """Return the lidar rows of all cameras within `reach_us` of some frames of one drive."""
        times = frames.readable_timestamps_us()
        if not (times := times[times != NO_TIME]).size:
            return frames.rows[:0]
        return (
            self._lidar_of(frames)[1]
            .between(times.min() - self.reach_us, times.max() + self.reach_us + 1)
            .rows
        )

    def _neighbours_with_untimed(self, frames: Dataset) -> Ints:
        """Return `_neighbours` and the lidar rows beside them, whose time may be interpolated."""
        if (frames.readable_timestamps_us() == NO_TIME).all():
            return frames.rows
        rows = self._lidar_of(frames)[0]
        wanted = np.unique(self._neighbours(frames)[:, None] + _UNTIMED_NEIGHBOURS)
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
        return _file_digest(self.poses, MAX_TRAJECTORY_BYTES)


def _file_digest(path: str | Path | None, limit: int) -> str | None:
    """Hash a file for the settings, so that a run is not resumed after the file was edited."""
    if path is None or not (file := Path(path).expanduser()).is_file():
        return None  # the code that reads the file reports the error
    return hashlib.sha256(file_at(file).read(limit)).hexdigest()[:16]


def escape_formula(cell: str) -> str:
    """Escape a CSV cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_ids(
    output: Output,
    frames: Sequence[JobFrame],
    ids: Sequence[str],
    lists: Sequence[str] | None = None,
) -> None:
    """Write `ids.csv`, which leads from the names in an export back to the frames' keys.

    Args:
        output: Takes the file.
        frames: The result of each frame. Only those that were written get a row.
        ids: For each frame, the name that the format's tools use for it.
        lists: For each frame, the list or split that it is in, if the format has any.
    """
    rows = zip(ids, lists or [""] * len(frames), frames, strict=True)
    with output.file("ids.csv") as path, path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["id", "list", "key"])
        table.writerows(map(escape_formula, (i, name, f.key)) for i, name, f in rows if f.written)


def in_key_order(dataset: Dataset) -> Dataset:
    """Sort a dataset by key, and remove repeated frames."""
    return dataset[np.unique(dataset.rows, return_index=True)[1]]


def image_file(sample: Sample) -> tuple[str, bytes]:
    """Return the extension, `png` or `jpg`, and bytes of an image. Unchanged files are reused."""
    stored = sample.encoded() or b""
    if stored.startswith(PNG_SIGNATURE) and decode_header(stored, sample.key).is_plain:
        return "png", stored
    if stored.startswith(_JPEG_SIGNATURE) and _is_upright(stored, sample.key):
        return "jpg", stored
    return "png", encode_png(sample.image())


def png_file(sample: Sample) -> bytes:
    """Return a sample's image as the bytes of a PNG file, which is the stored one if possible."""
    extension, content = image_file(sample)
    return content if extension == "png" else encode_png(sample.image())


def _is_upright(jpeg: bytes, key: str) -> bool:
    """Check that a JPEG has no Exif rotation, which loaders would not apply to its label."""
    with reading(key, "an image"), opened(jpeg, key) as image:
        return bool(image.getexif().get(_EXIF_ORIENTATION, 1) == 1)


def instance_masks(sample: Sample) -> UInt16s | None:
    """Read a sample's instances, or derive them from its label if it has no instance file.

    Only derived instances have crowd regions, which have the index 0. A derived object of which the
    view leaves only a few pixels becomes one.

    Returns:
        (H, W) `class << 10 | index`, with 0 for the background. It is None if there is no instance
        file and the label has no sub-colours.
    """
    if "instances" in sample.modalities:
        return sample.instances()
    derived = if_present(lambda: sample.instances(derived=True))
    return None if derived is None else remnants_as_crowd(derived)


def object_instances(sample: Sample) -> UInt16s | None:
    """Return the (H, W) `instance_masks` with 0 in crowd regions, or None if there are none."""
    masks = instance_masks(sample)
    return masks if masks is None or "instances" in sample.modalities else without_crowds(masks)


def derivation_notes(dataset: Dataset) -> tuple[str, ...]:
    """Return a note that says how many frames get derived instances, if any do."""
    labelled = dataset.select(has="label")
    count = len(labelled) - len(labelled.select(has="instances"))
    if not count or not has_sub_colors(labelled.stored_taxonomy):
        return ()
    return (
        f"The instances of {count:,} of {len(labelled):,} labelled frames are derived from the "
        "label, because they have no instance file. Very small objects and undecided pieces "
        "become crowd regions. A2D2's own instances are in camera_lidar_semantic_instance.",
    )
