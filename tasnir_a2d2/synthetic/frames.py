"""What is known of each image, and A2D2's names for its files."""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from devkit.arrays import Floats


@dataclass(frozen=True)
class TrueBox:
    """A 3D box in its camera's frame."""

    category: str
    center: Floats  # (3,)
    size: Floats  # length, width, height
    rotation: Floats  # (3, 3)
    corners: Floats  # (8, 3): bottom rear-left, front-left, front-right, rear-right, then the top
    instance: int  # its value in the instance PNG


@dataclass(frozen=True)
class TrueFrame:
    scene: str
    camera: str
    number: int
    timestamp_us: int
    lidar_ids: tuple[str, ...]  # the sensor's name, by `lidar_id`
    has_json: bool = True
    has_lidar: bool = True
    boxes: tuple[TrueBox, ...] | None = None  # in file order; None without a box file

    @property
    def key(self) -> str:
        return f"{self.scene}/{self.camera}/{self.number}"

    def name(self, kind: str, suffix: str) -> str:
        stamp, camera = self.scene.replace("_", ""), self.camera.replace("_", "")
        return f"{stamp}_{kind}_{camera}_{self.number:09}{suffix}"

    def path(self, root: str, kind: str, suffix: str) -> str:
        """Such as `path("camera_lidar", "lidar", ".npz")`, relative to the data's folder."""
        return f"{root}/{self.scene}/{kind}/cam_{self.camera}/{self.name(kind, suffix)}"

    def as_json(self) -> dict[str, Any]:
        ids = {str(index): name for index, name in enumerate(self.lidar_ids)}
        return {"cam_tstamp": self.timestamp_us, "cam_name": self.camera, "lidar_ids": ids}


def bus_path(root: str, scene: str) -> str:
    return f"{root}/{scene}/bus/{scene.replace('_', '')}_bus_signals.json"


def recording_start_us(scene: str) -> int:
    """Some minutes after what the name says, since real names are no reliable times either."""
    named = datetime.strptime(scene, "%Y%m%d_%H%M%S").replace(tzinfo=timezone(timedelta(hours=2)))
    return int(named.timestamp()) * 1_000_000 + 45_721_033
