"""The interface between a predictor and the library that runs its network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import cv2
import numpy as np

from devkit.arrays import Array, Floats32, UInt8s
from devkit.formats.images import Size

Logits: TypeAlias = Any
"""(K, H, W) float32 values in a backend's own array type, so that they can stay on a GPU."""


def arg_max(scores: Floats32) -> UInt8s:
    """Return the (H, W) class of each pixel's highest of (K, H, W) scores."""
    best = cv2.reduceArgMax(scores.reshape(len(scores), -1), 0)  # NumPy's would copy first
    return np.asarray(best.reshape(scores.shape[1:]), np.uint8)


class Backend(ABC):
    """Base class of the libraries that run a network. Its own methods work on NumPy arrays.

    Attributes:
        network: The library's object for the network.
        device: The device that the network runs on.
        dtype: The type that the network computes in.
        xp: The module whose functions work on this backend's `Logits`: NumPy or torch.
    """

    network: Any
    device: Any
    dtype: Any
    xp: Any = np

    @abstractmethod
    def logits(self, pixels: Array) -> Logits:
        """Compute the logits of (H, W, C) uint8 or uint16 pixels, in one pass at their own size."""

    def for_next_frame(self) -> "Backend":
        """Return the backend that should run the next frame. It computes the same function."""
        return self

    def resized(self, logits: Logits, size: Size) -> Logits:
        """Resize logits bilinearly to a width and a height."""
        if logits.shape[:0:-1] == size:
            return logits
        result = np.empty((len(logits), *size[::-1]), np.float32)
        for plane, target in zip(logits, result, strict=True):
            cv2.resize(plane, size, target, interpolation=cv2.INTER_LINEAR)
        return result

    def as_numpy(self, logits: Logits) -> Floats32:
        """Return the values as a contiguous NumPy array."""
        return np.ascontiguousarray(logits)

    def best_class(self, logits: Logits) -> UInt8s:
        """Return the (H, W) index of each pixel's largest logit."""
        return arg_max(logits)

    def read_ahead(
        self, read: Callable[[int], tuple[Array, ...]], count: int, workers: int | None
    ) -> Iterator[tuple[Array, ...]]:
        """Yield `read(0)` to `read(count - 1)`. A backend may read ahead in `workers` processes."""
        return map(read, range(count))

    def softmax(self, logits: Logits) -> Logits:
        """Convert logits into probabilities that sum to 1 over the classes."""
        values = self.xp.exp(logits - self.xp.amax(logits, 0))
        values /= values.sum(0)
        return values
