"""What the formats with a trajectory share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from devkit.arrays import Ints
from devkit.dataset import Dataset
from devkit.errors import RequestError
from devkit.limits import MAX_TRAJECTORY_BYTES
from devkit.sample import Sample
from devkit.source import NO_TIME
from tasnir_a2d2.export.shared import file_digest
from tasnir_a2d2.jobs import Job

if TYPE_CHECKING:
    from devkit.drive import Drive
    from devkit.drive.timeline import Timeline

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
        around = (_with_untimed(part, self.reach_us) for part in self._drives_in(samples))
        return np.concatenate([samples.rows, *around])

    def count_neighbours(self, samples: Dataset) -> int:
        return sum(len(_around(part, self.reach_us)) for part in self._drives_in(samples))

    def _drives_in(self, samples: Dataset) -> list[Dataset]:
        return [samples.select(scene=name) for name in samples.drives if self.reach_us]

    def drive_of(self, sample: Sample) -> "Drive":
        """With all cameras, whichever were selected, since each has a part of a sweep."""

        def opened() -> "Drive":
            is_posed = self.poses and in_drive(sample)
            return sample.drive().with_poses(str(self.poses)) if is_posed else sample.drive()

        key = "export drive", sample.scene, self.poses, self._poses_digest
        return sample.source.remember(key, opened)

    @cached_property
    def _poses_digest(self) -> str | None:
        return file_digest(self.poses, MAX_TRAJECTORY_BYTES)


def in_drive(sample: Sample) -> bool:
    return sample.source.is_drive(str(sample.scene))


def times_of(frames: Dataset) -> Ints:
    """`NO_TIME` for a frame without a readable one."""
    return frames.source.timestamps_us(frames.rows, lenient=True)


def _around(frames: Dataset, reach_us: int) -> Ints:
    """Return the rows with lidar and a time, of all cameras, around some frames of one drive."""
    times = times_of(frames)
    if not (times := times[times != NO_TIME]).size:
        return frames.rows[:0]
    return _lidar_of(frames)[1].between(times.min() - reach_us, times.max() + reach_us + 1).rows


def _with_untimed(frames: Dataset, reach_us: int) -> Ints:
    """Add the rows next to those of `_around`, whose time may be counted from their neighbours."""
    if (times_of(frames) == NO_TIME).all():
        return frames.rows
    rows = _lidar_of(frames)[0]
    wanted = np.unique(_around(frames, reach_us)[:, None] + _UNTIMED_NEIGHBOURS)
    return wanted[rows.searchsorted(wanted, "right") > rows.searchsorted(wanted)]


def _lidar_of(frames: Dataset) -> tuple[Ints, "Timeline"]:
    """Return all rows of the drive that have lidar, in ascending order and by their time."""
    from devkit.drive.timeline import Timeline

    def listed() -> tuple[Ints, Timeline]:
        drive = frames[0].drive().dataset.select(has="lidar")
        return drive.rows, Timeline.of(drive.rows, times_of(drive))

    return frames.source.remember(("lidar", frames[0].scene), listed)
