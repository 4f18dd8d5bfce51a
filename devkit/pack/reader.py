"""A pack as a source."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from isal import isal_zlib

from devkit import images
from devkit.arrays import Array, Bools, UInt8s, UInt16s
from devkit.catalog import Catalog, Group
from devkit.errors import DataError, reading
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.limits import MAX_PIXELS, require_within
from devkit.pack import contents, pixels, records
from devkit.source import ALL_ROWS, NO_TIME, RawBus, Source
from devkit.storage import File, Folder, Store
from devkit.view import View

T = TypeVar("T")
_SHARD, _TIME, _WIDTH, _HEIGHT, _CAMERA = range(5)
_IMAGE_FILE_STARTS = b"\x89P", b"\xff\xd8", b"II", b"MM"  # PNG, JPEG and TIFF
_RECORDS = "lidar", "point_labels", "boxes"
_PICTURES = "image", "nir", "nir_mask", "label", "instances", "derived_instances"
_REPAIR = "Run the convert that wrote the pack again to repair it"
_NO_CALIBRATION = (
    "calibration, since its source had none. For A2D2, pack it again with --calibration"
)


def is_pack(store: Store) -> bool:
    if store.has(contents.NAME):
        return True
    if store.has("manifest.json") and b'"format": "hdf5"' in File(store, "manifest.json").read():
        raise DataError(store, "is an unfinished pack. Run the same convert again to finish it")
    return False


class PackSource(Source):
    def __init__(self, store: Store) -> None:
        self._store, self.roots = store, (str(store),)
        file = File(store, contents.NAME)
        with reading(file, "a pack's table of contents"):
            table = _read_contents(file)
            self._load_frames(table.groups)
            self._rig = table.rig.rig() if table.rig else None
            self._cameras = [entry.camera() for entry in table.cameras]
            self._drives, self._buses = table.drives, table.buses
            self._origins = table.origins_us
            if failed := table.failed:
                self.notes = (
                    f"{store} lacks {len(failed):,} that failed to pack: {failed[0]}, ...",
                )
            if labels := table.labels:
                self.taxonomy = labels.stored.taxonomy()
                self.default_view = View(False, (), labels.shown.taxonomy(), bytes(labels.lookup))

    def _load_frames(self, groups: list[contents.GroupEntry]) -> None:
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
        self._facts, self._shards = np.array(rows, np.int64), list(shards)

    @property
    def files(self) -> list[str]:
        """The names of the files that the pack consists of."""
        return [contents.NAME, *self._shards, *self._buses.values()]

    @property
    def rig(self) -> Rig:
        if self._rig is None:
            raise self._lacks(_NO_CALIBRATION)
        return self._rig

    def camera(self, row: int) -> Camera:
        if (number := int(self._facts[row, _CAMERA])) < 0:
            raise self._lacks(_NO_CALIBRATION)
        return self._cameras[number]

    def size(self, row: int) -> images.Size:
        width, height = self._facts[row, _WIDTH : _HEIGHT + 1].tolist()
        return (width, height) if width else self.camera(row).size

    def timestamp_us(self, row: int) -> int | None:
        return None if (time := int(self._facts[row, _TIME])) == NO_TIME else time

    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        return self._read(row, modality, lambda part: _picture(part, self._shard(row), band))

    def encoded(self, row: int, modality: str) -> bytes | None:
        def as_file(content: memoryview) -> bytes | None:
            return bytes(content) if content[:2] in _IMAGE_FILE_STARTS else None

        return self._read(row, modality, as_file)

    def nir_mask(self, row: int) -> Bools | None:
        return self.pixels(row, "nir_mask") != 0 if self._has(row, "nir_mask") else None

    def lidar(self, row: int) -> PointCloud:
        return self._read(row, "lidar", records.decode_cloud)

    def point_labels(self, row: int) -> UInt8s | None:
        stored = self._has(row, "point_labels")
        return self._read(row, "point_labels", records.decode_ids) if stored else None

    def derived_instances(self, row: int) -> UInt16s | None:
        # Release 0.1, which wrote no checksums, stored each piece of an object as an instance.
        stored = self._has(row, "derived_instances", with_checksum=True)
        return self.pixels(row, "derived_instances") if stored else None

    def origin_us(self, scene: str) -> int | None:
        return self._origins[scene]

    def boxes(self, row: int) -> list[Box]:
        return self._read(row, "boxes", records.decode_boxes)

    def bus(self, scene: str) -> RawBus:
        if scene not in self._buses:
            raise self._lacks(f"bus signals of {scene}")
        shard = File(self._store, self._buses[scene])
        return self.remember(
            ("raw bus", scene), lambda: self._read_entry(shard, scene, "bus", records.decode_bus)
        )

    def is_drive(self, scene: str) -> bool:
        return scene in self._drives

    def stamp(self, row: int) -> str:
        return repr(self._shard(row).state())

    def _shard(self, row: int) -> File:
        return File(self._store, self._shards[self._facts[row, _SHARD]])

    def _has(self, row: int, part: str, with_checksum: bool = False) -> bool:
        name = contents.entry_name(self.catalog.key(row), part)
        with reading(shard := self._shard(row), "a shard"):
            if name not in (opened := self._opened(shard)):
                return False
            return not with_checksum or contents.CHECKSUM in opened[name].attrs

    def _read(self, row: int, part: str, decode: Callable[[memoryview], T]) -> T:
        return self._read_entry(self._shard(row), self.catalog.key(row), part, decode)

    def _read_entry(self, shard: File, key: str, part: str, decode: Callable[[memoryview], T]) -> T:
        with reading(shard, f"the {part} of {key}"):
            return decode(_checked(self._opened(shard)[contents.entry_name(key, part)]))

    def _opened(self, shard: File) -> Any:
        import h5py

        # A forked worker opens its own handles. Shards are replaced whole, so they need no lock.
        key = "shard", os.getpid(), shard.path
        if isinstance(shard.store, Folder):
            return self.remember(key, lambda: h5py.File(str(shard), "r", locking=False))
        return self.remember(key, lambda: h5py.File(shard.store.open(shard.path), "r"))


def verify_shard(path: Path, keys: Sequence[str]) -> None:
    """Decode every part of a shard that holds the frames with these keys.

    Raises:
        DataError: The shard is damaged.
    """
    import h5py

    parts = {contents.entry_name(key, part): part for key in keys for part in _RECORDS + _PICTURES}
    with reading(path, "a shard"), h5py.File(path, "r", locking=False) as shard:
        for name in shard:
            if parts[name] in _RECORDS:
                records.unpack(_checked(shard[name]))
            else:
                _picture(_checked(shard[name]), path)


def _checked(entry: Any) -> memoryview:
    """Return a part's bytes. Those of release 0.1 have only the checksums of their codecs."""
    content: memoryview = entry[()].data
    if entry.attrs.get(contents.CHECKSUM) not in (None, isal_zlib.crc32(content)):
        raise ValueError(f"it is damaged. {_REPAIR}")
    return content


