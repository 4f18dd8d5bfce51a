"""A sample for drawings that show the same file in several ways."""

from dataclasses import dataclass, field
from typing import Self

from devkit.arrays import Array
from devkit.sample import Sample
from devkit.source import ALL_ROWS


@dataclass(frozen=True, eq=False, repr=False)
class ReadOnce(Sample):
    """It keeps the pictures that it decodes, so its arrays must not be changed."""

    _decoded: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, sample: Sample) -> Self:
        return cls(sample.source, sample.view, sample.row)

    def _stored(self, modality: str, band: slice = ALL_ROWS) -> Array:
        if modality not in self._decoded:  # whole, since point labels reach beyond a crop
            self._decoded[modality] = super()._stored(modality)
        return self._decoded[modality][band]
