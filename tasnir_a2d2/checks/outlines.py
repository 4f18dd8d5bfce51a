"""Where a picture should have edges, going by its label or by another picture."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from devkit.arrays import Array, Bools, Floats, UInt8s
from devkit.taxonomy import IGNORE
from tasnir_a2d2.checks.edges import Edges

_MOST_POINTS = 1500
_RIM = 4
_OFFSETS = (np.arange(-2, 3) + 1j * np.arange(-2, 3)[:, None]).ravel()
_PATCH_GRADIENT = (_OFFSETS * np.exp(-(np.abs(_OFFSETS) ** 2) / 4)).astype(np.complex64)


@dataclass(frozen=True, eq=False)
class Outline:
    points: Floats
    """(N, 2) u and v in shrunk pixels."""
    directions: Array
    """(N,) of length 1."""

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def normals(self) -> Floats:
        normals = np.sqrt(self.directions)
        return np.column_stack([normals.real, normals.imag])


def label_borders(label: UInt8s, step: int) -> Outline:
    """Points on the borders between classes. The rim of what is ignored need not be an edge."""
    small = np.ascontiguousarray(label[step // 2 :: step, step // 2 :: step])
    if min(small.shape) <= 2 * _RIM:
        return Outline(np.empty((0, 2)), np.empty(0, np.complex64))
    inner = small[_RIM:-_RIM, _RIM:-_RIM]
    right = inner != small[_RIM:-_RIM, _RIM + 1 : 1 - _RIM]
    below = inner != small[_RIM + 1 : 1 - _RIM, _RIM:-_RIM]
    found = np.flatnonzero(right | below)
    v, u = np.divmod(found[:: len(found) // _MOST_POINTS + 1], inner.shape[1])
    patches = sliding_window_view(small, (5, 5))[v + _RIM - 2, u + _RIM - 2].reshape(-1, 25)
    normals = (patches == patches[:, 12:13]) @ _PATCH_GRADIENT
    kept = (np.abs(normals) > 1) & (patches != IGNORE).all(axis=1)
    between = np.column_stack([right[v, u], below[v, u]]) / 2
    points = np.column_stack([u, v]) + _RIM + between + (step > 1) * 0.5 / step
    return Outline(points[kept], (normals[kept] / np.abs(normals[kept])) ** 2)


def strongest_edges(edges: Edges, mask: Bools) -> Outline:
    """The clearest edge of each small cell, away from the rim of `mask`."""
    height, width = edges.field.shape
    inside = cv2.resize(mask.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST)
    inside = cv2.erode(inside, np.ones((2 * _RIM + 1,) * 2, np.uint8), borderValue=(0,))
    strength = np.abs(edges.field) * inside
    side = max(2, round((height * width / _MOST_POINTS) ** 0.5))
    cells = sliding_window_view(np.pad(strength, (0, side)), (side, side))[::side, ::side]
    flat = cells.reshape(*cells.shape[:2], -1)
    rows, columns = np.nonzero(flat.max(axis=2) > 0.4)
    down, right = np.divmod(flat[rows, columns].argmax(axis=1), side)
    v, u = rows * side + down, columns * side + right
    return Outline(np.column_stack([u, v]).astype(np.float64), edges.field[v, u] / strength[v, u])


def character(edges: Edges) -> Literal["clear", "streaked", "vague"]:
    """Motion leaves edges of one direction, blur leaves few, and noise makes only short ones."""
    own = strongest_edges(edges, np.ones(edges.field.shape, bool))
    if abs(own.directions.sum()) > 0.4 * len(own):
        return "streaked"
    if len(own) < _MOST_POINTS / 2:
        return "vague"
    further_along = own.points + own.normals[:, ::-1] * (-4, 4)
    return "clear" if edges.agreement(further_along, own.directions).mean() > 0.06 else "vague"
