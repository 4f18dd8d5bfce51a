"""`pack.json`: all that opening a pack has to read. docs/pack-format.md describes it."""

import zlib
from typing import Self
from urllib.parse import quote

import msgspec
import numpy as np

from devkit.geometry.camera import Camera
from devkit.geometry.lens import Model
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform
from devkit.taxonomy import Color, Taxonomy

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


class Labels(msgspec.Struct):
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


class Header(msgspec.Struct):
    format: str
    version: int


class Contents(Header):
    labels: Labels | None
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
