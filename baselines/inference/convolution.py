"""A convolution with its batch norm folded in and its ReLU fused on."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, ...]


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    available: Any = torch.backends.mkldnn.is_available
    return bool(
        available() and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


class Convolution:
    """Weights that no longer change, on the device and in the type that they compute in.

    oneDNN and cuDNN add the shortcut and apply the ReLU while the sums are still in registers.
    oneDNN also keeps the weights in its own layout between calls.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        padding: Pair,
        stride: Pair,
        dilation: Pair,
        groups: int = 1,
    ) -> None:
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias = bias
        self._layout = padding, stride, dilation, groups

    def __call__(self, features: Tensor, relu: bool, shortcut: Tensor | None = None) -> Tensor:
        """A `shortcut` is added before the ReLU, and may be overwritten with the result."""
        features = features.to(self.weight.dtype).contiguous(memory_format=torch.channels_last)
        if features.is_cpu and has_onednn(features.dtype):
            return self._onednn(features, "relu" if relu else "none", shortcut)
        padding, stride, dilation, groups = self._layout
        rest = self.bias, stride, padding, dilation, groups
        if not (relu and features.is_cuda and torch.version.hip is None):
            return finish(functional.conv2d(features, self.weight, *rest), relu, shortcut)
        if shortcut is None:
            return torch.cudnn_convolution_relu(features, self.weight, *rest)
        return torch.cudnn_convolution_add_relu(features, self.weight, shortcut, 1.0, *rest)

    def _onednn(self, features: Tensor, activation: str, shortcut: Tensor | None) -> Tensor:
        ops = torch.ops.mkldnn
        if not self.weight.is_mkldnn:
            self.weight = ops._reorder_convolution_weight(
                self.weight, *self._layout, features.shape
            )
        operands = features, self.weight, self.bias, *self._layout
        result: Tensor = (
            ops._convolution_pointwise(*operands, activation, [], "")
            if shortcut is None
            else ops._convolution_pointwise_.binary(
                shortcut, *operands, "add", 1.0, activation, [], ""
            )
        )
        return result


def finish(sums: Tensor, relu: bool, shortcut: Tensor | None) -> Tensor:
    """Add the shortcut and apply the ReLU, in place."""
    sums = sums if shortcut is None else sums.add_(shortcut)
    return sums.relu_() if relu else sums
