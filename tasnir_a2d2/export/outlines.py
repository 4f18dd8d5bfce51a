"""Polygons around masks, for the formats that take no run-length encoding."""

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats
from tasnir_a2d2.export.objects import ImageObject

_TOLERANCE_HALF_PIXELS = 1.0
_FEW_CORNERS = 32  # such a small contour is not simplified, since it could collapse
_SEARCHED_CORNERS = 256


def contours(mask: Bools, *, holes: bool) -> list[Array]:
    """Trace the parts of a mask, each as (N, 2) columns and rows of its own border pixels."""
    mode = cv2.RETR_LIST if holes else cv2.RETR_EXTERNAL
    found = cv2.findContours(mask.view(np.uint8), mode, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [contour.reshape(-1, 2) for contour in found]


def joined(parts: list[Array]) -> Array:
    """Join contours into one (N, 2) polygon, with a line of no width to each part and hole."""
    polygon, *others = sorted(parts, key=len, reverse=True)
    for part in others:
        step, part_step = (len(p) // _SEARCHED_CORNERS + 1 for p in (polygon, part))
        offsets = polygon[::step, None] - part[::part_step]
        distances = np.einsum("ijk,ijk->ij", offsets, offsets, dtype=np.int64)
        row, column = divmod(int(distances.argmin()), distances.shape[1])
        at, start = row * step, column * part_step
        polygon = np.concatenate([polygon[: at + 1], part[start:], part[: start + 1], polygon[at:]])
    return polygon


def outline(found: ImageObject) -> Floats:
    """Find the one polygon around an object with a mask, to within half a pixel.

    Programs disagree on whether a pixel on a polygon's edge belongs to it. The edge therefore runs
    a quarter of a pixel inside the mask, where both rules give the same pixels.

    Returns:
        (N, 2) x and y, in an image whose corners are (0, 0) and (W, H).
    """
    assert found.patch is not None
    doubled = cv2.resize(found.patch.view(np.uint8), None, None, 2, 2, cv2.INTER_NEAREST_EXACT)
    parts = [
        cv2.approxPolyDP(part, _TOLERANCE_HALF_PIXELS, closed=True).reshape(-1, 2)
        if len(part) > _FEW_CORNERS
        else part
        for part in contours(doubled.view(bool), holes=True)
    ]
    return np.asarray((joined(parts) + 0.5) / 2 + found.box[:2])
