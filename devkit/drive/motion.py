"""How the vehicle moves between nearby times, from the best that is at hand."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from devkit.arrays import Floats, Ints
from devkit.drive.overlap import motion_from_overlap
from devkit.drive.timeline import PERIOD_US, Timeline
from devkit.drive.trajectory import Trajectory
from devkit.source import Source

_SHORT_REACH_US, _LONG_REACH_US = int(2 * PERIOD_US), 250_000


@dataclass(frozen=True, eq=False)
class Motion:
    source: Source
    files: Mapping[str, Timeline]
    """The lidar files by camera."""
    poses: Trajectory | None

    def steps(self, times: Ints, to_us: int) -> Floats:
        """(N, 4, 4) into the vehicle frame at `to_us` from that at each time; NaN if unknown."""
        steps = np.where((times == to_us)[:, None, None], np.eye(4), np.nan)
        witnesses = self._witnesses(min(times.min(), to_us), max(times.max(), to_us), to_us)
        while (unknown := np.isnan(steps[:, 0, 0])).any() and (witness := next(witnesses, None)):
            poses, reach_us = witness
            steps[unknown] = poses.relative(times[unknown], to=to_us, reach_us=reach_us)
        return steps

    def _witnesses(self, first: int, last: int, around: int) -> Iterator[tuple[Trajectory, int]]:
        """Trajectories, and how far each may be continued beyond its ends; the best first."""
        known = [self.poses] if self.poses else []
        yield from ((poses, 0) for poses in known)
        span = first - _SHORT_REACH_US, last + _SHORT_REACH_US
        cameras = [near for files in self.files.values() if len(near := files.between(*span)) > 1]
        for files in sorted(cameras, key=len, reverse=True):
            known.append(motion_from_overlap(self.source, files, around))
            yield known[-1], _SHORT_REACH_US
        yield from ((poses, _LONG_REACH_US) for poses in known)
