"""The vehicle's signals, signed and in SI units.

One quantity over time.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, overload

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats, Ints, frozen
from devkit.drive.times import as_time, as_times, nearest
from devkit.errors import UnknownKeyError, unknown


@dataclass(frozen=True, eq=False)
class RawSignal:
    """A bus signal as the file has it."""

    timestamps_us: Ints
    values: Floats
    unit: str | None


@dataclass(frozen=True, eq=False)
class RawBus:
    """The signals of a scene as its bus file has them."""

    signals: Mapping[str, RawSignal]
    frame_times_us: Mapping[str, int] = field(default_factory=dict)
    """The image times by key, if the file lists frames."""


_GAP_IN_STEPS, _SHORTEST_GAP_US, _LONGEST_GAP_US = 8, 250_000, 2_000_000
_SLACK_US = 10_000, 100_000


@dataclass(frozen=True, eq=False, repr=False)
class Signal:
    """One bus signal over time."""

    timestamps_us: Ints
    """(N,) strictly ascending."""
    values: Floats
    """(N,) NaN where the sensor reported its start-up or an error."""
    unit: str | None
    discrete: bool = False
    """Whether a value holds until the next, instead of being interpolated."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "timestamps_us", frozen(self.timestamps_us, np.int64))
        object.__setattr__(self, "values", frozen(self.values))

    @classmethod
    def of(cls, raw: RawSignal) -> Self:
        """In order of time. Of values with one time, the last in the file counts."""
        times, values = raw.timestamps_us, raw.values
        if (times[1:] <= times[:-1]).any():
            times, last = np.unique(times[::-1], return_index=True)
            values = values[::-1][last]
        return cls(times, values, raw.unit, discrete=raw.unit is None)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"<Signal of {len(self):,} values{f' in {self.unit}' if self.unit else ''}>"

    @cached_property
    def max_gap_us(self) -> int:
        """A longer pause is a gap: 8 of the usual steps, but from 0.25 to 2 seconds."""
        return min(max(_GAP_IN_STEPS * self._usual_step_us, _SHORTEST_GAP_US), _LONGEST_GAP_US)

    @overload
    def at(self, t_us: float) -> float: ...
    @overload
    def at(self, t_us: Array | list[int]) -> Floats: ...
    def at(self, t_us: ArrayLike) -> float | Floats:
        """The value at one time, or at an array of them. NaN outside the recording and in gaps."""
        times = as_times(t_us)
        values = self._between_samples(times) if len(self) else np.full(times.shape, np.nan)
        return values if times.ndim else float(values)

    def sent_with(self, other: "Signal") -> Floats:
        """The values that belong to another signal's, such as signs. Stamps may differ a little."""
        times = other.timestamps_us
        if not len(self):
            return self.at(times)
        if np.array_equal(times, self.timestamps_us):
            return self.values
        place, slack_us = nearest(self.timestamps_us, times), other._usual_step_us // 2
        close = np.abs(self.timestamps_us[place] - times) <= np.clip(slack_us, *_SLACK_US)
        return np.where(close, self.values[place], self.at(times))

    @cached_property
    def _usual_step_us(self) -> int:
        return int(np.median(np.diff(self.timestamps_us))) if len(self) > 1 else 0

    def _between_samples(self, times: Ints) -> Floats:
        before = np.maximum(self.timestamps_us.searchsorted(times, "right") - 1, 0)
        after = np.minimum(before + 1, len(self) - 1)
        passed = times - self.timestamps_us[before]
        step = self.timestamps_us[after] - self.timestamps_us[before]
        last = between = self.values[before]
        if not self.discrete:
            between = last + (self.values[after] - last) * (passed / np.maximum(step, 1))
        bridged = (passed > 0) & (passed < step) & (step <= self.max_gap_us)
        return np.where(passed == 0, last, np.where(bridged, between, np.nan))


_ANGLE, _TURN_RATE = "Unit_DegreOfArc", "Unit_DegreOfArcPerSecon"
_SI = {
    _ANGLE: ("rad", math.pi / 180),
    _TURN_RATE: ("rad/s", math.pi / 180),
    "Unit_MeterPerSeconSquar": ("m/s^2", 1.0),
    "Unit_KiloMeterPerHour": ("m/s", 1 / 3.6),
    "Unit_PerCent": ("1", 0.01),
    "Unit_Bar": ("Pa", 1e5),
}


