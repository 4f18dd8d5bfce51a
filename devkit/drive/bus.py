"""The vehicle's signals, signed and in SI units."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from devkit.drive.signal import Signal
from devkit.drive.times import as_time
from devkit.errors import UnknownKeyError, unknown
from devkit.source import RawSignal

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
