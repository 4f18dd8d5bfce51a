"""The ray caster: lidar ranges, distances to the nearest surface, and camera images of a scene.

All Numba kernels are in this one file, since Numba's cache notices only edits in a kernel's own
file. Inside the kernels, a vector is a tuple of three floats.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import cv2
import numba
import numpy as np

from devkit.arrays import Array, Floats, Ints, UInt8s
from devkit.compiling import cached
from tasnir_a2d2.synthetic import scene
from tasnir_a2d2.synthetic.scene import CELL, GROUND, SKY, TEXELS, Scene, SceneGeometry, Shading

Vector = tuple[float, float, float]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_FAR = 3000.0  # the distance of a ray that hits nothing, in metres
_SUBPIXELS = (0.125, 0.375), (0.375, -0.125), (-0.125, -0.375), (-0.375, 0.125)


class Light(NamedTuple):
    """The sun, ambient light, sky and haze of an image. Colours are linear RGB, with white at 1."""

    to_sun: Vector = (-0.47, -0.58, 0.665)
    sun: Vector = (1.12, 0.98, 0.76)
    from_above: Vector = (0.40, 0.48, 0.64)
    from_below: Vector = (0.50, 0.45, 0.40)
    zenith: Vector = (0.07, 0.25, 0.80)
    horizon: Vector = (0.74, 0.86, 1.0)
    cloud: Vector = (1.7, 1.66, 1.6)
    visibility: float = 700.0  # the distance at which haze hides half of a colour, in metres


_DAYLIGHT = Light()


def in_threads(work: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> list[_Result]:
    """Map `work` over jobs in threads. Each holds a frame in memory, so there are six at most."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
        return list(pool.map(work, jobs))


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls. It must not allocate, and it releases the GIL."""
    return cached(_compiled(function, nogil=True))


def _inlined(function: _Function) -> _Function:
    """Compile a function that only kernels call. It is inlined, and cached as a part of them."""
    return _compiled(function, no_cpython_wrapper=True, forceinline=True)


def _compiled(function: _Function, **options: bool) -> _Function:
    # Without _nrt=False every call counts references to the scene's arrays, across threads.
    jit = numba.njit(
        fastmath=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, **options
    )
    return cast(_Function, jit(function))


@_inlined
def _row(table: Array, index: int) -> Vector:
    """Return the first three columns of a row as a vector."""
    return table[index, 0], table[index, 1], table[index, 2]


@_inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@_inlined
def _madd(start: Vector, direction: Vector, distance: float) -> Vector:
    """Multiply and add: return `start + direction * distance`."""
    x, y, z = direction
    return start[0] + x * distance, start[1] + y * distance, start[2] + z * distance


@_inlined
def _lerp(a: Vector, b: Vector, share_of_b: float) -> Vector:
    return _madd(_madd(a, a, -share_of_b), b, share_of_b)


@_inlined
def _unit(a: Vector) -> Vector:
    return _madd((0.0, 0.0, 0.0), a, 1.0 / (_dot(a, a) + 1e-30) ** 0.5)


def cast_rays(geometry: SceneGeometry, origins: Floats, directions: Floats) -> tuple[Floats, Ints]:
    """Find the distance and solid that each (N, 3) unit ray hits. A miss gives 3000 m and `SKY`."""
    distances, solids = np.empty(len(origins)), np.empty(len(origins), np.int64)
    origins, directions = np.ascontiguousarray(origins), np.ascontiguousarray(directions)
    _cast(geometry, origins, directions, distances, solids)
    return distances, solids


@kernel
def _cast(
    geometry: SceneGeometry, origins: Floats, directions: Floats, distances: Floats, solids: Ints
) -> None:
    for ray in range(len(origins)):
        distances[ray], solids[ray] = _trace(geometry, _row(origins, ray), _row(directions, ray))


@_inlined
def _trace(geometry: SceneGeometry, origin: Vector, direction: Vector) -> tuple[float, int]:
    """Find the distance and solid of a ray's first hit, by walking the grid cell by cell."""
    corner, (nx, ny, nz) = geometry.corner, geometry.shape
    x, dx, next_x, per_x = _axis_start(origin[0] - corner[0], direction[0])
    y, dy, next_y, per_y = _axis_start(origin[1] - corner[1], direction[1])
    z, dz, next_z, per_z = _axis_start(origin[2] - corner[2], direction[2])
    nearest, found = _FAR, SKY
    if origin[2] + _FAR * direction[2] < 0:
        nearest, found = -origin[2] * per_z, GROUND
    while 0 <= x < nx and 0 <= y < ny and 0 <= z < nz:
        cell = np.uint64((x * ny + y) * nz + z)
        for member in range(
            geometry.first_member[cell], geometry.first_member[cell + np.uint64(1)]
        ):
            solid = int(geometry.members[np.uint64(member)])
            if _hits_bounds(geometry.bounds, solid, origin, (per_x, per_y, per_z), nearest):
                distance = _intersect(geometry, solid, origin, direction)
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


