"""A fully connected CRF that aligns class probabilities with the edges of a guide image."""

from baselines.crf.model import BACKENDS, DenseCrf, dense_crf

__all__ = ["BACKENDS", "DenseCrf", "dense_crf"]
