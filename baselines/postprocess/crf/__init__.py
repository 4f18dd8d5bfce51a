"""The dense CRF of Krähenbühl and Koltun (2011), with Potts compatibility.

It aligns class probabilities with the edges of a guide image. This module checks the arguments, and
`mean_field.py` or `reference.py` runs the inference.

The guide is scaled to 0..255, on which `theta_beta` is measured. On a smaller scale all pixels look
alike, so the CRF erases small objects. On a larger scale no two do, so the guide has no effect.
"""

from numbers import Integral, Real
from pkgutil import resolve_name

import numpy as np
from numpy.typing import ArrayLike

from baselines.postprocess.crf.features import Features
from devkit.arrays import Array, Floats32
from devkit.errors import MAX_PIXELS, RequestError, unknown

Range = tuple[float, float]

_BACKENDS = {  # each is imported on first use
    "numba": "baselines.postprocess.crf.mean_field:MeanField",
    "pydensecrf": "baselines.postprocess.crf.reference:ReferenceMeanField",
}
_MAX_CHANNELS = 16  # RGB, NIR and two indices need 6
_MAX_GUIDE_VALUE = 1e6
_MAX_WEIGHT = 1e9
_MAX_ITERATIONS = 10_000

_WHITE = 255
_SMALL = 10  # vegetation indices and standardised images stay below this value
_LARGE = 2 * _WHITE  # sharpened and noisy 8-bit images stay below this value
_14_BITS = 1 << 14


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
    """Pull each pixel's class probabilities towards those of nearby pixels that look alike.

    Each iteration computes `Q = softmax(log probs + sum of weight * D^-1/2 K D^-1/2 Q)` over two
    Gaussian kernels K, with `D = K 1`, starting from `probs`.

    Args:
        probs: (K, H, W) probabilities that are not negative. Each pixel is normalised. A pixel
            that is all zero takes its class from its neighbours.
        guide: An (H, W) or (H, W, C) image with up to 16 channels, and NaN for a missing value. A
            pixel that lacks some channels is compared, on the others, with pixels that lack the
            same ones. A pixel that lacks all channels gets only the smoothness kernel.
        theta_alpha: The appearance kernel's width in pixels.
        theta_beta: The appearance kernel's width in guide values, on a scale of 0..255. Any width
            below 1e-6 acts as 1e-6.
        theta_gamma: The smoothness kernel's width in pixels.
        appearance_weight: The weight of the appearance kernel. 0 switches it off.
        smoothness_weight: The weight of the smoothness kernel. 0 switches it off.
        iterations: The number of mean-field updates.
        backend: `numba`, whose result does not depend on its number of threads
            (`NUMBA_NUM_THREADS`), or `pydensecrf`, which needs the extra of that name.
        guide_range: The guide values that stand for 0 and 255, such as (-1, 1) for NDVI. It is not
            needed for a guide in 0..255, in 0..1 or with the full range of uint16.

    Returns:
        (K, H, W) float32 probabilities that sum to 1 over K.

    Raises:
        RequestError: An argument is invalid, or the guide's range cannot be told from its values.
        MissingError: The back end `pydensecrf` is not installed.
    """
    crf = DenseCrf(guide, theta_alpha, theta_beta, theta_gamma, backend, guide_range)
    return crf.refine(probs, appearance_weight, smoothness_weight, iterations)


