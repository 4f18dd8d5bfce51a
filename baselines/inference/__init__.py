"""Inference: `predictor` runs a trained network on samples, and `fuse` makes it fast."""
