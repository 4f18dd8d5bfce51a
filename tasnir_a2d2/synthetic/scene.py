"""Models placed in a world, and the flat arrays that the kernels read."""

from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from devkit.arrays import Array, Floats, Floats32, Ints, UInt8s
from tasnir_a2d2.synthetic.solids import Model, Paint, box
from tasnir_a2d2.synthetic.textures import TEXELS, textures

CELL = 2.0
SHADE_TEXEL = 0.25
GROUND, SKY = 0, -1
GLOSS, TEXTURE, CONTRAST, TEXELS_PER_METRE, ROUNDING = range(3, 8)  # columns after the albedo


class Geometry(NamedTuple):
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
    geometry: Geometry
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
    geometry = Geometry(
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


def _contact_shade(geometry: Geometry) -> UInt8s:
    bounds = geometry.bounds
    standing = bounds[(bounds[:, 2] < 0.45) & (bounds[:, 5] > 0.5)].reshape(-1, 2, 3)
    footprints = np.rint((standing - geometry.corner)[..., :2] / SHADE_TEXEL).astype(int)
    shade = np.zeros((geometry.shape[:2] * CELL / SHADE_TEXEL).astype(int), np.uint8)
    for (x0, y0), (x1, y1) in footprints:
        shade[x0:x1, y0:y1] = 255
    return np.asarray(cv2.GaussianBlur(shade, (0, 0), 1.3), np.uint8)
