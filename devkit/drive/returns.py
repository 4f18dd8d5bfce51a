"""Telling lidar returns apart. Sensor and lidar time identify one, whichever file holds it."""

from collections.abc import Sequence

import numpy as np

from devkit.arrays import Ints
from devkit.geometry.cloud import PointCloud

_LARGEST_TABLE = 1 << 24


def identities(clouds: Sequence[PointCloud], picks: Sequence[Ints]) -> list[Ints]:
    """For the picked points of each cloud, a number that is the same for the same return."""
    names = sorted({name for cloud in clouds for name in cloud.sensor_names})
    keys = []
    for cloud, pick in zip(clouds, picks, strict=True):
        numbers = np.array([names.index(name) for name in cloud.sensor_names])
        sensors = numbers.take(cloud.sensor_id.take(pick))
        keys.append(cloud.lidar_clock_us.take(pick) * len(names) + sensors)
    return keys


def each_once(clouds: Sequence[PointCloud], start_us: int, end_us: int) -> list[PointCloud]:
    """The returns of a span of time, each left in the first cloud that has it."""
    times = [cloud.timestamp_us for cloud in clouds]
    picks = [np.flatnonzero((start_us <= time) & (time < end_us)) for time in times]
    slots, count = _table_slots(identities(clouds, picks))
    seen, parts = np.zeros(count, bool), []
    for cloud, pick, slot in zip(clouds, picks, slots, strict=True):
        new = np.flatnonzero(~seen.take(slot))
        seen[slot.take(new)] = True
        parts.append(cloud[pick.take(new)])
    return parts


def _table_slots(keys: list[Ints]) -> tuple[list[Ints], int]:
    """Small numbers in place of the keys, and how many there can be."""
    filled = [key for key in keys if len(key)]
    low = min((int(key.min()) for key in filled), default=0)
    count = max((int(key.max()) for key in filled), default=0) - low + 1
    if count <= _LARGEST_TABLE:
        return [key - low for key in keys], count
    distinct = np.unique(np.concatenate(keys))  # the lidars' clocks disagree, or one jumps
    return [distinct.searchsorted(key) for key in keys], len(distinct)
