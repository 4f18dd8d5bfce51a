"""TIFF files, read through tifffile. Their bands may be interleaved, planar or in pages.

tifffile is slow to import, so `images` imports this module only when it meets a TIFF file.
"""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

from devkit.arrays import Array, UInt8s
from devkit.errors import MAX_PIXELS, DataError, require_within

_MAX_PAGES = 1024
_MAX_DECODED_BYTES = 1 << 30  # four float32 bands at the pixel limit
_STORED_AS_SHOWN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
_OTHER_COLOR_SPACES = (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
_FAX = (2, 3, 4)  # the CCITT compressions, whose names differ between versions of tifffile

# tifffile logs each odd tag that it meets. The filter drops this only during our own calls.
_is_reading = ContextVar("is_reading", default=False)
logging.getLogger("tifffile").addFilter(lambda record: not _is_reading.get())


@contextmanager
def opened(stream: BinaryIO, file: object) -> Iterator["Tiff"]:
    """Parse the header of a TIFF file, and refuse a file that is cut off or too large."""
    token = _is_reading.set(True)
    try:
        stream.seek(0)
        with TiffFile(stream, name="image.tif") as parsed:
            yield Tiff(parsed, file)
    finally:
        _is_reading.reset(token)


class Tiff:
    """The image in an open TIFF file, without the file's thumbnails, pyramids and masks."""

    def __init__(self, parsed: Any, file: object) -> None:
        self._parsed, self._file = parsed, file
        if not parsed.pages:
            raise DataError(file, "is cut off or damaged: it has no page")
        self._rows_in_pages = _shape_with_rows_in_pages(parsed)
        self._pages = [parsed.pages.first] if self._rows_in_pages else self._full_size_pages()
        self._page = page = self._pages[0]
        height, width, bands = self._rows_in_pages or (
            page.imagelength,
            page.imagewidth,
            sum(other.samplesperpixel * other.imagedepth for other in self._pages),
        )
        self.size: tuple[int, int] = (width, height)
        self.bands: int = bands
        self.bits: int = page.bitspersample
        if page.dtype is None or page.dtype.kind not in "buif" or not isinstance(self.bits, int):
            raise DataError(file, "holds neither integers nor floats of one size")
        if len({(other.dtype, other.bitspersample) for other in self._pages}) > 1:
            raise DataError(file, "has pages of different bit depths. Save them at one depth")
        self.dtype: np.dtype[Any] = page.dtype
        require_within(file, width * height, MAX_PIXELS, "pixels")
        values = max(width * height * self.bands, *(math.prod(p.chunks) for p in self._pages))
        require_within(file, values * self.dtype.itemsize, _MAX_DECODED_BYTES, "bytes of pixels")

    def tag(self, name: str) -> Any:
        """Return a tag's value (the largest, if each band has one), or None if it is absent."""
        value = self._page.tags.valueof(name)
        return max(value, default=None) if isinstance(value, tuple) else value

    @property
    def palette(self) -> UInt8s | None:
        """The (N, 3) RGB palette, or None if the stored values are not palette indices."""
        if self._page.photometric != PHOTOMETRIC.PALETTE:
            return None
        colors = self._page.colormap.T
        # The standard asks for 16 bits, but some programs write 8.
        return np.ascontiguousarray(colors >> 8 if colors.max() > 255 else colors, np.uint8)

    @property
    def is_lossy(self) -> bool:
        """Whether the image is compressed as JPEG."""
        return self._page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)

    @property
    def color_bands(self) -> int:
        """The number of bands that a viewer shows: 1 for grey, or 3 for colour."""
        return 3 if self._page.photometric in (PHOTOMETRIC.RGB, *_OTHER_COLOR_SPACES) else 1

    @property
    def is_stack(self) -> bool:
        """Whether the bands lie in several pages."""
        return len(self._pages) > 1

    @property
    def needs_conversion(self) -> bool:
        """Whether the image is CMYK, Lab, raw YCbCr or a fax, which `converted` must decode."""
        page = self._page
        if page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG:
            return False
        is_old = page.compression in (*_FAX, COMPRESSION.OJPEG)
        return is_old or page.photometric in _OTHER_COLOR_SPACES

    @property
    def is_plain(self) -> bool:
        """Whether the file is one page of grey or interleaved RGB, as all libraries read it."""
        page = self._page
        return bool(
            (page.photometric in _STORED_AS_SHOWN or self.is_lossy)
            and not self.needs_conversion
            and (page.index, self.bands) == (0, self.color_bands)
            and page.shaped[0] == 1
            and (self.dtype.kind, self.bits) in (("u", 8), ("u", 16))
        )

    def values(self) -> Array:
        """Decode all bands as (H, W, bands), in the stored type. Alpha is a band like any other."""
        if self._rows_in_pages:
            return np.asarray(self._parsed.asarray(maxworkers=1)).reshape(self._rows_in_pages)
        pages = [self._decoded(page) for page in self._pages]
        return np.dstack(pages) if self.is_stack else np.ascontiguousarray(pages[0])

    def converted(self, content: bytes) -> UInt8s:
        """Decode a file that needs conversion, as (H, W, 3) RGB or (H, W, 1) grey."""
        if self._page.photometric == PHOTOMETRIC.SEPARATED and self.bits == 8 and self.bands > 3:
            # This is libtiff's formula, which some versions of imagecodecs skip for JPEG.
            light = 255 - self.values().astype(np.uint16)
            return np.asarray(light[..., :3] * light[..., 3:4] // 255, np.uint8)
        self._require_complete(self._page)
        rgba = imagecodecs.tiff_decode(content, index=self._page.index, asrgb=True)
        # libtiff applies the mirroring of an orientation, but not its transposition.
        tag = self.tag("Orientation")
        down, across = -1 if tag in (3, 4, 7, 8) else 1, -1 if tag in (2, 3, 6, 7) else 1
        return np.ascontiguousarray(rgba[::down, ::across, : self.color_bands])

    def _require_complete(self, page: Any) -> None:
        """Raise a `DataError` if strips or tiles are missing, since decoders would fill them in."""
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        if not page.is_contiguous and max(ends) > self._parsed.filehandle.size:
            raise DataError(self._file, "is cut off")

    def _decoded(self, page: Any) -> Array:
        """Decode one page as (H, W, bands), with 0 as black."""
        self._require_complete(page)
        if page.compression == COMPRESSION.JPEG and page.shaped[4] == 3 and page.extrasamples:
            # tifffile would take three bands without a colour space for YCbCr.
            page.photometric, page.extrasamples = PHOTOMETRIC.RGB, ()
        planes = page.asarray(squeeze=False, maxworkers=1)  # (planes, depth, H, W, interleaved)
        values: Array = planes.transpose(2, 3, 0, 1, 4).reshape(*self.size[::-1], -1)
        if page.tags.valueof("PhotometricInterpretation") != PHOTOMETRIC.MINISWHITE:
            return values
        if self.dtype.kind == "b":
            # tifffile itself saves each boolean array with this tag, and means no inversion.
            return values if self._parsed.is_shaped else ~values
        return (1 << self.bits) - 1 - values if self.dtype.kind == "u" else values

    def _full_size_pages(self) -> list[Any]:
        """List the pages that hold bands: the largest ones that are not previews or masks."""
        parsed = self._parsed
        pages = [page.aspage() for page in islice(parsed.pages, _MAX_PAGES + 1)]
        if len(pages) > _MAX_PAGES:
            raise DataError(self._file, f"holds over {_MAX_PAGES:,} pages, which is the limit")
        # tifffile stops at a page that it cannot reach, and the file would merely lack a band.
        parsed.filehandle.seek(parsed.pages.next_page_offset)
        if any(parsed.filehandle.read(parsed.tiff.offsetsize)):
            raise DataError(self._file, f"is cut off or damaged after page {len(pages)}")
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
        largest = max((page.shaped[2:4] for page in pages), key=math.prod)
        return [page for page in pages if page.shaped[2:4] == largest]


def _shape_with_rows_in_pages(parsed: Any) -> tuple[int, int, int] | None:
    """Return (H, W, bands) if each page is one row, as tifffile saves an (H, W, 5) array."""
    page = parsed.pages.first
    with suppress(TypeError, ValueError, KeyError):  # few files have such a description
        height, width, bands = json.loads(page.description)["shape"]
        if bands < height and (width, bands) == page.shape:
            return height, width, bands
    return None
