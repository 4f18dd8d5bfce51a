"""Vegetation indices, as equations 7 and 8 of the TAS-NIR paper define them.

The paper's EVI is not that of remote sensing. Each index is NaN outside `mask`, which marks the
pixels that have NIR.
"""

import numpy as np

from devkit.arrays import Array, Bools, Floats32


def ndvi(rgb: Array, nir: Array, mask: Bools | None = None) -> Floats32:
    """Compute (NIR - red) / (NIR + red), which lies in -1..1, and is 0 where both are 0."""
    infrared, red = _bands(nir, rgb[..., 0])
    return _ratio(infrared - red, infrared + red, mask)


def evi(rgb: Array, nir: Array, mask: Bools | None = None) -> Floats32:
    """Compute the paper's EVI, 2 (NIR - red) / (NIR + 6 red + 7.5 blue), which lies in -1/3..2."""
    infrared, red, blue = _bands(nir, rgb[..., 0], rgb[..., 2])
    return _ratio(2 * (infrared - red), infrared + 6 * red + 7.5 * blue, mask)


def _bands(*bands: Array) -> list[Floats32]:
    """Convert bands to floats on one scale. Beside 16 bits, 8 bits are multiplied by 257."""
    mixed = len({band.dtype for band in bands}) > 1
    gains = [257 if mixed and band.dtype == np.uint8 else 1 for band in bands]
    return [np.multiply(b, gain, dtype=np.float32) for b, gain in zip(bands, gains, strict=True)]


def _ratio(above: Floats32, below: Floats32, mask: Bools | None) -> Floats32:
    # Values are whole numbers, so a sum below 1 is 0, and then so is the difference.
    above /= np.maximum(below, 1, out=below)
    if mask is not None:
        above[~mask] = np.nan
    return above
