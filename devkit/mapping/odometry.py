"""Lidar odometry: each sweep is registered to a map of those before it, from the bus's guess."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from devkit.arrays import Floats, Ints
from devkit.drive import Drive
from devkit.drive.drive import SWEEP_US
from devkit.errors import DataError, MissingError
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import Transform
from devkit.mapping.icp import Fit, Surface, moved, register, thinned
from devkit.mapping.voxels import one_per_voxel

# An ellipsoid around the car, whose own returns would hold it still and smear the map.
_CAR_CENTER, _CAR_SHAPE = np.array([1.5, 0, 0.3]), 1 / np.array([3.8, 1.9, 2.0]) ** 2
_MAP_VOXEL, _FARTHEST = 0.4, 60.0
_MOST_POINTS = 2500
_METRES_PER_UPDATE, _FIRST_SWEEPS = 2.5, 4
_READ_AHEAD = 3


@dataclass(frozen=True, eq=False)
class Step:
    t_us: int
    fit: Fit
    """Its pose is `world_from_vehicle`."""
    cloud: PointCloud | None
    """The sweep in the world; None where there is no readable lidar."""
    damage: DataError | None = None


def sweep_times(drive: Drive) -> Ints:
    """Ten a second, over the selected frames, wherever there is a pose to start from."""
    if not drive.dataset.select(has="lidar"):
        raise MissingError(f"This needs lidar, but the selected frames of {drive.scene} have none.")
    times = np.arange(drive.start_us, drive.end_us + SWEEP_US, SWEEP_US)
    if not len(times := times[drive.poses().covers(times)]):
        raise MissingError(f"The bus of {drive.scene} gives no pose at the selected frames' times.")
    return times


def odometry(drive: Drive, times: Ints) -> Iterator[Step]:
    """The first pose is the drive's own. Memory does not grow with the number of times."""
    guesses, surroundings = drive.poses().matrices_at(times), _Surroundings()
    correction = np.eye(4)
    for t_us, guess, reading in zip(times.tolist(), guesses, _sweeps(drive, times), strict=True):
        try:
            sweep = reading.result()
        except (MissingError, DataError) as error:
            damage = error if isinstance(error, DataError) else None
            yield Step(t_us, Fit(correction @ guess), None, damage)
            continue
        sweep = sweep[np.flatnonzero(np.square(sweep.xyz - _CAR_CENTER) @ _CAR_SHAPE > 1)]
        fit = surroundings.place(sweep.xyz, correction @ guess)
        correction = fit.pose @ np.linalg.inv(guess)
        yield Step(t_us, fit, sweep.transformed(Transform(fit.pose, "world", "vehicle")) or None)


def _sweeps(drive: Drive, times: Ints) -> Iterator[Future[PointCloud]]:
    """Read on a second thread, a few ahead of the registration."""
    with ThreadPoolExecutor(1) as reader:
        ahead: deque[Future[PointCloud]] = deque()
        for t_us in times.tolist():
            ahead.append(reader.submit(drive.sweep, t_us, quick=True))
            if len(ahead) > _READ_AHEAD:
                yield ahead.popleft()
        yield from ahead


class _Surroundings:
    """The map around the vehicle. Old points stay as they are, which holds the drift down."""

    def __init__(self) -> None:
        self._surface: Surface | None = None
        self._waiting: deque[Floats] = deque(maxlen=_FIRST_SWEEPS)
        self._updates, self._updated_at = 0, np.zeros(3)
        self._random = np.random.default_rng(0)

    def place(self, xyz: Floats, guess: Floats) -> Fit:
        """Register a sweep, and take it in."""
        xyz = thinned(xyz, _MAP_VOXEL)
        xyz = xyz[np.linalg.norm(xyz, axis=1) < _FARTHEST]
        chosen = np.sort(self._random.permutation(len(xyz))[:_MOST_POINTS])
        fit = register(xyz[chosen], self._surface, guess) if self._surface else Fit(guess)
        self._waiting.append(moved(xyz, fit.pose))
        driven = np.linalg.norm(fit.pose[:3, 3] - self._updated_at)
        if len(xyz) and (self._updates < _FIRST_SWEEPS or driven > _METRES_PER_UPDATE):
            self._update(fit.pose[:3, 3])
        return fit

    def _update(self, position: Floats) -> None:
        xyz = np.concatenate([*([self._surface.xyz] if self._surface else []), *self._waiting])
        xyz = xyz[np.linalg.norm(xyz - position, axis=1) < _FARTHEST]
        self._surface = Surface(xyz[one_per_voxel(xyz, _MAP_VOXEL, np.arange(len(xyz)))])
        self._updated_at, self._updates = position, self._updates + 1
        self._waiting.clear()
