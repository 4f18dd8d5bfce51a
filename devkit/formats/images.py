"""Decoding and encoding of PNG, JPEG and TIFF images.

Pixels are (H, W) for grey and (H, W, 3) for RGB. Decoding never applies gamma or an orientation
tag. An argument `file` beside `content` only names the file in the message of a `DataError`.
"""

import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import SEEK_CUR, SEEK_END, BytesIO
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import cv2
import kornia_rs
import numpy as np
from isal import isal_zlib
from kornia_rs.image import Image

from devkit.arrays import Array, Bools, UInt8s
from devkit.errors import MAX_PIXELS, DataError, reading, require_within
from devkit.storage import File

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

    from devkit.formats.tiff import Tiff

Size = tuple[int, int]
"""The width and height of an image, in pixels."""

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
UPRIGHT = 1
"""The EXIF orientation of pixels that are stored as they are shown."""

_UINT8, _UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_FDEFLATE = 1  # the compression level at which kornia-rs uses its fastest encoder
_ORIENTATION_TAG = 0x0112
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_PNG_BANDS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # by colour type
_IMAGEMAGICK_CHUNKS = (b"bKGD", b"cHRM", b"tIME")
_MAX_PNG_CHUNKS = 1 << 16  # enough for the largest file in chunks of 8 KiB
_PLAIN_PNG_MODES = {b"\x08\x00": "mono", b"\x08\x02": "rgb", b"\x10\x00": "mono"}
"""The decoding mode of kornia-rs, by the bit depth and colour type in a PNG's header."""


class ImageHeader(NamedTuple):
    """The properties of an image file that are known without decoding its pixels."""

    size: Size
    """The width and height of the stored pixels, before any orientation is applied."""
    bands: int
    dtype: np.dtype[Any]
    orientation: int = UPRIGHT
    """The EXIF or TIFF orientation tag, from 1 to 8."""
    is_grey_or_rgb: bool = True
    """Whether other libraries also read the file as grey or RGB with these values."""
    is_stretched: bool = False
    """Whether decoding scales the values up, as it does for a TIFF with 12 bits per sample."""
    max_sample_value: float | None = None
    """The value of a TIFF's MaxSampleValue tag."""
    significant_bits: int | None = None
    """The number of bits that a PNG's sBIT chunk declares as significant."""
    no_data: float | None = None
    """The value that marks missing pixels in a GeoTIFF."""

    @property
    def is_plain(self) -> bool:
        """Whether all libraries read the file alike, so that an export can copy it unchanged."""
        return self.is_grey_or_rgb and self.orientation == UPRIGHT


def read(file: File) -> Array:
    """Read an image file as (H, W) grey or (H, W, 3) RGB, of 8 or 16 bits."""
    return decode(file.read(), file)


def read_intact(file: File) -> bytes:
    """Read the bytes of an image file, and raise a `DataError` if the image is damaged."""
    content = file.read()
    if content.startswith(PNG_SIGNATURE):
        if cause := _png_damage(memoryview(content)):
            raise DataError(file, f"cannot be read as an image: {cause}")
    else:
        decode_bands(content, file)
    return content


def _png_damage(content: memoryview) -> str | None:
    """Check a PNG's chunks without decoding. Pillow's `verify` would dominate a copy's time."""
    start, names = len(PNG_SIGNATURE), list[bytes]()
    while start + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, start)
        if name == b"IEND":
            is_whole = b"IDAT" in names and names[0] == b"IHDR"
            return None if is_whole else "it has no header or no pixels"
        if (end := start + 8 + length) + 4 > len(content):
            break
        if isal_zlib.crc32(content[start + 4 : end]) != int.from_bytes(content[end : end + 4]):
            return f"the chunk at byte {start:,} has a wrong checksum"
        names.append(name)
        start = end + 4
    return "it is cut off"


def read_header(file: File) -> ImageHeader:
    """Read only the header of an image file, and raise a `DataError` if the image is too large."""
    file.check_size()
    with reading(file, "an image"), file.store.open(file.path) as stream:
        return _parse_header(stream, file)


def read_size(file: File) -> Size:
    """Read the width and height of the stored pixels from the header of an image file."""
    return read_header(file).size


def decode_header(content: bytes, file: object) -> ImageHeader:
    """Parse the header of an image file in memory, and raise a `DataError` if it is too large."""
    with reading(file, "an image"):
        return _parse_header(BytesIO(content), file)


