"""The ray caster and the surface distance, against geometry that can be worked out by hand."""

import numpy as np
import pytest

from tasnir_a2d2.synthetic.raycast import cast_rays, surface_distance
from tasnir_a2d2.synthetic.scene import Paint, Placed, assemble, box
from tasnir_a2d2.synthetic.town import town


def test_distance_to_a_turned_box_on_the_ground():
    paint, rng = Paint("Buildings", 0), np.random.default_rng(0)
    scene = assemble(paint, [Placed([box((-3, 3), (-1, 1), (0, 9), paint)], 5, 7, 0.6)])
    local = rng.uniform((-8, -8, 0.1), (8, 8, 14), (2000, 3))
    place = (local[:, 0] + 1j * local[:, 1]) * np.exp(0.6j) + 5 + 7j
    beyond = np.abs(local - (0, 0, 4.5)) - (3, 1, 4.5)
    to_box = np.linalg.norm(beyond.clip(min=0), axis=1) - beyond.max(axis=1).clip(max=0)
    found = surface_distance(scene.geometry, np.column_stack([place.real, place.imag, local[:, 2]]))
    np.testing.assert_allclose(found, np.minimum(to_box, local[:, 2]), atol=1e-5)


def test_the_grid_finds_what_trying_every_solid_finds():
    geometry, origin = town(1).geometry, np.array([1.75, -20, 1.9])
    directions = np.random.default_rng(0).normal(size=(150, 3)) * (1, 1, 0.15)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    found, _ = cast_rays(geometry, np.tile(origin, (150, 1)), directions)
    normals, starts = geometry.planes[:, :3], geometry.first_plane[:-1]
    for direction, distance in zip(directions, found, strict=True):
        approach = normals @ direction
        crossing = (geometry.planes[:, 3] - normals @ origin) / approach
        enter = np.maximum.reduceat(np.where(approach < 0, crossing, 0), starts)
        leave = np.minimum.reduceat(np.where(approach > 0, crossing, np.inf), starts)
        assert distance == pytest.approx(enter[enter <= leave].min(initial=3000))
