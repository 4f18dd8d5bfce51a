"""`pack.json`: all that opening a pack has to read. docs/pack-format.md describes it.

The lossless picture codec: row differences, then Zstandard, in bands of rows.

It is about as small as PNG and decodes several times as fast. A crop inflates only its bands.

Clouds, boxes and bus signals as compressed MessagePack. Arrays are little-endian bytes.
"""

import struct
import zlib
from itertools import pairwise
from pathlib import PurePath
from typing import Any, Self, TypeVar
from urllib.parse import quote

import msgspec
import numpy as np
import zstandard

from devkit.arrays import Array
from devkit.core.taxonomy import Color, Taxonomy
from devkit.datasets.a2d2.frame_files import CATEGORIES
from devkit.drive.bus import RawBus, RawSignal
from devkit.errors import MAX_BUS_BYTES, MAX_PIXELS
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera, Model
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform

NAME = "pack.json"
FORMAT = "tasnir-a2d2 pack"
VERSION = 1
CHECKSUM = "crc32"
"""The attribute of each part in a shard that holds its checksum."""
Matrix = list[list[float]]


def entry_name(key: str, part: str) -> str:
    """The name of a frame's part within its shard."""
    return f"{quote(key, safe='')}.{part}"


class CameraEntry(msgspec.Struct):
    name: str
    model: Model
    width: int
    height: int
    matrix: Matrix
    distortion: list[float]
    undistorted_matrix: Matrix

    @classmethod
    def of(cls, camera: Camera) -> Self:
        return cls(*(np.asarray(getattr(camera, name)).tolist() for name in cls.__struct_fields__))

    def camera(self) -> Camera:
        return Camera(**msgspec.structs.asdict(self))


class RigEntry(msgspec.Struct):
    cameras: list[CameraEntry]
    vehicle_from: dict[str, Matrix]

    @classmethod
    def of(cls, rig: Rig) -> Self:
        mounts = {frame: mount.matrix.tolist() for frame, mount in rig.mounts.items()}
        return cls([CameraEntry.of(camera) for camera in rig.cameras.values()], mounts)

    def rig(self) -> Rig:
        mounts = {f: Transform(np.array(m), "vehicle", f) for f, m in self.vehicle_from.items()}
        return Rig({entry.name: entry.camera() for entry in self.cameras}, mounts)


class TaxonomyEntry(msgspec.Struct):
    name: str
    names: tuple[str, ...]
    colors: tuple[Color, ...]
    mapping: dict[str, dict[str, str]]

    @classmethod
    def of(cls, taxonomy: Taxonomy) -> Self:
        mapping = {source: dict(targets) for source, targets in taxonomy.mapping.items()}
        return cls(taxonomy.name, taxonomy.names, taxonomy.colors, mapping)

    def taxonomy(self) -> Taxonomy:
        return Taxonomy(self.name, self.names, self.colors, self.mapping)


class LabelEntry(msgspec.Struct):
    stored: TaxonomyEntry
    shown: TaxonomyEntry
    lookup: list[int]


class FrameEntry(msgspec.Struct, array_like=True, gc=False):
    id: int | str
    shard: str
    modalities: int
    timestamp_us: int | None
    size: tuple[int, int] | None
    camera: int | None
    """Index into `Contents.cameras`."""


class GroupEntry(msgspec.Struct):
    scene: str | None
    camera: str | None
    split: str | None
    frames: list[FrameEntry]


class PackHeader(msgspec.Struct):
    format: str
    version: int


class Contents(PackHeader):
    labels: LabelEntry | None
    rig: RigEntry | None
    cameras: list[CameraEntry]
    drives: list[str]
    buses: dict[str, str]
    origins_us: dict[str, int | None]
    failed: list[str]
    groups: list[GroupEntry]
    crc32: int | None = None
    """The value of `checksum()` when the pack was written. Release 0.1 wrote none."""

    def checksum(self) -> int:
        """Return the CRC-32 of the compact JSON, with `crc32` itself set to null."""
        return zlib.crc32(msgspec.json.encode(msgspec.structs.replace(self, crc32=None)))


MAGIC = b"ROWS"
_HEADER = struct.Struct("<4sIIBBH")  # magic, height, width, channels, bytes a value, rows a band
_BAND_ROWS = 64


