"""Arrays out of an NPZ file, about twice as fast as `np.load`, and never a pickle."""

import math
import struct
from functools import lru_cache
from io import BytesIO
from typing import Literal
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.lib import format as npy

from devkit.arrays import Array
from devkit.errors import require_within
from devkit.storage import File

_LOCAL_HEADER = struct.Struct("<26xHH")  # up to the lengths of a member's name and extra field


class Npz:
    def __init__(self, file: File, most_values: int) -> None:
        """Larger arrays are refused before they are inflated."""
        self._file, self._content, self._most_values = file, file.read(), most_values
        self._archive = ZipFile(BytesIO(self._content))
        self.names = [name.removesuffix(".npy") for name in self._archive.namelist()]

    def read(self, name: str) -> Array:
        """Read-only."""
        member = self._archive.filelist[self.names.index(name)]
        require_within(self._file, member.file_size // 8, self._most_values, f"values of {name}")
        content = self._inflated(member)
        start = bytes(content[:4096]).index(b"\n", 10) + 1
        shape, order, dtype = _layout(bytes(content[:start]))
        if dtype.kind not in "biuf":
            raise ValueError(f"{name!r} holds objects or text, not numbers; no pickle is loaded")
        require_within(self._file, math.prod(shape), self._most_values, f"values of {name}")
        return np.frombuffer(content, dtype, offset=start).reshape(shape, order=order)

    def _inflated(self, member: ZipInfo) -> bytes | memoryview:
        if member.compress_type not in (ZIP_DEFLATED, ZIP_STORED):
            raise ValueError("it is compressed in a way that NumPy does not write")
        lengths = _LOCAL_HEADER.unpack_from(self._content, member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        content: bytes | memoryview = memoryview(self._content)[start:][: member.compress_size]
        if member.compress_type == ZIP_DEFLATED:
            content = igzip_lib.IgzipDecompressor().decompress(content, member.file_size)
        if isal_zlib.crc32(content) != member.CRC:
            raise ValueError(f"{member.filename} is damaged")
        return content


@lru_cache(maxsize=64)  # a file's columns have few different headers, and parsing one is slow
def _layout(header: bytes) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype]:
    stream = BytesIO(header)
    is_first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    return shape, "F" if fortran else "C", dtype
