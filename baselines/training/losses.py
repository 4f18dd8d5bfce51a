"""Cross-entropy, with optional class weights and a Dice term."""

import numpy as np
import torch
from torch import Tensor, nn

from baselines.recipes import Recipe
from devkit.arrays import Floats
from devkit.taxonomy import IGNORE

_RAREST_SHARE = 1e-3  # bounds the weight of a class that is all but absent


class SegmentationLoss(nn.Module):
    """`shares` is (K,), the part of all training pixels that each class has."""

    weights: Tensor

    def __init__(self, recipe: Recipe, shares: Floats) -> None:
        super().__init__()
        weights = np.maximum(shares, _RAREST_SHARE) ** -recipe.class_balance
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.background = len(shares) - 1 if recipe.background else None
        self.dice_weight = recipe.dice_weight
        self.auxiliary_weight = recipe.auxiliary_weight

    def forward(self, heads: list[Tensor], labels: Tensor) -> Tensor:
        """Logits (N, K, H, W) of the main head and any auxiliary ones, against (N, H, W) ids."""
        if self.background is not None:
            labels = labels.masked_fill(labels == IGNORE, self.background)
        main, *auxiliary = (self._of_head(logits, labels) for logits in heads)
        return main + self.auxiliary_weight * sum(auxiliary)

    def _of_head(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A batch with no labelled pixel gives zero, where torch's mean gives NaN."""
        counted = labels != IGNORE
        ids = labels * counted
        # Class planes, not channels-last: softmax is vectorised over pixels that way.
        log_probs = logits.contiguous().log_softmax(1)
        of_truth = log_probs.gather(1, ids[:, None])[:, 0]
        weights = self.weights[ids] * counted
        loss = -(of_truth * weights).sum() / weights.sum().clamp(min=1)
        if not self.dice_weight:
            return loss
        predicted = torch.einsum(
            "nkp,np->k", log_probs.exp().flatten(2), counted.flatten(1).float()
        )
        return loss + self.dice_weight * _dice(predicted, of_truth.exp() * counted, ids, counted)


def _dice(predicted: Tensor, of_truth: Tensor, ids: Tensor, counted: Tensor) -> Tensor:
    """One minus the soft Dice score, averaged over the classes in the batch."""
    zeros = torch.zeros_like(predicted)
    hits = zeros.scatter_add(0, ids.flatten(), of_truth.flatten())
    labelled = zeros.scatter_add(0, ids.flatten(), counted.flatten().float())
    present = labelled > 0
    misses = 1 - 2 * hits / (predicted + labelled).clamp(min=1)
    return (misses * present).sum() / present.sum().clamp(min=1)
