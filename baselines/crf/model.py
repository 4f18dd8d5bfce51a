"""The dense CRF of Krähenbühl and Koltun (2011), with Potts compatibility."""

from importlib import import_module

import numpy as np
from numpy.typing import ArrayLike

from baselines.crf import checks
from baselines.crf.features import Features
from baselines.crf.scale import Range
from devkit.arrays import Floats32
from devkit.errors import unknown

_MODULES = {"numba": "baselines.crf.inference", "pydensecrf": "baselines.crf.reference"}
BACKENDS = tuple(_MODULES)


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
            raise unknown("CRF back end", backend, BACKENDS)
        theta_beta = checks.checked_width("theta_beta", theta_beta)
        values = checks.checked_guide(guide, guide_range, theta_beta)
        appearance = Features(values, checks.checked_width("theta_alpha", theta_alpha), theta_beta)
        smoothness = Features(values[..., :0], checks.checked_width("theta_gamma", theta_gamma))
        self._size = values.shape[:2]
        self._mean_field = import_module(_MODULES[backend]).MeanField((appearance, smoothness))

    def refine(
        self,
        probs: ArrayLike,
        appearance_weight: float = 10,
        smoothness_weight: float = 3,
        iterations: int = 5,
    ) -> Floats32:
        """(K, H, W) probabilities after mean-field inference, from `probs` of that shape."""
        weights = (
            checks.checked_weight("appearance_weight", appearance_weight),
            checks.checked_weight("smoothness_weight", smoothness_weight),
        )
        iterations = checks.checked_iterations(iterations)
        prior = checks.checked_probs(probs, self._size)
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
