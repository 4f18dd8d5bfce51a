"""Fitting of the global and the local temperature, which both minimise the log-loss.

They are fitted on a sample of small tiles, whose size in memory does not depend on the number of
frames.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from baselines.postprocess.frame import LogitFrame
from baselines.postprocess.pipeline import Architecture
from baselines.postprocess.temperature import (
    MARGIN,
    MIN_TEMPERATURE,
    ForwardPass,
    TemperatureNetwork,
    Weights,
    log_softmax,
    softmax,
    with_margin,
)
from devkit.arrays import Array, Floats32, UInt8s
from devkit.core.taxonomy import IGNORE
from devkit.errors import MissingError

_MAX_TEMPERATURE = 20.0
_TILE_SIDE = 24
_MAX_TILE_VALUES = 24_000_000  # of all frames together
_MAX_STEPS, _MAX_EPOCHS, _VALIDATE_EVERY = 500, 30, 25
_BATCH_TILES = 32
_LEARNING_RATES = {"ranked": 0.005, "published": 0.0001}  # raw logits are about 50 times larger
_ADAM_DECAYS = 0.9, 0.999


class Tiles(NamedTuple):
    """N square tiles: their logits and images with the margin, and their labels without it."""

    logits: Floats32
    images: UInt8s
    labels: UInt8s

    @classmethod
    def of(cls, frame: LogitFrame, frames: int, rng: np.random.Generator) -> Self:
        """Draw random labelled tiles from a frame, which gets 1 / `frames` of the memory budget."""
        labels = _cut_tiles(frame.label[None], _TILE_SIDE, IGNORE)[:, :, 0]
        places = np.argwhere((labels != IGNORE).any((2, 3)))
        side = _TILE_SIDE + 2 * MARGIN
        share = max(1, _MAX_TILE_VALUES // (frames * (len(frame.logits) + 3) * side**2))
        rows, columns = places[rng.permutation(len(places))[:share]].T
        logits, images = (
            _cut_tiles(with_margin(planes, range(len(frame.label))), side, 0)[rows, columns]
            for planes in (frame.logits, frame.image.transpose(2, 0, 1))
        )
        return cls(logits, images, labels[rows, columns])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Collect the tiles of several frames."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, which: Array | slice) -> Self:
        """Keep some of the tiles."""
        return type(self)(self.logits[which], self.images[which], self.labels[which])

    def labelled(self) -> tuple[Floats32, UInt8s]:
        """Return the (K, M) logits and the (M,) labels of the labelled pixels."""
        inner = self.logits[..., MARGIN:-MARGIN, MARGIN:-MARGIN].swapaxes(0, 1)
        return inner[:, self.labels != IGNORE], self.labels[self.labels != IGNORE]


def _cut_tiles(planes: Array, side: int, fill: int) -> Array:
    """Cut (C, H, W) planes into (rows, columns, C, side, side) tiles, padded with `fill`."""
    below, right = ((side - length) % _TILE_SIDE for length in planes.shape[1:])
    filled = np.pad(planes, ((0, 0), (0, below), (0, right)), constant_values=fill)
    windows = sliding_window_view(filled, (side, side), (1, 2))
    return np.moveaxis(windows[:, ::_TILE_SIDE, ::_TILE_SIDE], 0, 2)


def fit_temperature(
    frames: Sequence[LogitFrame], architecture: Architecture = "ranked"
) -> TemperatureNetwork:
    """Fit the global and the local temperature. Every fourth frame is held out for validation."""
    rng = np.random.default_rng(0)
    parts = [Tiles.of(frame, len(frames), rng) for frame in frames]
    if not (parts := [tiles for tiles in parts if len(tiles.labels)]):
        raise MissingError("The frames to fit on have no labelled pixel. Try another --fit-split.")
    classes, overall = parts[0].logits.shape[1], _global_temperature(parts)
    held_out = Tiles.joined(parts[1::4] or parts)
    training = Tiles.joined([tiles for place, tiles in enumerate(parts) if place % 4 != 1])
    return _train(TemperatureNetwork.initial(classes, architecture, overall), training, held_out)


def _global_temperature(parts: Sequence[Tiles]) -> float:
    """Find the global temperature by bisection, which works as the loss is convex in 1 / T."""
    gaps = [
        np.ascontiguousarray(logits - np.take_along_axis(logits, labels[None], 0))
        for logits, labels in map(Tiles.labelled, parts)
    ]
    low, high = MIN_TEMPERATURE, _MAX_TEMPERATURE
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        overconfident = sum(float((softmax(part, middle) * part).sum()) for part in gaps) > 0
        low, high = (middle, high) if overconfident else (low, middle)
    return math.sqrt(low * high)


def _train(network: TemperatureNetwork, training: Tiles, held_out: Tiles) -> TemperatureNetwork:
    """Train the local temperature with Adam, and return its best state on the held-out tiles."""
    # The first state equals the global temperature, and stays unless a later one is better.
    count, rng = len(training.labels), np.random.default_rng(0)
    steps = min(_MAX_STEPS, _MAX_EPOCHS * math.ceil(count / _BATCH_TILES))
    moments = {name: np.zeros((2, *value.shape)) for name, value in network.weights.items()}
    lowest, best = _total_loss(network, held_out), network
    for step in range(1, steps + 1):
        batch = training.select(rng.integers(count, size=min(count, _BATCH_TILES)))
        decay = (1 + math.cos(math.pi * (step - 1) / steps)) / 2
        rate = _LEARNING_RATES[network.architecture] * decay
        weights = {
            name: network.weights[name] - rate * _adam_direction(moments[name], gradient, step)
            for name, gradient in BatchLoss(network, batch).gradients().items()
        }
        network = replace(network, weights=weights)
        if (steps - step) % _VALIDATE_EVERY == 0 and (
            loss := _total_loss(network, held_out)
        ) < lowest:
            lowest, best = loss, network
    return best


def _adam_direction(moments: Array, gradient: Floats32, step: int) -> Floats32:
    """Update the two running moments of a gradient in place, and return Adam's step."""
    for power, (moment, decay) in enumerate(zip(moments, _ADAM_DECAYS, strict=True), 1):
        moment += (1 - decay) * (gradient**power - moment)
    mean, square = (m / (1 - decay**step) for m, decay in zip(moments, _ADAM_DECAYS, strict=True))
    return np.asarray(mean / (np.sqrt(square) + 1e-8), np.float32)


