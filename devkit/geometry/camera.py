"""A camera: the link between points in space and one grid of pixels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Bools, Floats, frozen
from devkit.errors import RequestError
from devkit.geometry import lens
from devkit.geometry.cloud import PointCloud
from devkit.geometry.transform import as_points, require_frame
from devkit.geometry.window import Window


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
    model: lens.Model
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
            passed = (depth > 0) & lens.in_field(self.model, self.distortion, x, y)
            x, y = lens.distort(self.model, self.distortion, np.where(passed, x, np.nan), y)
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
        x, y = lens.undistort(self.model, self.distortion, plane).T
        rays = np.stack([np.where(np.isnan(x), np.nan, 1.0), -x, -y], axis=1)
        return np.asarray(rays * np.reshape(depth, (-1, 1)))
