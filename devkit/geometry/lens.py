"""The lenses that a folder of images states, and the registration of NIR through them."""

from functools import lru_cache

import cv2
import msgspec
import numpy as np

from devkit.arrays import Array, Bools, Floats, frozen
from devkit.errors import RequestError, unknown
from devkit.formats.images import Size
from devkit.formats.text import Finite
from devkit.geometry.camera import Camera, Model
from devkit.geometry.homography import Matrix

_MODELS: dict[str, Model] = {
    **dict.fromkeys(("standard", "telecam", "plumb_bob"), "telecam"),
    **dict.fromkeys(("fisheye", "equidistant"), "fisheye"),
}
_GRID_STEP = 8  # pixels; a lens bends too little to matter between points that are this close


class Lens(msgspec.Struct, frozen=True, omit_defaults=True):
    """An `[image_lens]` or `[nir_lens]` table: a camera's intrinsics as OpenCV gives them."""

    size: tuple[int, int]
    matrix: Matrix
    distortion: tuple[Finite, ...]
    model: str | None = None

    def __post_init__(self) -> None:
        (fx, skew, cx), (shear, fy, cy), last_row = self.matrix
        if min(fx, fy) <= 0 or skew or shear or tuple(last_row) != (0, 0, 1):
            raise RequestError("matrix must have the form [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
        if not (0 < cx < self.size[0] and 0 < cy < self.size[1]):
            raise RequestError(
                f"the principal point ({cx:g}, {cy:g}) lies outside an image of size = "
                f"{list(self.size)}, which is the width and the height"
            )
        self.camera("")

    def camera(self, name: str) -> Camera:
        """Make the camera. Its undistorted image keeps the matrix, as with `cv2.undistort`."""
        count = len(self.distortion)
        if self.model is None and count == 4:
            raise RequestError('4 coefficients fit two models. Add model = "standard" or "fisheye"')
        written = "standard" if self.model is None else self.model
        if (model := _MODELS.get(written.strip().lower())) is None:
            raise RequestError(unknown("lens model", written, _MODELS))
        needed = 4 if model == "fisheye" else 5
        if count < 4 or any(self.distortion[needed:]):
            raise RequestError(
                f"distortion has {count} coefficients. The standard model takes k1, k2, p1, p2 and "
                "k3, and the fisheye model k1 to k4"
            )
        matrix, distortion = np.array(self.matrix), np.array([*self.distortion, 0][:needed], float)
        return Camera(name, model, *self.size, matrix, distortion, matrix)


def warp_through_lenses(
    nir: Array, vis_from_nir: Floats, size: Size, image_lens: Lens | None, nir_lens: Lens | None
) -> tuple[Array, Bools]:
    """Warp a raw NIR image into the raw visible image, in one resampling.

    Args:
        nir: The (h, w) NIR image.
        vis_from_nir: The (3, 3) homography between the two undistorted images.
        size: The width and height of the visible image.
        image_lens: The lens of the visible camera, or None if it has no distortion.
        nir_lens: The lens of the NIR camera, or None if it has no distortion.

    Returns:
        The (H, W) NIR image, and a read-only mask of the pixels that it covers. The others are 0.
    """
    nir_size = nir.shape[1], nir.shape[0]
    table, mask = _remap_table(tuple(vis_from_nir.flat), nir_size, size, image_lens, nir_lens)
    warped = cv2.remap(nir, table, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    warped[~mask] = 0
    return warped, mask


@lru_cache(maxsize=4)
def _remap_table(
    vis_from_nir: tuple[float, ...],
    nir_size: Size,
    size: Size,
    image_lens: Lens | None,
    nir_lens: Lens | None,
) -> tuple[Array, Bools]:
    """Find the raw NIR pixel of each raw visible pixel, and whether the NIR image has it."""
    # Removing distortion is iterative and slow, so it is done on a grid and then interpolated.
    axes = [(np.arange(-1, length // _GRID_STEP + 2) + 0.5) * _GRID_STEP - 0.5 for length in size]
    grid = np.dstack(np.meshgrid(*axes))
    points = grid.reshape(-1, 2)
    if image_lens:
        camera = image_lens.camera("image")
        points = camera.undistorted().project(camera.unproject(points)).uv
    moved = np.column_stack([points, np.ones(len(points))])
    moved = moved @ np.linalg.inv(np.reshape(vis_from_nir, (3, 3))).T
    points = moved[:, :2] / moved[:, 2:]
    if nir_lens:
        camera = nir_lens.camera("nir")
        points = camera.project(camera.undistorted().unproject(points)).uv
    coarse = points.reshape(grid.shape).astype(np.float32)
    table = cv2.resize(coarse, None, fx=_GRID_STEP, fy=_GRID_STEP)[_GRID_STEP:, _GRID_STEP:]
    table = table[: size[1], : size[0]]
    mask = np.asarray(((table > -0.5) & (table < np.subtract(nir_size, 0.5))).all(axis=2))
    return np.where(mask[..., None], table, np.float32(0)), frozen(mask, bool)