@_inlined
def _axis_start(position: float, direction: float) -> tuple[int, int, float, float]:
    """Return for one axis: the ray's cell, its step, the distance to the next, and 1/direction."""
    per_metre = 1.0 / (direction if abs(direction) > 1e-12 else 1e-12)
    cell, forward = int(np.floor(position / CELL)), int(per_metre > 0)
    return cell, 2 * forward - 1, ((cell + forward) * CELL - position) * per_metre, per_metre


@_inlined
def _hits_bounds(bounds: Floats, solid: int, origin: Vector, per: Vector, leave: float) -> bool:
    enter, index = 0.0, np.uint64(solid)
    for axis in range(3):
        low = (bounds[index, axis] - origin[axis]) * per[axis]
        high = (bounds[index, axis + 3] - origin[axis]) * per[axis]
        enter, leave = max(enter, min(low, high)), min(leave, max(low, high))
    return enter <= leave


@_inlined
def _intersect(geometry: SceneGeometry, solid: int, origin: Vector, direction: Vector) -> float:
    """Compute the distance at which a ray enters a solid, or `_FAR` if it misses."""
    enter, leave = 0.0, _FAR
    for plane in range(geometry.first_plane[solid], geometry.first_plane[solid + 1]):
        normal = _row(geometry.planes, plane)
        gap, approach = geometry.planes[plane, 3] - _dot(normal, origin), _dot(normal, direction)
        if approach < -1e-12:
            enter = max(enter, gap / approach)
        else:
            leave = min(leave, gap / max(approach, 1e-12))
        if enter > leave:
            return _FAR
    return enter


def surface_distance(geometry: SceneGeometry, points: Floats) -> Floats:
    """Compute each point's distance to the nearest surface, or its greatest depth in a solid."""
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
        point = _row(points, index)
        nearest = point[2]
        for widen in range(2):  # the point's own cell comes first, to narrow the search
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


