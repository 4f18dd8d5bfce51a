"""The interface between a data set's files and the sample API."""

import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar, Literal, TypeVar

import numpy as np

from devkit.arrays import Array, Bools, Ints, UInt8s, UInt16s
from devkit.core.catalog import Catalog, modality_names
from devkit.core.taxonomy import Classes, Taxonomy
from devkit.drive.bus import RawBus
from devkit.drive.times import NO_TIME
from devkit.errors import DataError, MissingError
from devkit.formats.images import Size
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.storage import File, Store
from devkit.storage.accounting import ANY_NAME, Account, Cause, Unread

T = TypeVar("T")
ALL_ROWS = slice(None)
Stored = Literal["raw", "undistorted"]


@dataclass(frozen=True)
class Discrepancy:
    """A contradiction between two values in the files of one frame."""

    kind: str
    message: str


@dataclass(frozen=True)
class Conventions:
    """The names and splits that a publisher fixed, of which a partial copy shows only some."""

    scenes: tuple[str, ...] = ()
    cameras: tuple[str, ...] = ()
    split_schemes: Mapping[str, Path] = field(default_factory=dict)
    """The TOML file of each built-in split scheme. The first one is the default."""
    scenes_without_lidar: tuple[str, ...] = ()
    time_file: str = "metadata file"
    """What messages call the file that gives a frame's time."""
    box_categories: tuple[str, ...] = ()
    """The categories of the 3D boxes. Without them, the table finds them in the data."""


@dataclass(frozen=True)
class OpenRequest:
    """The arguments of `ta.open`."""

    stores: Sequence[Store]
    calibration: File | None = None
    stored: Stored | None = None
    classes: Classes | None = None
    is_partial: bool = False
    """Whether only some scenes of the stores are listed."""

    def account(self, store: Store) -> Account:
        """Start a new record of the files that are left unread in one of the stores."""
        return Account(store, self.stores)


def stamp_or_error(stamp: Callable[[T], object], subject: T) -> str:
    """Describe the state of files. An error is a state too, and reading the frame reports it."""
    try:
        return str(stamp(subject))
    except DataError as error:
        return str(error)


