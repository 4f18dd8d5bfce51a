"""How the car really moves: north up the street, then round the corner."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats
from devkit.errors import RequestError
from tasnir_a2d2.synthetic.rig import ORIGIN_HEIGHT
from tasnir_a2d2.synthetic.street import LANE

STEP_US = 5_000
_QUANTITIES = "x", "y", "yaw", "speed", "distance", "curvature", "acceleration"
_STATE = np.dtype([("time_us", "<i8"), *((name, "<f8") for name in _QUANTITIES)])
_CRUISING_SPEED, _CORNERING_SPEED, _TURN_LENGTH = 8.5, 4.5, 20.0


@dataclass(frozen=True)
class Motion:
    """States every 5 ms, with straight lines between them. The car stays level."""

    states: Array

    def at(self, quantity: str, t_us: ArrayLike) -> Floats:
        """x, y, yaw, speed, distance, curvature or acceleration, in the shape of `t_us`."""
        times, wanted = self.states["time_us"], np.asarray(t_us, np.int64)
        before = (np.searchsorted(times, wanted, "right") - 1).clip(0, len(times) - 2)
        share = (wanted - times[before]) / STEP_US
        if np.any((share < 0) | (share > 1)):
            raise RequestError("The synthetic car's motion is not known so far from its images.")
        values = self.states[quantity]
        return np.asarray(values[before] + share * (values[before + 1] - values[before]))

    def world_from_vehicle(self, t_us: ArrayLike) -> Floats:
        """(4, 4) for one time, (N, 4, 4) for N."""
        x, y, yaw = (self.at(quantity, t_us) for quantity in ("x", "y", "yaw"))
        matrix = np.tile(np.eye(4), (*yaw.shape, 1, 1))
        matrix[..., 0, 0] = matrix[..., 1, 1] = np.cos(yaw)
        matrix[..., 1, 0], matrix[..., 0, 1] = np.sin(yaw), -np.sin(yaw)
        matrix[..., 0, 3], matrix[..., 1, 3], matrix[..., 2, 3] = x, y, ORIGIN_HEIGHT
        return matrix

    def within(self, first_us: int, last_us: int) -> "Motion":
        times = self.states["time_us"]
        return Motion(self.states[(first_us <= times) & (times <= last_us)])


def joined(pieces: Sequence[Motion]) -> Motion:
    """Pieces that do not overlap in time."""
    return Motion(np.sort(np.concatenate([piece.states for piece in pieces]), order="time_us"))


def route(
    first_us: int, last_us: int, *, turn_us: int, left: bool, sets_off_us: int | None = None
) -> Motion:
    """A drive that is half-way round the corner at `turn_us`, and stands until `sets_off_us`."""
    start, end = min(first_us, turn_us - 4_000_000), max(last_us, turn_us + 4_000_000)
    times = np.arange(start, end + STEP_US, STEP_US)
    from_turn, dt = (times - turn_us) / 1e6, STEP_US / 1e6
    speed = _CRUISING_SPEED - (_CRUISING_SPEED - _CORNERING_SPEED) * np.exp(-((from_turn / 3) ** 2))
    if sets_off_us is not None:
        speed *= _ramp((times - sets_off_us) / 3e6)
    distance = _integral(speed, dt)
    along = distance - np.interp(0, from_turn, distance)
    x, y, yaw, curvature = _path(along, 1 if left else -1)
    columns = [times, x, y, yaw, speed, distance, curvature, np.gradient(speed, dt)]
    states = np.asarray(np.rec.fromarrays(columns, dtype=_STATE)).view(_STATE)
    return Motion(states).within(first_us - STEP_US, last_us + STEP_US)


def _path(along: Floats, turning: int) -> list[Floats]:
    """x, y, yaw and curvature at distances from the middle of the corner, from lane to lane."""
    path = np.arange(min(along[0], -_TURN_LENGTH), max(along[-1], _TURN_LENGTH) + 0.02, 0.01)
    yaw = np.pi / 2 + turning * _heading_change(path)
    x, y = _integral(np.cos(yaw), 0.01), _integral(np.sin(yaw), 0.01)
    x += LANE - np.interp(-_TURN_LENGTH / 2, path, x)
    y += turning * LANE - np.interp(_TURN_LENGTH / 2, path, y)
    return [np.interp(along, path, values) for values in (x, y, yaw, np.gradient(yaw, 0.01))]


def _heading_change(path: Floats) -> Floats:
    """The corner, and a sway in the lane so that the wheel is turned both ways."""
    straight = np.maximum(np.abs(path) - _TURN_LENGTH / 2, 0)
    sway = 0.02 * np.sin(2 * np.pi * straight / 40) ** 3
    return np.asarray(np.pi / 2 * _ramp(path / _TURN_LENGTH + 0.5) + sway)


def _ramp(x: Floats) -> Floats:
    x = x.clip(0, 1)
    return x * x * (3 - 2 * x)


def _integral(rate: Floats, step: float) -> Floats:
    return np.asarray((np.cumsum(rate) - (rate + rate[0]) / 2) * step)