def decode(content: bytes, file: object) -> Array:
    """Decode an image file to (H, W) grey or (H, W, 3) RGB of 8 or 16 bits, without alpha."""
    pixels, header = decode_bands(content, file)
    if header.dtype not in (_UINT8, _UINT16):
        raise DataError(file, f"holds {header.dtype} pixels, not 8 or 16 bits per channel")
    if header.bands > 4:
        raise DataError(file, f"has {header.bands} bands, and is neither grey nor RGB")
    return take_bands(pixels, [0] if header.bands < 3 else [0, 1, 2])


def decode_bands(
    content: bytes, file: object, header: ImageHeader | None = None
) -> tuple[Array, ImageHeader]:
    """Decode every band of a PNG, JPEG or TIFF file, including alpha. Palettes are looked up.

    Args:
        content: The bytes of the file.
        file: The name of the file, for error messages.
        header: The file's header, if it was read before. A JPEG's is slow to parse again.

    Returns:
        The pixels, as (H, W) for one band or else (H, W, bands), and the header. A TIFF may hold
        any integers or floats. The other formats give uint8 or uint16.
    """
    with reading(file, "an image"):
        if content.startswith(TIFF_SIGNATURES):
            with _opened_tiff(BytesIO(content), file) as tiff:
                header = _tiff_header(tiff)
                return _tiff_bands(tiff, content), header
        if header is None or not content.startswith(_JPEG_SIGNATURE):
            header = _parse_header(BytesIO(content), file)
        if mode := plain_png_mode(content):
            # kornia-rs is three times as fast as OpenCV, and decodes all of A2D2's files.
            read_png = getattr(kornia_rs.io, f"decode_image_png_u{content[24]}")
            pixels: Array = read_png(content, shape := header.size[::-1], mode)
            return pixels if mode == "rgb" else pixels.reshape(shape), header
    pixels = decode_with_opencv(content, file, keep_alpha=header.bands in (2, 4))
    # OpenCV repeats the grey of a file that has grey and alpha.
    return take_bands(pixels, [0, 3]) if header.bands == 2 else pixels, header


def decode_with_opencv(content: bytes, file: object, *, keep_alpha: bool = False) -> Array:
    """Decode a file to grey, RGB or RGBA. The caller checks its size first."""
    with reading(file, "an image"):
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise DataError(file, "cannot be read as an image: it is cut off or damaged")
    order = cv2.COLOR_BGRA2RGBA if keep_alpha else cv2.COLOR_BGR2RGB
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, order)


def decode_tiff_label(content: bytes, file: object) -> tuple[Array, UInt8s | None, Bools | None]:
    """Decode a TIFF file of class ids or colours. Its orientation tag is not applied.

    Returns:
        The values: (H, W) ids or palette indices, or (H, W, 3) colours, as uint8 or uint16, or as
        bool if the file has one bit a pixel. Then the (N, 3) palette, and the (H, W) mask of the
        transparent pixels, each of which may be None.

    Raises:
        DataError: The file is lossy, has further bands, or holds values that cannot be ids.
    """
    with reading(file, "an image"), _opened_tiff(BytesIO(content), file) as tiff:
        if tiff.is_lossy:
            raise DataError(file, "is compressed as JPEG, which changes values. Use the original")
        if tiff.needs_conversion:
            values = _tiff_bands(tiff, content)
            return values > 0 if tiff.bits == 1 else values, None, None
        colors = 3 if tiff.bands == 3 else tiff.color_bands
        if tiff.is_stack or tiff.bands > colors + 1:
            raise DataError(file, f"has {tiff.bands} bands, but a label has ids or colours")
        stored, palette = tiff.values(), tiff.palette
    values = take_bands(stored, [*range(colors)])
    if values.dtype not in (bool, _UINT8, _UINT16):
        if not ((values >= 0) & (values < 1 << 16) & (values == np.rint(values))).all():
            raise DataError(
                file, "has fractions, or values outside 0 to 65535. Save ignored pixels as 255"
            )
        values = values.astype(np.uint8 if values.max() < 256 else np.uint16)
    return values, palette, stored[..., -1] == 0 if tiff.bands > colors else None


def plain_png_mode(content: bytes) -> str | None:
    """Return `mono` or `rgb` for a PNG that kornia-rs decodes (no palette or alpha), or None."""
    return _PLAIN_PNG_MODES.get(content[24:26]) if content.startswith(PNG_SIGNATURE) else None


