"""Mean-field inference through pydensecrf, as a reference for the Numba back end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from baselines.postprocess.crf.features import Features
from devkit.arrays import Bools, Floats32
from devkit.errors import RequestError, needs_extra

with needs_extra("pydensecrf"):
    from pydensecrf.densecrf import DenseCRF


class ReferenceMeanField:
    """The pydensecrf back end. Each call rebuilds the lattices, which it ties to their weights."""

    def __init__(self, kernels: Sequence[Features]) -> None:
        self._kernels = kernels

    def infer(self, probs: Floats32, weights: Sequence[float], iterations: int) -> Floats32:
        """Compute the (K, H, W) beliefs from `probs` of that shape, with one weight per kernel."""
        unary = -np.log(np.maximum(probs, np.finfo(np.float32).tiny)).reshape(len(probs), -1)
        terms = list(zip(self._kernels, weights, strict=True))
        unguided = self._kernels[0].unguided
        if unguided is None:
            beliefs = _model(unary, terms).inference(iterations)
        else:
            models = _model(unary, terms), _model(unary, terms[1:])
            beliefs = _infer_partly_guided(*models, unguided, iterations)
        return np.array(beliefs, np.float32, order="C").reshape(probs.shape)


def _model(unary: Floats32, terms: Sequence[tuple[Features, float]]) -> Any:
    model = DenseCRF(unary.shape[1], unary.shape[0])
    model.setUnaryEnergy(unary)
    for kernel, weight in terms:
        if weight:
            model.addPairwiseEnergy(_features(kernel), compat=weight)
    return model


def _features(kernel: Features) -> Floats32:
    features = kernel.of_rows(0, len(kernel.guide))
    reach = np.linalg.norm(np.maximum(features.max(axis=1), -features.min(axis=1)))
    if reach * (kernel.dimensions + 1) > np.iinfo(np.int16).max:
        raise RequestError(
            "These widths are too small for pydensecrf, whose 16-bit keys could overflow. "
            "Use larger ones, or the default back end."
        )
    return features.astype(np.float32)


def _infer_partly_guided(full: Any, smooth_only: Any, unguided: Bools, iterations: int) -> Any:
    """Run inference in which the unguided pixels follow a model without the appearance kernel."""
    # It takes two models, because pydensecrf cannot leave a pixel out of a kernel.
    beliefs, *scratch = full.startInference()
    smoothed, *_ = smooth_only.startInference()
    for _ in range(iterations):
        full.stepInference(beliefs, *scratch)
        smooth_only.stepInference(smoothed, *scratch)
        merged = np.where(unguided, smoothed, beliefs)
        np.asarray(beliefs)[:] = np.asarray(smoothed)[:] = merged
    return beliefs
