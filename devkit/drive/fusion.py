"""Many overlapping lidar files as one cloud.

A file holds 0.2 s of returns, moved to its image's time and cut to that image's view. Since the
view moves, each file has a few returns at its edges that no other has.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from devkit.arrays import Floats
from devkit.drive.lidar_files import read_clouds
from devkit.drive.overlap import motion_from_overlap
from devkit.drive.returns import each_once
from devkit.drive.timeline import PERIOD_US, Timeline
from devkit.drive.trajectory import Trajectory
from devkit.errors import MissingError
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import Transform
from devkit.source import Source

_BEFORE_IMAGE_US, _AFTER_IMAGE_US = 124_000 + 30_000, 77_000 + 30_000  # spans vary
_SLICE_US = 200_000
_REACH_US = 250_000
_QUICK_STRIDE = 4


@dataclass(frozen=True, eq=False)
class Fusion:
    source: Source
    scene: str
    files: Mapping[str, Timeline]
    """By camera."""
    motion: Trajectory | None

    def cloud(self, start_us: int, end_us: int, at_us: int, quick: bool) -> PointCloud:
        """Each return from the start up to the end once, in the vehicle frame at `at_us`."""
        files = _joined(self._holding(start_us, end_us, quick))
        if not files:
            raise self._no_files(start_us, end_us)
        steps = self._steps(files, at_us)
        start_us = max(start_us, int(files.times[0]) - 2 * _BEFORE_IMAGE_US)
        end_us = min(end_us, int(files.times[-1]) + 2 * _AFTER_IMAGE_US)
        parts = [
            PointCloud.concatenate(moved)
            for first in range(start_us, end_us, _SLICE_US)
            if (moved := [*self._slice(files, steps, first, min(first + _SLICE_US, end_us))])
        ]
        return parts[0] if len(parts) == 1 else PointCloud.concatenate(parts)

    def step(self, from_us: int, to_us: int) -> Floats:
        """Into the vehicle frame at `to_us` from that at `from_us`; NaN if that is unknown."""
        return np.asarray(self._relative(np.array([from_us]), to_us)[0])

    def _slice(
        self, files: Timeline, steps: Mapping[int, Floats], start_us: int, end_us: int
    ) -> Iterator[PointCloud]:
        near = _near(files, start_us, end_us)
        # The closer a file's image is in time, the less its returns depend on the poses.
        order = np.argsort(np.abs(near.times - (start_us + end_us) // 2), kind="stable")
        rows = [row for row in near.rows[order].tolist() if row in steps]
        clouds = each_once(read_clouds(self.source, rows), start_us, end_us)
        for row, cloud in zip(rows, clouds, strict=True):
            matrix = steps[row] @ self.source.rig.mounts[cloud.frame].matrix
            yield cloud.transformed(Transform(matrix, "vehicle", cloud.frame))

    def _holding(self, start_us: int, end_us: int, quick: bool) -> list[Timeline]:
        return [_near(f, start_us, end_us) for f in (self._few if quick else self.files).values()]

    @cached_property
    def _few(self) -> dict[str, Timeline]:
        """Every fourth file, and those beside a missing one, still cover all of the time."""
        few = {}
        for camera, files in self.files.items():
            holes = np.diff(files.times, prepend=-np.inf, append=np.inf) > 1.5 * PERIOD_US
            regular = np.arange(len(files)) % _QUICK_STRIDE == 0
            few[camera] = files[regular | holes[:-1] | holes[1:]]
        return few

    def _steps(self, files: Timeline, at_us: int) -> dict[int, Floats]:
        """By row, the move of a file's vehicle frame to `at_us`."""
        steps = self._relative(files.times, at_us)
        if (unknown := np.isnan(steps[:, 0, 0])).any():
            close = unknown & (np.abs(files.times - at_us) <= PERIOD_US / 2)
            steps[close], unknown = np.eye(4), unknown & ~close
            problem = f"Neither bus nor lidar tells how the vehicle of {self.scene} moves"
            if unknown.all():
                raise MissingError(f"{problem} around {at_us} us. Give it: drive.with_poses(...).")
            if unknown.any() or (files.times[close] != at_us).any():
                effect = f"{unknown.sum()} lidar files are left out, and {close.sum()} not moved"
                warnings.warn(f"{problem} around {at_us} us: {effect}.", stacklevel=4)
        return dict(zip(files.rows[~unknown].tolist(), steps[~unknown], strict=True))

    def _relative(self, times: "np.ndarray", to_us: int) -> Floats:
        steps = np.full((len(times), 4, 4), np.nan)
        steps[times == to_us] = np.eye(4)
        for motion, reach_us in self._motions(
            min(times.min(), to_us), max(times.max(), to_us), to_us
        ):
            unknown = np.isnan(steps[:, 0, 0])
            steps[unknown] = motion.relative(times[unknown], to=to_us, reach_us=reach_us)
            if not np.isnan(steps).any():
                break
        return steps

    def _motions(self, first: int, last: int, around: int) -> Iterator[tuple[Trajectory, int]]:
        """What is known of the motion, and how far it may be continued: the best first."""
        known = [self.motion] if self.motion else []
        yield from ((motion, 0) for motion in known)
        margin = int(2 * PERIOD_US)
        cameras = [files.between(first - margin, last + margin) for files in self.files.values()]
        for files in sorted(filter(None, cameras), key=len, reverse=True):
            known.append(motion_from_overlap(self.source, files, around))
            yield known[-1], margin
        yield from ((motion, _REACH_US) for motion in known)

    def _no_files(self, start_us: int, end_us: int) -> MissingError:
        if not (times := _joined([*self.files.values()]).times).size:
            return MissingError(
                f"{self.scene} has no lidar files with a time. That needs the lidar folder, and "
                "the JSON files of the camera folder."
            )
        return MissingError(
            f"{self.scene} has no lidar from {start_us} to {end_us} us. Its files have times from "
            f"{times[0]} to {times[-1]} us."
        )


def _near(files: Timeline, start_us: int, end_us: int) -> Timeline:
    return files.between(start_us - _AFTER_IMAGE_US, end_us + _BEFORE_IMAGE_US)


def _joined(parts: list[Timeline]) -> Timeline:
    return Timeline.of(*(np.concatenate([getattr(p, n) for p in parts]) for n in ("rows", "times")))
