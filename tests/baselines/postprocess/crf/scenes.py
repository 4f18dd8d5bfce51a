"""Guides with probabilities to refine."""

import numpy as np

from benchmarks.crf import noisy_probs


def blocks(height=24, width=31, classes=4, channels=3):
    """(probs, guide) of a synthetic scene of flat blocks."""
    rng = np.random.default_rng(1)
    rows, columns = np.indices((height, width))
    label = (rows // 11 + columns // 13) % classes
    colours = rng.uniform(20, 235, (classes, channels))
    guide = colours[label] + rng.normal(0, 4, (height, width, channels))
    return noisy_probs(label, classes), guide.round().astype(np.float32)
