"""The synthetic town: four streets that meet at a crossing, and the models that stand in them.

The world has x east, y north and z up, in metres, with its origin on the road in the middle of the
crossing. Nothing in it moves. The lanes that a drive uses (in from the south, and out to the west
or east) are kept clear.

Each model stands on z = 0. Vehicles and people face +x. Houses and lamps have the road towards -y.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from tasnir_a2d2.synthetic.scene import (
    Model,
    Paint,
    Placed,
    Scene,
    Solid,
    Span,
    Texture,
    around,
    assemble,
    blob,
    box,
    prism,
    rod,
)

LANE = 1.75  # from the middle of the road to the middle of a lane
_PARKING, _KERB, _FRONTS, _ZEBRA = 3.5, 5.7, 10.0, 10.5  # distances from the middle of a road
_PAVEMENT_HEIGHT = 0.12
_EAST, _NORTH, _WEST, _SOUTH = range(4)
_FIRST_CAR = {_EAST: 17.5, _NORTH: 30, _WEST: 17.5, _SOUTH: 33}
_HOUSE_DEPTH = 11.0
_STOREY = 3.1
_WALLS = 0xEFDDB8, 0xD98B66, 0xF2EEE4, 0xA9C6D6, 0xE8BE6E, 0xB5604A, 0xC3CFAE, 0xE5B9A8
_ROOFS = 0xA9503A, 0x5A606B, 0x93503F
_AWNINGS = 0xC23B33, 0x2A7A66, 0x2D5A94, 0xE5A42E
_CAR_COLORS = 0xC8282D, 0xECEEF0, 0x1F5FB0, 0x30343C, 0xF0B429, 0xA9B0B8, 0x1E8C86, 0xE2672A
_SHIRT_COLORS = 0xD9483B, 0x2F7FC1, 0xF2C230, 0x3E9B6B, 0xF1EEE6, 0x8B5BB0
_SIDES = (-1, 1)

_TRIM = Paint("Buildings", 0xF6F3EC)
_GLASS = Paint("Buildings", 0x2A3E52, gloss=0.22)
_STEEL = Paint("Poles", 0x59616A)
_BARK = Paint("Nature object", 0x6B513C, texture=Texture.LEAVES, contrast=0.15, texture_size=2)
LEAVES = Paint("Nature object", 0x5E9440, texture=Texture.LEAVES, contrast=0.16, texture_size=5)
_ASPHALT = Paint("RD normal street", 0x686A70, contrast=0.06, texture_size=6)
_BAYS = Paint("Parking area", 0x86847F, texture=Texture.TILES, contrast=0.1, texture_size=2)
_SLABS = Paint("Sidewalk", 0xC2BAAC, texture=Texture.TILES, contrast=0.07)
_STONE = Paint("Curbstone", 0xD2D0CA, contrast=0.05)
_LAWN = replace(LEAVES, color=0x76A648, contrast=0.08)


def town(seed: int, path: ArrayLike = 0) -> Scene:
    """Build the town, with streets long enough for a drive through the points `path` (x + iy)."""
    items = []
    for arm in _EAST, _NORTH, _WEST, _SOUTH:
        travel = float(np.max(np.real(np.asarray(path) / 1j**arm)))
        length = max(100.0 if arm == _NORTH else 80.0, travel + 55)
        rng = np.random.default_rng([seed, arm])
        street = [*_road(length), *_traffic(rng, arm, length), *_dead_end(rng, length)]
        for side in 1, -1:
            has_park = (arm, side) == (_NORTH, 1)
            street += _houses(rng, length, side, has_park) + _kerbside(rng, length, side)
        items += [item.transformed(0, 0, arm * np.pi / 2) for item in street]
    return assemble(_ASPHALT, items)


def _road(length: float) -> Iterator[Placed]:
    """Yield the markings and pavements of a street along +x. Incoming traffic is at y > 0."""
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
    yield Placed(_traffic_light(), _ZEBRA + 2.6, _KERB + 0.6)


def _marking(label: str, x: Span, y: Span) -> Placed:
    return Placed([box(x, y, (0, 0.002), Paint(label, 0xEDEBE4, contrast=0.04))])


def _houses(rng: Generator, length: float, side: int, has_park: bool) -> list[Placed]:
    # A corner belongs to the street on whose left it lies.
    x = _FRONTS if side == 1 else _FRONTS + _HOUSE_DEPTH + 1.3
    items = []
    if has_park:
        items, x = _park(rng), 36.0
    while x < length:
        width, y = rng.uniform(9, 15), side * (_FRONTS + rng.uniform(0, 1.2))
        items.append(_facing_road(_house(rng, width), x + width * (side == -1), y))
        x += width
    return items


def _facing_road(model: Model, x: float, y: float) -> Placed:
    return Placed(model, x, y, 0.0 if y > 0 else np.pi)


def _park(rng: Generator) -> list[Placed]:
    items = [Placed([box((_FRONTS, 36), (_FRONTS, 45), (0, 0.16), _LAWN)])]
    for x, y in (14, 14), (22, 13), (30, 15), (18, 20), (27, 24), (26, 36):
        items.append(Placed(tree(rng, rng.uniform(1.1, 1.6)), x, y))
    items += [Placed(_house(rng, 13), x, 45) for x in (21, 34, 47)]
    items += [Placed(_house(rng, 12), 36, y, -np.pi / 2) for y in (34, 46)]
    for x in np.arange(11.0, 35, 1.3):
        middle = np.array([x, _FRONTS + 1, 0.5])
        items.append(Placed([foliage(rng, middle, rng.uniform(0.6, 0.9))]))
    return items


def _dead_end(rng: Generator, length: float) -> Iterator[Placed]:
    for y in 18, 6, -6:
        yield Placed(_house(rng, 12), length, y, -np.pi / 2)


def _kerbside(rng: Generator, length: float, side: int) -> list[Placed]:
    colors = (0xD22630, 0xF7F7F4) if side == 1 else (0xF7F7F4, 0x1D5FBF)
    items = [Placed(_sign(*colors), rng.uniform(14.5, 16), side * (_KERB + 0.6))]
    for index, x in enumerate(np.arange(19 + side * 2, length - 3, 8.0)):
        model = tree(rng, rng.uniform(0.85, 1.1)) if index % 3 else _street_lamp()
        items.append(_facing_road(model, x + rng.uniform(-1, 1), side * (_KERB + 0.9)))
    for x in np.arange(19.5, length - 4, 5.8):
        if rng.random() < 0.65:
            items.append(_random_car(rng, x + rng.uniform(-0.4, 0.4), side * 4.62))
    for x in np.arange(12, length - 12, 15.0) + rng.uniform(0, 9):
        person = _standing_on_pavement(pedestrian(int(rng.choice(_SHIRT_COLORS))))
        heading = rng.choice([0, np.pi])
        items.append(Placed(person, x, side * rng.uniform(7.5, 8.8), heading, "Pedestrian"))
    return items


def _standing_on_pavement(model: Model) -> Model:
    lift = np.array([0, 0, 0, _PAVEMENT_HEIGHT])
    return [replace(solid, planes=solid.planes + solid.planes[:, 2:3] * lift) for solid in model]


def _traffic(rng: Generator, arm: int, length: float) -> Iterator[Placed]:
    shirt, other_shirt = map(int, rng.choice(_SHIRT_COLORS[:4], 2, replace=False))
    if arm == _NORTH:
        model = truck(int(rng.choice(_CAR_COLORS[::2])))
        yield Placed(model, rng.uniform(18, 19), LANE, np.pi, "Truck")
        yield _random_car(rng, rng.uniform(5, 7), -LANE)
        yield _random_car(rng, rng.uniform(26, 40), -LANE)
    if arm == _SOUTH:
        person = pedestrian(shirt)
        yield Placed(person, _ZEBRA, rng.uniform(4.7, 5.1), -np.pi / 2, "Pedestrian")
        yield Placed(_cyclist(other_shirt), rng.uniform(14, 15), -2.6, -0.35, "Cyclist")
    for x in np.arange(_FIRST_CAR[arm], length - 8, 19.0):
        yield _random_car(rng, x + rng.uniform(0, 3), -LANE if arm == _SOUTH else LANE)


def _random_car(rng: Generator, x: float, y: float) -> Placed:
    """Place a random car that faces the direction of traffic on its side of the street."""
    tall = bool(rng.random() < 0.3)
    model = car(int(rng.choice(_CAR_COLORS)), tall)
    yaw = np.pi * (y > 0) + rng.uniform(-0.03, 0.03)
    return Placed(model, x, y, yaw, "VanSUV" if tall else "Car")


def _house(rng: Generator, width: float) -> Model:
    """Make a random house whose front spans x from 0 to `width`, at y = 0."""
    storeys = int(rng.integers(3, 5))
    eaves, along, deep = storeys * _STOREY + 0.7, (0, width), (0, _HOUSE_DEPTH)
    wall = Paint("Buildings", int(rng.choice(_WALLS)), contrast=0.018, texture_size=9)
    tiles = Paint("Buildings", int(rng.choice(_ROOFS)), texture=Texture.TILES, contrast=0.1)
    roof = box(along, (-0.4, _HOUSE_DEPTH + 0.4), (eaves, eaves + 4.2), tiles)
    slopes = [(0, -1, 1.4), (0, 1, 1.4), (-1, 0, 0.6), (1, 0, 0.6)]
    roof = roof.cut(slopes, 2 * [(0, -0.4, eaves), (width, _HOUSE_DEPTH + 0.4, eaves)])
    model = [box(along, deep, (0, eaves), wall), roof]
    for z, reach in (eaves - 0.15, 0.3), (_STOREY + 0.35, 0.1):
        model.append(box((-reach, width + reach), (-reach, deep[1]), around(z, 0.15), _TRIM))
    chimney = rng.uniform(3, width - 3)
    model.append(box(around(chimney, 0.5), (2.6, 3.3), (eaves, eaves + 4.0), wall))
    bays = int(width // 2.6)
    awning = Paint("Buildings", int(rng.choice(_AWNINGS))) if rng.random() < 0.6 else None
    for x in (np.arange(bays) + 0.5) * width / bays:
        model += _shop_front(x, awning)
    for z in np.arange(1, storeys) * _STOREY + 1.3:
        for x in (np.arange(bays) + 0.5) * width / bays:
            model += _window(x, z)
    for z in np.arange(storeys) * _STOREY + 1.3:
        for y in 2.2, 5.5, 8.8:  # these windows pass through the house, to show on both end walls
            model.append(box((-0.04, width + 0.04), around(y, 0.68), (z - 0.1, z + 1.7), _TRIM))
            model.append(box((-0.05, width + 0.05), around(y, 0.55), (z, z + 1.6), _GLASS))
    return model


def _window(x: float, z: float) -> Model:
    return [
        box(around(x, 0.68), (-0.04, 0), (z, z + 1.72), _TRIM),
        box((x - 0.56, x - 0.03), (-0.05, 0), (z + 0.06, z + 1.6), _GLASS),
        box((x + 0.03, x + 0.56), (-0.05, 0), (z + 0.06, z + 1.6), _GLASS),
        box(around(x, 0.78), (-0.17, 0), (z - 0.1, z), _TRIM),
    ]


def _shop_front(x: float, awning: Paint | None) -> Model:
    model = [
        box(around(x, 1.05), (-0.05, 0), (0.55, 2.8), replace(_TRIM, color=0x3C4046)),
        box(around(x, 0.96), (-0.06, 0), (0.65, 2.7), _GLASS),
    ]
    if awning:
        cloth = box(around(x, 1.15), (-1.0, 0), (2.5, 3.2), awning)
        model.append(cloth.cut([(0, -0.55, 1)], [(0, 0, 3.2)]))
    return model


def tree(rng: Generator, size: float = 1.0, leaves: Paint = LEAVES, bark: Paint = _BARK) -> Model:
    """Make a random tree, which is about 6.5 m tall at a `size` of 1."""
    model = [rod((0, 0, 0), (0, 0, 4 * size), 0.15 * size, bark)]
    middles = [(0.0, 0.0, 5.3)]
    for angle in np.arange(6) * np.pi / 3 + rng.uniform(0, 6):
        middles.append((1.15 * np.cos(angle), 1.15 * np.sin(angle), rng.uniform(3.7, 5.0)))
    for middle, radius in zip(middles, [1.4, *rng.uniform(0.8, 1.15, 6)], strict=True):
        model.append(foliage(rng, size * np.array(middle), size * radius, leaves))
    return model


def foliage(rng: Generator, middle: np.ndarray, radius: float, leaves: Paint = LEAVES) -> Solid:
    """Make one clump of leaves, in a random shade of their colour."""
    tint = np.frombuffer(leaves.color.to_bytes(3), np.uint8) * rng.uniform(0.85, 1.15)
    tint[0] *= rng.uniform(0.9, 1.25)
    paint = replace(leaves, color=int.from_bytes(tint.clip(max=255).astype(np.uint8).tobytes()))
    return blob(list(middle), (radius, radius, 0.88 * radius), paint, rng.uniform(0, 6), 0.02)


@cache
def _street_lamp() -> Model:
    return [
        rod((0, 0, 0), (0, 0, 1.1), 0.1, _STEEL),
        rod((0, 0, 0), (0, 0, 6.6), 0.06, _STEEL),
        rod((0, 0, 6.55), (0, -1.5, 6.95), 0.04, _STEEL),
        box((-0.14, 0.14), (-2.2, -1.4), (6.88, 7.02), _STEEL, 0.05),
    ]


@cache
def _sign(rim: int, middle: int) -> Model:
    """Make a round traffic sign that faces both ways along x."""
    return [
        rod((0, 0, 0), (0, 0, 2.4), 0.035, _STEEL),
        rod((-0.04, 0, 2.65), (0.04, 0, 2.65), 0.36, Paint("Traffic sign 1", rim), sides=20),
        rod((-0.05, 0, 2.65), (0.05, 0, 2.65), 0.26, Paint("Traffic sign 1", middle), sides=20),
    ]


@cache
def _traffic_light() -> Model:
    """Make a traffic light that shows green towards +x."""
    housing = Paint("Traffic signal 1", 0x1F2226)
    model = [rod((0, 0, 0), (0, 0, 2.6), 0.055, _STEEL)]
    model.append(box((-0.12, 0.12), (-0.18, 0.18), (2.55, 3.55), housing, 0.04))
    for z, color in (3.35, 0x5A1A18), (3.05, 0x5C4816), (2.75, 0x3CFF9A):
        model.append(rod((0, 0, z), (0.14, 0, z), 0.11, replace(housing, color=color), sides=12))
    return model


@cache
def car(color: int, tall: bool) -> Model:
    """Make a saloon car, or an SUV if `tall`, in a colour given as 0xRRGGBB."""
    body, glass = Paint("Car 1", color, gloss=0.07), Paint("Car 1", 0x1A2530, gloss=0.16)
    belt, top = (1.06, 1.66) if tall else (0.94, 1.43)
    tail, roof = (-2.1, (-1.75, 0.3)) if tall else (-1.7, (-0.95, 0.25))
    outline = [(-2.05, 0.24), (2.1, 0.24), (2.2, 0.4), (2.2, belt - 0.3), (2.05, belt - 0.14)]
    outline += [(1.1, belt), (-2.08, belt), (-2.2, belt - 0.2), (-2.2, 0.42)]
    hull = prism(outline, (-0.9, 0.9), body, 0.11).cut_both_sides((0, 1, 0.6), (0, 0.82, belt))
    for end in _SIDES:
        hull = hull.cut_both_sides((end, 1, 0), (end * 2.2, 0.76, 0))
    windows = [(tail, belt), (1.1, belt), (roof[1], top - 0.03), (roof[0], top - 0.03)]
    cabin = prism(windows, (-0.8, 0.8), glass, 0.07)
    model = [hull, cabin.cut_both_sides((0, top - belt, 0.19), (0, 0.8, belt))]
    roof_span = roof[0] - 0.06, roof[1] + 0.06
    model.append(box(roof_span, (-0.63, 0.63), (top - 0.05, top), body, 0.05))
    for side in _SIDES:
        for foot, head in (tail + 0.04, roof[0]), (-0.25, -0.3), (1.06, roof[1]):
            ends = (foot, side * 0.775, belt - 0.02), (head, side * 0.595, top - 0.045)
            model.append(rod(*ends, 0.042, body))
        model.append(box((0.8, 0.9), (side * 0.82, side), (belt, belt + 0.11), body, 0.04))
        for axle in -1.35, 1.38:
            model += _wheel(axle, side * 0.92, 0.33, "Car 1")
    return model + _front_and_rear(2.2, 0.76, belt - 0.32, "Car 1")


@cache
def truck(color: int) -> Model:
    """Make a box truck, in a colour given as 0xRRGGBB."""
    body, dark = Paint("Truck 1", color, gloss=0.05), Paint("Truck 1", 0x26282C)
    glass = Paint("Truck 1", 0x1A2530, gloss=0.16)
    cab = [(1.5, 0.45), (3.4, 0.45), (3.4, 2.45), (3.15, 2.7), (1.5, 2.7)]
    model = [
        prism(cab, (-1.1, 1.1), body, 0.12),
        box((3.3, 3.42), (-0.96, 0.96), (1.55, 2.35), glass, 0.02),
        box((2.3, 3.2), (-1.11, 1.11), (1.6, 2.3), glass),
        box((3.3, 3.42), (-0.6, 0.6), (1.0, 1.35), dark),
        box((-3.4, 1.4), (-1.18, 1.18), (1.0, 3.3), Paint("Truck 1", 0xF3F2EE), 0.05),
        box((-3.41, 1.41), (-1.19, 1.19), (1.45, 1.85), body),
        box((-3.38, 1.5), (-0.95, 0.95), (0.42, 1.0), dark),
    ]
    for side in _SIDES:
        for axle in -2.0, 2.3:
            model += _wheel(axle, side * 1.14, 0.46, "Truck 1")
    return model + _front_and_rear(3.4, 0.98, 0.75, "Truck 1")


def _wheel(x: float, y: float, radius: float, label: str) -> Model:
    def disc(inner: float, outer: float, size: float, color: int) -> Model:
        ends = [(x, y + np.sign(y) * offset, radius) for offset in (inner, outer)]
        return [rod(ends[0], ends[1], size, Paint(label, color), sides=16)]

    arch = disc(-0.2, -0.015, radius + 0.06, 0x0E0F11)[0].cut([(0, 0, -1)], [(0, 0, 0.25)])
    return [arch, *disc(-0.24, 0, radius, 0x222326), *disc(-0.1, 0.01, radius * 0.6, 0xC4C8CE)]


def _front_and_rear(x: float, y: float, height: float, label: str) -> Model:
    """Make the lamps, grille, bumpers and number plates of a vehicle that ends at x and -x."""
    model = []
    for end, lamp in (1, 0xFFFBE8), (-1, 0xE0141E):
        parts = [(around(side * (y - 0.19), 0.19), height, 0.11, lamp, 0.02) for side in _SIDES]
        parts.append(((-y, y), height - 0.36, 0.13, 0x1C1D20, 0.015))
        parts.append(((-0.25, 0.25), height - 0.2, 0.11, 0xF4F4F0, 0.03))
        if end == 1:
            parts.append(((-0.33, 0.33), height - 0.04, 0.13, 0x16171A, 0.015))
        for across, z, thickness, color, protrusion in parts:
            along = end * (x - 0.2), end * (x + protrusion)
            model.append(box(along, across, (z, z + thickness), Paint(label, color), 0.025))
    return model


@cache
def pedestrian(shirt: int) -> Model:
    """Make a walking person, with the shirt's colour given as 0xRRGGBB."""
    paint = Paint("Pedestrian 1", shirt)
    feet = [(0.26 * side, 0.1 * side, 0.06) for side in _SIDES]
    hands = [(-0.2 * side, 0.26 * side, 0.86) for side in _SIDES]
    return _person(paint, (0, 0.92), (0.02, 1.46), feet, hands)


