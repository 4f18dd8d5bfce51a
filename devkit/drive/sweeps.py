"""Joins a drive's overlapping lidar files into one motion-compensated cloud.

A file holds 0.2 s of returns, moved to its image's time and cut to that image's field of view. So a
return is in several files, and is identified by its lidar and that lidar's timestamp. Since the
view moves, each file also has a few returns at its edges that no other file has.

`SweepBuilder` selects the files and keeps each return once. `RelativeMotion` gives the vehicle's
motion between the files, from the poses or else from the returns that consecutive files share.
"""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from devkit.arrays import Floats, Ints
from devkit.drive.times import PERIOD_US, Timeline
from devkit.drive.trajectory import Trajectory
from devkit.errors import DataError, MissingError
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform, rigid
from devkit.lru import LruCache
from devkit.reporting import warn

_CACHED_FILES_PER_CAMERA = 13  # a little more than one sweep needs; 130 MB for six cameras
_THREADS = min(os.cpu_count() or 1, 8)
_UNNAMED = "unknown_"

_LARGEST_TABLE = 1 << 24  # entries in the look-up table that finds repeated returns

# How far the returns of a file reach before and after its image.
_USUAL_BEFORE_US, _USUAL_AFTER_US = 124_000, 77_000
_MARGIN_US, _LONGEST_US = 30_000, 1_000_000
_MEASURED_FILES = 6

# What two files need to give a motion: shared returns, their spread, and the fit in metres.
_LEAST_SHARED, _LEAST_SPREAD, _WORST_FIT = 6, 0.05, 0.05

_SHORT_REACH_US, _LONG_REACH_US = int(2 * PERIOD_US), 250_000  # limits on extrapolation

_SLICE_US = 200_000
_QUICK_STRIDE = 4


class _FrameKeys(Protocol):
    """The part of a catalog that names the frames."""

    def key(self, row: int) -> str:
        """Return the frame's key, which is `scene/camera/number`."""


class _LidarFiles(Protocol):
    """The part of a source from which sweeps are built."""

    @property
    def catalog(self) -> _FrameKeys:
        """The names of the frames."""

    @property
    def rig(self) -> Rig:
        """The calibration."""

    def lidar(self, row: int) -> PointCloud:
        """Read a frame's points, in `camera/<name>`."""


# The clouds that each thread read last, by row. Consecutive sweeps share most of their files.
_recent_clouds = WeakKeyDictionary[_LidarFiles, LruCache[int, dict[int, PointCloud]]]()


@dataclass(frozen=True, eq=False)
class RelativeMotion:
    """The vehicle's motion between nearby times, from the best information available."""

    source: _LidarFiles
    files: Mapping[str, Timeline]
    """The lidar files by camera."""
    poses: Trajectory | None

    def steps(self, times: Ints, to_us: int) -> Floats:
        """Return (N, 4, 4) transforms from the vehicle at each time to that at `to_us`, or NaN."""
        steps = np.where((times == to_us)[:, None, None], np.eye(4), np.nan)
        candidates = self._trajectories(min(times.min(), to_us), max(times.max(), to_us), to_us)
        while (unknown := np.isnan(steps[:, 0, 0])).any() and (candidate := next(candidates, None)):
            poses, reach_us = candidate
            steps[unknown] = poses.relative(times[unknown], to=to_us, reach_us=reach_us)
        return steps

    def _trajectories(self, first: int, last: int, around: int) -> Iterator[tuple[Trajectory, int]]:
        """Yield trajectories, the best first, each with how far it may be extrapolated."""
        known = [self.poses] if self.poses else []
        yield from ((poses, 0) for poses in known)
        span = first - _SHORT_REACH_US, last + _SHORT_REACH_US
        cameras = [near for files in self.files.values() if len(near := files.between(*span)) > 1]
        for files in sorted(cameras, key=len, reverse=True):
            known.append(_motion_from_overlap(self.source, files, around))
            yield known[-1], _SHORT_REACH_US
        yield from ((poses, _LONG_REACH_US) for poses in known)


