"""What a few of a folder's files tell about all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from devkit import images
from devkit.errors import DataError
from devkit.storage import File, Store

T = TypeVar("T")
PROBED_FILES = 5
_MASK_FLATNESS = 0.8  # the share of pixels that equal both neighbours; in photographs it is small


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


def are_masks(store: Store, paths: Sequence[str]) -> set[bool]:
    """Say for some of the files whether they are masks. A blank picture counts as neither."""
    return {found for found in probe(store, paths, _is_mask) if found is not None}


def _is_mask(file: File) -> bool | None:
    if file.name.lower().endswith((".jpg", ".jpeg")):
        return False
    pixels = np.atleast_3d(images.read(file))
    rows, below = pixels[:-1:4], pixels[1::4]
    flat = ((rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] == below[:, 1:])).all(axis=2)
    if flat.size and flat.mean() < _MASK_FLATNESS:
        return False
    if (pixels == pixels[0, 0]).all():
        return None
    return len(np.unique(rows.reshape(-1, rows.shape[2])[::3], axis=0)) <= 256
