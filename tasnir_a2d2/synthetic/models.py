"""Houses, trees and street furniture. Each stands on z = 0, with the road towards -y.

Cars, a truck and people. Each faces +x and stands on z = 0.
"""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from tasnir_a2d2.synthetic.scene import Model, Paint, Solid, Texture, around, blob, box, prism, rod

HOUSE_DEPTH = 11.0
_STOREY = 3.1
_WALLS = 0xEFDDB8, 0xD98B66, 0xF2EEE4, 0xA9C6D6, 0xE8BE6E, 0xB5604A, 0xC3CFAE, 0xE5B9A8
_ROOFS = 0xA9503A, 0x5A606B, 0x93503F
_AWNINGS = 0xC23B33, 0x2A7A66, 0x2D5A94, 0xE5A42E
_TRIM = Paint("Buildings", 0xF6F3EC)
_GLASS = Paint("Buildings", 0x2A3E52, gloss=0.22)
_STEEL = Paint("Poles", 0x59616A)
_BARK = Paint("Nature object", 0x6B513C, texture=Texture.LEAVES, contrast=0.15, texture_size=2)
LEAVES = Paint("Nature object", 0x5E9440, texture=Texture.LEAVES, contrast=0.16, texture_size=5)


def house(rng: Generator, width: float) -> Model:
    """Its front spans x from 0 to `width`, at y = 0."""
    storeys = int(rng.integers(3, 5))
    eaves, along, deep = storeys * _STOREY + 0.7, (0, width), (0, HOUSE_DEPTH)
    wall = Paint("Buildings", int(rng.choice(_WALLS)), contrast=0.018, texture_size=9)
    tiles = Paint("Buildings", int(rng.choice(_ROOFS)), texture=Texture.TILES, contrast=0.1)
    roof = box(along, (-0.4, HOUSE_DEPTH + 0.4), (eaves, eaves + 4.2), tiles)
    slopes = [(0, -1, 1.4), (0, 1, 1.4), (-1, 0, 0.6), (1, 0, 0.6)]
    roof = roof.cut(slopes, 2 * [(0, -0.4, eaves), (width, HOUSE_DEPTH + 0.4, eaves)])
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
        for y in 2.2, 5.5, 8.8:  # these pass right through, and show on both end walls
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
    model = [rod((0, 0, 0), (0, 0, 4 * size), 0.15 * size, bark)]
    middles = [(0.0, 0.0, 5.3)]
    for angle in np.arange(6) * np.pi / 3 + rng.uniform(0, 6):
        middles.append((1.15 * np.cos(angle), 1.15 * np.sin(angle), rng.uniform(3.7, 5.0)))
    for middle, radius in zip(middles, [1.4, *rng.uniform(0.8, 1.15, 6)], strict=True):
        model.append(foliage(rng, size * np.array(middle), size * radius, leaves))
    return model


def foliage(rng: Generator, middle: np.ndarray, radius: float, leaves: Paint = LEAVES) -> Solid:
    """One clump, in its own shade of green."""
    tint = np.frombuffer(leaves.color.to_bytes(3), np.uint8) * rng.uniform(0.85, 1.15)
    tint[0] *= rng.uniform(0.9, 1.25)
    paint = replace(leaves, color=int.from_bytes(tint.clip(max=255).astype(np.uint8).tobytes()))
    return blob(list(middle), (radius, radius, 0.88 * radius), paint, rng.uniform(0, 6), 0.02)


@cache
def street_lamp() -> Model:
    return [
        rod((0, 0, 0), (0, 0, 1.1), 0.1, _STEEL),
        rod((0, 0, 0), (0, 0, 6.6), 0.06, _STEEL),
        rod((0, 0, 6.55), (0, -1.5, 6.95), 0.04, _STEEL),
        box((-0.14, 0.14), (-2.2, -1.4), (6.88, 7.02), _STEEL, 0.05),
    ]


@cache
def sign(rim: int, middle: int) -> Model:
    """A round sign that faces both ways along x."""
    return [
        rod((0, 0, 0), (0, 0, 2.4), 0.035, _STEEL),
        rod((-0.04, 0, 2.65), (0.04, 0, 2.65), 0.36, Paint("Traffic sign 1", rim), sides=20),
        rod((-0.05, 0, 2.65), (0.05, 0, 2.65), 0.26, Paint("Traffic sign 1", middle), sides=20),
    ]


