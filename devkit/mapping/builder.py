"""Builds a drive's trajectory and map in one pass over its sweeps."""

from dataclasses import dataclass, field

import numpy as np

from devkit.arrays import Bools, Floats, Floats32, Ints, UInt8s
from devkit.core.drive import Drive
from devkit.drive.times import stretches
from devkit.drive.trajectory import Trajectory
from devkit.errors import DataError, MissingError, RequestError, if_present, needs_extra
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import Transform
from devkit.mapping.icp import as_matrix, moved
from devkit.mapping.odometry import Step, odometry, sweep_times
from devkit.mapping.voxels import VoxelMap, one_per_voxel
from devkit.reporting import progress_bar

_SWEEPS_PER_COLORING, _FARTHEST = 4, 50.0  # the map keeps points up to 50 m from the car
_FINEST, _COARSEST = 0.02, 10.0  # voxel sizes in metres
_FLOAT32_REACH = 50_000  # up to so many metres from the origin, float32 resolves 4 mm
_PLAIN_REFLECTANCE = 60  # for files that have none


@dataclass(frozen=True, eq=False, repr=False)
class Map:
    """A point cloud of a drive, with the trajectory that lidar odometry found."""

    trajectory: Trajectory
    """One pose for each sweep, in the world frame of the drive's own poses."""
    xyz: Floats32 | Floats
    """(N, 3) one return for each voxel, in world metres. It is float64 if there is an `offset`."""
    rgb: UInt8s
    """(N, 3) a camera's colour where `seen`, and elsewhere the reflectance in grey."""
    seen: Bools
    """(N,) whether a camera saw the point."""
    free: Ints
    """For each pose, the number of directions (0 to 6) in which it only follows the bus."""
    residuals: Floats
    """For each pose, its sweep's median distance from the map in metres, or NaN if unmatched."""
    damaged: tuple[str, ...]
    """The files that could not be read, each with its cause."""
    offset: Floats = field(default_factory=lambda: np.zeros(3), kw_only=True)
    """(3,) what is subtracted from `xyz` in `map.ply`. It is zero unless the origin is far away."""

    def __repr__(self) -> str:
        return f"<Map of {len(self.xyz):,} points and {len(self.trajectory):,} poses>"

    def unconstrained(self) -> list[tuple[int, int]]:
        """Find the stretches in which ICP did not constrain all six directions.

        Returns:
            The first and last time of each stretch, in microseconds.
        """
        return [(a, b) for a, b in stretches(self.trajectory.timestamps_us, self.free > 0).tolist()]


def build_map(drive: Drive, voxel: float, color: bool) -> Map:
    """Run lidar odometry on a drive, and keep one point in each voxel of `voxel` metres."""
    if not _FINEST <= voxel <= _COARSEST:
        raise RequestError(f"The voxel size must be {_FINEST} to {_COARSEST} metres, not {voxel}.")
    with needs_extra("mapping"):
        from threadpoolctl import threadpool_limits

    start = drive.poses().matrices_at(times := sweep_times(drive))[0, :3, 3]
    offset = start.round(-3) if np.abs(start).max() > _FLOAT32_REACH else np.zeros(3)
    builder, fits = _MapBuilder(drive, voxel, color, offset), []
    # BLAS threads gain nothing on matrices this narrow, and would slow down the reading thread.
    with threadpool_limits(1, "blas"), progress_bar("Mapping", len(times)) as advance:
        for step in odometry(drive, times):
            builder.add(step)
            fits.append(step.fit)
            advance(1)
    builder.flush()
    if not len(points := builder.voxels.points()):
        causes = "".join(f"\n  {cause}" for cause in [*builder.damaged][:3])
        raise MissingError(f"The selected frames of {drive.scene} give no lidar returns.{causes}")
    poses = np.array([fit.pose for fit in fits])
    alignment = _align_to_gps(drive, times, poses)
    trajectory = Trajectory(times, alignment @ poses, "lidar odometry, started from the bus")
    free = np.array([0, *(fit.free for fit in fits[1:])])  # the first pose is the start
    local = points["xyz"]
    xyz = moved(local + offset, alignment) if offset.any() else moved(local, alignment.astype("f4"))
    rgb, seen = points["rgb"].copy(), points["seen"].copy()
    residuals = np.array([fit.residual for fit in fits])
    return Map(trajectory, xyz, rgb, seen, free, residuals, (*builder.damaged,), offset=offset)


class _MapBuilder:
    """A collector of sweeps. It colours several at once, since images are slow to read."""

    def __init__(self, drive: Drive, voxel: float, color: bool, offset: Floats) -> None:
        self._drive, self._voxel, self._color, self._offset = drive, voxel, color, offset
        self._steps: list[Step] = []
        self.voxels, self.damaged = VoxelMap(voxel), dict[str, None]()

    def add(self, step: Step) -> None:
        if step.damage:
            self.damaged[str(step.damage)] = None
        if step.cloud:
            self._steps.append(step)
        # After a gap, the waiting sweeps would be too far from the car to be kept or coloured.
        if len(self._steps) == _SWEEPS_PER_COLORING or not step.cloud:
            self.flush()

    def flush(self) -> None:
        """Colour the waiting sweeps at the time that has the most cameras, and add them."""
        if not self._steps:
            return
        anchor = max(reversed(self._steps), key=lambda step: len(self._drive.surround(step.t_us)))
        cloud = PointCloud.concatenate([step.cloud for step in self._steps if step.cloud])
        distances = np.sqrt(np.square(cloud.xyz - anchor.fit.pose[:3, 3]) @ np.ones(3))
        kept = one_per_voxel(cloud.xyz - self._offset, self._voxel, distances)
        kept = kept[distances[kept] < _FARTHEST]
        cloud, self._steps = cloud[kept], []
        self.voxels.add(cloud.xyz - self._offset, *self._colors(cloud, anchor), distances[kept])

    def _colors(self, cloud: PointCloud, anchor: Step) -> tuple[UInt8s, Bools]:
        reflectance = cloud.columns().get("reflectance", np.full(len(cloud), _PLAIN_REFLECTANCE))
        grey = (60 + 1.5 * reflectance[:, None]).clip(max=255).astype(np.uint8)
        if self._color:
            local = cloud.transformed(Transform(anchor.fit.pose, "world", "vehicle").inverse())
            try:
                rgb, seen = self._drive.colors(local, anchor.t_us)
                return np.where(seen[:, None], rgb, grey), seen
            except DataError as error:
                self.damaged[str(error)] = None
        return grey, np.zeros(len(cloud), bool)


def _align_to_gps(drive: Drive, times: Ints, poses: Floats) -> Floats:
    """Fit the whole trajectory to the drive's own poses, if the drive has GPS.

    Without this, a small error in the first heading would move the far end by metres.

    Returns:
        A (4, 4) rotation and translation in the ground plane.
    """
    if if_present(drive.gps) is None:
        return np.eye(4)
    # A second point ahead of each pose fixes the heading of a vehicle that stands.
    ours, theirs = (
        (matrices[:, :2, [0, 3]] @ [[0, 5], [1, 1]]).transpose(0, 2, 1).reshape(-1, 2) @ [1, 1j]
        for matrices in (poses, drive.poses().matrices_at(times))
    )
    angle = np.angle(np.vdot(ours - ours.mean(), theirs - theirs.mean()))
    shift = theirs.mean() - np.exp(1j * angle) * ours.mean()
    return as_matrix(np.array([0, 0, angle, shift.real, shift.imag, 0]))
