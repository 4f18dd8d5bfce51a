"""The directions of an image's edges, which two images of one scene share in any spectral band.

A direction is a complex number at twice the angle of the edge's normal. So it does not depend on
which side is brighter, and the real part of `a * conj(b)` measures how well two directions agree.
"""

import cv2
import numpy as np

from devkit.arrays import Array

_NOISE_FLOOR = 12.0**2  # the squared Sobel response to a step of three grey levels
_SURROUNDINGS = (15, 15)


def edge_directions(image: Array, gain: float = 1.0) -> Array:
    """Compute edge directions from the structure tensor, relative to each pixel's surroundings.

    Args:
        image: An (H, W) or (H, W, 3) image.
        gain: The factor that brings its values to the range 0..255.

    Returns:
        (H, W) complex64 directions. Their length is near 1 at an edge that stands out clearly.
    """
    along_u = cv2.Sobel(image, cv2.CV_32F, 1, 0, scale=gain)
    along_v = cv2.Sobel(image, cv2.CV_32F, 0, 1, scale=gain)
    uu, vv, uv = map(_channel_mean, (along_u * along_u, along_v * along_v, along_u * along_v))
    energy = uu + vv
    weight = 1 / (energy + 2 * cv2.blur(energy, _SURROUNDINGS) + _NOISE_FLOOR)
    pairs = cv2.merge([(uu - vv) * weight, 2 * uv * weight])
    # Stripes would agree with a border wherever it is put.
    pairs -= cv2.blur(pairs, _SURROUNDINGS)
    return np.asarray(pairs.view(np.complex64)[..., 0])


def _channel_mean(values: Array) -> Array:
    return values if values.ndim == 2 else cv2.transform(values, np.full((1, 3), 1 / 3))
