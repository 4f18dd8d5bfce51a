"""How the ray caster's kernels are compiled, and their arithmetic on 3-tuples.

Where rays first meet the world.

How far points lie from the world's surface.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.compiling import cached
from tasnir_a2d2.synthetic.scene import CELL, GROUND, SKY, SceneGeometry

Vector = tuple[float, float, float]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls. It allocates nothing, and frees the GIL."""
    return cached(_compiled(function, nogil=True))


def step(function: _Function) -> _Function:
    """Compile a function that only kernels call. It is cached as a part of them."""
    return _compiled(function, no_cpython_wrapper=True, forceinline=True)


def _compiled(function: _Function, **options: bool) -> _Function:
    # Without _nrt=False every call counts references to the scene's arrays, across threads.
    jit = numba.njit(
        fastmath=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, **options
    )
    return cast(_Function, jit(function))


@step
def row(table: Array, index: int) -> Vector:
    """The first three columns of a row."""
    return table[index, 0], table[index, 1], table[index, 2]


@step
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@step
def moved(start: Vector, direction: Vector, distance: float) -> Vector:
    x, y, z = direction
    return start[0] + x * distance, start[1] + y * distance, start[2] + z * distance


@step
def mixed(a: Vector, b: Vector, share_of_b: float) -> Vector:
    return moved(moved(a, a, -share_of_b), b, share_of_b)


@step
def unit(a: Vector) -> Vector:
    return moved((0.0, 0.0, 0.0), a, 1.0 / (dot(a, a) + 1e-30) ** 0.5)


FAR = 3000.0


def cast_rays(geometry: SceneGeometry, origins: Floats, directions: Floats) -> tuple[Floats, Ints]:
    """For (N, 3) rays of unit length, the distance and the solid; `FAR` and `SKY` for none."""
    distances, solids = np.empty(len(origins)), np.empty(len(origins), np.int64)
    origins, directions = np.ascontiguousarray(origins), np.ascontiguousarray(directions)
    _cast(geometry, origins, directions, distances, solids)
    return distances, solids


@kernel
def _cast(
    geometry: SceneGeometry, origins: Floats, directions: Floats, distances: Floats, solids: Ints
) -> None:
    for ray in range(len(origins)):
        distances[ray], solids[ray] = first_hit(geometry, row(origins, ray), row(directions, ray))


@step
def first_hit(geometry: SceneGeometry, origin: Vector, direction: Vector) -> tuple[float, int]:
    """Walk the grid cell by cell, until a hit lies before the next cell."""
    corner, (nx, ny, nz) = geometry.corner, geometry.shape
    x, dx, next_x, per_x = _axis(origin[0] - corner[0], direction[0])
    y, dy, next_y, per_y = _axis(origin[1] - corner[1], direction[1])
    z, dz, next_z, per_z = _axis(origin[2] - corner[2], direction[2])
    nearest, found = FAR, SKY
    if origin[2] + FAR * direction[2] < 0:
        nearest, found = -origin[2] * per_z, GROUND
    while 0 <= x < nx and 0 <= y < ny and 0 <= z < nz:
        cell = np.uint64((x * ny + y) * nz + z)
        for member in range(
            geometry.first_member[cell], geometry.first_member[cell + np.uint64(1)]
        ):
            solid = int(geometry.members[np.uint64(member)])
            if _meets_bounds(geometry.bounds, solid, origin, (per_x, per_y, per_z), nearest):
                distance = _entry(geometry, solid, origin, direction)
                if distance < nearest:
                    nearest, found = distance, solid
        leaves_at = min(next_x, next_y, next_z)
        if nearest <= leaves_at:
            break
        if leaves_at == next_x:
            x, next_x = x + dx, next_x + CELL * abs(per_x)
        elif leaves_at == next_y:
            y, next_y = y + dy, next_y + CELL * abs(per_y)
        else:
            z, next_z = z + dz, next_z + CELL * abs(per_z)
    return nearest, found


@step
def _axis(position: float, direction: float) -> tuple[int, int, float, float]:
    """The cell, the step to the next one, the distance to it, and the distance per metre."""
    per_metre = 1.0 / (direction if abs(direction) > 1e-12 else 1e-12)
    cell, forward = int(np.floor(position / CELL)), int(per_metre > 0)
    return cell, 2 * forward - 1, ((cell + forward) * CELL - position) * per_metre, per_metre


@step
def _meets_bounds(bounds: Floats, solid: int, origin: Vector, per: Vector, leave: float) -> bool:
    enter, index = 0.0, np.uint64(solid)
    for axis in range(3):
        low = (bounds[index, axis] - origin[axis]) * per[axis]
        high = (bounds[index, axis + 3] - origin[axis]) * per[axis]
        enter, leave = max(enter, min(low, high)), min(leave, max(low, high))
    return enter <= leave


@step
def _entry(geometry: SceneGeometry, solid: int, origin: Vector, direction: Vector) -> float:
    enter, leave = 0.0, FAR
    for plane in range(geometry.first_plane[solid], geometry.first_plane[solid + 1]):
        normal = row(geometry.planes, plane)
        room, approach = geometry.planes[plane, 3] - dot(normal, origin), dot(normal, direction)
        if approach < -1e-12:
            enter = max(enter, room / approach)
        else:
            leave = min(leave, room / max(approach, 1e-12))
        if enter > leave:
            return FAR
    return enter


def surface_distance(geometry: SceneGeometry, points: Floats) -> Floats:
    """(N,) metres. For a point inside solids, its greatest depth in any one of them."""
    points = np.ascontiguousarray(points, np.float64).reshape(-1, 3)
    finite = np.isfinite(points).all(axis=1)
    signed, distances = np.empty(finite.sum()), np.full(len(points), np.nan)
    _signed_distances(geometry, points[finite], signed, np.empty(len(geometry.planes)))
    distances[finite] = np.abs(signed)
    return distances


@kernel
def _signed_distances(
    geometry: SceneGeometry, points: Floats, out: Floats, scratch: Floats
) -> None:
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
def _cells(geometry: SceneGeometry, point: Vector, axis: int, reach: float) -> range:
    position = point[axis] - geometry.corner[axis]
    low, high = int((position - reach) // CELL), int((position + reach) // CELL)
    return range(max(low, 0), min(high + 1, geometry.shape[axis]))


@step
def _nearer(
    geometry: SceneGeometry, solid: int, point: Vector, nearest: float, pushes: Floats
) -> float:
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
