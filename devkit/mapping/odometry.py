"""Lidar odometry: each sweep is registered to a map of those before it, from the bus's guess."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from devkit.arrays import Floats, Ints
from devkit.drive import Drive
from devkit.drive.drive import SWEEP_US
from devkit.errors import DataError, MissingError
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import Transform
from devkit.mapping.free_space import RangeImage
from devkit.mapping.icp import Surface, moved, thinned
from devkit.mapping.motion_filter import MotionFilter
from devkit.mapping.registration import Fit, register
from devkit.mapping.voxels import one_per_voxel

# An ellipsoid around the car, whose own returns would hold it still and smear the map.
_CAR_CENTER, _CAR_SHAPE = np.array([1.5, 0, 0.3]), 1 / np.array([3.8, 1.9, 2.0]) ** 2
_MAP_VOXEL, _FARTHEST = 0.4, 90.0
_MOST_POINTS = 2500
_METRES_PER_KEYFRAME, _METRES_PER_UPDATE, _FIRST_SWEEPS = 0.5, 5.0, 4
_METRES_TO_EARLIER = 2.0  # in which a car that keeps pace has clearly left its place
_MOST_TRIAL_SWEEPS = 100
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
    poses = drive.poses()
    guesses = poses.matrices_at(times)
    # An error in the first sweeps stays in the map, so a trial run learns the wheel scale first.
    sets_off = np.argmax(np.linalg.norm(guesses[:, :3, 3] - guesses[0, :3, 3], axis=1) > 0.1)
    trial = slice(sets_off, sets_off + _MOST_TRIAL_SWEEPS)
    motion = MotionFilter(guesses[sets_off])
    for _ in _steps(drive, times[trial], guesses[trial], motion):
        if motion.knows_bus_errors:
            break
    motion = MotionFilter(guesses[0], earlier=motion)
    # The poses also join a sweep's files, which are up to 0.1 s from its time.
    scaled = poses.matrices.copy()
    scaled[:, :3, 3] *= motion.wheel_scale
    yield from _steps(drive.with_poses(replace(poses, matrices=scaled)), times, guesses, motion)


def _steps(drive: Drive, times: Ints, guesses: Floats, motion: MotionFilter) -> Iterator[Step]:
    local_map = _LocalMap()
    for index, reading in enumerate(_sweeps(drive, times)):
        t_us = int(times[index])
        if index:
            bus_step = np.linalg.inv(guesses[index - 1]) @ guesses[index]
            motion.predict(bus_step, (t_us - times[index - 1]) / 1e6)
        try:
            sweep = reading.result()
        except (MissingError, DataError) as error:
            damage = error if isinstance(error, DataError) else None
            yield Step(t_us, Fit(motion.pose), None, damage)
            continue
        sweep = sweep[np.flatnonzero(np.square(sweep.xyz - _CAR_CENTER) @ _CAR_SHAPE > 1)]
        motion.correct(fit := local_map.place(sweep.xyz, motion.pose, motion.pose_covariance))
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


@dataclass(frozen=True, eq=False)
class _Keyframe:
    pose: Floats
    xyz: Floats
    """In the world."""
    ranges: RangeImage

    def metres_from(self, pose: Floats) -> float:
        return float(np.linalg.norm(self.pose[:3, 3] - pose[:3, 3]))


class _LocalMap:
    """The static things around the vehicle. Old points stay as they are, which limits the drift."""

    def __init__(self) -> None:
        self._surface: Surface | None = None
        self._recent: deque[_Keyframe] = deque()
        self._waiting: list[_Keyframe] = []
        self._updates = 0
        self._random = np.random.default_rng(0)

    def place(self, xyz: Floats, guess: Floats, covariance: Floats) -> Fit:
        """Register a sweep, and take it in.

        An earlier sweep shows which of its points have moved in, and it shows in turn which of the
        map's points have moved away.
        """
        ranges = RangeImage(xyz := thinned(xyz, _MAP_VOXEL))
        xyz = xyz[np.linalg.norm(xyz, axis=1) < _FARTHEST]
        while len(self._recent) > 1 and self._recent[1].metres_from(guess) > _METRES_TO_EARLIER:
            self._recent.popleft()
        if self._recent:
            earlier = self._recent[0]
            xyz = xyz[~earlier.ranges.moving(moved(xyz, guess), earlier.pose)]
        chosen = np.sort(self._random.permutation(len(xyz))[:_MOST_POINTS])
        fit = Fit(guess)
        if self._surface:
            gone = ranges.moving(self._surface.xyz, guess)
            fit = register(xyz[chosen], self._surface, guess, covariance, gone)
        if len(xyz):
            self._add(_Keyframe(fit.pose, moved(xyz, fit.pose), ranges))
        return fit

    def _add(self, new: _Keyframe) -> None:
        starting = self._updates < _FIRST_SWEEPS
        if not starting and self._recent[-1].metres_from(new.pose) < _METRES_PER_KEYFRAME:
            return
        self._recent.append(new)
        self._waiting.append(new)
        if starting or self._waiting[0].metres_from(new.pose) > _METRES_PER_UPDATE:
            self._update(new)

    def _update(self, latest: _Keyframe) -> None:
        xyz = np.concatenate([part.xyz for part in (self._surface, *self._waiting) if part])
        xyz = xyz[one_per_voxel(xyz, _MAP_VOXEL, np.arange(len(xyz)))]
        xyz = xyz[np.linalg.norm(xyz - latest.pose[:3, 3], axis=1) < _FARTHEST]
        xyz = xyz[~latest.ranges.moving(xyz, latest.pose)]
        self._surface = Surface(xyz) if len(xyz) else None
        self._waiting.clear()
        self._updates += 1
