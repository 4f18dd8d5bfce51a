"""Bringing an unaligned NIR image into the visible camera's pixels."""

from functools import lru_cache

import cv2
import msgspec
import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Bools, Floats, frozen
from devkit.errors import RequestError
from devkit.formats.images import Size
from devkit.formats.text import Finite, Vector

Matrix = tuple[Vector, Vector, Vector]
_IDENTITY = ((1, 0, 0), (0, 1, 0), (0, 0, 1))


def ground_homography(
    *,
    vis_matrix: ArrayLike,
    nir_matrix: ArrayLike,
    translation: ArrayLike,
    normal: ArrayLike,
    distance: float,
    rotation: ArrayLike = _IDENTITY,
) -> Floats:
    """(3, 3) `vis_from_nir` for pixels that show flat ground: equation 1 of the TAS-NIR paper.

    Axes are OpenCV's: x right, y down, z forward.

    Args:
        vis_matrix: K of the visible camera.
        nir_matrix: K of the NIR camera.
        translation: In metres, with `X_vis = rotation @ X_nir + translation`.
        normal: From the NIR camera towards the ground; (0, 1, 0) if the camera is level.
        distance: The NIR camera's height above the ground, in metres.
        rotation: (3, 3); none by default.
    """
    turn, down = _matrix("rotation", rotation), _numbers("normal", normal, (3,))
    if not np.allclose(turn @ turn.T, _IDENTITY, atol=1e-2) or np.linalg.det(turn) < 0:
        raise RequestError("rotation is no rotation matrix.")
    if not (0 < distance < np.inf and down[1] >= 0 and down.any()):
        raise RequestError("normal must point down (y is down), and distance be above 0.")
    shift = _numbers("translation", translation, (3,))
    plane = turn + np.outer(shift, down / np.linalg.norm(down)) / distance
    vis, nir = _matrix("vis_matrix", vis_matrix), _matrix("nir_matrix", nir_matrix)
    return np.asarray(vis @ plane @ np.linalg.inv(nir))


def warp_nir(
    nir: Array, vis_from_nir: ArrayLike, *, width: int, height: int
) -> tuple[Array, Bools]:
    """(height, width) NIR in the visible image's pixels, and the mask outside which it is 0."""
    homography = _matrix("homography", vis_from_nir)
    mask = overlap(homography, (nir.shape[1], nir.shape[0]), (width, height))
    warped = cv2.warpPerspective(nir, homography, (width, height), borderMode=cv2.BORDER_REPLICATE)
    warped[~mask] = 0
    return warped, mask.copy()


def overlap(vis_from_nir: Floats, nir_size: Size, size: Size) -> Bools:
    """Read-only (H, W): the visible pixels whose centre falls on the NIR image."""
    return _overlap(tuple(np.linalg.inv(vis_from_nir).flat), nir_size, size)


@lru_cache(maxsize=4)
def _overlap(nir_from_vis: tuple[float, ...], nir_size: Size, size: Size) -> Bools:
    rows, columns = np.ogrid[: size[1], : size[0]]
    u, v, w = (a * columns + b * rows + c for a, b, c in np.reshape(nir_from_vis, (3, 3)))
    half_width, half_height = np.divide(nir_size, 2)
    inside = abs(u - (half_width - 0.5) * w) < half_width * abs(w)
    return frozen(inside & (abs(v - (half_height - 0.5) * w) < half_height * abs(w)), bool)


class Registration(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `[registration]` table: a homography, or the arguments of `ground_homography`."""

    homography: Matrix | None = None
    vis_matrix: Matrix | None = None
    nir_matrix: Matrix | None = None
    translation: Vector | None = None
    normal: Vector | None = None
    distance: Finite | None = None
    rotation: Matrix | None = None

    def __post_init__(self) -> None:
        self.vis_from_nir()

    def vis_from_nir(self) -> Floats:
        given = msgspec.to_builtins(self)
        if list(given) == ["homography"]:
            return _matrix("homography", given["homography"])
        needed = ("vis_matrix", "nir_matrix", "translation", "normal", "distance")
        if "homography" in given or not given.keys() >= set(needed):
            raise RequestError(f"give either homography alone, or all of {', '.join(needed)}")
        return _matrix("the homography", ground_homography(**given))


def _matrix(name: str, values: ArrayLike) -> Floats:
    if np.linalg.matrix_rank(matrix := _numbers(name, values, (3, 3))) < 3:
        raise RequestError(f"{name} has no inverse.")
    return matrix


def _numbers(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Floats:
    array = np.asarray(values, np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise RequestError(f"{name} must be {'x'.join(map(str, shape))} finite numbers.")
    return array
