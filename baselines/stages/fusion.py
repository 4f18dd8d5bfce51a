"""What a vegetation index says about a pixel's class, and two ways to fuse that in.

Both start from counts of each class over fine, even levels of the index. Counts add up, so a frame
can be taken out of them again.
"""

import numpy as np

from baselines.stages.pipeline import Fusion, Index
from devkit.arrays import Array, Floats, Floats32, Ints, UInt8s

RANGES: dict[Index, tuple[float, float]] = {"ndvi": (-1, 1), "evi": (-1 / 3, 2)}
PAPER_BINS: dict[Index, int] = {"ndvi": 16, "evi": 20}
LEVELS = 1280  # a multiple of both; the level after the last means no NIR

_QUANTILE_BINS = 32
_PRIOR_PIXELS = 200  # a class with fewer than these says little
_OUTLIER_SHARE = 0.01  # so that no index value rules a class out


def levels_of(values: Floats32, index: Index) -> Array:
    low, high = RANGES[index]
    scaled = ((values.astype(np.float64) - low) * (LEVELS / (high - low))).clip(0, LEVELS - 1)
    return np.where(np.isnan(scaled), LEVELS, scaled).astype(np.intp)


def count_levels(levels: Array, label: UInt8s, classes: int) -> Ints:
    """(K, LEVELS) pixels, without those that are ignored or lack NIR."""
    pairs = label.astype(np.intp) * (LEVELS + 1) + levels
    counts = np.bincount(pairs.ravel(), minlength=256 * (LEVELS + 1))
    return counts.reshape(256, -1)[:classes, :LEVELS].copy()


def histograms(counts: Ints, bins: int) -> Floats:
    """(K, bins) P(bin | class) over even bins; zeros for a class without pixels."""
    merged = counts.reshape(len(counts), bins, -1).sum(2)
    return np.asarray(merged / np.maximum(merged.sum(1, keepdims=True), 1))


def likelihood_ratios(counts: Ints) -> Floats:
    """(K, LEVELS) how much likelier each level is in a class than in the average class.

    Bins are quantiles of that average, so that a large class does not take them all. A class
    without pixels has the ratio 1 throughout.
    """
    if not counts.any():
        return np.ones(counts.shape)
    average = histograms(counts[counts.any(1)], LEVELS).mean(0)
    middles = (average.cumsum() - average / 2)[average > 0]
    _, seen_bins = np.unique((middles * _QUANTILE_BINS).astype(int), return_inverse=True)
    # A level that never occurred goes with the nearest that did.
    bins = np.interp(np.arange(LEVELS), np.flatnonzero(average), seen_bins).round().astype(int)
    usual = np.bincount(bins, average)
    merged = np.array([np.bincount(bins, row) for row in counts]) + _PRIOR_PIXELS * usual
    ratios = merged / merged.sum(1, keepdims=True) / usual
    return np.asarray((1 - _OUTLIER_SHARE) * ratios + _OUTLIER_SHARE)[:, bins]


def fused(probs: Floats32, levels: Array, counts: Ints, fusion: Fusion) -> Floats32:
    """(K, H, W) probabilities. Pixels without NIR keep theirs."""
    if fusion.method == "histogram":  # the paper's equation 9
        bins = PAPER_BINS[fusion.index]
        weights = fusion.weight * histograms(counts, bins).repeat(LEVELS // bins, axis=1)
        result = _looked_up(weights, levels, without_nir=0)
        result += probs
    else:
        result = _looked_up(likelihood_ratios(counts) ** fusion.weight, levels, without_nir=1)
        result *= probs
    result /= result.sum(0)
    return result


def _looked_up(table: Floats, levels: Array, without_nir: float) -> Floats32:
    padded = np.pad(table.astype(np.float32), ((0, 0), (0, 1)), constant_values=without_nir)
    return padded.take(levels, axis=1)
