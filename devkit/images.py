"""Image files to arrays, and back."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import SEEK_END, BytesIO
from typing import TYPE_CHECKING, BinaryIO

import cv2
import kornia_rs
import numpy as np

from devkit.arrays import Array, UInt8s
from devkit.errors import DataError, reading
from devkit.limits import MAX_PIXELS, require_within
from devkit.png import PNG_SIGNATURE as PNG_SIGNATURE
from devkit.png import encode_png as encode_png
from devkit.storage import File

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

Size = tuple[int, int]
"""Width and height."""

_PNG_HEADER_BYTES = 26  # up to the colour type
_PLAIN_PNG_MODES = {
    b"\x08\x00": "mono",
    b"\x08\x02": "rgb",
    b"\x10\x00": "mono",
}  # by bit depth and colour type


def decode(content: bytes, file: object) -> Array:
    """The stored values: (H, W) grey or (H, W, 3) RGB, of 8 or 16 bits.

    Palettes are looked up and alpha is dropped. Gamma and orientation tags are not applied.
    """
    with reading(file, "an image"):
        width, height = _checked_size(BytesIO(content), file)
        if mode := plain_png_mode(content):
            # Three times as fast as OpenCV, and all that A2D2's files need.
            read_png = getattr(kornia_rs.io, f"decode_image_png_u{content[24]}")
            pixels: Array = read_png(content, (height, width), mode)
            return pixels if mode == "rgb" else pixels.reshape(height, width)
        decoded = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if decoded is None:
        raise DataError(file, "cannot be read as an image: it is cut off or damaged")
    if decoded.dtype not in (np.uint8, np.uint16):
        raise DataError(file, f"holds {decoded.dtype} pixels, not 8 or 16 bits a channel")
    return decoded if decoded.ndim == 2 else cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB)


def plain_png_mode(content: bytes) -> str | None:
    """`mono` or `rgb`, for a PNG with neither palette nor alpha."""
    return _PLAIN_PNG_MODES.get(content[24:26]) if content.startswith(PNG_SIGNATURE) else None


def read(file: File) -> Array:
    return decode(file.read(), file)


def read_intact(file: File) -> bytes:
    """The file's bytes, checked so that damage is not copied on. A PNG's checksums suffice."""
    content = file.read()
    if content.startswith(PNG_SIGNATURE):
        with reading(file, "an image"), opened(content, file) as image:
            image.verify()
    else:
        decode(content, file)
    return content


def read_size(file: File) -> Size:
    """The size alone, from the header."""
    file.check_size()
    with reading(file, "an image"), file.store.open(file.path) as stream:
        return _checked_size(stream, file)


def as_rgb(pixels: Array) -> Array:
    """Grey becomes three equal channels."""
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def as_8_bits(pixels: Array) -> UInt8s:
    if pixels.dtype == np.uint8:
        return pixels
    return np.asarray(cv2.convertScaleAbs(pixels, alpha=255 / 65535), np.uint8)


def encode_jpeg(pixels: Array, quality: int = 95) -> bytes:
    pixels = as_8_bits(pixels)
    ordered = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", ordered, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def _checked_size(stream: BinaryIO, file: object) -> Size:
    head = stream.read(_PNG_HEADER_BYTES)
    if head.startswith(PNG_SIGNATURE) and len(head) == _PNG_HEADER_BYTES:
        width, height = struct.unpack_from(">II", head, 16)
    else:
        with opened(stream, file) as image:
            width, height = image.size
    require_within(file, width * height, MAX_PIXELS, "pixels")
    return width, height


@contextmanager
def opened(content: bytes | BinaryIO, file: object) -> Iterator["ImageFile"]:
    """The file in Pillow, which reads headers lazily and keeps palette indices."""
    from PIL import Image, UnidentifiedImageError

    stream = BytesIO(content) if isinstance(content, bytes) else content
    try:
        with Image.open(stream, formats=["PNG", "JPEG", "TIFF"]) as image:
            yield image
    except UnidentifiedImageError:
        is_empty = stream.seek(0, SEEK_END) == 0
        cause = "is empty" if is_empty else "is cut off, or no PNG, JPEG or TIFF image"
        raise DataError(file, cause) from None
