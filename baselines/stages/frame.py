"""A sample with a network's logits: all that the stages read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from baselines.stages.bands import Bands
from baselines.stages.pipeline import Band, Crf
from devkit.arrays import Array, Floats32, UInt8s
from devkit.errors import RequestError
from devkit.images import as_8_bits
from devkit.sample import Sample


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
    def bands(self) -> Bands:
        return Bands.of(self.sample)

    def guide(self, crf: Crf) -> Array:
        """(H, W, C) with each band's whole range on 0..255, and NaN where NIR has no pixel."""
        return np.dstack([self._band(band, crf.index_gain) for band in crf.guide])

    def _band(self, band: Band, index_gain: float) -> Array:
        if band == "vis":
            return self.image
        return self.bands.nir_guide() if band == "nir" else self.bands.index_guide(band, index_gain)
