"""What a scene holds over time: its frames, its bus and its poses."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np

from devkit.arrays import Ints
from devkit.dataset import Dataset
from devkit.drive.bus import Bus
from devkit.drive.gps import Track
from devkit.drive.missing import missing_frames, missing_motion
from devkit.drive.poses import Poses, estimate_poses
from devkit.drive.timeline import Timeline
from devkit.drive.times import as_time, microseconds
from devkit.drive.trajectory import Trajectory
from devkit.errors import MissingError, RequestError, unknown
from devkit.sample import Sample


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """The part of `Drive` that reads no lidar and no image."""

    dataset: Dataset
    """The frames of one scene. Their view is that of every sample that the drive gives."""
    given_poses: Trajectory | None = None

    def __post_init__(self) -> None:
        if not self.dataset:
            raise MissingError("The selection holds no frame of this scene.")
        rows = self.dataset.rows  # a scene's rows lie together, so the outermost two tell
        if len(self.dataset[np.array([rows.argmin(), rows.argmax()])].scenes) != 1:
            raise RequestError("A drive is one scene of A2D2: use ds.drive(scene).")

    def __repr__(self) -> str:
        return f"<Drive {self.scene}: {len(self.dataset):,} frames of {', '.join(self.cameras)}>"

    def __reduce__(self) -> tuple[type[Self], tuple[Dataset, Trajectory | None]]:
        return type(self), (self.dataset, self.given_poses)

    @cached_property
    def scene(self) -> str:
        return str(self.dataset[0].scene)

    @property
    def cameras(self) -> tuple[str, ...]:
        return self.dataset.cameras

    @property
    def start_us(self) -> int:
        """The time of the earliest image."""
        return min(int(timeline.times[0]) for timeline in self._timed())

    @property
    def end_us(self) -> int:
        """The time of the latest image."""
        return max(int(timeline.times[-1]) for timeline in self._timed())

    @property
    def bus(self) -> Bus:
        source = self.dataset.source
        return source.remember(("bus", self.scene), lambda: Bus(source.bus(self.scene).signals))

    @property
    def missing(self) -> tuple[str, ...]:
        """What the drive lacks, in words."""
        return *missing_frames(self), *missing_motion(self)

    def frames(self, camera: str) -> Dataset:
        """One camera's frames in order of time. Those without a time are left out."""
        if camera not in self._timelines:
            raise unknown(f"camera in {self.scene} named", camera, self.cameras)
        return replace(self.dataset, rows=self._timelines[camera].rows.copy())

    def surround(self, t_us: int, tolerance: float = 0.02) -> dict[str, Sample]:
        """Each camera's frame that is closest to a time, and at most `tolerance` seconds from it.

        Frames are 0.033 s apart, so a camera is absent unless it ran at that time.
        """
        time, tolerance_us = as_time(t_us), microseconds("tolerance", tolerance)
        self._timed()
        rows = {name: t.nearest(time, tolerance_us) for name, t in self._timelines.items()}
        source, view = self.dataset.source, self.dataset.view
        return {name: Sample(source, view, row) for name, row in rows.items() if row is not None}

    def gps(self) -> Track:
        return Track.of(self.bus, self.scene)

    def poses(self) -> Trajectory:
        """Estimated on a plane from speed, yaw rate and GPS, unless `with_poses` gave others."""
        return self.given_poses or self._bus_poses().world

    def with_poses(self, poses: Trajectory | str | Path) -> Self:
        """The same drive on another trajectory, or on that of a TUM file."""
        given = poses if isinstance(poses, Trajectory) else Trajectory.read_tum(poses)
        first, last = given.timestamps_us[[0, -1]]
        if last < self.start_us - 1e6 or first > self.end_us + 1e6:
            raise RequestError(
                f"The poses ({given.method}) run from {first} to {last} us, but {self.scene} runs "
                f"from {self.start_us} to {self.end_us} us. They must be on the cameras' clock."
            )
        return replace(self, given_poses=given)

    def _bus_poses(self) -> Poses:
        estimate = partial(estimate_poses, self.bus, self.scene)
        return self.dataset.source.remember(("poses", self.scene), estimate)

    @cached_property
    def _rows(self) -> dict[str, Ints]:
        """By camera, in order of frame number."""
        catalog, rows = self.dataset.source.catalog, np.sort(self.dataset.rows)
        rows = rows[np.diff(rows, prepend=-1) > 0]
        parts = np.split(rows, rows.searchsorted(catalog.starts))
        return {str(catalog.group(part[0]).camera): part for part in parts if len(part)}

    @cached_property
    def _times(self) -> dict[str, Ints]:
        read = partial(self.dataset.source.timestamps_us, lenient=True)  # one file costs one frame
        return {name: read(rows) for name, rows in self._rows.items()}

    @cached_property
    def _timelines(self) -> dict[str, Timeline]:
        return {name: Timeline.of(rows, self._times[name]) for name, rows in self._rows.items()}

    def _timed(self) -> list[Timeline]:
        if not (timelines := [timeline for timeline in self._timelines.values() if timeline]):
            raise MissingError(f"No frame of {self.scene} has a time: its camera JSONs are absent.")
        return timelines
