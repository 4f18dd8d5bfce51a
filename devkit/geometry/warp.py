"""Undistortion, cropping and resizing of an image in one resampling step."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

import cv2
import numpy as np

from devkit.arrays import Array
from devkit.geometry.camera import Camera
from devkit.geometry.window import Window


@dataclass(frozen=True)
class Warp:
    """A resampling that removes the lens distortion of `distorted`, and then applies `window`."""

    window: Window
    distorted: Camera | None = None

    def bilinear(self, image: Array, fill: float = 0) -> Array:
        """Resample an image of intensities, with `fill` outside the recorded pixels."""
        shrink = max(self.window.step_u, self.window.step_v)
        if whole := self._whole_pixels():
            return self._resize(image[whole], cv2.INTER_AREA if shrink > 1 else cv2.INTER_LINEAR)
        if shrink > 2:  # bilinear sampling alone would skip pixels, and alias
            steps = self.window.step_u, self.window.step_v
            image = cv2.blur(image, [int(step) // 2 * 2 + 1 for step in steps])
        return self._remap(image, cv2.INTER_LINEAR, fill)

    def nearest(self, ids: Array, fill: int) -> Array:
        """Resample an image of ids without blending, with `fill` outside the recorded pixels."""
        if whole := self._whole_pixels():
            return self._resize(ids[whole], cv2.INTER_NEAREST_EXACT)
        return self._remap(ids, cv2.INTER_NEAREST, fill)

    def band(self) -> tuple[slice, "Warp"]:
        """Return the stored rows that are needed, and the warp to apply to only those rows."""
        if whole := self._whole_pixels():
            return whole[0], Warp(replace(self.window, top=Fraction(0)))
        return slice(None), self

    def _whole_pixels(self) -> tuple[slice, slice] | None:
        return None if self.distorted else self.window.slices()

    def _resize(self, pixels: Array, interpolation: int) -> Array:
        size = self.window.width, self.window.height
        if pixels.shape[1::-1] == size:
            return np.ascontiguousarray(pixels)
        return cv2.resize(pixels, size, interpolation=interpolation)

    def _remap(self, pixels: Array, interpolation: int, fill: float) -> Array:
        whole, fraction = _tables(self, nearest=interpolation == cv2.INTER_NEAREST)
        # Only undistortion can look past the edge of what was recorded.
        border = cv2.BORDER_CONSTANT if self.distorted else cv2.BORDER_REPLICATE
        return cv2.remap(pixels, whole, fraction, interpolation, None, border, (fill,) * 4)


@lru_cache(maxsize=24)  # six cameras, two kinds of table, two views: at most 280 MB
def _tables(warp: Warp, nearest: bool) -> tuple[Array, Array]:
    """Build fixed-point remap tables, which OpenCV applies much faster than float tables."""
    camera, window = warp.distorted, warp.window
    stored = camera.matrix if camera else np.eye(3)
    wanted = window.matrix @ camera.undistorted_matrix if camera else window.matrix
    distortion = camera.distortion if camera else np.zeros(5)
    lens = cv2.fisheye if camera and camera.model == "fisheye" else cv2
    size = window.width, window.height
    u, v = lens.initUndistortRectifyMap(stored, distortion, np.eye(3), wanted, size, cv2.CV_32FC1)
    if nearest and camera:  # a pixel that gets any intensity from the image also gets an id
        for values, length in (u, camera.width), (v, camera.height):
            np.clip(values, 0, length - 1, out=values, where=(values > -1) & (values < length))
    return cv2.convertMaps(u, v, cv2.CV_16SC2, nninterpolation=nearest)
