"""Scenes made of convex solids, and the flat arrays in which the ray caster reads them.

A model is a list of solids. `assemble` places models in the world, and sorts their solids into a
grid of cubes. All lengths are in metres.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from devkit.arrays import Array, Floats, Floats32, Ints, UInt8s

Span = tuple[float, float]
Point = Sequence[float]

TEXELS = 256  # the side of a texture
CELL = 2.0  # the side of a grid cell, in metres
OCCLUSION_TEXEL = 0.25  # the side of a pixel of `Shading.occlusion`, in metres
GROUND, SKY = 0, -1  # solid indices
# The columns of `Shading.surfaces` after the three of the albedo.
GLOSS, TEXTURE, CONTRAST, TEXELS_PER_METRE, ROUNDING = range(3, 8)
_BOX_NORMALS = np.concatenate([-np.eye(3), np.eye(3)])


class Texture(IntEnum):
    """The repeating grey patterns that vary the brightness of a surface."""

    CLOUDS = 0
    GRAIN = 1
    TILES = 2
    LEAVES = 3


@dataclass(frozen=True)
class Paint:
    """The semantic class and the material of a surface."""

    label: str  # the name of its class
    color: int  # 0xRRGGBB
    gloss: float = 0.0  # the share of light that is mirrored at normal incidence
    texture: Texture = Texture.GRAIN
    contrast: float = 0.0
    texture_size: float = 4.0  # metres until the texture repeats
    nir: float = 0.2  # near-infrared reflectance


@dataclass(frozen=True)
class Solid:
    """A convex polyhedron: the points p with `n . p <= d` for each row (n, d) of `planes`.

    The first six planes are its axis-aligned bounding box.
    """

    planes: Floats
    paint: Paint
    rounding: float = 0.0  # sharp edges are shaded as if they had this radius

    def cut(self, normals: Floats | Sequence[Point], through: Floats | Sequence[Point]) -> "Solid":
        """Cut off what lies beyond some planes, each given by its outward normal and a point."""
        units = np.asarray(normals) / np.linalg.norm(normals, axis=1, keepdims=True)
        planes = np.column_stack([units, (units * through).sum(axis=1)])
        return replace(self, planes=np.concatenate([self.planes, planes]))

    def cut_both_sides(self, normal: Point, through: Point) -> "Solid":
        """Cut the solid by a plane, and by that plane's mirror image in y."""
        mirror = np.array([[1, 1, 1], [1, -1, 1]])
        return self.cut(mirror * normal, mirror * through)


Model = list[Solid]


def box(x: Span, y: Span, z: Span, paint: Paint, rounding: float = 0.0) -> Solid:
    """Make an axis-aligned box from its range along each axis."""
    planes = np.empty((6, 4))
    planes[:, :3] = _BOX_NORMALS
    planes[:, 3] = -min(x), -min(y), -min(z), max(x), max(y), max(z)
    return Solid(planes, paint, rounding)


def around(middle: float, radius: float) -> Span:
    """Return the range that extends by `radius` to both sides of `middle`."""
    return middle - radius, middle + radius


def prism(outline: Sequence[Span], y: Span, paint: Paint, rounding: float = 0.0) -> Solid:
    """Make a prism by extruding a convex, anticlockwise outline of (x, z) along y."""
    xs, zs = np.array(outline, float).T
    normals = np.column_stack([np.roll(zs, -1) - zs, 0 * xs, xs - np.roll(xs, -1)])
    slanted = np.count_nonzero(normals, axis=1) == 2
    bounds = box((xs.min(), xs.max()), y, (zs.min(), zs.max()), paint, rounding)
    return bounds.cut(normals[slanted], np.column_stack([xs, 0 * xs, zs])[slanted])


def rod(start: Point, end: Point, radius: float, paint: Paint, sides: int = 8) -> Solid:
    """Make a cylinder with flat sides between two points."""
    ends = np.array([start, end], float)
    axis = (ends[1] - ends[0]) / np.linalg.norm(ends[1] - ends[0])
    angles = np.arange(sides) * 2 * np.pi / sides
    across = np.linalg.svd(axis[None])[2][1:]
    radials = np.column_stack([np.cos(angles), np.sin(angles)]) @ across
    margin = 1.1 * radius * np.sqrt(np.abs(1 - axis**2)) + 1e-3
    x, y, z = zip(ends.min(axis=0) - margin, ends.max(axis=0) + margin, strict=True)
    bounds = box(x, y, z, paint, rounding=radius * 2.2 / sides)
    normals = np.vstack([-axis, axis, radials])
    return bounds.cut(normals, np.vstack([ends, ends[0] + radius * radials]))


def blob(
    middle: Point, radii: Point, paint: Paint, twist: float = 0.0, rounding: float = 0.0
) -> Solid:
    """Make a faceted ellipsoid. `twist` rotates its facets about z, in radians."""
    index = np.arange(26)
    height, angle = 1 - (2 * index + 1) / len(index), index * 2.39996 + twist
    ring = np.sqrt(1 - height**2)
    sphere = np.column_stack([ring * np.cos(angle), ring * np.sin(angle), height])
    x, y, z = (around(m, 1.08 * r) for m, r in zip(middle, radii, strict=True))
    return box(x, y, z, paint, rounding).cut(sphere / radii, middle + sphere * radii)


