"""The JSON beside each camera image."""

from typing import Annotated

import msgspec

from devkit.errors import DataError, reading
from devkit.limits import MAX_JSON_BYTES
from devkit.storage import File
from devkit.text import parse_json


class FrameInfo(msgspec.Struct):
    cam_tstamp: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    cam_name: str | None = None
    lidar_ids: dict[int, str] = {}
    pcld_view: object = None
    """Only drives have it."""


def read_frame_info(file: File, camera: str) -> FrameInfo:
    with reading(file, "a camera JSON"):
        info = parse_json(file.read(MAX_JSON_BYTES), FrameInfo)
    if info.cam_name and info.cam_name.lower() != camera:
        raise DataError(file, f"is named after {camera}, but describes {info.cam_name}")
    return info
