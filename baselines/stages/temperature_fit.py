"""Fit the global and the local temperature by negative log-likelihood."""

import math
from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baselines.stages.frame import Frame
from baselines.stages.temperature import TemperatureNetwork
from baselines.stages.tiles import Tiles
from devkit.errors import MissingError
from devkit.taxonomy import IGNORE

_COLDEST, _HOTTEST = 0.05, 20.0
_MOST_STEPS, _MOST_EPOCHS, _CHECK_EVERY = 500, 30, 25
_BATCH_TILES, _LEARNING_RATE = 32, 0.005


def fit_temperature(frames: Sequence[Frame]) -> TemperatureNetwork:
    """Every fourth frame is kept aside to pick the local network's best state."""
    rng = np.random.default_rng(0)
    parts = [Tiles.of(frame, len(frames), rng) for frame in frames]
    if not (parts := [tiles for tiles in parts if len(tiles.labels)]):
        raise MissingError("The frames to fit on have no labelled pixel. Try another --fit-split.")
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network = TemperatureNetwork(parts[0].logits.shape[1], _global_temperature(parts))
        aside = Tiles.joined(parts[1::4] or parts)
        learnt = Tiles.joined([tiles for place, tiles in enumerate(parts) if place % 4 != 1])
        return _trained(network, learnt, aside)


def _global_temperature(parts: Sequence[Tiles]) -> float:
    """The loss is convex in 1 / T, so bisect on the sign of its slope."""
    logits = torch.cat([t.inner_logits.movedim(1, 0)[:, t.labels != IGNORE] for t in parts], 1)
    labels = torch.cat([tiles.labels[tiles.labels != IGNORE] for tiles in parts])
    logits -= logits.gather(0, labels[None].long())
    low, high = _COLDEST, _HOTTEST
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        overconfident = (logits / middle).softmax(0).mul_(logits).sum() > 0
        low, high = (middle, high) if overconfident else (low, middle)
    return math.sqrt(low * high)


def _trained(network: TemperatureNetwork, learnt: Tiles, aside: Tiles) -> TemperatureNetwork:
    """The first state is the global temperature, which stays unless a later one beats it."""
    count = len(learnt.labels)
    steps = min(_MOST_STEPS, _MOST_EPOCHS * math.ceil(count / _BATCH_TILES))
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    lowest, best = _checked_loss(network, aside), deepcopy(network)
    for steps_left in reversed(range(steps)):
        optimizer.zero_grad()
        torch.autograd.backward(_loss(network, learnt.pick(torch.randint(count, [_BATCH_TILES]))))
        optimizer.step()
        schedule.step()
        if steps_left % _CHECK_EVERY == 0 and (loss := _checked_loss(network, aside)) < lowest:
            lowest, best = loss, deepcopy(network)
    return best


@torch.no_grad()
def _checked_loss(network: TemperatureNetwork, tiles: Tiles) -> float:
    batches = torch.split(torch.arange(len(tiles.labels)), _BATCH_TILES)
    return sum(_loss(network, tiles.pick(batch)).item() for batch in batches)


def _loss(network: TemperatureNetwork, tiles: Tiles) -> Tensor:
    scaled = tiles.inner_logits / network(tiles.logits, tiles.images)
    labels = tiles.labels.long()
    return functional.cross_entropy(scaled, labels, ignore_index=IGNORE, reduction="sum")
