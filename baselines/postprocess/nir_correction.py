"""The correction of a NIR image for its exposure, and the search for its unusable pixels.

A change of exposure shifts log(NIR / red) and log(NIR) by one offset each, also behind a gamma
curve. Each offset is the one under which the frame is most likely, given the network's class
probabilities and each class's histogram on the validation frames.

Pixels are unusable if they are black, if a large area is saturated, or if the edges of the NIR
image around them do not run along those of the colour image.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from baselines.postprocess.nir_fusion import NirBands
from devkit.arrays import Array, Bools, Floats, Floats32, Ints, UInt8s

Grid = tuple[slice, slice]
ClassProbabilities = Callable[[Grid], Floats32]
"""A function that gives the (K, h, w) class probabilities of a grid of pixels."""

HISTOGRAM_BINS = 256
_BINS_PER_STOP = 16
_ZERO_BINS = 128, 255  # the bins of NIR / red = 1, and of white NIR
_MAX_OFFSET = 4 * _BINS_PER_STOP
_OFFSETS = np.arange(-_MAX_OFFSET, _MAX_OFFSET + 1)
_FAR_STOPS = 3  # a frame whose median is further off is searched around that median
_OFFSET_COSTS = 0.01 * (_OFFSETS / _BINS_PER_STOP) ** 2  # nats a pixel; they only settle a tie
_SMOOTHING_BINS, _OUTLIER_SHARE = 1.5, 0.02
_SAMPLED_PIXELS = 3000

_BLACK = {1: 2, 2: 64}  # by the bytes of a value
_SATURATED = 0.98  # of white; sensors and JPEG files clip a little below it
_BRIGHTEST_SHARE = 0.001  # of the validation pixels; saturation above them is taken for glare
_BLOCK, _BLINDED_SHARE = 32, 0.9  # a block of pixels is blinded if so much of it is saturated

_WINDOW_BLOCKS = 5  # the side of the window in which edges are compared
_CHANCE_SHIFT = 11, 15  # at half size; edges that lie so far apart agree only by chance
_FRAME_WEIGHT = 0.25  # of the whole frame in a window, which decides where there are no edges
_ALIGNED_SHARE = 0.25  # of the validation frames' agreement
_MIN_AGREEMENT = 0.1  # cameras whose edges agree less than this cannot be checked


@dataclass(frozen=True, eq=False)
class NirReference:
    """What the NIR images of the validation frames look like."""

    histograms: Ints
    """The (2, K, 256) pixels of each class by log(NIR / red) and by log(NIR), at one exposure."""
    edge_agreement: float
    """The median agreement of the frames' NIR and colour edges, from 0 (by chance) to about 1."""

    @classmethod
    def fit(cls, frames: Iterable[tuple[NirBands, UInt8s]], classes: int) -> Self:
        """Fit on bands with their (H, W) labels. The frames may have different exposures."""
        counts, agreements = [], []
        for bands, label in frames:
            bins, usable = _log_bins(bands, np.s_[::2, ::2])
            ids = label[::2, ::2][usable].astype(np.intp)
            pairs = (ids * HISTOGRAM_BINS + _clipped(bins))[:, ids < classes]
            counts.append([np.bincount(row, minlength=classes * HISTOGRAM_BINS) for row in pairs])
            agreements.append(_edge_agreement(bands)[0])
        by_kind = np.reshape(counts, (-1, 2, classes, HISTOGRAM_BINS)).swapaxes(0, 1)
        return cls(np.array([_merged(each) for each in by_kind]), float(np.median(agreements)))

    def corrected(self, bands: NirBands, probabilities: ClassProbabilities) -> NirBands:
        """Bring a frame's NIR to the validation frames' exposure, and mask what is unusable."""
        if (gains := self.gains(bands, probabilities)) is None:
            return NirBands.of(bands.image, bands.nir, np.zeros_like(bands.mask))
        white = np.iinfo(bands.nir.dtype).max
        saturated = bands.nir >= int(_SATURATED * white)
        mask = bands.mask & (bands.nir > _BLACK[bands.nir.itemsize])
        if saturated.any():
            is_glare = _SATURATED / gains[1] > self._brightest
            mask &= ~(saturated if is_glare else saturated & _near_blinded_blocks(saturated))
        if self.edge_agreement >= _MIN_AGREEMENT:
            aligned = _edge_agreement(bands)[1] >= _ALIGNED_SHARE * self.edge_agreement
            mask &= _by_pixel(aligned, mask.shape)
        nir = np.multiply(bands.nir, 65535 / white / gains[0], dtype=np.float32)
        brightness = cv2.convertScaleAbs(bands.nir, alpha=255 / white / gains[1])
        return NirBands(bands.image, nir, np.asarray(brightness, np.uint8), mask, saturated)

    def gains(self, bands: NirBands, probabilities: ClassProbabilities) -> list[float] | None:
        """Estimate a frame's factors on NIR / red and on NIR, or return None without NIR."""
        step = max(1, round((bands.mask.size / _SAMPLED_PIXELS) ** 0.5))
        grid = np.s_[::step, ::step]
        bins, usable = _log_bins(bands, grid)
        probs = probabilities(grid)[:, usable]
        if not (known := probs.any(0)).any():
            return None
        gains = []
        for kind, row in enumerate(bins[:, known]):
            # A 10-bit camera that writes 16-bit files is six stops darker than the search reaches.
            below = self.histograms[kind].sum(0).cumsum()
            distance = int(np.median(row) - below.searchsorted(below[-1] / 2))
            start = distance if abs(distance) > _FAR_STOPS * _BINS_PER_STOP else 0
            likelihoods = self._shifted_likelihoods[kind]
            offset = _most_likely_offset(likelihoods, probs[:, known], _clipped(row - start))
            gains.append(2 ** ((start + offset) / _BINS_PER_STOP))
        return gains

    @cached_property
    def _shifted_likelihoods(self) -> list[Floats32]:
        """For both kinds, the (bins, K, offsets) P(bin - offset | class)."""
        margins = (0, 0), (_MAX_OFFSET, _MAX_OFFSET)
        padded = (np.pad(_likelihoods(each), margins, "edge") for each in self.histograms)
        windows = (sliding_window_view(each, len(_OFFSETS), 1)[..., ::-1] for each in padded)
        return [np.ascontiguousarray(each.swapaxes(0, 1), np.float32) for each in windows]

    @cached_property
    def _brightest(self) -> float:
        """The NIR value, as a share of white, that hardly any validation pixel exceeds."""
        below = self.histograms[1].sum(0).cumsum()
        top = below.searchsorted((1 - _BRIGHTEST_SHARE) * below[-1]) + 1
        return float(2 ** ((top - _ZERO_BINS[1]) / _BINS_PER_STOP))


