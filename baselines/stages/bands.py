"""A sample's NIR and vegetation indices, as the stages need them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from baselines.stages.fusion import RANGES, cells_of
from baselines.stages.pipeline import INDICES, Index
from devkit.arrays import Array, Floats32, UInt8s
from devkit.images import as_8_bits
from devkit.sample import Sample
from devkit.visnir.indices import evi, ndvi


@dataclass(frozen=True, eq=False)
class Bands:
    """Each (H, W). A frame without NIR is one in which NIR has no pixel."""

    nir: UInt8s
    indices: dict[Index, Floats32]

    @classmethod
    def of(cls, sample: Sample) -> Self:
        if "nir" in sample.modalities:
            bands = sample.image(), sample.nir(), sample.nir_mask()
            return cls(as_8_bits(bands[1]), {"ndvi": ndvi(*bands), "evi": evi(*bands)})
        nothing = np.full(sample.size[::-1], np.nan, np.float32)
        return cls(np.zeros(nothing.shape, np.uint8), dict.fromkeys(INDICES, nothing))

    @cached_property
    def cells(self) -> dict[Index, Array]:
        return {index: cells_of(values, self.nir, index) for index, values in self.indices.items()}

    def nir_guide(self) -> Floats32:
        return np.where(np.isnan(self.indices["ndvi"]), np.float32(np.nan), self.nir)

    def index_guide(self, index: Index, gain: float) -> Floats32:
        low, high = RANGES[index]
        return (self.indices[index] - low) * (255 * gain / (high - low))
