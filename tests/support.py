"""The keys of two real frames and their synthetic stand-ins, and what tests do with files."""

import json
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
IMAGE_KEY = "20181107_133258/front_center/250"
LIDAR_KEY = "20180810_142822/front_center/15196"
TINY = {"head_channels": 8, "decoder_channels": 8, "crop_size": (32, 32), "batch_size": 2}
"""The sizes at which the recipe `quick` takes a moment."""


def path_of(key, kind, suffix):
    """Where A2D2 keeps a file of a frame, relative to a root."""
    scene, camera, number = key.split("/")
    stem = f"{scene.replace('_', '')}_{kind}_{camera.replace('_', '')}_{int(number):09d}"
    return Path(scene, kind, f"cam_{camera}", stem + suffix)


def file_of(folder, key, kind, suffix):
    """The first file of a frame, in whichever root."""
    return min(folder.rglob(path_of(key, kind, suffix).name))


def touch_frame(folder, scene, number, kind="label", camera="frontcenter", suffix=".png"):
    """An empty file with an A2D2 name, which is enough to be listed."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{scene.replace('_', '')}_{kind}_{camera}_{number:09d}{suffix}").touch()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_npz(path, change):
    fields = dict(np.load(path))
    change(fields)
    np.savez(path, **fields)


def optical(xyz):
    """A2D2's camera axes (forward, left, up) as OpenCV's (right, down, forward)."""
    return np.column_stack([-xyz[:, 1], -xyz[:, 2], xyz[:, 0]])
