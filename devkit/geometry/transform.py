"""Rigid transforms between named coordinate frames, and functions for arrays of rotations."""

from dataclasses import dataclass
from typing import Protocol, Self, TypeVar, overload, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats, frozen
from devkit.errors import RequestError

_IDENTITY = np.eye(3)
_F = TypeVar("_F", bound="_Framed")


@runtime_checkable
class _Framed(Protocol):
    """Geometry that names its coordinate frame, such as a point cloud or a box."""

    def transformed(self, transform: "Transform") -> Self:
        """Return a copy in the transform's target frame."""


@dataclass(frozen=True, eq=False)
class Transform:
    """A rigid transform that takes points from the frame `source` into the frame `target`.

    `a @ b` applies `b` first and then `a`. It raises `RequestError` if their frames do not connect,
    and so does the constructor if the matrix is not a rigid 4x4 transform.
    """

    matrix: Floats
    """The (4, 4) matrix `target_from_source`, with its translation in metres."""
    target: str
    """The name of the frame that points are moved into, such as `vehicle`."""
    source: str
    """The name of the frame that points are given in, such as `lidar/front_left`."""

    def __post_init__(self) -> None:
        freeze_field(self, "matrix", (4, 4), "a 4x4 matrix")
        if not abs(self.rotation @ self.rotation.T - _IDENTITY).max() < 1e-3:
            raise RequestError("A transform must be rigid: this matrix scales, shears or has NaN.")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Transform):
            return False
        same_frames = (self.target, self.source) == (other.target, other.source)
        return same_frames and np.array_equal(self.matrix, other.matrix)

    @classmethod
    def from_parts(
        cls, rotation: ArrayLike, translation: ArrayLike, *, target: str, source: str
    ) -> Self:
        """Build the transform `x_target = rotation @ x_source + translation`.

        Args:
            rotation: A (3, 3) rotation matrix.
            translation: (3,) the origin of the source frame in the target frame, in metres.
            target: The name of the frame that points are moved into.
            source: The name of the frame that points are given in.

        Returns:
            The transform `target_from_source`.

        Raises:
            RequestError: A shape is wrong, or `rotation` is not orthonormal.
        """
        if np.shape(rotation) != (3, 3) or np.size(translation) not in (1, 3):
            given = f"the shapes {np.shape(rotation)} and {np.shape(translation)}"
            raise RequestError(f"Expected a 3x3 rotation and a translation of (3,), not {given}.")
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = rotation, np.ravel(translation)
        return cls(matrix, target, source)

    @property
    def rotation(self) -> Floats:
        """The (3, 3) rotation, whose columns are the source's axes in the target frame."""
        return self.matrix[:3, :3]

    @property
    def translation(self) -> Floats:
        """The (3,) origin of the source frame in the target frame, in metres."""
        return self.matrix[:3, 3]

    def inverse(self) -> "Transform":
        """Invert the transform.

        Returns:
            The transform `source_from_target`.
        """
        rotation, translation = self.rotation.T, -self.rotation.T @ self.translation
        return Transform.from_parts(rotation, translation, target=self.source, source=self.target)

    def __matmul__(self, other: "Transform") -> "Transform":
        require_frame(other.target, self.source)
        return Transform(self.matrix @ other.matrix, self.target, other.source)

    @overload
    def apply(self, geometry: _F) -> _F: ...
    @overload
    def apply(self, geometry: Array) -> Floats: ...
    def apply(self, geometry: _Framed | Array) -> _Framed | Floats:
        """Move geometry from the source frame into the target frame.

        Args:
            geometry: A `PointCloud`, a `Box`, or (..., 3) points in metres.

        Returns:
            A copy of the same kind, in the target frame.

        Raises:
            RequestError: The cloud or box is in another frame, or the points have a wrong shape.
        """
        if isinstance(geometry, _Framed):
            return geometry.transformed(self)
        return as_points(geometry) @ self.rotation.T + self.translation


def require_frame(actual: str, expected: str) -> None:
    """Raise a `RequestError` unless geometry is in the expected coordinate frame."""
    if actual != expected:
        raise RequestError(
            f"This takes geometry in the frame {expected!r}, but got it in {actual!r}. "
            f"rig.transform(target={expected!r}, source={actual!r}) converts between them."
        )


def as_points(values: ArrayLike, dimensions: int = 3) -> Floats:
    """Convert values to (..., dimensions) float64 points, or raise `RequestError`."""
    points = np.asarray(values, np.float64)
    if points.shape == (0,):
        return points.reshape(0, dimensions)
    if points.shape[-1:] != (dimensions,):
        raise RequestError(f"Expected points of shape (N, {dimensions}), not {points.shape}.")
    return points


def freeze_field(instance: object, name: str, shape: tuple[int, ...], expected: str) -> None:
    """Store a dataclass field as a read-only array, or raise `RequestError` for a wrong shape."""
    vars(instance)[name] = array = frozen(getattr(instance, name))
    if array.shape != shape:
        field = f"{type(instance).__name__}.{name}"
        raise RequestError(f"{field} has the shape {array.shape}, but must be {expected}.")


def rigid(rotations: Floats, translations: Floats) -> Floats:
    """Build (N, 4, 4) matrices from (N, 3, 3) rotations and (N, 3) translations."""
    matrices = np.zeros((len(rotations), 4, 4))
    matrices[:, :3, :3], matrices[:, :3, 3], matrices[:, 3, 3] = rotations, translations, 1
    return matrices


# SciPy has the next three functions too, but importing scipy.spatial.transform takes longer than
# the whole start-up of a command. benchmarks/plumbing.py measures that. cv2.Rodrigues is used
# wherever a single rotation is converted.
def to_quaternions(rotations: Floats) -> Floats:
    """Convert (N, 3, 3) rotation matrices to (N, 4) unit quaternions in the order x, y, z, w."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotations.transpose(1, 2, 0)
    # Each row is a multiple of the quaternion. The row with the largest diagonal is the most exact.
    rows = np.array(
        [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
    )
    return _unit(rows[rows.diagonal().argmax(axis=1), :, np.arange(len(rotations))])


def to_rotations(quaternions: Floats) -> Floats:
    """Convert (N, 4) quaternions in the order x, y, z, w to (N, 3, 3) rotation matrices."""
    x, y, z, w = _unit(quaternions).T
    halves = [
        [0.5 - y * y - z * z, x * y - z * w, x * z + y * w],
        [x * y + z * w, 0.5 - x * x - z * z, y * z - x * w],
        [x * z - y * w, y * z + x * w, 0.5 - x * x - y * y],
    ]
    return np.asarray(2 * np.array(halves).transpose(2, 0, 1))


def slerp(first: Floats, second: Floats, share: Floats) -> Floats:
    """Interpolate (N, 3, 3) rotations along the shortest arc, as (N,) `share` goes from 0 to 1."""
    start, end = to_quaternions(first), to_quaternions(second)
    cosine = (start * end).sum(axis=1, keepdims=True)
    half_turns, part = np.arccos(np.abs(cosine).clip(max=1)) / np.pi, share[:, None]
    from_start, from_end = (p * np.sinc(p * half_turns) for p in (1 - part, part))
    return to_rotations(from_start * start + np.copysign(1, cosine) * from_end * end)


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
