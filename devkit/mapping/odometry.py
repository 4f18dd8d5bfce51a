"""Lidar odometry, which registers each sweep to a local map of the sweeps before it.

A Kalman filter predicts each pose from the bus, and learns the bus's errors from ICP. Points of
moving objects are left out of the registration. They are found where a sweep from another time saw
free space.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import cv2
import numpy as np

from devkit.arrays import Bools, Floats, Ints
from devkit.core.drive import SWEEP_US, Drive
from devkit.errors import DataError, MissingError
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import Transform
from devkit.mapping.icp import Fit, Surface, as_matrix, as_motion, downsample, moved, register
from devkit.mapping.voxels import one_per_voxel, voxel_keys

# The filter's state is the pose's error against the map, as a motion of six numbers in the vehicle
# frame, followed by the wheel scale and the gyro's bias.
_YAW, _FORWARD, _SCALE, _BIAS = 2, 3, 6, 7
_INITIAL_STD = np.array([0, 0, 0, 0, 0, 0, 0.05, 0.005])
# The standard deviations that a step adds. The bus gives no roll, pitch or height.
_STD_PER_SECOND = np.array([0.1, 0.1, 0.002, 0.01, 0.01, 0.3, 0, 1.5e-3])
_STD_PER_METRE = np.array([0, 0, 0, 0.01, 0.005, 0, 2.5e-4, 0])
_STD_PER_RADIAN = np.array([0, 0, 0.02, 0, 0.5, 0, 0, 0])
_KNOWN_STD = 0.002, 0.001  # of the wheel scale and the bias
_SCALE_STD_INFLATION = 5  # the trial run is overconfident, since its map had a wrong scale
# The wheel scale is estimated only after ICP has constrained forward motion for this long. Moving
# cars can mislead a few sweeps, and a wrong scale would last through a whole tunnel.
_LEAST_FIXED_METRES, _LEAST_FIXED_SWEEPS = 3.0, 5
# For the same reason, a scale that was never this certain decays to 1 in a tunnel.
_CONFIRMED_STD, _FORGETTING = 0.007, 0.1
# Until ICP checks it, the wheels' error adds up, but only over the distance since the map's update.
_MAP_AGE_METRES = 4.0

# The range images in which moving objects are found.
_LIDARS_CENTER = np.array([0.9, 0, 1.12])  # in the vehicle frame
_PIXEL = np.radians(2)
_SHAPE = 91, 181
_FARTHEST_FREE_SPACE = 35.0  # further away, a car is too small for these pixels
_MARGIN = 0.3  # metres by which a beam must have gone past a point
_CELL, _MOVING_SHARE = 1.5, 0.4
_CELL_CORNER = np.array([0, 0, -0.5])  # just above the road, so that a car's cells hold none of it

# An ellipsoid around the car, whose own body would hold the pose still and smear the map.
_CAR_CENTER, _CAR_SHAPE = np.array([1.5, 0, 0.3]), 1 / np.array([3.8, 1.9, 2.0]) ** 2
_MAP_VOXEL, _FARTHEST = 0.4, 90.0
_MOST_POINTS = 2500
_METRES_PER_KEYFRAME, _METRES_PER_UPDATE, _FIRST_SWEEPS = 0.5, 5.0, 4
_METRES_TO_EARLIER = 2.0  # over this distance, a car at our speed has clearly left its place
_MOST_TRIAL_SWEEPS = 100
_READ_AHEAD = 3


@dataclass(frozen=True, eq=False)
class Step:
    """The result of registering one sweep."""

    t_us: int
    fit: Fit
    """The registration, whose pose is `world_from_vehicle`."""
    cloud: PointCloud | None
    """The sweep in the world frame, or None where there is no readable lidar."""
    damage: DataError | None = None


def sweep_times(drive: Drive) -> Ints:
    """Choose ten times a second over the selected frames, wherever the drive has a pose."""
    if not drive.dataset.select(has="lidar"):
        raise MissingError(f"This needs lidar, but the selected frames of {drive.scene} have none.")
    times = np.arange(drive.start_us, drive.end_us + SWEEP_US, SWEEP_US)
    if not len(times := times[drive.poses().covers(times)]):
        raise MissingError(f"The bus of {drive.scene} gives no pose at the selected frames' times.")
    return times


def odometry(drive: Drive, times: Ints) -> Iterator[Step]:
    """Register the sweeps at these times, from the drive's first pose and in bounded memory."""
    poses = drive.poses()
    guesses = poses.matrices_at(times)
    # An error in the first sweeps stays in the map, so a trial run learns the wheel scale first.
    first_moving = np.argmax(np.linalg.norm(guesses[:, :3, 3] - guesses[0, :3, 3], axis=1) > 0.1)
    trial = slice(first_moving, first_moving + _MOST_TRIAL_SWEEPS)
    motion = _MotionFilter(guesses[first_moving])
    for _ in _register_sweeps(drive, times[trial], guesses[trial], motion):
        if motion.knows_bus_errors:
            break
    motion = _MotionFilter(guesses[0], earlier=motion)
    # The scale also matters for joining a sweep's files, which are up to 0.1 s from its time.
    scaled = poses.matrices.copy()
    scaled[:, :3, 3] *= motion.wheel_scale
    yield from _register_sweeps(
        drive.with_poses(replace(poses, matrices=scaled)), times, guesses, motion
    )


