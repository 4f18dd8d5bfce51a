"""Bends a dead-reckoned course onto the GPS fixes, with a Kalman smoother.

GPS corrects the heading, the wheels' scale and the gyro's bias, and the course is then driven
again. So it has no jumps, and nearby poses stay as exact as the wheels and the gyro are.
"""

from dataclasses import replace

import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.drive.odometry import Course

# The state: east and north (m), heading correction (rad), scale, and gyro bias (rad/s).
_AT_FIRST = np.diag([10.0, 10.0, 0.3, 0.02, 0.003]) ** 2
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
    state, covariance = _first_state(reckoned, fixes), _AT_FIRST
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
