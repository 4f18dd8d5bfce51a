"""Local temperature scaling (Ding et al., 2021), as a correction to one global temperature.

Both temperatures minimise the negative log-likelihood. They are fitted on a sample of small tiles,
whose size in memory does not depend on the number of frames.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from baselines.postprocess.pipeline import Temperature
from devkit.arrays import Array, Floats32, UInt8s
from devkit.core.taxonomy import IGNORE
from devkit.errors import MissingError

if TYPE_CHECKING:
    from baselines.postprocess.stages import LogitFrame

_MARGIN = 4  # the pixels that a 5x5 convolution with dilation 2 loses on each side
_TOP_CLASSES = 4  # the network sees this many of each pixel's highest log-probabilities
_MAX_NLL = 8.0  # and it sees all probabilities below e**-8 as equal
_MAX_LOG_FACTOR = 2.0  # a local temperature stays within a factor of e**2 of the global one
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.05, 20.0  # the range of the global temperature

_TILE_SIDE = 24
_MAX_TILE_VALUES = 24_000_000  # of all frames together
_MAX_STEPS, _MAX_EPOCHS, _VALIDATE_EVERY = 500, 30, 25
_BATCH_TILES, _LEARNING_RATE = 32, 0.005


class TemperatureNetwork(nn.Module):
    """The network that predicts a temperature for each pixel.

    It is the published tree of nine convolutions, in which four gates blend five leaves. The nine
    run as two convolutions, one on the logits and one on the image.
    """

    overall: Tensor
    """The global temperature."""

    def __init__(self, classes: int, overall: float = 1) -> None:
        super().__init__()
        self.classes = classes
        self.register_buffer("overall", torch.tensor(overall, dtype=torch.float32))
        self.on_logits = nn.Conv2d(min(classes, _TOP_CLASSES), 8, 5, dilation=2)
        self.on_image = nn.Conv2d(3, 1, 5, dilation=2)
        # Leaves of zero give the global temperature. The gates stay random, to break the symmetry.
        with torch.no_grad():
            on_logits = (parameter[:4] for parameter in self.on_logits.parameters())
            for leaves in (*self.on_image.parameters(), *on_logits):
                leaves.zero_()

    def forward(self, logits: Tensor, image: Tensor) -> Tensor:
        """Predict (N, 1, H, W) temperatures from logits and 0..255 RGB, both with a margin."""
        # The input is sorted by rank, since a class's reliability differs from drive to drive.
        ranked = (logits / self.overall).log_softmax(1).topk(self.on_logits.in_channels, 1).values
        features = ranked.clamp_(min=-_MAX_NLL).div_(_MAX_NLL)
        leaves, gates = self.on_logits(features.add_(1)).contiguous().split(4, dim=1)
        gates = gates.sigmoid()
        pairs = leaves[:, 0::2].lerp(leaves[:, 1::2], gates[:, :2])
        from_logits = pairs[:, :1].lerp(pairs[:, 1:], gates[:, 2:3])
        blend: Tensor = from_logits.lerp(self.on_image(image / 255 - 0.5), gates[:, 3:])
        return self.overall * (_MAX_LOG_FACTOR * (blend / _MAX_LOG_FACTOR).tanh()).exp()

    @torch.no_grad()
    def scaled(self, logits: Floats32, image: UInt8s, temperature: Temperature) -> Tensor:
        """Divide (K, H, W) logits by their temperature, which keeps the order of the classes."""
        values = torch.tensor(logits)
        if temperature == "local":
            inputs = (_with_margin(planes)[None] for planes in (logits, image.transpose(2, 0, 1)))
            return values.div_(self(*inputs)[0])
        return values.div_(self.overall) if temperature == "global" else values


def _with_margin(planes: Array) -> Tensor:
    """Add the margin to (C, H, W) planes, by mirroring them at the edges."""
    return torch.from_numpy(np.pad(planes, ((0, 0), (_MARGIN,) * 2, (_MARGIN,) * 2), "reflect"))


class _Tiles(NamedTuple):
    """N square tiles: their logits and images with the margin, and their labels without it."""

    logits: Tensor
    images: Tensor
    labels: Tensor

    @classmethod
    def of(cls, frame: "LogitFrame", frames: int, rng: np.random.Generator) -> Self:
        """Draw random labelled tiles from a frame, which gets 1 / `frames` of the memory budget."""
        labels = _cut_tiles(torch.from_numpy(frame.label)[None], _TILE_SIDE, IGNORE)[:, :, 0]
        places = (labels != IGNORE).flatten(2).any(2).nonzero()
        side = _TILE_SIDE + 2 * _MARGIN
        share = max(1, _MAX_TILE_VALUES // (frames * (len(frame.logits) + 3) * side**2))
        rows, columns = places[rng.permutation(len(places))[:share]].T
        logits, images = (
            _cut_tiles(_with_margin(planes), side, 0)[rows, columns]
            for planes in (frame.logits, frame.image.transpose(2, 0, 1))
        )
        return cls(logits, images, labels[rows, columns])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    @property
    def inner_logits(self) -> Tensor:
        return self.logits[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]

    def select(self, which: Tensor) -> Self:
        return type(self)(*(tensor[which] for tensor in self))


def _cut_tiles(planes: Tensor, side: int, fill: int) -> Tensor:
    """Cut (C, H, W) planes into (rows, columns, C, side, side) tiles, padded with `fill`."""
    below, right = ((side - length) % _TILE_SIDE for length in planes.shape[1:])
    filled = functional.pad(planes, (0, right, 0, below), value=fill)
    return filled.unfold(1, side, _TILE_SIDE).unfold(2, side, _TILE_SIDE).permute(1, 2, 0, 3, 4)


def fit_temperature(frames: "Sequence[LogitFrame]") -> TemperatureNetwork:
    """Fit the global and the local temperature. Every fourth frame is held out for validation."""
    rng = np.random.default_rng(0)
    parts = [_Tiles.of(frame, len(frames), rng) for frame in frames]
    if not (parts := [tiles for tiles in parts if len(tiles.labels)]):
        raise MissingError("The frames to fit on have no labelled pixel. Try another --fit-split.")
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network = TemperatureNetwork(parts[0].logits.shape[1], _global_temperature(parts))
        held_out = _Tiles.joined(parts[1::4] or parts)
        training = _Tiles.joined([tiles for place, tiles in enumerate(parts) if place % 4 != 1])
        return _train(network, training, held_out)


def _global_temperature(parts: Sequence[_Tiles]) -> float:
    """Find the global temperature by bisection, which works as the loss is convex in 1 / T."""
    logits = torch.cat([t.inner_logits.movedim(1, 0)[:, t.labels != IGNORE] for t in parts], 1)
    labels = torch.cat([tiles.labels[tiles.labels != IGNORE] for tiles in parts])
    logits -= logits.gather(0, labels[None].long())
    low, high = _MIN_TEMPERATURE, _MAX_TEMPERATURE
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        overconfident = (logits / middle).softmax(0).mul_(logits).sum() > 0
        low, high = (middle, high) if overconfident else (low, middle)
    return math.sqrt(low * high)


def _train(network: TemperatureNetwork, training: _Tiles, held_out: _Tiles) -> TemperatureNetwork:
    """Train the local temperature, and return its best state on the held-out tiles."""
    # The first state equals the global temperature, and stays unless a later one is better.
    count = len(training.labels)
    steps = min(_MAX_STEPS, _MAX_EPOCHS * math.ceil(count / _BATCH_TILES))
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    lowest, best = _total_loss(network, held_out), deepcopy(network)
    for steps_left in reversed(range(steps)):
        optimizer.zero_grad()
        batch = training.select(torch.randint(count, [_BATCH_TILES]))
        torch.autograd.backward(_loss(network, batch))
        optimizer.step()
        schedule.step()
        if steps_left % _VALIDATE_EVERY == 0 and (loss := _total_loss(network, held_out)) < lowest:
            lowest, best = loss, deepcopy(network)
    return best


@torch.no_grad()
def _total_loss(network: TemperatureNetwork, tiles: _Tiles) -> float:
    batches = torch.split(torch.arange(len(tiles.labels)), _BATCH_TILES)
    return sum(_loss(network, tiles.select(batch)).item() for batch in batches)


def _loss(network: TemperatureNetwork, tiles: _Tiles) -> Tensor:
    scaled = tiles.inner_logits / network(tiles.logits, tiles.images)
    labels = tiles.labels.long()
    return functional.cross_entropy(scaled, labels, ignore_index=IGNORE, reduction="sum")
