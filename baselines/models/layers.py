"""The ResNet backbone and the other layers that the built-in models share."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from baselines.recipes import Recipe
from devkit.errors import MAX_WEIGHTS_BYTES, MissingError, reading
from devkit.storage.folder import file_at

MIN_NORM_VALUES = 8
"""The number of values in each channel that a batch norm needs for batch statistics."""
_NORM_EPSILON = 1e-5


class BatchNorm(nn.BatchNorm2d):
    """A batch norm that uses its running statistics on very small inputs, such as pooled maps."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise (N, C, H, W) features."""
        if input.numel() >= MIN_NORM_VALUES * self.num_features:
            return super().forward(input)
        return functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class ConvUnit(nn.Module):
    """A convolution, a batch norm and a ReLU, which inference fuses into one operation."""

    def __init__(
        self, inputs: int, outputs: int, size: int = 1, dilation: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        padding = dilation * (size // 2)
        self.conv = nn.Conv2d(inputs, outputs, size, 1, padding, dilation, groups, bias=False)
        self.norm = BatchNorm(outputs)

    def forward(self, features: Tensor) -> Tensor:
        """Apply the three layers to (N, C, H, W) features, keeping their height and width."""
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
    if tuple(features.shape[-2:]) == tuple(size):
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


class Backbone(nn.Module):
    """One of timm's ResNets, dilated to the recipe's output stride."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        resnet = _resnet(recipe)
        if recipe.pretrained:
            _normalise_filters(resnet)
        first = _with_nir(resnet.conv1) if recipe.nir else resnet.conv1
        self.stem = nn.Sequential(first, resnet.bn1, resnet.act1, resnet.maxpool)
        stages = [resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4]
        self.stages = nn.ModuleList(stages[: recipe.stages])
        self.channels = [int(info["num_chs"]) for info in resnet.feature_info[1:]][: recipe.stages]
        # Random weights must not be frozen, and the stem still has to learn its NIR filters.
        self.frozen_stages = recipe.frozen_stages if recipe.pretrained and not recipe.nir else 0
        for part in self._frozen():
            part.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Compute each stage's features from (N, C, H, W) images. The first are at stride 4."""
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep the frozen stages in evaluation mode."""
        super().train(mode)
        for part in self._frozen():
            part.eval()
        return self

    def _frozen(self) -> list[nn.Module]:
        return [self.stem, *self.stages][: self.frozen_stages]


def _resnet(recipe: Recipe) -> Any:
    name = f"{recipe.backbone}.a1_in1k"
    options: dict[str, Any] = {"output_stride": recipe.output_stride, "num_classes": 0}
    if not recipe.pretrained:
        return timm.create_model(name, **options)
    if recipe.weights:
        file_at(recipe.weights).check_size(MAX_WEIGHTS_BYTES)
        with reading(recipe.weights, f"{recipe.backbone}'s weights"):
            overlay = {"file": str(Path(recipe.weights).expanduser().resolve(strict=True))}
            return timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub's client raises many types of error
        raise MissingError(
            f"The ImageNet weights timm/{name} could not be downloaded ({error}). Fetch them "
            "elsewhere and pass --set weights=FILE, or train without them: --no-pretrained."
        ) from error


@torch.no_grad()
def _normalise_filters(resnet: nn.Module) -> None:
    """Scale each layer's filters to a mean length of one, without changing the output.

    timm's filters are over ten times as long. Batch norm hides that from the output but not from
    the optimiser, so the backbone would hardly learn at the usual learning rates.
    """
    for conv, norm in pairwise(resnet.modules()):
        if isinstance(conv, nn.Conv2d):
            length = conv.weight.flatten(1).square().sum(1).mean().sqrt()
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            conv.weight /= length
            mean /= length
            variance.copy_(((variance + _NORM_EPSILON) / length**2 - _NORM_EPSILON).clamp(min=0))


def _with_nir(rgb: nn.Conv2d) -> nn.Conv2d:
    """Add a NIR channel to the first convolution. It starts as the mean of the RGB filters."""
    conv = nn.Conv2d(4, rgb.out_channels, 7, stride=2, padding=3, bias=False)
    conv.weight.data = torch.cat([rgb.weight, rgb.weight.mean(1, keepdim=True)], 1).detach()
    return conv
