"""The vehicle's poses on a plane, estimated from the speed, the yaw rate and GPS.

Dead reckoning gives a first path. A Kalman smoother then estimates the errors of the heading, the
wheel scale and the gyro from GPS, and the path is integrated again with these corrections. It
therefore has no jumps, and nearby poses stay as exact as the wheels and the gyro are.

Positions are complex numbers: east + i north.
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

_STEP_US = 10_000
_NEEDED = {"vehicle_speed": "m/s", "angular_velocity_omega_z": "rad/s"}
_STANDING_STEPS_FOR_BIAS = 100

# The smoother's state is east, north (m), heading correction (rad), scale and gyro bias (rad/s).
_INITIAL_COVARIANCE = np.diag([10.0, 10.0, 0.3, 0.02, 0.003]) ** 2
_PROCESS_NOISE_PER_SECOND = np.diag([0.05, 0.05, 0.001, 1e-4, 2e-5]) ** 2
_GPS_VARIANCE = 2.0**2
_OUTLIER_SIGMAS = 3
_SPREAD_SECONDS = 10
_LEAST_TRAVEL, _TRAVEL_FOR_FIRST_HEADING = 5.0, 60.0  # metres

WITH_GPS = "speed, yaw rate and GPS; x is east and y is north of the first fix"
_WITHOUT_GPS = "speed and yaw rate alone; the world is the vehicle frame at the first pose"
_CROSSABLE_GAP_US = 2_000_000


@dataclass(frozen=True)
class Poses:
    """The two trajectories that are estimated from a scene's bus."""

    world: Trajectory
    """The poses that can be placed in one world frame."""
    local: Trajectory
    """The poses of all stretches, including unplaced ones. Use it only for relative motion."""


@dataclass(frozen=True, eq=False)
class _Course:
    """A path on the plane, with one complex position and one heading for each time."""

    times: Ints
    position: Array
    heading: Floats
    moving_time: Floats
    """The seconds in motion so far. Errors grow with it, so a standing vehicle does not drift."""

    def __getitem__(self, which: slice) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def stretches(self, gap_us: int = _STEP_US) -> list[Self]:
        """Split the path at each gap in the bus that is longer than `gap_us`."""
        edges = (np.flatnonzero(np.diff(self.times) > gap_us) + 1).tolist()
        return [self[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True)]

    def from_origin(self) -> Self:
        """Move and rotate the path so that it starts at the origin, heading along x."""
        position = (self.position - self.position[0]) * np.exp(-1j * self.heading[0])
        return replace(self, position=position, heading=self.heading - self.heading[0])


def estimate_poses(bus: Bus, scene: str) -> Poses:
    """Estimate a scene's poses from its bus, or raise `MissingError` without speed and yaw rate."""
    reckoned = _dead_reckoning(bus, scene)
    stretches, track = reckoned.stretches(), if_present(partial(Track.of, bus, scene))
    fitted: list[_Course | None] = []
    if track:
        times, fixes = track.timestamps_us, track.east_north() @ np.array([1, 1j])
        for stretch in stretches:
            during = slice(*times.searchsorted([stretch.times[0], stretch.times[-1] + 1]))
            fitted.append(_fit_to_gps(stretch, times[during], fixes[during]))
    if not any(fitted):
        longest = max(reckoned.stretches(_CROSSABLE_GAP_US), key=lambda part: len(part.times))
        return Poses(*(_trajectory([c], _WITHOUT_GPS) for c in (longest.from_origin(), reckoned)))
    world = _trajectory([course for course in fitted if course], WITH_GPS)
    best = [fit or stretch for fit, stretch in zip(fitted, stretches, strict=True)]
    return Poses(world, world if all(fitted) else _trajectory(best, WITH_GPS))


def _dead_reckoning(bus: Bus, scene: str) -> _Course:
    """Integrate speed and yaw rate. A gap is crossed at the mean of the rates at its ends."""
    for name, unit in _NEEDED.items():
        if name not in bus or bus[name].unit != unit:
            raise MissingError(f"Poses need {name} in A2D2's unit, which the bus of {scene} lacks.")
    times = _ticks(bus["vehicle_speed"])
    speed, yaw_rate = (bus[name].at(times) for name in _NEEDED)
    if not (known := np.isfinite(speed + yaw_rate)).any():
        raise MissingError(f"Poses need speed and yaw rate, but {scene} never has both.")
    times, speed, yaw_rate = times[known], speed[known], yaw_rate[known]
    moving = speed != 0
    if (~moving).sum() >= _STANDING_STEPS_FOR_BIAS:  # a standing gyro reads only its bias
        yaw_rate = yaw_rate - yaw_rate[~moving].mean()
    heading = _integral(yaw_rate * moving, times)
    position = _integral(speed * np.exp(1j * heading), times)
    return _Course(times, position, heading, _integral(1.0 * moving, times))


def _ticks(signal: Signal) -> Ints:
    """Return evenly spaced times over each part of a recording, and none in its gaps."""
    times = signal.timestamps_us
    parts = np.split(times, np.flatnonzero(np.diff(times) > signal.max_gap_us) + 1)
    ticks = [np.append(np.arange(p[0], p[-1], _STEP_US), p[-1]) for p in parts if len(p)]
    return np.concatenate([np.empty(0, np.int64), *ticks])


def _integral(rate: Array, times: Ints) -> Array:
    return np.append(0, np.cumsum((rate[1:] + rate[:-1]) / 2 * np.diff(times) / 1e6))


