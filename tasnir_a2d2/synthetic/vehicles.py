"""Cars, a truck and people. Each faces +x and stands on z = 0."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from tasnir_a2d2.synthetic.solids import Model, Paint, around, blob, box, prism, rod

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
