"""Cameras, which project 3D points to pixels and turn pixels back into rays.

There are three lens models. `telecam` is OpenCV's standard model (k1, k2, p1, p2, k3), `fisheye` is
OpenCV's equidistant model (k1 to k4), and `pinhole` has no distortion. They map a ray, which is (x
/ z, y / z) in optical axes, to a point on the normalised image plane.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import cv2
import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import ArrayLike

from devkit.arrays import Bools, Floats
from devkit.errors import RequestError, unknown
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import as_points, freeze_field, require_frame
from devkit.geometry.window import Window

Model = Literal["pinhole", "telecam", "fisheye"]
_COEFFICIENT_COUNTS = {"pinhole": None, "telecam": 5, "fisheye": 4}
_CONVERGED = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 200, 1e-12)


@dataclass(frozen=True, eq=False)
class Projection:
    """The image positions of N points, in the order of the points."""

    uv: Floats
    """(N, 2) pixel coordinates, with the first pixel's centre at (0, 0). NaN outside the field."""
    depth: Floats
    """(N,) distances along the optical axis, in metres."""
    visible: Bools
    """(N,) True for points that fall inside the image. Occlusion is not tested."""

    def pixels(self) -> tuple[np.ndarray, np.ndarray]:
        """Round the visible points to pixels, for use as `image[projection.pixels()]`.

        Returns:
            The row indices and the column indices, with one entry for each visible point.
        """
        columns, rows = np.floor(self.uv[self.visible] + 0.5).astype(np.intp).T
        return rows, columns


