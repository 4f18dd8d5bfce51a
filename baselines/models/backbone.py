"""timm's ResNets, dilated, giving the features of every stage."""

from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from baselines.recipes import Recipe
from devkit.errors import MissingError, reading
from devkit.limits import MAX_WEIGHTS_BYTES
from devkit.storage.folder import file_at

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
