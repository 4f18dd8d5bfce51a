"""Pictures of a scene.

The colour that a ray sees: sun, shadow, sky, one reflection and haze.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from tasnir_a2d2.synthetic import scene
from tasnir_a2d2.synthetic.raycast import (
    Vector,
    dot,
    first_hit,
    kernel,
    mixed,
    moved,
    row,
    step,
    unit,
)
from tasnir_a2d2.synthetic.scene import TEXELS, Looks, Scene, SceneGeometry


class Light(NamedTuple):
    """Colours are linear, with 1 for white."""

    to_sun: Vector = (-0.47, -0.58, 0.665)
    sun: Vector = (1.12, 0.98, 0.76)
    from_above: Vector = (0.40, 0.48, 0.64)
    from_below: Vector = (0.50, 0.45, 0.40)
    zenith: Vector = (0.07, 0.25, 0.80)
    horizon: Vector = (0.74, 0.86, 1.0)
    cloud: Vector = (1.7, 1.66, 1.6)
    visibility: float = 700.0  # metres at which haze hides half


@kernel
def shade(
    geometry: SceneGeometry,
    looks: Looks,
    light: Light,
    pose: Floats,
    rays: Floats,
    pixel_angle: float,
    colors: UInt8s,
    solids: Array,
) -> None:
    """Fill `colors` (N, 3) and `solids` (N,) for `rays` (N, 3), which `pose` takes to the world."""
    for pixel in range(len(rays)):
        ray = row(rays, pixel)
        direction = unit((dot(row(pose, 0), ray), dot(row(pose, 1), ray), dot(row(pose, 2), ray)))
        point = pose[0, 3], pose[1, 3], pose[2, 3]
        color, share = (0.0, 0.0, 0.0), 1.0
        for bounce in range(2):
            distance, solid = first_hit(geometry, point, direction)
            if bounce == 0:
                solids[pixel] = solid
            if solid == scene.SKY:
                color = moved(color, _sky(looks, light, direction), share)
                break
            point = moved(point, direction, distance - 1e-4)
            normal = _normal(geometry, solid, point, looks.surfaces[solid, scene.ROUNDING] + 3e-4)
            facing = abs(dot(normal, direction))
            blur = distance * pixel_angle / (facing + 0.01) ** 0.5
            brightness = _pattern(looks, solid, point, normal, blur)
            lit = _lit(geometry, looks, light, solid, point, normal)
            gloss, haze = (
                looks.surfaces[solid, scene.GLOSS],
                distance / (distance + light.visibility),
            )
            mirrored = gloss * (1 + 2 * (1 - facing) ** 3)
            color = moved(color, light.horizon, share * haze)
            color = moved(color, lit, share * (1 - haze) * (1 - mirrored) * brightness)
            share *= (1 - haze) * mirrored
            if share < 0.02:
                break
            point, direction = moved(point, normal, 0.02), moved(direction, normal, 2 * facing)
        for channel in range(3):
            colors[pixel, channel] = _tone(color[channel])


@step
def _normal(geometry: SceneGeometry, solid: int, point: Vector, rounding: float) -> Vector:
    """A blend of the faces within `rounding` of the point."""
    normal, per_metre = (0.0, 0.0, 0.0), 1 / rounding
    for plane in range(geometry.first_plane[solid], geometry.first_plane[solid + 1]):
        face = row(geometry.planes, plane)
        weight = max(0.0, 1 + (dot(face, point) - geometry.planes[plane, 3]) * per_metre)
        normal = moved(normal, face, weight * weight)
    return unit(normal)


@step
def _lit(
    geometry: SceneGeometry, looks: Looks, light: Light, solid: int, point: Vector, normal: Vector
) -> Vector:
    received = mixed(light.from_below, light.from_above, 0.5 + 0.5 * normal[2])
    if point[2] < 0.7:
        x = (point[0] - geometry.corner[0]) / scene.SHADE_TEXEL - 0.5
        y = (point[1] - geometry.corner[1]) / scene.SHADE_TEXEL - 0.5
        if 0 <= x < looks.contact_shade.shape[0] - 1 and 0 <= y < looks.contact_shade.shape[1] - 1:
            hidden = _bilinear(looks.contact_shade, x, y, -1) / 255 * (0.7 - point[2]) * 1.25
            received = moved(received, received, -hidden)
    sunlit = dot(normal, light.to_sun)
    if sunlit > 0 and first_hit(geometry, moved(point, normal, 0.01), light.to_sun)[1] == scene.SKY:
        received = moved(received, light.sun, sunlit)
    red, green, blue = row(looks.surfaces, solid)
    return red * received[0], green * received[1], blue * received[2]


@step
def _pattern(looks: Looks, solid: int, point: Vector, normal: Vector, blur: float) -> float:
    """The texture's factor, which fades where a pixel of `blur` metres would alias it."""
    contrast = looks.surfaces[solid, scene.CONTRAST]
    if contrast == 0:
        return 1.0
    density = looks.surfaces[solid, scene.TEXELS_PER_METRE]
    u, v = point[0], point[1]
    if abs(normal[2]) < 0.6:
        u, v = 1.5 * point[2], point[0] if abs(normal[1]) > abs(normal[0]) else point[1]
    texture = looks.textures[int(looks.surfaces[solid, scene.TEXTURE])]
    value = _bilinear(texture, u * density, v * density, TEXELS - 1)
    return max(0.1, float(1 + contrast * value / (1 + 0.25 * blur * density)))


