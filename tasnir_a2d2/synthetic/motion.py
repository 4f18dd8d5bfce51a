"""The synthetic car's true motion, and the bus signals that report it.

The car drives north along a street of the town, and then turns left or right at the crossing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats, Ints
from devkit.errors import RequestError
from tasnir_a2d2.synthetic.rig import ORIGIN_HEIGHT
from tasnir_a2d2.synthetic.town import LANE

STEP_US = 5_000
_QUANTITIES = "x", "y", "yaw", "speed", "distance", "curvature", "acceleration"
_STATE = np.dtype([("time_us", "<i8"), *((name, "<f8") for name in _QUANTITIES)])
_CRUISING_SPEED, _CORNERING_SPEED, _TURN_LENGTH = 8.5, 4.5, 20.0

_LATITUDE, _LONGITUDE = 48.8075, 11.3690  # of the world's origin, near Gaimersheim
_WHEELBASE, _TRACK_WIDTH, _STEERING_RATIO = 3.0, 1.68, 15.8
_DEGREES, _PER_CENT = "Unit_DegreOfArc", "Unit_PerCent"
_ACCELERATION = "Unit_MeterPerSeconSquar", 1.0, 200
_TURN_RATE = "Unit_DegreOfArcPerSecon", 180 / np.pi
# Each signal's unit, the factor from SI to that unit, and its rate in Hz.
_PLAIN_SIGNALS: dict[str, tuple[str, float, int]] = {
    "acceleration_x": _ACCELERATION,
    "acceleration_y": _ACCELERATION,
    "acceleration_z": _ACCELERATION,
    "angular_velocity_omega_x": (*_TURN_RATE, 100),
    "angular_velocity_omega_y": (*_TURN_RATE, 100),
    "angular_velocity_omega_z": (*_TURN_RATE, 200),
    "vehicle_speed": ("Unit_KiloMeterPerHour", 3.6, 50),
    "pitch_angle": (_DEGREES, 180 / np.pi, 100),
    "roll_angle": (_DEGREES, 180 / np.pi, 100),
    "accelerator_pedal": (_PER_CENT, 100, 100),
    "brake_pressure": ("Unit_Bar", 1e-5, 200),
}
_Signal = tuple[str, str | None, Ints, Array]  # name, unit, times, values


@dataclass(frozen=True)
class TrueMotion:
    """The car's true states at every 5 ms, which are interpolated linearly. The car stays level."""

    states: Array

    def at(self, quantity: str, t_us: ArrayLike) -> Floats:
        """Interpolate x, y, yaw, speed, distance, curvature or acceleration, in SI units."""
        times, wanted = self.states["time_us"], np.asarray(t_us, np.int64)
        before = (np.searchsorted(times, wanted, "right") - 1).clip(0, len(times) - 2)
        share = (wanted - times[before]) / STEP_US
        if np.any((share < 0) | (share > 1)):
            raise RequestError("The synthetic car's motion is not known at this time.")
        values = self.states[quantity]
        return np.asarray(values[before] + share * (values[before + 1] - values[before]))

    def world_from_vehicle(self, t_us: ArrayLike) -> Floats:
        """Compute the car's pose in the world: (4, 4) for one time, or (N, 4, 4) for N times."""
        x, y, yaw = (self.at(quantity, t_us) for quantity in ("x", "y", "yaw"))
        matrix = np.tile(np.eye(4), (*yaw.shape, 1, 1))
        matrix[..., 0, 0] = matrix[..., 1, 1] = np.cos(yaw)
        matrix[..., 1, 0], matrix[..., 0, 1] = np.sin(yaw), -np.sin(yaw)
        matrix[..., 0, 3], matrix[..., 1, 3], matrix[..., 2, 3] = x, y, ORIGIN_HEIGHT
        return matrix

    def within(self, first_us: int, last_us: int) -> "TrueMotion":
        """Return the part of the motion between two times, including both."""
        times = self.states["time_us"]
        return TrueMotion(self.states[(first_us <= times) & (times <= last_us)])


def concatenate_motions(pieces: Sequence[TrueMotion]) -> TrueMotion:
    """Combine motions that do not overlap in time into one."""
    return TrueMotion(np.sort(np.concatenate([piece.states for piece in pieces]), order="time_us"))


