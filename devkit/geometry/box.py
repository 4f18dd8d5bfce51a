"""Oriented 3D boxes, and their projection into a camera."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Bools, Floats, frozen
from devkit.errors import RequestError
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import Transform, as_points, freeze_field, require_frame

_FLOOR = [(-1, 1), (1, 1), (1, -1), (-1, -1)]
_CORNER_SIGNS = np.array([(x, y, z) for z in (-1, 1) for x, y in _FLOOR])
EDGES = np.array(
    [(level + i, level + (i + 1) % 4) for level in (0, 4) for i in range(4)]
    + [(i, i + 4) for i in range(4)]
)
"""(12, 2) the indices into `Box.corners` of each edge's two ends."""
_NEAREST_DEPTH = 0.05  # in metres; edges are cut off at this plane in front of the camera
_ALONG_EDGE = np.linspace((1, 0), (0, 1), 33)  # the weights of an edge's two ends
_ROTATION_HINT = "a 3x3 matrix. For a heading angle, use Box.from_yaw"


@dataclass(frozen=True, eq=False)
class Box:
    """An oriented 3D box in a named coordinate frame.

    The constructor raises `RequestError` for an array of a wrong shape. To build a box from a
    heading angle, use `from_yaw`.
    """

    category: str
    """The object's class, such as `Car`."""
    center: Floats
    """(3,) the centre of the box in `frame`, in metres."""
    size: Floats
    """(3,) the length, width and height, in metres."""
    rotation: Floats
    """The (3, 3) matrix whose columns are the box's forward, left and up axes in `frame`."""
    frame: str
    """The coordinate frame, such as `vehicle` or `camera/front_center`."""
    box2d: Floats | None = None
    """(u_min, v_min, u_max, v_max) in the sample's pixels, unclipped. None behind the camera."""
    occlusion: float | None = None
    """The stored occlusion, on a scale that the publisher does not state."""
    truncation: float | None = None
    """The stored truncation, on a scale that the publisher does not state."""
    score: float | None = None
    """A detector's confidence, where higher is surer. It is None for ground truth."""

    def __post_init__(self) -> None:
        freeze_field(self, "center", (3,), "three numbers: x, y and z")
        freeze_field(self, "size", (3,), "three numbers: length, width and height")
        freeze_field(self, "rotation", (3, 3), _ROTATION_HINT)

    @classmethod
    def from_yaw(
        cls,
        category: str,
        center: ArrayLike,
        size: ArrayLike,
        yaw: float,
        frame: str,
        score: float | None = None,
    ) -> Self:
        """Build an upright box from its heading, in a frame whose z axis points up.

        Args:
            category: The object's class, such as `Car`.
            center: (3,) the centre of the box in `frame`, in metres.
            size: (3,) the length, width and height, in metres.
            yaw: The heading in radians about z. It is zero along x, and positive to the left.
            frame: The coordinate frame, such as `vehicle` or `camera/front_center`.
            score: A detector's confidence, which `evaluate` needs.

        Returns:
            The box, without pitch or roll.

        Raises:
            RequestError: `center` or `size` has a wrong shape, or `yaw` is not one finite number.
        """
        if not (np.ndim(yaw) == 0 and np.asarray(yaw).dtype.kind in "iuf" and np.isfinite(yaw)):
            raise RequestError(f"A yaw is one finite angle in radians, not {yaw!r:.60}.")
        rotation = cv2.Rodrigues(np.array([0, 0, yaw], np.float64))[0]
        return cls(category, frozen(center), frozen(size), frozen(rotation), frame, score=score)

    @property
    def yaw(self) -> float:
        """The heading in radians about z. It is zero along x, and positive to the left."""
        return float(np.arctan2(self.rotation[1, 0], self.rotation[0, 0]))

    @property
    def corners(self) -> Floats:
        """The (8, 3) corners: bottom rear-left, front-left, front-right, rear-right, then top."""
        return np.asarray((_CORNER_SIGNS * self.size / 2) @ self.rotation.T + self.center)

    def contains(self, points: PointCloud | Floats) -> Bools:
        """Find the points that lie inside the box or on its faces.

        Args:
            points: A cloud or (N, 3) points, in metres in the box's frame.

        Returns:
            An (N,) mask.

        Raises:
            RequestError: The cloud is in another frame, or the points have a wrong shape.
        """
        if isinstance(points, PointCloud):
            require_frame(points.frame, self.frame)
            points = points.xyz
        local = (as_points(points) - self.center) @ self.rotation
        return np.asarray((np.abs(local) <= self.size / 2).all(axis=-1))

    def transformed(self, transform: Transform) -> "Box":
        """Move the box into another coordinate frame.

        Args:
            transform: A transform whose source is the box's frame.

        Returns:
            The box in the transform's target frame, with the same `box2d`.

        Raises:
            RequestError: The transform starts from another frame.
        """
        require_frame(self.frame, transform.source)
        center, rotation = transform.apply(self.center), transform.rotation @ self.rotation
        return replace(self, center=center, rotation=rotation, frame=transform.target)

    def outline(self, camera: Camera) -> Floats:
        """Project the twelve edges into an image, where the lens may bend them.

        Args:
            camera: The camera, in whose frame the box must be.

        Returns:
            (12, 33, 2) pixel coordinates along each edge, with NaN outside the lens's field.

        Raises:
            RequestError: The box is in another frame.
        """
        return np.asarray(_outlines([self], camera)[0])

    def seen_by(self, camera: Camera) -> "Box":
        """Compute the 2D box in a camera's image.

        Args:
            camera: The camera, in whose frame the box must be.

        Returns:
            A copy whose `box2d` encloses the `outline`, or is None if the box is behind the camera.

        Raises:
            RequestError: The box is in another frame.
        """
        return all_seen_by([self], camera)[0]


def all_seen_by(boxes: Sequence[Box], camera: Camera) -> list[Box]:
    """Compute `Box.seen_by` for many boxes in one projection."""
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
    # Equal steps in direction, rather than in metres, follow the curve of an edge near the camera.
    points = _ALONG_EDGE @ _directions(ends, ends[:, ::-1])
    return camera.project(points).uv.reshape(len(boxes), len(EDGES), -1, 2)


def _directions(ends: Floats, others: Floats) -> Floats:
    """Return unit vectors to the ends of edges, after cutting off what lies behind the camera."""
    with np.errstate(all="ignore"):
        share = (_NEAREST_DEPTH - ends[..., :1]) / (others[..., :1] - ends[..., :1])
        slid = np.where(others[..., :1] > _NEAREST_DEPTH, ends + (others - ends) * share, np.nan)
    ends = np.where(ends[..., :1] >= _NEAREST_DEPTH, ends, slid)
    return np.asarray(ends / np.linalg.norm(ends, axis=-1, keepdims=True))
