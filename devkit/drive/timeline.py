"""One camera's frames by time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from devkit.arrays import Array, Ints
from devkit.drive.times import nearest
from devkit.source import NO_TIME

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
