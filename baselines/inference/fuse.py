"""Rewrite a built-in network for inference, as the same function in fewer and larger operations.

Each batch norm is folded into its convolution, which also adds the shortcut and applies the ReLU.
On a CPU, large 3x3 convolutions take most of the time, so they use Winograd's method.
"""

import math
from copy import deepcopy
from functools import cache, cached_property
from typing import Any, cast

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from baselines.models import Network
from baselines.models.layers import Backbone, ConvUnit

_ConvGeometry = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]
"""The padding, stride, dilation and number of groups of a convolution."""
_ROWS_OUT, _ROWS_IN = 6, 8  # the rows of one Winograd tile
_BAND_VALUES = 1 << 20  # input values in one pass, so that their transforms stay in the cache
_MIN_WEIGHTS = 128 * 128 * 9  # below this, Winograd's transforms cost about what they save


def fused(network: Network, dtype: torch.dtype) -> Network:
    """Return a copy of the network that computes in `dtype` and cannot be trained."""
    network = deepcopy(network).eval().requires_grad_(False)
    _rewrite(network, dtype, on_gpu=next(network.parameters()).is_cuda)
    return network


def _rewrite(module: Any, dtype: torch.dtype, on_gpu: bool) -> None:
    """Replace the layers below a module with their fused forms, in place."""
    if isinstance(module, Backbone):
        conv, norm, _, pool = module.stem
        module.stem = nn.Sequential(FusedConv(conv, norm, dtype), pool)
    for name, child in module.named_children():
        if isinstance(child, ConvUnit):
            setattr(module, name, FusedConv(child.conv, child.norm, dtype))
        elif isinstance(child, BasicBlock | Bottleneck):
            setattr(module, name, _FusedBlock(child, dtype))
        elif isinstance(child, nn.Conv2d):  # the classifier, whose logits often tie in 16 bits
            setattr(module, name, FusedConv(child, None, torch.float32, relu=False))
        elif isinstance(child, nn.AdaptiveAvgPool2d) and on_gpu:
            setattr(module, name, BinMeans(cast(int, child.output_size)))
        else:
            _rewrite(child, dtype, on_gpu)


class FusedConv(nn.Module):
    """A convolution with its batch norm, shortcut and ReLU, by the fastest method for its input."""

    def __init__(self, conv: Any, norm: Any, dtype: torch.dtype, relu: bool = True) -> None:
        super().__init__()
        folded = conv if norm is None else fuse_conv_bn_eval(conv, norm)
        self._weight: Tensor = folded.weight.detach().to(dtype)
        self._bias: Tensor = folded.bias.detach().to(dtype)
        self._geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        self._dilation: int = conv.dilation[0]
        self._relu = relu
        plain_3x3 = (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (1, 1), 1)
        self.may_use_winograd: bool = plain_3x3 and dtype == torch.float32 and conv.weight.is_cpu

    def forward(self, features: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Convolve (N, C, H, W) features. A `shortcut` is added, and may be overwritten."""
        if self.may_use_winograd and Winograd.is_faster(self._weight, self._dilation, features):
            return self._winograd(features, self._relu, shortcut)
        return self._direct(features, self._relu, shortcut)

    @cached_property
    def _direct(self) -> "_Convolution":
        return _Convolution(self._weight, self._bias, self._geometry)

    @cached_property
    def _winograd(self) -> "Winograd":
        return Winograd(self._weight, self._bias, self._dilation)


class _FusedBlock(nn.Module):
    """A residual block of fused convolutions. An identity shortcut overwrites the block's input."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()
        pairs = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
        pairs += [(block.conv3, block.bn3)] if isinstance(block, Bottleneck) else []
        *inner, last = (FusedConv(conv, norm, dtype) for conv, norm in pairs)
        self.inner, self.last = nn.Sequential(*inner), last
        self.shortcut: nn.Module = nn.Identity()
        if block.downsample is not None:
            conv, norm = block.downsample
            self.shortcut = FusedConv(conv, norm, dtype, relu=False)

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.last(self.inner(features), self.shortcut(features))
        return result


class BinMeans(nn.Module):
    """A replacement for `nn.AdaptiveAvgPool2d(bins)`, which is slow on a GPU with channels last."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self._bins = bins

    def forward(self, features: Tensor) -> Tensor:
        """Average (N, C, H, W) features over rows and then over columns, to (N, C, bins, bins)."""
        values = features.permute(0, 2, 3, 1)
        for axis in 1, 2:
            length, bins = values.shape[axis], self._bins
            spans = ((n * length // bins, math.ceil((n + 1) * length / bins)) for n in range(bins))
            means = [values.narrow(axis, start, stop - start).mean(axis) for start, stop in spans]
            values = torch.stack(means, axis)
        return values.permute(0, 3, 1, 2)


@cache
def _has_onednn(dtype: torch.dtype) -> bool:
    available: Any = torch.backends.mkldnn.is_available
    return bool(
        available() and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


class _Convolution:
    """A convolution with fixed weights, which are on their device and in their final type.

    oneDNN and cuDNN add the shortcut and apply the ReLU while the sums are still in registers.
    oneDNN also keeps the weights in its own layout between calls.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: _ConvGeometry) -> None:
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias = bias
        self._geometry = geometry

    def __call__(self, features: Tensor, relu: bool, shortcut: Tensor | None = None) -> Tensor:
        """Convolve the features. A `shortcut` is added before the ReLU, and may be overwritten."""
        features = features.to(self.weight.dtype).contiguous(memory_format=torch.channels_last)
        if features.is_cpu and _has_onednn(features.dtype):
            return self._onednn(features, "relu" if relu else "none", shortcut)
        padding, stride, dilation, groups = self._geometry
        rest = self.bias, stride, padding, dilation, groups
        if not (relu and features.is_cuda and torch.version.hip is None):
            return _add_relu(functional.conv2d(features, self.weight, *rest), relu, shortcut)
        if shortcut is None:
            return torch.cudnn_convolution_relu(features, self.weight, *rest)
        return torch.cudnn_convolution_add_relu(features, self.weight, shortcut, 1.0, *rest)

    def _onednn(self, features: Tensor, activation: str, shortcut: Tensor | None) -> Tensor:
        ops = torch.ops.mkldnn
        if not self.weight.is_mkldnn:
            self.weight = ops._reorder_convolution_weight(
                self.weight, *self._geometry, features.shape
            )
        operands = features, self.weight, self.bias, *self._geometry
        if shortcut is None:
            return cast(Tensor, ops._convolution_pointwise(*operands, activation, [], ""))
        add_in_place = ops._convolution_pointwise_.binary
        return cast(Tensor, add_in_place(shortcut, *operands, "add", 1.0, activation, [], ""))


