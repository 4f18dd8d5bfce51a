"""Where rays first meet the world."""

import numpy as np

from devkit.arrays import Floats, Ints
from tasnir_a2d2.synthetic.scene import CELL, GROUND, SKY, Geometry
from tasnir_a2d2.synthetic.vectors import Vector, dot, kernel, row, step

FAR = 3000.0


def cast(geometry: Geometry, origins: Floats, directions: Floats) -> tuple[Floats, Ints]:
    """For (N, 3) rays of unit length, the distance and the solid; `FAR` and `SKY` for none."""
    distances, solids = np.empty(len(origins)), np.empty(len(origins), np.int64)
    origins, directions = np.ascontiguousarray(origins), np.ascontiguousarray(directions)
    _cast(geometry, origins, directions, distances, solids)
    return distances, solids


@kernel
def _cast(
    geometry: Geometry, origins: Floats, directions: Floats, distances: Floats, solids: Ints
) -> None:
    for ray in range(len(origins)):
        distances[ray], solids[ray] = first_hit(geometry, row(origins, ray), row(directions, ray))


@step
def first_hit(geometry: Geometry, origin: Vector, direction: Vector) -> tuple[float, int]:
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
def _entry(geometry: Geometry, solid: int, origin: Vector, direction: Vector) -> float:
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