class DenseCrf:
    """A dense CRF for one guide image, which refines any number of probability maps.

    The `numba` back end builds the kernels only once, and reuses them for any weights.

    Args:
        guide: An (H, W) or (H, W, C) image, with NaN for a missing value, as in `dense_crf`.
        theta_alpha: The appearance kernel's width in pixels.
        theta_beta: The appearance kernel's width in guide values, on a scale of 0..255.
        theta_gamma: The smoothness kernel's width in pixels.
        backend: `numba`, or `pydensecrf`, which needs the extra of that name.
        guide_range: The guide values that stand for 0 and 255, such as (-1, 1) for NDVI.

    Raises:
        RequestError: An argument is invalid, or the guide's range cannot be told from its values.
        MissingError: The back end `pydensecrf` is not installed.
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
        if backend not in _BACKENDS:
            raise RequestError(unknown("CRF back end", backend, _BACKENDS))
        theta_beta = _checked_width("theta_beta", theta_beta)
        values = _checked_guide(guide, guide_range, theta_beta)
        appearance = Features(values, _checked_width("theta_alpha", theta_alpha), theta_beta)
        smoothness = Features(values[..., :0], _checked_width("theta_gamma", theta_gamma))
        self._size = values.shape[:2]
        self._mean_field = resolve_name(_BACKENDS[backend])((appearance, smoothness))

    def refine(
        self,
        probs: ArrayLike,
        appearance_weight: float = 10,
        smoothness_weight: float = 3,
        iterations: int = 5,
    ) -> Floats32:
        """Run mean-field inference on one map of class probabilities.

        Args:
            probs: (K, H, W) probabilities that are not negative, in the pixels of the guide.
            appearance_weight: The weight of the appearance kernel. 0 switches it off.
            smoothness_weight: The weight of the smoothness kernel. 0 switches it off.
            iterations: The number of mean-field updates.

        Returns:
            (K, H, W) float32 probabilities that sum to 1 over K.

        Raises:
            RequestError: An argument is invalid, or `probs` has another size than the guide.
        """
        weights = (
            _checked_weight("appearance_weight", appearance_weight),
            _checked_weight("smoothness_weight", smoothness_weight),
        )
        iterations = _checked_iterations(iterations)
        prior = _checked_probs(probs, self._size)
        if iterations == 0 or not any(weights):
            return _normalised(prior)
        beliefs: Floats32 = self._mean_field.infer(prior, weights, iterations)
        return beliefs


def _normalised(probs: Floats32) -> Floats32:
    total = probs.sum(axis=0, dtype=np.float64)
    result = np.full(probs.shape, 1 / len(probs), np.float32)
    np.divide(probs, total, out=result, where=total > 0)
    return result


def _checked_guide(guide: ArrayLike, guide_range: Range | None, theta_beta: float) -> Array:
    """Check a guide, and return an (H, W, C) copy on a scale of 0..255."""
    array = _numeric_array("guide", guide)
    if array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] > _MAX_CHANNELS:
        raise RequestError(
            f"guide has shape {array.shape}. Pass (H, W), or (H, W, C) with the channels last "
            f"and at most {_MAX_CHANNELS} of them."
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise RequestError(f"guide has shape {array.shape}; the limit is {MAX_PIXELS:,} pixels.")
    array = np.atleast_3d(array)
    low, high = _checked_range(guide_range) or _inferred_range(array, theta_beta)
    if (low, high) != (0, _WHITE):
        array = (array.astype(np.float64) - low) * (_WHITE / (high - low))
    extreme = max(float(np.nanmax(array, initial=0)), -float(np.nanmin(array, initial=0)))
    if extreme > _MAX_GUIDE_VALUE:
        raise RequestError(
            f"guide holds a value of magnitude {extreme:g}. "
            "Scale it to 0..255, with NaN where there is no pixel."
        )
    return array.copy()


def _checked_range(value: Range | None) -> Range | None:
    if value is None:
        return None
    ends = _numeric_array("guide_range", value).astype(float)
    if ends.shape != (2,) or not (np.isfinite(ends).all() and ends[0] < ends[1]):
        raise RequestError(f"guide_range must be (lowest, highest), such as (0, 1), not {value!r}.")
    return float(ends[0]), float(ends[1])


def _inferred_range(guide: Array, theta_beta: float) -> Range:
    """Infer the range of an (H, W, C) guide from its values, and raise if it is ambiguous."""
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
    """Test whether a channel has only small values, and is not simply a dark 8-bit image."""
    # The middle row is tried first, because it decides for almost every channel.
    if any((np.abs(part) > _SMALL).any() for part in (channel[len(channel) // 2], channel)):
        return False
    return bool((channel % 1 > 0).any())


def _unknown_scale(found: str, examples: str) -> RequestError:
    return RequestError(
        f"{found}, and theta_beta is measured on 0..255. Scale each channel to 0..255, or pass "
        f"guide_range, such as {examples}."
    )


def _checked_probs(probs: ArrayLike, size: tuple[int, ...]) -> Floats32:
    """Check probabilities, and return them as a read-only, C-ordered float32 view or copy."""
    array = _numeric_array("probs", probs)
    if array.shape[1:] != size:
        raise RequestError(
            f"probs has shape {array.shape}, but this guide needs (K, {size[0]}, {size[1]}). "
            "Put the classes first in probs and the channels last in guide."
        )
    with np.errstate(over="ignore"):
        ready: Floats32 = np.require(array, np.float32, ["C", "ALIGNED"]).view()
    ready.flags.writeable = False  # with a single array type, Numba compiles only once
    # Negative, infinite and NaN floats all have high bit patterns, so one pass finds any of them.
    if ready.view(np.uint32).max() >= np.float32(np.inf).view(np.uint32):
        if not np.isfinite(ready).all():
            raise RequestError("probs holds NaN or infinity. Check the network that produced it.")
        if ready.min() < 0:
            raise RequestError("probs holds negative values. If they are logits, apply a softmax.")
    return ready


def _checked_width(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < np.inf):
        raise RequestError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def _checked_weight(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= _MAX_WEIGHT):
        raise RequestError(f"{name} must be a number from 0 to {_MAX_WEIGHT:g}, not {value!r}.")
    return float(value)


def _checked_iterations(value: object) -> int:
    if not (isinstance(value, Integral) and 0 <= int(value) <= _MAX_ITERATIONS):
        raise RequestError(
            f"iterations must be an integer from 0 to {_MAX_ITERATIONS:,}, not {value!r}."
        )
    return int(value)


def _numeric_array(name: str, values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:  # torch raises the last of these
        raise RequestError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "buif":
        raise RequestError(f"{name} must hold real numbers, not {array.dtype}.")
    if array.size == 0:
        raise RequestError(f"{name} is empty: its shape is {array.shape}.")
    return array
