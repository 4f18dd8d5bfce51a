"""Colour labels to class ids."""

from collections.abc import Mapping

import numpy as np

from devkit.arrays import UInt8s
from devkit.errors import UnknownClassError
from devkit.taxonomy import Color


def ids_from_colors(rgb: UInt8s, ids: Mapping[Color, int], file: object, top: int = 0) -> UInt8s:
    """(H, W) ids. Labels are long runs of one colour, so only the runs are looked up."""
    flat = rgb.reshape(-1)
    changed = np.flatnonzero(flat[3:] != flat[:-3]) // 3 + 1
    starts = np.concatenate([[0], changed[np.diff(changed, prepend=0) > 0]])
    found = _packed(rgb.reshape(-1, 3)[starts])
    colors = sorted(ids)
    known = _packed(np.array(colors, np.uint8))
    places = np.searchsorted(known, found).clip(max=len(known) - 1)
    lengths = np.diff(starts, append=flat.size // 3)
    if (strange := known[places] != found).any():
        row, column = divmod(int(starts[strange][0]), rgb.shape[1])
        raise UnknownClassError(
            file,
            f"has the unknown colour #{found[strange][0]:06x} at ({column}, {top + row}), and "
            f"{lengths[strange].sum():,} pixels of no class in all. Was it resized, "
            "undistorted or saved lossily? Use the original label",
        )
    run_ids = np.array([ids[color] for color in colors], np.uint8)[places]
    return np.repeat(run_ids, lengths).reshape(rgb.shape[:2])


def _packed(colors: UInt8s) -> np.ndarray:
    return colors @ np.array([1 << 16, 1 << 8, 1], np.int32)
