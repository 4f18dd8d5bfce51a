"""The `label3D` files."""

from collections.abc import Iterable
from typing import Any

import cv2
import msgspec
import numpy as np

from devkit.errors import corrected, reading
from devkit.geometry.box import Box
from devkit.limits import MAX_JSON_BYTES
from devkit.storage import File
from devkit.text import Finite, Vector, parse_json

CATEGORIES = (
    "Animal", "Bicycle", "Bus", "Car", "CaravanTransporter", "Cyclist", "EmergencyVehicle",
    "MotorBiker", "Motorcycle", "Pedestrian", "Trailer", "Truck", "UtilityVehicle", "VanSUV",
)  # fmt: skip


class _Entry(msgspec.Struct):
    center: Vector
    size: Vector
    axis: Vector
    rot_angle: Finite
    category: str = msgspec.field(name="class")
    occlusion: Finite | None = None
    truncation: Finite | None = None


_FILE: Any = dict[str, _Entry] | tuple[()]  # a frame without boxes may hold an empty list


def read_boxes(file: File, frame: str) -> list[Box]:
    with reading(file, "3D boxes"):
        content = file.read(MAX_JSON_BYTES)
        entries: dict[str, _Entry] = parse_json(content, _FILE) or {}
        return [_box(name, entries[name], frame) for name in box_order(entries)]


def box_order(names: Iterable[str]) -> list[str]:
    """box_10 follows box_9, in whichever order the file has them."""
    return sorted(names, key=lambda name: (len(name), name))


def _box(name: str, entry: _Entry, frame: str) -> Box:
    axis, length = np.array(entry.axis), np.linalg.norm(entry.axis)
    if length == 0 and entry.rot_angle != 0:
        raise ValueError(f"{name} turns about an axis of no length")
    if min(entry.size) < 0:
        raise ValueError(f"{name} has a negative size")
    # The axis often points down, so the angle alone is not the yaw.
    rotation = np.array(cv2.Rodrigues(axis / (length or 1) * entry.rot_angle)[0], np.float64)
    center, size = np.array(entry.center), np.array(entry.size)
    category = corrected("box class", entry.category, CATEGORIES)
    return Box(category, center, size, rotation, frame, None, entry.occlusion, entry.truncation)
