"""The source that reads a pack, and the check of a whole shard."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from isal import isal_zlib
from typing_extensions import override

from devkit.arrays import Array, Bools, UInt8s, UInt16s
from devkit.core.catalog import Catalog, Group
from devkit.core.source import ALL_ROWS, Discrepancy, OpenRequest, Source
from devkit.datasets.a2d2.index import CONVENTIONS, SCENE
from devkit.datasets.a2d2.instances import derive_instances
from devkit.datasets.pack import format
from devkit.drive.bus import RawBus
from devkit.drive.times import NO_TIME
from devkit.errors import MAX_PIXELS, DataError, reading, require_within
from devkit.formats import images
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.lru import LruCache
from devkit.storage import File, Folder, Store

T = TypeVar("T")
# The columns of `PackSource._frames`.
_SHARD, _TIME, _WIDTH, _HEIGHT, _CAMERA = range(5)
_IMAGE_SIGNATURES = b"\x89P", b"\xff\xd8", b"II", b"MM"  # PNG, JPEG and TIFF
_MANIFEST = "manifest.json"
_RECORD_PARTS = "lidar", "point_labels", "boxes"
_IMAGE_PARTS = "image", "nir", "nir_mask", "label", "instances", "derived_instances"
_REPAIR = "To repair the pack, repeat the convert command that wrote it"
_NO_CALIBRATION = (
    "calibration, since its source had none. For A2D2, pack it again with --calibration"
)


class PackSource(Source):
    """The frames of a pack. Opening reads only `pack.json`, and shards are opened on demand."""

    kind, derive_instances = "pack", staticmethod(derive_instances)
    open_options = ("classes",)  # A command line for a folder then also works on its pack.

    def __init__(self, store: Store) -> None:
        self._store, self.roots = store, (str(store),)
        self._raw_buses, self._handles = LruCache[str, RawBus](), LruCache[tuple[int, str], Any](64)
        file = File(store, format.NAME)
        with reading(file, "a pack's table of contents"):
            table = _read_contents(file)
            self._load_frames(table.groups)
            self._rig = table.rig.rig() if table.rig else None
            self._cameras = [entry.camera() for entry in table.cameras]
            self._drives, self._buses = table.drives, table.buses
            self._origins = table.origins_us
            if failed := table.failed:
                note = f"{store} is incomplete: packing failed for {len(failed):,} of its items"
                self.notes = (f"{note}, such as {failed[0]}.",)
            if labels := table.labels:
                self.taxonomy = labels.stored.taxonomy()
                self.default_classes = labels.shown.taxonomy(), bytes(labels.lookup)
        self.files = [format.NAME, _MANIFEST, "ids.csv", *self._shards, *self._buses.values()]
        if any(SCENE.fullmatch(group.scene or "") for group in self.catalog.groups):
            self.conventions = CONVENTIONS

    @classmethod
    @override
    def open(cls, store: Store, request: OpenRequest) -> Source | None:
        if store.has(format.NAME):
            return cls(store)
        if store.has(_MANIFEST) and b'"format": "hdf5"' in File(store, _MANIFEST).read():
            raise DataError(store, "is an unfinished pack. Run the same convert again to finish it")
        return None

    @property
    @override
    def rig(self) -> Rig:
        if self._rig is None:
            raise self._lacks(_NO_CALIBRATION)
        return self._rig

    @override
    def camera(self, row: int) -> Camera:
        if (number := int(self._frames[row, _CAMERA])) < 0:
            raise self._lacks(_NO_CALIBRATION)
        return self._cameras[number]

    @override
    def size(self, row: int) -> images.Size:
        width, height = self._frames[row, _WIDTH : _HEIGHT + 1].tolist()
        return (width, height) if width else self.camera(row).size

    @override
    def timestamp_us(self, row: int) -> int | None:
        return None if (time := int(self._frames[row, _TIME])) == NO_TIME else time

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        return self._read(row, modality, lambda part: _decode_image(part, self._shard(row), band))

    @override
    def encoded(self, row: int, modality: str) -> bytes | None:
        content = self._read(row, modality, lambda part: part)
        return bytes(content) if content[:2] in _IMAGE_SIGNATURES else None

    @override
    def nir_mask(self, row: int) -> Bools | None:
        return self.pixels(row, "nir_mask") != 0 if self._has(row, "nir_mask") else None

    @override
    def lidar(self, row: int) -> PointCloud:
        return self._read(row, "lidar", format.decode_cloud)

    @override
    def point_labels(self, row: int) -> UInt8s | None:
        stored = self._has(row, "point_labels")
        return self._read(row, "point_labels", format.decode_ids) if stored else None

    @override
    def derived_instances(self, row: int) -> UInt16s | None:
        # Release 0.1, which wrote no checksums, stored each piece of an object as an instance.
        stored = self._has(row, "derived_instances", with_checksum=True)
        return self.pixels(row, "derived_instances") if stored else None

    @override
    def audit(self, row: int, cloud: PointCloud | None, boxes: list[Box]) -> list[Discrepancy]:
        if cloud is not None:
            self.point_labels(row)  # no other check reads them, and this verifies their checksum
        return []

    @override
    def is_packed(self, row: int) -> bool:
        return True

    @override
    def origin_us(self, scene: str) -> int | None:
        return self._origins[scene]

    @override
    def boxes(self, row: int) -> list[Box]:
        is_a2d2 = bool(self.conventions.scenes)
        return self._read(row, "boxes", lambda content: format.decode_boxes(content, is_a2d2))

    @override
    def bus(self, scene: str) -> RawBus:
        if scene not in self._buses:
            raise self._lacks(f"bus signals of {scene}")
        shard, decode = File(self._store, self._buses[scene]), format.decode_bus
        return self._raw_buses.get(scene, lambda: self._read_entry(shard, scene, "bus", decode))

    @override
    def is_drive(self, scene: str) -> bool:
        return scene in self._drives

    @override
    def stamp(self, row: int) -> str:
        return repr(self._shard(row).state())

    def _load_frames(self, groups: list[format.GroupEntry]) -> None:
        """Build the catalog, and a compact table with each frame's shard, time, size and camera."""
        self.catalog = Catalog.of(
            [Group(group.scene, group.camera, group.split) for group in groups],
            [np.array([frame.id for frame in group.frames]) for group in groups],
            [np.array([frame.modalities for frame in group.frames], np.uint8) for group in groups],
        )
        shards: dict[str, int] = {}
        rows = [
            (
                shards.setdefault(frame.shard, len(shards)),
                NO_TIME if frame.timestamp_us is None else frame.timestamp_us,
                *(frame.size or (0, 0)),
                -1 if frame.camera is None else frame.camera,
            )
            for group in groups
            for frame in group.frames
        ]
        self._frames, self._shards = np.array(rows, np.int64), list(shards)

    def _shard(self, row: int) -> File:
        return File(self._store, self._shards[self._frames[row, _SHARD]])

    def _has(self, row: int, part: str, with_checksum: bool = False) -> bool:
        """Return whether a frame's shard holds an optional part."""
        name = format.entry_name(self.catalog.key(row), part)
        with reading(shard := self._shard(row), "a shard"):
            entries = self._open_shard(shard)
            return name in entries and (not with_checksum or format.CHECKSUM in entries[name].attrs)

    def _read(self, row: int, part: str, decode: Callable[[memoryview], T]) -> T:
        """Read, verify and decode one part of a frame."""
        return self._read_entry(self._shard(row), self.catalog.key(row), part, decode)

    def _read_entry(self, shard: File, key: str, part: str, decode: Callable[[memoryview], T]) -> T:
        with reading(shard, f"the {part} of {key}"):
            return decode(_read_checked(self._open_shard(shard), format.entry_name(key, part)))

    def _open_shard(self, shard: File) -> Any:
        """Return the `h5py.File` of a shard, which stays open for later reads."""
        import h5py

        # A forked worker opens its own handles. Shards are replaced whole, so they need no lock.
        key = os.getpid(), shard.path
        if isinstance(shard.store, Folder):
            return self._handles.get(key, lambda: h5py.File(str(shard), "r", locking=False))
        return self._handles.get(key, lambda: h5py.File(shard.store.open(shard.path), "r"))


