"""What every kind of storage gives: a catalog, and the modalities as they are stored."""

import pickle
import zlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints, UInt8s, UInt16s
from devkit.catalog import Catalog, modality_names
from devkit.errors import DataError, MissingError
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.images import Size
from devkit.taxonomy import Taxonomy
from devkit.unread import Unread
from devkit.view import View

T = TypeVar("T")
NO_TIME = -1
ALL_ROWS = slice(None)
_REMEMBERED = 64


@dataclass(frozen=True, eq=False)
class RawSignal:
    """A bus signal as the file has it."""

    timestamps_us: Ints
    values: Floats
    unit: str | None


@dataclass(frozen=True, eq=False)
class RawBus:
    signals: Mapping[str, RawSignal]
    frame_times_us: Mapping[str, int] = field(default_factory=dict)
    """By key, for the layout that lists frames."""


@dataclass(frozen=True)
class Discrepancy:
    """Two things that a frame's files say, and that cannot both be true."""

    kind: str
    message: str


class Source(ABC):
    """Lists frames and decodes them. All that is derived is written once, in `Sample`.

    Methods take a row of the catalog, and are asked only for modalities that the row has.
    """

    catalog: Catalog
    roots: tuple[str, ...]
    """Where the data lives."""
    taxonomy: Taxonomy | None = None
    """What the stored label ids mean."""
    default_view = View()
    stored_override: str | None = None
    """What the user said that the pictures are."""
    notes: tuple[str, ...] = ()
    """What users should know about how the files were read."""
    unread: tuple[Unread, ...] = ()
    """The files under `roots` that are neither read nor known to be no data."""
    damage: Mapping[str, str] = MappingProxyType({})
    """The cause by file, for damage that hides frames from the catalog, such as a cut-off tar."""

    @abstractmethod
    def size(self, row: int) -> Size:
        """Of the stored pixels."""

    @abstractmethod
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        """Some rows of `image` (grey or RGB), `label` (ids), `instances` or `nir`.

        NIR shows the same field as the image, but may have another resolution.
        """

    @abstractmethod
    def encoded(self, row: int, modality: str) -> bytes | None:
        """The image file that decodes to `pixels`, for `image` and `nir`, if there is one."""

    @abstractmethod
    def stamp(self, row: int) -> str:
        """A text that changes when the frame's files do."""

    def present(self, row: int) -> tuple[str, ...]:
        """List the frame's modalities, and `info` if it has the metadata that gives its time."""
        return *modality_names(int(self.catalog.modalities[row])), *["info"] * self._has_info(row)

    def nir_mask(self, row: int) -> Bools | None:
        """Where NIR has a pixel, in the image's size, if that is not everywhere."""
        return None

    @property
    def rig(self) -> Rig:
        raise self._lacks("calibration")

    def camera(self, row: int) -> Camera:
        """Of the stored pixels."""
        raise self._lacks("calibration")

    def timestamp_us(self, row: int) -> int | None:
        return None

    def lidar(self, row: int) -> PointCloud:
        raise self._lacks("lidar")

    def point_labels(self, row: int) -> UInt8s | None:
        """Stored ids of the points, where the label that they came from is no longer at hand."""
        return None

    def derived_instances(self, row: int) -> UInt16s | None:
        """Return the stored derived instances, or None if they must be derived from the label."""
        return None

    def boxes(self, row: int) -> list[Box]:
        raise self._lacks("boxes")

    def audit(self, row: int, cloud: PointCloud | None, boxes: list[Box]) -> list[Discrepancy]:
        """Compare what `lidar` and `boxes` gave with whatever else their files say about it."""
        return []

    def bus(self, scene: str) -> RawBus:
        raise self._lacks("bus signals")

    def is_drive(self, scene: str) -> bool:
        """Whether the scene is a continuous recording, not a set of labelled frames."""
        return False

    def timestamps_us(self, rows: Ints, *, lenient: bool = False) -> Ints:
        """`NO_TIME` where there is none or, if `lenient`, where its file is damaged."""
        for row in rows[self._times[rows] < NO_TIME].tolist():
            with suppress(*[DataError] * lenient):
                time = self.timestamp_us(row)
                self._times[row] = NO_TIME if time is None else time
        return self._times[rows].clip(min=NO_TIME)

    def origin_us(self, scene: str) -> int | None:
        """The time of the scene's earliest image."""
        catalog = self.catalog
        firsts: list[int] = []
        for group, start, stop in zip(
            catalog.groups, catalog.starts, catalog.starts[1:], strict=False
        ):
            rows = range(start, stop) if group.scene == scene else ()
            times = (self.timestamps_us(np.array([row]), lenient=True).item() for row in rows)
            firsts += islice((time for time in times if time != NO_TIME), 1)
        return min(firsts, default=None)

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keep a costly value, such as a scene's poses, while it is in use in this process."""
        try:  # each step is atomic, so threads at worst compute a value twice
            value: T = self._memory[key]
            self._memory.move_to_end(key)
        except KeyError:
            value = self._memory[key] = compute()
            if len(self._memory) > _REMEMBERED:
                self._memory.popitem(last=False)
        return value

    @cached_property
    def _times(self) -> Ints:
        return np.full(len(self.catalog), NO_TIME - 1)

    @cached_property
    def _memory(self) -> OrderedDict[Hashable, Any]:
        return OrderedDict()

    def _has_info(self, row: int) -> bool:
        return self.timestamp_us(row) is not None

    def _lacks(self, what: str) -> MissingError:
        return MissingError(f"{', '.join(self.roots)} has no {what}.")

    def __getstate__(self) -> bytes:
        """Without caches, and compressed: the catalog's columns are mostly repeats."""
        kind = type(self)
        kept = {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(kind, name, None), cached_property)
        }
        return zlib.compress(pickle.dumps(kept), 1)

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(zlib.decompress(state)))
