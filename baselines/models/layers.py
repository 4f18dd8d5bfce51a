"""Building blocks that both networks share.

timm's ResNets, dilated, giving the features of every stage.
"""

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


_EPSILON = 1e-5  # of the batch norms


class Backbone(nn.Module):
    """(N, 3 or 4, H, W) to one feature map a stage; the first is at stride 4."""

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
        # Random weights must not be frozen, and NIR's filters in the stem have yet to be learnt.
        self.frozen_stages = recipe.frozen_stages if recipe.pretrained and not recipe.nir else 0
        for part in self._frozen():
            part.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]

    def train(self, mode: bool = True) -> Self:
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
    except Exception as error:  # the hub's client raises many kinds
        raise MissingError(
            f"The ImageNet weights timm/{name} could not be downloaded ({error}). Fetch them "
            "elsewhere and pass --set weights=FILE, or train without them: --no-pretrained."
        ) from error


@torch.no_grad()
def _normalise_filters(resnet: nn.Module) -> None:
    """Bring each layer's filters to a mean length of one, without changing what it computes.

    timm's are over ten times as long. Batch norm hides that from the output but not from the
    optimiser, so at the usual learning rates the backbone would hardly learn.
    """
    for conv, norm in pairwise(resnet.modules()):
        if isinstance(conv, nn.Conv2d):
            length = conv.weight.flatten(1).square().sum(1).mean().sqrt()
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            conv.weight /= length
            mean /= length
            variance.copy_(((variance + _EPSILON) / length**2 - _EPSILON).clamp(min=0))


def _with_nir(rgb: nn.Conv2d) -> nn.Conv2d:
    """The colour filters stay as they are, and NIR starts with their response to grey."""
    conv = nn.Conv2d(4, rgb.out_channels, 7, stride=2, padding=3, bias=False)
    conv.weight.data = torch.cat([rgb.weight, rgb.weight.mean(1, keepdim=True)], 1).detach()
    return conv
