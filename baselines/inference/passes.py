"""The passes of a network over one frame: sliding windows, flips and scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Integral

import numpy as np

from baselines.inference.backend import Backend, Logits
from devkit.arrays import Array
from devkit.errors import RequestError
from devkit.formats.images import Size
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window

_LARGE_WINDOW = 2048, 2048  # a frame with more pixels than this is not run whole by default
_MIN_WINDOW_SIDE = 32
_MAX_WINDOW_PIXELS = 25_000_000  # an A2D2 image has 2.3 million
_MAX_LOGITS = 1_500_000_000  # 6 GB
_WINDOW_STEP = 2 / 3  # of a window's side, as in the PSPNet and MMSegmentation code
_SCALE_RANGE = 0.1, 4
_SMALLEST_PROBABILITY = 1e-30  # keeps the logarithm finite


@dataclass(frozen=True)
class Passes:
    """The windows, flips and scales that a frame is run in. `load_run` describes the fields."""

    window: Size | None = None
    flip: bool = False
    scales: Sequence[float] = (1.0,)

    def __post_init__(self) -> None:
        if self.window is not None and not _is_window(self.window):
            raise RequestError(
                f"A window is a width and a height of at least {_MIN_WINDOW_SIDE} pixels, with at "
                f"most {_MAX_WINDOW_PIXELS:,} pixels in all, not {self.window}."
            )
        lowest, highest = _SCALE_RANGE
        factors = np.ravel(self.scales).tolist()
        if not factors or not all(
            isinstance(f, int | float) and lowest <= f <= highest for f in factors
        ):
            raise RequestError(f"Scales are numbers from {lowest} to {highest}, not {self.scales}.")
        # Equal requests must be equal values, since a resumed job compares them.
        object.__setattr__(self, "scales", tuple(sorted({*map(float, factors)})))
        object.__setattr__(self, "window", self.window and tuple(map(int, self.window)))

    def require_fit(self, input_size: Size, size: Size, classes: int) -> None:
        """Raise `RequestError` if the logits of a frame would need too much memory."""
        pixels = max(math.prod(size), round(math.prod(input_size) * max(self.scales) ** 2))
        if pixels * classes > _MAX_LOGITS:
            raise RequestError(
                f"The image has {pixels:,} pixels, but a network with {classes} classes takes at "
                f"most {_MAX_LOGITS // classes:,}. Shrink it with --size."
            )

    def logits(self, backend: Backend, pixels: Array, size: Size) -> Logits:
        """Run a network on a frame.

        Args:
            backend: The network.
            pixels: The (h, w, C) frame, at the scale that the network was trained at.
            size: The width and height of the result.

        Returns:
            (K, H, W) logits. With several flips or scales, they are the logarithm of the mean of
            the class probabilities.
        """
        views = list(product(self.scales, (False, True)[: 1 + self.flip]))
        results = (self._view_logits(backend, pixels, size, *view) for view in views)
        if len(views) == 1:
            return next(results)
        total: Logits = sum(map(backend.softmax, results))
        return backend.xp.log(total / len(views) + _SMALLEST_PROBABILITY)

    def windows(self, width: int, height: int) -> list[tuple[slice, slice]]:
        """List the rows and columns of equally large windows that cover an image evenly."""
        is_large = width * height > math.prod(_LARGE_WINDOW)
        across, down = self.window or (_LARGE_WINDOW if is_large else (width, height))
        return list(product(_spans(height, down), _spans(width, across)))

    def _view_logits(
        self, backend: Backend, pixels: Array, size: Size, scale: float, flip: bool
    ) -> Logits:
        if scale != 1:
            whole = Window(*pixels.shape[1::-1])
            sides = (max(1, round(side * scale)) for side in (whole.width, whole.height))
            pixels = Warp(whole.resized(*sides)).bilinear(pixels)
        logits = self._blended(backend, pixels[:, ::-1] if flip else pixels)
        return backend.resized(backend.xp.flip(logits, (2,)) if flip else logits, size)

    def _blended(self, backend: Backend, pixels: Array) -> Logits:
        """Average the logits of all windows. A window counts less near its edges, so none shows."""
        height, width, _ = pixels.shape
        if len(windows := self.windows(width, height)) == 1:
            return backend.logits(pixels)
        weights = np.outer(*(_ramp(span.stop - span.start) for span in windows[0]))
        sums = np.zeros((height, width), np.float32)
        for window in windows:
            sums[window] += weights
        xp, total = backend.xp, None
        for rows, columns in windows:
            logits = backend.logits(pixels[rows, columns])
            place = {"dtype": xp.float32, "device": logits.device}
            if total is None:
                total = xp.zeros((len(logits), height, width), **place)
            total[:, rows, columns] += logits * xp.asarray(weights / sums[rows, columns], **place)
        return total


def _is_window(window: object) -> bool:
    sides = np.ravel(np.asarray(window, object)).tolist()
    whole = all(isinstance(side, Integral) and int(side) >= _MIN_WINDOW_SIDE for side in sides)
    return whole and len(sides) == 2 and math.prod(sides) <= _MAX_WINDOW_PIXELS


def _spans(length: int, side: int) -> list[slice]:
    side = min(side, length)
    count = math.ceil((length - side) / (side * _WINDOW_STEP)) + 1
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    return [slice(start, start + side) for start in starts]


def _ramp(length: int) -> Array:
    """Return each position's distance from the nearer end, counted from 1."""
    rising = np.arange(1, length + 1, dtype=np.float32)
    return np.asarray(np.minimum(rising, rising[::-1]))
