"""Guides with probabilities to refine."""

import cv2
import numpy as np


def noisy_probs(label, classes):
    """What a weak network might give: the labels, blurred, with blotches and grain."""
    rng = np.random.default_rng(0)
    height, width = label.shape
    probs = np.empty((classes, height, width), np.float32)
    for index, plane in enumerate(probs):
        truth = cv2.GaussianBlur((label % classes == index).astype(np.float32), (0, 0), 5)
        blotches = rng.standard_normal((height // 16 + 1, width // 16 + 1), np.float32)
        grain = rng.standard_normal(label.shape, np.float32)
        np.exp(3 * truth + cv2.resize(blotches, (width, height)) + grain / 2, out=plane)
    probs /= probs.sum(axis=0)
    return probs


def blocks(height=24, width=31, classes=4, channels=3):
    """(probs, guide) of a synthetic scene of flat blocks."""
    rng = np.random.default_rng(1)
    rows, columns = np.indices((height, width))
    label = (rows // 11 + columns // 13) % classes
    colours = rng.uniform(20, 235, (classes, channels))
    guide = colours[label] + rng.normal(0, 4, (height, width, channels))
    return noisy_probs(label, classes), guide.round().astype(np.float32)