@cache
def _cyclist(shirt: int) -> Model:
    tyre, frame = Paint("Bicycle 1", 0x1E1F22), Paint("Bicycle 1", 0x18A8B8)
    model = []
    for hub in -0.53, 0.53:
        angles = np.arange(15) * np.pi / 7
        rim = [(hub + 0.32 * np.cos(a), 0, 0.345 + 0.32 * np.sin(a)) for a in angles]
        model += [rod(a, b, 0.025, tyre, sides=6) for a, b in pairwise(rim)]
    rear, crank, saddle, stem = (-0.53, 0, 0.34), (-0.08, 0, 0.3), (-0.22, 0, 0.9), (0.36, 0, 0.98)
    tubes = saddle, rear, crank, saddle, stem, crank, stem, (0.53, 0, 0.34)
    model += [rod(a, b, 0.022, frame, sides=6) for a, b in pairwise(tubes)]
    hands = [(0.36, 0.26 * side, 1.02) for side in _SIDES]
    feet = [(-0.06 + 0.12 * side, 0.13 * side, 0.34 + 0.1 * side) for side in _SIDES]
    rider = _person(Paint("Bicycle 1", shirt), (-0.22, 0.98), (0.02, 1.47), feet, hands)
    return [*model, rod(hands[0], hands[1], 0.018, tyre), *rider]


