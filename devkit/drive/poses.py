"""A scene's trajectory, estimated from its bus."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from devkit.drive.bus import Bus
from devkit.drive.gps import Track
from devkit.drive.odometry import STEP_US, Course, dead_reckoning
from devkit.drive.rotations import rigid, to_rotations
from devkit.drive.smoothing import fitted_to_gps
from devkit.drive.trajectory import Trajectory
from devkit.errors import if_present

_WITH_GPS = "speed, yaw rate and GPS; x is east and y is north of the first fix"
_WITHOUT_GPS = "speed and yaw rate alone; the world is the vehicle frame at the first pose"
_CROSSABLE_GAP_US = 2_000_000


@dataclass(frozen=True)
class Poses:
    world: Trajectory
    local: Trajectory
    """Also has the stretches that cannot be placed, so it is good for relative poses only."""


def estimate_poses(bus: Bus, scene: str) -> Poses:
    reckoned = dead_reckoning(bus, scene)
    stretches, track = reckoned.stretches(), if_present(partial(Track.of, bus, scene))
    fitted = _fitted(stretches, track) if track else []
    if not any(fitted):
        longest = max(reckoned.stretches(_CROSSABLE_GAP_US), key=lambda part: len(part.times))
        return Poses(*(_trajectory([c], _WITHOUT_GPS) for c in (longest.from_origin(), reckoned)))
    world = _trajectory([course for course in fitted if course], _WITH_GPS)
    if all(fitted):
        return Poses(world, world)
    best = [fit or stretch for fit, stretch in zip(fitted, stretches, strict=True)]
    return Poses(world, _trajectory(best, _WITH_GPS))


def _fitted(stretches: Sequence[Course], track: Track) -> list[Course | None]:
    times, fixes = track.timestamps_us, track.east_north() @ np.array([1, 1j])
    during = [slice(*times.searchsorted([s.times[0], s.times[-1] + 1])) for s in stretches]
    return [fitted_to_gps(s, times[d], fixes[d]) for s, d in zip(stretches, during, strict=True)]


def _trajectory(courses: Sequence[Course], method: str) -> Trajectory:
    times, position, heading = (
        np.concatenate([getattr(course, name) for course in courses])
        for name in ("times", "position", "heading")
    )
    level = np.zeros(len(times))
    turns = np.column_stack([level, level, np.sin(heading / 2), np.cos(heading / 2)])
    matrices = rigid(to_rotations(turns), np.column_stack([position.real, position.imag, level]))
    return Trajectory(times, matrices, method, max_gap_us=STEP_US)
