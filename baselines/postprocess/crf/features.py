"""The space in which a kernel is a unit Gaussian."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from devkit.arrays import Array, Bools, Floats

MIN_WIDTH = 1e-6  # separates every pixel and grey level, and keeps features exact in float64
OUT_OF_REACH = 32.0  # widths


@dataclass(frozen=True, eq=False)
class Features:
    """Each pixel's column, row and guide values, divided by their widths."""

    guide: Array  # (H, W, C); C is 0 for the smoothness kernel
    position_width: float
    value_width: float = 1.0

    @property
    def dimensions(self) -> int:
        return int(2 + self.guide.shape[2])

    def of_rows(self, top: int, bottom: int) -> Floats:
        """(dimensions, pixels) for these rows, with NaN moved out of reach of every number."""
        values = self.guide[top:bottom].transpose(2, 0, 1)
        features = np.empty((self.dimensions, *values.shape[1:]))
        position_width = max(self.position_width, MIN_WIDTH)
        features[0] = np.arange(values.shape[2]) / position_width
        features[1] = np.arange(top, bottom)[:, None] / position_width
        np.multiply(values, self._value_scale, out=features[2:], dtype=np.float64)
        if self._has_gaps:
            features[2:][np.isnan(values)] = self._lowest * self._value_scale - OUT_OF_REACH
        return features.reshape(self.dimensions, -1)

    @cached_property
    def blind(self) -> Bools | None:
        """(H * W,) marks the pixels that are NaN in every channel; None if there are none."""
        if not self._has_gaps:
            return None
        mask: Bools = np.logical_and.reduce([np.isnan(band) for band in self.guide.T]).T.ravel()
        return mask if mask.any() else None

    @property
    def _value_scale(self) -> float:
        return 1 / max(self.value_width, MIN_WIDTH)

    @cached_property
    def _has_gaps(self) -> bool:
        return bool(np.isnan(self.guide.min(initial=0)))

    @cached_property
    def _lowest(self) -> float:
        return float(np.nanmin(self.guide, initial=0))
