"""Fusion of a vegetation index (NDVI or EVI) with a network's class probabilities.

There are two methods. `histogram` is equation 9 of the TAS-NIR paper, and `evidence` applies Bayes'
rule. Both start from a 2D histogram of each class, whose cells divide the NIR brightness coarsely
and the index finely. The counts of frames add up, so one frame can be subtracted again.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from baselines.postprocess.pipeline import Fusion, Index
from devkit.arrays import Array, Bools, Floats, Floats32, Ints, UInt8s
from devkit.core.vegetation import evi, ndvi
from devkit.formats.images import as_8_bits

INDEX_RANGES: dict[Index, tuple[float, float]] = {"ndvi": (-1, 1), "evi": (-1 / 3, 2)}
PAPER_BINS: dict[Index, int] = {"ndvi": 16, "evi": 20}
CELL_SHAPE = _NIR_LEVELS, _LEVELS = 16, 640  # NIR by index levels; both PAPER_BINS divide 640
_CELLS = _NIR_LEVELS * _LEVELS  # a second set of as many cells follows, for saturated pixels
_NO_NIR = 2 * _CELLS  # the last cell, for pixels without NIR

_QUANTILE_BINS = 32
_PRIOR_PIXELS = 200  # the smoothing, which gives a class with few pixels little effect
_OUTLIER_SHARE = 0.01  # so that no index value rules a class out


@dataclass(frozen=True, eq=False)
class NirBands:
    """The NIR image of a frame, from which its vegetation indices are computed on demand."""

    image: Array
    """The (H, W, 3) RGB image, as uint8 or uint16."""
    nir: Array
    """The (H, W) NIR for the indices: uint8, or uint16 or float32 on a scale of 16 bits."""
    brightness: UInt8s
    """The (H, W) NIR in 8 bits."""
    mask: Bools
    """The (H, W) mask of the pixels that have NIR."""
    saturated: Bools | None = None
    """The (H, W) mask of the pixels whose NIR is only a lower bound, if they are told apart."""
    _cells: dict[Index, Array] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, image: Array, nir: Array, mask: Bools) -> Self:
        """Take the bands of a sample as they are."""
        return cls(image, nir, as_8_bits(nir), mask)

    def index(self, index: Index) -> Floats32:
        """Compute the (H, W) values of an index, with NaN in the pixels that have no NIR."""
        return (ndvi if index == "ndvi" else evi)(self.image, self.nir, self.mask)

    def cells(self, index: Index) -> Array:
        """Return the (H, W) histogram cell of each pixel."""
        if index not in self._cells:
            values = self.index(index)
            self._cells[index] = histogram_cells(values, self.brightness, index, self.saturated)
        return self._cells[index]

    def nir_guide(self) -> Floats32:
        """Return the NIR image as a CRF guide, with NaN in the pixels that have no NIR."""
        return np.where(self.mask, self.brightness, np.float32(np.nan))

    def index_guide(self, index: Index, gain: float) -> Floats32:
        """Return an index as a CRF guide, with its whole range scaled to 0..255 times `gain`."""
        low, high = INDEX_RANGES[index]
        return (self.index(index) - low) * (255 * gain / (high - low))


def histogram_cells(
    values: Floats32, nir: UInt8s, index: Index, saturated: Bools | None = None
) -> Array:
    """Compute the uint16 number of each pixel's cell from its index value and NIR brightness."""
    low, high = INDEX_RANGES[index]
    levels = np.subtract(values, low, dtype=np.float64)
    levels *= _LEVELS / (high - low)
    with np.errstate(invalid="ignore"):  # NaN gets its own cell below
        cells: Array = levels.clip(0, _LEVELS - 1, out=levels).astype(np.uint16)
    cells += nir // (256 // _NIR_LEVELS) * np.uint16(_LEVELS)
    if saturated is not None:
        cells += saturated * np.uint16(_CELLS)
    cells[np.isnan(values)] = _NO_NIR
    return cells