@dataclass(frozen=True, eq=False)
class Camera:
    """The intrinsics of one image: its size, its camera matrix and its lens distortion.

    The constructor raises `RequestError` for an unknown model, or for an array of a wrong shape.
    """

    name: str
    """The camera's name, such as `front_center`."""
    model: Model
    """The lens model: `pinhole`, `telecam` (OpenCV's standard model) or `fisheye`."""
    width: int
    """The width of the image in pixels."""
    height: int
    """The height of the image in pixels."""
    matrix: Floats
    """The (3, 3) intrinsic matrix of this image, for points in `optical/<name>`."""
    distortion: Floats
    """OpenCV's coefficients: (5,) for `telecam`, (4,) for `fisheye`, and zeros for `pinhole`."""
    undistorted_matrix: Floats
    """The (3, 3) intrinsic matrix of the undistorted image, which A2D2 calls M."""

    def __post_init__(self) -> None:
        if self.model not in _COEFFICIENT_COUNTS:
            raise RequestError(unknown("lens model", self.model, _COEFFICIENT_COUNTS))
        count = _COEFFICIENT_COUNTS[self.model] or np.size(self.distortion)
        freeze_field(self, "distortion", (count,), f"({count},) for a {self.model} lens")
        if self.model == "pinhole" and self.distortion.any():
            raise RequestError("A pinhole has no distortion. OpenCV's usual model is 'telecam'.")
        for name in "matrix", "undistorted_matrix":
            freeze_field(self, name, (3, 3), "a 3x3 intrinsic matrix")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Camera) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        numbers = (*self.matrix.flat, *self.distortion, *self.undistorted_matrix.flat)
        return self.name, self.model, self.size, numbers

    @property
    def frame(self) -> str:
        """The name of the camera's coordinate frame, in which x is forward, y left and z up."""
        return f"camera/{self.name}"

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the image, in pixels."""
        return self.width, self.height

    def undistorted(self) -> "Camera":
        """Describe the undistorted image.

        Returns:
            A pinhole camera of the same size, whose matrix is `undistorted_matrix`.
        """
        matrix = self.undistorted_matrix
        return replace(self, model="pinhole", matrix=matrix, distortion=np.zeros(5))

    def through(self, window: Window) -> "Camera":
        """Describe a cropped and resized image.

        Args:
            window: The crop and the new size, relative to this camera's pixels.

        Returns:
            The camera of the new pixels, with the same lens.
        """
        (width, height), step = (window.width, window.height), window.matrix
        matrix, undistorted = step @ self.matrix, step @ self.undistorted_matrix
        return Camera(self.name, self.model, width, height, matrix, self.distortion, undistorted)

    def project(self, points: PointCloud | ArrayLike) -> Projection:
        """Project 3D points into the image.

        Args:
            points: A cloud or (N, 3) points, in metres in `camera/<name>`.

        Returns:
            The pixel coordinates, depth and visibility of each point.

        Raises:
            RequestError: The cloud is in another frame, or the points have a wrong shape.
        """
        if isinstance(points, PointCloud):
            require_frame(points.frame, self.frame)
            points = points.xyz
        depth, left, up = as_points(points).reshape(-1, 3).T
        with np.errstate(all="ignore"):
            x, y = -left / depth, -up / depth
            passed = (depth > 0) & _in_field(self.model, self.distortion, x, y)
            x, y = _distort(self.model, self.distortion, np.where(passed, x, np.nan), y)
            (fx, skew, cx), (_, fy, cy), _ = self.matrix
            u, v = fx * x + skew * y + cx, np.where(passed, fy * y + cy, np.nan)
        inside = (u >= -0.5) & (u < self.width - 0.5) & (v >= -0.5) & (v < self.height - 0.5)
        return Projection(np.stack([u, v], axis=1), depth.copy(), inside)

    def unproject(self, uv: ArrayLike, depth: ArrayLike = 1.0) -> Floats:
        """Turn pixels and their depths into 3D points.

        Args:
            uv: (N, 2) pixel coordinates, as column and row.
            depth: One depth or (N,) depths along the optical axis, in metres.

        Returns:
            (N, 3) points in `camera/<name>`, with NaN for pixels outside the lens's field.

        Raises:
            RequestError: The pixels have a wrong shape, or the number of depths does not match.
        """
        pixels = as_points(uv, 2).reshape(-1, 2)
        if np.size(depth) not in (1, len(pixels)) and len(pixels) != 1:
            raise RequestError(f"There are {len(pixels)} pixels, but {np.size(depth)} depths.")
        plane = (pixels - self.matrix[:2, 2]) @ np.linalg.inv(self.matrix[:2, :2]).T
        x, y = _undistort(self.model, self.distortion, plane).T
        rays = np.stack([np.where(np.isnan(x), np.nan, 1.0), -x, -y], axis=1)
        return np.asarray(rays * np.reshape(depth, (-1, 1)))


def _distort(model: Model, d: Floats, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Map rays to the normalised image plane. OpenCV is far slower, as it also builds Jacobians."""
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


def _undistort(model: Model, d: Floats, plane: Floats) -> Floats:
    """Find the (N, 2) rays of points on the normalised image plane, or NaN where there is none."""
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
    error = np.abs(np.stack(_distort(model, d, x, y), axis=1) - plane).max(axis=1)
    rays[~((error < 1e-6) & _in_field(model, d, x, y))] = np.nan
    return rays


def _in_field(model: Model, d: Floats, x: Floats, y: Floats) -> Bools:
    """Find the rays inside the lens's field of view, where the distortion is monotonic."""
    return x * x + y * y < _widest_ray(model, tuple(d)) ** 2


@lru_cache(maxsize=64)
def _widest_ray(model: Model, d: tuple[float, ...]) -> float:
    """Find the radius at which the polynomial turns back, and maps unseen rays into the image."""
    if model == "pinhole":
        return np.inf
    radial = d if model == "fisheye" else (d[0], d[1], d[4])
    odd_terms = Polynomial([term for k in (1.0, *radial) for term in (0.0, k)])
    roots = [complex(root) for root in odd_terms.trim().deriv().roots()]
    turn = min((root.real for root in roots if root.imag == 0 and root.real > 0), default=np.inf)
    if model == "telecam":
        return float(turn)
    return float(np.tan(turn)) if turn < np.pi / 2 else np.inf
