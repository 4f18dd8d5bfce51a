"""A track through meadows, in TAS500's classes.

Living leaves are bright in the near infrared. Three pairs look alike only in visible light:
bushes and camouflage nets, dry grass and soil, forest and green huts.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from tasnir_a2d2.synthetic.roadside import foliage, tree
from tasnir_a2d2.synthetic.scene import Placed, Scene, assemble
from tasnir_a2d2.synthetic.solids import Model, Paint, blob, box, rod
from tasnir_a2d2.synthetic.textures import Texture

LENGTH = 130.0

_LEAFY = Paint("bush", 0x55853C, texture=Texture.LEAVES, contrast=0.25, texture_size=4, nir=0.5)
_MEADOW = replace(_LEAFY, label="low grass", color=0x7C9F4A, contrast=0.14, nir=0.46)
_HIGH_GRASS = replace(_LEAFY, label="high grass", color=0x8A9E4C, nir=0.58)
_CROWN = replace(_LEAFY, label="tree crown", color=0x5A8C3E, nir=0.62)
_FOREST = replace(_LEAFY, label="forest", color=0x3F6A3C, texture_size=14, nir=0.36)
_TRUNK = replace(_LEAFY, label="tree trunk", color=0x6B5540, nir=0.22)
_CAMOUFLAGE = replace(_LEAFY, label="misc. object", nir=0.09)
_HUT = replace(_FOREST, label="building", contrast=0.06, nir=0.07)
_SOIL = Paint("soil", 0x94794F, contrast=0.14, nir=0.24)
_DRY_GRASS = replace(_SOIL, label="low grass", color=0x988050, nir=0.48)
_GRAVEL = Paint("gravel", 0xA29D92, contrast=0.25, texture_size=9, nir=0.3)
_ASPHALT = Paint("asphalt", 0x63656A, contrast=0.06, nir=0.11)
_POLE = Paint("pole", 0x8A8478, nir=0.25)


def track(x: float) -> tuple[float, float]:
    """The y and the heading of the track's middle."""
    return 4 * np.sin(x / 17), np.arctan(4 / 17 * np.cos(x / 17))


def countryside(rng: Generator) -> Scene:
    def clumps(paint: Paint) -> list[Model]:
        return [_shrub(rng, paint) for _ in range(4)]

    trees = [tree(rng, rng.uniform(0.8, 1.5), _CROWN, _TRUNK) for _ in range(5)]
    patches = [_patch(rng, paint) for paint in 3 * (_SOIL, _DRY_GRASS)]
    things = [
        *_surfacing(rng),
        *_forest(rng),
        *_scattered(rng, patches, 60, 5, 22),
        *_scattered(rng, [_tussocks(rng) for _ in range(4)], 45, 4.5, 16),
        *_scattered(rng, clumps(_LEAFY), 40, 4.5, 24),
        *_scattered(rng, clumps(_CAMOUFLAGE), 10, 4.5, 12),
        *_scattered(rng, trees, 36, 5, 30),
        *_scattered(rng, [_hut()], 4, 12, 26),
        *_scattered(rng, [[rod((0, 0, 0), (0, 0, 3.5), 0.05, _POLE)]], 16, 2.8, 3.4),
    ]
    return assemble(_MEADOW, things)


def _scattered(
    rng: Generator, models: list[Model], count: int, nearest: float, farthest: float
) -> Iterator[Placed]:
    """Evenly along the track, at a distance to either side."""
    for x in (np.arange(count) + rng.random(count)) * LENGTH / count:
        y = track(x)[0] + rng.choice([-1, 1]) * rng.uniform(nearest, farthest)
        yield Placed(models[rng.integers(len(models))], x, y, rng.uniform(0, 2 * np.pi))


def _surfacing(rng: Generator) -> Iterator[Placed]:
    """Stretches of asphalt, gravel and soil, with verges."""
    stretches = (_ASPHALT, _GRAVEL), (_GRAVEL, _SOIL), (_SOIL, _SOIL)
    phase = rng.uniform(0, 60)
    for x in np.arange(-5, LENGTH, 0.8):
        middle, verge = stretches[int((x + phase) // 18) % 3]
        lane = box((-0.6, 0.6), (-1.7, 1.7), (0, 0.02), middle)
        sides = _disc(rng.uniform(2.1, 2.5), 0.01, verge)
        yield Placed([lane, *sides], x, *track(x))


def _forest(rng: Generator) -> Iterator[Placed]:
    edge = [(x, side * 42.0) for x in np.arange(-5, LENGTH, 3.0) for side in (-1, 1)]
    for x, y in edge + [(LENGTH, y) for y in np.arange(-42.0, 42, 3)]:
        radius, height = rng.uniform(2.5, 4), rng.uniform(7, 14)
        crown = blob((0, 0, 1), (radius, radius, height), _FOREST, rng.uniform(0, 6))
        yield Placed([crown], x + rng.uniform(-3, 3), y + rng.uniform(-3, 3))


def _disc(radius: float, height: float, paint: Paint) -> Model:
    return [replace(rod((0, 0, -0.1), (0, 0, height), radius, paint, sides=14), rounding=0)]


def _patch(rng: Generator, paint: Paint) -> Model:
    return _disc(rng.uniform(1.5, 3.2), rng.uniform(0.002, 0.008), paint)


def _shrub(rng: Generator, paint: Paint) -> Model:
    middles = rng.uniform((-0.8, -0.8, 0.3), (0.8, 0.8, 1.0), (5, 3))
    return [foliage(rng, middle, rng.uniform(0.5, 0.9), paint) for middle in middles]


def _tussocks(rng: Generator) -> Model:
    blades = []
    for x, y in rng.normal(0, 0.75, (45, 2)).clip(-1.6, 1.6):
        height, lean = rng.uniform(0.6, 1.1), rng.uniform(-0.1, 0.1, 2)
        sides = [(1, 0, 0.14), (-1, 0, 0.14), (0, 1, 0.14), (0, -1, 0.14)]
        normals = [(nx, ny, nz - nx * lean[0] - ny * lean[1]) for nx, ny, nz in sides]
        bounds = box((x - 0.25, x + 0.25), (y - 0.25, y + 0.25), (0, height), _HIGH_GRASS, 0.03)
        blades.append(bounds.cut(normals, [(x, y, height)]))
    return blades


def _hut() -> Model:
    walls = box((-2.5, 2.5), (-1.8, 1.8), (0, 3.4), _HUT)
    return [walls.cut_both_sides((0, 0.6, 1), (0, 0, 3.4))]
