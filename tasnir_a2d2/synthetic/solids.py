"""Convex solids, the one shape that every model is made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from devkit.arrays import Floats
from tasnir_a2d2.synthetic.textures import Texture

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
