"""Depth edges: the returns on the rim of things, as a camera sees an accumulated cloud."""

from dataclasses import dataclass

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats
from devkit.geometry.camera import Camera

_CELL, _WIDEST_HOLE_CELLS = np.radians(0.15), 7
_NEAREST, _FARTHEST = 4.0, 45.0
_BEHIND = 0.8  # the most that an edge's depth may be of its background's


@dataclass(frozen=True, eq=False)
class Silhouette:
    xyz: Floats
    """(N, 3) in the camera's frame."""
    normals: Floats
    """(N, 2) of length 1, in pixels, pointing off the thing."""


def silhouette(camera: Camera, xyz: Floats) -> Silhouette:
    """For a pinhole camera, and points in its frame."""
    xyz = xyz[xyz[:, 0] > 1]
    projection, cell = camera.project(xyz), camera.matrix[0, 0] * _CELL
    xyz, uv = xyz[projection.visible], projection.uv[projection.visible]
    columns, rows = ((uv + 0.5) / cell).astype(np.intp).T
    nearness = (1 / xyz[:, 0]).astype(np.float32)
    sparse = np.zeros((int(camera.height / cell) + 1, int(camera.width / cell) + 1), np.float32)
    np.maximum.at(sparse.ravel(), rows * sparse.shape[1] + columns, nearness)
    # Closing fills the holes between returns, and leaves a thing's rim at its outermost ones.
    dense = cv2.morphologyEx(sparse, cv2.MORPH_CLOSE, _disc(_WIDEST_HOLE_CELLS))
    front = (nearness == sparse[rows, columns]) & (nearness > 0.97 * dense[rows, columns])
    on_rim = cv2.erode(dense, _disc(3))[rows, columns] < _BEHIND * nearness
    kept = np.flatnonzero(front & on_rim & (xyz[:, 0] > _NEAREST) & (xyz[:, 0] < _FARTHEST))
    normals, clarity = _outwards(dense, rows[kept], columns[kept])
    clear = (clarity > 0.7) & _open_beyond(dense, rows[kept], columns[kept], normals)
    return Silhouette(xyz[kept[clear]], normals[clear])


def _open_beyond(dense: Array, rows: Array, columns: Array, normals: Floats) -> Bools:
    """A gap between lidar rings is no edge: there the same surface soon goes on."""
    nearest = cv2.dilate(dense, _disc(_WIDEST_HOLE_CELLS))
    cells = np.column_stack([columns, rows]) + np.array([6, 12, 18])[:, None, None] * normals
    right, down = cells.round().clip(0, np.array(dense.shape[::-1]) - 1).astype(np.intp).T
    return np.asarray(nearest[down, right].max(axis=1) < _BEHIND * dense[rows, columns])


def _outwards(dense: Array, rows: Array, columns: Array) -> tuple[Floats, Floats]:
    """Unit normals, and how clearly the background lies that way: 1 at a straight edge."""
    down, right = np.mgrid[-4:5, -4:5].reshape(2, -1)
    around = np.pad(dense, 4, mode="edge")[rows[:, None] + down + 4, columns[:, None] + right + 4]
    behind = around < _BEHIND * dense[rows, columns][:, None]
    pulls = np.column_stack([right, down]) * np.exp(-(right**2 + down**2) / 10)[:, None]
    directions = behind @ pulls
    lengths = np.linalg.norm(directions, axis=1)
    return directions / np.maximum(lengths, 1e-9)[:, None], lengths / pulls[right > 0, 0].sum()


def _disc(width: int) -> Array:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width, width))