@step
def _sky(looks: Looks, light: Light, direction: Vector) -> Vector:
    height = max(direction[2], 0.0)
    clear = mixed(light.zenith, light.horizon, (1 - height) ** 5)
    reach = 84 / (height + 0.22)
    cover = _bilinear(looks.textures[0], direction[0] * reach, direction[1] * reach, TEXELS - 1)
    cover = min(max(1.15 * cover - 0.6, 0.0), 1.0)
    clouded = mixed(clear, light.cloud, cover * cover * (3 - 2 * cover) * min(8 * height, 0.9))
    return moved(clouded, light.sun, 0.004 / (1.001 - min(dot(direction, light.to_sun), 1.0)))


@step
def _bilinear(table: Array, u: float, v: float, wrap_mask: int) -> float:
    i, j = int(np.floor(u)), int(np.floor(v))
    a, b = u - i, v - j
    i0, i1, j0, j1 = i & wrap_mask, (i + 1) & wrap_mask, j & wrap_mask, (j + 1) & wrap_mask
    near, far = (
        table[i0, j0] * (1 - b) + table[i0, j1] * b,
        table[i1, j0] * (1 - b) + table[i1, j1] * b,
    )
    return float(near * (1 - a) + far * a)


@step
def _tone(linear: float) -> int:
    """Gamma 2, with highlights rolled off."""
    if linear > 0.7:
        linear = 1 - 0.09 / (linear - 0.4)
    return int(255 * max(linear, 0.0) ** 0.5 + 0.5)


DAYLIGHT = Light()
_SUBPIXELS = (0.125, 0.375), (0.375, -0.125), (-0.125, -0.375), (-0.375, 0.125)
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def in_threads(work: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> list[_Result]:
    """Kernels, NumPy and OpenCV all free the GIL. Each thread holds a frame, hence the cap."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 6)) as pool:
        return list(pool.map(work, jobs))


def render(
    scene: Scene, pose: Floats, rays: Floats, *, antialias: bool, light: Light = DAYLIGHT
) -> tuple[UInt8s, Array]:
    """The (H, W, 3) RGB picture and the (H, W) solid at each pixel's centre.

    `rays` is (H, W, 3) in a frame that the 4x4 `pose` takes to the world. With `antialias`,
    edges get four more rays; without, they are only softened.
    """
    middle = rays[len(rays) // 2, rays.shape[1] // 2 - 1 :]
    pixel_angle = float(np.linalg.norm(middle[1] - middle[0]))

    def trace(some: Floats) -> tuple[UInt8s, Array]:
        colors, solids = np.empty(some.shape, np.uint8), np.empty(some.shape[:-1], np.int32)
        flat = some.reshape(-1, 3), pixel_angle, colors.reshape(-1, 3), solids.reshape(-1)
        shade(scene.geometry, scene.looks, light, np.ascontiguousarray(pose), *flat)
        return colors, solids

    image, solids = trace(rays)
    if antialias:
        v, u = np.nonzero(_edges(image)[:-1, :-1])
        centre = rays[v, u]
        right, down = rays[v, u + 1] - centre, rays[v + 1, u] - centre
        samples = [trace(centre + du * right + dv * down)[0] for du, dv in _SUBPIXELS]
        image[v, u] = (np.sum(samples, axis=0, dtype=np.uint16) + 2) // 4
    return _as_recorded(image, 0.35 if antialias else 0.55, pose), solids


def _edges(image: UInt8s) -> Array:
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    return cv2.cvtColor(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, cross), cv2.COLOR_RGB2GRAY) > 14


def _as_recorded(image: UInt8s, blur: float, pose: Floats) -> UInt8s:
    """With the lens's softness, and sensor noise that changes as the camera moves."""
    height, width = image.shape[:2]
    top, left = np.random.default_rng(np.frombuffer(pose.tobytes(), np.uint32)).integers(64, size=2)
    noise = _noise(height + 64, width + 64)[top : top + height, left : left + width]
    soft = cv2.GaussianBlur(image, (3, 3), blur)
    return np.asarray(cv2.add(soft, noise, dtype=cv2.CV_8U), np.uint8)


@cache
def _noise(height: int, width: int) -> Array:
    return np.random.default_rng(0).integers(-1, 2, (height, width, 3), np.int8)