class _MotionFilter:
    """A Kalman filter for the (4, 4) pose `world_from_vehicle`, the wheel scale and gyro bias."""

    def __init__(self, pose: Floats, earlier: "_MotionFilter | None" = None) -> None:
        """Start with the wheel scale and the bias that an `earlier` filter has learnt."""
        self.pose, self._covariance = pose, np.diag(_INITIAL_STD**2)
        self._bus_errors, self._scale_confirmed = np.array([1.0, 0.0]), False
        if earlier:
            self._bus_errors[:] = earlier._bus_errors
            self._scale_confirmed = earlier._scale_confirmed
            learnt = np.sqrt(earlier._covariance.diagonal()[6:]) * (_SCALE_STD_INFLATION, 1)
            self._covariance[6:, 6:] = np.diag(np.minimum(learnt, _INITIAL_STD[6:]) ** 2)
        self._fixed_sweeps = 0
        self._fixed_metres = self._unchecked_metres = self._forward_correction = 0.0

    @property
    def wheel_scale(self) -> float:
        """The true distance for each metre that the bus reports."""
        return float(self._bus_errors[0])

    @property
    def pose_covariance(self) -> Floats:
        """The (6, 6) covariance of the pose's error, as a motion in the vehicle frame."""
        return self._covariance[:6, :6]

    @property
    def knows_bus_errors(self) -> bool:
        """Whether the wheel scale and the gyro's bias have converged."""
        return bool((self._covariance.diagonal()[6:] < np.square(_KNOWN_STD)).all())

    def predict(self, bus_step: Floats, seconds: float) -> None:
        """Advance by the (4, 4) step that the bus gives, corrected for the bus's errors."""
        shift, turn = bus_step[:3, 3], abs(as_motion(bus_step)[_YAW])
        metres = float(np.linalg.norm(shift))
        moving_seconds = seconds * (metres > 1e-6)  # the bus's poses do not turn during a stop
        scale, bias = self._bus_errors
        step = bus_step @ as_matrix(np.eye(6)[_YAW] * -bias * moving_seconds)
        step[:3, 3] = scale * shift
        back, transition = step[:3, :3].T, np.eye(8)
        transition[:3, :3] = transition[3:6, 3:6] = back
        transition[3:6, :3] = back @ np.cross(step[:3, 3], np.eye(3))
        transition[_YAW, _BIAS] = -moving_seconds
        noise = _STD_PER_SECOND * seconds + _STD_PER_METRE * metres + _STD_PER_RADIAN * turn
        if self._fixed_metres > _LEAST_FIXED_METRES and self._fixed_sweeps >= _LEAST_FIXED_SWEEPS:
            transition[3:6, _SCALE] = back @ shift
            transition[_FORWARD, _SCALE] += self._unchecked_metres
            self._unchecked_metres = 0.0
            noise[_FORWARD] += abs(
                self._forward_correction
            )  # slipping wheels tend to keep slipping
        else:
            self._unchecked_metres = min(self._unchecked_metres + metres, _MAP_AGE_METRES)
        self._covariance = transition @ self._covariance @ transition.T + np.diag(noise**2)
        self.pose, self._fixed_metres = self.pose @ step, self._fixed_metres + metres

    def correct(self, fit: Fit) -> None:
        """Update the state from a registration that started at `pose` and `pose_covariance`."""
        # The map grows from this pose, so in a free direction the pose has no error against it.
        kept, information = np.eye(8), np.zeros((8, 8))
        kept[:6, :6], information[:6, :6] = fit.fixed, fit.information
        covariance = kept @ self._covariance @ kept.T
        self._fixed_sweeps += 1
        if fit.fixed[_FORWARD, _FORWARD] < 0.9:  # then the sweep says nothing about the wheels
            self._fixed_metres, self._fixed_sweeps = 0.0, 0
            if not self._scale_confirmed:
                self._bus_errors[0] += _FORGETTING * (1 - self.wheel_scale)
            others = np.arange(8) != _SCALE
            covariance[_SCALE, others] = covariance[others, _SCALE] = 0
        gain = covariance[6:, :6] @ np.linalg.pinv(covariance[:6, :6], rtol=1e-10)
        correction = as_motion(np.linalg.inv(self.pose) @ fit.pose)
        self._bus_errors += gain @ correction
        self._covariance = np.linalg.solve(np.eye(8) + covariance @ information, covariance)
        self._scale_confirmed |= bool(self._covariance[_SCALE, _SCALE] < _CONFIRMED_STD**2)
        self.pose, self._forward_correction = fit.pose, correction[_FORWARD]


