"""Building blocks that both networks share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_FEWEST_VALUES = 8


class BatchNorm(nn.BatchNorm2d):
    """Uses its running statistics where a batch is too small to give any, as on a pooled map."""

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() >= _FEWEST_VALUES * self.num_features:
            return super().forward(input)
        return functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class ConvUnit(nn.Module):
    """Convolution, batch norm and ReLU, which inference fuses into one operation."""

    def __init__(
        self, inputs: int, outputs: int, size: int = 1, dilation: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        padding = dilation * (size // 2)
        self.conv = nn.Conv2d(inputs, outputs, size, 1, padding, dilation, groups, bias=False)
        self.norm = BatchNorm(outputs)

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(self.norm(self.conv(features)), inplace=True)


def conv3x3(inputs: int, outputs: int, dilation: int = 1, separable: bool = False) -> nn.Module:
    if not separable:
        return ConvUnit(inputs, outputs, 3, dilation)
    return nn.Sequential(ConvUnit(inputs, inputs, 3, dilation, inputs), ConvUnit(inputs, outputs))


def pooled(inputs: int, outputs: int, bins: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(bins), ConvUnit(inputs, outputs))


def resize(features: Tensor, size: Sequence[int]) -> Tensor:
    """(N, C, H, W) brought to `size`, which is height and width, bilinearly."""
    if tuple(features.shape[-2:]) == tuple(size):
        return features
    resized: Tensor = functional.interpolate(features, tuple(size), mode="bilinear")
    return resized


def resize_by_matrices(features: Tensor, size: Sequence[int]) -> Tensor:
    """The same as two products. On a GPU, `resize`'s gradient took a third of PSPNet's step."""
    if tuple(features.shape[-2:]) == tuple(size):
        return features
    with torch.autocast(features.device.type, enabled=False):
        identities = (torch.eye(side, device=features.device)[None] for side in features.shape[-2:])
        rows, columns = (
            functional.interpolate(identity, side, mode="linear")[0]
            for identity, side in zip(identities, size, strict=True)
        )
        resized: Tensor = rows.T @ features @ columns
    return resized