def _log_bins(bands: NirBands, grid: Grid) -> tuple[Ints, Bools]:
    """Find a grid's well-exposed pixels, and the (2, N) bins of their NIR / red and their NIR."""
    usable, shares = bands.mask[grid].copy(), []
    for values in bands.nir[grid], bands.image[grid][..., 0]:
        shares.append(values / np.iinfo(values.dtype).max)
        usable &= (values > _BLACK[values.itemsize]) & (shares[-1] < _SATURATED)
    nir, red = (np.log2(share[usable]) * _BINS_PER_STOP for share in shares)
    bins = np.rint([nir - red + _ZERO_BINS[0], nir + _ZERO_BINS[1]])
    return bins.astype(np.int64), usable


def _clipped(bins: Ints) -> Ints:
    return np.asarray(bins.clip(0, HISTOGRAM_BINS - 1))


def _likelihoods(counts: Ints) -> Floats:
    """Smooth (K, bins) counts into P(bin | class). A class without pixels gets that of all."""
    filled = np.where(counts.any(1, keepdims=True), counts, counts.sum(0)).astype(float)
    smooth = cv2.GaussianBlur(filled, (9, 1), _SMOOTHING_BINS)
    shares = smooth / np.maximum(smooth.sum(1, keepdims=True), 1)
    return np.asarray(shares + _OUTLIER_SHARE / HISTOGRAM_BINS)


