"""Local temperature scaling (Ding et al., 2021), as a correction to one global temperature.

The network is the published tree of nine convolutions, in which four gates blend five leaves. The
nine run as two convolutions, one on the logits and one on the image. It is small enough for NumPy,
so its gradient is written out, and neither fitting nor applying it needs torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from baselines.postprocess.kernels import DILATION, KERNEL_SIDE, convolve, four_largest, in_parts
from baselines.postprocess.pipeline import Architecture, Temperature
from devkit.arrays import Array, Floats32, UInt8s

MARGIN = KERNEL_SIDE // 2 * DILATION
"""The pixels that the convolutions lose on each side."""
MIN_TEMPERATURE = 0.05
_TOP_CLASSES = 4  # the `ranked` network sees this many of each pixel's highest log-probabilities
_MAX_NLL = 8.0  # and it sees all probabilities below e**-8 as equal
_MAX_LOG_FACTOR = 2.0  # and its temperature stays within a factor of e**2 of the global one
_STRIP_ROWS = 48  # the values of so many rows stay in the cache
_LAYERS = "on_logits", "on_image"

Weights = Mapping[str, Floats32]


@dataclass(frozen=True, eq=False)
class TemperatureNetwork:
    """The global temperature, and the network that predicts a temperature for each pixel."""

    architecture: Architecture
    """`published` sees every class's logit. `ranked` sees the highest log-probabilities, sorted."""
    overall: float
    """The global temperature."""
    weights: Weights
    """The `.weight` and `.bias` of `on_logits` (four leaves, then four gates) and `on_image`."""

    @classmethod
    def initial(cls, classes: int, architecture: Architecture, overall: float) -> Self:
        """Make a network that gives the global temperature everywhere."""
        inputs = classes if architecture == "published" else min(classes, _TOP_CLASSES)
        weights: dict[str, Floats32] = {}
        for layer, shape in zip(_LAYERS, ((8, inputs), (1, 3)), strict=True):
            weights[f"{layer}.weight"] = np.zeros((*shape, KERNEL_SIDE, KERNEL_SIDE), np.float32)
            weights[f"{layer}.bias"] = np.zeros(shape[0], np.float32)
        gates = weights["on_logits.weight"][4:]  # with equal gates, the leaves would stay equal
        gates[:] = np.random.default_rng(0).uniform(-1, 1, gates.shape) / np.sqrt(gates[0].size)
        return cls(architecture, float(np.float32(overall)), weights)

    def temperatures(self, logits: Floats32, image: UInt8s, kind: Temperature) -> Floats32:
        """Compute the (H, W) positive temperatures for (K, H, W) logits and (H, W, 3) RGB."""
        if kind != "local":
            return np.full(logits.shape[1:], self.overall if kind == "global" else 1, np.float32)
        strip = partial(self._strip, logits, image.transpose(2, 0, 1))
        return in_parts(strip, len(image), _STRIP_ROWS)

    def _strip(self, logits: Floats32, image: UInt8s, top: int, bottom: int) -> Floats32:
        rows, width = range(top, bottom), logits.shape[2]
        found = ForwardPass(self, with_margin(logits, rows), with_margin(image, rows))
        return found.temperatures.reshape(len(rows), -1)[:, :width]


def with_margin(planes: Array, rows: range) -> Array:
    """Cut rows from (C, H, W) planes, with a margin that is mirrored at the image's edges."""
    first, end = max(rows.start - MARGIN, 0), min(rows.stop + MARGIN, planes.shape[1])
    missing = MARGIN - (rows.start - first), MARGIN - (end - rows.stop)
    return np.pad(planes[:, first:end], ((0, 0), missing, (MARGIN, MARGIN)), "reflect")