def _add_relu(sums: Tensor, relu: bool, shortcut: Tensor | None) -> Tensor:
    """Add the shortcut and apply the ReLU, in place."""
    sums = sums if shortcut is None else sums.add_(shortcut)
    return sums.relu_() if relu else sums


def _vandermonde(terms: int) -> Tensor:
    """Return the (8, terms) matrix that evaluates a polynomial at seven points and at infinity."""
    points = torch.tensor([1, -1, 2, -2, 0.5, -0.5, 0], dtype=torch.float64)
    return torch.cat([points[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])


_INPUT_TRANSFORM = _vandermonde(_ROWS_IN).inverse().T.float().contiguous()
_OUTPUT_TRANSFORM = _vandermonde(_ROWS_OUT).T.float().contiguous()


class Winograd:
    """A float32 3x3 convolution of stride 1 for one image, with 4/9 of the multiplications.

    This is Winograd's F(6, 3) along the columns. Six output rows come from eight linear
    combinations of the input rows, each convolved with a 1x3 filter. Combining whole rows is one
    small matrix product, and the 1x3 convolutions stay in oneDNN. With a dilation of d, each group
    of d rows is treated as one row.
    """

    def __init__(self, weight: Tensor, bias: Tensor, dilation: int) -> None:
        filters = torch.einsum("br,oirc->boic", _vandermonde(3), weight.double()).float()
        biases = [bias, *[None] * (_ROWS_IN - 1)]  # each output row has the first term once
        self._convolutions = [
            _Convolution(row[:, :, None], row_bias, ((0, dilation), (1, 1), (1, dilation), 1))
            for row, row_bias in zip(filters, biases, strict=True)
        ]
        self._outputs = len(weight)
        self._dilation = dilation

    @staticmethod
    def is_faster(weight: Tensor, dilation: int, features: Tensor) -> bool:
        """Tell whether this method beats the direct convolution for these weights and features."""
        # It is slower where most of a tile would lie below the last row.
        images, _, height, _ = features.shape
        tiled_rows = math.ceil(height / (_ROWS_OUT * dilation)) * _ROWS_IN * dilation
        direct_rows = 3 * height - 2 * dilation
        return images == 1 and weight.numel() >= _MIN_WEIGHTS and tiled_rows < 0.7 * direct_rows

    def __call__(self, features: Tensor, relu: bool, shortcut: Tensor | None = None) -> Tensor:
        """Convolve (1, C, H, W) features into (1, K, H, W), adding `shortcut` before the ReLU."""
        rows = features[0].permute(1, 2, 0).contiguous()
        height, width, channels = rows.shape
        tile = _ROWS_OUT * self._dilation
        band = tile * max(1, _BAND_VALUES // (tile * width * channels))
        result = rows.new_empty(1, math.ceil(height / tile) * tile, width, self._outputs)
        for top in range(0, height, band):
            sums = result[0, top : top + band]
            first, end = top - self._dilation, top + len(sums) + self._dilation
            self._convolve_band(_rows_or_zeros(rows, first, end), sums)
        return _add_relu(result[:, :height].permute(0, 3, 1, 2), relu, shortcut)

    def _convolve_band(self, rows: Tensor, sums: Tensor) -> None:
        """Convolve (h + 2d, W, C) rows into the (h, W, K) `sums`, where d is the dilation."""
        tiles, (_, width, channels) = len(sums) // (_ROWS_OUT * self._dilation), rows.shape
        grouped = rows.view(tiles * _ROWS_OUT + 2, -1)
        mixed = rows.new_empty(_ROWS_IN, tiles, grouped.shape[1])
        for tile in range(tiles):
            torch.mm(_INPUT_TRANSFORM, grouped[tile * _ROWS_OUT :][:_ROWS_IN], out=mixed[:, tile])
        images = mixed.view(_ROWS_IN, 1, -1, width, channels).permute(0, 1, 4, 2, 3)
        parts = [
            convolve(image, relu=False).permute(0, 2, 3, 1).reshape(tiles, -1)
            for convolve, image in zip(self._convolutions, images, strict=True)
        ]
        targets = sums.view(tiles, _ROWS_OUT, -1)
        for stacked, target in zip(torch.stack(parts, 1), targets, strict=True):
            torch.mm(_OUTPUT_TRANSFORM, stacked, out=target)


def _rows_or_zeros(rows: Tensor, first: int, end: int) -> Tensor:
    above, below = max(-first, 0), max(end - len(rows), 0)
    inside = rows[first + above : end]
    return functional.pad(inside, (0, 0, 0, 0, above, below)) if above or below else inside