def _total_loss(network: TemperatureNetwork, tiles: Tiles) -> float:
    starts = range(0, len(tiles.labels), _BATCH_TILES)
    return sum(
        BatchLoss(network, tiles.select(slice(at, at + _BATCH_TILES))).total for at in starts
    )


class BatchLoss:
    """The negative log-likelihood of some tiles, which run side by side as one image.

    Attributes:
        total: The sum over the labelled pixels, in nats.
    """

    def __init__(self, network: TemperatureNetwork, tiles: Tiles) -> None:
        logits, images = np.concatenate(tiles.logits, 2), np.concatenate(tiles.images, 2)
        self._forward = ForwardPass(network, logits, images)
        filled = np.pad(tiles.labels, ((0, 0), (0, 0), (0, 2 * MARGIN)), constant_values=IGNORE)
        labels = np.concatenate(filled, 1).ravel()
        inner = logits.reshape(len(logits), -1)[:, MARGIN * (logits.shape[2] + 1) :]
        self._log_probs = log_softmax(inner[:, : len(labels)], self._forward.temperatures)
        self._counted = labels != IGNORE
        self._of_label = np.take_along_axis(self._log_probs, (labels * self._counted)[None], 0)[0]
        self.total = -float(self._of_label[self._counted].sum(dtype=np.float64))

    def gradients(self) -> Weights:
        """Compute the gradient of `total` for each of the network's weights."""
        expected = (np.exp(self._log_probs) * self._log_probs).sum(0)
        return self._forward.gradients((self._of_label - expected) * self._counted)
