"""The lossless picture codec: row differences, then Zstandard, in bands of rows.

It is about as small as PNG and decodes several times as fast. A crop inflates only its bands.
"""

import struct
from itertools import pairwise

import numpy as np
import zstandard

from devkit.arrays import Array
from devkit.limits import MAX_PIXELS

MAGIC = b"ROWS"
_HEADER = struct.Struct("<4sIIBBH")  # magic, height, width, channels, bytes a value, rows a band
_BAND_ROWS = 64


def encode(pixels: Array, level: int = 1) -> bytes:
    height, width = pixels.shape[:2]
    channels = pixels.size // (height * width)
    compressor = zstandard.ZstdCompressor(level=level, write_checksum=True)
    bands = []
    for top in range(0, height, _BAND_ROWS):
        band = pixels[top : top + _BAND_ROWS]
        differences = band.copy()
        differences[1:] -= band[:-1]
        bands.append(compressor.compress(differences.data))
    header = _HEADER.pack(MAGIC, height, width, channels, pixels.itemsize, _BAND_ROWS)
    return b"".join([header, np.array([*map(len, bands)], "<u4").tobytes(), *bands])


def decode(content: memoryview, rows: slice = slice(None)) -> Array:
    _, height, width, channels, itemsize, band_rows = _HEADER.unpack_from(content)
    if not 0 < height * width <= MAX_PIXELS or channels not in (1, 3) or itemsize not in (1, 2):
        raise ValueError("a picture's header is damaged")
    lengths = np.frombuffer(content, "<u4", -(-height // band_rows), _HEADER.size)
    offsets = np.cumsum([_HEADER.size + lengths.nbytes, *lengths.tolist()]).tolist()
    if offsets[-1] != len(content):
        raise ValueError("a picture's header is damaged")
    top, bottom, _ = rows.indices(height)
    first, last = top // band_rows, -(-bottom // band_rows)
    start = first * band_rows
    pixels = np.empty((min(last * band_rows, height) - start, width * channels), f"<u{itemsize}")
    decompressor = zstandard.ZstdDecompressor()
    for number, (begin, end) in enumerate(pairwise(offsets[first : last + 1])):
        band = pixels[number * band_rows : (number + 1) * band_rows]
        if zstandard.frame_content_size(content[begin:end]) != band.nbytes:
            raise ValueError("a picture's header is damaged")
        reader = decompressor.stream_reader(content[begin:end])
        if reader.readinto(band.data) != band.nbytes or reader.read(1):  # the checksum comes last
            raise ValueError("a picture is cut off")
    for row in range(1, band_rows):  # the same row of every band at once
        below = pixels[row::band_rows]
        below += pixels[row - 1 :: band_rows][: len(below)]
    shape = (-1, width) if channels == 1 else (-1, width, channels)
    return pixels[top - start : bottom - start].reshape(shape)
