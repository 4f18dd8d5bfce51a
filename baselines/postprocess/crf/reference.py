"""The same inference through pydensecrf."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from baselines.postprocess.crf.features import Features
from devkit.arrays import Bools, Floats32
from devkit.errors import RequestError, needs_extra

with needs_extra("pydensecrf"):
    from pydensecrf.densecrf import DenseCRF


class ReferenceMeanField:
    """Builds its lattices anew for every call, since pydensecrf ties them to their weights."""

    def __init__(self, kernels: Sequence[Features]) -> None:
        self._kernels = kernels

    def infer(self, probs: Floats32, weights: Sequence[float], iterations: int) -> Floats32:
        """(K, H, W) beliefs, from `probs` of that shape."""
        unary = -np.log(np.maximum(probs, np.finfo(np.float32).tiny)).reshape(len(probs), -1)
        terms = list(zip(self._kernels, weights, strict=True))
        blind = self._kernels[0].blind
        if blind is None:
            beliefs = _model(unary, terms).inference(iterations)
        else:
            models = _model(unary, terms), _model(unary, terms[1:])
            beliefs = _infer_partly_blind(*models, blind, iterations)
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


def _infer_partly_blind(full: Any, smooth_only: Any, blind: Bools, iterations: int) -> Any:
    """pydensecrf cannot leave a pixel out of a kernel, so blind ones follow a model without it."""
    beliefs, *scratch = full.startInference()
    unguided, *_ = smooth_only.startInference()
    for _ in range(iterations):
        full.stepInference(beliefs, *scratch)
        smooth_only.stepInference(unguided, *scratch)
        merged = np.where(blind, unguided, beliefs)
        np.asarray(beliefs)[:] = np.asarray(unguided)[:] = merged
    return beliefs
