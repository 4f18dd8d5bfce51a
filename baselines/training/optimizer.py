"""The optimiser and its schedule."""

import torch
from torch import nn

from baselines.models import Network
from baselines.recipes import Recipe


def learning_rate(recipe: Recipe, step: int) -> float:
    """The head's rate at a step counted from 0: a linear warm-up, and polynomial decay."""
    warmed = min(1.0, (step + 1) / max(recipe.warmup * recipe.steps, 1))
    return float(recipe.learning_rate * warmed * (1 - step / recipe.steps) ** recipe.decay_power)


def make_optimizer(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    """Biases and norms do not decay. The backbone is a model's `backbone` or `encoder`."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.model.named_parameters():
        if parameter.requires_grad:
            pretrained = recipe.pretrained and name.startswith(("backbone.", "encoder."))
            ratio = recipe.backbone_lr_ratio if pretrained else 1.0
            decay = recipe.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((ratio, decay), []).append(parameter)
    settings = [
        {"params": parameters, "ratio": ratio, "weight_decay": decay}
        for (ratio, decay), parameters in groups.items()
    ]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(settings, betas=(recipe.momentum, 0.999), fused=True)
    return torch.optim.SGD(settings, momentum=recipe.momentum, foreach=True)


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float, steps: int) -> None:
    """Move `average` towards `network`, faster at first so that the random start is forgotten."""
    weight = 1 - min(decay, steps / (steps + 9))
    for old, new in zip(average.state_dict().values(), network.state_dict().values(), strict=True):
        if old.is_floating_point():
            old.lerp_(new, weight)
