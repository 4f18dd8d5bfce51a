"""Five simulated Velodyne VLP-16 lidars on the moving car, and the fields of A2D2's lidar files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.core.taxonomy import taxonomy
from tasnir_a2d2.synthetic.motion import TrueMotion
from tasnir_a2d2.synthetic.raycast import cast_rays
from tasnir_a2d2.synthetic.rig import LIDARS, ORIGIN_HEIGHT, TrueCamera, TrueRig
from tasnir_a2d2.synthetic.scene import Scene

_ELEVATIONS = np.radians([-15, 1, -13, 3, -11, 5, -9, 7, -7, 9, -5, 11, -3, 13, -1, 15])
_COLUMN_US = 72.0  # a VLP-16 takes 55, but 72 gives about as many returns as A2D2's files have
_LASER_US = 2.304
_REVOLUTION_US = 100_000 + np.array([-70, 40, 110, -130, 60])  # each lidar has its own rate
_MIN_RANGE, _MAX_RANGE = 1.0, 100.0

Returns = dict[str, Array]
"""Lidar returns as named arrays, whose last axis has one entry for each return.

`sensor` is an index into `LIDARS`. `world` (3, N) is the true hit. `measured` (3, N) is where the
noisy range and the written calibration put it. The other keys are `time_us`, `azimuth`, `solid`,
`reflectance` and `valid`.
"""


@dataclass(frozen=True)
class Scanner:
    """A simulator of the car's lidars as it moves through a scene.

    Rays are cast from `true_rig`. Their ranges become points through `written_rig`, which is the
    calibration in the files, so a difference between the two acts as a calibration error.
    """

    scene: Scene
    motion: TrueMotion
    true_rig: TrueRig
    written_rig: TrueRig
    seed: int
    density: float = 1.0
    range_noise: float = 0.0
    invalid_share: float = 0.0

    def scan(self, first_us: int, end_us: int) -> Returns:
        """Simulate all returns from `first_us` until just before `end_us`, ordered by sensor."""
        return merge_returns([self._scan(i, first_us, end_us) for i in range(len(LIDARS))])

    def _scan(self, sensor: int, first_us: int, end_us: int) -> Returns:
        rng = np.random.default_rng([self.seed, sensor, first_us])
        times, azimuth, beams = self._firings(sensor, first_us, end_us)
        origins, directions = self._rays(self.true_rig.lidars[LIDARS[sensor]], times, beams)
        ranges, solids = self._cast(origins.T, directions.T, times)
        world, hit = origins + ranges * directions, (ranges > _MIN_RANGE) & (ranges < _MAX_RANGE)
        valid = rng.random(len(times)) >= self.invalid_share
        ranges += rng.normal(0, self.range_noise, len(times))
        ranges[~valid] *= rng.uniform(0.3, 0.8, np.count_nonzero(~valid))  # false returns
        if self.true_rig is not self.written_rig:
            origins, directions = self._rays(self.written_rig.lidars[LIDARS[sensor]], times, beams)
        reflectance = self._reflectance[solids] * rng.uniform(0.85, 1.0, len(times))
        returns = {
            "sensor": np.full(len(times), sensor),
            "time_us": times,
            "azimuth": azimuth,
            "solid": solids,
            "reflectance": reflectance.astype(np.int64),
            "valid": valid,
            "world": world,
            "measured": origins + ranges * directions,
        }
        return take_returns(returns, np.flatnonzero(hit))

    def _cast(self, origins: Floats, directions: Floats, times: Ints) -> tuple[Floats, Ints]:
        """Find the range and solid of (N, 3) rays. A subclass with moving objects uses `times`."""
        return cast_rays(self.scene.geometry, origins, directions)

    def _firings(self, sensor: int, first_us: int, end_us: int) -> tuple[Ints, Floats, Floats]:
        """List the times, azimuths and (3, N) beams of a lidar. Low density keeps all 16 rings."""
        columns = np.arange(0, end_us - first_us - 16 * _LASER_US, _COLUMN_US / self.density)
        times = first_us + (columns[:, None] + _LASER_US * np.arange(16)).astype(np.int64)
        period = _REVOLUTION_US[sensor]
        azimuth = 2 * np.pi * (times % period) / period
        level, up = np.cos(_ELEVATIONS), np.broadcast_to(np.sin(_ELEVATIONS), times.shape)
        beams = np.stack([level * np.cos(azimuth), -level * np.sin(azimuth), up])
        return times.ravel(), azimuth.ravel(), beams.reshape(3, -1)

    def _rays(self, mount: Floats, times: Ints, beams: Floats) -> tuple[Floats, Floats]:
        """Compute the (3, N) origins and directions of a lidar's beams in the world."""
        x, y, yaw = (self.motion.at(quantity, times) for quantity in ("x", "y", "yaw"))
        heading, (forward, left, up) = np.exp(1j * yaw), _rotated(mount[:3, :3], beams)
        place, beam = x + 1j * y + heading * complex(*mount[:2, 3]), heading * (forward + 1j * left)
        height = np.full(len(times), ORIGIN_HEIGHT + mount[2, 3])
        return np.stack([place.real, place.imag, height]), np.stack([beam.real, beam.imag, up])

    @cached_property
    def labels(self) -> Array:
        """The class id of each solid, in the taxonomy a2d2-38."""
        classes = taxonomy("a2d2-38")
        names = [paint.label.removesuffix(" 1") for paint in self.scene.paints]
        return np.array([classes.index(name) for name in names])

    @cached_property
    def _reflectance(self) -> Floats:
        """The reflectance of each solid: up to 100 for diffuse surfaces, and 250 for signs."""
        signs = np.array([paint.label.startswith("Traffic sign ") for paint in self.scene.paints])
        return np.where(signs, 250.0, 2 + 98 * self.scene.shading.surfaces[:, :3].mean(axis=1))


