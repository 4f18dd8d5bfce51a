"""Images, each with the depth edges of the cloud that was accumulated around its time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from devkit import progress
from devkit.arrays import Floats, Ints, UInt8s
from devkit.drive import Drive, Trajectory
from devkit.errors import MissingError
from devkit.geometry.camera import Camera
from devkit.images import as_8_bits
from devkit.mapping.odometry import odometry, sweep_times
from devkit.mapping.refinement import UndeterminedError
from devkit.mapping.silhouettes import Silhouette, silhouette
from devkit.sample import Sample
from devkit.view import View

_SWEEPS, _MOST_STRETCHES, _IMAGES = 20, 6, 4
_LEAST_METRES, _WIDEST = 3.0, 960


@dataclass(frozen=True, eq=False)
class EdgeView:
    key: str
    camera: Camera
    """A pinhole."""
    image: UInt8s
    edges: Silhouette


def edge_views(drive: Drive) -> list[EdgeView]:
    """A few for each camera, from stretches of two seconds that are spread over the drive."""
    if not drive.dataset.select(has="image"):
        raise MissingError(
            f"This needs images, but the selected frames of {drive.scene} have none."
        )
    stretches, views = _stretches(drive), list[EdgeView]()
    with progress.bar("Finding depth edges", len(stretches)) as advance:
        for times in stretches:
            views.extend(_views(drive, times))
            advance(1)
    return views


def _stretches(drive: Drive) -> list[Ints]:
    """Only motion fills the gaps between the lidars' rings."""
    times = sweep_times(drive)
    parts = np.array_split(times, max(1, round(len(times) / _SWEEPS)))
    ends = drive.poses().matrices_at([part[[0, -1]] for part in parts])[..., :3, 3]
    moving = np.flatnonzero(np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1) > _LEAST_METRES)
    if not len(moving):
        raise UndeterminedError(
            f"Depth edges need a vehicle that moves {_LEAST_METRES:.0f} m within two seconds, and "
            f"in these frames of {drive.scene} it does not. Select others with --start and --end."
        )
    return [parts[number] for number in moving[_spread(len(moving), _MOST_STRETCHES)]]


def _views(drive: Drive, times: Ints) -> Iterator[EdgeView]:
    steps = list(odometry(drive, times))
    for damage in filter(None, (step.damage for step in steps)):
        raise damage
    poses = Trajectory(times, np.array([step.fit.pose for step in steps]))
    clouds = [step.cloud.xyz for step in steps if step.cloud]
    world = np.concatenate([np.empty((0, 3)), *clouds])
    for camera in drive.cameras:
        frames = drive.frames(camera).select(has="image")
        frames = frames[poses.covers(frames.timestamps_us)]
        for sample in frames[_spread(len(frames), _IMAGES)]:
            world_from_camera = poses.at(sample.required_time_us()) @ sample.transform_into(
                "vehicle"
            )
            yield _view(sample, world_from_camera.inverse().apply(world))


def _view(sample: Sample, xyz: Floats) -> EdgeView:
    whole = Sample(sample.source, View(), sample.row).undistorted()
    width, height = whole.size
    if width > _WIDEST:
        whole = whole.resized(width=_WIDEST, height=round(height * _WIDEST / width))
    camera = whole.camera
    return EdgeView(sample.key, camera, as_8_bits(whole.image()), silhouette(camera, xyz))


def _spread(count: int, most: int) -> Ints:
    """The middles of equal shares."""
    shares = min(count, most)
    return ((np.arange(shares) + 0.5) * count / max(shares, 1)).astype(np.int64)
