"""A feature pyramid network (Lin et al., 2017) for segmentation, which keeps thin objects."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from baselines.models.backbones import build_backbone
from baselines.models.layers import ConvUnit, conv3x3, resize
from baselines.recipes import Recipe


class FPN(nn.Module):
    """A decoder that enlarges the coarsest features, and merges each finer level in turn.

    The decoder only corrects the logits of the coarsest level, as in FCN (Long et al., 2015), so
    that a short run need not wait for all its layers to learn.
    """

    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.backbone = build_backbone(recipe, finest_stride=2)
        strides, channels = self.backbone.strides, self.backbone.channels
        self._finer = strides.index(strides[-1])  # all levels from here on have the same size
        top = recipe.head_channels or 256
        self.top = nn.Sequential(
            ConvUnit(sum(channels[self._finer :]), top), nn.Dropout2d(recipe.dropout)
        )
        widths = [
            max(recipe.decoder_channels * min(stride, 8) // 4, 2)
            for stride in strides[: self._finer]
        ]
        self.decoder = nn.ModuleList(
            _Merge(coarse, channels[level], width, recipe.separable, deep=strides[level] > 2)
            for level, (width, coarse) in enumerate(pairwise([*widths, top]))
        )
        self.coarse_classifier = nn.Conv2d(top, classes, 1)
        self.classifier = nn.Conv2d([*widths, top][0], classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Compute (N, K, h, w) logits at the finest level's stride from (N, C, H, W) images."""
        levels = self.backbone(images)
        features = top = self.top(torch.cat(levels[self._finer :], 1))
        for level in reversed(range(self._finer)):
            features = self.decoder[level](features, levels[level])
        coarse = resize(self.coarse_classifier(top), features.shape[-2:])
        logits: Tensor = self.classifier(features) + coarse
        return logits


class _Merge(nn.Module):
    """One step of the decoder, which joins coarse features with those of the next finer level."""

    def __init__(self, coarse: int, fine: int, width: int, separable: bool, deep: bool) -> None:
        super().__init__()
        self.coarse, self.fine = ConvUnit(coarse, width), ConvUnit(fine, width // 2)
        self.mix = nn.Sequential(conv3x3(width + width // 2, width, separable=separable))
        if deep:
            self.mix.append(conv3x3(width, width, separable=separable))

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        enlarged = resize(self.coarse(coarse), fine.shape[-2:])
        merged: Tensor = self.mix(torch.cat([enlarged, self.fine(fine)], 1))
        return merged