def route(
    first_us: int, last_us: int, *, turn_us: int, left: bool, start_moving_us: int | None = None
) -> TrueMotion:
    """Plan a drive that is halfway round the corner at `turn_us`. It may start from standstill."""
    start, end = min(first_us, turn_us - 4_000_000), max(last_us, turn_us + 4_000_000)
    times = np.arange(start, end + STEP_US, STEP_US)
    from_turn, dt = (times - turn_us) / 1e6, STEP_US / 1e6
    speed = _CRUISING_SPEED - (_CRUISING_SPEED - _CORNERING_SPEED) * np.exp(-((from_turn / 3) ** 2))
    if start_moving_us is not None:
        speed *= _smoothstep((times - start_moving_us) / 3e6)
    distance = _integral(speed, dt)
    along = distance - np.interp(0, from_turn, distance)
    x, y, yaw, curvature = _path(along, 1 if left else -1)
    columns = [times, x, y, yaw, speed, distance, curvature, np.gradient(speed, dt)]
    states = np.asarray(np.rec.fromarrays(columns, dtype=_STATE)).view(_STATE)
    return TrueMotion(states).within(first_us - STEP_US, last_us + STEP_US)


def _path(along: Floats, turning: int) -> list[Floats]:
    """Compute x, y, yaw and curvature at signed distances from the middle of the corner."""
    path = np.arange(min(along[0], -_TURN_LENGTH), max(along[-1], _TURN_LENGTH) + 0.02, 0.01)
    yaw = np.pi / 2 + turning * _heading_change(path)
    x, y = _integral(np.cos(yaw), 0.01), _integral(np.sin(yaw), 0.01)
    x += LANE - np.interp(-_TURN_LENGTH / 2, path, x)
    y += turning * LANE - np.interp(_TURN_LENGTH / 2, path, y)
    return [np.interp(along, path, values) for values in (x, y, yaw, np.gradient(yaw, 0.01))]


def _heading_change(path: Floats) -> Floats:
    """Compute the heading of the turn, plus a slight sway so that the steering goes both ways."""
    straight = np.maximum(np.abs(path) - _TURN_LENGTH / 2, 0)
    sway = 0.02 * np.sin(2 * np.pi * straight / 40) ** 3
    return np.asarray(np.pi / 2 * _smoothstep(path / _TURN_LENGTH + 0.5) + sway)


def _smoothstep(x: Floats) -> Floats:
    x = x.clip(0, 1)
    return x * x * (3 - 2 * x)


def _integral(rate: Floats, step: float) -> Floats:
    return np.asarray((np.cumsum(rate) - (rate + rate[0]) / 2) * step)


@dataclass(frozen=True)
class BusErrors:
    """The sensor errors that are added to a synthetic bus."""

    gyro_bias: float = 0.0  # rad/s
    speed_error: float = 0.0  # 0.01 reads 1% too fast
    gps_noise: float = 0.0  # metres, along each axis


def true_signals(motion: TrueMotion, t_us: ArrayLike) -> dict[str, Floats]:
    """Compute the bus signals without errors, signed and in SI units. GPS is in degrees."""
    speed, curvature, forward = (motion.at(q, t_us) for q in ("speed", "curvature", "acceleration"))
    latitude, longitude = _latitude_longitude(motion.at("x", t_us), motion.at("y", t_us))
    return {
        "acceleration_x": forward,
        "acceleration_y": speed**2 * curvature,
        "acceleration_z": np.full_like(speed, 9.81),
        "angular_velocity_omega_x": 0 * speed,
        "angular_velocity_omega_y": 0 * speed,
        "angular_velocity_omega_z": speed * curvature,
        "vehicle_speed": speed,
        "pitch_angle": -0.003 * forward,  # of the suspension, which the poses leave out
        "roll_angle": 0.005 * speed**2 * curvature,
        "accelerator_pedal": np.clip(0.02 * speed + 0.12 * forward, 0, 1),
        "brake_pressure": np.maximum(-forward - 0.4, 0) * 1.2e6,
        "steering_wheel_angle": _STEERING_RATIO * np.arctan(_WHEELBASE * curvature),
        "latitude_degree": latitude,
        "longitude_degree": longitude,
    }


def _latitude_longitude(east: Floats, north: Floats) -> tuple[Floats, Floats]:
    from pyproj import Geod

    start = np.full_like(east, _LONGITUDE), np.full_like(east, _LATITUDE)
    azimuth, distance = np.degrees(np.arctan2(east, north)), np.hypot(east, north)
    longitude, latitude, _ = Geod(ellps="WGS84").fwd(*start, azimuth, distance)
    return np.asarray(latitude), np.asarray(longitude)


