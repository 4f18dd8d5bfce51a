"""Writing PNG files."""

import numpy as np
from kornia_rs.image import Image

from devkit.arrays import Array

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_FDEFLATE, _QUICK_ZLIB = 1, 2


def encode_png(pixels: Array, *, fastest: bool = False) -> bytes:
    """(H, W) grey or (H, W, 3) RGB, of 8 or 16 bits.

    fdeflate suits photographs and labels, but is wasteful on sparse depth maps. So 16 bits go
    through zlib, unless `fastest` is set.
    """
    level = _FDEFLATE if fastest or pixels.dtype == np.uint8 else _QUICK_ZLIB
    image = Image.frombuffer(np.ascontiguousarray(np.atleast_3d(pixels)))
    return bytes(image.encode("png", compress_level=level))