def _picture(content: memoryview, shard: object, band: slice = ALL_ROWS) -> Array:
    if content[:4] == pixels.MAGIC:
        return pixels.decode(content, band)
    file = bytes(content)
    decode = _decode_tiff if file.startswith(images.TIFF_SIGNATURES) else images.decode
    return decode(file, shard)[band]


def _decode_tiff(content: bytes, shard: object) -> Array:
    """Release 0.1 kept any TIFF file, and its pixels are those that OpenCV made of it."""
    with suppress(DataError):
        if images.decode_header(content, shard).is_plain:
            return images.decode(content, shard)
    with reading(shard, "an image"), images.opened(content, shard) as image:
        require_within(shard, image.width * image.height, MAX_PIXELS, "pixels")
    return images.decode_with_opencv(content, shard)


def _read_contents(file: File) -> contents.Contents:
    content = file.read()
    header = msgspec.json.decode(content, type=contents.Header)
    if (header.format, header.version) != (contents.FORMAT, contents.VERSION):
        raise DataError(
            file,
            f"is version {header.version} of {header.format!r}, but this release reads version "
            f"{contents.VERSION} of {contents.FORMAT!r}. Upgrade tasnir-a2d2",
        )
    table = msgspec.json.decode(content, type=contents.Contents)
    if table.crc32 not in (None, table.checksum()):
        raise DataError(file, f"was changed or damaged after it was written. {_REPAIR}")
    return table
