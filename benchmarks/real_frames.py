"""Full-size A2D2 folders of any length, made of links to the few real files at hand."""

import json
import shutil
from pathlib import Path

import cv2

import tasnir_a2d2 as ta

SCENE = "20181107_133258"
_IMAGE_KEY = f"{SCENE}/front_center/250"
_START_US = 1_533_904_617_060_000  # the real scan's time
_LIDARS = "front_left", "rear_right", "front_right", "front_center", "rear_left"


def compose(data: Path, folder: Path, frames: int) -> Path:
    """Labelled frames. The scan and boxes are of another moment than the image and label.

    No real instance file is at hand, so that one is derived from the label.
    """
    source, scene = data / "a2d2", folder / SCENE
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source / "cams_lidars.json", folder / "cams_lidars.json")
    instances = ta.open(source)[_IMAGE_KEY].instances(derived=True)
    (folder / ".instances").write_bytes(cv2.imencode(".png", instances)[1].tobytes())
    originals = {
        ("camera", "png"): next(source.rglob("*_camera_frontcenter_000000250.png")),
        ("label", "png"): next(source.rglob("*_label_frontcenter_000000250.png")),
        ("lidar", "npz"): next(source.rglob("*_lidar_*.npz")),
        ("label3D", "json"): next(source.rglob("*_label3D_*.json")),
        ("instance", "png"): folder.absolute() / ".instances",
    }
    for number in range(frames):
        for (kind, ending), original in originals.items():
            frame_path(scene, kind, number, ending).symlink_to(original)
        frame_path(scene, "camera", number, "json").write_text(camera_json(number))
    return folder


def compose_drive(data: Path, folder: Path, frames: int) -> Path:
    """A synthetic drive of the front camera, with the real image in every frame."""
    options = {"cameras": ["front_center"], "scale": 1, "images": False, "compress": True}
    truth = ta.synthetic.write_drive(folder, seconds=frames / 30, **options)
    image = next((data / "a2d2").rglob("*_camera_frontcenter_000000250.png"))
    for frame in truth.frames.values():
        (folder / frame.path("camera_lidar", "camera", ".png")).symlink_to(image)
    return folder


def frame_path(scene: Path, kind: str, number: int, ending: str) -> Path:
    (folder := scene / kind / "cam_front_center").mkdir(parents=True, exist_ok=True)
    return folder / f"{scene.name.replace('_', '')}_{kind}_frontcenter_{number:09}.{ending}"


def camera_json(number: int) -> str:
    time, names = _START_US + number * 100_000 // 3, dict(enumerate(_LIDARS))
    return json.dumps({"cam_name": "front_center", "cam_tstamp": time, "lidar_ids": names})
