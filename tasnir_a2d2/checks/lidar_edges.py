"""Edges in one lidar file: where a laser leaves an object, or meets another reflectance.

One file is far too sparse for a depth image, since its rings are 2 degrees apart. Along a ring,
returns are only 0.2 degrees apart, so edges are found there. That needs no poses and no motion.
"""

import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.geometry.cloud import PointCloud

_LASERS = 16
_TIME_ROUNDING_US = 1  # the lasers of a VLP-16 fire 2.3 us apart
_SAME_SURFACE, _BEHIND = 0.05, 1.15  # relative to a return's range
_LEAST_RATIO, _REFLECTANCE_NOISE = 1.6, 6


def lidar_edges(cloud: PointCloud) -> tuple[Floats, Floats]:
    """Find the depth and reflectance edges along the rings of a cloud in a camera's frame.

    Returns:
        (N, 3) points on the edges, and (N, 3) steps from one return of the ring to the next.
    """
    edges = [np.empty((0, 2, 3))]
    for sensor in np.unique(cloud.sensor_id):
        own = np.flatnonzero(cloud.sensor_id == sensor)
        if len(own) > 2 * _LASERS:
            edges.append(_edges_of_sensor(cloud[own[np.argsort(cloud.lidar_clock_us[own])]]))
    points, steps = np.concatenate(edges).transpose(1, 0, 2)
    return points, steps


def _edges_of_sensor(cloud: PointCloud) -> Floats:
    """(N, 2, 3) points and steps, for one lidar's returns in order of time."""
    times, period = cloud.lidar_clock_us, _firing_period_us(cloud)
    # Five consecutive returns of each return's laser. The index -1 picks NaN for an absent one.
    ring = np.array([_returns_at(times, times + round(n * period)) for n in range(-2, 3)])
    xyz = np.vstack([cloud.xyz, np.full(3, np.nan)])
    ranges = np.linalg.norm(xyz, axis=1)[ring]
    reflectance = (cloud.reflectance + np.float32(_REFLECTANCE_NOISE))[ring]
    joined = np.abs(np.diff(ranges, axis=0)) < _SAME_SURFACE * ranges[2]
    # It takes two returns to end an object, because single ones are often lost.
    passes = ~(ranges < _BEHIND * ranges[2])
    changes = joined[1:].all(axis=0) & _is_step(reflectance[1:3], reflectance[3:])
    forwards = changes | (joined[1] & passes[3:].all(axis=0))
    backwards = joined[2] & passes[:2].all(axis=0)
    last = np.concatenate([cloud.xyz[forwards], cloud.xyz[backwards]])
    steps = last - xyz[np.concatenate([ring[1, forwards], ring[3, backwards]])]
    return np.stack([last + steps / 2, steps], axis=1)


def _firing_period_us(cloud: PointCloud) -> float:
    """Of the returns that follow one, the nearest is usually the same laser's next."""
    first = np.arange(0, len(cloud) - _LASERS, 7)
    later = first[:, None] + np.arange(1, _LASERS + 1)
    distances = np.linalg.norm(cloud.xyz[later] - cloud.xyz[first, None], axis=2)
    nearest = first + 1 + distances.argmin(axis=1)
    return float(np.median(cloud.lidar_clock_us[nearest] - cloud.lidar_clock_us[first]))


def _returns_at(times: Ints, wanted: Ints) -> Ints:
    """The index of the return at each wanted time, or -1."""
    places = times.searchsorted(wanted - _TIME_ROUNDING_US).clip(max=len(times) - 1)
    return np.where(np.abs(times[places] - wanted) <= _TIME_ROUNDING_US, places, -1)


def _is_step(before: Array, after: Array) -> Array:
    """Whether all values on one side are clearly above all on the other."""
    falls = before.min(axis=0) > _LEAST_RATIO * after.max(axis=0)
    return np.asarray(falls | (after.min(axis=0) > _LEAST_RATIO * before.max(axis=0)))
