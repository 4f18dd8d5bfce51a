"""The source that reads A2D2 from any mix of folders, tars and buckets."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Ints
from devkit.core.catalog import modality_bits
from devkit.core.dataset import Dataset
from devkit.core.source import ALL_ROWS, Discrepancy, OpenRequest, Source, Stored, stamp_or_error
from devkit.core.taxonomy import ids_from_colors, taxonomy
from devkit.datasets.a2d2.calibration import Calibration, read_calibration
from devkit.datasets.a2d2.copies import choose, differ, differing_copies
from devkit.datasets.a2d2.frame_files import (
    FrameInfo,
    audit_boxes,
    audit_cloud,
    read_boxes,
    read_cloud,
    read_frame_info,
)
from devkit.datasets.a2d2.index import (
    CALIBRATION_NAME,
    CONVENTIONS,
    DRIVES,
    LABELLED_SCENES,
    PARTS,
    Index,
    IndexBuilder,
)
from devkit.datasets.a2d2.instances import derive_instances
from devkit.drive.bus import RawBus
from devkit.errors import DataError, Error, MissingError, RequestError
from devkit.formats import images
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.lru import LruCache
from devkit.storage import File, Folder, Store
from devkit.storage.accounting import ANY_NAME, ARCHIVE, Account, Cause, Unread, merge_unread
from devkit.storage.locations import store_at
from devkit.storage.tar import is_unpacked

_NEARBY_FRAMES = 30
_ANNOTATED = modality_bits(["label", "instances", "boxes"])
_COLORS, _CLASSES = taxonomy("a2d2-55"), taxonomy("a2d2-38")
_ID_OF_COLOR = {color: label_id for label_id, color in enumerate(_COLORS.colors)}
_EXAMPLE_NAME = "20181107133258_camera_frontcenter_000000250.png"
_TAR_AT_TOP = re.compile(r"[^/]+\.tar", re.IGNORECASE)
_NEAR_MISS = Cause(
    re.compile(
        r"[0-9]{8}[-_ ]?[0-9]{6}[-_ ](camera|label|lidar|instance|bus)|bus.?signals|cams.?lidars",
        re.IGNORECASE,
    ),
    "with a name that is nearly A2D2's",
    f"Use the published names, like {_EXAMPLE_NAME}. Only camera images may be JPEG.",
)
_OTHER_DATA = Cause(
    ANY_NAME, "not belonging to A2D2", "Open a pack or a folder of images by its own path."
)


class A2D2Source(Source):
    """The frames of A2D2's own files, which may be spread over several stores."""

    taxonomy, derive_instances = _COLORS, staticmethod(derive_instances)
    default_classes = _CLASSES, _CLASSES.lookup_from(_COLORS).tobytes()
    conventions, open_options = CONVENTIONS, ("calibration", "stored")

    def __init__(
        self,
        index: Index,
        roots: tuple[str, ...],
        calibrations: tuple[File, ...],
        stored: Stored | None,
    ) -> None:
        self.catalog, self.roots = index.catalog, roots
        self._index, self._calibrations, self.stored_override = index, calibrations, stored
        self._buses, self._drives = LruCache[str, RawBus](), dict[str, bool]()

    @classmethod
    @override
    def open_all(
        cls, stores: Sequence[Store], request: OpenRequest
    ) -> Iterator[tuple[Source, list[Account]]]:
        builder = _SourceBuilder()
        for store in stores:
            if not store.has("dataset.toml"):
                builder.add(request.account(store))
        if builder.accounts:
            yield builder.build(request.calibration, request.stored), [*builder.accounts.values()]

    @classmethod
    @override
    def near_misses(cls, store: Store, request: OpenRequest) -> Sequence[Unread]:
        if store.has("dataset.toml") or _SourceBuilder().add(account := request.account(store)):
            return ()
        return account.unread(_NEAR_MISS)

    @cached_property
    def calibration(self) -> Calibration:
        """The calibration. It raises an error if no file was found, or if several differ."""
        if not self._calibrations:
            raise MissingError(
                f"This needs the calibration, but {CALIBRATION_NAME} is not in or above "
                f"{', '.join(self.roots)}. It is a separate download at a2d2-dataset.github.io: "
                "put it there, or name it with calibration= (--calibration)."
            )
        first, *others = map(read_calibration, self._calibrations)
        for file, other in zip(self._calibrations[1:], others, strict=True):
            if other != first:
                remedy = "Choose one with calibration= (--calibration)"
                raise DataError(file, f"differs from {self._calibrations[0]}. {remedy}")
        return first

    @property
    @override
    def rig(self) -> Rig:
        return self.calibration.rig

    @override
    def camera(self, row: int) -> Camera:
        group, camera = self.catalog.group(row), self._raw_camera(row)
        usual = "undistorted" if self.is_drive(str(group.scene)) else "raw"
        return camera if (self.stored_override or usual) == "raw" else camera.undistorted()

    @override
    def size(self, row: int) -> images.Size:
        file = None if self._calibrations else self._first_image_file(row)
        return images.read_size(file) if file else self._raw_camera(row).size

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        file = self._file(row, modality)
        self._require_size(row, file)
        pixels = images.read(file)[band]
        if modality == "label":
            rgb = images.as_rgb(images.as_8_bits(pixels))
            return ids_from_colors(rgb, _ID_OF_COLOR, file, band.start or 0)
        if modality == "instances" and (pixels.ndim != 2 or pixels.dtype != np.uint16):
            raise DataError(file, "is not an instance image, which has one channel of 16 bits")
        return pixels

    @override
    def encoded(self, row: int, modality: str) -> bytes:
        self._require_size(row, file := self._file(row, modality))
        return images.read_intact(file)

    @override
    def timestamp_us(self, row: int) -> int | None:
        if info := self._info(row):
            return info.cam_tstamp
        scene = str(self.catalog.group(row).scene)
        if scene in self._index.buses and not self.is_drive(scene):
            return self.bus(scene).frame_times_us.get(self.catalog.key(row))
        return None

    @override
    def lidar(self, row: int) -> PointCloud:
        cloud = self._stored_cloud(row)
        if not self._is_refined:
            return cloud
        return self.calibration.correct_cloud(cloud, self._file(row, "lidar"))

    @override
    def boxes(self, row: int) -> list[Box]:
        boxes = self._stored_boxes(row)
        return self.calibration.correct_boxes(boxes) if self._is_refined else boxes

    @override
    def audit(self, row: int, cloud: PointCloud | None, boxes: list[Box]) -> list[Discrepancy]:
        camera = self._original_camera(row).undistorted() if self._calibrations else None
        if self._is_refined:  # The redundant values were made with the original calibration.
            cloud, boxes = cloud and self._stored_cloud(row), boxes and self._stored_boxes(row)
        return [
            *(audit_cloud(self._file(row, "lidar"), cloud, camera) if cloud and camera else ()),
            *(audit_boxes(self._file(row, "boxes"), boxes, camera) if boxes else ()),
            *self._audit_copies(row),
        ]

    @override
    def bus(self, scene: str) -> RawBus:
        from devkit.datasets.a2d2.bus import read_bus

        if scene not in self._index.buses:
            raise self._lacks(f"bus signals of {scene} ({scene.replace('_', '')}_bus_signals.json)")
        return self._buses.get(
            scene, lambda: read_bus(choose(self._index.bus_candidates(scene), "bus"))
        )

    @override
    def is_drive(self, scene: str) -> bool:
        if scene not in self._drives:
            self._drives[scene] = scene in DRIVES or self._looks_like_drive(scene)
        return self._drives[scene]

    @override
    def stamp(self, row: int) -> str:
        parts = [self._index.candidates(row, part) for part in PARTS]
        parts.append(self._index.bus_candidates(str(self.catalog.group(row).scene)))
        parts.extend([file] for file in self._calibrations if self._is_refined)
        return repr([file and file.state() for files in parts for file in files or (None,)])

    @override
    def part_stamps(self, rows: Ints, parts: Sequence[str]) -> list[str]:
        def states(files: Sequence[File]) -> str:
            return "".join([stamp_or_error(File.state, file) for file in files])

        own, groups = [part for part in parts if part in PARTS], self.catalog.group_numbers(rows)
        calibration = states(self._calibrations) if "calibration" in parts else ""
        shared = dict.fromkeys(groups.tolist(), calibration)
        for group in shared if "bus" in parts else ():
            shared[group] += states(
                self._index.bus_candidates(str(self.catalog.groups[group].scene))
            )
        return [
            shared[group] + states([f for part in own for f in self._index.candidates(row, part)])
            for row, group in zip(rows.tolist(), groups.tolist(), strict=True)
        ]

    @property
    def _is_refined(self) -> bool:
        return bool(self._calibrations) and self.calibration.is_refined

    def _stored_cloud(self, row: int) -> PointCloud:
        file, camera = self._file(row, "lidar"), str(self.catalog.group(row).camera)
        return read_cloud(file, camera, self._lidar_names(row), lambda: self._original_camera(row))

    def _stored_boxes(self, row: int) -> list[Box]:
        return read_boxes(self._file(row, "boxes"), f"camera/{self.catalog.group(row).camera}")

    def _lidar_names(self, row: int) -> dict[int, str]:
        """Return the name for each `lidar_id`, from a nearby frame if refined lidars need that."""
        info, group = self._info(row), self.catalog.group(row)
        needed = not info and self._is_refined and self.calibration.moves_lidars
        if needed and self.is_drive(str(group.scene)):
            near = range(max(row - _NEARBY_FRAMES, 0), min(row + _NEARBY_FRAMES, len(self.catalog)))
            infos = (self._info(other) for other in near if self.catalog.group(other) == group)
            info = next(filter(None, infos), None)
        return info.lidar_ids if info else {}

    def _original_camera(self, row: int) -> Camera:
        """Return the frame's raw camera as it was before any refinement."""
        return self.calibration.original.cameras[self._raw_camera(row).name]

    def _looks_like_drive(self, scene: str) -> bool:
        """Decide from its files whether a scene is a drive, if it is not a published drive."""
        rows = self.catalog.rows_of(scene)
        if (self.catalog.modalities[rows] & _ANNOTATED).any():
            return False
        for row in rows[self._index.locations[rows, PARTS.index("info")] >= 0].tolist():
            with suppress(DataError):  # A damaged JSON is reported when its frame is read.
                return (info := self._info(row)) is not None and info.pcld_view is not None
        file = next(filter(None, (self._index.file(int(rows[0]), part) for part in PARTS)))
        return "camera_lidar" in re.split(r"[/\\]", str(file))

    def _file(self, row: int, part: str) -> File:
        if (file := self._optional_file(row, part)) is None:
            raise self._lacks(f"{part} of {self.catalog.key(row)}")
        return file

    def _optional_file(self, row: int, part: str) -> File | None:
        """Return the copy of a frame's file that is read, or None if the frame lacks it."""
        if len(files := self._index.candidates(row, part)) < 2:
            return files[0] if files else None
        if (row, part) not in self._choices:
            self._choices[row, part] = files.index(choose(files, part))
        return files[self._choices[row, part]]

    @cached_property
    def _choices(self) -> dict[tuple[int, str], int]:
        """The index of the chosen copy by row and part, so that copies are compared only once."""
        return {}

    def _audit_copies(self, row: int) -> Iterator[Discrepancy]:
        """Report each copy of a frame's files that differs from the copy that is read."""
        for part in PARTS:
            copies = self._index.copies(row, part)
            with suppress(DataError):  # An unreadable file is reported when it is read.
                for file in (copy.file(self.catalog.ids.item(row)) for copy in copies):
                    if file != (read := self._file(row, part)) and differ(read, file):
                        yield Discrepancy("copy", f"{read} is read, but {file} differs from it")

    def _first_image_file(self, row: int) -> File | None:
        parts = ("image", "label", "instances")
        return next(filter(None, (self._optional_file(row, part) for part in parts)), None)

    @override
    def _has_info(self, row: int) -> bool:
        return self._index.file(row, "info") is not None

    def _info(self, row: int) -> FrameInfo | None:
        file = self._optional_file(row, "info")
        return read_frame_info(file, str(self.catalog.group(row).camera)) if file else None

    def _raw_camera(self, row: int) -> Camera:
        name = str(self.catalog.group(row).camera)
        if name not in self.rig.cameras:
            raise DataError(self._calibrations[0], f"has no camera {name!r}")
        return self.rig.cameras[name]

    def _require_size(self, row: int, file: File) -> None:
        """Raise `DataError` if an image file does not have the size of its frame."""
        if (actual := images.read_size(file)) != (expected := self.size(row)):
            reference = self._calibrations[0] if self._calibrations else self._first_image_file(row)
            raise DataError(
                file,
                f"has a size of {actual[0]}x{actual[1]}, but {reference} has "
                f"{expected[0]}x{expected[1]}. Use the original file, and resized() or --size",
            )


