"""Lens calibration from images of a checkerboard, with OpenCV."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from devkit.arrays import Array, Floats
from devkit.errors import UndeterminedError
from devkit.formats.images import Size, as_8_bits
from devkit.geometry.camera import Camera, Model
from devkit.geometry.rig import CAMERA_FROM_OPTICAL

Board = tuple[int, int]
"""The number of inner corners in each row and in each column of a checkerboard."""

_QUICK_SIDE, _LEAST_SIDE = 1000, 32  # pixels
_WORST_KINK = 0.15  # of a square; correct corners of real boards stay near 0.1
_SETTLED = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-3)

_LEAST_VIEWS, _FOLDS, _SAME_POSE = 6, 4, 0.005
_LEAST_TILT, _LEAST_COVER, _WORST_SHARE, _WORST_FOCAL = np.radians(5), 0.5, 1e-3, 0.005
_CONVERGED = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-9)


def find_corners(image: Array, board: Board) -> Floats | None:
    """Find the (N, 2) pixels of the inner corners, row by row, or None without a whole board."""
    grey = as_8_bits(image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    if (grid := _find_quickly(grey, board)) is None:
        # This detector is far slower, but it copes with small and unevenly lit boards.
        found, rough = cv2.findChessboardCornersSB(grey, board, flags=cv2.CALIB_CB_EXHAUSTIVE)
        grid = _refined(grey, rough, board) if found else None
    return None if grid is None else grid.reshape(-1, 2)


def _find_quickly(grey: Array, board: Board) -> Floats | None:
    """Search a downscaled image, and reject the result if a misplaced corner bends its row."""
    step = math.ceil(max(grey.shape) / _QUICK_SIDE)
    if min(board) < 4 or min(grey.shape) < step * _LEAST_SIDE:
        return None
    small = cv2.resize(grey, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
    found, rough = cv2.findChessboardCorners(small, board)
    if not found:
        return None
    grid = _refined(grey, (rough + 0.5) * step - 0.5, board)
    return grid if _differences(grid, 3).max() < _WORST_KINK * _differences(grid, 1).min() else None


def _refined(grey: Array, rough: Array, board: Board) -> Floats:
    """Refine corners to a (rows, columns, 2) grid. Raw ones bias the focal length by up to 2%."""
    shape = board[1], board[0], 2
    reach = int(np.clip(0.4 * _differences(rough.reshape(shape), 1).min(), 2, 15))
    corners = cv2.cornerSubPix(grey, rough, (reach, reach), (-1, -1), _SETTLED)
    return np.array(corners, np.float64).reshape(shape)


def _differences(grid: Array, order: int) -> Floats:
    """Return the lengths of the finite differences along a grid's rows and columns."""
    steps = np.concatenate([np.diff(grid, order, axis).reshape(-1, 2) for axis in (0, 1)])
    return np.asarray(np.linalg.norm(steps, axis=1))


def fit_camera(
    name: str, model: Model, size: Size, board: Board, views: Sequence[Floats]
) -> Camera:
    """Fit a lens to each view's corners, or raise `UndeterminedError` if they do not suffice."""
    if len(views) < _LEAST_VIEWS:
        raise UndeterminedError(
            f"Too few views: {len(views)} show a whole board of {board[0]}x{board[1]} inner "
            f"corners (those where four squares meet), and {_LEAST_VIEWS} are needed."
        )
    if len(views := _distinct(views, size)) < _LEAST_VIEWS:
        raise _too_similar(f"the board is in {len(views)} of the {_LEAST_VIEWS} poses needed")
    fit = partial(_fit, name, model, size, board)
    plain, rich = fit(views, False), fit(views, True)
    # High-order terms extrapolate badly outside the views, so they must clearly lower the error.
    all_terms = rich[1] < 0.9 * plain[1]
    camera, error = rich if all_terms else plain
    _require_variety(camera, board, views)
    if error > max(1, _WORST_SHARE * max(size)):
        raise UndeterminedError(
            f"No {model} lens fits: the corners stay {error:.1f} px off. Check that the board "
            f"has {board[0]}x{board[1]} inner corners (--board) and is flat, that the lens type is "
            "right, and that the images are sharp and from one camera."
        )
    # The jackknife estimates the uncertainty from fits that each leave out some of the views.
    parts = ([v for n, v in enumerate(views) if n % _FOLDS != fold] for fold in range(_FOLDS))
    focals = np.array([fit(part, all_terms)[0].matrix.diagonal()[:2] for part in parts])
    uncertainty = (focals.std(axis=0) / focals.mean(axis=0)).max() * (_FOLDS - 1) ** 0.5
    if not uncertainty < _WORST_FOCAL:
        raise _too_similar(f"they leave the focal length uncertain by {uncertainty:.1%}")
    return camera


