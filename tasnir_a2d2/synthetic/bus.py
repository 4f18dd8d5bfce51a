"""The car's signals: their true values, and as its bus reports them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats, Ints
from tasnir_a2d2.synthetic.motion import Motion

LATITUDE, LONGITUDE = 48.8075, 11.3690  # of the world's origin, near Gaimersheim
_WHEELBASE, _TRACK, _STEERING_RATIO = 3.0, 1.68, 15.8
_DEGREES, _PER_CENT = "Unit_DegreOfArc", "Unit_PerCent"
_ACCELERATION = "Unit_MeterPerSeconSquar", 1.0, 200
_TURN_RATE = "Unit_DegreOfArcPerSecon", 180 / np.pi
# The unit's name, its count per SI unit, and the rate in Hz.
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
Signal = tuple[str, str | None, Ints, Array]  # name, unit, times, values


@dataclass(frozen=True)
class BusErrors:
    gyro_bias: float = 0.0  # rad/s
    speed_error: float = 0.0  # 0.01 reads 1% too fast
    gps_noise: float = 0.0  # metres, along each axis


def true_signals(motion: Motion, t_us: ArrayLike) -> dict[str, Floats]:
    """Signed and in SI units: the pedal from 0 to 1, the brake in pascals, GPS in degrees."""
    speed, curvature, forward = (motion.at(q, t_us) for q in ("speed", "curvature", "acceleration"))
    latitude, longitude = latitude_longitude(motion.at("x", t_us), motion.at("y", t_us))
    return {
        "acceleration_x": forward,
        "acceleration_y": speed**2 * curvature,
        "acceleration_z": np.full_like(speed, 9.81),
        "angular_velocity_omega_x": 0 * speed,
        "angular_velocity_omega_y": 0 * speed,
        "angular_velocity_omega_z": speed * curvature,
        "vehicle_speed": speed,
        "pitch_angle": -0.003 * forward,  # body against wheels; not in the poses
        "roll_angle": 0.005 * speed**2 * curvature,
        "accelerator_pedal": np.clip(0.02 * speed + 0.12 * forward, 0, 1),
        "brake_pressure": np.maximum(-forward - 0.4, 0) * 1.2e6,
        "steering_wheel_angle": _STEERING_RATIO * np.arctan(_WHEELBASE * curvature),
        "latitude_degree": latitude,
        "longitude_degree": longitude,
    }


def latitude_longitude(east: Floats, north: Floats) -> tuple[Floats, Floats]:
    from pyproj import Geod

    start = np.full_like(east, LONGITUDE), np.full_like(east, LATITUDE)
    azimuth, distance = np.degrees(np.arctan2(east, north)), np.hypot(east, north)
    longitude, latitude, _ = Geod(ellps="WGS84").fwd(*start, azimuth, distance)
    return np.asarray(latitude), np.asarray(longitude)


def drive_bus(motion: Motion, errors: BusErrors, rng: Generator) -> dict[str, Any]:
    """The content of a drive's bus file, over all of `motion`."""
    content = {}
    for name, unit, times, values in _reported(motion, errors, rng):
        if name == "steering_angle_calculated":
            values[:3], values[-5] = 614.10, 614.25  # the sensor's codes for init and error
        if name.startswith("distance_pulse"):
            values[0] = 1021  # reset
        content[name] = {
            "unit": unit,
            "values": [*zip(times.tolist(), values.tolist(), strict=True)],
        }
    return content


def frame_bus(motion: Motion, rng: Generator) -> dict[str, Any]:
    """The `flexray` entry of a labelled frame, over all of `motion`."""
    times = _clock(motion, 50, rng)
    steering = true_signals(motion, times)["steering_wheel_angle"]
    signals = [
        *_reported(motion, BusErrors(), rng),
        ("driving_direction", None, times, np.full(len(times), 1.0)),
        ("gear", None, times, np.full(len(times), 3.0)),
        ("steering_angle", None, times, np.abs(steering) * 9),
        ("steering_angle_sign", None, times, 1.0 * (steering < 0)),
    ]
    return {
        name: {"timestamps": times.tolist(), "values": values.tolist(), "unit": unit}
        for name, unit, times, values in signals
    }


def _reported(motion: Motion, errors: BusErrors, rng: Generator) -> Iterator[Signal]:
    for name, (unit, per_si_unit, rate) in _PLAIN_SIGNALS.items():
        times = _clock(motion, rate, rng)
        values = true_signals(motion, times)[name]
        values += errors.gyro_bias * (name == "angular_velocity_omega_z")
        values *= 1 + errors.speed_error * (name == "vehicle_speed")
        yield name, unit, times, (values * per_si_unit).round(4)
        if name == "accelerator_pedal":
            yield f"{name}_gradient_sign", None, times, 1.0 * (np.gradient(values) < 0)
    times = _clock(motion, 100, rng)
    steering = np.degrees(true_signals(motion, times)["steering_wheel_angle"])
    yield "steering_angle_calculated", _DEGREES, times, np.abs(steering).round(4)
    yield "steering_angle_calculated_sign", None, times, 1.0 * (steering < 0)
    yield from _wheel_pulses(motion, errors, _clock(motion, 50, rng))
    yield from _gps(motion, errors, rng)


def _wheel_pulses(motion: Motion, errors: BusErrors, times: Ints) -> Iterator[Signal]:
    for wheel in "front_left", "front_right", "rear_left", "rear_right":
        offset = _TRACK / 2 * (-1 if wheel.endswith("left") else 1)
        rolled = motion.at("distance", times) + offset * motion.at("yaw", times)
        pulses = rolled * (1 + errors.speed_error) // 0.024 % 1000
        yield f"distance_pulse_{wheel}", None, times, pulses


def _gps(motion: Motion, errors: BusErrors, rng: Generator) -> Iterator[Signal]:
    times = _clock(motion, 5, rng, jitter=0.35)
    east, north = (
        motion.at(axis, times) + rng.normal(0, errors.gps_noise, len(times)) for axis in "xy"
    )
    for name, values in zip(
        ("latitude", "longitude"), latitude_longitude(east, north), strict=True
    ):
        yield f"{name}_degree", _DEGREES, times, values.round(8)
        yield f"{name}_direction", None, times, np.zeros(len(times))


def _clock(motion: Motion, rate: int, rng: Generator, jitter: float = 0.02) -> Ints:
    """A signal's own times. `jitter` is a share of its period."""
    (first, last), period = motion.states["time_us"][[0, -1]], 1_000_000 // rate
    ticks = np.arange(first + rng.integers(period // 2), last - jitter * period, period)
    return np.asarray(ticks + rng.uniform(0, jitter * period, len(ticks)), np.int64)
