"""Label and instance images as runs of equal pixels, of which there are few."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from devkit.arrays import Array, Ints


@dataclass(frozen=True)
class Runs:
    starts: Ints
    """Flat indices, row by row."""
    lengths: Ints

    @classmethod
    def of(cls, *images: Array) -> Self:
        """Within a run, none of the images changes."""
        first, *others = (image.reshape(-1) for image in images)
        changes = first[1:] != first[:-1]
        for flat in others:
            changes |= flat[1:] != flat[:-1]
        starts = np.concatenate([[0], np.flatnonzero(changes) + 1])
        return cls(starts, np.diff(starts, append=first.size))

    def values(self, image: Array) -> Array:
        return image.reshape(-1)[self.starts]

    def painted(self, values: Array, shape: tuple[int, ...]) -> Array:
        return np.repeat(values, self.lengths).reshape(shape)
