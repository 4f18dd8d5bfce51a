"""Point-to-plane ICP, for lidar odometry and lidar calibration.

`register` moves a sweep only in the directions that the map's surfaces constrain. Walls, trunks and
tree crowns all count, each weighted by its roughness. The initial guess counts too, by its
covariance, so a few weak matches move the pose a little and never make it jump.

small_gicp downsamples clouds and finds neighbours. Its solver is not used, because from Python it
has no robust weights, and cannot hold a direction fixed or solve for several clouds at once.

A motion is six numbers: a rotation vector, followed by a translation.
"""

from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType

import cv2
import numpy as np

from devkit.arrays import Bools, Floats, Ints
from devkit.errors import needs_extra

_THICKEST, _FLATNESS = 0.04, 0.15  # a flat patch's thickness: in metres, and relative to its width

_TOLERANCES = (0.6, 0.3), (0.15, 0.08, 0.08)  # metres, for the steps after each matching
_NEIGHBOURS, _FEWEST_MATCHES = 10, 36
_PATCH_REACH, _ROUGH_REACH = 2.5, 0.4  # metres to a patch's farthest and nearest point
_NOISE, _ROUGHNESS_PER_THICKNESS, _HEIGHT_NOISE_AT_ONE_METRE = 0.05, 1.2, 2.0
_LEAST_COSINE, _LEAST_SUPPORT, _LEAST_SHARE, _AMPLE_SHARE = 0.4, 3.0, 0.0015, 0.02


@dataclass(frozen=True, eq=False)
class Planes:
    """N planes, each given by one of its points and its unit normal."""

    centers: Floats
    normals: Floats

    def distances(self, xyz: Floats) -> Floats:
        """Return the (N,) signed distance of each point from its own plane."""
        return np.asarray(np.einsum("ni,ni->n", xyz - self.centers, self.normals))


@dataclass(frozen=True, eq=False)
class Patches:
    """The principal components of N local neighbourhoods of a surface."""

    indices: Ints
    """(N, count) indices of the surface's points, the nearest to the query point first."""
    distances: Floats
    """(N, count) their distances from the query point, in metres."""
    centers: Floats
    axes: Floats
    """(N, 3, 3) the principal axes as columns, from the normal to the longest."""
    spreads: Floats
    """(N, 3) the standard deviations along them: thickness, width and length."""

    def lines(self) -> Bools:
        """Find the patches that are too narrow to have a normal, such as one lidar ring."""
        _, width, length = self.spreads.T
        return np.asarray(width <= 0.2 * length)

    def flat(self) -> Bools:
        """Find the patches that are planar, unlike a lidar ring, a corner or a bush."""
        thickness, width, _ = self.spreads.T
        return np.asarray((thickness < np.minimum(_THICKEST, _FLATNESS * width)) & ~self.lines())

    def poles(self) -> Bools:
        """Find the patches that are slim and upright. No lidar ring is that steep."""
        _, width, length = self.spreads.T
        return np.asarray((np.abs(self.axes[:, 2, 2]) > 0.9) & (width < 0.45 * length))


class Surface:
    """A point cloud with a k-d tree for nearest-neighbour searches."""

    def __init__(self, xyz: Floats) -> None:
        small_gicp = _small_gicp()
        self.xyz, self._cloud = xyz, small_gicp.PointCloud(xyz)  # must outlive the tree
        self._tree = small_gicp.KdTree(self._cloud)

    def nearest(self, xyz: Floats, count: int) -> tuple[Ints, Floats]:
        """Return the (N, count) indices and distances of each point's neighbours, nearest first."""
        indices, squares = self._tree.batch_knn_search(xyz, count)
        return np.asarray(indices, np.int64), np.sqrt(squares)

    def patches(self, xyz: Floats, count: int) -> "Patches":
        """Fit a patch to the `count` nearest neighbours of each point."""
        indices, distances = self.nearest(xyz, count)
        neighbours = self.xyz.take(indices, axis=0)
        centers = np.einsum("nki->ni", neighbours) / count
        neighbours -= centers[:, None]
        variances, axes = np.linalg.eigh(neighbours.transpose(0, 2, 1) @ neighbours / count)
        return Patches(indices, distances, centers, axes, np.sqrt(variances.clip(0)))


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of a registration. Motions are in the frame of the registered points."""

    pose: Floats
    """The (4, 4) transform from the registered points into the surface's frame."""
    fixed: Floats = field(default_factory=lambda: np.zeros((6, 6)))
    """The (6, 6) projection of a motion onto the directions that the surface constrains."""
    information: Floats = field(default_factory=lambda: np.zeros((6, 6)))
    """(6, 6) the inverse covariance of the pose, from the matches alone."""
    residual: float = np.nan
    """The median distance from the surface, in metres."""

    @property
    def free(self) -> int:
        """The number of unconstrained directions, out of six. In those, the pose is the guess."""
        return 6 - round(float(self.fixed.trace()))


