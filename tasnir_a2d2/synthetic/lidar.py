"""Five spinning VLP-16s on the moving car, and their returns as A2D2's files hold them."""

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
_COLUMN_US = 72.0  # a VLP-16 takes 55, but real files hold only about as many returns as this gives
_LASER_US = 2.304
_REVOLUTION_US = 100_000 + np.array([-70, 40, 110, -130, 60])  # no two spin quite alike
_NEAREST, _FARTHEST = 1.0, 100.0

Returns = dict[str, Array]
"""Arrays with one return per index of their last axis.

`sensor` indexes `LIDARS`. `world` (3, N) is the true hit, and `measured` (3, N) where the range
and the written calibration put it. The rest: `time_us`, `azimuth`, `solid`, `reflectance`, `valid`.
"""


@dataclass(frozen=True)
class Scanner:
    scene: Scene
    motion: TrueMotion
    true_rig: TrueRig
    written_rig: TrueRig
    seed: int
    density: float = 1.0
    range_noise: float = 0.0
    invalid_share: float = 0.0

    def scan(self, first_us: int, end_us: int) -> Returns:
        """Every return of a span of time, sensor by sensor."""
        return merged([self._scan(sensor, first_us, end_us) for sensor in range(len(LIDARS))])

    def _scan(self, sensor: int, first_us: int, end_us: int) -> Returns:
        rng = np.random.default_rng([self.seed, sensor, first_us])
        times, azimuth, beams = self._firings(sensor, first_us, end_us)
        origins, directions = self._rays(self.true_rig.lidars[LIDARS[sensor]], times, beams)
        ranges, solids = self._cast(origins.T, directions.T, times)
        world, hit = origins + ranges * directions, (ranges > _NEAREST) & (ranges < _FARTHEST)
        valid = rng.random(len(times)) >= self.invalid_share
        ranges += rng.normal(0, self.range_noise, len(times))
        ranges[~valid] *= rng.uniform(0.3, 0.8, np.count_nonzero(~valid))  # ghosts in mid-air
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
        return selected(returns, np.flatnonzero(hit))

    def _cast(self, origins: Floats, directions: Floats, times: Ints) -> tuple[Floats, Ints]:
        """The range and the solid of (N, 3) rays. The times serve a subclass with traffic."""
        return cast_rays(self.scene.geometry, origins, directions)

    def _firings(self, sensor: int, first_us: int, end_us: int) -> tuple[Ints, Floats, Floats]:
        """Times, azimuths and (3, N) directions. Thinning drops columns, and keeps all rings."""
        columns = np.arange(0, end_us - first_us - 16 * _LASER_US, _COLUMN_US / self.density)
        times = first_us + (columns[:, None] + _LASER_US * np.arange(16)).astype(np.int64)
        period = _REVOLUTION_US[sensor]
        azimuth = 2 * np.pi * (times % period) / period
        level, up = np.cos(_ELEVATIONS), np.broadcast_to(np.sin(_ELEVATIONS), times.shape)
        beams = np.stack([level * np.cos(azimuth), -level * np.sin(azimuth), up])
        return times.ravel(), azimuth.ravel(), beams.reshape(3, -1)

    def _rays(self, mount: Floats, times: Ints, beams: Floats) -> tuple[Floats, Floats]:
        x, y, yaw = (self.motion.at(quantity, times) for quantity in ("x", "y", "yaw"))
        heading, (forward, left, up) = np.exp(1j * yaw), _turned(mount[:3, :3], beams)
        place, beam = x + 1j * y + heading * complex(*mount[:2, 3]), heading * (forward + 1j * left)
        height = np.full(len(times), ORIGIN_HEIGHT + mount[2, 3])
        return np.stack([place.real, place.imag, height]), np.stack([beam.real, beam.imag, up])

    @cached_property
    def labels(self) -> Array:
        """By solid, its a2d2-38 id."""
        classes = taxonomy("a2d2-38")
        return np.array(
            [classes.index(paint.label.removesuffix(" 1")) for paint in self.scene.paints]
        )

    @cached_property
    def _reflectance(self) -> Floats:
        """By solid: up to 100 for matt surfaces and more for signs, as a VLP-16 reports."""
        signs = np.array([paint.label.startswith("Traffic sign ") for paint in self.scene.paints])
        return np.where(signs, 250.0, 2 + 98 * self.scene.looks.surfaces[:, :3].mean(axis=1))


def merged(parts: Sequence[Returns]) -> Returns:
    return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}


def selected(returns: Returns, indices: Ints) -> Returns:
    return {name: values.take(indices, axis=-1) for name, values in returns.items()}


def in_view(
    returns: Returns,
    camera: TrueCamera,
    world_from_vehicle: Floats,
    span_us: tuple[int, int],
    sensor_order: Sequence[str],
) -> tuple[Ints, dict[str, Array]]:
    """Which returns a camera's file holds, and the fields that both of A2D2's subsets have.

    `points` is still (3, N).
    """
    camera_from_world: Array = np.linalg.inv(world_from_vehicle @ camera.vehicle_from_camera)
    xyz = _turned(camera_from_world[:3, :3], returns["measured"]) + camera_from_world[:3, 3:]
    col, row, visible = camera.undistorted_pixels(xyz)
    times = returns["time_us"]
    kept = np.flatnonzero(visible & (times >= span_us[0]) & (times < span_us[1]))
    xyz = xyz.take(kept, axis=1)
    return kept, {
        "azimuth": returns["azimuth"][kept],
        "row": row[kept],
        "lidar_id": np.array([sensor_order.index(name) for name in LIDARS])[
            returns["sensor"][kept]
        ],
        "depth": xyz[0],
        "reflectance": returns["reflectance"][kept],
        "col": col[kept],
        "points": xyz,
        "timestamp": times[kept],
        "distance": np.linalg.norm(xyz, axis=0),
    }


def _turned(rotation: Floats, xyz: Floats) -> Floats:
    # Not `@`: BLAS would start threads of its own beside ours.
    return np.asarray(np.einsum("ij,jn->in", rotation, xyz))
