"""How far points lie from the world's surface."""

import numpy as np

from devkit.arrays import Floats
from tasnir_a2d2.synthetic.scene import CELL, Geometry
from tasnir_a2d2.synthetic.vectors import Vector, dot, kernel, moved, row, step


def surface_distance(geometry: Geometry, points: Floats) -> Floats:
    """(N,) metres. For a point inside solids, its greatest depth in any one of them."""
    points = np.ascontiguousarray(points, np.float64).reshape(-1, 3)
    finite = np.isfinite(points).all(axis=1)
    signed, distances = np.empty(finite.sum()), np.full(len(points), np.nan)
    _signed_distances(geometry, points[finite], signed, np.empty(len(geometry.planes)))
    distances[finite] = np.abs(signed)
    return distances


@kernel
def _signed_distances(geometry: Geometry, points: Floats, out: Floats, scratch: Floats) -> None:
    for index in range(len(points)):
        point = row(points, index)
        nearest = point[2]
        for widen in range(2):  # the point's own cell first, which narrows the search
            reach = widen * max(nearest, 0.0)
            for x in _cells(geometry, point, 0, reach):
                for y in _cells(geometry, point, 1, reach):
                    for z in _cells(geometry, point, 2, reach):
                        cell = (x * geometry.shape[1] + y) * geometry.shape[2] + z
                        for n in range(
                            geometry.first_member[cell], geometry.first_member[cell + 1]
                        ):
                            nearest = _nearer(
                                geometry, geometry.members[n], point, nearest, scratch
                            )
        out[index] = nearest


@step
def _cells(geometry: Geometry, point: Vector, axis: int, reach: float) -> range:
    position = point[axis] - geometry.corner[axis]
    low, high = int((position - reach) // CELL), int((position + reach) // CELL)
    return range(max(low, 0), min(high + 1, geometry.shape[axis]))


@step
def _nearer(geometry: Geometry, solid: int, point: Vector, nearest: float, pushes: Floats) -> float:
    """The lesser of `nearest` and the signed distance to a solid."""
    planes = geometry.planes
    first, last = geometry.first_plane[solid], geometry.first_plane[solid + 1]
    at_least = -1e9
    for plane in range(first, last):
        at_least = max(at_least, dot(row(planes, plane), point) - planes[plane, 3])
        pushes[plane] = 0.0
    if at_least <= 1e-9 or at_least >= nearest:
        return min(at_least, nearest)
    closest = point
    for _ in range(500):  # Hildreth's projection on to an intersection of half-spaces
        change = 0.0
        for plane in range(first, last):
            push = max(dot(row(planes, plane), closest) - planes[plane, 3], -pushes[plane])
            closest = moved(closest, row(planes, plane), -push)
            pushes[plane] += push
            change += abs(push)
        if change < 1e-7:
            break
    gap = moved(point, closest, -1.0)
    return min(float(dot(gap, gap) ** 0.5), nearest)
