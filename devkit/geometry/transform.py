"""Rigid transforms between named frames.

Many rotations at once: (N, 3, 3) matrices, and (N, 4) quaternions in the order x, y, z, w.
"""

from dataclasses import dataclass
from typing import Protocol, Self, TypeVar, overload, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats, frozen
from devkit.errors import RequestError


@runtime_checkable
class Framed(Protocol):
    """Geometry that knows its frame."""

    def transformed(self, transform: "Transform") -> Self: ...


_IDENTITY = np.eye(3)
F = TypeVar("F", bound=Framed)


@dataclass(frozen=True, eq=False)
class Transform:
    """`target_from_source`: a 4x4 matrix that takes points of one frame into another."""

    matrix: Floats
    target: str
    source: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrix", frozen(self.matrix))
        if self.matrix.shape != (4, 4):
            raise RequestError(f"A transform needs a 4x4 matrix, not {self.matrix.shape}.")
        if not abs(self.rotation @ self.rotation.T - _IDENTITY).max() < 1e-3:
            raise RequestError("A transform must be rigid: its matrix scales, shears or has NaN.")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Transform)
            and (self.target, self.source) == (other.target, other.source)
            and np.array_equal(self.matrix, other.matrix)
        )

    @classmethod
    def from_parts(
        cls, rotation: ArrayLike, translation: ArrayLike, *, target: str, source: str
    ) -> Self:
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = rotation, translation
        return cls(matrix, target, source)

    @property
    def rotation(self) -> Floats:
        return self.matrix[:3, :3]

    @property
    def translation(self) -> Floats:
        """The source's origin in the target frame, in metres."""
        return self.matrix[:3, 3]

    def inverse(self) -> "Transform":
        back = self.rotation.T
        return Transform.from_parts(
            back, -back @ self.translation, target=self.source, source=self.target
        )

    def __matmul__(self, other: "Transform") -> "Transform":
        require_frame(other.target, self.source)
        return Transform(self.matrix @ other.matrix, self.target, other.source)

    @overload
    def apply(self, geometry: F) -> F: ...
    @overload
    def apply(self, geometry: Array) -> Floats: ...
    def apply(self, geometry: Framed | Array) -> Framed | Floats:
        """Move a cloud, a box or bare (..., 3) points into the target frame."""
        if isinstance(geometry, Framed):
            return geometry.transformed(self)
        return as_points(geometry) @ self.rotation.T + self.translation


def require_frame(actual: str, expected: str) -> None:
    if actual != expected:
        raise RequestError(
            f"This takes geometry in the frame {expected!r}, but got it in {actual!r}. "
            f"rig.transform(target={expected!r}, source={actual!r}) gives the step between them."
        )


def as_points(values: ArrayLike, dimensions: int = 3) -> Floats:
    points = np.asarray(values, np.float64)
    if points.shape == (0,):
        return points.reshape(0, dimensions)
    if points.shape[-1:] != (dimensions,):
        raise RequestError(f"Expected points of shape (N, {dimensions}), not {points.shape}.")
    return points


def to_quaternions(rotations: Floats) -> Floats:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotations.transpose(1, 2, 0)
    # Each row is a multiple of the quaternion. The one with the largest diagonal is the most exact.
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
    x, y, z, w = _unit(quaternions).T
    halves = [
        [0.5 - y * y - z * z, x * y - z * w, x * z + y * w],
        [x * y + z * w, 0.5 - x * x - z * z, y * z - x * w],
        [x * z - y * w, y * z + x * w, 0.5 - x * x - y * y],
    ]
    return np.asarray(2 * np.array(halves).transpose(2, 0, 1))


def slerp(first: Floats, second: Floats, share: Floats) -> Floats:
    """Rotations that turn evenly, the short way round, from `first` at 0 to `second` at 1."""
    start, end = to_quaternions(first), to_quaternions(second)
    cosine = (start * end).sum(axis=1, keepdims=True)
    half_turns, part = np.arccos(np.abs(cosine).clip(max=1)) / np.pi, share[:, None]
    from_start, from_end = (p * np.sinc(p * half_turns) for p in (1 - part, part))
    return to_rotations(from_start * start + np.copysign(1, cosine) * from_end * end)


def rigid(rotations: Floats, translations: Floats) -> Floats:
    """(N, 4, 4) from (N, 3, 3) and (N, 3)."""
    matrices = np.zeros((len(rotations), 4, 4))
    matrices[:, :3, :3], matrices[:, :3, 3], matrices[:, 3, 3] = rotations, translations, 1
    return matrices


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
