"""3x3 convolutions with 4/9 of the multiplications, for CPUs, where they take most of the time.

This is Winograd's F(6, 3) down the columns: six output rows come from eight blends of the input
rows, each convolved with a 1x3 filter. Blending whole rows is one small matrix product, and the
1x3 convolutions stay in oneDNN. A dilation of d makes d rows count as one.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from baselines.inference.convolution import Convolution, finish

_ROWS_OUT, _ROWS_IN = 6, 8
_BAND_VALUES = 1 << 20  # of input at a time, so that the blends stay in the cache
_FEWEST_WEIGHTS = 128 * 128 * 9  # below this, blending costs about what it saves


def _evaluation(terms: int) -> Tensor:
    """(8, terms): evaluates a polynomial at seven points and at infinity."""
    points = torch.tensor([1, -1, 2, -2, 0.5, -0.5, 0], dtype=torch.float64)
    return torch.cat([points[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])


_BLEND_INPUT = _evaluation(_ROWS_IN).inverse().T.float().contiguous()
_BLEND_OUTPUT = _evaluation(_ROWS_OUT).T.float().contiguous()


class Winograd:
    """A float32 3x3 convolution of stride 1 that keeps the size of one image's features."""

    def __init__(self, weight: Tensor, bias: Tensor, dilation: int) -> None:
        filters = torch.einsum("br,oirc->boic", _evaluation(3), weight.double()).float()
        biases = [bias, *[None] * (_ROWS_IN - 1)]  # the first blend enters every row once
        self._convolutions = [
            Convolution(row[:, :, None], row_bias, (0, dilation), (1, 1), (1, dilation))
            for row, row_bias in zip(filters, biases, strict=True)
        ]
        self._outputs = len(weight)
        self._dilation = dilation

    @staticmethod
    def pays(weight: Tensor, dilation: int, features: Tensor) -> bool:
        """Not where most of a tile would lie past the last row."""
        images, _, height, _ = features.shape
        blended_rows = math.ceil(height / (_ROWS_OUT * dilation)) * _ROWS_IN * dilation
        direct_rows = 3 * height - 2 * dilation
        return (
            images == 1 and weight.numel() >= _FEWEST_WEIGHTS and blended_rows < 0.7 * direct_rows
        )

    def __call__(self, features: Tensor, relu: bool, shortcut: Tensor | None = None) -> Tensor:
        rows = features[0].permute(1, 2, 0).contiguous()
        height, width, channels = rows.shape
        tile = _ROWS_OUT * self._dilation
        band = tile * max(1, _BAND_VALUES // (tile * width * channels))
        result = rows.new_empty(1, math.ceil(height / tile) * tile, width, self._outputs)
        for top in range(0, height, band):
            sums = result[0, top : top + band]
            first, end = top - self._dilation, top + len(sums) + self._dilation
            self._convolve_band(_rows_or_zeros(rows, first, end), sums)
        return finish(result[:, :height].permute(0, 3, 1, 2), relu, shortcut)

    def _convolve_band(self, rows: Tensor, sums: Tensor) -> None:
        """From (h + 2d, W, C) into (h, W, K)."""
        tiles, (_, width, channels) = len(sums) // (_ROWS_OUT * self._dilation), rows.shape
        grouped = rows.view(tiles * _ROWS_OUT + 2, -1)
        blends = rows.new_empty(_ROWS_IN, tiles, grouped.shape[1])
        for tile in range(tiles):
            torch.mm(_BLEND_INPUT, grouped[tile * _ROWS_OUT :][:_ROWS_IN], out=blends[:, tile])
        images = blends.view(_ROWS_IN, 1, -1, width, channels).permute(0, 1, 4, 2, 3)
        parts = [
            convolve(image, relu=False).permute(0, 2, 3, 1).reshape(tiles, -1)
            for convolve, image in zip(self._convolutions, images, strict=True)
        ]
        for stacked, target in zip(
            torch.stack(parts, 1), sums.view(tiles, _ROWS_OUT, -1), strict=True
        ):
            torch.mm(_BLEND_OUTPUT, stacked, out=target)


def _rows_or_zeros(rows: Tensor, first: int, end: int) -> Tensor:
    above, below = max(-first, 0), max(end - len(rows), 0)
    inside = rows[first + above : end]
    return functional.pad(inside, (0, 0, 0, 0, above, below)) if above or below else inside
