"""A camera: the link between points in space and one grid of pixels.

Lens models: between rays and the normalised image plane.

A ray is (x / z, y / z) in optical axes. `telecam` is OpenCV's plain model (k1, k2, p1, p2, k3),
`fisheye` is OpenCV's equidistant one (k1..k4), and `pinhole` has no distortion.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import cv2
import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import ArrayLike

from devkit.arrays import Bools, Floats, frozen
from devkit.errors import RequestError
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import as_points, require_frame
from devkit.geometry.window import Window

Model = Literal["pinhole", "telecam", "fisheye"]
_CONVERGED = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 200, 1e-12)


def distort(model: Model, d: Floats, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Where rays land. OpenCV's own call also builds Jacobians, and is many times slower."""
    if model == "pinhole":
        return x, y
    r2 = x * x + y * y
    if model == "fisheye":
        radius = np.maximum(np.sqrt(r2), 1e-12)
        angle = np.arctan(radius)
        a2 = angle * angle
        gain = angle / radius * (1 + a2 * (d[0] + a2 * (d[1] + a2 * (d[2] + a2 * d[3]))))
        return x * gain, y * gain
    k1, k2, p1, p2, k3 = d
    gain = 1 + r2 * (k1 + r2 * (k2 + r2 * k3)) + 2 * (p1 * y + p2 * x)
    return x * gain + p2 * r2, y * gain + p1 * r2


def undistort(model: Model, d: Floats, plane: Floats) -> Floats:
    """The (N, 2) rays that land on these points, and NaN where none does."""
    if model == "pinhole" or not len(plane):
        return plane
    points, eye = np.ascontiguousarray(plane[:, None]), np.eye(3)
    if model == "fisheye":
        found = cv2.fisheye.undistortPoints(points, eye, d, criteria=_CONVERGED)
    else:  # OpenCV 5 folded this variant into undistortPoints
        solve = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)
        found = solve(points, eye, d, R=eye, P=eye, criteria=_CONVERGED)
    rays = np.array(found, np.float64).reshape(-1, 2)
    x, y = rays.T
    error = np.abs(np.stack(distort(model, d, x, y), axis=1) - plane).max(axis=1)
    rays[~((error < 1e-6) & in_field(model, d, x, y))] = np.nan
    return rays


def in_field(model: Model, d: Floats, x: Floats, y: Floats) -> Bools:
    """Which rays the lens really passes.

    Far off the axis the polynomial turns back, and would put unseen points inside the image.
    """
    return x * x + y * y < _widest_ray(model, tuple(d)) ** 2


@lru_cache(maxsize=64)
def _widest_ray(model: Model, d: tuple[float, ...]) -> float:
    if model == "pinhole":
        return np.inf
    radial = d if model == "fisheye" else (d[0], d[1], d[4])
    odd_terms = Polynomial([term for k in (1.0, *radial) for term in (0.0, k)])
    roots = [complex(root) for root in odd_terms.trim().deriv().roots()]
    turn = min((root.real for root in roots if root.imag == 0 and root.real > 0), default=np.inf)
    if model == "telecam":
        return float(turn)
    return float(np.tan(turn)) if turn < np.pi / 2 else np.inf


@dataclass(frozen=True, eq=False)
class Projection:
    """Where points fall in a picture, in their own order."""

    uv: Floats
    """(N, 2) pixels, with the centre of the first at (0, 0). NaN where the lens passes no ray."""
    depth: Floats
    """(N,) metres along the optical axis."""
    visible: Bools
    """(N,) in front, within the lens's field and inside the image. Occlusion is not tested."""

    def pixels(self) -> tuple[np.ndarray, np.ndarray]:
        """Index of the visible points' pixels, for `picture[projection.pixels()]`."""
        columns, rows = np.floor(self.uv[self.visible] + 0.5).astype(np.intp).T
        return rows, columns


@dataclass(frozen=True, eq=False)
class Camera:
    """The lens and pixels of one picture. It projects points, and turns pixels into rays."""

    name: str
    model: Model
    width: int
    height: int
    matrix: Floats
    """3x3 intrinsics of these pixels, for points in `optical/<name>`."""
    distortion: Floats
    """OpenCV's coefficients for the model; zeros for a pinhole."""
    undistorted_matrix: Floats
    """The intrinsics that `undistorted()` gives (A2D2's M)."""

    def __post_init__(self) -> None:
        for name in ("matrix", "distortion", "undistorted_matrix"):
            object.__setattr__(self, name, frozen(getattr(self, name)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Camera) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        numbers = (*self.matrix.flat, *self.distortion, *self.undistorted_matrix.flat)
        return self.name, self.model, self.size, numbers

    @property
    def frame(self) -> str:
        return f"camera/{self.name}"

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def undistorted(self) -> "Camera":
        return replace(
            self, model="pinhole", matrix=self.undistorted_matrix, distortion=np.zeros(5)
        )

    def through(self, window: Window) -> "Camera":
        """The camera of the cropped and resized pixels."""
        return replace(
            self,
            width=window.width,
            height=window.height,
            matrix=window.matrix @ self.matrix,
            undistorted_matrix=window.matrix @ self.undistorted_matrix,
        )

    def project(self, points: PointCloud | ArrayLike) -> Projection:
        """Project a cloud, or (N, 3) points, given in `camera/<name>`."""
        if isinstance(points, PointCloud):
            require_frame(points.frame, self.frame)
            points = points.xyz
        depth, left, up = as_points(points).reshape(-1, 3).T
        with np.errstate(all="ignore"):
            x, y = -left / depth, -up / depth
            passed = (depth > 0) & in_field(self.model, self.distortion, x, y)
            x, y = distort(self.model, self.distortion, np.where(passed, x, np.nan), y)
            (fx, skew, cx), (_, fy, cy), _ = self.matrix
            u, v = fx * x + skew * y + cx, np.where(passed, fy * y + cy, np.nan)
        inside = (u >= -0.5) & (u < self.width - 0.5) & (v >= -0.5) & (v < self.height - 0.5)
        return Projection(np.stack([u, v], axis=1), depth.copy(), inside)

    def unproject(self, uv: ArrayLike, depth: ArrayLike = 1.0) -> Floats:
        """(N, 3) points in `camera/<name>` from (N, 2) pixels and their depths along the axis."""
        pixels = as_points(uv, 2).reshape(-1, 2)
        if np.size(depth) not in (1, len(pixels)) and len(pixels) != 1:
            raise RequestError(f"There are {len(pixels)} pixels, but {np.size(depth)} depths.")
        plane = (pixels - self.matrix[:2, 2]) @ np.linalg.inv(self.matrix[:2, :2]).T
        x, y = undistort(self.model, self.distortion, plane).T
        rays = np.stack([np.where(np.isnan(x), np.nan, 1.0), -x, -y], axis=1)
        return np.asarray(rays * np.reshape(depth, (-1, 1)))
