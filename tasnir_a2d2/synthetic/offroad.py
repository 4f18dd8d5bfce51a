"""Aligned visible and near-infrared pictures, like TAS-NIR's."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from devkit.arrays import Floats
from devkit.errors import RequestError
from tasnir_a2d2.synthetic.output import DatasetWriter, Folder, png_bytes, require_range, start
from tasnir_a2d2.synthetic.render import Light, in_threads, render
from tasnir_a2d2.synthetic.rig import pinhole_rays, pose
from tasnir_a2d2.synthetic.scene import Scene
from tasnir_a2d2.synthetic.worlds import countryside, track

_CLASSES = (
    *("asphalt", "gravel", "soil", "sand", "bush", "forest", "low grass", "high grass"),
    *("misc. vegetation", "tree crown", "tree trunk", "building", "fence", "wall", "car", "bus"),
    *("sky", "misc. object", "pole"),
)  # the first of TAS500's, in id order
_DESCRIPTION = b"""taxonomy = "tas500"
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


def write_offroad(
    folder: Folder,
    *,
    frames: tuple[int, int, int] = (12, 4, 4),
    size: tuple[int, int] = (480, 192),
    seed: int = 0,
) -> Path:
    """Write so many `frames` of train, val and test, each of `size` (width, height).

    No two splits share a world. `folder` must be new, empty or synthetic, and is returned.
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
    output, first = start(folder, "offroad"), 0
    for split, count in zip(("train", "val", "test"), frames, strict=True):
        for done in range(0, count, _FRAMES_PER_WORLD):
            ids = range(first + done, first + min(done + _FRAMES_PER_WORLD, count))
            rng = np.random.default_rng([seed, ids.start])
            shots = zip([f"{split}/{n:06}" for n in ids], _poses(rng, len(ids)), strict=True)
            in_threads(partial(_write_pair, output, countryside(rng), rays), shots)
        first += count
    output.write("dataset.toml", _DESCRIPTION)
    return output.folder


def _poses(rng: np.random.Generator, count: int) -> list[Floats]:
    poses = []
    for x in (np.arange(count) + rng.random(count)) * 80 / count:
        y, heading = track(x)
        angles = rng.normal((0, 4, np.degrees(heading)), (1, 1, 9))
        poses.append(pose((x, y, 2.1), tuple(angles)))
    return poses


def _write_pair(
    output: DatasetWriter, scene: Scene, rays: Floats, shot: tuple[str, Floats]
) -> None:
    stem, world_from_camera = shot
    visible, solids = render(scene, world_from_camera, rays, antialias=True)
    infrared, _ = render(
        _in_infrared(scene), world_from_camera, rays, antialias=True, light=_INFRARED
    )
    output.write(f"{stem}_vis.png", png_bytes(visible))
    output.write(f"{stem}_nir.png", png_bytes(cv2.cvtColor(infrared, cv2.COLOR_RGB2GRAY)))
    output.write(f"{stem}_label.png", png_bytes(scene.class_ids(_CLASSES)[solids]))


def _in_infrared(scene: Scene) -> Scene:
    surfaces = scene.looks.surfaces.copy()
    surfaces[:, :3] = [[paint.nir] for paint in scene.paints]
    return replace(scene, looks=scene.looks._replace(surfaces=surfaces))
