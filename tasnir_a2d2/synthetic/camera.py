"""A camera's true geometry, by OpenCV's lens models."""

from dataclasses import dataclass

import cv2
import numpy as np

from devkit.arrays import Bools, Floats


@dataclass(frozen=True)
class TrueCamera:
    """Its frame has x forward, y left and z up."""

    vehicle_from_camera: Floats  # (4, 4)
    lens: str  # "Telecam" or "Fisheye"
    raw_matrix: Floats  # K
    undistorted_matrix: Floats  # M
    distortion: Floats  # d
    size: tuple[int, int]  # width, height

    def undistorted_pixels(self, xyz: Floats) -> tuple[Floats, Floats, Bools]:
        """For (3, N) points in the camera's frame: column, row and whether they are in view."""
        (fx, _, cx), (_, fy, cy), _ = self.undistorted_matrix
        col, row = cx - fx * xyz[1] / xyz[0], cy - fy * xyz[2] / xyz[0]
        width, height = self.size
        inside = (col > -0.5) & (col < width - 0.5) & (row > -0.5) & (row < height - 0.5)
        return col, row, inside & (xyz[0] > 0)

    def rays(self, *, raw: bool) -> Floats:
        """(H, W, 3) direction through each pixel of the raw or undistorted image."""
        rays = pinhole_rays(self.raw_matrix if raw else self.undistorted_matrix, self.size)
        if raw:
            radius, slope = self._radial_profile()
            seen = np.hypot(rays[..., 1], rays[..., 2])
            rays[..., 1:] *= np.interp(seen, radius, slope / radius)[..., None]
        return rays

    def _radial_profile(self) -> tuple[Floats, Floats]:
        """The distorted radius at which OpenCV puts each undistorted one."""
        fisheye = self.lens == "Fisheye"
        slope = np.tan(np.linspace(1e-6, 1.45 if fisheye else 0.8, 4000))
        points = np.column_stack([slope, 0 * slope, np.ones_like(slope)])[:, None]
        project = cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
        pixels = project(points, np.zeros(3), np.zeros(3), np.eye(3), self.distortion)[0]
        return np.asarray(pixels[:, 0, 0], np.float64), slope


def pinhole_rays(matrix: Floats, size: tuple[int, int]) -> Floats:
    (fx, _, cx), (_, fy, cy), _ = matrix
    rays = np.ones((size[1], size[0], 3))
    rays[..., 1] = (cx - np.arange(size[0])) / fx
    rays[..., 2] = (cy - np.arange(size[1]))[:, None] / fy
    return rays
