"""Finding moving objects: they are where a sweep from another time saw free space."""

import cv2
import numpy as np

from devkit.arrays import Bools, Floats, Ints
from devkit.mapping.voxels import voxel_keys

_LIDARS_CENTER = np.array([0.9, 0, 1.12])  # in the vehicle frame
_PIXEL = np.radians(2)
_SHAPE = 91, 181
_FARTHEST = 35.0  # further away, a car is too small for these pixels
_MARGIN = 0.3  # metres by which a beam must have gone past a point
_CUBE, _MOVING_SHARE = 1.5, 0.4
_CUBE_CORNER = np.array([0, 0, -0.5])  # just above the road, so that a car's cubes hold none of it


class RangeImage:
    """How far one sweep's beams went in each direction."""

    def __init__(self, xyz: Floats) -> None:
        """From (N, 3) returns in the vehicle frame."""
        pixels, ranges = _projected(xyz)
        nearest = np.full(_SHAPE, np.inf)
        np.minimum.at(nearest.ravel(), pixels, ranges)
        # The lidars sit apart and their beams are sparse, so the pixels around must be clear too.
        nearest = cv2.erode(nearest, np.ones((3, 3), np.uint8))
        self._ranges = np.where(nearest < 1e6, nearest, 0).ravel()  # no return proves nothing

    def moving(self, xyz: Floats, pose: Floats) -> Bools:
        """Which (N, 3) world points belong to things that this sweep, at `pose`, saw through.

        A cube with many such points counts as a whole, since an object's outline is not clear.
        """
        local = (xyz - pose[:3, 3]) @ pose[:3, :3]
        near = np.flatnonzero(np.einsum("ni,ni->n", local, local) < _FARTHEST**2)
        pixels, ranges = _projected(local := local[near])
        seen_through = self._ranges[pixels] > ranges + _MARGIN
        cubes = np.unique_inverse(voxel_keys(local - _CUBE_CORNER, _CUBE)).inverse_indices
        shares = np.bincount(cubes, seen_through) / np.bincount(cubes)
        moving = np.zeros(len(xyz), bool)
        moving[near] = seen_through | (shares[cubes] > _MOVING_SHARE)
        return moving


def _projected(xyz: Floats) -> tuple[Ints, Floats]:
    """The flat pixel index and the range of each point."""
    x, y, z = (xyz - _LIDARS_CENTER).T
    level = np.sqrt(x * x + y * y)
    rows = ((np.arctan2(z, level) + np.pi / 2) / _PIXEL).astype(np.int64)
    columns = ((np.arctan2(y, x) + np.pi) / _PIXEL).astype(np.int64)
    return rows * _SHAPE[1] + columns, np.sqrt(level * level + z * z)
