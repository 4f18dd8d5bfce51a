"""Lens models: between rays and the normalised image plane.

A ray is (x / z, y / z) in optical axes. `telecam` is OpenCV's plain model (k1, k2, p1, p2, k3),
`fisheye` is OpenCV's equidistant one (k1..k4), and `pinhole` has no distortion.
"""

from functools import lru_cache
from typing import Literal

import cv2
import numpy as np
from numpy.polynomial import Polynomial

from devkit.arrays import Bools, Floats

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