class _RangeImage:
    """The distance that one sweep's beams travelled in each direction."""

    def __init__(self, xyz: Floats) -> None:
        """Build the image from (N, 3) returns in the vehicle frame."""
        pixels, ranges = _range_pixels(xyz)
        nearest = np.full(_SHAPE, np.inf)
        np.minimum.at(nearest.ravel(), pixels, ranges)
        # The lidars sit apart and their beams are sparse, so the pixels around must be clear too.
        nearest = cv2.erode(nearest, np.ones((3, 3), np.uint8))
        self._ranges = np.where(nearest < 1e6, nearest, 0).ravel()  # no return, no free space

    def moving(self, xyz: Floats, pose: Floats) -> Bools:
        """Find the points of moving objects: those that this sweep's beams passed through.

        A grid cell with many such points counts as a whole, since an object's outline is uncertain.

        Args:
            xyz: (N, 3) points from another time, in the world.
            pose: This sweep's (4, 4) `world_from_vehicle`.

        Returns:
            An (N,) mask.
        """
        local = (xyz - pose[:3, 3]) @ pose[:3, :3]
        near = np.flatnonzero(np.einsum("ni,ni->n", local, local) < _FARTHEST_FREE_SPACE**2)
        pixels, ranges = _range_pixels(local := local[near])
        seen_through = self._ranges[pixels] > ranges + _MARGIN
        cells = np.unique_inverse(voxel_keys(local - _CELL_CORNER, _CELL)).inverse_indices
        shares = np.bincount(cells, seen_through) / np.bincount(cells)
        moving = np.zeros(len(xyz), bool)
        moving[near] = seen_through | (shares[cells] > _MOVING_SHARE)
        return moving


def _range_pixels(xyz: Floats) -> tuple[Ints, Floats]:
    """Return each point's flat index in a range image, and its range."""
    x, y, z = (xyz - _LIDARS_CENTER).T
    level = np.sqrt(x * x + y * y)
    rows = ((np.arctan2(z, level) + np.pi / 2) / _PIXEL).astype(np.int64)
    columns = ((np.arctan2(y, x) + np.pi) / _PIXEL).astype(np.int64)
    return rows * _SHAPE[1] + columns, np.sqrt(level * level + z * z)


@dataclass(frozen=True, eq=False)
class _Keyframe:
    """A sweep that is kept for the local map."""

    pose: Floats
    xyz: Floats
    """(N, 3) its static points, in the world."""
    ranges: _RangeImage

    def metres_from(self, pose: Floats) -> float:
        return float(np.linalg.norm(self.pose[:3, 3] - pose[:3, 3]))


class _LocalMap:
    """The static surfaces around the vehicle. Old points are kept as they are, to limit drift."""

    def __init__(self) -> None:
        self._surface: Surface | None = None
        self._recent: deque[_Keyframe] = deque()
        self._waiting: list[_Keyframe] = []
        self._updates = 0
        self._random = np.random.default_rng(0)

    def place(self, xyz: Floats, guess: Floats, covariance: Floats) -> Fit:
        """Register a sweep of (N, 3) points in the vehicle frame, and add it to the map.

        An earlier sweep shows which of the new points have moved in. The new sweep shows in turn
        which of the map's points have moved away.

        Returns:
            The registration, which is the guess while the map is empty.
        """
        ranges = _RangeImage(xyz := downsample(xyz, _MAP_VOXEL))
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


def _register_sweeps(
    drive: Drive, times: Ints, guesses: Floats, motion: _MotionFilter
) -> Iterator[Step]:
    local_map = _LocalMap()
    for index, reading in enumerate(_read_sweeps(drive, times)):
        t_us = int(times[index])
        if index:
            bus_step = np.linalg.inv(guesses[index - 1]) @ guesses[index]
            motion.predict(bus_step, (t_us - times[index - 1]) / 1e6)
        try:
            sweep, damage = reading.result(), None
            sweep = sweep[np.flatnonzero(np.square(sweep.xyz - _CAR_CENTER) @ _CAR_SHAPE > 1)]
        except (MissingError, DataError) as error:
            sweep, damage = None, error if isinstance(error, DataError) else None
        if not sweep:  # an empty sweep is a gap too, in which the pose's uncertainty must grow
            yield Step(t_us, Fit(motion.pose), None, damage)
            continue
        motion.correct(fit := local_map.place(sweep.xyz, motion.pose, motion.pose_covariance))
        yield Step(t_us, fit, sweep.transformed(Transform(fit.pose, "world", "vehicle")))


def _read_sweeps(drive: Drive, times: Ints) -> Iterator[Future[PointCloud]]:
    """Read the sweeps on a second thread, a few ahead of the registration."""
    with ThreadPoolExecutor(1) as reader:
        ahead: deque[Future[PointCloud]] = deque()
        for t_us in times.tolist():
            ahead.append(reader.submit(drive.sweep, t_us, quick=True))
            if len(ahead) > _READ_AHEAD:
                yield ahead.popleft()
        yield from ahead
