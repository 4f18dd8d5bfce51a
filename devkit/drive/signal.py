"""One quantity over time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, overload

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats, Ints, frozen
from devkit.drive.times import as_times, nearest
from devkit.source import RawSignal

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
