"""The vehicle's bus signals, converted to signed values in SI units."""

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

CONTROLS = (
    "steering_wheel_angle",
    "vehicle_speed",
    "angular_velocity_omega_z",
    "accelerator_pedal",
    "brake_pressure",
)
"""The signals that end-to-end driving models learn."""
_NEGATED_BY_MIRRORING = (
    "steering_wheel_angle",
    "steering_link_position",
    "acceleration_y",
    "angular_velocity_omega_x",
    "angular_velocity_omega_z",
    "roll_angle",
)
_GAP_IN_STEPS, _SHORTEST_GAP_US, _LONGEST_GAP_US = 8, 250_000, 2_000_000
_SLACK_US = 10_000, 100_000  # the bounds on how far apart two values of one message can be stamped

_ANGLE, _TURN_RATE = "Unit_DegreOfArc", "Unit_DegreOfArcPerSecon"
_SI_UNITS = {
    _ANGLE: ("rad", math.pi / 180),
    _TURN_RATE: ("rad/s", math.pi / 180),
    "Unit_MeterPerSeconSquar": ("m/s^2", 1.0),
    "Unit_KiloMeterPerHour": ("m/s", 1 / 3.6),
    "Unit_PerCent": ("1", 0.01),
    "Unit_Bar": ("Pa", 1e5),
}


@dataclass(frozen=True)
class _SignalSpec:
    """The rule that converts one of A2D2's documented signals."""

    unit: str | None = None
    """The file's usual unit, for the signals that are converted."""
    shown_unit: str | None = None
    """The unit to report for a signal that is not converted."""
    discrete: bool = False
    largest: float = np.inf
    """Larger values are codes for start-up and errors."""
    sign: tuple[str, int] | None = None
    """The name of another signal, and the value of it that makes this signal negative."""
    renamed: str | None = None
    """The name of the signed signal, which replaces both the unsigned signal and its sign."""


_SPECS = {
    **{f"acceleration_{axis}": _SignalSpec("Unit_MeterPerSeconSquar") for axis in "xyz"},
    **{f"angular_velocity_omega_{axis}": _SignalSpec(_TURN_RATE) for axis in "xyz"},
    **{
        f"distance_pulse_{axle}_{side}": _SignalSpec(discrete=True, largest=1020)
        for axle in ("front", "rear")
        for side in ("left", "right")
    },
    "accelerator_pedal": _SignalSpec("Unit_PerCent"),
    "brake_pressure": _SignalSpec("Unit_Bar"),
    "pitch_angle": _SignalSpec(_ANGLE),
    "roll_angle": _SignalSpec(_ANGLE),
    "vehicle_speed": _SignalSpec("Unit_KiloMeterPerHour", sign=("driving_direction", 2)),
    "latitude_degree": _SignalSpec(shown_unit="deg", largest=90, sign=("latitude_direction", 1)),
    "longitude_degree": _SignalSpec(shown_unit="deg", largest=180, sign=("longitude_direction", 1)),
    "steering_angle_calculated": _SignalSpec(
        _ANGLE,
        largest=614.05,
        sign=("steering_angle_calculated_sign", 1),
        renamed="steering_wheel_angle",
    ),
    "steering_angle": _SignalSpec(
        sign=("steering_angle_sign", 1), renamed="steering_link_position"
    ),
}


def mirrored_signal(name: str) -> tuple[str, int]:
    """Return the signal and the sign that give a signal's value if left and right are swapped."""
    stem, _, side = name.rpartition("_")
    if stem.startswith("distance_pulse_"):
        return f"{stem}_{'left' if side == 'right' else 'right'}", 1
    return name, -1 if name in _NEGATED_BY_MIRRORING else 1


@dataclass(frozen=True, eq=False)
class RawSignal:
    """A bus signal with the order, values and unit of its file."""

    timestamps_us: Ints
    values: Floats
    unit: str | None


@dataclass(frozen=True, eq=False)
class RawBus:
    """The unconverted content of a scene's bus file."""

    signals: Mapping[str, RawSignal]
    frame_times_us: Mapping[str, int] = field(default_factory=dict)
    """The image times by key, if the file lists frames."""