class _SourceBuilder:
    """A builder that gathers A2D2's files from several stores, and reports all other files."""

    def __init__(self) -> None:
        self.accounts: dict[int, Account] = {}
        """The sources that hold A2D2's files, by their position in the call of `ta.open`."""
        self._stores: list[Store] = []
        self._indexer = IndexBuilder()

    def add(self, account: Account) -> bool:
        """Index a store and the tars directly in it, and return whether it has A2D2's files."""
        before = len(self._stores)
        tars = self._add_store(account.store, account)
        for path in tars:
            if not account.is_named(path):
                self._add_tar(path, account)
        if len(self._stores) > before or any(map(account.is_named, tars)):
            self.accounts[account.number] = account
        return account.number in self.accounts

    def build(self, calibration: File | None, stored: Stored | None) -> A2D2Source:
        """Make the source of all added stores, or raise `MissingError` if they have no frames."""
        if not (index := self._indexer.build()):
            store = next(iter(self.accounts.values())).store
            problem = f"{store} has no frames. A2D2's files are named like {_EXAMPLE_NAME}."
            raise MissingError("\n".join([*map(str, self._unread()), problem]))
        # A partial download has the bus files of published scenes without their frames.
        scenes = {*LABELLED_SCENES, *DRIVES, *(group.scene for group in index.catalog.groups)}
        for bus in (bus for scene in index.buses.keys() - scenes for bus in index.buses[scene]):
            self.accounts[bus.place.source].add_unknown(bus.store, bus.head)
        for number, copies in differing_copies(index.all_overlaps(), self._indexer.file_count):
            self.accounts[number].add(copies)
        above = filter(None, (store.above(CALIBRATION_NAME) for store in self._stores))
        files = (calibration,) if calibration else index.calibrations or (*dict.fromkeys(above),)
        source = A2D2Source(index, tuple(map(str, self._stores)), files, stored)
        source.unread = self._unread()
        return source

    def _unread(self) -> tuple[Unread, ...]:
        causes = ARCHIVE, _NEAR_MISS, _OTHER_DATA
        return merge_unread(
            u for account in self.accounts.values() for u in account.unread(*causes)
        )

    def _add_store(self, store: Store, account: Account) -> list[Path]:
        """Index one store, and return the tars that lie directly in it if it is a folder."""
        before, tars = self._indexer.file_count, []
        for run in self._indexer.add(store, account.runs(store), account.number):
            path = run if isinstance(run, str) else ""
            if isinstance(store, Folder) and _TAR_AT_TOP.fullmatch(path) and store.has(path):
                tars.append(store.root / path)
            elif path.rpartition("/")[2].lower() != "class_list.json":
                account.add_unknown(store, run)
        if self._indexer.file_count > before:
            self._stores.append(store)
        return sorted(tars)

    def _add_tar(self, path: Path, account: Account) -> None:
        # Indexing a tar that lies beside its own contents would take long, and add nothing.
        if is_unpacked(path):
            remedy = "If the unpacking was not finished, name the tar as a source too."
            account.add(Unread(1, str(path), "in tar format and already unpacked", remedy))
            return
        try:
            self._add_store(store_at(path), account)
        except Error as error:
            account.add(Unread(1, str(path), "unreadable as a tar", f"{str(error).rstrip('.')}."))
            if isinstance(error, DataError):
                account.add_damage(str(path), error.cause)


def calibration_of(dataset: Dataset) -> Calibration:
    """Return the calibration of a dataset, or raise `RequestError` if it is not A2D2's files."""
    if not isinstance(source := dataset.source, A2D2Source):
        raise RequestError(
            "Refining a calibration needs A2D2's own files, because a pack's calibration is fixed. "
            "Open those files, and then pack them again with --calibration."
        )
    return source.calibration