def encode_pixels(pixels: Array, level: int = 1) -> bytes:
    height, width = pixels.shape[:2]
    channels = pixels.size // (height * width)
    compressor = zstandard.ZstdCompressor(level=level, write_checksum=True)
    bands = []
    for top in range(0, height, _BAND_ROWS):
        band = pixels[top : top + _BAND_ROWS]
        differences = band.copy()
        differences[1:] -= band[:-1]
        bands.append(compressor.compress(differences.data))
    header = _HEADER.pack(MAGIC, height, width, channels, pixels.itemsize, _BAND_ROWS)
    return b"".join([header, np.array([*map(len, bands)], "<u4").tobytes(), *bands])


def decode_pixels(content: memoryview, rows: slice = slice(None)) -> Array:
    _, height, width, channels, itemsize, band_rows = _HEADER.unpack_from(content)
    if not 0 < height * width <= MAX_PIXELS or channels not in (1, 3) or itemsize not in (1, 2):
        raise ValueError("a picture's header is damaged")
    lengths = np.frombuffer(content, "<u4", -(-height // band_rows), _HEADER.size)
    offsets = np.cumsum([_HEADER.size + lengths.nbytes, *lengths.tolist()]).tolist()
    if offsets[-1] != len(content):
        raise ValueError("a picture's header is damaged")
    top, bottom, _ = rows.indices(height)
    first, last = top // band_rows, -(-bottom // band_rows)
    start = first * band_rows
    pixels = np.empty((min(last * band_rows, height) - start, width * channels), f"<u{itemsize}")
    decompressor = zstandard.ZstdDecompressor()
    for number, (begin, end) in enumerate(pairwise(offsets[first : last + 1])):
        band = pixels[number * band_rows : (number + 1) * band_rows]
        if zstandard.frame_content_size(content[begin:end]) != band.nbytes:
            raise ValueError("a picture's header is damaged")
        reader = decompressor.stream_reader(content[begin:end])
        if reader.readinto(band.data) != band.nbytes or reader.read(1):  # the checksum comes last
            raise ValueError("a picture is cut off")
    for row in range(1, band_rows):  # the same row of every band at once
        below = pixels[row::band_rows]
        below += pixels[row - 1 :: band_rows][: len(below)]
    shape = (-1, width) if channels == 1 else (-1, width, channels)
    return pixels[top - start : bottom - start].reshape(shape)


T = TypeVar("T")
_CATEGORY_BY_LOWER_CASE = {category.lower(): category for category in CATEGORIES}
_CLOUD_TYPES = {
    "xyz": "<f8",
    "reflectance": "u1",
    "timestamp_us": "<i8",
    "lidar_clock_us": "<i8",
    "sensor_id": "u1",
}


class _CloudRecord(msgspec.Struct, omit_defaults=True):
    columns: dict[str, bytearray]
    sensor_names: tuple[str, ...]
    frame: str
    missing: dict[str, str] = {}
    """The columns that the source lacked, each with the name of its file."""


class _BoxRecord(msgspec.Struct):
    category: str
    center: list[float]
    size: list[float]
    rotation: list[list[float]]
    frame: str
    occlusion: float | None
    truncation: float | None


class _SignalRecord(msgspec.Struct):
    timestamps_us: bytes
    values: bytes
    unit: str | None


def encode_cloud(cloud: PointCloud) -> bytes:
    columns = {n: bytearray(_bytes(v, _CLOUD_TYPES[n])) for n, v in cloud.columns().items()}
    missing = {name: PurePath(file).name for name, file in cloud.missing.items()}
    return _encode(_CloudRecord(columns, cloud.sensor_names, cloud.frame, missing))


def decode_cloud(content: memoryview) -> PointCloud:
    cloud = _decode(content, _CloudRecord)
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
    return _encode(
        [{name: getattr(box, name) for name in _BoxRecord.__struct_fields__} for box in boxes]
    )


def decode_boxes(content: memoryview) -> list[Box]:
    boxes = _decode(content, list[_BoxRecord])
    for box in boxes:  # release 0.1 packed a class as it was typed
        box.category = _CATEGORY_BY_LOWER_CASE.get(box.category.lower(), box.category)
    return [Box(**msgspec.structs.asdict(box)) for box in boxes]


def encode_bus(bus: RawBus) -> bytes:
    return _encode(
        {
            name: _SignalRecord(_bytes(s.timestamps_us, "<i8"), _bytes(s.values, "<f8"), s.unit)
            for name, s in bus.signals.items()
        }
    )


def decode_bus(content: memoryview) -> RawBus:
    signals = {
        name: RawSignal(
            np.frombuffer(s.timestamps_us, "<i8"), np.frombuffer(s.values, "<f8"), s.unit
        )
        for name, s in _decode(content, dict[str, _SignalRecord]).items()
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
