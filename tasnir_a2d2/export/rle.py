"""COCO's masks: run lengths down the columns, packed into text."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from devkit.arrays import Array, Ints
from devkit.runs import Runs

_SHIFTS = np.arange(0, 35, 5)


def masks(ids: Array, background: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each id of an (H, W) image, with its COCO `segmentation`, `area` and `bbox`."""
    columns = cv2.transpose(ids)
    runs = Runs.of(columns)
    values = runs.values(columns)
    for value in np.unique(values[values != background]).tolist():
        starts, lengths = runs.starts[values == value], runs.lengths[values == value]
        edges = np.stack([starts, starts + lengths], axis=1).ravel()
        counts = np.trim_zeros(np.diff(edges, prepend=0, append=ids.size), "b")
        segmentation = {"size": ids.shape, "counts": _packed(counts)}
        box = _bounds(starts, starts + lengths - 1, height=len(ids))
        yield value, {"segmentation": segmentation, "area": int(lengths.sum()), "bbox": box}


def _bounds(firsts: Ints, lasts: Ints, height: int) -> list[int]:
    """x, y, width, height. A run that goes on in the next column touches top and bottom."""
    (left, tops), (right, bottoms) = np.divmod(firsts, height), np.divmod(lasts, height)
    top, bottom = (0, height - 1) if (left != right).any() else (tops.min(), bottoms.max())
    return [int(left[0]), int(top), int(right[-1] - left[0] + 1), int(bottom - top + 1)]


def _packed(counts: Ints) -> str:
    """Signed differences in groups of five bits; the sixth says that another follows."""
    numbers = counts.copy()
    numbers[3:] -= counts[1:-2]
    shifted = numbers[:, None] >> _SHIFTS
    goes_on = (shifted < -16) | (shifted > 15)
    used = np.column_stack([np.ones(len(numbers), bool), goes_on[:, :-1]])
    characters = (shifted & 31 | goes_on << 5) + ord("0")
    return str(characters[used].astype(np.uint8).tobytes().decode())
