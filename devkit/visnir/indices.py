"""Vegetation indices, as equations 7 and 8 of the TAS-NIR paper define them.

Each is NaN outside `mask`, which says where NIR has a pixel.
"""

import numpy as np

from devkit.arrays import Array, Bools, Floats32


def ndvi(rgb: Array, nir: Array, mask: Bools | None = None) -> Floats32:
    """(NIR - red) / (NIR + red), in -1..1, and 0 where both are 0."""
    infrared, red = _bands(nir, rgb[..., 0])
    return _ratio(infrared - red, infrared + red, mask)


def evi(rgb: Array, nir: Array, mask: Bools | None = None) -> Floats32:
    """2 (NIR - red) / (NIR + 6 red + 7.5 blue), in -1/3..2, and 0 where all are 0.

    This is the paper's form, not the EVI of remote sensing.
    """
    infrared, red, blue = _bands(nir, rgb[..., 0], rgb[..., 2])
    return _ratio(2 * (infrared - red), infrared + 6 * red + 7.5 * blue, mask)


def _bands(*bands: Array) -> list[Floats32]:
    """Floats on one scale: 8 bits widen to 16 by the factor 257."""
    mixed = len({band.dtype for band in bands}) > 1
    gains = [257 if mixed and band.dtype == np.uint8 else 1 for band in bands]
    return [np.multiply(b, gain, dtype=np.float32) for b, gain in zip(bands, gains, strict=True)]


def _ratio(above: Floats32, below: Floats32, mask: Bools | None) -> Floats32:
    # Values are whole numbers, so a sum below 1 is 0, and then so is the difference.
    above /= np.maximum(below, 1, out=below)
    if mask is not None:
        above[~mask] = np.nan
    return above
