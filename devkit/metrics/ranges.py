"""The ranges of distance into which scores are divided."""

from itertools import pairwise

import numpy as np

from devkit.arrays import Array, UInt8s

MAX_RANGE_M = 80
"""Boxes and depth are scored up to this distance, since A2D2 leaves distant objects out."""
_STARTS_M = 0, 20, 40, 60
RANGE_COUNT = len(_STARTS_M)


def range_index(metres: Array) -> UInt8s:
    """Return the index of the range of each distance. The last range has no end."""
    return np.asarray(sum((metres >= start).view(np.uint8) for start in _STARTS_M[1:]), np.uint8)


def range_names(*, open_ended: bool = False) -> list[str]:
    """Name the ranges, such as `20-40 m`. The last ends at `MAX_RANGE_M` unless `open_ended`."""
    names = [f"{start}-{end} m" for start, end in pairwise([*_STARTS_M, MAX_RANGE_M])]
    return [*names[:-1], f"{_STARTS_M[-1]}+ m"] if open_ended else names
