"""Oriented 3D boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from devkit.arrays import Bools, Floats, frozen
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import Transform, as_points, require_frame

_FLOOR = [(-1, 1), (1, 1), (1, -1), (-1, -1)]
_CORNER_SIGNS = np.array([(x, y, z) for z in (-1, 1) for x, y in _FLOOR])
EDGES = np.array(
    [(level + i, level + (i + 1) % 4) for level in (0, 4) for i in range(4)]
    + [(i, i + 4) for i in range(4)]
)
"""(12, 2) corner indices."""
_NEAREST_DEPTH = 0.05
_ALONG_EDGE = np.linspace((1, 0), (0, 1), 33)


@dataclass(frozen=True, eq=False)
class Box:
    """An oriented 3D box in a named frame."""

    category: str
    center: Floats
    """(3,) the middle of the box, in metres."""
    size: Floats
    """Length, width and height in metres."""
    rotation: Floats
    """3x3; its columns are the box's forward, left and up in `frame`."""
    frame: str
    box2d: Floats | None = None
    """(u_min, v_min, u_max, v_max) in the sample's pixels, not clipped. None behind the camera."""
    occlusion: float | None = None
    """As stored, on a scale that the publisher does not state. So is `truncation`."""
    truncation: float | None = None

    def __post_init__(self) -> None:
        for name in ("center", "size", "rotation"):
            object.__setattr__(self, name, frozen(getattr(self, name)))

    @property
    def yaw(self) -> float:
        """Heading in radians about z, zero along x and positive to the left."""
        return float(np.arctan2(self.rotation[1, 0], self.rotation[0, 0]))

    @property
    def corners(self) -> Floats:
        """(8, 3): bottom rear-left, front-left, front-right, rear-right, then the top four."""
        corners: Floats = (_CORNER_SIGNS * self.size / 2) @ self.rotation.T + self.center
        return corners

    def contains(self, points: PointCloud | Floats) -> Bools:
        if isinstance(points, PointCloud):
            require_frame(points.frame, self.frame)
            points = points.xyz
        local = (as_points(points) - self.center) @ self.rotation
        return np.asarray((np.abs(local) <= self.size / 2).all(axis=-1))

    def transformed(self, transform: Transform) -> "Box":
        require_frame(self.frame, transform.source)
        center, rotation = transform.apply(self.center), transform.rotation @ self.rotation
        return replace(self, center=center, rotation=rotation, frame=transform.target)

    def outline(self, camera: Camera) -> Floats:
        """(12, 33, 2) pixels along each of `EDGES`, bent by the lens, and NaN where unseen."""
        return np.asarray(_outlines([self], camera)[0])

    def seen_by(self, camera: Camera) -> "Box":
        """This box with the `box2d` of that camera's pixels."""
        return all_seen_by([self], camera)[0]


def all_seen_by(boxes: Sequence[Box], camera: Camera) -> list[Box]:
    if not boxes:
        return []
    uv = np.ascontiguousarray(_outlines(boxes, camera).reshape(len(boxes), -1, 2).swapaxes(1, 2))
    rectangles = frozen(np.hstack([np.fmin.reduce(uv, axis=2), np.fmax.reduce(uv, axis=2)]))
    pairs = zip(boxes, rectangles, strict=True)
    return [replace(box, box2d=None if np.isnan(sides[0]) else sides) for box, sides in pairs]


def _outlines(boxes: Sequence[Box], camera: Camera) -> Floats:
    for box in boxes:
        require_frame(box.frame, camera.frame)
    ends = np.array([box.corners for box in boxes])[:, EDGES].reshape(-1, 2, 3)
    # Even steps in direction, not in metres, follow the bend of an edge that passes close.
    points = _ALONG_EDGE @ _directions(ends, ends[:, ::-1])
    return camera.project(points).uv.reshape(len(boxes), len(EDGES), -1, 2)


def _directions(ends: Floats, others: Floats) -> Floats:
    """Unit vectors to the edges' ends. One behind the camera slides along its edge to the front."""
    with np.errstate(all="ignore"):
        share = (_NEAREST_DEPTH - ends[..., :1]) / (others[..., :1] - ends[..., :1])
        slid = np.where(others[..., :1] > _NEAREST_DEPTH, ends + (others - ends) * share, np.nan)
    ends = np.where(ends[..., :1] >= _NEAREST_DEPTH, ends, slid)
    return np.asarray(ends / np.linalg.norm(ends, axis=-1, keepdims=True))
