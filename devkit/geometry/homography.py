"""Homographies that register an unaligned NIR image to the visible camera's pixels."""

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
    """Compute the homography of flat ground, by equation 1 of the TAS-NIR paper.

    The axes are OpenCV's: x is right, y is down and z is forward.

    Args:
        vis_matrix: The (3, 3) intrinsic matrix of the visible camera.
        nir_matrix: The (3, 3) intrinsic matrix of the NIR camera.
        translation: (3,) metres, such that `X_vis = rotation @ X_nir + translation`.
        normal: (3,) the ground's normal in the NIR camera's frame, pointing towards the ground. It
            is (0, 1, 0) if the camera is level.
        distance: The NIR camera's height above the ground, in metres.
        rotation: The (3, 3) rotation between the cameras. The default is the identity.

    Returns:
        The (3, 3) homography `vis_from_nir`, which maps NIR pixels to visible pixels.

    Raises:
        RequestError: An argument has a wrong shape or an impossible value.
    """
    turn, down = _matrix("rotation", rotation), _numbers("normal", normal, (3,))
    if not np.allclose(turn @ turn.T, _IDENTITY, atol=1e-2) or np.linalg.det(turn) < 0:
        raise RequestError("rotation is not a rotation matrix.")
    if not (0 < distance < np.inf and down[1] >= 0 and down.any()):
        raise RequestError("normal must point down (y is down), and distance must be above 0.")
    shift = _numbers("translation", translation, (3,))
    plane = turn + np.outer(shift, down / np.linalg.norm(down)) / distance
    vis, nir = _matrix("vis_matrix", vis_matrix), _matrix("nir_matrix", nir_matrix)
    return np.asarray(vis @ plane @ np.linalg.inv(nir))


def warp_nir(
    nir: Array, vis_from_nir: ArrayLike, *, width: int, height: int
) -> tuple[Array, Bools]:
    """Warp a NIR image into the pixels of the visible image.

    Args:
        nir: The (h, w) NIR image.
        vis_from_nir: The (3, 3) homography that maps NIR pixels to visible pixels.
        width: The width of the visible image in pixels.
        height: The height of the visible image in pixels.

    Returns:
        The (height, width) NIR image, and a mask of the pixels that it covers. The others are 0.

    Raises:
        RequestError: The homography is not an invertible 3x3 matrix.
    """
    homography = _matrix("homography", vis_from_nir)
    mask = overlap(homography, (nir.shape[1], nir.shape[0]), (width, height))
    warped = cv2.warpPerspective(nir, homography, (width, height), borderMode=cv2.BORDER_REPLICATE)
    warped[~mask] = 0
    return warped, mask.copy()


def overlap(vis_from_nir: Floats, nir_size: Size, size: Size) -> Bools:
    """Return a read-only (H, W) mask of the visible pixels whose centre lies in the NIR image."""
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
        """Return the (3, 3) homography, or raise `RequestError` if the table is incomplete."""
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
