"""The parts of point-to-plane ICP that odometry and lidar calibration share.

small_gicp thins clouds and finds neighbours. Its own solver is not used, since from Python it has
no robust weights, and cannot hold a direction still or solve for several clouds at once.
A motion is six numbers: a rotation vector, then a shift.
"""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints
from devkit.errors import needs_extra

_THICKEST, _FLATNESS = 0.04, 0.15


def thinned(xyz: Floats, voxel: float) -> Floats:
    """The mean of the points in each voxel."""
    if not len(xyz):
        return xyz
    return np.array(_small_gicp().voxelgrid_sampling(xyz, voxel).points()[:, :3])


@dataclass(frozen=True, eq=False)
class Planes:
    centers: Floats
    normals: Floats
    flat: Bools
    """Which are planes indeed. One lidar ring, a corner or a bush is none."""

    def __getitem__(self, which: Array) -> "Planes":
        return Planes(self.centers[which], self.normals[which], self.flat[which])

    def distances(self, xyz: Floats) -> Floats:
        """(N,) signed, of each point from its plane."""
        return np.asarray(np.einsum("ni,ni->n", xyz - self.centers, self.normals))


class Surface:
    """Points, prepared for finding those near others."""

    def __init__(self, xyz: Floats) -> None:
        small_gicp = _small_gicp()
        self.xyz, self._cloud = xyz, small_gicp.PointCloud(xyz)  # the tree does not own it
        self._tree = small_gicp.KdTree(self._cloud)

    def nearest(self, xyz: Floats, count: int) -> tuple[Ints, Floats]:
        """(N, count) indices and distances, the nearest first. There must be so many points."""
        indices, squares = self._tree.batch_knn_search(xyz, count)
        return np.asarray(indices, np.int64), np.sqrt(squares)

    def patches(self, xyz: Floats, count: int) -> "Patches":
        """The `count` nearest neighbours of each point."""
        indices, distances = self.nearest(xyz, count)
        neighbours = self.xyz.take(indices, axis=0)
        centers = np.einsum("nki->ni", neighbours) / count
        neighbours -= centers[:, None]
        variances, axes = np.linalg.eigh(neighbours.transpose(0, 2, 1) @ neighbours / count)
        return Patches(indices, distances, centers, axes, np.sqrt(variances.clip(0)))

    def planes(self, xyz: Floats, count: int, reach: float) -> Planes:
        """The plane through each point's neighbours, which must all be within `reach`."""
        patches = self.patches(xyz, count)
        flat = patches.flat() & (patches.distances[:, -1] < reach)
        return Planes(patches.centers, patches.axes[..., 0], flat)


@dataclass(frozen=True, eq=False)
class Patches:
    """The shapes of N small parts of a surface."""

    indices: Ints
    """(N, count) of the surface's points, the nearest to the query first."""
    distances: Floats
    """(N, count) from the query."""
    centers: Floats
    axes: Floats
    """(N, 3, 3) the principal axes as columns, from the normal to the longest."""
    spreads: Floats
    """(N, 3) the standard deviations along them: thickness, width and length."""

    def lines(self) -> Bools:
        """Which are too narrow to have a normal, as one lidar ring or a pole is."""
        _, width, length = self.spreads.T
        return np.asarray(width <= 0.2 * length)

    def flat(self) -> Bools:
        thickness, width, _ = self.spreads.T
        return np.asarray((thickness < np.minimum(_THICKEST, _FLATNESS * width)) & ~self.lines())

    def poles(self) -> Bools:
        """Which are slim and upright. No lidar ring is that steep."""
        _, width, length = self.spreads.T
        return np.asarray((np.abs(self.axes[:, 2, 2]) > 0.9) & (width < 0.45 * length))


def moved(xyz: Floats, pose: Floats) -> Floats:
    return np.asarray(xyz @ pose[:3, :3].T + pose[:3, 3])


def as_matrix(motion: Floats) -> Floats:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = cv2.Rodrigues(motion[:3])[0], motion[3:]
    return matrix


def as_motion(matrix: Floats) -> Floats:
    return np.append(cv2.Rodrigues(matrix[:3, :3])[0], matrix[:3, 3])


def jacobian(xyz: Floats, normals: Floats) -> Floats:
    """(N, 6) how far a small motion moves each point along its normal."""
    return np.hstack([np.cross(xyz, normals), normals])


def robust_weights(errors: Floats, tolerance: float | Floats) -> Floats:
    """Geman and McClure's, so that moving things and wrong matches hardly count."""
    return 1 / (1 + (errors / tolerance) ** 2) ** 2


def _small_gicp() -> ModuleType:
    with needs_extra("mapping"):
        return import_module("small_gicp")