def _fit_to_gps(course: _Course, fix_times: Ints, fixes: Array) -> _Course | None:
    """Correct a path by GPS fixes, or return None if it is too short to give a heading."""
    clock = np.interp(fix_times, course.times, course.moving_time)
    # A fix adds no information while the vehicle stands, or if it repeats the previous fix.
    informative = (np.diff(clock, prepend=-1) > 0) & (np.diff(fixes, prepend=np.inf) != 0)
    fix_times, fixes, clock = fix_times[informative], fixes[informative], clock[informative]
    reckoned = np.interp(fix_times, course.times, course.position)
    if not len(fixes) or np.abs(reckoned - reckoned[0]).max() < _LEAST_TRAVEL:
        return None
    east, north, turn, scale, bias = _smooth(reckoned, fixes, clock).T
    beyond_fixes = course.moving_time - course.moving_time.clip(clock[0], clock[-1])
    turn, scale, bias = (np.interp(course.moving_time, clock, v) for v in (turn, scale, bias))
    turn -= bias * beyond_fixes
    driven = np.cumsum(np.diff(course.position, prepend=0) * scale * np.exp(1j * turn))
    rest = east + 1j * north - np.interp(fix_times, course.times, driven)
    position = driven + np.interp(course.moving_time, *_block_means(clock, rest))
    return replace(course, position=position, heading=course.heading + turn)


def _block_means(clock: Floats, values: Array) -> tuple[Floats, Array]:
    """Average the residuals over long blocks, so that removing them bends no single step."""
    count = max(1, min(len(clock), int((clock[-1] - clock[0]) / _SPREAD_SECONDS)))
    times, means = ([block.mean() for block in np.array_split(v, count)] for v in (clock, values))
    return np.array(times), np.array(means)


def _smooth(reckoned: Array, fixes: Array, clock: Floats) -> Floats:
    """Estimate the (N, 5) state at each fix with a Rauch-Tung-Striebel smoother."""
    state, covariance = _first_state(reckoned, fixes), _INITIAL_COVARIANCE
    steps, durations = np.diff(reckoned, prepend=reckoned[0]), np.diff(clock, prepend=clock[0])
    expected, states = np.empty((2, len(fixes), 5))
    carried, spread = np.empty((2, len(fixes), 5, 5))
    for k, (step, seconds, fix) in enumerate(zip(steps, durations, fixes, strict=True)):
        expected[k], jacobian = _predict(state, step, seconds)
        carried[k] = jacobian @ covariance
        spread[k] = carried[k] @ jacobian.T + _PROCESS_NOISE_PER_SECOND * seconds
        state, covariance = _update(expected[k], spread[k], fix)
        states[k] = state
    gains = np.linalg.solve(spread, carried).transpose(0, 2, 1)
    for k in range(len(fixes) - 1, 0, -1):
        states[k - 1] += gains[k] @ (states[k] - expected[k])
    return np.asarray(states)


def _first_state(reckoned: Array, fixes: Array) -> Floats:
    """Estimate the initial state from medians over the first metres, which ignore outliers."""
    count = max(2, int(np.abs(np.diff(reckoned)).cumsum().searchsorted(_TRAVEL_FOR_FIRST_HEADING)))
    ours, theirs, half = reckoned[: count + 2] - reckoned[0], fixes[: count + 2], count // 2
    turns = (theirs[half:] - theirs[:-half]) * (ours[half:] - ours[:-half]).conj()
    turn = np.angle(_median(turns))
    start = _median(theirs - ours * np.exp(1j * turn))
    return np.array([start.real, start.imag, turn, 1.0, 0.0])


def _median(values: Array) -> complex:
    return complex(np.median(values.real), np.median(values.imag))


def _predict(state: Floats, step: complex, seconds: float) -> tuple[Floats, Floats]:
    """Advance the state by one dead-reckoned step, and return it with its Jacobian."""
    east, north, turn, scale, bias = state.tolist()
    travel = step * np.exp(1j * (turn - bias * seconds / 2))
    jacobian = np.eye(5)
    jacobian[:2, 2:4] = (-scale * travel.imag, travel.real), (scale * travel.real, travel.imag)
    jacobian[2, 4] = -seconds
    moved = (
        east + scale * travel.real,
        north + scale * travel.imag,
        turn - bias * seconds,
        scale,
        bias,
    )
    return np.array(moved), jacobian


def _update(state: Floats, covariance: Floats, fix: complex) -> tuple[Floats, Floats]:
    """Update the state and its covariance with one fix, giving less weight to an outlier."""
    innovation = np.array([fix.real, fix.imag]) - state[:2]
    usual = _GPS_VARIANCE + (covariance[0, 0] + covariance[1, 1]) / 2
    inflation = max(1, innovation @ innovation / (usual * _OUTLIER_SIGMAS**2))
    noise = np.eye(2) * (_GPS_VARIANCE + usual * (inflation - 1))
    gain = covariance[:, :2] @ np.linalg.inv(covariance[:2, :2] + noise)
    narrowed = covariance - gain @ covariance[:2]
    return state + gain @ innovation, (narrowed + narrowed.T) / 2


def _trajectory(courses: Sequence[_Course], method: str) -> Trajectory:
    parts = ((course.times, course.position, course.heading) for course in courses)
    times, position, heading = map(np.concatenate, zip(*parts, strict=True))
    level = np.zeros(len(times))
    turns = np.column_stack([level, level, np.sin(heading / 2), np.cos(heading / 2)])
    matrices = rigid(to_rotations(turns), np.column_stack([position.real, position.imag, level]))
    return Trajectory(times, matrices, method, max_gap_us=_STEP_US)