@dataclass(frozen=True, eq=False)
class SweepBuilder:
    """A builder of motion-compensated clouds from the lidar files of one scene."""

    scene: str
    motion: RelativeMotion

    def cloud(self, start_us: int, end_us: int, at_us: int, quick: bool) -> PointCloud:
        """Join the returns of a time span, each once, in the vehicle frame at `at_us`."""
        files = self._quick_files if quick else self._all_files
        before, after = _file_span(self.motion.source, files, start_us, end_us)
        if not (files := files.between(start_us - after, end_us + before)):
            raise self._no_files(start_us, end_us)
        steps = self._steps(files, at_us)
        start_us = max(start_us, int(files.times[0]) - 2 * before)
        end_us = min(end_us, int(files.times[-1]) + 2 * after)
        parts: list[PointCloud] = []
        for first, last in pairwise([*range(start_us, end_us, _SLICE_US), end_us]):
            parts += self._slice(files.between(first - after, last + before), steps, first, last)
        return PointCloud.concatenate(parts)

    def _slice(
        self, near: Timeline, steps: Mapping[int, Floats], start_us: int, end_us: int
    ) -> Iterator[PointCloud]:
        """Yield the returns of a short time span, file by file, each moved by its file's step."""
        source = self.motion.source
        # The closer a file's image is in time, the less its returns depend on the poses.
        order = np.argsort(np.abs(near.times - (start_us + end_us) // 2), kind="stable")
        rows = [row for row in near.rows[order].tolist() if row in steps]
        clouds = _deduplicate(read_clouds(source, rows), start_us, end_us)
        for row, cloud in zip(rows, clouds, strict=True):
            matrix = steps[row] @ source.rig.mounts[cloud.frame].matrix
            yield cloud.transformed(Transform(matrix, "vehicle", cloud.frame))

    @cached_property
    def _all_files(self) -> Timeline:
        return Timeline.joined(self.motion.files.values())

    @cached_property
    def _quick_files(self) -> Timeline:
        return Timeline.joined(map(_every_fourth, self.motion.files.values()))

    def _steps(self, files: Timeline, at_us: int) -> dict[int, Floats]:
        """Return, by row, the transform from each file's vehicle frame to that at `at_us`."""
        steps = self.motion.steps(files.times, at_us)
        if (unknown := np.isnan(steps[:, 0, 0])).any():
            close = unknown & (np.abs(files.times - at_us) <= PERIOD_US / 2)
            steps[close], unknown = np.eye(4), unknown & ~close
            problem = f"Neither bus nor lidar gives the motion of {self.scene} around {at_us} us"
            if unknown.all():
                raise MissingError(f"{problem}. drive.with_poses(...) takes a trajectory.")
            effect = f"{unknown.sum()} lidar files are left out, and {close.sum()} are not moved"
            warn(f"{problem}: {effect}.")
        return dict(zip(files.rows[~unknown].tolist(), steps[~unknown], strict=True))

    def _no_files(self, start_us: int, end_us: int) -> MissingError:
        if not (times := self._all_files.times).size:
            return MissingError(
                f"{self.scene} has no lidar files with a time. That needs the lidar folder, and "
                "the JSON files of the camera folder."
            )
        return MissingError(
            f"{self.scene} has no lidar from {start_us} to {end_us} us. Its files have times from "
            f"{times[0]} to {times[-1]} us."
        )


def _every_fourth(files: Timeline) -> Timeline:
    """Select every fourth file and those beside a gap, which together still cover all times."""
    holes = np.diff(files.times, prepend=-np.inf, append=np.inf) > 1.5 * PERIOD_US
    return files[(np.arange(len(files)) % _QUICK_STRIDE == 0) | holes[:-1] | holes[1:]]


def _file_span(source: _LidarFiles, files: Timeline, start_us: int, end_us: int) -> tuple[int, int]:
    """Measure how many microseconds a file's returns reach before and after its image."""
    near = files.between(start_us - _LONGEST_US, end_us + _LONGEST_US)
    # The files nearest to the start have to be read anyway.
    near = near[np.argsort(np.abs(near.times - start_us), kind="stable")[:_MEASURED_FILES]]
    before, after = _USUAL_BEFORE_US, _USUAL_AFTER_US
    rows, mistimed = near.rows.tolist(), []
    for row, cloud, time in zip(rows, read_clouds(source, rows), near.times, strict=True):
        offsets = cloud.timestamp_us - time
        plausible = np.abs(offsets) < _LONGEST_US
        if len(cloud) and not plausible.any():
            mistimed.append((source.catalog.key(row), np.median(offsets) / 1e6))
        before = -int(offsets.min(initial=-before, where=plausible))
        after = int(offsets.max(initial=after, where=plausible))
    if 2 * len(mistimed) > len(rows):  # the sweep would come out empty, or nearly so
        key, seconds = mistimed[0]
        raise DataError(
            f"The lidar file of {key}",
            f"its times are {seconds:+,.1f} s from the image's. They must be the original "
            "microseconds on the cameras' clock ('rectime' in a drive)",
        )
    return before + _MARGIN_US, after + _MARGIN_US


def read_clouds(source: _LidarFiles, rows: Sequence[int]) -> list[PointCloud]:
    """Read lidar files in parallel and cache them. The arrays are shared, so do not change them."""
    kept = _recent_clouds.setdefault(source, LruCache()).get(threading.get_ident(), dict)
    clouds = {row: kept.pop(row) for row in rows if row in kept}
    if unread := [row for row in rows if row not in clouds]:
        with ThreadPoolExecutor(_THREADS) as pool:  # decompression releases the GIL
            clouds.update(zip(unread, pool.map(source.lidar, unread), strict=True))
    for cloud in clouds.values():  # these attributes identify a return across files
        cloud.require("timestamp_us", "lidar_clock_us", "sensor_id", purpose="joining lidar files")
    kept.update(clouds)
    room = _CACHED_FILES_PER_CAMERA * len({cloud.frame for cloud in kept.values()})
    for row in list(kept)[: -max(room, len(rows))]:
        del kept[row]
    return _fill_in_lidar_names([clouds[row] for row in rows])


def _fill_in_lidar_names(clouds: list[PointCloud]) -> list[PointCloud]:
    """Give each file without a JSON the lidar names of the other files of its camera."""
    named = [not cloud.sensor_names[0].startswith(_UNNAMED) for cloud in clouds]
    names = {c.frame: c.sensor_names for c, known in zip(clouds, named, strict=True) if known}
    for index in (index for index, known in enumerate(named) if names and not known):
        cloud, theirs = clouds[index], names.get(clouds[index].frame, ())
        # Without names, a file's returns cannot be told from those of the others, and are dropped.
        fits = len(theirs) == len(cloud.sensor_names)
        clouds[index] = cloud.replaced(sensor_names=theirs) if fits else cloud[:0]
    return clouds


def _return_ids(clouds: Sequence[PointCloud], picks: Sequence[Ints]) -> list[Ints]:
    """Give each picked point a number that is the same for the same return in any cloud."""
    names = sorted({name for cloud in clouds for name in cloud.sensor_names})
    keys = []
    for cloud, pick in zip(clouds, picks, strict=True):
        numbers = np.array([names.index(name) for name in cloud.sensor_names])
        sensors = numbers.take(cloud.sensor_id.take(pick))
        keys.append(cloud.lidar_clock_us.take(pick) * len(names) + sensors)
    return keys


def _deduplicate(clouds: Sequence[PointCloud], start_us: int, end_us: int) -> list[PointCloud]:
    """Select the returns of a time span, and keep each only in the first cloud that has it."""
    times = [cloud.timestamp_us for cloud in clouds]
    picks = [np.flatnonzero((start_us <= time) & (time < end_us)) for time in times]
    slots, count = _table_slots(_return_ids(clouds, picks))
    seen, parts = np.zeros(count, bool), []
    for cloud, pick, slot in zip(clouds, picks, slots, strict=True):
        new = np.flatnonzero(~seen.take(slot))
        seen[slot.take(new)] = True
        parts.append(cloud[pick.take(new)])
    return parts


def _table_slots(keys: list[Ints]) -> tuple[list[Ints], int]:
    """Map the keys to indices into a small table, and return these with the table's size."""
    filled = [key for key in keys if len(key)]
    low = min((int(key.min()) for key in filled), default=0)
    count = max((int(key.max()) for key in filled), default=0) - low + 1
    if count <= _LARGEST_TABLE:
        return [key - low for key in keys], count
    distinct = np.unique(np.concatenate(keys))  # the lidars' clocks disagree, or one jumps
    return [distinct.searchsorted(key) for key in keys], len(distinct)


def _motion_from_overlap(source: _LidarFiles, files: Timeline, around_us: int) -> Trajectory:
    """Estimate poses at one camera's files around a time, as far as shared returns link them."""
    files = files[np.diff(files.times, prepend=-1) > 0]
    middle = int(np.abs(files.times - around_us).argmin())
    camera = f"camera/{source.catalog.key(int(files.rows[0])).split('/')[1]}"
    camera_from_vehicle = source.rig.transform(target=camera, source="vehicle").matrix
    earlier, later = _chain(source, files[middle::-1]), _chain(source, files[middle:])
    times = files.times[middle + 1 - len(earlier) : middle + len(later)]
    poses = np.array([*earlier[:0:-1], *later]) @ camera_from_vehicle
    return Trajectory(times, poses, "returns that lidar files share")


def _chain(source: _LidarFiles, files: Timeline) -> list[Floats]:
    """Return `first_from_file` for each file, until one shares too few returns with the last."""
    poses = [np.eye(4)]
    for pair in pairwise(files.rows.tolist()):
        if (step := _align(*read_clouds(source, pair))) is None:
            break
        poses.append(poses[-1] @ step)
    return poses


def _align(target: PointCloud, moved: PointCloud) -> Floats | None:
    """Find `target_from_moved` from shared returns by the Kabsch algorithm, or return None."""
    keys = _return_ids([target, moved], [np.arange(len(target)), np.arange(len(moved))])
    _, in_target, in_moved = np.intersect1d(keys[0], keys[1], return_indices=True)
    if len(in_target) < _LEAST_SHARED:
        return None
    there, here = target.xyz[in_target], moved.xyz[in_moved]
    covariance = (there - there.mean(axis=0)).T @ (here - here.mean(axis=0)) / len(here)
    u, spread, vt = np.linalg.svd(covariance)
    rotation = (u * [1, 1, np.linalg.det(u @ vt)]) @ vt
    shifts = there - here @ rotation.T
    if spread[1] < _LEAST_SPREAD**2 or shifts.std(axis=0).max() > _WORST_FIT:
        return None
    return np.asarray(rigid(rotation[None], shifts.mean(axis=0)[None])[0])
