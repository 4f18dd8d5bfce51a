"""The robust fit of a homography to matched points, and its uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from devkit.arrays import Floats

_ITERATIONS = 12
_SMALLEST_SCALE = 0.15  # of the tolerance; below it, no residual marks an outlier


def mapped(homography: Floats, points: Floats) -> Floats:
    """Apply a (3, 3) homography to (N, 2) points."""
    moved = points @ homography[:, :2].T + homography[:, 2]
    return np.asarray(moved[:, :2] / moved[:, 2:])


@dataclass(frozen=True, eq=False)
class Matches:
    """Points that show the same place in a visible and a NIR image."""

    vis: Floats
    """The (N, 2) points in the visible image."""
    nir: Floats
    """The (N, 2) points in the NIR image."""
    weights: Floats
    """The (N, 2, 2) inverse covariance of each point of `vis`, up to a common factor."""
    tolerance: float
    """The distance in visible pixels up to which a match fits a homography."""

    def __len__(self) -> int:
        return len(self.vis)

    @classmethod
    def joined(cls, parts: Sequence["Matches"]) -> "Matches":
        """Join the matches of several pairs of images."""
        vis, nir, weights = zip(
            *((part.vis, part.nir, part.weights) for part in parts), strict=True
        )
        tolerance = float(np.median([part.tolerance for part in parts]))
        return cls(np.concatenate(vis), np.concatenate(nir), np.concatenate(weights), tolerance)

    def distances(self, vis_from_nir: Floats) -> Floats:
        """Compute how far a homography misses each match, in visible pixels."""
        return np.asarray(np.linalg.norm(mapped(vis_from_nir, self.nir) - self.vis, axis=1))

    def support(self, vis_from_nir: Floats) -> int:
        """Count the matches that a homography fits."""
        return int((self.distances(vis_from_nir) < self.tolerance).sum())

    def consensus(self) -> Floats | None:
        """Fit the homography that the most matches support, or return None if there is none."""
        if len(self) < 8:
            return None
        found = cv2.findHomography(self.nir, self.vis, cv2.RANSAC, self.tolerance, maxIters=500)[0]
        return None if found is None else self.refined(np.asarray(found, np.float64))

    def refined(self, vis_from_nir: Floats) -> Floats:
        """Improve a homography by Gauss-Newton steps on a Cauchy loss."""
        to_unit = self._to_unit()
        for _ in range(_ITERATIONS):
            normal, gradient, _ = self._normal_equations(vis_from_nir)
            step = np.eye(3) + np.append(np.linalg.solve(normal, gradient), 0).reshape(3, 3)
            vis_from_nir = np.linalg.inv(to_unit) @ step @ to_unit @ vis_from_nir
        return vis_from_nir

    def uncertainty(self, vis_from_nir: Floats, points: Floats) -> float:
        """Estimate the RMS standard error of a fit at (N, 2) visible points, in visible pixels."""
        normal, _, variance = self._normal_equations(vis_from_nir)
        motion = self._motion(points)
        spread = np.einsum("nik,kl,nil->", motion, np.linalg.inv(normal), motion) / len(points)
        return float(np.sqrt(variance * spread))

    def _normal_equations(self, vis_from_nir: Floats) -> tuple[Floats, Floats, float]:
        """Return the matrix and the right side for one step, and the variance of unit weight."""
        residuals = self.vis - (predicted := mapped(vis_from_nir, self.nir))
        distances = np.linalg.norm(residuals, axis=1)
        scale = self.tolerance * np.clip(
            2 * np.median(distances) / self.tolerance, _SMALLEST_SCALE, 1
        )
        trust = 1 / (1 + (distances / scale) ** 2)
        weights, motion = self.weights * trust[:, None, None], self._motion(predicted)
        weighted = (weights @ motion).reshape(-1, 8)
        normal = motion.reshape(-1, 8).T @ weighted
        squares = np.einsum("ni,nij,nj->", residuals, weights, residuals)
        variance = float(squares / max(2 * trust.sum() - 8, 1))
        return normal + 1e-9 * np.trace(normal) * np.eye(8), residuals.ravel() @ weighted, variance

    def _to_unit(self) -> Floats:
        """Return the homography that centres and scales the points, for a well-conditioned fit."""
        (u, v), spread = self.vis.mean(axis=0), self.vis.std(axis=0).max()
        return np.array([[1 / spread, 0, -u / spread], [0, 1 / spread, -v / spread], [0, 0, 1]])

    def _motion(self, points: Floats) -> Floats:
        """Compute the (N, 2, 8) derivatives of visible points by the entries of a step."""
        x, y = mapped(to_unit := self._to_unit(), points).T
        one, zero = np.ones_like(x), np.zeros_like(x)
        along_u = [x, y, one, zero, zero, zero, -x * x, -x * y]
        along_v = [zero, zero, zero, x, y, one, -x * y, -y * y]
        return np.asarray(np.array([along_u, along_v]).transpose(2, 0, 1) / to_unit[0, 0])
