"""A softmax in base 2 whose loops vectorise, which calls to the C library's exp prevent."""

import math

import numpy as np

from baselines.crf.simd import helper
from devkit.arrays import Floats32

_MANTISSA_BITS = 23
_SMALLEST = np.finfo(np.float32).smallest_normal
_ONE_BITS = np.float32(1).view(np.int32)
_NEGLIGIBLE = np.float32(-80)  # smaller powers would lead to subnormal numbers, which are slow
# The series of 2 to the x, highest power first.
_EXP_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


@helper
def _polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total


@helper
def _exponent(x: np.float32) -> np.float32:
    """Biased, so that it is never negative. With `_mantissa`, it saves taking a logarithm."""
    return np.float32(np.int32(_bits(x) >> _MANTISSA_BITS))


@helper
def _mantissa(x: np.float32) -> np.float32:
    return np.int32(_bits(x) & ((1 << _MANTISSA_BITS) - 1) | _ONE_BITS).view(np.float32)


@helper
def _bits(x: np.float32) -> np.int32:
    return np.float32(x if x > _SMALLEST else _SMALLEST).view(np.int32)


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
        peak[pixel], total[pixel] = 0, 0
    for label in range(len(probs)):
        prior, plane = probs[label, start:], planes[label]
        for pixel in range(count):
            logit = plane[pixel] + _exponent(prior[pixel])
            plane[pixel] = logit
            peak[pixel] = logit if logit > peak[pixel] else peak[pixel]
    for label in range(len(probs)):
        prior = probs[label, start:]
        for pixel in range(count):
            power = _mantissa(prior[pixel]) * _exp2(planes[label, pixel] - peak[pixel])
            planes[label, pixel] = power
            total[pixel] += power
    for pixel in range(count):
        total[pixel] = np.float32(1) / total[pixel]
    for label in range(len(probs)):
        for pixel in range(count):
            planes[label, pixel] *= total[pixel]