def _person(
    shirt: Paint,
    hip: tuple[float, float],
    neck: tuple[float, float],
    feet: list[tuple[float, float, float]],
    hands: list[tuple[float, float, float]],
) -> Model:
    """Make a person from the (x, z) of hip and neck, and the (x, y, z) of feet and hands."""
    skin, dark = replace(shirt, color=0xD9A582), replace(shirt, color=0x33261F)
    trousers = replace(shirt, color=0x2E3A55)
    chest = [(hip[0] - 0.11, hip[1] - 0.04), (hip[0] + 0.11, hip[1] - 0.04)]
    chest += [(neck[0] + 0.11, neck[1]), (neck[0] - 0.11, neck[1] + 0.03)]
    model = [
        prism(chest, (-0.185, 0.185), shirt, 0.1),
        blob((neck[0] + 0.02, 0, neck[1] + 0.15), (0.095, 0.085, 0.12), skin, rounding=0.04),
        blob((neck[0] - 0.01, 0, neck[1] + 0.2), (0.105, 0.095, 0.095), dark, rounding=0.04),
    ]
    for side, (x, y, z), hand in zip(_SIDES, feet, hands, strict=True):
        knee = (hip[0] + x) / 2 + 0.04 + 0.5 * (z - 0.06), y, (hip[1] + z) / 2
        model.append(rod((hip[0], 0.09 * side, hip[1]), knee, 0.08, trousers))
        model.append(rod((knee[0], y, knee[2] + 0.04), (x, y, z), 0.062, trousers))
        model.append(box((x - 0.08, x + 0.17), around(y, 0.05), (z - 0.06, z + 0.02), dark, 0.03))
        model.append(rod((neck[0], 0.21 * side, neck[1] - 0.03), hand, 0.047, shirt))
        model.append(blob(hand, (0.05, 0.045, 0.06), skin, rounding=0.02))
    return model
