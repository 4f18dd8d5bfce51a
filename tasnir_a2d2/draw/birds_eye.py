"""The world from above."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.geometry.box import Box
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import require_frame
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.colors import by_height
from tasnir_a2d2.draw.overlays import BOX, BOX_FRONT, dots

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