@_inlined
def _cells(geometry: SceneGeometry, point: Vector, axis: int, reach: float) -> range:
    position = point[axis] - geometry.corner[axis]
    low, high = int((position - reach) // CELL), int((position + reach) // CELL)
    return range(max(low, 0), min(high + 1, geometry.shape[axis]))


@_inlined
def _nearer(
    geometry: SceneGeometry, solid: int, point: Vector, nearest: float, pushes: Floats
) -> float:
    """Return the smaller of `nearest` and the signed distance from a point to a solid."""
    planes = geometry.planes
    first, last = geometry.first_plane[solid], geometry.first_plane[solid + 1]
    at_least = -1e9
    for plane in range(first, last):
        at_least = max(at_least, _dot(_row(planes, plane), point) - planes[plane, 3])
        pushes[plane] = 0.0
    if at_least <= 1e-9 or at_least >= nearest:
        return min(at_least, nearest)
    closest = point
    for _ in range(500):  # Hildreth's projection onto an intersection of half-spaces
        change = 0.0
        for plane in range(first, last):
            push = max(_dot(_row(planes, plane), closest) - planes[plane, 3], -pushes[plane])
            closest = _madd(closest, _row(planes, plane), -push)
            pushes[plane] += push
            change += abs(push)
        if change < 1e-7:
            break
    gap = _madd(point, closest, -1.0)
    return min(float(_dot(gap, gap) ** 0.5), nearest)


def render(
    world: Scene, pose: Floats, rays: Floats, *, antialias: bool, light: Light = _DAYLIGHT
) -> tuple[UInt8s, Array]:
    """Render a camera image with sun, shadows, sky, one reflection and haze.

    Args:
        world: The scene.
        pose: The (4, 4) transform from the camera's frame to the world.
        rays: The (H, W, 3) direction of each pixel, in the camera's frame.
        antialias: Cast four more rays for each pixel on an edge. Otherwise edges are only blurred.
        light: The lighting.

    Returns:
        The (H, W, 3) uint8 RGB image, and the (H, W) index of the solid at each pixel's centre.
    """
    middle = rays[len(rays) // 2, rays.shape[1] // 2 - 1 :]
    pixel_angle = float(np.linalg.norm(middle[1] - middle[0]))

    def shade(batch: Floats) -> tuple[UInt8s, Array]:
        colors, solids = np.empty(batch.shape, np.uint8), np.empty(batch.shape[:-1], np.int32)
        flat = batch.reshape(-1, 3), pixel_angle, colors.reshape(-1, 3), solids.reshape(-1)
        _shade(world.geometry, world.shading, light, np.ascontiguousarray(pose), *flat)
        return colors, solids

    image, solids = shade(rays)
    if antialias:
        v, u = np.nonzero(_edges(image)[:-1, :-1])
        centre = rays[v, u]
        right, down = rays[v, u + 1] - centre, rays[v + 1, u] - centre
        samples = [shade(centre + du * right + dv * down)[0] for du, dv in _SUBPIXELS]
        image[v, u] = (np.sum(samples, axis=0, dtype=np.uint16) + 2) // 4
    return _add_blur_and_noise(image, 0.35 if antialias else 0.55, pose), solids


def _edges(image: UInt8s) -> Array:
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    return cv2.cvtColor(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, cross), cv2.COLOR_RGB2GRAY) > 14


def _add_blur_and_noise(image: UInt8s, blur: float, pose: Floats) -> UInt8s:
    """Add lens blur and sensor noise. The pose seeds the noise, so it changes between frames."""
    height, width = image.shape[:2]
    top, left = np.random.default_rng(np.frombuffer(pose.tobytes(), np.uint32)).integers(64, size=2)
    noise = _noise(height + 64, width + 64)[top : top + height, left : left + width]
    soft = cv2.GaussianBlur(image, (3, 3), blur)
    return np.asarray(cv2.add(soft, noise, dtype=cv2.CV_8U), np.uint8)


@cache
def _noise(height: int, width: int) -> Array:
    return np.random.default_rng(0).integers(-1, 2, (height, width, 3), np.int8)


@kernel
def _shade(
    geometry: SceneGeometry,
    shading: Shading,
    light: Light,
    pose: Floats,
    rays: Floats,
    pixel_angle: float,
    colors: UInt8s,
    solids: Array,
) -> None:
    """Fill `colors` (N, 3) and `solids` (N,) for `rays` (N, 3), which `pose` maps to the world."""
    for pixel in range(len(rays)):
        ray = _row(rays, pixel)
        direction = _unit(
            (_dot(_row(pose, 0), ray), _dot(_row(pose, 1), ray), _dot(_row(pose, 2), ray))
        )
        point = pose[0, 3], pose[1, 3], pose[2, 3]
        color, share = (0.0, 0.0, 0.0), 1.0
        for bounce in range(2):
            distance, solid = _trace(geometry, point, direction)
            if bounce == 0:
                solids[pixel] = solid
            if solid == SKY:
                color = _madd(color, _sky(shading, light, direction), share)
                break
            point = _madd(point, direction, distance - 1e-4)
            normal = _normal(geometry, solid, point, shading.surfaces[solid, scene.ROUNDING] + 3e-4)
            facing = abs(_dot(normal, direction))
            blur = distance * pixel_angle / (facing + 0.01) ** 0.5
            brightness = _texture(shading, solid, point, normal, blur)
            lit = _lit(geometry, shading, light, solid, point, normal)
            gloss, haze = (
                shading.surfaces[solid, scene.GLOSS],
                distance / (distance + light.visibility),
            )
            mirrored = gloss * (1 + 2 * (1 - facing) ** 3)
            color = _madd(color, light.horizon, share * haze)
            color = _madd(color, lit, share * (1 - haze) * (1 - mirrored) * brightness)
            share *= (1 - haze) * mirrored
            if share < 0.02:
                break
            point, direction = (_madd(point, normal, 0.02), _madd(direction, normal, 2 * facing))
        for channel in range(3):
            colors[pixel, channel] = _tone_map(color[channel])


@_inlined
def _normal(geometry: SceneGeometry, solid: int, point: Vector, rounding: float) -> Vector:
    """Compute a smooth normal by blending the faces within `rounding` metres of the point."""
    normal, per_metre = (0.0, 0.0, 0.0), 1 / rounding
    for plane in range(geometry.first_plane[solid], geometry.first_plane[solid + 1]):
        face = _row(geometry.planes, plane)
        weight = max(0.0, 1 + (_dot(face, point) - geometry.planes[plane, 3]) * per_metre)
        normal = _madd(normal, face, weight * weight)
    return _unit(normal)


@_inlined
def _lit(
    geometry: SceneGeometry, shading: Shading, light: Light, solid: int, hit: Vector, normal: Vector
) -> Vector:
    """Compute the diffuse colour of a surface point, from ambient light and direct sunlight."""
    received = _lerp(light.from_below, light.from_above, 0.5 + 0.5 * normal[2])
    if hit[2] < 0.7:
        x = (hit[0] - geometry.corner[0]) / scene.OCCLUSION_TEXEL - 0.5
        y = (hit[1] - geometry.corner[1]) / scene.OCCLUSION_TEXEL - 0.5
        if 0 <= x < shading.occlusion.shape[0] - 1 and 0 <= y < shading.occlusion.shape[1] - 1:
            hidden = _bilinear(shading.occlusion, x, y, -1) / 255 * (0.7 - hit[2]) * 1.25
            received = _madd(received, received, -hidden)
    sunlit = _dot(normal, light.to_sun)
    if sunlit > 0 and _trace(geometry, _madd(hit, normal, 0.01), light.to_sun)[1] == SKY:
        received = _madd(received, light.sun, sunlit)
    red, green, blue = _row(shading.surfaces, solid)
    return red * received[0], green * received[1], blue * received[2]


@_inlined
def _texture(shading: Shading, solid: int, point: Vector, normal: Vector, blur: float) -> float:
    """Compute a texture's brightness factor, faded so that pixels of `blur` metres do not alias."""
    contrast = shading.surfaces[solid, scene.CONTRAST]
    if contrast == 0:
        return 1.0
    density = shading.surfaces[solid, scene.TEXELS_PER_METRE]
    u, v = point[0], point[1]
    if abs(normal[2]) < 0.6:
        u, v = 1.5 * point[2], point[0] if abs(normal[1]) > abs(normal[0]) else point[1]
    texture = shading.textures[int(shading.surfaces[solid, scene.TEXTURE])]
    value = _bilinear(texture, u * density, v * density, TEXELS - 1)
    return max(0.1, float(1 + contrast * value / (1 + 0.25 * blur * density)))


@_inlined
def _sky(shading: Shading, light: Light, direction: Vector) -> Vector:
    height = max(direction[2], 0.0)
    clear = _lerp(light.zenith, light.horizon, (1 - height) ** 5)
    reach = 84 / (height + 0.22)
    cover = _bilinear(shading.textures[0], direction[0] * reach, direction[1] * reach, TEXELS - 1)
    cover = min(max(1.15 * cover - 0.6, 0.0), 1.0)
    clouded = _lerp(clear, light.cloud, cover * cover * (3 - 2 * cover) * min(8 * height, 0.9))
    return _madd(clouded, light.sun, 0.004 / (1.001 - min(_dot(direction, light.to_sun), 1.0)))


@_inlined
def _bilinear(table: Array, u: float, v: float, wrap_mask: int) -> float:
    i, j = int(np.floor(u)), int(np.floor(v))
    a, b = u - i, v - j
    i0, i1, j0, j1 = i & wrap_mask, (i + 1) & wrap_mask, j & wrap_mask, (j + 1) & wrap_mask
    near, far = (
        table[i0, j0] * (1 - b) + table[i0, j1] * b,
        table[i1, j0] * (1 - b) + table[i1, j1] * b,
    )
    return float(near * (1 - a) + far * a)


@_inlined
def _tone_map(linear: float) -> int:
    """Convert a linear value to 8 bits, with a gamma of 2 and compressed highlights."""
    if linear > 0.7:
        linear = 1 - 0.09 / (linear - 0.4)
    return int(255 * max(linear, 0.0) ** 0.5 + 0.5)
