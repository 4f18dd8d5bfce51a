"""Looks for the place where an outline fits a picture's edges best."""

from collections.abc import Iterator, Mapping
from itertools import product

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from devkit.arrays import Floats
from tasnir_a2d2.checks.edges import Edges, as_pairs
from tasnir_a2d2.checks.outlines import Outline

_COARSE_SIDE = 160
_REACH = 16  # coarse pixels, so a tenth of the picture
_COARSE_POINTS = 300
_ZOOMS = 1.025 ** np.arange(-4, 5)
_TURNS = np.radians([-4.5, -3, -1.5, 0, 1.5, 3, 4.5])
_REFINED = 3
_ACROSS = np.arange(-3, 3.1, 0.5)


def placements(
    edges: Edges, outline: Outline, suspects: Mapping[str, Floats]
) -> Iterator[tuple[str | None, Floats]]:
    """Promising (N, 2) positions of the outline's points, each with the name of its suspect."""
    for name, points in suspects.items():
        yield name, points
    for points in [outline.points, *_best_similarities(edges, outline)]:
        yield None, _refined(edges, outline, points)


def _best_similarities(edges: Edges, outline: Outline) -> list[Floats]:
    """Every shift of every zoom and turn, tried on a coarser picture with a few of the points."""
    shrink = max(1.0, edges.size.max() / _COARSE_SIDE)
    blurred = cv2.GaussianBlur(as_pairs(edges.field), (0, 0), shrink / 2)
    size = np.ceil(edges.size / shrink).astype(int)
    coarse = cv2.resize(blurred, size.tolist())
    margin, side = 2 * _REACH, 2 * _REACH + 1
    padded = np.pad(coarse, [(margin, margin), (margin, margin), (0, 0)])
    windows = sliding_window_view(padded, (side, side, 2))[:, :, 0]
    few = slice(None, None, len(outline) // _COARSE_POINTS + 1)
    directions = outline.directions[few].astype(np.complex64)
    found = []
    for points in _zoomed_and_turned(outline.points, edges.size / 2):
        cells = (points[few] + 0.5) * size / edges.size
        u, v = np.clip(cells + _REACH, 0, size + margin - 1).astype(int).T
        seen = windows[v, u].reshape(len(u), -1).view(np.complex64)
        scores = (directions.conj() @ seen).real
        down, right = divmod(int(scores.argmax()), side)
        shift = (np.array([right, down]) - _REACH) * edges.size / size
        found.append((float(scores.max()), points + shift))
    return [points for _, points in sorted(found, key=lambda pair: -pair[0])[:_REFINED]]


def _zoomed_and_turned(points: Floats, center: Floats) -> Iterator[Floats]:
    for zoom, turn in product(_ZOOMS, _TURNS):
        cos, sin = zoom * np.cos(turn), zoom * np.sin(turn)
        yield (points - center) @ np.array([[cos, sin], [-sin, cos]]) + center


def _refined(edges: Edges, outline: Outline, points: Floats) -> Floats:
    """Pull each point to the nearest fitting edge, as far as one smooth warp allows."""
    basis = _smooth_motions((outline.points - edges.size / 2) / (edges.size.max() / 2))
    across = np.einsum("nik,ni->nk", basis, outline.normals)
    for leeway in 3.0, 3.0, 2.0, 1.5, 1.0:
        probes = points[:, None] + _ACROSS[:, None] * outline.normals[:, None]
        scores = edges.agreement(probes, outline.directions) * np.exp(
            -((_ACROSS / leeway) ** 2) / 2
        )
        weighted = across.T * scores.max(axis=1).clip(min=0) ** 2
        normal = weighted @ across + 0.05 * np.eye(across.shape[1])
        points = points + basis @ np.linalg.solve(normal, weighted @ _ACROSS[scores.argmax(axis=1)])
    return points


def _smooth_motions(points: Floats) -> Floats:
    """(N, 2, 9): how points in -1..1 move under affine, perspective and radial changes."""
    x, y = points.T
    one, zero, r2 = np.ones_like(x), np.zeros_like(x), x * x + y * y
    along_u = [one, x, y, zero, zero, zero, x * x, x * y, x * r2]
    along_v = [zero, zero, zero, one, x, y, x * y, y * y, y * r2]
    return np.array([along_u, along_v]).transpose(2, 0, 1)