def _most_likely_offset(likelihoods: Floats32, probs: Floats32, bins: Ints) -> float:
    """Maximise the sum over pixels of log sum_c p(c) P(bin - offset | c), to a part of a bin."""
    by_bin = (probs[:, bins == each].T @ likelihoods[each] for each in np.unique(bins))
    scores = np.log(np.concatenate(list(by_bin))).mean(0) - _OFFSET_COSTS
    peak = int(scores.argmax())
    if not 0 < peak < len(scores) - 1:
        return float(_OFFSETS[peak])
    before, top, after = scores[peak - 1 : peak + 2]
    return float(_OFFSETS[peak] + (after - before) / (2 * (2 * top - before - after)))


def _merged(frames: Ints) -> Ints:
    """Add the (N, K, bins) histograms of frames, each shifted to the median frame's exposure."""
    offsets, total = np.zeros(len(frames), np.int64), np.zeros_like(frames[0])
    for is_repeated in False, True:  # at first, a frame is compared only with those before it
        for place, counts in enumerate(frames):
            total -= is_repeated * np.roll(counts, -offsets[place], 1)
            log_likelihoods = np.log(_likelihoods(total))
            shares = counts / max(int(counts.sum()), 1)
            scores = [(np.roll(shares, -offset, 1) * log_likelihoods).sum() for offset in _OFFSETS]
            offsets[place] = _OFFSETS[np.argmax(scores - _OFFSET_COSTS)]
            total += np.roll(counts, -offsets[place], 1)
    return np.asarray(np.roll(total, round(float(np.median(offsets))), 1))


def _edge_agreement(bands: NirBands) -> tuple[float, Floats32]:
    """Measure how much better than chance the NIR edges run along the red band's edges.

    Returns:
        The mean cosine of twice the angle between both gradients, weighted by their lengths, minus
        that for shifted gradients. It is given for the whole frame, and around each block.
    """
    red, nir = _gradients(bands.image[..., 0]), _gradients(bands.nir)
    if not bands.mask.all():  # the border of the NIR image is no edge of the scene
        covered = cv2.erode(bands.mask.view(np.uint8), np.ones((7, 7), np.uint8))
        nir *= covered[::2, ::2][: nir.shape[1], : nir.shape[2]]
    found = []
    for sign, (x, y) in (1, nir), (-1, np.roll(nir, _CHANCE_SHIFT, (1, 2))):
        along, across = (red[0] * x + red[1] * y) ** 2, (red[0] * y - red[1] * x) ** 2
        lengths = np.sqrt(along + across) + np.float32(1e-12)
        cosines, weights = (
            _block_means(v, _BLOCK // 2) for v in ((along - across) / lengths, lengths)
        )
        window_cosines, window_weights = (
            cv2.blur(v, (_WINDOW_BLOCKS,) * 2) + _FRAME_WEIGHT * v.mean()
            for v in (cosines, weights)
        )
        found.append(
            (sign * cosines.mean() / weights.mean(), sign * window_cosines / window_weights)
        )
    return float(found[0][0] + found[1][0]), found[0][1] + found[1][1]


def _gradients(band: Array) -> Floats32:
    """Compute the (2, H / 2, W / 2) gradients of a band at half its size, with white as 1."""
    half = cv2.pyrDown(np.ascontiguousarray(band))
    scale = 1 / np.iinfo(band.dtype).max
    return np.array([cv2.Sobel(half, cv2.CV_32F, x, 1 - x, scale=scale) for x in (1, 0)])


def _block_means(values: Array, side: int) -> Floats32:
    blocks = [max(1, round(length / side)) for length in values.shape[::-1]]
    return np.asarray(cv2.resize(values, blocks, interpolation=cv2.INTER_AREA), np.float32)


def _near_blinded_blocks(saturated: Bools) -> Bools:
    blinded = _block_means(saturated * np.uint8(255), _BLOCK) > 255 * _BLINDED_SHARE
    return _by_pixel(cv2.dilate(blinded.view(np.uint8), np.ones((3, 3))) > 0, saturated.shape)


def _by_pixel(blocks: Bools, shape: tuple[int, ...]) -> Bools:
    pixels = cv2.resize(blocks.view(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST)
    return np.asarray(pixels).view(bool)