@contextmanager
def opened(content: bytes | BinaryIO, file: object) -> Iterator["ImageFile"]:
    """Open an image file in Pillow, which decodes lazily and keeps palette indices."""
    from PIL import Image, UnidentifiedImageError

    stream = BytesIO(content) if isinstance(content, bytes) else content
    try:
        with Image.open(stream, formats=["PNG", "JPEG", "TIFF"]) as image:
            yield image
    except UnidentifiedImageError:
        is_empty = stream.seek(0, SEEK_END) == 0
        cause = "is empty" if is_empty else "is cut off, or has no PNG, JPEG or TIFF header"
        raise DataError(file, cause) from None


def encode_png(pixels: Array) -> bytes:
    """Encode (H, W) grey or (H, W, 3) RGB pixels of 8 or 16 bits as a PNG file."""
    if pixels.ndim == 2 and pixels.itemsize == 2 and np.count_nonzero(pixels) < pixels.size / 8:
        return _encode_unfiltered_png(pixels)
    image = Image.frombuffer(np.ascontiguousarray(np.atleast_3d(pixels)))
    return bytes(image.encode("png", compress_level=_FDEFLATE))


def _encode_unfiltered_png(grey: Array) -> bytes:
    """Encode a sparse 16-bit depth map without PNG filters: smaller, and four times as fast."""
    height, width = grey.shape
    rows = np.zeros((height, 1 + 2 * width), np.uint8)  # each starts with its filter type
    rows[:, 1:] = grey.astype(">u2", order="C").view(np.uint8)
    header = struct.pack(">IIB4x", width, height, 16)
    chunks = b"IHDR" + header, b"IDAT" + isal_zlib.compress(rows.data, 1), b"IEND"
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, isal_zlib.crc32(c)) for c in chunks)
    return b"".join([PNG_SIGNATURE, *framed])


def encode_jpeg(pixels: Array, quality: int = 95) -> bytes:
    """Encode grey or RGB pixels as an 8-bit JPEG file, with a quality from 0 to 100."""
    pixels = as_8_bits(pixels)
    ordered = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", ordered, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def as_rgb(pixels: Array) -> Array:
    """Return an image as (H, W, 3). A grey image gets three equal channels."""
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def as_8_bits(pixels: Array) -> UInt8s:
    """Return an image as uint8. A uint16 image is scaled so that 65535 becomes 255."""
    if pixels.dtype == np.uint8:
        return pixels
    return np.asarray(cv2.convertScaleAbs(pixels, alpha=255 / 65535), np.uint8)


def stretched(values: Array, bits: int, dtype: np.dtype[Any] = _UINT16) -> Array:
    """Scale integers with a depth of `bits` to the whole range of `dtype`."""
    table = np.rint(np.linspace(0, np.iinfo(dtype).max, 1 << bits)).astype(dtype)
    return np.asarray(table[values.view(np.uint8) if values.dtype == bool else values])


def take_bands(pixels: Array, indices: list[int]) -> Array:
    """Select bands by index, in the given order. The result is (H, W) for a single band."""
    if pixels.ndim == 2:
        return pixels
    if len(indices) == 1:
        return np.ascontiguousarray(pixels[..., indices[0]])
    if indices == [*range(pixels.shape[2])]:
        return pixels
    return np.dstack([pixels[..., index] for index in indices])


def only_channel(pixels: Array) -> Array | None:
    """Return one (H, W) channel of an RGB image if all three are equal, or else None."""
    red, green, blue = cv2.split(pixels)
    return red if np.array_equal(red, green) and np.array_equal(red, blue) else None


def oriented(pixels: Array, orientation: int) -> Array:
    """Turn and mirror stored pixels as a viewer does for this EXIF orientation."""
    if orientation == UPRIGHT:
        return pixels
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::down, ::across])


def oriented_size(size: Size, orientation: int) -> Size:
    """Return the width and height of an image after an EXIF orientation is applied."""
    return size[::-1] if orientation > 4 else size


def is_same_shape(nir: Size, image: Size) -> bool:
    """Return whether a NIR image and a colour image have one aspect ratio, apart from rounding."""
    return abs(nir[0] * image[1] / image[0] - nir[1]) <= 1 + 0.02 * nir[1]


