"""The vehicle's motion without a bus: two files that share returns show the step between them."""

from itertools import pairwise

import numpy as np

from devkit.arrays import Floats
from devkit.drive.lidar_files import read_clouds
from devkit.drive.returns import identities
from devkit.drive.rotations import rigid
from devkit.drive.timeline import Timeline
from devkit.drive.trajectory import Trajectory
from devkit.geometry.cloud import PointCloud
from devkit.source import Source

_LEAST_SHARED, _LEAST_SPREAD, _WORST_FIT = 6, 0.05, 0.05


def motion_from_overlap(source: Source, files: Timeline, around_us: int) -> Trajectory:
    """Poses at one camera's files, as far as they are linked to the one nearest to a time."""
    files = files[np.diff(files.times, prepend=-1) > 0]
    middle = int(np.abs(files.times - around_us).argmin())
    camera = f"camera/{source.catalog.group(int(files.rows[0])).camera}"
    camera_from_vehicle = source.rig.transform(target=camera, source="vehicle").matrix
    earlier, later = _chain(source, files[middle::-1]), _chain(source, files[middle:])
    times = files.times[middle + 1 - len(earlier) : middle + len(later)]
    poses = np.array([*earlier[:0:-1], *later]) @ camera_from_vehicle
    return Trajectory(times, poses, "returns that lidar files share")


def _chain(source: Source, files: Timeline) -> list[Floats]:
    """`first_from_file`, up to the first file that shares too little with the one before."""
    poses, rows = [np.eye(4)], files.rows.tolist()
    for pair in pairwise(rows):
        if (step := _step(*read_clouds(source, pair))) is None:
            break
        poses.append(poses[-1] @ step)
    return poses


def _step(target: PointCloud, moved: PointCloud) -> Floats | None:
    """`target_from_moved`, by Kabsch's method."""
    keys = identities([target, moved], [np.arange(len(target)), np.arange(len(moved))])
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
