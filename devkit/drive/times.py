"""Timestamps, and the look-up of frames by time.

A point in time is an int64 number of microseconds. Users give durations in seconds.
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
"""The stand-in for a time that is masked or NaN. It lies outside every recording."""

PERIOD_US = 1e6 / 30
"""The time between two frames of a camera."""
_LONGEST_UNTIMED_RUN, _CLOCK_SLACK_US = 5, 4_000
_MAX_HORIZON_S = 3600


def as_times(t_us: ArrayLike) -> Ints:
    """Convert a user's times to int64 microseconds, with `NEVER` for masked and NaN values."""
    times = np.asarray(t_us)
    if times.dtype.kind not in "iuf":
        raise RequestError(f"Times are microseconds, as in sample.timestamp_us, not {t_us!r:.60}.")
    if times.dtype.kind == "f" and times.itemsize < 8:
        raise RequestError(f"Times in {times.dtype} are off by up to a minute. Keep them as int64.")
    known = (np.abs(times) < float(-NEVER)) & ~np.ma.getmask(t_us)
    return np.where(known, np.where(known, times, 0).round().astype(np.int64), NEVER)


def as_time(t_us: float) -> int:
    """Convert a user's single time to microseconds, or raise `RequestError`."""
    if (time := as_times(t_us)).ndim or time == NEVER:
        raise RequestError(f"This takes one time in microseconds, not {t_us!r:.60}.")
    return int(time)


def microseconds(name: str, seconds: float) -> int:
    """Convert the argument `name` from seconds to microseconds, or raise `RequestError`."""
    if not (isinstance(seconds, Real) and 0 <= float(seconds) < 1e6):
        raise RequestError(f"{name} is a number of seconds from 0 to a million, not {seconds!r}.")
    return round(float(seconds) * 1e6)


def as_horizons(horizons: float | Iterable[float]) -> tuple[float, ...]:
    """Check a user's seconds ahead, and round them to microseconds, or raise `RequestError`."""
    given = list(horizons) if isinstance(horizons, Iterable) else [horizons]
    if not all(isinstance(h, Real) and 1e-6 <= float(h) <= _MAX_HORIZON_S for h in given):
        raise RequestError(
            f"Horizons are seconds above 0 and up to {_MAX_HORIZON_S}, not {horizons!r:.60}."
        )
    return tuple(round(float(horizon), 6) for horizon in given)


def nearest(ascending: Ints, times: Ints) -> Ints:
    """Return the index of the closest value in `ascending` for each time. The earlier wins ties."""
    after = ascending.searchsorted(times).clip(max=len(ascending) - 1)
    before = (after - 1).clip(min=0)
    return np.where(times - ascending[before] <= ascending[after] - times, before, after)


@dataclass(frozen=True, eq=False)
class Timeline:
    """A list of frames in order of time."""

    rows: Ints
    """(N,) the frames' rows in the catalog."""
    times: Ints
    """(N,) their times in microseconds, in ascending order."""

    @classmethod
    def of(cls, rows: Ints, times: Ints) -> Self:
        """Sort frames by time, and leave out those that have no time."""
        order = np.argsort(times, kind="stable")
        return cls(rows, times)[order[times[order] != NO_TIME]]

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """Merge several timelines into one."""
        rows, times = zip(*((part.rows, part.times) for part in parts), strict=True)
        return cls.of(np.concatenate(rows), np.concatenate(times))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Array | slice) -> Self:
        return type(self)(self.rows[which], self.times[which])

    def between(self, start_us: int, end_us: int) -> Self:
        """Select the frames from `start_us` up to, but not including, `end_us`."""
        return self[slice(*self.times.searchsorted([start_us, end_us]))]

    def nearest(self, t_us: int, tolerance_us: int) -> int | None:
        """Return the row of the frame closest to a time, or None if none is within tolerance."""
        near = self.between(t_us - tolerance_us, t_us + tolerance_us + 1)
        return int(near.rows[nearest(near.times, np.array(t_us))]) if near else None


def counted_times(numbers: Array, times: Ints) -> Ints:
    """Interpolate short runs of missing times by frame number, where the frame rate is steady."""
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
    """Return the (N, 2) first and last time of each run in which `holds` is True."""
    edges = np.flatnonzero(np.diff(holds, prepend=False, append=False)).reshape(-1, 2)
    return times.take(edges - (0, 1))