def reprojected(camera: Camera, board: Board, corners: Floats) -> Floats:
    """Fit the board's pose to detected corners, and project its corners to (N, 2) pixels."""
    return camera.project(_locate_board(camera, board, corners)).uv


def keep_field_of_view(camera: Camera, old: Camera) -> Camera:
    """Give a new lens the undistorted matrix that fits images undistorted with the old lens."""
    matrix = old.undistorted_matrix @ np.linalg.inv(old.matrix) @ camera.matrix
    (fx, _, cx), (_, fy, cy), _ = matrix
    return replace(camera, undistorted_matrix=np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]))


def _distinct(views: Sequence[Floats], size: Size) -> list[Floats]:
    """Drop repeated views of one pose, which add no information but make the fit look certain."""
    kept: list[Floats] = []
    for view in views:
        # The detector may start at either end of the board.
        gaps = (np.abs(order - other).max() for other in kept for order in (view, view[::-1]))
        if min(gaps, default=np.inf) > _SAME_POSE * max(size):
            kept.append(view)
    return kept


def _board_points(board: Board) -> Floats:
    """Return the (N, 3) corners on the board in units of squares, whose size does not matter."""
    return np.mgrid[:1, : board[1], : board[0]][::-1].reshape(3, -1).T.astype(np.float64, order="C")


def _fit(
    name: str, model: Model, size: Size, board: Board, views: Sequence[Floats], all_terms: bool
) -> tuple[Camera, float]:
    """Calibrate with or without the highest radial terms. Return the camera and its RMS error."""
    boards = [_board_points(board)] * len(views)
    try:
        if model == "fisheye":
            error, matrix, distortion = _fisheye(boards, views, size, all_terms)
        else:
            points = ([part.astype(np.float32) for part in parts] for parts in (boards, views))
            flags = 0 if all_terms else cv2.CALIB_FIX_K3
            fit = cv2.calibrateCamera(*points, size, None, None, flags=flags, criteria=_CONVERGED)  # type: ignore[call-overload]
            error, matrix, distortion = fit[:3]
    except cv2.error:
        raise _too_similar("OpenCV finds no solution") from None
    return Camera(name, model, *size, matrix, np.ravel(distortion), matrix), error


def _fisheye(
    boards: list[Floats], views: Sequence[Floats], size: Size, all_terms: bool
) -> tuple[float, Array, Array]:
    names = ["RECOMPUTE_EXTRINSIC", "FIX_SKEW", "USE_INTRINSIC_GUESS"]
    names += [] if all_terms else ["FIX_K3", "FIX_K4"]
    home = cv2.fisheye if hasattr(cv2.fisheye, "CALIB_FIX_SKEW") else cv2  # OpenCV 5 moved them
    flags = sum(getattr(home, f"CALIB_{name}") for name in names)
    (width, height), focal = size, max(size) / 2
    guess = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
    boards, views = ([part[None] for part in parts] for parts in (boards, views))
    start = guess, np.zeros(4)
    return cv2.fisheye.calibrate(boards, views, size, *start, flags=flags, criteria=_CONVERGED)[:3]


def _locate_board(camera: Camera, board: Board, corners: Floats) -> Floats:
    """Return the board's (N, 3) corners in the camera's frame, or NaN if few are in its field."""
    rays, squares = (camera.unproject(corners) @ CAMERA_FROM_OPTICAL)[:, :2], _board_points(board)
    if (passed := np.isfinite(rays[:, 0])).mean() < 0.75:
        return squares * np.nan
    _, turn, shift = cv2.solvePnP(squares[passed], rays[passed], np.eye(3), np.zeros(4))
    return np.asarray((squares @ cv2.Rodrigues(turn)[0].T + shift.T) @ CAMERA_FROM_OPTICAL.T)


def _require_variety(camera: Camera, board: Board, views: Sequence[Floats]) -> None:
    """Raise `UndeterminedError` unless the boards cover enough of the image, and are tilted."""
    if (cover := (np.ptp(np.concatenate(views), axis=0) / camera.size).min()) < _LEAST_COVER:
        raise _too_similar(f"together they reach across only {cover:.0%} of the image")
    placed = np.array([_locate_board(camera, board, corners) for corners in views])
    normals = np.cross(placed[:, 1] - placed[:, 0], placed[:, board[0]] - placed[:, 0])
    normals = normals[np.isfinite(normals[:, 0])]
    scatter = normals.T @ normals / len(views)
    if np.linalg.eigvalsh(scatter)[0] < _LEAST_TILT**2:
        raise _too_similar("the board is not tilted about both axes")


def _too_similar(cause: str) -> UndeterminedError:
    return UndeterminedError(
        f"The views are too similar: {cause}. Add some with the board near, tilted by about 30 "
        "degrees in different directions, and in the corners of the image."
    )
