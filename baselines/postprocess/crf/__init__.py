"""A fully connected CRF that aligns class probabilities with the edges of a guide image.

Bring a guide to 0..255, the scale on which `theta_beta` is measured.

On a smaller scale all pixels look alike, so the CRF erases small objects. On a larger scale no two
pixels look alike, so the guide has no effect.

Turns what callers pass into what inference needs, or says what is wrong with it.

The dense CRF of Krähenbühl and Koltun (2011), with Potts compatibility.
"""

from numbers import Integral, Real
from pkgutil import resolve_name

import numpy as np
from numpy.typing import ArrayLike

from baselines.postprocess.crf.features import Features
from devkit.arrays import Array, Floats32
from devkit.errors import MAX_PIXELS, RequestError, unknown

Range = tuple[float, float]
_WHITE = 255
_SMALL = 10  # vegetation indices and standardised images stay below it
_LARGE = 2 * _WHITE  # sharpening and noise overshoot 255 by less
_14_BITS = 1 << 14


def on_8_bit_scale(guide: Array, guide_range: Range | None, theta_beta: float) -> Array:
    """Map `guide_range` to 0..255. Without one, the values of the (H, W, C) guide must show it."""
    low, high = guide_range or _evident_range(guide, theta_beta)
    if (low, high) == (0, _WHITE):
        return guide
    return (guide.astype(np.float64) - low) * (_WHITE / (high - low))


def _evident_range(guide: Array, theta_beta: float) -> Range:
    low, high = float(np.nanmin(guide, initial=0)), float(np.nanmax(guide, initial=0))
    found = f"guide has values within {low:.5g}..{high:.5g}"
    # A width far from the usual 13 shows that the caller chose it for the guide's own scale.
    if max(high, -low) > _LARGE and theta_beta <= _WHITE:
        if guide.dtype.kind == "u" and guide.itemsize == 2 and high >= _14_BITS:
            return 0, 65535
        raise _unknown_scale(found, "(0, 4095) for 12 bits or (0, 65535) for 16")
    if theta_beta >= 1:
        if low >= 0 and 0 < high <= 1:
            return 0, 1
        if guide.dtype.kind == "f" and any(small := list(map(_is_small, np.moveaxis(guide, 2, 0)))):
            if max(high, -low) > _SMALL:
                found += f", but its channel {small.index(True)} stays close to 0"
                raise _unknown_scale(found, "(0, 255) if that channel is only dark")
            raise _unknown_scale(found, "(-1, 1) for NDVI or (0, 255) for a dark image")
    return 0, _WHITE


def _is_small(channel: Array) -> bool:
    """Whether a channel has only small values, and not the whole numbers of a dark 8-bit image."""
    # One row is enough to clear almost every channel.
    if any((np.abs(part) > _SMALL).any() for part in (channel[len(channel) // 2], channel)):
        return False
    return bool((channel % 1 > 0).any())


def _unknown_scale(found: str, examples: str) -> RequestError:
    return RequestError(
        f"{found}, and theta_beta is measured on 0..255. Scale each channel to 0..255, or pass "
        f"guide_range, such as {examples}."
    )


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


_BACKENDS = {
    "numba": "baselines.postprocess.crf.mean_field:MeanField",
    "pydensecrf": "baselines.postprocess.crf.reference:ReferenceMeanField",
}
BACKENDS = tuple(_BACKENDS)


class DenseCrf:
    """One guide's kernels, built once for any number of probability maps and weights.

    The arguments are those of `dense_crf`. Only the default back end saves work by this.
    """

    def __init__(
        self,
        guide: ArrayLike,
        theta_alpha: float = 10,
        theta_beta: float = 13,
        theta_gamma: float = 3,
        backend: str = "numba",
        guide_range: Range | None = None,
    ) -> None:
        if backend not in BACKENDS:
            raise RequestError(unknown("CRF back end", backend, BACKENDS))
        theta_beta = checked_width("theta_beta", theta_beta)
        values = checked_guide(guide, guide_range, theta_beta)
        appearance = Features(values, checked_width("theta_alpha", theta_alpha), theta_beta)
        smoothness = Features(values[..., :0], checked_width("theta_gamma", theta_gamma))
        self._size = values.shape[:2]
        self._mean_field = resolve_name(_BACKENDS[backend])((appearance, smoothness))

    def refine(
        self,
        probs: ArrayLike,
        appearance_weight: float = 10,
        smoothness_weight: float = 3,
        iterations: int = 5,
    ) -> Floats32:
        """(K, H, W) probabilities after mean-field inference, from `probs` of that shape."""
        weights = (
            checked_weight("appearance_weight", appearance_weight),
            checked_weight("smoothness_weight", smoothness_weight),
        )
        iterations = checked_iterations(iterations)
        prior = checked_probs(probs, self._size)
        if iterations == 0 or not any(weights):
            return _normalised(prior)
        beliefs: Floats32 = self._mean_field.infer(prior, weights, iterations)
        return beliefs


def dense_crf(
    probs: ArrayLike,
    guide: ArrayLike,
    theta_alpha: float = 10,
    theta_beta: float = 13,
    theta_gamma: float = 3,
    appearance_weight: float = 10,
    smoothness_weight: float = 3,
    iterations: int = 5,
    backend: str = "numba",
    guide_range: Range | None = None,
) -> Floats32:
    """Pull class probabilities towards those of nearby pixels that look alike.

    Each iteration computes `Q = softmax(log probs + sum of weight * D^-1/2 K D^-1/2 Q)` over two
    Gaussian kernels K, with `D = K 1`, starting from `probs`.

    Args:
        probs: (K, H, W), not negative. Each pixel is normalised; one that is all zero has no
            preference and takes its class from its neighbours.
        guide: (H, W) or (H, W, C), with NaN where a channel has no pixel. A pixel that lacks some
            channels is compared, on the rest, with pixels that lack the same ones. One that lacks
            all is left to the smoothness kernel.
        theta_alpha: The appearance kernel's width in pixels.
        theta_beta: Its width in guide values, on a scale of 0..255. Widths under a millionth act
            as a millionth.
        theta_gamma: The smoothness kernel's width in pixels.
        appearance_weight: 0 switches that kernel off.
        smoothness_weight: Likewise.
        iterations: Mean-field updates.
        backend: "numba", whose result does not depend on its thread count (NUMBA_NUM_THREADS), or
            "pydensecrf", which needs the extra of that name.
        guide_range: The guide values that stand for 0 and 255, such as (-1, 1) for NDVI. Guides in
            0..255, in 0..1 or with the full range of uint16 need none.

    Returns:
        (K, H, W) float32 that sums to 1 over K.

    Raises:
        RequestError: If an argument is wrong, or the guide's values do not show its range.
    """
    crf = DenseCrf(guide, theta_alpha, theta_beta, theta_gamma, backend, guide_range)
    return crf.refine(probs, appearance_weight, smoothness_weight, iterations)


def _normalised(probs: Floats32) -> Floats32:
    total = probs.sum(axis=0, dtype=np.float64)
    result = np.full(probs.shape, 1 / len(probs), np.float32)
    np.divide(probs, total, out=result, where=total > 0)
    return result
