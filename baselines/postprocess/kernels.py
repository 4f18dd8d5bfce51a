"""The loops of temperature scaling and fusion that NumPy cannot do in one pass, compiled by Numba.

Images are flat here, with one row of pixels after the other. Each loop takes a chunk of pixels
that stays in the cache, and its innermost part runs over these pixels, so that it is vectorised.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numpy as np
from numba import config, njit

from devkit.arrays import Array, Floats32, UInt8s
from devkit.compiling import cached

KERNEL_SIDE, DILATION = 5, 2
_CHUNK = 1000  # pixels
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _compiled(function: _Function) -> _Function:
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nnan", "nsz"}}
    return cached(cast(_Function, njit(function, **options)))


@_compiled
def convolve(planes: Floats32, width: int, weights: Floats32, biases: Floats32) -> Floats32:
    """Apply (O, C, 5, 5) weights with dilation 2 to (C, rows * width) planes.

    Returns:
        (O, (rows - 8) * width) values. The last 8 of each row have no meaning.
    """
    reach = (KERNEL_SIDE - 1) * DILATION
    out = np.zeros((len(weights), planes.shape[1] - reach * width), np.float32)
    for start in range(0, out.shape[1] - reach, _CHUNK):
        for output in range(len(weights)):
            sums = out[output, start : min(start + _CHUNK, out.shape[1] - reach)]
            sums[:] = biases[output]
            for channel in range(len(planes)):
                for row in range(KERNEL_SIDE):
                    x = planes[channel, start + row * DILATION * width :]
                    w = weights[output, channel, row]
                    a, b, c, d, e = w[0], w[1], w[2], w[3], w[4]
                    for i in range(len(sums)):
                        left = sums[i] + a * x[i] + b * x[i + 2]
                        sums[i] = left + c * x[i + 4] + d * x[i + 6] + e * x[i + 8]
    return out


@_compiled
def four_largest(values: Floats32) -> Floats32:
    """Sort the four largest of each pixel's (K, N) values into (4, N), and fill up with -inf."""
    out = np.full((4, values.shape[1]), -np.inf, np.float32)
    for start in range(0, values.shape[1], _CHUNK):
        a, b, c, d = out[0, start:], out[1, start:], out[2, start:], out[3, start:]
        for k in range(len(values)):
            x = values[k, start : start + _CHUNK]
            for i in range(len(x)):
                value, first, second, third = x[i], a[i], b[i], c[i]
                d[i] = max(d[i], min(third, value))
                c[i] = max(third, min(second, value))
                b[i] = max(second, min(first, value))
                a[i] = max(first, value)
    return out


@_compiled
def best_classes(
    logits: Floats32, temperatures: Floats32, cells: Array, table: Floats32, first: int, end: int
) -> UInt8s:
    """Find the arg-max of (K, N) `logits / temperatures + table[:, cells]` for some pixels."""
    out = np.zeros(end - first, np.uint8)
    for start in range(first, end, _CHUNK):
        best, cell = out[start - first : start - first + _CHUNK], cells[start:]
        scale = np.float32(1) / temperatures[start : start + len(best)]
        highest = np.full(len(best), -np.inf, np.float32)
        for k in range(len(logits)):
            x, terms = logits[k, start:], table[k]
            for i in range(len(best)):
                score = x[i] * scale[i] + terms[cell[i]]
                best[i] = k if score > highest[i] else best[i]
                highest[i] = max(score, highest[i])
    return out


def in_parts(task: Callable[[int, int], Array], count: int, size: int) -> Array:
    """Run `task(first, end)` in threads over parts of `range(count)`, and join the results."""
    firsts = range(0, count, size)
    with ThreadPoolExecutor(config.NUMBA_NUM_THREADS) as threads:
        return np.concatenate(list(threads.map(task, firsts, [*firsts[1:], count])))
