"""The world from above.

A map from above.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.core.drive import Drive
from devkit.errors import if_present
from devkit.geometry.box import Box
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import require_frame
from devkit.mapping.builder import Map
from devkit.mapping.icp import Surface
from devkit.mapping.voxels import voxel_keys
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.overlays import BOX, BOX_FRONT, by_height, dots

EGO = np.array([(-1, 1), (3.3, 1), (4, 0), (3.3, -1), (-1, -1), (-1, 1)], np.float64)
"""The car's outline in the vehicle frame."""
_RING = (52, 57, 70)


@dataclass(frozen=True)
class Ground:
    """Pixels for the ground plane, with x (forward) to the right and y (left) up."""

    width: int
    height: int
    center: tuple[float, float]
    pixels_per_metre: float

    @classmethod
    def around(cls, xy: Floats, width: int, height: int) -> Self:
        low, high = xy.min(axis=0), xy.max(axis=0)
        x, y = (low + high) / 2
        return cls(width, height, (x, y), float(0.92 * min((width, height) / (high - low))))

    def pixels(self, points: Floats) -> Floats:
        offsets = (points[..., :2] - self.center) * self.pixels_per_metre
        return np.asarray(offsets * (1, -1) + (self.width / 2, self.height / 2))

    def rings(self, picture: UInt8s) -> None:
        """Draw distances from the car in place."""
        step = next((m for m in (2, 5, 10, 20, 50) if m * self.pixels_per_metre > 70), 100)
        angles = np.linspace(0, 2 * np.pi, 181)
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        for metres in range(step, 16 * step, step):
            canvas.lines(picture, [self.pixels(circle * metres)], _RING)
            for u, _ in self.pixels(np.array([(metres, 0), (-metres, 0)])):
                if 0 < u < self.width - 45:
                    canvas.write(picture, f"{metres} m", u + 3, self.height - 22, 13, canvas.FAINT)


def birds_eye(
    cloud: PointCloud | None,
    boxes: Iterable[Box] = (),
    colors: UInt8s | None = None,
    *,
    size: tuple[int, int] = (960, 604),
    range_m: float | None = None,
) -> UInt8s:
    """A cloud and boxes in the vehicle frame, from above, with the car heading right.

    Points are coloured by height unless `colors` are given. The view fits the data, unless
    `range_m` fixes how far it reaches ahead and behind.
    """
    boxes = list(boxes)
    for frame in [box.frame for box in boxes] + ([] if cloud is None else [cloud.frame]):
        require_frame(frame, "vehicle")
    if range_m:
        ground = Ground(*size, (0, 0), size[0] / 2 / range_m)
    else:
        ground = Ground.around(_landmarks(cloud, boxes), *size)
    picture = canvas.blank(*size)
    ground.rings(picture)
    if cloud is not None:
        order = np.argsort(cloud.xyz[:, 2], kind="stable")
        colors = by_height(cloud.xyz[:, 2]) if colors is None else colors
        dots(picture, ground.pixels(cloud.xyz[order]), colors[order], float(len(cloud) < 40_000))
    for box in boxes:
        floor = ground.pixels(box.corners[[0, 1, 2, 3, 0]])
        canvas.lines(picture, [floor], BOX)
        canvas.lines(picture, [floor[1:3]], BOX_FRONT, 2)
    canvas.lines(picture, [ground.pixels(EGO)], canvas.INK, 2)
    return picture


def _landmarks(cloud: PointCloud | None, boxes: list[Box]) -> Floats:
    """What has to be in view: the car, all boxes, and the cloud but for its stragglers."""
    points = [EGO * 2, *(box.corners[:, :2] for box in boxes)]
    if cloud:
        points.append(np.quantile(cloud.xyz[:, :2], [0.02, 0.98], axis=0))
    return np.vstack(points)


_SIZE, _MOST_POINTS, _MARGIN = (1400, 1050), 2_000_000, 30.0
_TRACK, _FROM_BUS, _GPS = (255, 255, 255), (255, 69, 58), (255, 100, 255)


def map_picture(made: Map, drive: Drive) -> UInt8s:
    """The world's x points right and its y up, so with GPS north is up."""
    positions, fixes = made.trajectory.positions[:, :2], _fixes(made, drive)
    ground = Ground.around(np.vstack([positions - _MARGIN, positions + _MARGIN]), *_SIZE)
    picture = canvas.blank(*_SIZE)
    _draw_points(picture, ground, made)
    canvas.lines(picture, [path := ground.pixels(positions)], _TRACK, 2)
    dots(picture, path[made.free > 0], _FROM_BUS, 2.5)
    dots(picture, ground.pixels(fixes), _GPS, 2)
    canvas.write(picture, "start", path[0, 0] + 8, path[0, 1] + 8, 15, plate=canvas.BACKGROUND)
    _draw_scale(picture, ground)
    entries = [("lidar odometry", _TRACK), ("partly from the bus", _FROM_BUS), ("GPS", _GPS)]
    title = f"{drive.scene} from above" + ", north up" * bool(len(fixes))
    legend = canvas.legend(entries if len(fixes) else entries[:2], _SIZE[0])
    return canvas.page([canvas.heading(title, _SIZE[0]), picture, legend])


def _fixes(made: Map, drive: Drive) -> Floats:
    if (track := if_present(drive.gps)) is None:
        return np.empty((0, 2))
    return np.asarray(track.east_north()[made.trajectory.covers(track.timestamps_us)])


def _draw_points(picture: UInt8s, ground: Ground, made: Map) -> None:
    """Higher ones cover lower ones. Without the cameras' colours, they are coloured by height."""
    shown = np.flatnonzero(made.seen) if made.seen.any() else np.arange(len(made.xyz))
    shown = shown[:: len(shown) // _MOST_POINTS + 1]
    shown = shown[made.xyz[shown, 2].argsort()]
    xyz, colors = made.xyz[shown].astype(np.float64), made.rgb[shown]
    if not made.seen.any():
        colors = by_height(_above_the_road(xyz, made.trajectory.positions))
    dots(picture, ground.pixels(xyz), colors, min(0.16 * ground.pixels_per_metre, 2))


def _above_the_road(xyz: Floats, positions: Floats) -> Floats:
    """Measure each height from the nearest pose, since a hill would use up all the colours."""
    squares = np.unique_all(voxel_keys(level := xyz * (1, 1, 0), 2.0))
    nearest, _ = Surface(positions * (1, 1, 0)).nearest(level[squares.indices], 1)
    return np.asarray(xyz[:, 2] - positions[nearest[squares.inverse_indices, 0], 2])


def _draw_scale(picture: UInt8s, ground: Ground) -> None:
    metres = 10 ** int(np.log10(400 / ground.pixels_per_metre))
    left, bottom = 20, ground.height - 20
    bar = np.array([(left, bottom), (left + metres * ground.pixels_per_metre, bottom)])
    canvas.lines(picture, [bar], canvas.INK, 2)
    canvas.write(picture, f"{metres:,} m", left, bottom - 28, 15, plate=canvas.BACKGROUND)
