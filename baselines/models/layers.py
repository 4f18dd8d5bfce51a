"""The layers that the built-in models share.

No layer branches on the size of its input in evaluation mode, so one exported graph takes any size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_NORM_VALUES = 8
"""The number of values in each channel that a batch norm needs for batch statistics."""


class BatchNorm(nn.BatchNorm2d):
    """A batch norm that uses its running statistics on very small inputs, such as pooled maps."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise (N, C, H, W) features."""
        if not self.training or input.numel() >= MIN_NORM_VALUES * self.num_features:
            return super().forward(input)
        return functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class ConvUnit(nn.Module):
    """A convolution, a batch norm and a ReLU."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int = 1,
        dilation: int = 1,
        groups: int = 1,
        stride: int = 1,
    ) -> None:
        super().__init__()
        padding = dilation * (size // 2)
        self.conv = nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False)
        self.norm = BatchNorm(outputs)

    def forward(self, features: Tensor) -> Tensor:
        """Apply the three layers to (N, C, H, W) features."""
        return functional.relu(self.norm(self.conv(features)), inplace=True)


def conv3x3(inputs: int, outputs: int, dilation: int = 1, separable: bool = False) -> nn.Module:
    """Build a 3x3 `ConvUnit`, or its depthwise-separable form."""
    if not separable:
        return ConvUnit(inputs, outputs, 3, dilation)
    return nn.Sequential(ConvUnit(inputs, inputs, 3, dilation, inputs), ConvUnit(inputs, outputs))


def pooled(inputs: int, outputs: int, bins: int) -> nn.Module:
    """Build an average pooling to `bins` x `bins` cells, followed by a 1x1 `ConvUnit`."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(bins), ConvUnit(inputs, outputs))


def resize(features: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (N, C, H, W) features bilinearly to `size`, which is a height and a width."""
    if not torch.compiler.is_compiling() and tuple(features.shape[-2:]) == tuple(size):
        return features
    resized: Tensor = functional.interpolate(features, tuple(size), mode="bilinear")
    return resized


def resize_by_matrices(features: Tensor, size: Sequence[int]) -> Tensor:
    """Compute the result of `resize` with two matrix products, whose gradient is faster."""
    if tuple(features.shape[-2:]) == tuple(size):
        return features
    # On a GPU, the gradient of `resize` takes a third of PSPNet's training step.
    with torch.autocast(features.device.type, enabled=False):
        identities = (torch.eye(side, device=features.device)[None] for side in features.shape[-2:])
        rows, columns = (
            functional.interpolate(identity, side, mode="linear")[0]
            for identity, side in zip(identities, size, strict=True)
        )
        resized: Tensor = rows.T @ features @ columns
    return resized