def drive_bus(motion: TrueMotion, errors: BusErrors, rng: Generator) -> dict[str, Any]:
    """Simulate the content of a drive's bus JSON file, for the whole of `motion`."""
    content = {}
    for name, unit, times, values in _reported_signals(motion, errors, rng):
        if name == "steering_angle_calculated":
            values[:3], values[-5] = 614.10, 614.25  # the sensor's codes for init and error
        if name.startswith("distance_pulse"):
            values[0] = 1021  # the code for a reset
        pairs = [*zip(times.tolist(), values.tolist(), strict=True)]
        content[name] = {"unit": unit, "values": pairs}
    return content


def frame_bus(motion: TrueMotion, rng: Generator) -> dict[str, Any]:
    """Simulate the `flexray` entry of a labelled frame's bus JSON, for the whole of `motion`."""
    times = _sample_times(motion, 50, rng)
    steering = true_signals(motion, times)["steering_wheel_angle"]
    signals = [
        *_reported_signals(motion, BusErrors(), rng),
        ("driving_direction", None, times, np.full(len(times), 1.0)),
        ("gear", None, times, np.full(len(times), 3.0)),
        ("steering_angle", None, times, np.abs(steering) * 9),
        ("steering_angle_sign", None, times, 1.0 * (steering < 0)),
    ]
    return {
        name: {"timestamps": times.tolist(), "values": values.tolist(), "unit": unit}
        for name, unit, times, values in signals
    }


def _reported_signals(motion: TrueMotion, errors: BusErrors, rng: Generator) -> Iterator[_Signal]:
    """Yield each signal as A2D2's bus reports it, in its own unit and at its own rate."""
    for name, (unit, per_si_unit, rate) in _PLAIN_SIGNALS.items():
        times = _sample_times(motion, rate, rng)
        values = true_signals(motion, times)[name]
        values += errors.gyro_bias * (name == "angular_velocity_omega_z")
        values *= 1 + errors.speed_error * (name == "vehicle_speed")
        yield name, unit, times, (values * per_si_unit).round(4)
        if name == "accelerator_pedal":
            yield f"{name}_gradient_sign", None, times, 1.0 * (np.gradient(values) < 0)
    times = _sample_times(motion, 100, rng)
    steering = np.degrees(true_signals(motion, times)["steering_wheel_angle"])
    yield "steering_angle_calculated", _DEGREES, times, np.abs(steering).round(4)
    yield "steering_angle_calculated_sign", None, times, 1.0 * (steering < 0)
    yield from _wheel_pulses(motion, errors, _sample_times(motion, 50, rng))
    yield from _gps(motion, errors, rng)


def _wheel_pulses(motion: TrueMotion, errors: BusErrors, times: Ints) -> Iterator[_Signal]:
    for wheel in "front_left", "front_right", "rear_left", "rear_right":
        offset = _TRACK_WIDTH / 2 * (-1 if wheel.endswith("left") else 1)
        rolled = motion.at("distance", times) + offset * motion.at("yaw", times)
        pulses = rolled * (1 + errors.speed_error) // 0.024 % 1000
        yield f"distance_pulse_{wheel}", None, times, pulses


def _gps(motion: TrueMotion, errors: BusErrors, rng: Generator) -> Iterator[_Signal]:
    times = _sample_times(motion, 5, rng, jitter=0.35)
    east, north = (motion.at(q, times) + rng.normal(0, errors.gps_noise, len(times)) for q in "xy")
    latitude, longitude = _latitude_longitude(east, north)
    for name, values in ("latitude", latitude), ("longitude", longitude):
        yield f"{name}_degree", _DEGREES, times, values.round(8)
        yield f"{name}_direction", None, times, np.zeros(len(times))


def _sample_times(motion: TrueMotion, rate: int, rng: Generator, jitter: float = 0.02) -> Ints:
    """Draw the timestamps of a signal with a rate in Hz. `jitter` is a fraction of its period."""
    (first, last), period = motion.states["time_us"][[0, -1]], 1_000_000 // rate
    ticks = np.arange(first + rng.integers(period // 2), last - jitter * period, period)
    return np.asarray(ticks + rng.uniform(0, jitter * period, len(ticks)), np.int64)
