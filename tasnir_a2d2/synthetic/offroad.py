"""Synthetic pairs of visible and near-infrared images of a track through meadows, like TAS-NIR's.

Living leaves are bright in the near infrared. Three pairs of materials look alike in visible light
only: bushes and camouflage nets, dry grass and soil, and forest and green huts.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from devkit.arrays import Floats
from devkit.errors import RequestError
from tasnir_a2d2.synthetic.output import DatasetWriter, Folder, png_bytes, require_range
from tasnir_a2d2.synthetic.raycast import Light, in_threads, render
from tasnir_a2d2.synthetic.rig import pinhole_rays, pose
from tasnir_a2d2.synthetic.scene import (
    Model,
    Paint,
    Placed,
    Scene,
    Texture,
    assemble,
    blob,
    box,
    rod,
)
from tasnir_a2d2.synthetic.town import foliage, tree

_CLASSES = (
    *("asphalt", "gravel", "soil", "sand", "bush", "forest", "low grass", "high grass"),
    *("misc. vegetation", "tree crown", "tree trunk", "building", "fence", "wall", "car", "bus"),
    *("sky", "misc. object", "pole"),
)  # the first classes of TAS500, in id order
_DATASET_TOML = b"""taxonomy = "tas500"
image = "{split}/{id}_vis.png"
nir = "{split}/{id}_nir.png"
label = "{split}/{id}_label.png"
"""
_FRAMES_PER_WORLD = 12
# Air scatters little infrared: the sky is dark, shadows are deep, and the haze is thin.
_INFRARED = Light(
    sun=(1.15,) * 3,
    from_above=(0.3,) * 3,
    from_below=(0.42,) * 3,
    zenith=(0.01,) * 3,
    horizon=(0.14,) * 3,
    cloud=(0.6,) * 3,
    visibility=2000.0,
)
_LENGTH = 130.0  # of the track, in metres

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


def write_offroad(
    folder: Folder,
    *,
    frames: tuple[int, int, int] = (12, 4, 4),
    size: tuple[int, int] = (480, 192),
    seed: int = 0,
) -> Path:
    """Write aligned visible, NIR and label images in TAS500's classes, with a `dataset.toml`.

    Args:
        folder: A new, empty or synthetic folder. Off-road frames from an earlier call are replaced.
        frames: The number of frames in train, val and test. No two splits share a scene.
        size: The width and height of the images, in pixels.
        seed: The seed of the scenes and the camera poses.

    Returns:
        The folder, which `ta.open` reads.

    Raises:
        RequestError: An argument is out of range, or the folder holds other data.
        DataError: The folder cannot be written.
    """
    if len(frames) != 3 or len(size) != 2:
        raise RequestError("frames must be (train, val, test), and size (width, height).")
    for count in frames:
        require_range("frames", count, 0, 100_000)
    for side in size:
        require_range("size", side, 8, 4096)
    require_range("seed", seed, 0, 2**63)
    focal, (cx, cy) = 0.65 * max(size), (np.array(size) - 1) / 2
    rays = pinhole_rays(np.array([[focal, 0, cx], [0, focal, cy], [0, 0, 1]]), size)
    output, first = DatasetWriter.start(folder, "offroad"), 0
    for split, count in zip(("train", "val", "test"), frames, strict=True):
        for done in range(0, count, _FRAMES_PER_WORLD):
            ids = range(first + done, first + min(done + _FRAMES_PER_WORLD, count))
            rng = np.random.default_rng([seed, ids.start])
            views = zip([f"{split}/{n:06}" for n in ids], _poses(rng, len(ids)), strict=True)
            in_threads(partial(_write_pair, output, _countryside(rng), rays), views)
        first += count
    output.write("dataset.toml", _DATASET_TOML)
    return output.folder


def _poses(rng: Generator, count: int) -> list[Floats]:
    poses = []
    for x in (np.arange(count) + rng.random(count)) * 80 / count:
        y, heading = _track(x)
        angles = rng.normal((0, 4, np.degrees(heading)), (1, 1, 9))
        poses.append(pose((x, y, 2.1), tuple(angles)))
    return poses


def _write_pair(
    output: DatasetWriter, scene: Scene, rays: Floats, view: tuple[str, Floats]
) -> None:
    stem, camera_pose = view
    visible, solids = render(scene, camera_pose, rays, antialias=True)
    infrared, _ = render(_in_infrared(scene), camera_pose, rays, antialias=True, light=_INFRARED)
    output.write(f"{stem}_vis.png", png_bytes(visible))
    output.write(f"{stem}_nir.png", png_bytes(cv2.cvtColor(infrared, cv2.COLOR_RGB2GRAY)))
    output.write(f"{stem}_label.png", png_bytes(scene.class_ids(_CLASSES)[solids]))


def _in_infrared(scene: Scene) -> Scene:
    """Return the scene with each surface's colour replaced by its near-infrared reflectance."""
    surfaces = scene.shading.surfaces.copy()
    surfaces[:, :3] = [[paint.nir] for paint in scene.paints]
    return replace(scene, shading=scene.shading._replace(surfaces=surfaces))


