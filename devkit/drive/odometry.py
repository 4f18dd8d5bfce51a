"""Poses on a plane, from speed and yaw rate. Positions are complex: east + i north."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.drive.bus import Bus
from devkit.drive.signal import Signal
from devkit.errors import MissingError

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
