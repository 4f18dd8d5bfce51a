"""The encodings of a pack, which docs/pack-format.md specifies.

- The table of contents, `pack.json`, holds all that is needed to open a pack.
- Images use a lossless codec: differences between rows, compressed by Zstandard in bands of rows.
  It is about as small as PNG and decodes several times as fast. A crop decodes only its bands.
- Clouds, boxes and bus signals are records: compressed MessagePack with little-endian arrays.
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
from devkit.datasets.a2d2.index import CATEGORIES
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
MAGIC = b"ROWS"
"""The first bytes of an image in the lossless codec."""
# The fields are the magic, height, width, channels, bytes per value and rows per band.
_HEADER = struct.Struct("<4sIIBBH")
_BAND_ROWS = 64
_CATEGORY_BY_LOWER_CASE = {category.lower(): category for category in CATEGORIES}
_CLOUD_TYPES = {
    "xyz": "<f8",
    "reflectance": "u1",
    "timestamp_us": "<i8",
    "lidar_clock_us": "<i8",
    "sensor_id": "u1",
}
T = TypeVar("T")
Matrix = list[list[float]]


def entry_name(key: str, part: str) -> str:
    """Return the name of the HDF5 dataset that holds one part of a frame, such as its image."""
    return f"{quote(key, safe='')}.{part}"


class CameraEntry(msgspec.Struct):
    """A `Camera` in a form that can be written as JSON."""

    name: str
    model: Model
    width: int
    height: int
    matrix: Matrix
    distortion: list[float]
    undistorted_matrix: Matrix

    @classmethod
    def of(cls, camera: Camera) -> Self:
        """Make the entry of a camera."""
        return cls(*(np.asarray(getattr(camera, name)).tolist() for name in cls.__struct_fields__))

    def camera(self) -> Camera:
        """Return the camera that this entry describes."""
        return Camera(**msgspec.structs.asdict(self))


class RigEntry(msgspec.Struct):
    """A `Rig` in a form that can be written as JSON."""

    cameras: list[CameraEntry]
    vehicle_from: dict[str, Matrix]

    @classmethod
    def of(cls, rig: Rig) -> Self:
        """Make the entry of a rig."""
        mounts = {frame: mount.matrix.tolist() for frame, mount in rig.mounts.items()}
        return cls([CameraEntry.of(camera) for camera in rig.cameras.values()], mounts)

    def rig(self) -> Rig:
        """Return the rig that this entry describes."""
        mounts = {f: Transform(np.array(m), "vehicle", f) for f, m in self.vehicle_from.items()}
        return Rig({entry.name: entry.camera() for entry in self.cameras}, mounts)


class TaxonomyEntry(msgspec.Struct):
    """A `Taxonomy` in a form that can be written as JSON."""

    name: str
    names: tuple[str, ...]
    colors: tuple[Color, ...]
    mapping: dict[str, dict[str, str]]

    @classmethod
    def of(cls, taxonomy: Taxonomy) -> Self:
        """Make the entry of a taxonomy."""
        mapping = {source: dict(targets) for source, targets in taxonomy.mapping.items()}
        return cls(taxonomy.name, taxonomy.names, taxonomy.colors, mapping)

    def taxonomy(self) -> Taxonomy:
        """Return the taxonomy that this entry describes."""
        return Taxonomy(self.name, self.names, self.colors, self.mapping)


class LabelEntry(msgspec.Struct):
    """The classes of a pack's labels, as they are stored and as samples show them."""

    stored: TaxonomyEntry
    shown: TaxonomyEntry
    """The classes that samples have by default."""
    lookup: list[int]
    """The table from stored ids to shown ids."""


class FrameEntry(msgspec.Struct, array_like=True, gc=False):
    """One frame in the table of contents."""

    id: int | str
    shard: str
    modalities: int
    timestamp_us: int | None
    size: tuple[int, int] | None
    camera: int | None
    """The index of the frame's camera in `Contents.cameras`."""


class GroupEntry(msgspec.Struct):
    """The frames of one camera in a scene, or of one split in a folder of images."""

    scene: str | None
    camera: str | None
    split: str | None
    frames: list[FrameEntry]


class PackHeader(msgspec.Struct):
    """The fields of `pack.json` that every version of the format has."""

    format: str
    version: int


class Contents(PackHeader):
    """A pack's table of contents, which is stored as `pack.json`."""

    labels: LabelEntry | None
    rig: RigEntry | None
    cameras: list[CameraEntry]
    drives: list[str]
    buses: dict[str, str]
    """The name of each scene's bus file."""
    origins_us: dict[str, int | None]
    """The time of each scene's earliest image in the source."""
    failed: list[str]
    """The keys and files that could not be packed."""
    groups: list[GroupEntry]
    crc32: int | None = None
    """The value of `checksum()` when the pack was written. Release 0.1 wrote none."""

    def checksum(self) -> int:
        """Return the CRC-32 of the compact JSON, with `crc32` itself set to null."""
        return zlib.crc32(msgspec.json.encode(msgspec.structs.replace(self, crc32=None)))


