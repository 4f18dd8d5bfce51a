"""What a few of a folder's files tell about all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from devkit import images
from devkit.arrays import Array
from devkit.errors import DataError
from devkit.storage import File, Store

T = TypeVar("T")
PROBED_FILES = 5
_MASK_FLATNESS = 0.85  # the share of pixels that equal the next; in photographs it is small
_JPEG_NOISE = 4


def spread(items: Sequence[T], most: int = PROBED_FILES) -> Sequence[T]:
    """Return some of the items, evenly spaced."""
    return items[:: max(1, -(-len(items) // most))]


def probe(
    store: Store, paths: Sequence[str], read: Callable[[File], T], most: int = PROBED_FILES
) -> Iterator[T]:
    """Read some files, spread over the folder. A damaged one fails its frame, not the opening."""
    for path in spread(paths, most):
        with suppress(DataError):
            yield read(File(store, path))


def are_masks(store: Store, paths: Sequence[str]) -> bool:
    """Whether the first of some files that is not blank has a few colours in flat regions."""
    return next((found for found in probe(store, paths, _is_mask) if found is not None), False)


def have_same_borders(one: File, other: File) -> bool:
    """Whether two masks divide a picture alike, so that they are one label in two forms."""
    try:
        first, second = (_steps(images.read(file)) > 0 for file in (one, other))
    except DataError:
        return False
    # Two classes may share a colour, so some borders may be missing.
    return first.shape == second.shape and bool(
        0.9 * np.sum(first | second) <= np.sum(first & second)
    )


def _is_mask(file: File) -> bool | None:
    pixels = np.atleast_3d(images.read(file))[::4]
    if (pixels == pixels[0, 0]).all():
        return None
    is_lossy = file.name.lower().endswith((".jpg", ".jpeg"))
    if np.mean(_steps(pixels) <= _JPEG_NOISE * is_lossy) < _MASK_FLATNESS:
        return False
    colors = pixels[:, ::3].reshape(-1, pixels.shape[2]) >> 4 * is_lossy
    counts = np.sort(np.unique(colors, axis=0, return_counts=True)[1])
    return bool(counts[-2:].sum() > 0.95 * counts.sum() if is_lossy else len(counts) <= 256)


def _steps(pixels: Array) -> Array:
    """Return how much each pixel differs from the next in its row."""
    return np.asarray(np.abs(np.diff(np.atleast_3d(pixels).astype(np.int32), axis=1)).max(axis=2))
