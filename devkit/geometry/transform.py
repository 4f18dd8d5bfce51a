"""Rigid transforms between named frames."""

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
