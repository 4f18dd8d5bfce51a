"""Instants, which are int64 microseconds, and durations, which are seconds."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Ints
from devkit.errors import RequestError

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
