"""Label and instance images as runs of equal pixels, of which there are few."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from devkit.arrays import Array, Ints, UInt16s
from devkit.errors import if_present
from devkit.sample import Sample

DERIVED_INSTANCES = (
    "Without an instance file, each connected region of one sub-colour is an instance, "
    "so an object that a pole cuts in two counts twice."
)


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


def best_instances(sample: Sample) -> UInt16s | None:
    """The stored ones, or else those that A2D2's sub-colours give."""
    if "instances" in sample.modalities:
        return sample.instances()
    return if_present(lambda: sample.instances(derived=True))