@dataclass(frozen=True, eq=False, repr=False)
class Signal:
    """One bus signal over time."""

    timestamps_us: Ints
    """(N,) the times in microseconds, in strictly ascending order."""
    values: Floats
    """(N,) the values, with NaN where the sensor reported its start-up or an error."""
    unit: str | None
    """The unit of the values, such as `m/s`, or None if they have no unit."""
    discrete: bool = False
    """Whether a value holds until the next, instead of being interpolated."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "timestamps_us", frozen(self.timestamps_us, np.int64))
        object.__setattr__(self, "values", frozen(self.values))

    @classmethod
    def of(cls, raw: RawSignal) -> Self:
        """Sort a raw signal by time. Of several values with one time, the last one is kept.

        Args:
            raw: A signal from `bus.raw`.

        Returns:
            The signal in the file's unit. It is discrete if it has no unit.
        """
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
        """The longest pause that is interpolated: 8 median steps, limited to 0.25 to 2 seconds."""
        return min(max(_GAP_IN_STEPS * self._usual_step_us, _SHORTEST_GAP_US), _LONGEST_GAP_US)

    @overload
    def at(self, t_us: float) -> float: ...
    @overload
    def at(self, t_us: Array | list[int]) -> Floats: ...
    def at(self, t_us: ArrayLike) -> float | Floats:
        """Interpolate the signal linearly or, if it is discrete, take its last value.

        Args:
            t_us: One time or an array of times, in microseconds on the cameras' clock.

        Returns:
            A value or an array of the same shape, with NaN outside the recording and in gaps.

        Raises:
            RequestError: The times are not integers or float64.
        """
        times = as_times(t_us)
        values = self._between_samples(times) if len(self) else np.full(times.shape, np.nan)
        return values if times.ndim else float(values)

    def sent_with(self, other: "Signal") -> Floats:
        """Pair this signal with another one from the same bus message, such as its sign.

        The timestamps of the two may differ a little. Without a close one, `at` gives the value.

        Args:
            other: A signal with N values.

        Returns:
            (N,) this signal's value for each value of the other.
        """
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


class Bus(Mapping[str, Signal]):
    """A read-only mapping from names to the vehicle's signals, signed and in SI units.

    A signal that A2D2 does not document keeps its values and its unit. An unknown name raises an
    error that is both a `KeyError` and a `MissingError`.
    """

    def __init__(self, raw: Mapping[str, RawSignal]) -> None:
        self.raw = raw
        """The unconverted signals, with the file's names, order, units and error codes."""
        self._origins = {name: name for name in raw}
        self._signals: dict[str, Signal] = {}
        for name, spec in _SPECS.items():
            if spec.renamed and spec.sign and name in raw:
                del self._origins[name]
                if self._origins.pop(spec.sign[0], None):
                    self._origins[spec.renamed] = name

    def __repr__(self) -> str:
        return f"<Bus: {', '.join(self)}>"

    def __len__(self) -> int:
        return len(self._origins)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._origins))

    def __getitem__(self, name: str) -> Signal:
        if name not in self._origins:
            hint = " The unconverted signal is under bus.raw." * (name in self.raw)
            raise UnknownKeyError(f"{unknown('signal', name, self)}{hint}")
        if name not in self._signals:
            self._signals[name] = self._converted(self._origins[name])
        return self._signals[name]

    def at(self, t_us: int) -> dict[str, float]:
        """Interpolate every signal at one time.

        Args:
            t_us: The time in microseconds, on the cameras' clock.

        Returns:
            Each signal's value by name, or NaN where it is unknown.

        Raises:
            RequestError: `t_us` is not a single number.
        """
        time = as_time(t_us)
        return {name: signal.at(time) for name, signal in self.items()}

    def _converted(self, name: str) -> Signal:
        signal = Signal.of(self.raw[name])
        if (spec := _SPECS.get(name)) is None:
            return signal
        unit, factor = spec.shown_unit, 1.0
        if spec.unit:
            unit, factor = _SI_UNITS.get(signal.unit or spec.unit, (signal.unit, 1.0))
        values = np.where(signal.values <= spec.largest, signal.values * factor, np.nan)
        if spec.sign and spec.sign[0] in self.raw:
            flags = replace(Signal.of(self.raw[spec.sign[0]]), discrete=True).sent_with(signal)
            values = np.where(flags == spec.sign[1], 0.0 - np.abs(values), values)
            if spec.renamed:
                values[~np.isin(flags, (0, 1))] = np.nan
        return replace(signal, values=values, unit=unit, discrete=spec.discrete)
