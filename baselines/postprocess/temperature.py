"""Local temperature scaling (Ding et al., 2021), as a correction to one global temperature.

A bounded sample of small tiles from the frames, on which temperatures are fitted.

Fit the global and the local temperature by negative log-likelihood.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from baselines.postprocess.nir_fusion import ScoredFrame
from baselines.postprocess.pipeline import Temperature
from devkit.arrays import Array, Floats32, UInt8s
from devkit.core.taxonomy import IGNORE
from devkit.errors import MissingError

MARGIN = 4  # of a 5x5 convolution with dilation 2
_LOG_REACH = 2.0  # a local temperature stays within e**2 of the global one
_RANKS = 4
_FAINTEST = 8.0  # classes less likely than e**-8 all look alike to the network


class TemperatureNetwork(nn.Module):
    """The published tree of nine convolutions, run as two: five leaves, blended by four gates."""

    overall: Tensor

    def __init__(self, classes: int, overall: float = 1) -> None:
        super().__init__()
        self.classes = classes
        self.register_buffer("overall", torch.tensor(overall, dtype=torch.float32))
        self.on_logits = nn.Conv2d(min(classes, _RANKS), 8, 5, dilation=2)
        self.on_image = nn.Conv2d(3, 1, 5, dilation=2)
        with torch.no_grad():  # zero leaves give the global temperature; random gates part them
            for leaves in (
                *self.on_image.parameters(),
                *(p[:4] for p in self.on_logits.parameters()),
            ):
                leaves.zero_()

    def forward(self, logits: Tensor, image: Tensor) -> Tensor:
        """(N, 1, H, W) temperatures, from logits and 0..255 RGB that both include the margin."""
        # By rank, not by class: how far each class can be trusted does not carry to another drive.
        ranked = (logits / self.overall).log_softmax(1).topk(self.on_logits.in_channels, 1).values
        likely = ranked.clamp_(min=-_FAINTEST).div_(_FAINTEST)
        leaves, gates = self.on_logits(likely.add_(1)).contiguous().split(4, dim=1)
        gates = gates.sigmoid()
        pairs = leaves[:, 0::2].lerp(leaves[:, 1::2], gates[:, :2])
        from_logits = pairs[:, :1].lerp(pairs[:, 1:], gates[:, 2:3])
        blend: Tensor = from_logits.lerp(self.on_image(image / 255 - 0.5), gates[:, 3:])
        return self.overall * (_LOG_REACH * (blend / _LOG_REACH).tanh()).exp()

    @torch.no_grad()
    def scaled(self, logits: Floats32, image: UInt8s, temperature: Temperature) -> Tensor:
        """(K, H, W) logits over their temperature, which is positive and so keeps their order."""
        values = torch.tensor(logits)
        if temperature == "local":
            inputs = (with_margin(planes)[None] for planes in (logits, image.transpose(2, 0, 1)))
            return values.div_(self(*inputs)[0])
        return values.div_(self.overall) if temperature == "global" else values


def with_margin(planes: Array) -> Tensor:
    """(C, H, W), mirrored at the edges."""
    return torch.from_numpy(np.pad(planes, ((0, 0), (MARGIN,) * 2, (MARGIN,) * 2), "reflect"))


_SIDE = 24
_MOST_VALUES = 24_000_000  # over all frames


class Tiles(NamedTuple):
    """Logits (N, K, ...) and images (N, 3, ...) with their margin, and labels without."""

    logits: Tensor
    images: Tensor
    labels: Tensor

    @classmethod
    def of(cls, frame: ScoredFrame, frames: int, rng: np.random.Generator) -> Self:
        """One of so many frames' share, at random among its tiles that have a label."""
        labels = _cut(torch.from_numpy(frame.label)[None], _SIDE, IGNORE)[:, :, 0]
        places = (labels != IGNORE).flatten(2).any(2).nonzero()
        side = _SIDE + 2 * MARGIN
        share = max(1, _MOST_VALUES // (frames * (len(frame.logits) + 3) * side**2))
        rows, columns = places[rng.permutation(len(places))[:share]].T
        logits, images = (
            _cut(with_margin(planes), side, 0)[rows, columns]
            for planes in (frame.logits, frame.image.transpose(2, 0, 1))
        )
        return cls(logits, images, labels[rows, columns])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    @property
    def inner_logits(self) -> Tensor:
        return self.logits[..., MARGIN:-MARGIN, MARGIN:-MARGIN]

    def pick(self, which: Tensor) -> Self:
        return type(self)(*(tensor[which] for tensor in self))


def _cut(planes: Tensor, side: int, fill: int) -> Tensor:
    """(rows, columns, C, side, side), filled up past the right and lower edges."""
    below, right = ((side - length) % _SIDE for length in planes.shape[1:])
    filled = functional.pad(planes, (0, right, 0, below), value=fill)
    return filled.unfold(1, side, _SIDE).unfold(2, side, _SIDE).permute(1, 2, 0, 3, 4)


_COLDEST, _HOTTEST = 0.05, 20.0
_MOST_STEPS, _MOST_EPOCHS, _CHECK_EVERY = 500, 30, 25
_BATCH_TILES, _LEARNING_RATE = 32, 0.005


def fit_temperature(frames: Sequence[ScoredFrame]) -> TemperatureNetwork:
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
