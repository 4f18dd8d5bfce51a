"""Text and layout."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import cv2
import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.core.taxonomy import Color

BACKGROUND: Color = (16, 18, 24)
PANEL: Color = (27, 30, 39)
INK: Color = (232, 235, 240)
FAINT: Color = (135, 142, 158)
GAP = 8
_SUBPIXEL_BITS = 3


def blank(width: int, height: int, color: Color = PANEL) -> UInt8s:
    return np.tile(np.array(color, np.uint8), (1, width, 1)).repeat(height, axis=0)


def to_width(picture: UInt8s, width: int) -> UInt8s:
    height = max(1, round(picture.shape[0] * width / picture.shape[1]))
    return np.asarray(cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def fitted(picture: UInt8s, width: int, height: int) -> UInt8s:
    """Shrunk if need be, in the middle of a picture of exactly this size."""
    most = min(width, picture.shape[1], height * picture.shape[1] // picture.shape[0])
    small = to_width(picture, max(1, most))
    result = blank(width, height, BACKGROUND)
    top, left = (height - small.shape[0]) // 2, (width - small.shape[1]) // 2
    result[top : top + small.shape[0], left : left + small.shape[1]] = small
    return result


@lru_cache(maxsize=512)
def _glyphs(text: str, size: int) -> UInt8s:
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(size)
    mask = Image.new("L", (int(font.getlength(text)) + 2, round(size * 1.3)))
    ImageDraw.Draw(mask).text((0, 0), text, fill=255, font=font)
    return np.asarray(mask)


def write(
    picture: UInt8s, text: str, u: float, v: float, size: int = 16, color: Color = INK,
    plate: Color | None = None,
) -> None:  # fmt: skip
    """Draw text in place with its top left at (u, v), moved if need be to stay in the picture."""
    mask = _glyphs(f" {text} " if plate else text, size)[: picture.shape[0], : picture.shape[1]]
    top = int(np.clip(v, 0, picture.shape[0] - mask.shape[0]))
    left = int(np.clip(u, 0, picture.shape[1] - mask.shape[1]))
    area = picture[top : top + mask.shape[0], left : left + mask.shape[1]]
    behind, cover = np.array(plate or area, np.float32), mask[..., None] / np.float32(255)
    area[:] = behind + (np.array(color) - behind) * cover


def lines(picture: UInt8s, paths: Iterable[Floats], color: Color, width: int = 1) -> None:
    """Draw (N, 2) pixel paths in place. Points that are NaN are left out."""
    known = (path[np.isfinite(path).all(axis=1)].clip(-1e6, 1e6) for path in paths)
    fixed = [np.rint(path * (1 << _SUBPIXEL_BITS)).astype(np.int32) for path in known if len(path)]
    cv2.polylines(picture, fixed, False, color, width, cv2.LINE_AA, _SUBPIXEL_BITS)


def titled(picture: UInt8s, title: str) -> UInt8s:
    result = picture.copy()
    write(result, title, GAP, GAP, 17, plate=BACKGROUND)
    return result


def heading(text: str, width: int) -> UInt8s:
    result = blank(width, 30, BACKGROUND)
    write(result, text, 2, 3, 19)
    return result


def legend(entries: Sequence[tuple[str, Color]], width: int) -> UInt8s:
    places, u, v = [], 2, 4
    for name, _ in entries:
        length = _glyphs(name, 15).shape[1] + 40
        if u + length > width and u > 2:
            u, v = 2, v + 24
        places.append((u, v))
        u += length
    result = blank(width, v + 22, BACKGROUND)
    for (name, color), (u, v) in zip(entries, places, strict=True):
        result[v + 2 : v + 17, u : u + 15] = color
        write(result, name, u + 21, v, 15)
    return result


def side_by_side(pictures: Sequence[UInt8s]) -> UInt8s:
    return _joined(pictures, axis=1)


def stacked(pictures: Sequence[UInt8s]) -> UInt8s:
    return _joined(pictures, axis=0)


def _joined(pictures: Sequence[UInt8s], axis: int) -> UInt8s:
    sizes = np.array([picture.shape[:2] for picture in pictures])
    corners = np.zeros_like(sizes)
    corners[1:, axis] = np.cumsum(sizes[:-1, axis] + GAP)
    height, width = (corners + sizes).max(axis=0)
    result = blank(width, height, BACKGROUND)
    for picture, (top, left) in zip(pictures, corners, strict=True):
        result[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return result


def grid(pictures: Sequence[UInt8s], columns: int) -> UInt8s:
    rows = range(0, len(pictures), columns)
    return stacked([side_by_side(pictures[first : first + columns]) for first in rows])


def page(parts: Sequence[UInt8s]) -> UInt8s:
    """The parts one below the other, with a margin."""
    bordered = cv2.copyMakeBorder(
        stacked(parts), GAP, GAP, GAP, GAP, cv2.BORDER_CONSTANT, value=BACKGROUND
    )
    return np.asarray(bordered, np.uint8)