class Source(ABC):
    """Base class of data set readers. A source lists frames, and decodes what is stored.

    Everything that is derived, such as depth maps, is computed by `Sample`. Methods take a `row` of
    the catalog, and are called only for the modalities that the catalog declares for that row.
    """

    open_options: ClassVar[tuple[str, ...]] = ()
    """The keyword arguments of `ta.open` that this kind of source takes."""
    kind: ClassVar[str] = "data set"
    """What messages call this kind of source."""
    catalog: Catalog
    """The frames, and the modalities that each has."""
    roots: tuple[str, ...]
    """The paths or URLs of the data."""
    files: Sequence[str] = ()
    """The paths in its store that a source from `open` reads. All others are reported."""
    conventions = Conventions()
    taxonomy: Taxonomy | None = None
    """The classes of the stored label ids."""
    default_classes: tuple[Taxonomy, bytes] | None = None
    """Other classes that samples have by default, and the table from stored ids to their ids."""
    derive_instances: Callable[[UInt8s, Taxonomy], UInt16s] | None = None
    """The function that computes the instances of a stored label, if the labels imply some."""
    stored_override: Stored | None = None
    """The `stored` argument of `ta.open`."""
    notes: tuple[str, ...] = ()
    """Sentences that tell the user how the files were read."""
    unread: tuple[Unread, ...] = ()
    """The files under `roots` that are neither read nor known to hold no data."""
    damage: Mapping[str, str] = MappingProxyType({})
    """The cause by file, for damage that hides frames from the catalog, such as a cut-off tar."""

    @classmethod
    def open(cls, store: Store, request: OpenRequest) -> "Source | None":
        """Open a folder, tar or bucket if it holds this kind of data.

        Args:
            store: The place. Its `walk()` yields each folder with its file names, and `has(path)`
                tells whether a file exists.
            request: The other arguments of `ta.open`.

        Returns:
            The source, or None to let the next reader try.
        """
        return None

    @classmethod
    def open_all(
        cls, stores: Sequence[Store], request: OpenRequest
    ) -> Iterator[tuple["Source", list[Account]]]:
        """Open the stores that hold this kind of data, and report the other files in them.

        A data set that spreads its frames over several stores overrides this instead of `open`.

        Yields:
            Each source, with the accounts of the stores that it reads.
        """
        for store in stores:
            if source := cls.open(store, request):
                account, own = request.account(store), set(source.files)
                for path in account.paths():
                    if path not in own:
                        account.add_unknown(store, path)
                remedy = "Keep other data outside its folder."
                cause = Cause(ANY_NAME, f"not belonging to the {source.kind}", remedy)
                source.unread = tuple(account.unread(cause))
                yield source, [account]

    @classmethod
    def near_misses(cls, store: Store, request: OpenRequest) -> Sequence[Unread]:
        """Describe the files that almost fit this kind of data, in a store without any frame."""
        return ()

    @abstractmethod
    def size(self, row: int) -> Size:
        """Get the size of the stored image.

        Args:
            row: The frame's row in the catalog.

        Returns:
            The width and height in pixels.
        """

    @abstractmethod
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        """Decode an image.

        Args:
            row: The frame.
            modality: `image` (grey or RGB), `label` (class ids), `instances` or `nir`. NIR shows
                the same field of view as the image, but may have another resolution.
            band: The pixel rows that are needed.

        Returns:
            A new array of these pixel rows.
        """

    @abstractmethod
    def stamp(self, row: int) -> str:
        """Describe the state of a frame's files, so that a job can tell whether to redo it.

        Args:
            row: The frame's row in the catalog.

        Returns:
            A text that changes when the files do.
        """

    def part_stamps(self, rows: Ints, parts: Sequence[str]) -> list[str]:
        """Describe the state of some files of each frame, so that the table can tell what to redo.

        Args:
            rows: The frames' rows in the catalog.
            parts: The files that matter: modalities, `info` for the time, and `calibration`.

        Returns:
            For each row, a text that changes at least when those files do.
        """
        return [stamp_or_error(self.stamp, row) for row in rows.tolist()]

    def encoded(self, row: int, modality: str) -> bytes | None:
        """Return an image file of `image` or `nir` that decodes to `pixels`, if there is one."""
        return None

    def parts(self, row: int) -> tuple[str, ...]:
        """List the frame's modalities, and `info` if it has the metadata that gives its time."""
        return *modality_names(int(self.catalog.modalities[row])), *["info"] * self._has_info(row)

    def nir_mask(self, row: int) -> Bools | None:
        """Return the (H, W) mask of the image's pixels that have NIR, or None if all have."""
        return None

    @property
    def rig(self) -> Rig:
        """The calibration of all sensors."""
        raise self._lacks("calibration")

    def camera(self, row: int) -> Camera:
        """Return the camera of the stored pixels."""
        return self.rig.cameras[str(self.catalog.group(row).camera)]

    def timestamp_us(self, row: int) -> int | None:
        """Get the time of an image.

        Args:
            row: The frame's row in the catalog.

        Returns:
            The time in microseconds, or None if it is unknown.
        """
        return None

    def lidar(self, row: int) -> PointCloud:
        """Read a frame's points.

        Args:
            row: The frame's row in the catalog.

        Returns:
            The points, in metres in `camera/<name>`.

        Raises:
            MissingError: The data has no lidar.
        """
        raise self._lacks("lidar")

    def point_labels(self, row: int) -> UInt8s | None:
        """Return the stored class id of each point, or None if they must come from the label."""
        return None

    def derived_instances(self, row: int) -> UInt16s | None:
        """Return the stored derived instances, or None if they must be derived from the label."""
        return None

    def boxes(self, row: int) -> list[Box]:
        """Read a frame's 3D boxes.

        Args:
            row: The frame's row in the catalog.

        Returns:
            The boxes, in metres in `camera/<name>`.

        Raises:
            MissingError: The data has no boxes.
        """
        raise self._lacks("boxes")

    def audit(self, row: int, cloud: PointCloud | None, boxes: list[Box]) -> list[Discrepancy]:
        """Compare the results of `lidar` and `boxes` with redundant values in their files."""
        return []

    def is_packed(self, row: int) -> bool:
        """Return whether the frame is a converted copy, whose lens model can no longer change."""
        return False

    def bus(self, scene: str) -> RawBus:
        """Read the vehicle signals of a scene."""
        raise self._lacks("bus signals")

    def is_drive(self, scene: str) -> bool:
        """Tell a continuous recording from a set of single frames.

        Args:
            scene: The name of a scene.

        Returns:
            Whether it is a continuous recording, whose lidar files are joined into sweeps.
        """
        return False

    def timestamps_us(self, rows: Ints, *, lenient: bool = False) -> Ints:
        """Return each row's time, or `NO_TIME` if it has none or, with `lenient`, is damaged."""
        for row in rows[self._times[rows] < NO_TIME].tolist():
            with suppress(*[DataError] * lenient):
                time = self.timestamp_us(row)
                self._times[row] = NO_TIME if time is None else time
        return self._times[rows].clip(min=NO_TIME)

    def origin_us(self, scene: str) -> int | None:
        """Return the time of a scene's earliest image."""
        firsts: list[int] = []
        for group, edges in zip(self.catalog.groups, pairwise(self.catalog.starts), strict=True):
            rows = range(*edges) if group.scene == scene else ()
            times = (self.timestamps_us(np.array([row]), lenient=True).item() for row in rows)
            firsts += islice((time for time in times if time != NO_TIME), 1)
        return min(firsts, default=None)

    @cached_property
    def _times(self) -> Ints:
        """The times that were read so far. The other rows have a value below `NO_TIME`."""
        return np.full(len(self.catalog), NO_TIME - 1)

    def _has_info(self, row: int) -> bool:
        return self.timestamp_us(row) is not None

    def _lacks(self, what: str) -> MissingError:
        return MissingError(f"{', '.join(self.roots)} has no {what}.")

    def __getstate__(self) -> bytes:
        """Pickle the source without its cached properties, and compress its repetitive catalog."""
        kept = {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
        return zlib.compress(pickle.dumps(kept), 1)

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(zlib.decompress(state)))