class ForwardPass:
    """The network's result for (K, R, W) logits and (3, R, W) RGB, which include the margin.

    Attributes:
        temperatures: The flat (R - 8) * W temperatures. The last 8 of each row have no meaning.
    """

    def __init__(self, network: TemperatureNetwork, logits: Floats32, image: UInt8s) -> None:
        self._width = logits.shape[2]
        flat = np.ascontiguousarray(logits).reshape(len(logits), -1)
        is_ranked, weights = network.architecture == "ranked", network.weights
        self._inputs = (
            _ranked_features(flat, network.overall) if is_ranked else flat,
            np.divide(image, 255, dtype=np.float32, order="C").reshape(3, -1) - np.float32(0.5),
        )
        on_logits, on_image = (
            convolve(planes, self._width, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
            for layer, planes in zip(_LAYERS, self._inputs, strict=True)
        )
        self._gates = gates = 0.5 + 0.5 * np.tanh(0.5 * on_logits[4:])  # the sigmoid
        self._steps: list[Floats32] = []  # for each gate, its second input minus its first

        def blend(first: Floats32, second: Floats32) -> Floats32:
            self._steps.append(second - first)
            return np.asarray(first + gates[len(self._steps) - 1] * self._steps[-1])

        root = blend(blend(blend(*on_logits[:2]), blend(*on_logits[2:4])), on_image[0])
        if is_ranked:
            bounded = np.tanh(root / _MAX_LOG_FACTOR)
            self.temperatures: Floats32 = network.overall * np.exp(_MAX_LOG_FACTOR * bounded)
            self._slope = 1 - bounded**2  # of the log-temperature against the root
        else:
            self.temperatures = np.maximum(network.overall + root, MIN_TEMPERATURE)
            self._slope = (self.temperatures > MIN_TEMPERATURE) / self.temperatures

    def gradients(self, by_log_temperature: Floats32) -> Weights:
        """Compute a loss's gradient for each weight, from its gradient for each log-temperature."""
        gates, root = self._gates, by_log_temperature * self._slope
        tree = root * (1 - gates[3])
        left, right = tree * (1 - gates[2]), tree * gates[2]
        leaves = left * (1 - gates[0]), left * gates[0], right * (1 - gates[1]), right * gates[1]
        by_gates = np.array([left, right, tree, root]) * self._steps * gates * (1 - gates)
        by_outputs = np.array([*leaves, *by_gates]), (root * gates[3])[None]
        count, taps = len(root) - 2 * MARGIN, DILATION * np.arange(KERNEL_SIDE)
        found = {}
        for layer, planes, by_output in zip(_LAYERS, self._inputs, by_outputs, strict=True):
            starts = (taps[:, None] * self._width + taps).ravel()
            sums = [by_output[:, :count] @ planes[:, at : at + count].T for at in starts]
            found[f"{layer}.weight"] = np.dstack(sums).reshape(*sums[0].shape, *[KERNEL_SIDE] * 2)
            found[f"{layer}.bias"] = by_output.sum(1)
        return found


def _ranked_features(logits: Floats32, overall: float) -> Floats32:
    """Scale the highest log-probabilities of (K, N) logits to 0..1, sorted by rank."""
    # The network does not learn the classes, since their reliability differs from drive to drive.
    scaled = logits * np.float32(1 / overall)
    ranked = four_largest(scaled)[: len(logits)]
    scaled -= ranked[0]
    ranked -= ranked[0] + np.log(np.exp(scaled, out=scaled).sum(0))
    return np.asarray(np.maximum(ranked, -_MAX_NLL, out=ranked) / _MAX_NLL + 1)


def softmax(logits: Floats32, temperatures: Floats32 | float) -> Floats32:
    """Compute the probabilities of logits whose first axis holds the classes."""
    probs: Floats32 = logits - logits.max(0)
    probs /= temperatures
    np.exp(probs, out=probs)
    probs /= probs.sum(0)
    return probs


def log_softmax(logits: Floats32, temperatures: Floats32) -> Floats32:
    """Compute the log-probabilities of logits whose first axis holds the classes."""
    scaled: Floats32 = (logits - logits.max(0)) / temperatures
    scaled -= np.log(np.exp(scaled).sum(0))
    return scaled