def encode_pixels(pixels: Array, level: int = 1) -> bytes:
    """Encode an (H, W) or (H, W, 3) image of 8 or 16 bits losslessly, at a Zstandard level."""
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
    """Decode some rows of a result of `encode_pixels`. Other bands are not decompressed."""
    _, height, width, channels, itemsize, band_rows = _HEADER.unpack_from(content)
    if not 0 < height * width <= MAX_PIXELS or channels not in (1, 3) or itemsize not in (1, 2):
        raise ValueError("the image header is damaged")
    lengths = np.frombuffer(content, "<u4", -(-height // band_rows), _HEADER.size)
    offsets = np.cumsum([_HEADER.size + lengths.nbytes, *lengths.tolist()]).tolist()
    if offsets[-1] != len(content):
        raise ValueError("the image header is damaged")
    top, bottom, _ = rows.indices(height)
    first, last = top // band_rows, -(-bottom // band_rows)
    start = first * band_rows
    pixels = np.empty((min(last * band_rows, height) - start, width * channels), f"<u{itemsize}")
    decompressor = zstandard.ZstdDecompressor()
    for number, (begin, end) in enumerate(pairwise(offsets[first : last + 1])):
        band = pixels[number * band_rows : (number + 1) * band_rows]
        if zstandard.frame_content_size(content[begin:end]) != band.nbytes:
            raise ValueError("the image header is damaged")
        reader = decompressor.stream_reader(content[begin:end])
        # Reading past the pixels makes Zstandard verify its checksum, which comes last.
        if reader.readinto(band.data) != band.nbytes or reader.read(1):
            raise ValueError("the image is cut off")
    for row in range(1, band_rows):  # Each step restores the same row of every band.
        below = pixels[row::band_rows]
        below += pixels[row - 1 :: band_rows][: len(below)]
    shape = (-1, width) if channels == 1 else (-1, width, channels)
    return pixels[top - start : bottom - start].reshape(shape)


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
    """Encode a point cloud as a record."""
    columns = {n: bytearray(_bytes(v, _CLOUD_TYPES[n])) for n, v in cloud.columns().items()}
    missing = {name: PurePath(file).name for name, file in cloud.missing.items()}
    return _encode(_CloudRecord(columns, cloud.sensor_names, cloud.frame, missing))


def decode_cloud(content: memoryview) -> PointCloud:
    """Decode the record of a point cloud."""
    cloud = _decode(content, _CloudRecord)
    columns: dict[str, Any] = {
        name: None if name in cloud.missing else np.frombuffer(cloud.columns[name], kind)
        for name, kind in _CLOUD_TYPES.items()
    }
    columns["xyz"] = columns["xyz"].reshape(-1, 3)
    names, frame, missing = cloud.sensor_names, cloud.frame, cloud.missing
    return PointCloud(**columns, sensor_names=names, frame=frame, missing=missing)


def encode_ids(ids: Array) -> bytes:
    """Encode the (N,) uint8 class ids of a cloud's points as a record."""
    return _encode(ids.tobytes())


def decode_ids(content: memoryview) -> Array:
    """Decode a record into the (N,) uint8 class ids of a cloud's points."""
    return np.frombuffer(_decode(content, bytearray), np.uint8)


def encode_boxes(boxes: list[Box]) -> bytes:
    """Encode 3D boxes as a record, without their 2D boxes."""
    fields = _BoxRecord.__struct_fields__
    return _encode([{name: getattr(box, name) for name in fields} for box in boxes])


def decode_boxes(content: memoryview, is_a2d2: bool) -> list[Box]:
    """Decode the record of a frame's 3D boxes."""
    boxes = _decode(content, list[_BoxRecord])
    for box in boxes if is_a2d2 else ():  # Release 0.1 did not correct the case of a class.
        box.category = _CATEGORY_BY_LOWER_CASE.get(box.category.lower(), box.category)
    return [Box(**msgspec.structs.asdict(box)) for box in boxes]


def encode_bus(bus: RawBus) -> bytes:
    """Encode a scene's raw bus signals as a record."""
    signals = {
        name: _SignalRecord(_bytes(s.timestamps_us, "<i8"), _bytes(s.values, "<f8"), s.unit)
        for name, s in bus.signals.items()
    }
    return _encode(signals)


def decode_bus(content: memoryview) -> RawBus:
    """Decode the record of a scene's raw bus signals."""
    signals = {}
    for name, record in _decode(content, dict[str, _SignalRecord]).items():
        times = np.frombuffer(record.timestamps_us, "<i8")
        signals[name] = RawSignal(times, np.frombuffer(record.values, "<f8"), record.unit)
    return RawBus(signals)


def decompress_record(content: memoryview) -> bytes:
    """Return the MessagePack inside a record, after checking it against its checksum."""
    if zstandard.frame_content_size(content) > MAX_BUS_BYTES:
        raise ValueError("a record's header is damaged")
    return zstandard.decompress(content)


def _bytes(values: Array, kind: str) -> bytes:
    return np.asarray(values, kind).tobytes()


def _encode(value: object) -> bytes:
    packed = msgspec.msgpack.encode(value, enc_hook=np.ndarray.tolist)
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(packed)


def _decode(content: memoryview, kind: type[T]) -> T:
    return msgspec.msgpack.decode(decompress_record(content), type=kind)