def merge_returns(parts: Sequence[Returns]) -> Returns:
    """Concatenate sets of returns that have the same keys."""
    return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}


def take_returns(returns: Returns, indices: Ints) -> Returns:
    """Select returns by their indices."""
    return {name: values.take(indices, axis=-1) for name, values in returns.items()}


def file_fields(
    returns: Returns,
    camera: TrueCamera,
    world_from_vehicle: Floats,
    span_us: tuple[int, int],
    sensor_order: Sequence[str],
) -> tuple[Ints, dict[str, Array]]:
    """Select the returns that belong in one frame's lidar file, and compute that file's fields.

    Args:
        returns: The candidates.
        camera: The frame's camera, as the calibration file describes it.
        world_from_vehicle: The car's (4, 4) pose at the time of the image.
        span_us: The start and end of the time that the file covers.
        sensor_order: The lidars' names, in the order of the file's `lidar_id`.

    Returns:
        The indices of the selected returns, and the fields that labelled frames and drives have
        in common. `points` is (3, N) here, and (N, 3) in the file.
    """
    camera_from_world: Array = np.linalg.inv(world_from_vehicle @ camera.vehicle_from_camera)
    xyz = _rotated(camera_from_world[:3, :3], returns["measured"]) + camera_from_world[:3, 3:]
    col, row, visible = camera.undistorted_pixels(xyz)
    times = returns["time_us"]
    kept = np.flatnonzero(visible & (times >= span_us[0]) & (times < span_us[1]))
    xyz = xyz.take(kept, axis=1)
    lidar_ids = np.array([sensor_order.index(name) for name in LIDARS])
    return kept, {
        "azimuth": returns["azimuth"][kept],
        "row": row[kept],
        "lidar_id": lidar_ids[returns["sensor"][kept]],
        "depth": xyz[0],
        "reflectance": returns["reflectance"][kept],
        "col": col[kept],
        "points": xyz,
        "timestamp": times[kept],
        "distance": np.linalg.norm(xyz, axis=0),
    }


def _rotated(rotation: Floats, xyz: Floats) -> Floats:
    # With `@`, BLAS would start its own threads in addition to ours.
    return np.asarray(np.einsum("ij,jn->in", rotation, xyz))
