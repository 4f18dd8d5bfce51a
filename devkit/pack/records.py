"""Clouds, boxes and bus signals as compressed MessagePack. Arrays are little-endian bytes."""

from pathlib import PurePath
from typing import Any, TypeVar

import msgspec
import numpy as np
import zstandard

from devkit.a2d2.boxes import CATEGORIES
from devkit.arrays import Array
from devkit.geometry.box import Box
from devkit.geometry.cloud import PointCloud
from devkit.limits import MAX_BUS_BYTES
from devkit.source import RawBus, RawSignal

T = TypeVar("T")
_CATEGORY_BY_LOWER_CASE = {category.lower(): category for category in CATEGORIES}
_CLOUD_TYPES = {
    "xyz": "<f8",
    "reflectance": "u1",
    "timestamp_us": "<i8",
    "lidar_clock_us": "<i8",
    "sensor_id": "u1",
}


class _Cloud(msgspec.Struct, omit_defaults=True):
    columns: dict[str, bytearray]
    sensor_names: tuple[str, ...]
    frame: str
    missing: dict[str, str] = {}
    """The columns that the source lacked, each with the name of its file."""


class _Box(msgspec.Struct):
    category: str
    center: list[float]
    size: list[float]
    rotation: list[list[float]]
    frame: str
    occlusion: float | None
    truncation: float | None


class _Signal(msgspec.Struct):
    timestamps_us: bytes
    values: bytes
    unit: str | None


def encode_cloud(cloud: PointCloud) -> bytes:
    columns = {n: bytearray(_bytes(v, _CLOUD_TYPES[n])) for n, v in cloud.columns().items()}
    missing = {name: PurePath(file).name for name, file in cloud.missing.items()}
    return _encode(_Cloud(columns, cloud.sensor_names, cloud.frame, missing))


def decode_cloud(content: memoryview) -> PointCloud:
    cloud = _decode(content, _Cloud)
    columns: dict[str, Any] = {
        name: None if name in cloud.missing else np.frombuffer(cloud.columns[name], kind)
        for name, kind in _CLOUD_TYPES.items()
    }
    columns["xyz"] = columns["xyz"].reshape(-1, 3)
    names, frame, missing = cloud.sensor_names, cloud.frame, cloud.missing
    return PointCloud(**columns, sensor_names=names, frame=frame, missing=missing)


def encode_ids(ids: Array) -> bytes:
    return _encode(ids.tobytes())


def decode_ids(content: memoryview) -> Array:
    return np.frombuffer(_decode(content, bytearray), np.uint8)


def encode_boxes(boxes: list[Box]) -> bytes:
    return _encode([{name: getattr(box, name) for name in _Box.__struct_fields__} for box in boxes])


def decode_boxes(content: memoryview) -> list[Box]:
    boxes = _decode(content, list[_Box])
    for box in boxes:  # release 0.1 packed a class as it was typed
        box.category = _CATEGORY_BY_LOWER_CASE.get(box.category.lower(), box.category)
    return [Box(**msgspec.structs.asdict(box)) for box in boxes]


def encode_bus(bus: RawBus) -> bytes:
    return _encode(
        {
            name: _Signal(_bytes(s.timestamps_us, "<i8"), _bytes(s.values, "<f8"), s.unit)
            for name, s in bus.signals.items()
        }
    )


def decode_bus(content: memoryview) -> RawBus:
    signals = {
        name: RawSignal(
            np.frombuffer(s.timestamps_us, "<i8"), np.frombuffer(s.values, "<f8"), s.unit
        )
        for name, s in _decode(content, dict[str, _Signal]).items()
    }
    return RawBus(signals)


def _bytes(values: Array, kind: str) -> bytes:
    return np.asarray(values, kind).tobytes()


def _encode(value: object) -> bytes:
    packed = msgspec.msgpack.encode(value, enc_hook=np.ndarray.tolist)
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(packed)


def unpack(content: memoryview) -> bytes:
    """Return the MessagePack inside a record, after checking it against its checksum."""
    if zstandard.frame_content_size(content) > MAX_BUS_BYTES:
        raise ValueError("a record's header is damaged")
    return zstandard.decompress(content)


def _decode(content: memoryview, kind: type[T]) -> T:
    return msgspec.msgpack.decode(unpack(content), type=kind)
