"""A softmax in base 2 whose loops vectorise, which calls to the C library's exp and log prevent."""

import math

import numpy as np

from baselines.crf.simd import helper
from devkit.arrays import Floats32

_MANTISSA_BITS = 23
_SMALLEST = np.finfo(np.float32).smallest_normal
_ROOT_HALF_BITS = np.float32(0.5**0.5).view(np.int32)
_NEGLIGIBLE = np.float32(-80)  # smaller powers would lead to subnormal numbers, which are slow
# Series, highest power first: log2 of (1 + s) / (1 - s), over s, in s squared; and 2 to the x.
_LOG_SERIES = tuple(np.float32(2 / math.log(2) / n) for n in (7, 5, 3, 1))
_EXP_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


@helper
def _polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total


@helper
def _log2(x: np.float32) -> np.float32:
    bits = np.float32(x if x > _SMALLEST else _SMALLEST).view(np.int32)
    exponent = np.int32(np.int32(bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS)
    mantissa = np.int32(bits - (exponent << _MANTISSA_BITS)).view(np.float32)
    s = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    return np.float32(exponent) + s * _polynomial(_LOG_SERIES, s * s)


@helper
def _exp2(x: np.float32) -> np.float32:
    whole = np.rint(x)
    power = np.int32((np.int32(whole) + 127) << _MANTISSA_BITS).view(np.float32)
    result = power * _polynomial(_EXP_SERIES, x - whole)
    return result if x > _NEGLIGIBLE else np.float32(0)


@helper
def posterior(probs: Floats32, start: int, count: int, planes: Floats32, scratch: Floats32) -> None:
    """Turn messages in `planes` (classes, pixels) into `probs * 2**message`, normalised.

    They belong to the `count` pixels of `probs` (classes, all pixels) from `start` on.
    """
    peak, total = scratch[0], scratch[1]
    for pixel in range(count):
        peak[pixel], total[pixel] = np.log2(_SMALLEST), 0
    for label in range(len(probs)):
        prior, plane = probs[label, start:], planes[label]
        for pixel in range(count):
            logit = plane[pixel] + _log2(prior[pixel])
            plane[pixel] = logit
            peak[pixel] = logit if logit > peak[pixel] else peak[pixel]
    for label in range(len(probs)):
        for pixel in range(count):
            power = _exp2(planes[label, pixel] - peak[pixel])
            planes[label, pixel] = power
            total[pixel] += power
    for label in range(len(probs)):
        for pixel in range(count):
            planes[label, pixel] /= total[pixel]
