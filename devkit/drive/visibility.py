"""Which points a camera really sees. Lidars look from elsewhere, so they see behind things."""

import cv2
import numpy as np

from devkit.arrays import Bools, Floats
from devkit.geometry.camera import Camera, Projection
from devkit.geometry.cloud import PointCloud

_CELL = np.radians(0.2)
_REACH_CELLS = 12  # a little more than the 2 degrees between a VLP-16's rings
_NEARER_SHARE, _NEARER_METRES = 0.93, 0.3
_IN_LINE_SHARE = 0.75


def seen_by(camera: Camera, cloud: PointCloud) -> Projection:
    """The projection of a cloud in the camera's frame, in which hidden points are not visible."""
    projection = camera.project(cloud)
    if projection.visible.any():
        ahead = projection.depth > 0
        projection.visible[ahead] &= ~_hidden(cloud.xyz[ahead])
    return projection


def _hidden(xyz: Floats) -> Bools:
    """A point is hidden if clearly nearer ones surround it, or a much nearer one is in line.

    Nearer points on one side only are an edge beside it, or its own surface seen at a slant.
    """
    x, y, z = xyz.T
    level = np.hypot(x, y)
    distance = np.hypot(level, z).astype(np.float32)
    rows, columns = (
        ((np.arctan2(*a) + np.pi / 2) / _CELL).astype(np.intp) for a in ((z, level), (y, x))
    )
    rows, columns = rows - rows.min(), columns - columns.min()
    nearest = np.full((rows.max() + 2, columns.max() + 1), np.inf, np.float32)
    np.minimum.at(nearest.ravel(), rows * nearest.shape[1] + columns, distance)
    reach = _reach(np.isfinite(nearest))
    square, far = np.ones((reach, reach), np.uint8), reach - 1
    quarters = [
        cv2.erode(nearest, square, anchor=(side, far * (not above)))[rows + above, columns]
        for side in (0, far)
        for above in (False, True)
    ]
    surrounded = np.max(quarters, axis=0) < distance * _NEARER_SHARE - _NEARER_METRES
    return np.asarray(surrounded | (nearest[rows, columns] < distance * _IN_LINE_SHARE))


def _reach(filled: Bools) -> int:
    """How many cells away to look. In a denser cloud less will do, and narrow gaps stay open."""
    covered = cv2.dilate(filled.view(np.uint8), np.ones((_REACH_CELLS, _REACH_CELLS), np.uint8))
    cells_a_point = np.count_nonzero(covered) / np.count_nonzero(filled)
    return min(round(3 * cells_a_point), _REACH_CELLS)
