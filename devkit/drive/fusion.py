"""Many overlapping lidar files as one cloud.

A file holds 0.2 s of returns, moved to its image's time and cut to that image's view. Since the
view moves, each file has a few returns at its edges that no other has.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from devkit.arrays import Floats
from devkit.drive.lidar_files import read_clouds
from devkit.drive.motion import Motion
from devkit.drive.returns import each_once
from devkit.drive.span import Span
from devkit.drive.timeline import PERIOD_US, Timeline
from devkit.errors import MissingError
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import Transform

_SLICE_US = 200_000
_QUICK_STRIDE = 4


@dataclass(frozen=True, eq=False)
class Fusion:
    scene: str
    motion: Motion

    def cloud(self, start_us: int, end_us: int, at_us: int, quick: bool) -> PointCloud:
        """Each return from the start up to the end once, in the vehicle frame at `at_us`."""
        files = self._few_files if quick else self._all_files
        span = Span.measured(self.motion.source, files, start_us, end_us)
        if not (files := span.files_with(files, start_us, end_us)):
            raise self._no_files(start_us, end_us)
        steps = self._steps(files, at_us)
        start_us = max(start_us, int(files.times[0]) - 2 * span.before_us)
        end_us = min(end_us, int(files.times[-1]) + 2 * span.after_us)
        parts: list[PointCloud] = []
        for first, last in pairwise([*range(start_us, end_us, _SLICE_US), end_us]):
            parts += self._slice(span.files_with(files, first, last), steps, first, last)
        return PointCloud.concatenate(parts)

    def _slice(
        self, near: Timeline, steps: Mapping[int, Floats], start_us: int, end_us: int
    ) -> Iterator[PointCloud]:
        source = self.motion.source
        # The closer a file's image is in time, the less its returns depend on the poses.
        order = np.argsort(np.abs(near.times - (start_us + end_us) // 2), kind="stable")
        rows = [row for row in near.rows[order].tolist() if row in steps]
        clouds = each_once(read_clouds(source, rows), start_us, end_us)
        for row, cloud in zip(rows, clouds, strict=True):
            matrix = steps[row] @ source.rig.mounts[cloud.frame].matrix
            yield cloud.transformed(Transform(matrix, "vehicle", cloud.frame))

    @cached_property
    def _all_files(self) -> Timeline:
        return Timeline.joined(self.motion.files.values())

    @cached_property
    def _few_files(self) -> Timeline:
        return Timeline.joined(map(_thinned, self.motion.files.values()))

    def _steps(self, files: Timeline, at_us: int) -> dict[int, Floats]:
        """By row, the move of a file's vehicle frame to `at_us`."""
        steps = self.motion.steps(files.times, at_us)
        if (unknown := np.isnan(steps[:, 0, 0])).any():
            close = unknown & (np.abs(files.times - at_us) <= PERIOD_US / 2)
            steps[close], unknown = np.eye(4), unknown & ~close
            problem = f"Neither bus nor lidar tells how {self.scene} moves around {at_us} us"
            if unknown.all():
                raise MissingError(f"{problem}. drive.with_poses(...) takes a trajectory.")
            effect = f"{unknown.sum()} lidar files are left out, and {close.sum()} are not moved"
            warnings.warn(f"{problem}: {effect}.", stacklevel=4)
        return dict(zip(files.rows[~unknown].tolist(), steps[~unknown], strict=True))

    def _no_files(self, start_us: int, end_us: int) -> MissingError:
        if not (times := self._all_files.times).size:
            return MissingError(
                f"{self.scene} has no lidar files with a time. That needs the lidar folder, and "
                "the JSON files of the camera folder."
            )
        return MissingError(
            f"{self.scene} has no lidar from {start_us} to {end_us} us. Its files have times from "
            f"{times[0]} to {times[-1]} us."
        )


def _thinned(files: Timeline) -> Timeline:
    """Every fourth file, and those beside a missing one, still cover all of the time."""
    holes = np.diff(files.times, prepend=-np.inf, append=np.inf) > 1.5 * PERIOD_US
    return files[(np.arange(len(files)) % _QUICK_STRIDE == 0) | holes[:-1] | holes[1:]]
