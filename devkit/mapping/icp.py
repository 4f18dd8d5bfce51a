"""Point-to-plane ICP, which moves a cloud only in the directions that its surfaces fix.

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
_TOLERANCES = (0.6, 0.3), (0.15, 0.08, 0.08)  # metres, for the steps after each matching
_LEAST_SUPPORT, _LEAST_SHARE = 6.0, 0.003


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

    def planes(self, xyz: Floats, count: int, reach: float) -> Planes:
        """The plane through each point's neighbours, which must all be within `reach`."""
        indices, distances = self.nearest(xyz, count)
        neighbours = self.xyz.take(indices, axis=0)
        centers = np.einsum("nki->ni", neighbours) / count
        neighbours -= centers[:, None]
        variances, axes = np.linalg.eigh(neighbours.transpose(0, 2, 1) @ neighbours / count)
        thickness, width, length = np.sqrt(variances.clip(0)).T
        flat = (thickness < _THICKEST) & (thickness < _FLATNESS * width) & (width > 0.2 * length)
        return Planes(centers, axes[..., 0], flat & (distances[:, -1] < reach))


@dataclass(frozen=True, eq=False)
class Fit:
    pose: Floats
    """(4, 4) into the surface's frame."""
    free: int = 6
    """How many of the six directions nothing fixes. In those, the pose is still the guess."""
    residual: float = np.nan
    """The median distance from the surface, in metres."""


def register(xyz: Floats, surface: Surface, guess: Floats) -> Fit:
    """Move points that lie around their origin onto a surface, from a (4, 4) guess."""
    pose, neighbours = guess, 10
    if not len(xyz) or len(surface.xyz) < neighbours:
        return Fit(guess)
    for tolerances in _TOLERANCES:
        planes = surface.planes(moved(xyz, pose), neighbours, reach=1.8)
        if planes.flat.sum() < 6 * _LEAST_SUPPORT:
            return Fit(guess)
        points, planes = xyz[planes.flat], planes[planes.flat]
        for tolerance in tolerances:
            errors = planes.distances(moved(points, pose))
            slopes = jacobian(points, planes.normals @ pose[:3, :3])
            step, free = _step(slopes, errors, robust_weights(errors, tolerance), points)
            pose = pose @ as_matrix(step)
    return Fit(pose, free, float(np.median(np.abs(errors))))


def moved(xyz: Floats, pose: Floats) -> Floats:
    return np.asarray(xyz @ pose[:3, :3].T + pose[:3, 3])


def as_matrix(motion: Floats) -> Floats:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = cv2.Rodrigues(motion[:3])[0], motion[3:]
    return matrix


def jacobian(xyz: Floats, normals: Floats) -> Floats:
    """(N, 6) how far a small motion moves each point along its normal."""
    return np.hstack([np.cross(xyz, normals), normals])


def robust_weights(errors: Floats, tolerance: float) -> Floats:
    """Geman and McClure's, so that moving things and wrong matches hardly count."""
    return 1 / (1 + (errors / tolerance) ** 2) ** 2


def _step(slopes: Floats, errors: Floats, weights: Floats, xyz: Floats) -> tuple[Floats, int]:
    """A Gauss-Newton step, and the number of directions that it leaves out."""
    # With turns measured by how far they move the points, an eigenvalue counts the points that
    # face its direction. Noise in the normals alone makes a small share of them do so.
    units = np.repeat([1 / np.sqrt((xyz**2).sum(axis=1).mean()), 1], 3)
    weighted = (slopes * units).T * weights
    support, directions = np.linalg.eigh(weighted @ (slopes * units))
    fixed = support > max(_LEAST_SUPPORT, _LEAST_SHARE * weights.sum())
    pull = directions[:, fixed].T @ (weighted @ errors)
    return -units * (directions[:, fixed] @ (pull / support[fixed])), int((~fixed).sum())


def _small_gicp() -> ModuleType:
    with needs_extra("mapping"):
        return import_module("small_gicp")
