"""Large arrays whose memory is reused by later calls.

The system clears fresh memory page by page, and a virtual machine first fetches it from its host.
That takes up to a third of a CRF's time, so the memory of a dropped array is kept for the next one.
"""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from devkit.arrays import Array, UInt8s

MAX_KEPT_BYTES = 256 << 20  # a frame of 1200x480 with 23 classes uses 200 MB
_MIN_KEPT_BYTES = 1 << 20
_ALIGNMENT = 64  # a cache line, so that no vector spans two lines
_SPARE = 1.1  # the next frame's lattice may be a little larger

_kept = deque[UInt8s]()  # it needs no lock, which a finalizer could not take safely


def empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """Allocate an array that starts on a cache line, with arbitrary values."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = _take(size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    # All views refer to this array, since NumPy does not look past a memoryview for their base.
    owner = np.frombuffer(block[start : start + size].data, dtype)
    if size >= _MIN_KEPT_BYTES:
        weakref.finalize(owner, _keep, block)
    return owner.reshape(shape)


def _take(size: int) -> UInt8s:
    with suppress(IndexError):  # another thread took the last block
        for _ in range(len(_kept) if size >= _MIN_KEPT_BYTES else 0):
            if size <= len(block := _kept.popleft()) <= size * _SPARE**3:
                return block
            _kept.append(block)
    return np.empty(int(size * _SPARE), np.uint8)


def _keep(block: UInt8s) -> None:
    if len(block) <= MAX_KEPT_BYTES:
        _kept.append(block)
    with suppress(IndexError):
        while sum(map(len, _kept.copy())) > MAX_KEPT_BYTES:
            _kept.popleft()