def verify_shard(path: Path, keys: Sequence[str]) -> None:
    """Decode every part in a shard, to find damage.

    Args:
        path: The HDF5 file.
        keys: The keys of the frames that it holds.

    Raises:
        DataError: The shard is damaged.
    """
    import h5py

    known = _RECORD_PARTS + _IMAGE_PARTS
    parts = {format.entry_name(key, part): part for key in keys for part in known}
    with reading(path, "a shard"), h5py.File(path, "r", locking=False) as shard:
        for name in shard:
            if parts[name] in _RECORD_PARTS:
                format.decompress_record(_read_checked(shard, name))
            else:
                _decode_image(_read_checked(shard, name), path)


def _read_contents(file: File) -> format.Contents:
    """Read `pack.json`, and check its version and checksum."""
    content = file.read()
    header = msgspec.json.decode(content, type=format.PackHeader)
    if (header.format, header.version) != (format.FORMAT, format.VERSION):
        raise DataError(
            file,
            f"is version {header.version} of {header.format!r}, but this release reads version "
            f"{format.VERSION} of {format.FORMAT!r}. Upgrade tasnir-a2d2",
        )
    table = msgspec.json.decode(content, type=format.Contents)
    if table.crc32 not in (None, table.checksum()):
        raise DataError(file, f"was changed or damaged after it was written. {_REPAIR}")
    return table


def _read_checked(shard: Any, name: str) -> memoryview:
    """Read an entry of an open shard, and verify its CRC-32. Release 0.1 wrote no CRC-32."""
    from h5py import h5a, h5d, h5s, h5t

    # h5py's high-level objects would make reading a frame noticeably slower. These low-level calls
    # do not check the size of a buffer, so each buffer must have the shape that the file declares.
    entry = h5d.open(shard.id, name.encode())
    entry.read(h5s.ALL, h5s.ALL, content := np.empty(entry.shape, np.uint8), h5t.NATIVE_UINT8)
    if h5a.exists(entry, format.CHECKSUM.encode()):
        attribute = h5a.open(entry, format.CHECKSUM.encode())
        attribute.read(checksum := np.empty(attribute.shape, np.uint32), h5t.NATIVE_UINT32)
        if checksum.tolist() != isal_zlib.crc32(content.data):
            raise ValueError(f"it is damaged. {_REPAIR}")
    return content.data


def _decode_image(content: memoryview, shard: object, band: slice = ALL_ROWS) -> Array:
    """Decode some rows of a part that holds the lossless codec or an image file."""
    if content[:4] == format.MAGIC:
        return format.decode_pixels(content, band)
    file = bytes(content)
    decode = _decode_tiff if file.startswith(images.TIFF_SIGNATURES) else images.decode
    return decode(file, shard)[band]


def _decode_tiff(content: bytes, shard: object) -> Array:
    """Decode a TIFF part. Release 0.1 packed any TIFF file, and read it with OpenCV."""
    with suppress(DataError):
        if images.decode_header(content, shard).is_plain:
            return images.decode(content, shard)
    with reading(shard, "an image"), images.opened(content, shard) as image:
        require_within(shard, image.width * image.height, MAX_PIXELS, "pixels")
    return images.decode_with_opencv(content, shard)
