"""Bring a guide to 0..255, the scale on which `theta_beta` is measured.

On a smaller scale all pixels look alike, so the CRF erases small objects. On a larger scale no two
pixels look alike, so the guide has no effect.
"""

import numpy as np

from devkit.arrays import Array
from devkit.errors import RequestError

Range = tuple[float, float]
_WHITE = 255
_SMALL = 10  # vegetation indices and standardised images stay below it
_LARGE = 2 * _WHITE  # sharpening and noise overshoot 255 by less
_14_BITS = 1 << 14


def on_8_bit_scale(guide: Array, guide_range: Range | None, theta_beta: float) -> Array:
    """Map `guide_range` to 0..255. Without one, the values of the (H, W, C) guide must show it."""
    low, high = guide_range or _evident_range(guide, theta_beta)
    if (low, high) == (0, _WHITE):
        return guide
    return (guide.astype(np.float64) - low) * (_WHITE / (high - low))


def _evident_range(guide: Array, theta_beta: float) -> Range:
    low, high = float(np.nanmin(guide, initial=0)), float(np.nanmax(guide, initial=0))
    found = f"guide has values within {low:.5g}..{high:.5g}"
    # A width far from the usual 13 shows that the caller chose it for the guide's own scale.
    if max(high, -low) > _LARGE and theta_beta <= _WHITE:
        if guide.dtype.kind == "u" and guide.itemsize == 2 and high >= _14_BITS:
            return 0, 65535
        raise _unknown_scale(found, "(0, 4095) for 12 bits or (0, 65535) for 16")
    if theta_beta >= 1:
        if low >= 0 and 0 < high <= 1:
            return 0, 1
        if guide.dtype.kind == "f" and any(small := list(map(_is_small, np.moveaxis(guide, 2, 0)))):
            if max(high, -low) > _SMALL:
                found += f", but its channel {small.index(True)} stays close to 0"
                raise _unknown_scale(found, "(0, 255) if that channel is only dark")
            raise _unknown_scale(found, "(-1, 1) for NDVI or (0, 255) for a dark image")
    return 0, _WHITE


def _is_small(channel: Array) -> bool:
    """Whether a channel has only small values, and not the whole numbers of a dark 8-bit image."""
    # One row is enough to clear almost every channel.
    if any((np.abs(part) > _SMALL).any() for part in (channel[len(channel) // 2], channel)):
        return False
    return bool((channel % 1 > 0).any())


def _unknown_scale(found: str, examples: str) -> RequestError:
    return RequestError(
        f"{found}, and theta_beta is measured on 0..255. Scale each channel to 0..255, or pass "
        f"guide_range, such as {examples}."
    )
