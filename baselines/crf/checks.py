"""Turns what callers pass into what inference needs, or says what is wrong with it."""

from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from baselines.crf.scale import Range, on_8_bit_scale
from devkit.arrays import Array, Floats32
from devkit.errors import RequestError
from devkit.limits import MAX_PIXELS

MAX_CHANNELS = 16  # VIS, NIR and two indices: 6
MAX_GUIDE_VALUE = 1e6
MAX_WEIGHT = 1e9
MAX_ITERATIONS = 10_000


def checked_guide(guide: ArrayLike, guide_range: Range | None, theta_beta: float) -> Array:
    """A copy with shape (H, W, C), on a scale of 0..255."""
    array = _numbers("guide", guide)
    if array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] > MAX_CHANNELS:
        raise RequestError(
            f"guide has shape {array.shape}. Pass (H, W), or (H, W, C) with the channels last "
            f"and at most {MAX_CHANNELS} of them."
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise RequestError(f"guide has shape {array.shape}; the limit is {MAX_PIXELS:,} pixels.")
    array = on_8_bit_scale(np.atleast_3d(array), _checked_range(guide_range), theta_beta)
    extreme = max(float(np.nanmax(array, initial=0)), -float(np.nanmin(array, initial=0)))
    if extreme > MAX_GUIDE_VALUE:
        raise RequestError(
            f"guide holds a value of magnitude {extreme:g}. "
            "Scale it to 0..255, with NaN where there is no pixel."
        )
    return array.copy()


def checked_probs(probs: ArrayLike, size: tuple[int, ...]) -> Floats32:
    """A read-only, C-ordered float32 view or copy, so that one compiled version serves all."""
    array = _numbers("probs", probs)
    if array.shape[1:] != size:
        raise RequestError(
            f"probs has shape {array.shape}, but this guide needs (K, {size[0]}, {size[1]}). "
            "Put the classes first in probs and the channels last in guide."
        )
    with np.errstate(over="ignore"):
        ready: Floats32 = np.require(array, np.float32, ["C", "ALIGNED"]).view()
    ready.flags.writeable = False
    # Negative, infinite and NaN floats all have higher bit patterns, so one pass clears most input.
    if ready.view(np.uint32).max() >= np.float32(np.inf).view(np.uint32):
        _require_probabilities(ready)
    return ready


def _require_probabilities(probs: Floats32) -> None:
    if not np.isfinite(probs).all():
        raise RequestError("probs holds NaN or infinity. Check the network that produced it.")
    if probs.min() < 0:
        raise RequestError("probs holds negative values. If they are logits, apply a softmax.")


def _checked_range(value: Range | None) -> Range | None:
    if value is None:
        return None
    ends = _numbers("guide_range", value).astype(float)
    if ends.shape != (2,) or not (np.isfinite(ends).all() and ends[0] < ends[1]):
        raise RequestError(f"guide_range must be (lowest, highest), such as (0, 1), not {value!r}.")
    return float(ends[0]), float(ends[1])


def checked_width(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < np.inf):
        raise RequestError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def checked_weight(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= MAX_WEIGHT):
        raise RequestError(f"{name} must be a number from 0 to {MAX_WEIGHT:g}, not {value!r}.")
    return float(value)


def checked_iterations(value: object) -> int:
    if not (isinstance(value, Integral) and 0 <= int(value) <= MAX_ITERATIONS):
        raise RequestError(
            f"iterations must be an integer from 0 to {MAX_ITERATIONS:,}, not {value!r}."
        )
    return int(value)


def _numbers(name: str, values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:  # the last: a tensor with gradients
        raise RequestError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "buif":
        raise RequestError(f"{name} must hold real numbers, not {array.dtype}.")
    if array.size == 0:
        raise RequestError(f"{name} is empty: its shape is {array.shape}.")
    return array
