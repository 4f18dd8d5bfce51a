"""The town: four streets that leave one crossing at the world's origin.

World x is east, y north and z up, with the road at z = 0. Nothing in it moves. The lanes that
a drive uses (in from the south, out to the west or east) are kept clear.

A track through meadows, in TAS500's classes.

Living leaves are bright in the near infrared. Three pairs look alike only in visible light:
bushes and camouflage nets, dry grass and soil, forest and green huts.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from tasnir_a2d2.synthetic import models as roadside
from tasnir_a2d2.synthetic import models as vehicles
from tasnir_a2d2.synthetic.models import foliage, tree
from tasnir_a2d2.synthetic.scene import (
    Model,
    Paint,
    Placed,
    Scene,
    Span,
    Texture,
    around,
    assemble,
    blob,
    box,
    rod,
)

LANE = 1.75
_PARKING, _KERB, _FRONTS, _ZEBRA = 3.5, 5.7, 10.0, 10.5
_PAVEMENT_HEIGHT = 0.12
_EAST, _NORTH, _WEST, _SOUTH = range(4)
_FIRST_CAR = {_EAST: 17.5, _NORTH: 30, _WEST: 17.5, _SOUTH: 33}

_ASPHALT = Paint("RD normal street", 0x686A70, contrast=0.06, texture_size=6)
_BAYS = Paint("Parking area", 0x86847F, texture=Texture.TILES, contrast=0.1, texture_size=2)
_SLABS = Paint("Sidewalk", 0xC2BAAC, texture=Texture.TILES, contrast=0.07)
_STONE = Paint("Curbstone", 0xD2D0CA, contrast=0.05)
_LAWN = replace(roadside.LEAVES, color=0x76A648, contrast=0.08)


def town(seed: int, path: ArrayLike = 0) -> Scene:
    """Streets long enough for a drive through the points `path`, given as x + iy."""
    things = []
    for arm in _EAST, _NORTH, _WEST, _SOUTH:
        travel = float(np.max(np.real(np.asarray(path) / 1j**arm)))
        length = max(100.0 if arm == _NORTH else 80.0, travel + 55)
        rng = np.random.default_rng([seed, arm])
        street = [*_road(length), *_traffic(rng, arm, length), *_dead_end(rng, length)]
        for side in 1, -1:
            has_park = (arm, side) == (_NORTH, 1)
            street += _houses(rng, length, side, has_park) + _kerbside(rng, length, side)
        things += [thing.within(0, 0, arm * np.pi / 2) for thing in street]
    return assemble(_ASPHALT, things)


def _road(length: float) -> Iterator[Placed]:
    """A street runs outwards along +x. Traffic comes in at y > 0."""
    yield _marking("Solid line", (_ZEBRA + 3.0, _ZEBRA + 3.4), (0, _PARKING))
    yield _marking("Solid line", (_ZEBRA + 3.0, 22), around(0, 0.07))
    for x in np.arange(25, length, 7.0):
        yield _marking("Dashed line", (x, x + 3), around(0, 0.07))
    for y in np.arange(-5, 5.1, 1.0):
        yield _marking("Zebra crossing", around(_ZEBRA, 1.7), around(y, 0.26))
    for side in 1, -1:
        yield _marking("Solid line", (16, length), around(side * _PARKING, 0.06))
        kerb, back = side * (_KERB + 0.2), side * (_FRONTS + 2)
        bays = box((16, length), (side * _PARKING, kerb), (0, 0.001), _BAYS)
        stones = box((_KERB, length), (side * _KERB, kerb), (0, 0.13), _STONE, 0.03)
        slabs = box((_KERB + 0.2, length), (kerb, back), (0, _PAVEMENT_HEIGHT), _SLABS)
        yield Placed([bays, stones, slabs])
    yield Placed(roadside.traffic_light(), _ZEBRA + 2.6, _KERB + 0.6)


def _marking(label: str, x: Span, y: Span) -> Placed:
    return Placed([box(x, y, (0, 0.002), Paint(label, 0xEDEBE4, contrast=0.04))])


def _houses(rng: Generator, length: float, side: int, has_park: bool) -> list[Placed]:
    # A corner belongs to the street on whose left it lies.
    x = _FRONTS if side == 1 else _FRONTS + roadside.HOUSE_DEPTH + 1.3
    things = []
    if has_park:
        things, x = _park(rng), 36.0
    while x < length:
        width, y = rng.uniform(9, 15), side * (_FRONTS + rng.uniform(0, 1.2))
        things.append(_facing_road(roadside.house(rng, width), x + width * (side == -1), y))
        x += width
    return things


def _facing_road(model: Model, x: float, y: float) -> Placed:
    return Placed(model, x, y, 0.0 if y > 0 else np.pi)


def _park(rng: Generator) -> list[Placed]:
    things = [Placed([box((_FRONTS, 36), (_FRONTS, 45), (0, 0.16), _LAWN)])]
    for x, y in (14, 14), (22, 13), (30, 15), (18, 20), (27, 24), (26, 36):
        things.append(Placed(roadside.tree(rng, rng.uniform(1.1, 1.6)), x, y))
    things += [Placed(roadside.house(rng, 13), x, 45) for x in (21, 34, 47)]
    things += [Placed(roadside.house(rng, 12), 36, y, -np.pi / 2) for y in (34, 46)]
    for x in np.arange(11.0, 35, 1.3):
        middle = np.array([x, _FRONTS + 1, 0.5])
        things.append(Placed([roadside.foliage(rng, middle, rng.uniform(0.6, 0.9))]))
    return things


def _dead_end(rng: Generator, length: float) -> Iterator[Placed]:
    for y in 18, 6, -6:
        yield Placed(roadside.house(rng, 12), length, y, -np.pi / 2)


def _kerbside(rng: Generator, length: float, side: int) -> list[Placed]:
    colors = (0xD22630, 0xF7F7F4) if side == 1 else (0xF7F7F4, 0x1D5FBF)
    things = [Placed(roadside.sign(*colors), rng.uniform(14.5, 16), side * (_KERB + 0.6))]
    for index, x in enumerate(np.arange(19 + side * 2, length - 3, 8.0)):
        model = roadside.tree(rng, rng.uniform(0.85, 1.1)) if index % 3 else roadside.street_lamp()
        things.append(_facing_road(model, x + rng.uniform(-1, 1), side * (_KERB + 0.9)))
    for x in np.arange(19.5, length - 4, 5.8):
        if rng.random() < 0.65:
            things.append(_car(rng, x + rng.uniform(-0.4, 0.4), side * 4.62))
    for x in np.arange(12, length - 12, 15.0) + rng.uniform(0, 9):
        walker = _standing_on_pavement(vehicles.pedestrian(int(rng.choice(vehicles.SHIRT_COLORS))))
        heading = rng.choice([0, np.pi])
        things.append(Placed(walker, x, side * rng.uniform(7.5, 8.8), heading, "Pedestrian"))
    return things


def _standing_on_pavement(model: Model) -> Model:
    lift = np.array([0, 0, 0, _PAVEMENT_HEIGHT])
    return [replace(solid, planes=solid.planes + solid.planes[:, 2:3] * lift) for solid in model]


def _traffic(rng: Generator, arm: int, length: float) -> Iterator[Placed]:
    shirt, other_shirt = map(int, rng.choice(vehicles.SHIRT_COLORS[:4], 2, replace=False))
    if arm == _NORTH:
        lorry = vehicles.truck(int(rng.choice(vehicles.CAR_COLORS[::2])))
        yield Placed(lorry, rng.uniform(18, 19), LANE, np.pi, "Truck")
        yield _car(rng, rng.uniform(5, 7), -LANE)
        yield _car(rng, rng.uniform(26, 40), -LANE)
    if arm == _SOUTH:
        walker = vehicles.pedestrian(shirt)
        yield Placed(walker, _ZEBRA, rng.uniform(4.7, 5.1), -np.pi / 2, "Pedestrian")
        yield Placed(vehicles.cyclist(other_shirt), rng.uniform(14, 15), -2.6, -0.35, "Cyclist")
    for x in np.arange(_FIRST_CAR[arm], length - 8, 19.0):
        yield _car(rng, x + rng.uniform(0, 3), -LANE if arm == _SOUTH else LANE)


def _car(rng: Generator, x: float, y: float) -> Placed:
    """Facing the way that traffic goes on its side."""
    tall = bool(rng.random() < 0.3)
    model = vehicles.car(int(rng.choice(vehicles.CAR_COLORS)), tall)
    return Placed(
        model, x, y, np.pi * (y > 0) + rng.uniform(-0.03, 0.03), "VanSUV" if tall else "Car"
    )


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
_TRACK_ASPHALT = Paint("asphalt", 0x63656A, contrast=0.06, nir=0.11)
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
    stretches = (_TRACK_ASPHALT, _GRAVEL), (_GRAVEL, _SOIL), (_SOIL, _SOIL)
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