def register(
    xyz: Floats, surface: Surface, guess: Floats, covariance: Floats, moving: Bools
) -> Fit:
    """Find the most probable pose of a sweep on a surface.

    Args:
        xyz: (N, 3) returns in the vehicle frame.
        surface: The map, with z up.
        guess: The (4, 4) expected pose.
        covariance: The (6, 6) covariance of the motion from the guess to the true pose.
        moving: A mask of the surface's points that belong to moving objects.

    Returns:
        The pose with its certainty. With too few matches, it is the guess.
    """
    pose, motion = guess, np.zeros(6)
    if not len(xyz) or len(surface.xyz) < _NEIGHBOURS:
        return Fit(guess)
    for tolerances in _TOLERANCES:
        patches = surface.patches(moved(xyz, pose), _NEIGHBOURS)
        matched, planes, roughness = _matches(patches, surface, moving)
        if len(points := xyz[matched]) < _FEWEST_MATCHES:
            return Fit(guess)
        slopes = jacobian(points, normals := planes.normals @ pose[:3, :3])
        variances = _variances(points, normals, roughness)
        for tolerance in tolerances:
            errors = planes.distances(moved(points, pose))
            weights = robust_weights(errors, np.hypot(tolerance, 2 * roughness))
            fixed = _fixed_directions(slopes, weights, points)
            weighted = slopes.T * (weights / variances)
            information, prior = weighted @ slopes, fixed @ covariance @ fixed.T
            # This is a Gauss-Newton step, in a form that needs no inverse of the prior.
            pull = prior @ (information @ motion - weighted @ errors)
            motion[:] = np.linalg.solve(np.eye(6) + prior @ information, pull)
            pose = guess @ as_matrix(motion)
    return Fit(pose, fixed, information, float(np.median(np.abs(errors))))


def _matches(patches: Patches, surface: Surface, moving: Bools) -> tuple[Ints, Planes, Floats]:
    """Choose the planes that the query points are matched to.

    A pole gives two planes. Unless a patch is flat, its plane goes through the nearest point, since
    the centre of a curved patch lies behind its surface.

    Returns:
        The indices of the matched points, the plane of each, and its roughness in metres.
    """
    usable = ~moving[patches.indices].any(axis=1) & (patches.distances[:, -1] < _PATCH_REACH)
    flat = patches.flat()
    rough = usable & ~flat & (patches.distances[:, 0] < _ROUGH_REACH)
    poles = rough & patches.poles()
    has_normal = (usable & flat) | (rough & ~patches.lines()) | poles
    rows, axes = np.nonzero(np.column_stack([has_normal, poles]))
    anchors = np.where(flat[:, None], patches.centers, surface.xyz[patches.indices[:, 0]])
    planes = Planes(anchors[rows], patches.axes[rows, :, axes])
    return rows, planes, _ROUGHNESS_PER_THICKNESS * patches.spreads[rows, axes]


def _variances(xyz: Floats, normals: Floats, roughness: Floats) -> Floats:
    """Estimate the noise of the matches.

    Steep beams go deeper into grass than the shallow beams that mapped it from far away. Heights
    near the car therefore count little: they would lift each pose, and bend the map upwards.

    Returns:
        (N,) the variance of each point's distance from its plane.
    """
    height_noise = _HEIGHT_NOISE_AT_ONE_METRE * normals[:, 2] / np.linalg.norm(xyz, axis=1)
    return np.asarray(_NOISE**2 + roughness**2 + height_noise**2)


def _fixed_directions(slopes: Floats, weights: Floats, xyz: Floats) -> Floats:
    """Return the (6, 6) projection onto the directions that enough matches constrain."""
    # With rotations scaled by how far they move the points, an eigenvalue counts the points that
    # face its direction. Noise in the normals of a large wall adds up to as much as a few trees
    # give, so a small eigenvalue is counted again, from the matches that clearly face that way.
    spreads = (xyz**2).mean(axis=0)
    units = np.append(1 / np.sqrt(spreads.sum() - spreads), [1, 1, 1])
    slopes, total = slopes * units, weights.sum()
    support, directions = np.linalg.eigh((slopes.T * weights) @ slopes)
    squares = (slopes @ directions) ** 2
    clear = weights @ (squares * (squares > _LEAST_COSINE**2 * squares.sum(axis=1, keepdims=True)))
    fixed = (support > _AMPLE_SHARE * total) | (clear > max(_LEAST_SUPPORT, _LEAST_SHARE * total))
    return np.asarray(units[:, None] * (directions[:, fixed] @ directions[:, fixed].T) / units)


def downsample(xyz: Floats, voxel: float) -> Floats:
    """Replace the points in each voxel by their mean."""
    if not len(xyz):
        return xyz
    return np.array(_small_gicp().voxelgrid_sampling(xyz, voxel).points()[:, :3])


def moved(xyz: Floats, pose: Floats) -> Floats:
    """Apply a (4, 4) pose to (N, 3) points."""
    return np.asarray(xyz @ pose[:3, :3].T + pose[:3, 3])


def as_matrix(motion: Floats) -> Floats:
    """Convert a motion of six numbers to a (4, 4) matrix."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = cv2.Rodrigues(motion[:3])[0], motion[3:]
    return matrix


def as_motion(matrix: Floats) -> Floats:
    """Convert a (4, 4) matrix to a motion of six numbers."""
    return np.append(cv2.Rodrigues(matrix[:3, :3])[0], matrix[:3, 3])


def jacobian(xyz: Floats, normals: Floats) -> Floats:
    """Return the (N, 6) derivative of each point's distance along its normal by a motion."""
    return np.hstack([np.cross(xyz, normals), normals])


def robust_weights(errors: Floats, tolerance: float | Floats) -> Floats:
    """Compute Geman-McClure weights, so that moving objects and wrong matches hardly count."""
    return 1 / (1 + (errors / tolerance) ** 2) ** 2


def _small_gicp() -> ModuleType:
    with needs_extra("mapping"):
        return import_module("small_gicp")
