"""Voxel maps with one point in each voxel, whose size grows with the area and not with time."""

import numpy as np

from devkit.arrays import Array, Floats, Ints, UInt8s

_POINT = np.dtype([("xyz", "f4", 3), ("rgb", "u1", 3), ("seen", "?"), ("distance", "f4")])
_LEAST_BACKLOG = 200_000


def voxel_keys(xyz: Array, voxel: float) -> Ints:
    """Return each point's voxel as one integer. Keys repeat after 2**24 voxels, or 2**15 in z."""
    x, y, z = np.floor(xyz / voxel).astype(np.int64).T
    return np.asarray((x & 0xFFFFFF) << 39 | (y & 0xFFFFFF) << 15 | z & 0x7FFF)


def one_per_voxel(xyz: Array, voxel: float, cost: Array) -> Ints:
    """Return the index of the point with the lowest cost in each voxel."""
    if not len(xyz):
        return np.empty(0, np.int64)
    keys = voxel_keys(xyz, voxel)
    order = keys.argsort()
    first, cost = np.diff(keys[order], prepend=-1) != 0, cost[order]
    voxels = first.cumsum()
    best = np.flatnonzero(cost == np.minimum.reduceat(cost, np.flatnonzero(first))[voxels - 1])
    return np.asarray(order[best[np.diff(voxels[best], prepend=0) != 0]])


class VoxelMap:
    """A map that keeps each voxel's best point: one that a camera saw, and then the closest."""

    def __init__(self, voxel: float) -> None:
        self._voxel, self._parts = voxel, [np.empty(0, _POINT)]

    def add(self, xyz: Floats, rgb: UInt8s, seen: Array, distance: Array) -> None:
        """Add points with their colour, whether a camera saw them, and their distance in metres."""
        part = np.empty(len(xyz), _POINT)
        part["xyz"], part["rgb"], part["seen"], part["distance"] = xyz, rgb, seen, distance
        self._parts.append(part)
        # Merging only when the backlog is a share of the map keeps the total work near linear.
        if sum(map(len, self._parts[1:])) > max(_LEAST_BACKLOG, len(self._parts[0]) // 2):
            self.points()

    def points(self) -> Array:
        """Return one record for each voxel, with the fields `xyz`, `rgb`, `seen` and `distance`."""
        self._parts = [points := np.concatenate(self._parts)]
        cost = points["distance"] + np.float32(1000) * ~points["seen"]
        self._parts = [points.take(one_per_voxel(points["xyz"], self._voxel, cost))]
        return self._parts[0]