@cache
def traffic_light() -> Model:
    """Green, facing +x."""
    housing = Paint("Traffic signal 1", 0x1F2226)
    model = [rod((0, 0, 0), (0, 0, 2.6), 0.055, _STEEL)]
    model.append(box((-0.12, 0.12), (-0.18, 0.18), (2.55, 3.55), housing, 0.04))
    for z, color in (3.35, 0x5A1A18), (3.05, 0x5C4816), (2.75, 0x3CFF9A):
        model.append(rod((0, 0, z), (0.14, 0, z), 0.11, replace(housing, color=color), sides=12))
    return model


CAR_COLORS = 0xC8282D, 0xECEEF0, 0x1F5FB0, 0x30343C, 0xF0B429, 0xA9B0B8, 0x1E8C86, 0xE2672A
SHIRT_COLORS = 0xD9483B, 0x2F7FC1, 0xF2C230, 0x3E9B6B, 0xF1EEE6, 0x8B5BB0
_SIDES = (-1, 1)


@cache
def car(color: int, tall: bool) -> Model:
    """A saloon, or an SUV if `tall`."""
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
    model.append(
        box((roof[0] - 0.06, roof[1] + 0.06), (-0.63, 0.63), (top - 0.05, top), body, 0.05)
    )
    for side in _SIDES:
        for foot, head in (tail + 0.04, roof[0]), (-0.25, -0.3), (1.06, roof[1]):
            ends = (foot, side * 0.775, belt - 0.02), (head, side * 0.595, top - 0.045)
            model.append(rod(*ends, 0.042, body))
        model.append(box((0.8, 0.9), (side * 0.82, side), (belt, belt + 0.11), body, 0.04))
        model += _wheel(-1.35, side * 0.92, 0.33, "Car 1") + _wheel(
            1.38, side * 0.92, 0.33, "Car 1"
        )
    return model + _ends(2.2, 0.76, belt - 0.32, "Car 1")


@cache
def truck(color: int) -> Model:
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
        model += _wheel(-2.0, side * 1.14, 0.46, "Truck 1") + _wheel(
            2.3, side * 1.14, 0.46, "Truck 1"
        )
    return model + _ends(3.4, 0.98, 0.75, "Truck 1")


def _wheel(x: float, y: float, radius: float, label: str) -> Model:
    def disc(inner: float, outer: float, size: float, color: int) -> Model:
        ends = [(x, y + np.sign(y) * offset, radius) for offset in (inner, outer)]
        return [rod(ends[0], ends[1], size, Paint(label, color), sides=16)]

    arch = disc(-0.2, -0.015, radius + 0.06, 0x0E0F11)[0].cut([(0, 0, -1)], [(0, 0, 0.25)])
    return [arch, *disc(-0.24, 0, radius, 0x222326), *disc(-0.1, 0.01, radius * 0.6, 0xC4C8CE)]


def _ends(x: float, y: float, height: float, label: str) -> Model:
    """Lamps, grille, bumpers and plates."""
    model = []
    for end, lamp in (1, 0xFFFBE8), (-1, 0xE0141E):
        parts = [(around(side * (y - 0.19), 0.19), height, 0.11, lamp, 0.02) for side in _SIDES]
        parts.append(((-y, y), height - 0.36, 0.13, 0x1C1D20, 0.015))
        parts.append(((-0.25, 0.25), height - 0.2, 0.11, 0xF4F4F0, 0.03))
        if end == 1:
            parts.append(((-0.33, 0.33), height - 0.04, 0.13, 0x16171A, 0.015))
        for across, z, tallness, color, proud in parts:
            along = end * (x - 0.2), end * (x + proud)
            model.append(box(along, across, (z, z + tallness), Paint(label, color), 0.025))
    return model


@cache
def pedestrian(shirt: int) -> Model:
    paint = Paint("Pedestrian 1", shirt)
    feet = [(0.26 * side, 0.1 * side, 0.06) for side in _SIDES]
    hands = [(-0.2 * side, 0.26 * side, 0.86) for side in _SIDES]
    return _person(paint, (0, 0.92), (0.02, 1.46), feet, hands)


@cache
def cyclist(shirt: int) -> Model:
    tyre, frame = Paint("Bicycle 1", 0x1E1F22), Paint("Bicycle 1", 0x18A8B8)
    model = []
    for hub in -0.53, 0.53:
        rim = [
            (hub + 0.32 * np.cos(a), 0, 0.345 + 0.32 * np.sin(a)) for a in np.arange(15) * np.pi / 7
        ]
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
    """`hip` and `neck` are (x, z)."""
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
