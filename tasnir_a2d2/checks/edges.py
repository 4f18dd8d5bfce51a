"""Edges and their directions, in a picture that is shrunk to a few hundred pixels.

A direction is a complex number at twice the angle of the edge's normal. So it is the same
whichever side is brighter, and two directions agree by the real part of `a * conj(b)`.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from devkit.arrays import Array, Floats

_LONGEST_SIDE = 700
_FAINTEST = 12.0**2  # Sobel's answer to a step of three grey levels
_SURROUNDINGS = (15, 15)


@dataclass(frozen=True, eq=False)
class Edges:
    field: Array
    """(H, W) directions, up to about 1 long where an edge stands out from its surroundings."""
    step: int
    """Stored pixels for each shrunk one."""

    @classmethod
    def of(cls, picture: Array) -> "Edges":
        small, step = picture, 1
        while max(small.shape[:2]) > _LONGEST_SIDE and min(small.shape[:2]) > 1:
            height, width = small.shape[0] // 2, small.shape[1] // 2
            even = small[: 2 * height, : 2 * width]  # exact halving is OpenCV's fast case
            small, step = cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA), 2 * step
        # 16-bit files often use only 10 or 12 of their bits.
        gain = 1.0 if small.dtype == np.uint8 else 255 / max(int(small.max()), 255)
        return cls(_directions(small, gain), step)

    @property
    def size(self) -> Floats:
        return np.array(self.field.shape[::-1], np.float64)

    def agreement(self, points: Floats, directions: Array) -> Floats:
        """How well edges at (N, ..., 2) points run as their (N,) directions say; 0 by chance."""
        table = points.reshape(len(points), -1, 2).astype(np.float32)
        pairs = cv2.remap(as_pairs(self.field), table, None, cv2.INTER_LINEAR)
        found = pairs.view(np.complex64)[..., 0] * directions.conj()[:, None]
        return np.asarray(found.real.reshape(points.shape[:-1]))


def as_pairs(field: Array) -> Array:
    """Complex values as two channels, for OpenCV."""
    return field.view(np.float32).reshape(*field.shape, 2)


def _directions(picture: Array, gain: float) -> Array:
    """The structure tensor, summed over the colours and measured against its surroundings."""
    along_u = cv2.Sobel(picture, cv2.CV_32F, 1, 0, scale=gain)
    along_v = cv2.Sobel(picture, cv2.CV_32F, 0, 1, scale=gain)
    uu, vv, uv = map(_grey, (along_u * along_u, along_v * along_v, along_u * along_v))
    energy = uu + vv
    weight = 1 / (energy + 2 * cv2.blur(energy, _SURROUNDINGS) + _FAINTEST)
    pairs = cv2.merge([(uu - vv) * weight, 2 * uv * weight])
    # Stripes would agree with a border wherever it is put.
    pairs -= cv2.blur(pairs, _SURROUNDINGS)
    return np.asarray(pairs.view(np.complex64)[..., 0])


def _grey(values: Array) -> Array:
    return values if values.ndim == 2 else cv2.transform(values, np.full((1, 3), 1 / 3))
