"""Houses, trees and street furniture. Each stands on z = 0, with the road towards -y."""

from dataclasses import replace
from functools import cache

import numpy as np
from numpy.random import Generator

from tasnir_a2d2.synthetic.solids import Model, Paint, Solid, around, blob, box, rod
from tasnir_a2d2.synthetic.textures import Texture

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