def _track(x: float) -> tuple[float, float]:
    """Compute the y and the heading, in radians, of the track's centre line at x."""
    return 4 * np.sin(x / 17), np.arctan(4 / 17 * np.cos(x / 17))


def _countryside(rng: Generator) -> Scene:
    def clumps(paint: Paint) -> list[Model]:
        return [_shrub(rng, paint) for _ in range(4)]

    trees = [tree(rng, rng.uniform(0.8, 1.5), _CROWN, _TRUNK) for _ in range(5)]
    patches = [_patch(rng, paint) for paint in 3 * (_SOIL, _DRY_GRASS)]
    items = [
        *_track_surface(rng),
        *_forest(rng),
        *_scattered(rng, patches, 60, 5, 22),
        *_scattered(rng, [_grass_tufts(rng) for _ in range(4)], 45, 4.5, 16),
        *_scattered(rng, clumps(_LEAFY), 40, 4.5, 24),
        *_scattered(rng, clumps(_CAMOUFLAGE), 10, 4.5, 12),
        *_scattered(rng, trees, 36, 5, 30),
        *_scattered(rng, [_hut()], 4, 12, 26),
        *_scattered(rng, [[rod((0, 0, 0), (0, 0, 3.5), 0.05, _POLE)]], 16, 2.8, 3.4),
    ]
    return assemble(_MEADOW, items)


def _scattered(
    rng: Generator, models: list[Model], count: int, nearest: float, farthest: float
) -> Iterator[Placed]:
    """Place random choices of the models evenly along the track, at a distance to either side."""
    for x in (np.arange(count) + rng.random(count)) * _LENGTH / count:
        y = _track(x)[0] + rng.choice([-1, 1]) * rng.uniform(nearest, farthest)
        yield Placed(models[rng.integers(len(models))], x, y, rng.uniform(0, 2 * np.pi))


def _track_surface(rng: Generator) -> Iterator[Placed]:
    """Yield the track's sections of asphalt, gravel and soil, with their verges."""
    stretches = (_TRACK_ASPHALT, _GRAVEL), (_GRAVEL, _SOIL), (_SOIL, _SOIL)
    phase = rng.uniform(0, 60)
    for x in np.arange(-5, _LENGTH, 0.8):
        middle, verge = stretches[int((x + phase) // 18) % 3]
        lane = box((-0.6, 0.6), (-1.7, 1.7), (0, 0.02), middle)
        sides = _disc(rng.uniform(2.1, 2.5), 0.01, verge)
        yield Placed([lane, *sides], x, *_track(x))


def _forest(rng: Generator) -> Iterator[Placed]:
    edge = [(x, side * 42.0) for x in np.arange(-5, _LENGTH, 3.0) for side in (-1, 1)]
    for x, y in edge + [(_LENGTH, y) for y in np.arange(-42.0, 42, 3)]:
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


def _grass_tufts(rng: Generator) -> Model:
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
