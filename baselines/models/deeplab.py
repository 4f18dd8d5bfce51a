"""DeepLabV3+ (Chen et al., 2018)."""

import torch
from torch import Tensor, nn

from baselines.models.backbones import build_backbone
from baselines.models.layers import ConvUnit, conv3x3, pooled, resize
from baselines.recipes import Recipe

_DETAIL_CHANNELS = 48


class DeepLabV3Plus(nn.Module):
    """A backbone with ASPP, and a decoder that adds the features at stride 4."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.backbone = build_backbone(recipe, finest_stride=4)
        first, *_, last = self.backbone.channels
        width, decoded = recipe.head_channels or 256, recipe.decoder_channels
        self.pyramid = _AtrousPyramid(last, width, self.backbone.strides[-1], recipe)
        self.detail = ConvUnit(first, _DETAIL_CHANNELS)
        self.decoder = nn.Sequential(
            conv3x3(width + _DETAIL_CHANNELS, decoded, separable=recipe.separable),
            conv3x3(decoded, decoded, separable=recipe.separable),
            nn.Conv2d(decoded, classes, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Compute (N, K, H/4, W/4) logits from (N, C, H, W) images."""
        first, *_, last = self.backbone(images)
        context = resize(self.pyramid(last), first.shape[-2:])
        logits: Tensor = self.decoder(torch.cat([context, self.detail(first)], 1))
        return logits


class _AtrousPyramid(nn.Module):
    """Atrous spatial pyramid pooling (ASPP). The recipe's rates are those at stride 16."""

    def __init__(self, inputs: int, width: int, stride: int, recipe: Recipe) -> None:
        super().__init__()
        rates = [max(rate * 16 // stride, 1) for rate in recipe.atrous_rates]
        atrous = [conv3x3(inputs, width, rate, recipe.separable) for rate in rates]
        self.branches = nn.ModuleList([ConvUnit(inputs, width), *atrous, pooled(inputs, width, 1)])
        self.merge = nn.Sequential(
            ConvUnit(len(self.branches) * width, width), nn.Dropout(recipe.dropout)
        )

    def forward(self, features: Tensor) -> Tensor:
        branches = [resize(branch(features), features.shape[-2:]) for branch in self.branches]
        merged: Tensor = self.merge(torch.cat(branches, 1))
        return merged
