"""The pixels that a network reads, and their normalisation. This module needs no torch."""

import numpy as np

from devkit.arrays import Array
from devkit.core.sample import Sample

# These are ImageNet's values for red, green and blue in 0..1. NIR takes the average of the three.
MEAN = np.array([0.485, 0.456, 0.406, 0.449], np.float32)
STD = np.array([0.229, 0.224, 0.225, 0.226], np.float32)


def read_pixels(sample: Sample, nir: bool) -> Array:
    """Read (H, W, 3) RGB, or (H, W, 4) with NIR, as uint8 or, if a file needs it, uint16."""
    if not nir:
        return sample.image()
    bands = [sample.image(), sample.nir()]
    if bands[0].dtype != bands[1].dtype:
        bands = [band * np.uint16(257) if band.dtype == np.uint8 else band for band in bands]
    return np.dstack(bands)