class SceneGeometry(NamedTuple):
    """The S solids of a scene in the world frame, sorted into a grid of cubes.

    Solid 0 is the ground, z <= 0.
    """

    planes: Floats  # (P, 4)
    first_plane: Ints  # (S + 1,) where the planes of each solid start
    bounds: Floats  # (S, 6) lowest and highest corner
    corner: Floats  # (3,) the grid's lowest corner
    shape: Ints  # (3,) the number of cells along each axis
    first_member: Array  # (cells + 1,) where the members of each cell start
    members: Array  # the solids in each cell


class Shading(NamedTuple):
    """The materials and textures of a scene, as arrays for the renderer."""

    surfaces: Floats  # (S, 8)
    textures: Floats32
    occlusion: UInt8s  # ambient occlusion near the ground, as a map from above


@dataclass(frozen=True)
class Placed:
    """A model at a pose on the ground. If it has a `category`, it gets a box and an instance id."""

    model: Model = field(repr=False)
    x: float = 0.0
    y: float = 0.0
    yaw: float = 0.0
    category: str = ""

    def transformed(self, x: float, y: float, yaw: float) -> "Placed":
        """Rotate the placed model about the origin by `yaw` radians, and then shift it by x, y."""
        place = complex(x, y) + complex(self.x, self.y) * np.exp(1j * yaw)
        return Placed(self.model, place.real, place.imag, self.yaw + yaw, self.category)


@dataclass(frozen=True)
class Scene:
    """A static world, as arrays for the ray caster and as the models that it was built from."""

    geometry: SceneGeometry
    shading: Shading
    paints: list[Paint]  # one for each solid
    items: list[Placed]
    item_of_solid: Ints

    def class_ids(self, names: tuple[str, ...]) -> UInt8s:
        """Find each solid's class in `names`. The sky's comes last, so that `SKY` indexes it."""
        ids = {name: index for index, name in enumerate(names)}
        sky = ids["Sky" if "Sky" in ids else "sky"]
        return np.array([*(ids[paint.label] for paint in self.paints), sky], np.uint8)


def assemble(ground: Paint, placed: list[Placed]) -> Scene:
    """Build a scene from placed models, on an endless flat ground."""
    items = [Placed([box((-1e6, 1e6), (-1e6, 1e6), (-1e6, 0), ground)]), *placed]
    solids = [solid for item in items for solid in item.model]
    owner = np.repeat(np.arange(len(items)), [len(item.model) for item in items])
    poses = np.array([(item.x, item.y, item.yaw) for item in items])[owner]
    counts = [len(solid.planes) for solid in solids]
    first = np.cumsum([0, *counts])
    planes = np.concatenate([solid.planes for solid in solids])
    bounds = _placed_bounds(planes[first[:-1, None] + np.arange(6), 3], poses)
    planes = _placed_planes(planes, np.repeat(poses, counts, axis=0))
    geometry = SceneGeometry(planes, first, bounds, *_grid(bounds[1:]))
    surfaces = np.array([(*_surface(solid.paint), solid.rounding) for solid in solids])
    surfaces[:, :3] = (surfaces[:, :3] / 255) ** 2
    shading = Shading(surfaces, _textures(), _occlusion(geometry))
    return Scene(geometry, shading, [solid.paint for solid in solids], items, owner)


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
    # The lowest layer ends just above the kerbs, so that horizontal rays skip flat solids.
    """Sort bounding boxes into a grid, and return the last four fields of `SceneGeometry`."""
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


def _occlusion(geometry: SceneGeometry) -> UInt8s:
    bounds = geometry.bounds
    standing = bounds[(bounds[:, 2] < 0.45) & (bounds[:, 5] > 0.5)].reshape(-1, 2, 3)
    footprints = np.rint((standing - geometry.corner)[..., :2] / OCCLUSION_TEXEL).astype(int)
    shade = np.zeros((geometry.shape[:2] * CELL / OCCLUSION_TEXEL).astype(int), np.uint8)
    for (x0, y0), (x1, y1) in footprints:
        shade[x0:x1, y0:y1] = 255
    return np.asarray(cv2.GaussianBlur(shade, (0, 0), 1.3), np.uint8)


@cache
def _textures() -> Floats32:
    """Generate (len(Texture), TEXELS, TEXELS) patterns with mean 0 and standard deviation 1."""
    rng = np.random.default_rng(7)
    clouds = _noise(rng, {12: 1.0, 5: 0.55, 2: 0.27, 0.8: 0.13})
    grain = _noise(rng, {20: 0.6, 5: 0.3, 0.5: 0.8})
    tiles, leaves = _tiles(rng), _noise(rng, {7: 0.6, 2: 1.0})
    patterns = np.stack([clouds, grain, tiles, leaves])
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
    """Generate eight rows of paving slabs, each shifted by half a slab from the one before."""
    slabs = np.kron(rng.normal(size=(8, 8)), np.ones((32, 32)))
    slabs[:2] = slabs[:, ::32] = slabs[:, 1::32] = slabs[::32] = slabs[1::32] = -4
    rows = [np.roll(row, 16 * n, axis=1) for n, row in enumerate(np.split(slabs, 8))]
    return cv2.blur(np.concatenate(rows), (2, 2))