def count_cells(cells: Array, label: UInt8s, classes: int) -> Ints:
    """Count each class's labelled pixels that have NIR, in (K, *CELL_SHAPE) cells."""
    counted = (label < classes) & (cells < _NO_NIR)
    pairs = label[counted].astype(np.intp) * _CELLS + cells[counted] % _CELLS
    return np.bincount(pairs, minlength=classes * _CELLS).reshape(classes, *CELL_SHAPE)


def class_histograms(counts: Ints, bins: int) -> Floats:
    """Compute the (K, bins) P(bin | class) over equal index bins. An absent class has zeros."""
    merged = counts.sum(1).reshape(len(counts), bins, -1).sum(2)
    return np.asarray(merged / np.maximum(merged.sum(1, keepdims=True), 1))


def fusion_table(counts: Ints, fusion: Fusion) -> Floats32:
    """Compute the (K, cells) terms that `histogram` adds, or the factors of `evidence`."""
    if fusion.method == "histogram":  # the paper's equation 9
        bins = PAPER_BINS[fusion.index]
        weights = fusion.weight * class_histograms(counts, bins).repeat(_LEVELS // bins, axis=1)
        table, without_nir = weights[:, None, None], 0
    else:
        table, without_nir = _evidence_factors(counts, fusion), 1
    flat = np.broadcast_to(table.astype(np.float32), (len(table), 2, *CELL_SHAPE))
    return np.pad(flat.reshape(len(table), -1), ((0, 0), (0, 1)), constant_values=without_nir)


def fuse_index(probs: Floats32, cells: Array, table: Floats32, fusion: Fusion) -> Floats32:
    """Fuse an index into (K, H, W) class probabilities. Pixels without NIR do not change."""
    result = table.take(cells, axis=1)
    (np.add if fusion.method == "histogram" else np.multiply)(result, probs, out=result)
    result /= result.sum(0)
    return result


def _evidence_factors(counts: Ints, fusion: Fusion) -> Floats:
    """Compute the (K, 2, 16, 640) factors of plain and saturated cells. An absent class gets 1."""
    sizes = counts.sum((1, 2), keepdims=True)
    if not sizes.any():
        return np.ones((len(counts), 2, *CELL_SHAPE))
    starts = _quantile_starts(class_histograms(counts[sizes.ravel() > 0], _LEVELS).mean(0))
    binned = np.add.reduceat(counts, starts, axis=2)
    ratios = _likelihood_ratios(binned.sum(1, keepdims=True), sizes)
    if fusion.brightness:  # only the index counts in bins where no class had a pixel
        ratios = np.where(binned.any(0), _likelihood_ratios(binned, sizes), ratios)
    # The true brightness and index of a saturated pixel lie in its own bin or in any higher one.
    at_least = np.flip(np.flip(binned, (1, 2)).cumsum(1).cumsum(2), (1, 2))
    both = np.stack(np.broadcast_arrays(ratios, _likelihood_ratios(at_least, sizes)), axis=1)
    typical = np.exp(np.log(sizes[sizes > 0]).mean())
    priors = np.where(sizes > 0, sizes / typical, 1)[..., None] ** fusion.prior
    factors = both**fusion.weight * priors
    return np.asarray(factors.repeat(np.diff(starts, append=_LEVELS), axis=3))


def _quantile_starts(shares: Floats) -> Array:
    """Find the first level of each quantile bin. An empty level joins the nearest occupied one."""
    seen = np.flatnonzero(shares)
    bins = ((shares.cumsum() - shares / 2)[seen] * _QUANTILE_BINS).astype(int)
    return np.append(0, ((seen[:-1] + seen[1:] + 1) // 2)[np.diff(bins) > 0])


def _likelihood_ratios(binned: Ints, sizes: Ints) -> Floats:
    """Compute the smoothed P(bin | class) / P(bin), where P(bin) weights all classes equally."""
    mixture = (binned / np.maximum(sizes, 1)).sum(0) / np.count_nonzero(sizes)
    smoothed = (binned + _PRIOR_PIXELS * mixture) / (sizes + _PRIOR_PIXELS)
    ratios = np.divide(smoothed, mixture, out=np.ones(binned.shape), where=mixture > 0)
    return np.asarray((1 - _OUTLIER_SHARE) * ratios + _OUTLIER_SHARE)
