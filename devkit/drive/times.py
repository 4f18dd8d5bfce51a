"""Instants, which are int64 microseconds, and durations, which are seconds.

One camera's frames by time.

The stretches of time in which something holds.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Bools, Ints
from devkit.errors import RequestError

NO_TIME = -1
"""The time of a frame that has none."""
NEVER = -(1 << 61)
"""Stands for a time that is masked or NaN. It lies outside every recording."""


def as_times(t_us: ArrayLike) -> Ints:
    times = np.asarray(t_us)
    if times.dtype.kind not in "iuf":
        raise RequestError(
            f"Times are numbers of microseconds, such as sample.timestamp_us, not {t_us!r:.60}."
        )
    if times.dtype.kind == "f" and times.itemsize < 8:
        raise RequestError(f"Times in {times.dtype} are off by up to a minute. Keep them as int64.")
    known = (np.abs(times) < float(-NEVER)) & ~np.ma.getmask(t_us)
    return np.where(known, np.where(known, times, 0).round().astype(np.int64), NEVER)


def as_time(t_us: float) -> int:
    if (time := as_times(t_us)).ndim or time == NEVER:
        raise RequestError(f"This takes one time in microseconds, not {t_us!r:.60}.")
    return int(time)


def microseconds(name: str, seconds: float) -> int:
    if not (isinstance(seconds, Real) and 0 <= float(seconds) < 1e6):
        raise RequestError(f"{name} is a number of seconds from 0 to a million, not {seconds!r}.")
    return round(float(seconds) * 1e6)


def nearest(ascending: Ints, times: Ints) -> Ints:
    """For each time, the place of the closest in `ascending`. The earlier wins a tie."""
    after = ascending.searchsorted(times).clip(max=len(ascending) - 1)
    before = (after - 1).clip(min=0)
    return np.where(times - ascending[before] <= ascending[after] - times, before, after)


PERIOD_US = 1e6 / 30
_LONGEST_UNTIMED_RUN, _CLOCK_SLACK_US = 5, 4_000


@dataclass(frozen=True, eq=False)
class Timeline:
    rows: Ints
    times: Ints
    """Ascending."""

    @classmethod
    def of(cls, rows: Ints, times: Ints) -> Self:
        """Without the frames that have no time."""
        order = np.argsort(times, kind="stable")
        return cls(rows, times)[order[times[order] != NO_TIME]]

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        rows, times = zip(*((part.rows, part.times) for part in parts), strict=True)
        return cls.of(np.concatenate(rows), np.concatenate(times))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Array | slice) -> Self:
        return type(self)(self.rows[which], self.times[which])

    def between(self, start_us: int, end_us: int) -> Self:
        return self[slice(*self.times.searchsorted([start_us, end_us]))]

    def nearest(self, t_us: int, tolerance_us: int) -> int | None:
        """The row of the closest frame, if it is close enough."""
        near = self.between(t_us - tolerance_us, t_us + tolerance_us + 1)
        return int(near.rows[nearest(near.times, np.array(t_us))]) if near else None


def counted_times(numbers: Array, times: Ints) -> Ints:
    """Fills in short runs without a time, where the frames around them tick evenly."""
    timed, lacking = np.flatnonzero(times != NO_TIME), np.flatnonzero(times == NO_TIME)
    place = timed.searchsorted(lacking)
    enclosed = (place > 0) & (place < len(timed))
    lacking, before, after = lacking[enclosed], timed[place[enclosed] - 1], timed[place[enclosed]]
    ticks, passed = numbers[after] - numbers[before], times[after] - times[before]
    even = (ticks <= _LONGEST_UNTIMED_RUN + 1) & (abs(passed - ticks * PERIOD_US) < _CLOCK_SLACK_US)
    guess = times[before] + passed * (numbers[lacking] - numbers[before]) // ticks
    filled = times.copy()
    filled[lacking[even]] = guess[even]
    return filled


def stretches(times: Ints, holds: Bools) -> Ints:
    """(N, 2) the first and last time of each run of True."""
    edges = np.flatnonzero(np.diff(holds, prepend=False, append=False)).reshape(-1, 2)
    return times.take(edges - (0, 1))
