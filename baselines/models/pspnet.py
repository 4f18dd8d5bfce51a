"""PSPNet (Zhao et al., 2017)."""

import torch
from torch import Tensor, nn

from baselines.models.backbones import build_backbone
from baselines.models.layers import conv3x3, pooled, resize
from baselines.recipes import Recipe

_BINS = (1, 2, 3, 6)


class PSPNet(nn.Module):
    """A backbone with pyramid pooling, and an auxiliary head on its second-last stage."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.backbone = build_backbone(recipe, finest_stride=None)
        *_, earlier, last = self.backbone.channels
        width = recipe.head_channels or 512
        pooled_width = last // len(_BINS)
        self.pyramid = nn.ModuleList(pooled(last, pooled_width, bins) for bins in _BINS)
        self.head = _head(last + len(_BINS) * pooled_width, width, classes, recipe)
        self.auxiliary = (
            _head(earlier, max(width // 2, 1), classes, recipe) if recipe.auxiliary_weight else None
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Compute coarse (N, K, h, w) logits under `out` and, in training, under `aux`."""
        *_, earlier, last = self.backbone(images)
        context = [resize(level(last), last.shape[-2:]) for level in self.pyramid]
        logits = {"out": self.head(torch.cat([last, *context], 1))}
        if self.training and self.auxiliary is not None:
            logits["aux"] = self.auxiliary(earlier)
        return logits


def _head(inputs: int, width: int, classes: int, recipe: Recipe) -> nn.Module:
    return nn.Sequential(
        conv3x3(inputs, width, separable=recipe.separable),
        nn.Dropout2d(recipe.dropout),
        nn.Conv2d(width, classes, 1),
    )
