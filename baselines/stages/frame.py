"""A sample with a network's logits: all that the stages read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from baselines.stages.fusion import RANGES, levels_of
from baselines.stages.pipeline import INDICES, Band, Crf, Index
from devkit.arrays import Array, Floats32, UInt8s
from devkit.errors import RequestError
from devkit.images import as_8_bits
from devkit.sample import Sample


def read_indices(sample: Sample) -> dict[Index, Floats32]:
    """Each (H, W). A frame without NIR is one in which NIR has no pixel."""
    if "nir" in sample.modalities:
        return {"ndvi": sample.ndvi(), "evi": sample.evi()}
    return dict.fromkeys(INDICES, np.full(sample.size[::-1], np.nan, np.float32))


@dataclass(frozen=True, eq=False)
class Frame:
    """Reads each thing once, however many pipelines ask."""

    sample: Sample
    logits: Floats32
    """(K, H, W) in the sample's pixels."""

    def __post_init__(self) -> None:
        key, (width, height) = self.sample.key, self.sample.size
        if self.logits.shape[1:] != (height, width):
            raise RequestError(
                f"{key} needs logits of shape (K, {height}, {width}), not {self.logits.shape}."
            )
        if not np.isfinite(self.logits).all():
            raise RequestError(f"The logits of {key} hold NaN or infinity. Try --precision fp32.")

    @cached_property
    def image(self) -> UInt8s:
        return as_8_bits(self.sample.image())

    @cached_property
    def label(self) -> UInt8s:
        return self.sample.label()

    @cached_property
    def levels(self) -> dict[Index, Array]:
        return {index: levels_of(values, index) for index, values in self._indices.items()}

    def guide(self, crf: Crf) -> Array:
        """(H, W, C) with each band's whole range on 0..255, and NaN where NIR has no pixel."""
        return np.dstack([self._band(band, crf.index_gain) for band in crf.guide])

    @cached_property
    def _indices(self) -> dict[Index, Floats32]:
        return read_indices(self.sample)

    def _band(self, band: Band, index_gain: float) -> Array:
        if band == "vis":
            return self.image
        if band == "nir":
            nir = as_8_bits(self.sample.nir()) if "nir" in self.sample.modalities else 0
            return np.where(np.isnan(self._indices["ndvi"]), np.float32(np.nan), nir)
        low, high = RANGES[band]
        return (self._indices[band] - low) * (255 * index_gain / (high - low))
