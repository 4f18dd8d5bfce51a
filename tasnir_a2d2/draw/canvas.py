"""Text, lines and page layout on (H, W, 3) uint8 RGB images, and videos of such images."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import cv2
import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.core.taxonomy import Color
from devkit.errors import needs_extra

BACKGROUND: Color = (16, 18, 24)
PANEL: Color = (27, 30, 39)
INK: Color = (232, 235, 240)
FAINT: Color = (135, 142, 158)
GAP = 8
_SUBPIXEL_BITS = 3
_SIZING_FRAMES = 12  # the first images of a video, which decide its size


def blank(width: int, height: int, color: Color = PANEL) -> UInt8s:
    """Make an image of one colour."""
    return np.tile(np.array(color, np.uint8), (1, width, 1)).repeat(height, axis=0)


def to_width(image: UInt8s, width: int) -> UInt8s:
    """Resize an image to a width in pixels, and keep its aspect ratio."""
    height = max(1, round(image.shape[0] * width / image.shape[1]))
    return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


@lru_cache(maxsize=512)
def _text_mask(text: str, size: int) -> UInt8s:
    """Render text as an (H, W) opacity mask, with a font size in pixels."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(size)
    mask = Image.new("L", (int(font.getlength(text)) + 2, round(size * 1.3)))
    ImageDraw.Draw(mask).text((0, 0), text, fill=255, font=font)
    return np.asarray(mask)


def write(
    image: UInt8s, text: str, u: float, v: float, size: int = 16, color: Color = INK,
    background: Color | None = None,
) -> None:  # fmt: skip
    """Draw text in place, with its top left at the pixel (u, v), or as near to it as fits."""
    mask = _text_mask(f" {text} " if background else text, size)[: image.shape[0], : image.shape[1]]
    top = int(np.clip(v, 0, image.shape[0] - mask.shape[0]))
    left = int(np.clip(u, 0, image.shape[1] - mask.shape[1]))
    area = image[top : top + mask.shape[0], left : left + mask.shape[1]]
    behind, cover = np.array(background or area, np.float32), mask[..., None] / np.float32(255)
    area[:] = behind + (np.array(color) - behind) * cover


def shortened(text: str, width: int, size: int) -> str:
    """Replace the start of a text with dots, if it is wider than `width` pixels at this size."""
    endings = (f"...{text[first:]}" for first in range(max(1, len(text) - width // 3), len(text)))
    return next((t for t in chain([text], endings) if _text_mask(t, size).shape[1] <= width), "")


def lines(image: UInt8s, paths: Iterable[Floats], color: Color, width: int = 1) -> None:
    """Draw polylines of (N, 2) pixel coordinates in place. Points that are NaN are left out."""
    finite = (path[np.isfinite(path).all(axis=1)].clip(-1e6, 1e6) for path in paths)
    fixed = [np.rint(path * (1 << _SUBPIXEL_BITS)).astype(np.int32) for path in finite if len(path)]
    cv2.polylines(image, fixed, False, color, width, cv2.LINE_AA, _SUBPIXEL_BITS)


def titled(image: UInt8s, title: str) -> UInt8s:
    """Return a copy of an image with a title in its top left corner."""
    result = image.copy()
    write(result, title, GAP, GAP, 17, background=BACKGROUND)
    return result


def heading(text: str, width: int) -> UInt8s:
    """Draw the title bar of a page, as an image that is `width` pixels wide."""
    result = blank(width, 30, BACKGROUND)
    write(result, text, 2, 3, 19)
    return result


def legend(entries: Sequence[tuple[str, Color]], width: int) -> UInt8s:
    """Draw names beside their colours, in as many rows as an image of this width needs."""
    places, u, v = [], 2, 4
    for name, _ in entries:
        length = _text_mask(name, 15).shape[1] + 40
        if u + length > width and u > 2:
            u, v = 2, v + 24
        places.append((u, v))
        u += length
    result = blank(width, v + 22, BACKGROUND)
    for (name, color), (u, v) in zip(entries, places, strict=True):
        result[v + 2 : v + 17, u : u + 15] = color
        write(result, name, u + 21, v, 15)
    return result


def side_by_side(images: Sequence[UInt8s]) -> UInt8s:
    """Join images from left to right, with gaps between them."""
    return _joined(images, axis=1)


def stacked(images: Sequence[UInt8s]) -> UInt8s:
    """Join images from top to bottom, with gaps between them."""
    return _joined(images, axis=0)


def _joined(images: Sequence[UInt8s], axis: int) -> UInt8s:
    sizes = np.array([image.shape[:2] for image in images])
    corners = np.zeros_like(sizes)
    corners[1:, axis] = np.cumsum(sizes[:-1, axis] + GAP)
    height, width = (corners + sizes).max(axis=0)
    result = blank(width, height, BACKGROUND)
    for image, (top, left) in zip(images, corners, strict=True):
        result[top : top + image.shape[0], left : left + image.shape[1]] = image
    return result


def grid(images: Sequence[UInt8s], columns: int) -> UInt8s:
    """Arrange images in a grid, row by row."""
    rows = range(0, len(images), columns)
    return stacked([side_by_side(images[first : first + columns]) for first in rows])


def page(parts: Sequence[UInt8s]) -> UInt8s:
    """Join images from top to bottom, and add a margin around them."""
    bordered = cv2.copyMakeBorder(
        stacked(parts), GAP, GAP, GAP, GAP, cv2.BORDER_CONSTANT, value=BACKGROUND
    )
    return np.asarray(bordered, np.uint8)


def write_video(images: Iterable[UInt8s], path: Path, rate: int) -> None:
    """Write images as an MP4 file that browsers play: H.264 in 4:2:0, with the index first.

    Args:
        images: The frames. The largest of the first twelve sets the size, and all are fitted to it.
        path: The file to write.
        rate: Frames per second.
    """
    with needs_extra("viz-headless"):
        import av

    rest = iter(images)
    first = list(islice(rest, _SIZING_FRAMES))
    height, width = (max(p.shape[axis] + 1 for p in first) // 2 * 2 for axis in (0, 1))
    with av.open(str(path), "w", "mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", rate, {"crf": "21", "preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        # The frames are converted as BT.601. Without this tag, players assume BT.709 for HD video.
        codec.colorspace = 6
        for image in chain(first, rest):
            frame = av.VideoFrame.from_ndarray(letterboxed(image, width, height), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def letterboxed(image: UInt8s, width: int, height: int) -> UInt8s:
    """Centre an image on a background of this size, and shrink it if it does not fit."""
    widest = min(width, image.shape[1], height * image.shape[1] // image.shape[0])
    small = to_width(image, max(1, widest))
    result = blank(width, height, BACKGROUND)
    top, left = (height - small.shape[0]) // 2, (width - small.shape[1]) // 2
    result[top : top + small.shape[0], left : left + small.shape[1]] = small
    return result