def _parse_header(stream: BinaryIO, file: object) -> ImageHeader:
    head = stream.read(_PNG_HEADER_BYTES)
    if head.startswith(TIFF_SIGNATURES):
        with _opened_tiff(stream, file) as tiff:
            return _tiff_header(tiff)
    if head.startswith(PNG_SIGNATURE) and len(head) == _PNG_HEADER_BYTES:
        header = _png_header(head, stream)
    else:
        with opened(stream, file) as image:
            orientation = _exif_orientation(image.info.get("exif", b""))
            header = ImageHeader(image.size, 1 if image.mode == "L" else 3, _UINT8, orientation)
    require_within(file, header.size[0] * header.size[1], MAX_PIXELS, "pixels")
    return header


def _png_header(head: bytes, stream: BinaryIO) -> ImageHeader:
    """Parse a PNG's header. Pillow would skip sBIT, and decode all pixels to find EXIF data."""
    width, height, depth, color_type = struct.unpack_from(">IIBB", head, 16)
    chunks, last = {}, b"IDAT"
    for _ in range(_MAX_PNG_CHUNKS):
        start = stream.read(8)
        if (name := start[4:]) == last or len(start) < 8:
            break
        if name in _IMAGEMAGICK_CHUNKS:
            last = b"IEND"  # the standard puts eXIf before the pixels, but ImageMagick after them
        length, body = int.from_bytes(start[:4]), b""
        if name in (b"eXIf", b"sBIT"):
            body = chunks[name] = stream.read(min(length, 1 << 16))
        stream.seek(length - len(body) + 4, SEEK_CUR)
    bands = _PNG_BANDS.get(color_type, 3)
    return ImageHeader(
        (width, height),
        bands,
        _UINT16 if depth == 16 else _UINT8,
        _exif_orientation(chunks.get(b"eXIf", b"")),
        is_grey_or_rgb=bands in (1, 3),
        significant_bits=min(chunks.get(b"sBIT", b""), default=None),
    )


def _exif_orientation(block: bytes) -> int:
    """Find the orientation in an EXIF block. Pillow would warn about every damaged tag."""
    if not (block := block.removeprefix(b"Exif\0\0")):
        return UPRIGHT
    order = "<" if block.startswith(b"II") else ">"
    with suppress(struct.error):  # viewers also ignore a damaged EXIF block
        (start,) = struct.unpack_from(f"{order}I", block, 4)
        (count,) = struct.unpack_from(f"{order}H", block, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", block, entry)
            if tag == _ORIENTATION_TAG:
                short_or_long = order + ("H" if kind == 3 else "I")
                return _valid_orientation(*struct.unpack_from(short_or_long, block, entry + 8))
    return UPRIGHT


def _valid_orientation(value: Any) -> int:
    return int(value) if value in range(1, 9) else UPRIGHT


def _opened_tiff(stream: BinaryIO, file: object) -> AbstractContextManager["Tiff"]:
    from devkit.formats import tiff

    return tiff.opened(stream, file)


def _tiff_header(tiff: "Tiff") -> ImageHeader:
    bands, dtype, no_data = tiff.bands, tiff.dtype, None
    if tiff.needs_conversion:
        bands, dtype = tiff.color_bands, _UINT8
    elif tiff.palette is not None and not tiff.is_stack:
        bands, dtype = 3, _UINT8
    with suppress(TypeError, ValueError):
        no_data = float(tiff.tag("GDAL_NODATA"))
    return ImageHeader(
        tiff.size,
        bands,
        _UINT8 if dtype.kind == "b" else dtype,
        _valid_orientation(tiff.tag("Orientation")),
        is_grey_or_rgb=tiff.is_plain,
        is_stretched=_has_odd_depth(tiff),
        max_sample_value=tiff.tag("MaxSampleValue"),
        no_data=no_data,
    )


def _has_odd_depth(tiff: "Tiff") -> bool:
    """Return whether a TIFF holds unsigned integers of 1 to 7 or 9 to 15 bits."""
    return tiff.dtype.kind in "bu" and tiff.bits < 16 and tiff.bits != 8


def _tiff_bands(tiff: "Tiff", content: bytes) -> Array:
    """Decode all bands of a TIFF, with palettes looked up and unusual bit depths scaled up."""
    if tiff.needs_conversion:
        values = tiff.converted(content)
    elif (palette := tiff.palette) is not None and not tiff.is_stack:
        values = palette.take(tiff.values()[..., 0], axis=0)
    elif _has_odd_depth(tiff):
        values = stretched(tiff.values(), tiff.bits, _UINT8 if tiff.bits < 8 else _UINT16)
    else:
        values = tiff.values()
    return values[..., 0] if values.shape[2] == 1 else values
