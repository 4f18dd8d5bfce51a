"""Names for the array types in signatures, and two array helpers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Ints = NDArray[np.int64]
UInt8s = NDArray[np.uint8]
UInt16s = NDArray[np.uint16]


def frozen(values: object, dtype: type = np.float64) -> Array:
    """Make a read-only copy, for an array that several objects share."""
    array: Array = np.array(values, dtype=dtype)
    array.flags.writeable = False
    return array


@dataclass(frozen=True)
class RunLengths:
    """The runs of equal pixels in label or instance images, which have few of them."""

    starts: Ints
    """The flat index of each run's first pixel, in row-major order."""
    lengths: Ints

    @classmethod
    def of(cls, *images: Array) -> Self:
        """Find the runs within which none of the images changes."""
        first, *others = (image.reshape(-1) for image in images)
        changes = first[1:] != first[:-1]
        for flat in others:
            changes |= flat[1:] != flat[:-1]
        starts = np.concatenate([[0], np.flatnonzero(changes) + 1])
        return cls(starts, np.diff(starts, append=first.size))

    def values(self, image: Array) -> Array:
        """Return an image's value in each run."""
        return image.reshape(-1)[self.starts]

    def painted(self, values: Array, shape: tuple[int, ...]) -> Array:
        """Build an image from one value for each run."""
        return np.repeat(values, self.lengths).reshape(shape)
