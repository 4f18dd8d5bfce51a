"""A fast reader of NPZ and NPY files, which checks sizes and never loads a pickle.

It replaces `np.load` because a drive's sweeps read many small files for each step in time, and
come close to real time only with this reader. benchmarks/plumbing.py compares the two.
"""

import math
import struct
import threading
from functools import lru_cache
from io import BytesIO
from typing import Literal
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.lib import format as npy

from devkit.arrays import Array
from devkit.errors import MAX_PIXELS, reading, require_within
from devkit.storage import File

# NumPy parses headers with `ast`, which in Python 3.11 can fail if two threads use it at once.
_PARSER_LOCK = threading.Lock()
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field.


class Npz:
    """An NPZ file whose arrays are decompressed on demand.

    Attributes:
        names: The names of its arrays.
    """

    def __init__(self, file: File, max_values: int) -> None:
        self._file, self._content, self._max_values = file, file.read(), max_values
        self._archive = ZipFile(BytesIO(self._content))
        self.names = [name.removesuffix(".npy") for name in self._archive.namelist()]

    def read(self, name: str) -> Array:
        """Return a read-only array, or raise an error if it has more than `max_values` values."""
        member = self._archive.filelist[self.names.index(name)]
        require_within(self._file, member.file_size // 8, self._max_values, f"values of {name}")
        return _parse_array(self._decompress(member), name, self._file, self._max_values)

    def _decompress(self, member: ZipInfo) -> bytes | memoryview:
        """Return the content of one member of the ZIP archive, after checking its CRC-32."""
        if member.compress_type not in (ZIP_DEFLATED, ZIP_STORED):
            raise ValueError("it uses a compression method that NumPy does not write")
        lengths = _LOCAL_HEADER.unpack_from(self._content, member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        content: bytes | memoryview = memoryview(self._content)[start:][: member.compress_size]
        if member.compress_type == ZIP_DEFLATED:
            content = igzip_lib.IgzipDecompressor().decompress(content, member.file_size)
        if isal_zlib.crc32(content) != member.CRC:
            raise ValueError(f"{member.filename} is damaged")
        return content


def read_npy(file: File, max_values: int = MAX_PIXELS) -> Array:
    """Read an NPY file as a read-only array, or raise a `DataError` if it holds no numbers."""
    with reading(file, "a NumPy array"):
        return _parse_array(file.read(), file.name, file, max_values)


def _parse_array(content: bytes | memoryview, name: str, file: File, max_values: int) -> Array:
    start = bytes(content[:4096]).find(b"\n", 10) + 1
    shape, order, dtype = _parse_header(bytes(content[: start or 10]))
    if dtype.kind not in "biuf":
        raise ValueError(f"{name!r} holds objects or text, not numbers; no pickle is loaded")
    require_within(file, math.prod(shape), max_values, f"values of {name}")
    return np.frombuffer(content, dtype, offset=start).reshape(shape, order=order)


@lru_cache(maxsize=64)  # Parsing is slow, and the arrays of a file share a few headers.
def _parse_header(header: bytes) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype]:
    """Return the shape, memory order and data type that an NPY header declares."""
    stream = BytesIO(header)
    is_first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    with _PARSER_LOCK:
        shape, fortran, dtype = read(stream)
    return shape, "F" if fortran else "C", dtype
