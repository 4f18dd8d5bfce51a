"""Fusion of a vegetation index (NDVI or EVI) with a network's class probabilities.

There are two methods. `histogram` is equation 9 of the TAS-NIR paper, and `evidence` applies Bayes'
rule. Both start from a 2D histogram of each class, whose cells divide the NIR brightness coarsely
and the index finely. The counts of frames add up, so one frame can be subtracted again.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from baselines.postprocess.pipeline import INDICES, Fusion, Index
from devkit.arrays import Array, Floats, Floats32, Ints, UInt8s
from devkit.core.sample import Sample
from devkit.core.vegetation import evi, ndvi
from devkit.formats.images import as_8_bits

INDEX_RANGES: dict[Index, tuple[float, float]] = {"ndvi": (-1, 1), "evi": (-1 / 3, 2)}
PAPER_BINS: dict[Index, int] = {"ndvi": 16, "evi": 20}
CELL_SHAPE = _NIR_LEVELS, _LEVELS = 16, 640  # NIR by index levels; both PAPER_BINS divide 640
_NO_NIR = _NIR_LEVELS * _LEVELS  # the extra cell for pixels without NIR

_QUANTILE_BINS = 32
_PRIOR_PIXELS = 200  # the smoothing, which gives a class with few pixels little effect
_OUTLIER_SHARE = 0.01  # so that no index value rules a class out


@dataclass(frozen=True, eq=False)
class NirBands:
    """The NIR image of a frame and its vegetation indices, each of shape (H, W)."""

    nir: UInt8s
    indices: dict[Index, Floats32]
    """The values of each index, with NaN in the pixels that have no NIR."""

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """Read the bands of a sample. If it has no NIR, its indices are NaN everywhere."""
        if "nir" in sample.modalities:
            bands = sample.image(), sample.nir(), sample.nir_mask()
            return cls(as_8_bits(bands[1]), {"ndvi": ndvi(*bands), "evi": evi(*bands)})
        nothing = np.full(sample.size[::-1], np.nan, np.float32)
        return cls(np.zeros(nothing.shape, np.uint8), dict.fromkeys(INDICES, nothing))

    @cached_property
    def cells(self) -> dict[Index, Array]:
        """The (H, W) histogram cell of each pixel, for each index."""
        return {
            index: histogram_cells(values, self.nir, index)
            for index, values in self.indices.items()
        }

    def nir_guide(self) -> Floats32:
        """Return the NIR image as a CRF guide, with NaN in the pixels that have no NIR."""
        return np.where(np.isnan(self.indices["ndvi"]), np.float32(np.nan), self.nir)

    def index_guide(self, index: Index, gain: float) -> Floats32:
        """Return an index as a CRF guide, with its whole range scaled to 0..255 times `gain`."""
        low, high = INDEX_RANGES[index]
        return (self.indices[index] - low) * (255 * gain / (high - low))


def histogram_cells(values: Floats32, nir: UInt8s, index: Index) -> Array:
    """Compute the number of each pixel's histogram cell from its index value and NIR brightness."""
    low, high = INDEX_RANGES[index]
    levels = ((values.astype(np.float64) - low) * (_LEVELS / (high - low))).clip(0, _LEVELS - 1)
    cells = nir // (256 // _NIR_LEVELS) * float(_LEVELS) + np.floor(levels)
    return np.where(np.isnan(cells), _NO_NIR, cells).astype(np.intp)


def count_cells(cells: Array, label: UInt8s, classes: int) -> Ints:
    """Count each class's labelled pixels that have NIR, in (K, *CELL_SHAPE) cells."""
    counted = (label < classes) & (cells < _NO_NIR)
    pairs = label[counted].astype(np.intp) * _NO_NIR + cells[counted]
    return np.bincount(pairs, minlength=classes * _NO_NIR).reshape(classes, *CELL_SHAPE)


def class_histograms(counts: Ints, bins: int) -> Floats:
    """Compute the (K, bins) P(bin | class) over equal index bins. An absent class has zeros."""
    merged = counts.sum(1).reshape(len(counts), bins, -1).sum(2)
    return np.asarray(merged / np.maximum(merged.sum(1, keepdims=True), 1))


def fuse_index(probs: Floats32, cells: Array, counts: Ints, fusion: Fusion) -> Floats32:
    """Fuse an index into (K, H, W) class probabilities. Pixels without NIR do not change."""
    if fusion.method == "histogram":  # the paper's equation 9
        bins = PAPER_BINS[fusion.index]
        weights = fusion.weight * class_histograms(counts, bins).repeat(_LEVELS // bins, axis=1)
        result = _look_up(weights[:, None], cells, without_nir=0)
        result += probs
    else:
        result = _look_up(_evidence_factors(counts, fusion), cells, without_nir=1)
        result *= probs
    result /= result.sum(0)
    return result


def _evidence_factors(counts: Ints, fusion: Fusion) -> Floats:
    """Compute each class's factor in each cell, as (K, 16 or 1, 640). An absent class gets 1."""
    sizes = counts.sum((1, 2), keepdims=True)
    if not sizes.any():
        return np.ones(counts.shape)
    starts = _quantile_starts(class_histograms(counts[sizes.ravel() > 0], _LEVELS).mean(0))
    binned = np.add.reduceat(counts, starts, axis=2)
    ratios = _likelihood_ratios(binned.sum(1, keepdims=True))
    if fusion.brightness:  # only the index counts in bins where no class had a pixel
        ratios = np.where(binned.any(0), _likelihood_ratios(binned), ratios)
    typical = np.exp(np.log(sizes[sizes > 0]).mean())
    factors = ratios**fusion.weight * np.where(sizes > 0, sizes / typical, 1) ** fusion.prior
    return np.asarray(factors.repeat(np.diff(starts, append=_LEVELS), axis=2))


def _quantile_starts(shares: Floats) -> Array:
    """Find the first level of each quantile bin. An empty level joins the nearest occupied one."""
    seen = np.flatnonzero(shares)
    bins = ((shares.cumsum() - shares / 2)[seen] * _QUANTILE_BINS).astype(int)
    return np.append(0, ((seen[:-1] + seen[1:] + 1) // 2)[np.diff(bins) > 0])


def _likelihood_ratios(binned: Ints) -> Floats:
    """Compute the smoothed P(bin | class) / P(bin), where P(bin) weights all classes equally."""
    sizes = binned.sum((1, 2), keepdims=True)
    mixture = (binned / np.maximum(sizes, 1)).sum(0) / np.count_nonzero(sizes)
    smoothed = (binned + _PRIOR_PIXELS * mixture) / (sizes + _PRIOR_PIXELS)
    ratios = np.divide(smoothed, mixture, out=np.ones(binned.shape), where=mixture > 0)
    return np.asarray((1 - _OUTLIER_SHARE) * ratios + _OUTLIER_SHARE)


def _look_up(table: Floats, cells: Array, without_nir: float) -> Floats32:
    """Read the (K, H, W) values of the pixels' cells from a table of classes by cells."""
    flat = np.broadcast_to(table.astype(np.float32), (len(table), *CELL_SHAPE))
    padded = np.pad(flat.reshape(len(table), -1), ((0, 0), (0, 1)), constant_values=without_nir)
    return padded.take(cells, axis=1)
