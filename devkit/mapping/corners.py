"""Finding a checkerboard in a picture."""

import math

import cv2
import numpy as np

from devkit.arrays import Array, Floats
from devkit.images import as_8_bits

Board = tuple[int, int]
"""Inner corners along and across."""

_GLANCE_SIDE, _LEAST_SIDE = 1000, 32  # pixels
_WORST_KINK = 0.15  # of a square; sound corners of real boards stay near 0.1
_SETTLED = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-3)


def find_corners(picture: Array, board: Board) -> Floats | None:
    """(N, 2) pixels, row by row, if the whole board is in the picture."""
    grey = as_8_bits(picture if picture.ndim == 2 else cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY))
    if (grid := _at_a_glance(grey, board)) is None:
        # Far slower, but it copes with small and unevenly lit boards.
        found, rough = cv2.findChessboardCornersSB(grey, board, flags=cv2.CALIB_CB_EXHAUSTIVE)
        grid = _refined(grey, rough, board) if found else None
    return None if grid is None else grid.reshape(-1, 2)


def _at_a_glance(grey: Array, board: Board) -> Floats | None:
    """From a shrunk picture. This detector may misplace a corner, which kinks its row of four."""
    step = math.ceil(max(grey.shape) / _GLANCE_SIDE)
    if min(board) < 4 or min(grey.shape) < step * _LEAST_SIDE:
        return None
    small = cv2.resize(grey, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
    found, rough = cv2.findChessboardCorners(small, board)
    if not found:
        return None
    grid = _refined(grey, (rough + 0.5) * step - 0.5, board)
    return grid if _differences(grid, 3).max() < _WORST_KINK * _differences(grid, 1).min() else None


def _refined(grey: Array, rough: Array, board: Board) -> Floats:
    """(across, along, 2). A detector's own corners are biased, by up to 2% of focal length."""
    shape = board[1], board[0], 2
    reach = int(np.clip(0.4 * _differences(rough.reshape(shape), 1).min(), 2, 15))
    corners = cv2.cornerSubPix(grey, rough, (reach, reach), (-1, -1), _SETTLED)
    return np.array(corners, np.float64).reshape(shape)


def _differences(grid: Array, order: int) -> Floats:
    """Their lengths, along both the rows and the columns."""
    steps = np.concatenate([np.diff(grid, order, axis).reshape(-1, 2) for axis in (0, 1)])
    return np.asarray(np.linalg.norm(steps, axis=1))
