"""What a vegetation index says about a pixel's class, and two ways to fuse that in.

Both start from counts of each class over cells: coarse shades of NIR by fine, even levels of the
index. Counts add up, so a frame can be taken out of them again.

A sample's NIR and vegetation indices, as the stages need them.

A sample with a network's logits: all that the stages read.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from baselines.postprocess.pipeline import INDICES, Band, Crf, Fusion, Index
from devkit.arrays import Array, Floats, Floats32, Ints, UInt8s
from devkit.core.sample import Sample
from devkit.core.vegetation import evi, ndvi
from devkit.errors import RequestError
from devkit.formats.images import as_8_bits

RANGES: dict[Index, tuple[float, float]] = {"ndvi": (-1, 1), "evi": (-1 / 3, 2)}
PAPER_BINS: dict[Index, int] = {"ndvi": 16, "evi": 20}
SHADES, LEVELS = 16, 640  # the latter is a multiple of both numbers of bins
_NO_NIR = SHADES * LEVELS  # the cell after the last

_QUANTILE_BINS = 32
_PRIOR_PIXELS = 200  # a class with fewer than these says little
_OUTLIER_SHARE = 0.01  # so that no index value rules a class out


def cells_of(values: Floats32, nir: UInt8s, index: Index) -> Array:
    low, high = RANGES[index]
    levels = ((values.astype(np.float64) - low) * (LEVELS / (high - low))).clip(0, LEVELS - 1)
    cells = nir // (256 // SHADES) * float(LEVELS) + np.floor(levels)
    return np.where(np.isnan(cells), _NO_NIR, cells).astype(np.intp)


def count_cells(cells: Array, label: UInt8s, classes: int) -> Ints:
    """(K, SHADES, LEVELS) pixels, without those that are ignored or lack NIR."""
    counted = (label < classes) & (cells < _NO_NIR)
    pairs = label[counted].astype(np.intp) * _NO_NIR + cells[counted]
    return np.bincount(pairs, minlength=classes * _NO_NIR).reshape(classes, SHADES, LEVELS)


def histograms(counts: Ints, bins: int) -> Floats:
    """(K, bins) P(bin | class) over even bins; zeros for a class without pixels."""
    merged = counts.sum(1).reshape(len(counts), bins, -1).sum(2)
    return np.asarray(merged / np.maximum(merged.sum(1, keepdims=True), 1))


def fused(probs: Floats32, cells: Array, counts: Ints, fusion: Fusion) -> Floats32:
    """(K, H, W) probabilities. Pixels without NIR keep theirs."""
    if fusion.method == "histogram":  # the paper's equation 9
        bins = PAPER_BINS[fusion.index]
        weights = fusion.weight * histograms(counts, bins).repeat(LEVELS // bins, axis=1)
        result = _looked_up(weights[:, None], cells, without_nir=0)
        result += probs
    else:
        result = _looked_up(_evidence(counts, fusion), cells, without_nir=1)
        result *= probs
    result /= result.sum(0)
    return result


def _evidence(counts: Ints, fusion: Fusion) -> Floats:
    """(K, SHADES or 1, LEVELS) factors, which are 1 for a class without pixels."""
    sizes = counts.sum((1, 2), keepdims=True)
    if not sizes.any():
        return np.ones(counts.shape)
    starts = _quantile_starts(histograms(counts[sizes.ravel() > 0], LEVELS).mean(0))
    binned = np.add.reduceat(counts, starts, axis=2)
    ratios = _likelihood_ratios(binned.sum(1, keepdims=True))
    if fusion.brightness:  # where no class had a shade, the index speaks alone
        ratios = np.where(binned.any(0), _likelihood_ratios(binned), ratios)
    typical = np.exp(np.log(sizes[sizes > 0]).mean())
    factors = ratios**fusion.weight * np.where(sizes > 0, sizes / typical, 1) ** fusion.prior
    return np.asarray(factors.repeat(np.diff(starts, append=LEVELS), axis=2))


def _quantile_starts(shares: Floats) -> Array:
    """Each bin's first level. Levels that never occurred go with the nearest that did."""
    seen = np.flatnonzero(shares)
    bins = ((shares.cumsum() - shares / 2)[seen] * _QUANTILE_BINS).astype(int)
    return np.append(0, ((seen[:-1] + seen[1:] + 1) // 2)[np.diff(bins) > 0])


def _likelihood_ratios(binned: Ints) -> Floats:
    """How much likelier each bin is in a class than in the mixture that weighs all alike."""
    sizes = binned.sum((1, 2), keepdims=True)
    usual = (binned / np.maximum(sizes, 1)).sum(0) / np.count_nonzero(sizes)
    smoothed = (binned + _PRIOR_PIXELS * usual) / (sizes + _PRIOR_PIXELS)
    ratios = np.divide(smoothed, usual, out=np.ones(binned.shape), where=usual > 0)
    return np.asarray((1 - _OUTLIER_SHARE) * ratios + _OUTLIER_SHARE)


def _looked_up(table: Floats, cells: Array, without_nir: float) -> Floats32:
    flat = np.broadcast_to(table.astype(np.float32), (len(table), SHADES, LEVELS))
    padded = np.pad(flat.reshape(len(table), -1), ((0, 0), (0, 1)), constant_values=without_nir)
    return padded.take(cells, axis=1)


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


@dataclass(frozen=True, eq=False)
class ScoredFrame:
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
