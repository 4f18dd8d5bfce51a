"""The feature space of a CRF kernel, in which that kernel is a Gaussian of width 1."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from devkit.arrays import Array, Bools, Floats

_MIN_WIDTH = 1e-6  # it separates all pixels and grey levels, and features stay exact in float64
_NAN_DISTANCE = 32.0  # kernel widths between a missing value and the lowest real one


@dataclass(frozen=True, eq=False)
class Features:
    """The features of one kernel: each pixel's column, row and guide values, over their widths."""

    guide: Array  # (H, W, C); C is 0 for the smoothness kernel
    position_width: float
    value_width: float = 1.0

    @property
    def dimensions(self) -> int:
        """The number of features of a pixel."""
        return int(2 + self.guide.shape[2])

    def of_rows(self, top: int, bottom: int) -> Floats:
        """Compute the (dimensions, pixels) features of these rows, with NaN far from all values."""
        values = self.guide[top:bottom].transpose(2, 0, 1)
        features = np.empty((self.dimensions, *values.shape[1:]))
        position_width = max(self.position_width, _MIN_WIDTH)
        features[0] = np.arange(values.shape[2]) / position_width
        features[1] = np.arange(top, bottom)[:, None] / position_width
        np.multiply(values, self._value_scale, out=features[2:], dtype=np.float64)
        if self._has_nan:
            features[2:][np.isnan(values)] = self._lowest * self._value_scale - _NAN_DISTANCE
        return features.reshape(self.dimensions, -1)

    @cached_property
    def unguided(self) -> Bools | None:
        """The (H * W,) mask of the pixels that are NaN in every channel, or None without any."""
        if not self._has_nan:
            return None
        mask: Bools = np.logical_and.reduce([np.isnan(band) for band in self.guide.T]).T.ravel()
        return mask if mask.any() else None

    @property
    def _value_scale(self) -> float:
        return 1 / max(self.value_width, _MIN_WIDTH)

    @cached_property
    def _has_nan(self) -> bool:
        return bool(np.isnan(self.guide.min(initial=0)))

    @cached_property
    def _lowest(self) -> float:
        return float(np.nanmin(self.guide, initial=0))
