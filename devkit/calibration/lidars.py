"""Lidar-to-lidar calibration, which registers all lidars jointly while the vehicle stands."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from devkit.arrays import Bools, Floats
from devkit.calibration import Refinement
from devkit.core.drive import Drive
from devkit.drive.times import stretches
from devkit.errors import MissingError, UndeterminedError
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform
from devkit.mapping import icp

_REFERENCE = "front_center"
_SHORTEST_STOP_US, _LONGEST_STOP_US, _SETTLING_US = 200_000, 1_000_000, 150_000
_VOXEL, _NEIGHBOURS, _NEAREST, _FARTHEST = 0.15, 30, 2.5, 40.0
_TOLERANCES = (1.0, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.03, 0.02, 0.02)  # metres
_MOST_POINTS, _REACH, _GRAZING = 6000, 0.6, 0.06
_LEVER, _LEAST_SUPPORT, _WORST_RESIDUAL = 10.0, 30.0, 0.04


def standing_cloud(drive: Drive) -> PointCloud:
    """Accumulate up to one second from the middle of the longest stop in the selected frames."""
    times = np.arange(drive.start_us, drive.end_us + 1, 10_000)
    starts, ends = stretches(times, drive.bus["vehicle_speed"].at(times) == 0).T
    lengths = ends - starts
    if (usable := lengths.max(initial=0) - 2 * _SETTLING_US) < _SHORTEST_STOP_US:
        raise UndeterminedError(
            f"The vehicle is not stationary for half a second in these frames of {drive.scene}. "
            "Select a stop with --start and --end."
        )
    middle = starts[lengths.argmax()] + lengths.max() // 2
    half = min(usable, _LONGEST_STOP_US) // 2
    return drive.accumulate(int(middle - half), int(middle + half), quick=True)


def refine_lidars(cloud: PointCloud, rig: Rig) -> Refinement:
    """Refine the lidar mounts from a standing vehicle's cloud. Residuals are median metres."""
    if _REFERENCE not in rig.lidars or not set(rig.lidars) <= set(cloud.sensor_names):
        raise MissingError(
            f"This needs camera JSONs that name the lidars, {_REFERENCE} among them."
        )
    names = sorted(rig.lidars, key=lambda name: name != _REFERENCE)
    scans = [_Scan.of(cloud, name, rig) for name in names]
    poses = np.tile(np.eye(4), (len(scans), 1, 1))
    before = _residuals(scans, poses)
    for tolerance in _TOLERANCES:
        hessian, gradient = _equations(scans, poses, tolerance)
        steps = -np.linalg.solve(hessian, gradient).reshape(-1, 6)
        poses[1:] = np.array([icp.as_matrix(step) for step in steps]) @ poses[1:]
    after = _residuals(scans, poses)
    _require_determined(names[1:], hessian, after[1:])
    frames = [f"lidar/{name}" for name in names]
    corrections = (Transform(pose, "vehicle", "vehicle") for pose in poses)
    mounts = {f: fix @ rig.mounts[f] for f, fix in zip(frames, corrections, strict=True)}
    residuals = dict(zip(frames, zip(before, after, strict=True), strict=True))
    return Refinement(rig, replace(rig, mounts={**rig.mounts, **mounts}), residuals, "m")


@dataclass(frozen=True, eq=False)
class _Scan:
    """One lidar's downsampled returns, in the vehicle frame."""

    surface: icp.Surface
    planes: icp.Planes
    """The plane through the neighbours of each of the surface's points."""
    usable: Bools
    """Which of these planes describe a real flat surface."""

    @classmethod
    def of(cls, cloud: PointCloud, name: str, rig: Rig) -> "_Scan":
        origin = rig.mounts[f"lidar/{name}"].translation
        xyz = icp.downsample(cloud.xyz[cloud.sensor_id == cloud.sensor_names.index(name)], _VOXEL)
        distances = np.linalg.norm(xyz - origin, axis=1)
        if len(xyz := xyz[(distances > _NEAREST) & (distances < _FARTHEST)]) < 10 * _NEIGHBOURS:
            raise UndeterminedError(f"The lidar {name} has too few returns. Select all cameras.")
        patches = (surface := icp.Surface(xyz)).patches(xyz, _NEIGHBOURS)
        planes = icp.Planes(patches.centers, patches.axes[..., 0])
        # A ring that bends around a corner is flat too, but in a plane through the lidar.
        facing = np.abs(planes.distances(origin)) > _GRAZING * np.linalg.norm(xyz - origin, axis=1)
        return cls(surface, planes, patches.flat() & (patches.distances[:, -1] < 2.0) & facing)


def _matches(scans: list[_Scan], poses: Floats) -> Iterator[tuple[int, int, Floats, Floats]]:
    """Yield each pair of scans, with the errors and Jacobian of the first's points on the other."""
    for one, other in permutations(range(len(scans)), 2):
        own, target = scans[one].surface.xyz, scans[other]
        step = np.linalg.inv(poses[other]) @ poses[one]
        xyz = icp.moved(own[:: len(own) // _MOST_POINTS + 1], step)
        indices, distances = target.surface.nearest(xyz, 1)
        near = target.usable[indices[:, 0]] & (distances[:, 0] < _REACH)
        xyz, matched = xyz[near], indices[near, 0]
        planes = icp.Planes(target.planes.centers[matched], target.planes.normals[matched])
        normals = planes.normals @ poses[other, :3, :3].T
        yield one, other, planes.distances(xyz), icp.jacobian(icp.moved(xyz, poses[other]), normals)


def _equations(scans: list[_Scan], poses: Floats, tolerance: float) -> tuple[Floats, Floats]:
    """Build the normal equations for the motions of all scans except the first."""
    hessian, gradient = 1e-3 * np.eye(6 * len(scans)), np.zeros(6 * len(scans))
    for one, other, errors, slopes in _matches(scans, poses):
        signs = np.eye(len(scans))[one] - np.eye(len(scans))[other]
        weighted = slopes.T * icp.robust_weights(errors, tolerance)
        hessian += np.kron(np.outer(signs, signs), weighted @ slopes)
        gradient += np.kron(signs, weighted @ errors)
    return hessian[6:, 6:], gradient[6:]


def _residuals(scans: list[_Scan], poses: Floats) -> list[float]:
    """Compute each scan's median distance from the surfaces of the others, in metres."""
    matches = list(_matches(scans, poses))
    errors = (np.concatenate([m[2] for m in matches if i in m[:2]]) for i in range(len(scans)))
    return [float(np.median(np.abs(own))) if len(own) else np.inf for own in errors]


def _require_determined(names: list[str], hessian: Floats, residuals: list[float]) -> None:
    """Raise `UndeterminedError` if a lidar is poorly constrained, or still fits badly."""
    units = np.tile(np.repeat([_LEVER, 1], 3), len(names))
    covariance = np.linalg.inv(hessian) * np.outer(units, units)
    for number, (name, residual) in enumerate(zip(names, residuals, strict=True)):
        own = slice(6 * number, 6 * number + 6)
        if 1 / np.linalg.eigvalsh(covariance[own, own])[-1] < _LEAST_SUPPORT:
            raise UndeterminedError(
                f"The lidar {name} has too little overlap with the others to constrain "
                "its pose. Select all cameras, and a stop among walls that face several ways."
            )
        if residual > _WORST_RESIDUAL:
            raise UndeterminedError(
                f"The lidar {name} stays {residual:.2f} m from the others. Either there is traffic "
                "around this stop, or its calibration is too far off to start from."
            )
