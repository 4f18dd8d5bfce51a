"""Adaptive average pooling for a GPU, where PyTorch's own is slow with channels last."""

import math

import torch
from torch import Tensor, nn


class BinMeans(nn.Module):
    """What `nn.AdaptiveAvgPool2d(bins)` gives, as means over rows and then over columns."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self._bins = bins

    def forward(self, features: Tensor) -> Tensor:
        values = features.permute(0, 2, 3, 1)
        for axis in 1, 2:
            length, bins = values.shape[axis], self._bins
            spans = ((n * length // bins, math.ceil((n + 1) * length / bins)) for n in range(bins))
            means = [values.narrow(axis, start, stop - start).mean(axis) for start, stop in spans]
            values = torch.stack(means, axis)
        return values.permute(0, 3, 1, 2)
