"""Pictures of a scene."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from tasnir_a2d2.synthetic.scene import Scene
from tasnir_a2d2.synthetic.shading import Light, shade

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