@dataclass(frozen=True)
class _Meaning:
    unit: str | None = None
    """The file's usual unit, for the signals that are converted."""
    shown_unit: str | None = None
    discrete: bool = False
    largest: float = np.inf
    """Larger values are codes for start-up and errors."""
    sign: tuple[str, int] | None = None
    """Another signal, and its value that makes this one negative."""
    renamed: str | None = None
    """The new name. Such a signal replaces its sign too, and is unknown without it."""


_MEANINGS = {
    **{f"acceleration_{axis}": _Meaning("Unit_MeterPerSeconSquar") for axis in "xyz"},
    **{f"angular_velocity_omega_{axis}": _Meaning(_TURN_RATE) for axis in "xyz"},
    **{
        f"distance_pulse_{axle}_{side}": _Meaning(discrete=True, largest=1020)
        for axle in ("front", "rear")
        for side in ("left", "right")
    },
    "accelerator_pedal": _Meaning("Unit_PerCent"),
    "brake_pressure": _Meaning("Unit_Bar"),
    "pitch_angle": _Meaning(_ANGLE),
    "roll_angle": _Meaning(_ANGLE),
    "vehicle_speed": _Meaning("Unit_KiloMeterPerHour", sign=("driving_direction", 2)),
    "latitude_degree": _Meaning(shown_unit="deg", largest=90, sign=("latitude_direction", 1)),
    "longitude_degree": _Meaning(shown_unit="deg", largest=180, sign=("longitude_direction", 1)),
    "steering_angle_calculated": _Meaning(
        _ANGLE,
        largest=614.05,
        sign=("steering_angle_calculated_sign", 1),
        renamed="steering_wheel_angle",
    ),
    "steering_angle": _Meaning(sign=("steering_angle_sign", 1), renamed="steering_link_position"),
}


class Bus(Mapping[str, Signal]):
    """Signals by name. One that A2D2 does not document keeps its values and its unit."""

    def __init__(self, raw: Mapping[str, RawSignal]) -> None:
        self.raw = raw
        """The file's own signals: its names, order, units and codes."""
        self._origins = {name: name for name in raw}
        self._signals: dict[str, Signal] = {}
        for name, meaning in _MEANINGS.items():
            if meaning.renamed and meaning.sign and name in raw:
                del self._origins[name]
                if self._origins.pop(meaning.sign[0], None):
                    self._origins[meaning.renamed] = name

    def __repr__(self) -> str:
        return f"<Bus: {', '.join(self)}>"

    def __len__(self) -> int:
        return len(self._origins)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._origins))

    def __getitem__(self, name: str) -> Signal:
        if name not in self._origins:
            hint = " The file's own is under bus.raw." * (name in self.raw)
            raise UnknownKeyError(f"{unknown('signal', name, self)}{hint}")
        if name not in self._signals:
            self._signals[name] = self._converted(self._origins[name])
        return self._signals[name]

    def at(self, t_us: int) -> dict[str, float]:
        """Every signal at one time; NaN where it is unknown."""
        time = as_time(t_us)
        return {name: signal.at(time) for name, signal in self.items()}

    def _converted(self, name: str) -> Signal:
        signal = Signal.of(self.raw[name])
        if (meaning := _MEANINGS.get(name)) is None:
            return signal
        unit, factor = meaning.shown_unit, 1.0
        if meaning.unit:
            unit, factor = _SI.get(signal.unit or meaning.unit, (signal.unit, 1.0))
        values = np.where(signal.values <= meaning.largest, signal.values * factor, np.nan)
        if meaning.sign and meaning.sign[0] in self.raw:
            flags = replace(Signal.of(self.raw[meaning.sign[0]]), discrete=True).sent_with(signal)
            values = np.where(flags == meaning.sign[1], 0.0 - np.abs(values), values)
            if meaning.renamed:
                values[~np.isin(flags, (0, 1))] = np.nan
        return replace(signal, values=values, unit=unit, discrete=meaning.discrete)
