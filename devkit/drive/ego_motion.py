"""Poses on a plane, from speed and yaw rate. Positions are complex: east + i north.

Bends a dead-reckoned course onto the GPS fixes, with a Kalman smoother.

GPS corrects the heading, the wheels' scale and the gyro's bias, and the course is then driven
again. So it has no jumps, and nearby poses stay as exact as the wheels and the gyro are.

A scene's trajectory, estimated from its bus.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Self

import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.drive.bus import Bus, Signal
from devkit.drive.gps import Track
from devkit.drive.trajectory import Trajectory
from devkit.errors import MissingError, if_present
from devkit.geometry.transform import rigid, to_rotations

STEP_US = 10_000
_NEEDED = {"vehicle_speed": "m/s", "angular_velocity_omega_z": "rad/s"}
_STANDING_STEPS_FOR_BIAS = 100


@dataclass(frozen=True, eq=False)
class Course:
    times: Ints
    position: Array
    heading: Floats
    moving_time: Floats
    """Seconds on the move so far. Errors grow with it, so a standing vehicle stays put."""

    def __getitem__(self, which: slice) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def stretches(self, gap_us: int = STEP_US) -> list[Self]:
        """The parts between the gaps in the bus that are longer than `gap_us`."""
        edges = (np.flatnonzero(np.diff(self.times) > gap_us) + 1).tolist()
        return [self[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True)]

    def from_origin(self) -> Self:
        """Starting at the origin, heading along x."""
        position = (self.position - self.position[0]) * np.exp(-1j * self.heading[0])
        return replace(self, position=position, heading=self.heading - self.heading[0])


def dead_reckoning(bus: Bus, scene: str) -> Course:
    """From the origin, heading along x. A gap is crossed at the mean of the rates at its ends."""
    for name, unit in _NEEDED.items():
        if name not in bus or bus[name].unit != unit:
            raise MissingError(f"Poses need {name} in A2D2's unit, which the bus of {scene} lacks.")
    times = _ticks(bus["vehicle_speed"])
    speed, yaw_rate = (bus[name].at(times) for name in _NEEDED)
    if not (known := np.isfinite(speed + yaw_rate)).any():
        raise MissingError(f"Poses need speed and yaw rate, which {scene} never has together.")
    times, speed, yaw_rate = times[known], speed[known], yaw_rate[known]
    moving = speed != 0
    if (~moving).sum() >= _STANDING_STEPS_FOR_BIAS:  # whatever it reads then is its bias
        yaw_rate = yaw_rate - yaw_rate[~moving].mean()
    heading = _integral(yaw_rate * moving, times)
    position = _integral(speed * np.exp(1j * heading), times)
    return Course(times, position, heading, _integral(1.0 * moving, times))


def _ticks(signal: Signal) -> Ints:
    """Even times over each part of a recording, and none in its gaps."""
    parts = np.split(
        signal.timestamps_us, np.flatnonzero(np.diff(signal.timestamps_us) > signal.max_gap_us) + 1
    )
    ticks = [np.append(np.arange(p[0], p[-1], STEP_US), p[-1]) for p in parts if len(p)]
    return np.concatenate([np.empty(0, np.int64), *ticks])


def _integral(rate: Array, times: Ints) -> Array:
    return np.append(0, np.cumsum((rate[1:] + rate[:-1]) / 2 * np.diff(times) / 1e6))


# The state: east and north (m), heading correction (rad), scale, and gyro bias (rad/s).
_INITIAL_COVARIANCE = np.diag([10.0, 10.0, 0.3, 0.02, 0.003]) ** 2
_DRIFT_A_SECOND = np.diag([0.05, 0.05, 0.001, 1e-4, 2e-5]) ** 2
_GPS_VARIANCE = 2.0**2
_OUTLIER_SIGMAS = 3
_SPREAD_SECONDS = 10
_LEAST_TRAVEL, _TRAVEL_FOR_FIRST_HEADING = 5.0, 60.0


def fitted_to_gps(course: Course, fix_times: Ints, fixes: Array) -> Course | None:
    """None if the vehicle moves too little between the fixes to tell its heading."""
    clock = np.interp(fix_times, course.times, course.moving_time)
    # While the vehicle stands, or the receiver repeats itself, a fix says nothing new.
    news = (np.diff(clock, prepend=-1) > 0) & (np.diff(fixes, prepend=np.inf) != 0)
    fix_times, fixes, clock = fix_times[news], fixes[news], clock[news]
    reckoned = np.interp(fix_times, course.times, course.position)
    if not len(fixes) or np.abs(reckoned - reckoned[0]).max() < _LEAST_TRAVEL:
        return None
    east, north, turn, scale, bias = _smoothed(reckoned, fixes, clock).T
    beyond_fixes = course.moving_time - course.moving_time.clip(clock[0], clock[-1])
    turn, scale, bias = (np.interp(course.moving_time, clock, v) for v in (turn, scale, bias))
    turn -= bias * beyond_fixes
    driven = np.cumsum(np.diff(course.position, prepend=0) * scale * np.exp(1j * turn))
    rest = east + 1j * north - np.interp(fix_times, course.times, driven)
    position = driven + np.interp(course.moving_time, *_block_means(clock, rest))
    return replace(course, position=position, heading=course.heading + turn)


def _block_means(clock: Floats, values: Array) -> tuple[Floats, Array]:
    """What is left between the fixes and the course is spread thinly, so that it bends no step."""
    count = max(1, min(len(clock), int((clock[-1] - clock[0]) / _SPREAD_SECONDS)))
    times, means = ([block.mean() for block in np.array_split(v, count)] for v in (clock, values))
    return np.array(times), np.array(means)


def _smoothed(reckoned: Array, fixes: Array, clock: Floats) -> Floats:
    """(N, 5) the state at each fix: filtered forwards, then corrected backwards."""
    state, covariance = _first_state(reckoned, fixes), _INITIAL_COVARIANCE
    steps, durations = np.diff(reckoned, prepend=reckoned[0]), np.diff(clock, prepend=clock[0])
    expected, states = np.empty((2, len(fixes), 5))
    carried, spread = np.empty((2, len(fixes), 5, 5))
    for k, (step, seconds, fix) in enumerate(zip(steps, durations, fixes, strict=True)):
        expected[k], jacobian = _advanced(state, step, seconds)
        carried[k] = jacobian @ covariance
        spread[k] = carried[k] @ jacobian.T + _DRIFT_A_SECOND * seconds
        state, covariance = _corrected(expected[k], spread[k], fix)
        states[k] = state
    gains = np.linalg.solve(spread, carried).transpose(0, 2, 1)
    for k in range(len(fixes) - 1, 0, -1):
        states[k - 1] += gains[k] @ (states[k] - expected[k])
    return np.asarray(states)


def _first_state(reckoned: Array, fixes: Array) -> Floats:
    """Medians over the first metres, so that a wild fix does no harm."""
    count = max(2, int(np.abs(np.diff(reckoned)).cumsum().searchsorted(_TRAVEL_FOR_FIRST_HEADING)))
    ours, theirs, half = reckoned[: count + 2] - reckoned[0], fixes[: count + 2], count // 2
    turns = (theirs[half:] - theirs[:-half]) * (ours[half:] - ours[:-half]).conj()
    turn = np.angle(_median(turns))
    start = _median(theirs - ours * np.exp(1j * turn))
    return np.array([start.real, start.imag, turn, 1.0, 0.0])


def _median(values: Array) -> complex:
    return complex(np.median(values.real), np.median(values.imag))


def _advanced(state: Floats, step: complex, seconds: float) -> tuple[Floats, Floats]:
    east, north, turn, scale, bias = state.tolist()
    way = step * np.exp(1j * (turn - bias * seconds / 2))
    jacobian = np.eye(5)
    jacobian[:2, 2:4] = (-scale * way.imag, way.real), (scale * way.real, way.imag)
    jacobian[2, 4] = -seconds
    moved = east + scale * way.real, north + scale * way.imag, turn - bias * seconds, scale, bias
    return np.array(moved), jacobian


def _corrected(state: Floats, covariance: Floats, fix: complex) -> tuple[Floats, Floats]:
    miss = np.array([fix.real, fix.imag]) - state[:2]
    usual = _GPS_VARIANCE + (covariance[0, 0] + covariance[1, 1]) / 2
    doubt = max(1, miss @ miss / (usual * _OUTLIER_SIGMAS**2))
    noise = np.eye(2) * (_GPS_VARIANCE + usual * (doubt - 1))
    gain = covariance[:, :2] @ np.linalg.inv(covariance[:2, :2] + noise)
    narrowed = covariance - gain @ covariance[:2]
    return state + gain @ miss, (narrowed + narrowed.T) / 2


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
