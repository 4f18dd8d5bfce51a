"""Models placed in a world, and the flat arrays that the kernels read.

Tiling grey patterns that vary a surface's brightness.

Convex solids, the one shape that every model is made of.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from devkit.arrays import Array, Floats, Floats32, Ints, UInt8s

TEXELS = 256


class Texture(IntEnum):
    CLOUDS = 0
    GRAIN = 1
    TILES = 2
    LEAVES = 3


@cache
def textures() -> Floats32:
    """(len(Texture), TEXELS, TEXELS), each with mean 0 and deviation 1."""
    rng = np.random.default_rng(7)
    patterns = np.stack(
        [
            _noise(rng, {12: 1.0, 5: 0.55, 2: 0.27, 0.8: 0.13}),
            _noise(rng, {20: 0.6, 5: 0.3, 0.5: 0.8}),
            _tiles(rng),
            _noise(rng, {7: 0.6, 2: 1.0}),
        ]
    )
    patterns -= patterns.mean(axis=(1, 2), keepdims=True)
    return np.asarray(patterns / patterns.std(axis=(1, 2), keepdims=True), np.float32)


def _noise(rng: np.random.Generator, weight_by_width: dict[float, float]) -> Array:
    frequency_squared = np.add.outer(*2 * [np.fft.fftfreq(TEXELS) ** 2])
    total = np.zeros((TEXELS, TEXELS))
    for width, weight in weight_by_width.items():
        low_pass = np.exp(-2 * (np.pi * width) ** 2 * frequency_squared)
        octave = np.fft.ifft2(np.fft.fft2(rng.normal(size=total.shape)) * low_pass).real
        total += weight * octave / octave.std()
    return total


def _tiles(rng: np.random.Generator) -> Array:
    """Eight rows of slabs in running bond."""
    slabs = np.kron(rng.normal(size=(8, 8)), np.ones((32, 32)))
    slabs[:2] = slabs[:, ::32] = slabs[:, 1::32] = slabs[::32] = slabs[1::32] = -4
    courses = [np.roll(course, 16 * n, axis=1) for n, course in enumerate(np.split(slabs, 8))]
    return cv2.blur(np.concatenate(courses), (2, 2))


Span = tuple[float, float]
Point = Sequence[float]

_BOX_NORMALS = np.concatenate([-np.eye(3), np.eye(3)])


@dataclass(frozen=True)
class Paint:
    """What a surface is, and how it looks."""

    label: str
    color: int  # 0xRRGGBB
    gloss: float = 0.0  # the share of light that is mirrored head-on
    texture: Texture = Texture.GRAIN
    contrast: float = 0.0
    texture_size: float = 4.0  # metres until the texture repeats
    nir: float = 0.2  # near-infrared reflectance


@dataclass(frozen=True)
class Solid:
    """The points p with `n . p <= d` for each row (n, d) of `planes`; the first six are a box."""

    planes: Floats
    paint: Paint
    rounding: float = 0.0  # edges are shaded, not shaped, as if they had this radius

    def cut(self, normals: Floats | Sequence[Point], through: Floats | Sequence[Point]) -> "Solid":
        """Without what lies beyond these planes."""
        units = np.asarray(normals) / np.linalg.norm(normals, axis=1, keepdims=True)
        planes = np.column_stack([units, (units * through).sum(axis=1)])
        return replace(self, planes=np.concatenate([self.planes, planes]))

    def cut_both_sides(self, normal: Point, through: Point) -> "Solid":
        """Cut by a plane, and by its mirror image in y."""
        mirror = np.array([[1, 1, 1], [1, -1, 1]])
        return self.cut(mirror * normal, mirror * through)


Model = list[Solid]


def box(x: Span, y: Span, z: Span, paint: Paint, rounding: float = 0.0) -> Solid:
    planes = np.empty((6, 4))
    planes[:, :3] = _BOX_NORMALS
    planes[:, 3] = -min(x), -min(y), -min(z), max(x), max(y), max(z)
    return Solid(planes, paint, rounding)


def around(middle: float, reach: float) -> Span:
    return middle - reach, middle + reach


def prism(outline: Sequence[Span], y: Span, paint: Paint, rounding: float = 0.0) -> Solid:
    """A convex outline of (x, z), anticlockwise, drawn out along y."""
    xs, zs = np.array(outline, float).T
    normals = np.column_stack([np.roll(zs, -1) - zs, 0 * xs, xs - np.roll(xs, -1)])
    slanted = np.count_nonzero(normals, axis=1) == 2
    bounds = box((xs.min(), xs.max()), y, (zs.min(), zs.max()), paint, rounding)
    return bounds.cut(normals[slanted], np.column_stack([xs, 0 * xs, zs])[slanted])


def rod(start: Point, end: Point, radius: float, paint: Paint, sides: int = 8) -> Solid:
    """A cylinder between two points."""
    ends = np.array([start, end], float)
    axis = (ends[1] - ends[0]) / np.linalg.norm(ends[1] - ends[0])
    angles = np.arange(sides) * 2 * np.pi / sides
    across = np.linalg.svd(axis[None])[2][1:]
    spokes = np.column_stack([np.cos(angles), np.sin(angles)]) @ across
    reach = 1.1 * radius * np.sqrt(np.abs(1 - axis**2)) + 1e-3
    x, y, z = zip(ends.min(axis=0) - reach, ends.max(axis=0) + reach, strict=True)
    bounds = box(x, y, z, paint, rounding=radius * 2.2 / sides)
    return bounds.cut(
        np.vstack([-axis, axis, spokes]), np.vstack([ends, ends[0] + radius * spokes])
    )


def blob(
    middle: Point, radii: Point, paint: Paint, twist: float = 0.0, rounding: float = 0.0
) -> Solid:
    """A faceted ellipsoid. `twist` moves the facets."""
    index = np.arange(26)
    height, angle = 1 - (2 * index + 1) / len(index), index * 2.39996 + twist
    ring = np.sqrt(1 - height**2)
    sphere = np.column_stack([ring * np.cos(angle), ring * np.sin(angle), height])
    x, y, z = (around(m, 1.08 * r) for m, r in zip(middle, radii, strict=True))
    return box(x, y, z, paint, rounding).cut(sphere / radii, middle + sphere * radii)


CELL = 2.0
SHADE_TEXEL = 0.25
GROUND, SKY = 0, -1
GLOSS, TEXTURE, CONTRAST, TEXELS_PER_METRE, ROUNDING = range(3, 8)  # columns after the albedo


class SceneGeometry(NamedTuple):
    """Solids in the world frame, sorted into a grid of cubes. Solid 0 is the ground, z <= 0."""

    planes: Floats  # (P, 4)
    first_plane: Ints  # (S + 1,)
    bounds: Floats  # (S, 6) lowest and highest corner
    corner: Floats  # (3,) of the grid
    shape: Ints  # (3,) of the grid
    first_member: Array  # (cells + 1,)
    members: Array  # the solids in each cell


class Looks(NamedTuple):
    surfaces: Floats  # (S, 8)
    textures: Floats32
    contact_shade: UInt8s  # seen from above: how closely things stand around each spot


@dataclass(frozen=True)
class Placed:
    """A model in the world. With a `category` it is an object that gets a box and an instance."""

    model: Model = field(repr=False)
    x: float = 0.0
    y: float = 0.0
    yaw: float = 0.0
    category: str = ""

    def within(self, x: float, y: float, yaw: float) -> "Placed":
        """The same, where its present frame has this pose."""
        place = complex(x, y) + complex(self.x, self.y) * np.exp(1j * yaw)
        return Placed(self.model, place.real, place.imag, self.yaw + yaw, self.category)


@dataclass(frozen=True)
class Scene:
    geometry: SceneGeometry
    looks: Looks
    paints: list[Paint]  # by solid
    things: list[Placed]
    thing_of_solid: Ints

    def class_ids(self, names: tuple[str, ...]) -> UInt8s:
        """By solid, and last that of the sky, so that `SKY` indexes it too."""
        ids = {name: index for index, name in enumerate(names)}
        sky = ids["Sky" if "Sky" in ids else "sky"]
        return np.array([*(ids[paint.label] for paint in self.paints), sky], np.uint8)


def assemble(ground: Paint, placed: list[Placed]) -> Scene:
    things = [Placed([box((-1e6, 1e6), (-1e6, 1e6), (-1e6, 0), ground)]), *placed]
    solids = [solid for thing in things for solid in thing.model]
    owner = np.repeat(np.arange(len(things)), [len(thing.model) for thing in things])
    poses = np.array([(thing.x, thing.y, thing.yaw) for thing in things])[owner]
    counts = [len(solid.planes) for solid in solids]
    first = np.cumsum([0, *counts])
    planes = np.concatenate([solid.planes for solid in solids])
    bounds = _placed_bounds(planes[first[:-1, None] + np.arange(6), 3], poses)
    geometry = SceneGeometry(
        _placed_planes(planes, np.repeat(poses, counts, axis=0)), first, bounds, *_grid(bounds[1:])
    )
    surfaces = np.array([(*_surface(solid.paint), solid.rounding) for solid in solids])
    surfaces[:, :3] = (surfaces[:, :3] / 255) ** 2
    looks = Looks(surfaces, textures(), _contact_shade(geometry))
    return Scene(geometry, looks, [solid.paint for solid in solids], things, owner)


def _surface(paint: Paint) -> tuple[float, ...]:
    density = TEXELS / paint.texture_size
    return *paint.color.to_bytes(3), paint.gloss, paint.texture, paint.contrast, density


def _placed_planes(planes: Floats, poses: Floats) -> Floats:
    normal = (planes[:, 0] + 1j * planes[:, 1]) * np.exp(1j * poses[:, 2])
    offset = planes[:, 3] + normal.real * poses[:, 0] + normal.imag * poses[:, 1]
    return np.column_stack([normal.real, normal.imag, planes[:, 2], offset])


def _placed_bounds(offsets: Floats, poses: Floats) -> Floats:
    low, high = -offsets[:, :3], offsets[:, 3:]
    corners = np.stack([a[:, 0] + 1j * b[:, 1] for a in (low, high) for b in (low, high)])
    corners = corners * np.exp(1j * poses[:, 2]) + poses[:, 0] + 1j * poses[:, 1]
    x, y = corners.real, corners.imag
    return np.column_stack([x.min(0), y.min(0), low[:, 2], x.max(0), y.max(0), high[:, 2]])


def _grid(bounds: Floats) -> tuple[Floats, Ints, Array, Array]:
    # The lowest layer ends just above the kerbs, so that level rays meet nothing flat.
    corner = np.append(bounds[:, :2].min(axis=0) - CELL, 0.2 - CELL)
    low = ((bounds[:, :3] - corner) // CELL).astype(np.int64).clip(min=0)
    sizes = ((bounds[:, 3:] - corner) // CELL).astype(np.int64) + 1 - low
    shape, counts = (low + sizes).max(axis=0) + 1, sizes.prod(axis=1)
    solid = np.repeat(np.arange(len(bounds)), counts)
    rest, z = np.divmod(np.arange(len(solid)) - (counts.cumsum() - counts)[solid], sizes[solid, 2])
    x, y = np.divmod(rest, sizes[solid, 1])
    cell = np.ravel_multi_index(tuple(low[solid].T + np.stack([x, y, z])), tuple(shape))
    first = np.bincount(cell + 1, minlength=shape.prod() + 1).cumsum(dtype=np.int32)
    return corner, shape, first, (solid[np.argsort(cell, kind="stable")] + 1).astype(np.int32)


def _contact_shade(geometry: SceneGeometry) -> UInt8s:
    bounds = geometry.bounds
    standing = bounds[(bounds[:, 2] < 0.45) & (bounds[:, 5] > 0.5)].reshape(-1, 2, 3)
    footprints = np.rint((standing - geometry.corner)[..., :2] / SHADE_TEXEL).astype(int)
    shade = np.zeros((geometry.shape[:2] * CELL / SHADE_TEXEL).astype(int), np.uint8)
    for (x0, y0), (x1, y1) in footprints:
        shade[x0:x1, y0:y1] = 255
    return np.asarray(cv2.GaussianBlur(shade, (0, 0), 1.3), np.uint8)
