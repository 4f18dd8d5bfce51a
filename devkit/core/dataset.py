"""A sequence of samples, and the ways to select from it."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, overload

import numpy as np

from devkit.arrays import Array, Bools, Ints, UInt8s
from devkit.core import splits
from devkit.core.catalog import Group, modality_bits
from devkit.core.drive import Drive
from devkit.core.key_files import as_saved, read_keys
from devkit.core.sample import Sample
from devkit.core.source import Conventions, Source
from devkit.core.table.measures import hashes
from devkit.core.view import View, Viewable
from devkit.drive.bus import RawBus
from devkit.drive.times import NO_TIME
from devkit.errors import MissingError, RequestError, UnknownKeyError, unknown
from devkit.forking import polars_would_hang, run_with_polars
from devkit.reporting import warn
from devkit.storage.accounting import Unread

if TYPE_CHECKING:
    import polars as pl

Names = str | Iterable[str]
_FEW_KEYS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Viewable):
    """A sequence of samples in key order. Views, and selections without `where`, read no frame."""

    rows: Ints
    """The row of each frame in the source's catalog. Equal rows mean the same frame."""
    scheme: str | None = None
    """The scheme of the selected split, such as `xmuda`, if the selection named one."""

    @staticmethod
    def of(source: Source) -> "Dataset":
        """Make a dataset from a source.

        Args:
            source: An instance of a `Source` subclass.

        Returns:
            All frames of the source, in its default view.
        """
        return Dataset(source, View.default_of(source), np.arange(len(source.catalog)))

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} frames from {', '.join(self.roots)}>"

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._sample, self.rows)

    def __contains__(self, key: object) -> bool:
        key = key.key if isinstance(key, Sample) else key
        return isinstance(key, str) and self.source.catalog.find(key) in self.rows

    @overload
    def __getitem__(self, which: slice | list[Any] | Array) -> Self: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, which: str | SupportsIndex) -> Sample: ...
    def __getitem__(self, which: str | SupportsIndex | slice | list[Any] | Array) -> Sample | Self:
        """Get one frame, or several.

        Args:
            which: A position or a key for one frame. For several, a slice, an (N,) mask, or a list
                or an array of positions or of keys.

        Returns:
            A `Sample` for one frame, and a `Dataset` in the given order for several.

        Raises:
            IndexError: A position lies outside the selection, or a mask has another length.
            MissingError: A key is not in the selection. The error is also a `KeyError`.
            RequestError: The index has another type.
        """
        if isinstance(which, str):
            return self._sample(self._rows_of([str(which)])[0])
        if isinstance(which, slice):
            return self.with_rows(self.rows[which])
        if isinstance(which, list) or getattr(which, "shape", None):
            return self.with_rows(self._rows_at(np.asarray(which)))
        if not -len(self) <= (position := operator.index(which)) < len(self):
            raise IndexError(f"There is no frame {position}: this selection holds {len(self):,}.")
        return self._sample(self.rows[position])

    def keys(self) -> list[str]:
        """List the frames' keys.

        Returns:
            One key for each frame, in the order of the dataset.
        """
        return self.source.catalog.keys(self.rows)

    @property
    def scenes(self) -> tuple[str, ...]:
        """The names of the scenes that have a frame here, sorted."""
        return self._present("scene")

    @property
    def cameras(self) -> tuple[str, ...]:
        """The names of the cameras that have a frame here, sorted."""
        return self._present("camera")

    @property
    def drives(self) -> tuple[str, ...]:
        """The scenes that are continuous recordings."""
        return tuple(filter(self.source.is_drive, self.scenes))

    @property
    def timestamps_us(self) -> Ints:
        """The (N,) image times in microseconds. Frames without a time make it a masked array."""
        times = self.source.timestamps_us(self.rows)
        return np.ma.masked_equal(times, NO_TIME) if NO_TIME in times else times

    def select(
        self,
        *,
        split: str | None = None,
        scene: Names | None = None,
        camera: Names | None = None,
        key: Names | None = None,
        exclude: Names = (),
        has: Names = (),
        start: float | None = None,
        end: float | None = None,
        keys: str | PathLike[str] | None = None,
        where: str | None = None,
        every: int | None = None,
        random: int | None = None,
        seed: int = 0,
    ) -> Self:
        """Keep the frames that meet all conditions. `where`, `every` and `random` come last.

        Args:
            split: A name such as `val`, `scheme/name`, `file.toml/name`, or `all`.
            scene: One scene, or several.
            camera: One camera, or several.
            key: One key, or several.
            exclude: Keys to leave out, such as `ta.check(ds).error_keys`. They need not exist.
            has: One modality, or several, that a frame must have.
            start: Seconds from the earliest image of each frame's scene.
            end: Seconds on the same clock. A frame at this time is left out.
            keys: A file with one key in each line, or a table that `ta.table` wrote.
            where: An SQL condition over the columns of `table()`, which are computed and cached as
                needed. A frame whose needed file is damaged is left out with a warning.
            every: Keep the first frame, and then one in this many.
            random: Keep this many frames, chosen at random, or all if there are fewer.
            seed: The seed of `random`. The same seed and keys give the same frames everywhere.

        Returns:
            The selected frames, in their present order and view.

        Raises:
            RequestError: A name is unknown, `where` or a count is invalid, or `start` does not lie
                before `end`.
            MissingError: A key is not in the selection, or no frame has a time.
            DataError: The split file or the file of keys is invalid.
        """
        for name, count in ("every", every), ("random", random):
            if count is not None and not (isinstance(count, Integral) and count >= 1):
                raise RequestError(f"{name} must be a whole number from 1 up, not {count!r}.")
        wanted = modality_bits(listed(has))
        keep = self.modality_bits & wanted == wanted
        if split is not None:
            keep &= splits.members(self.source, split)[self.rows]
        if scene is not None:
            keep &= self._among("scene", listed(scene))
        if camera is not None:
            keep &= self._among("camera", listed(camera))
        if key is not None:
            keep &= np.isin(self.rows, self._rows_of(listed(key)))
        if keys is not None:
            keep &= np.isin(self.rows, self._rows_of(read_keys(keys), f", which {keys} lists,"))
        if unwanted := listed(exclude):
            keep &= ~np.isin(self.rows, self._rows_among(unwanted))
        scheme = self.scheme if split is None else splits.scheme_and_name(split)[0]
        kept = self._replaced(rows=self.rows[keep], scheme=scheme)
        if start is not None or end is not None:
            kept = kept._between(start, end)
        if where is not None:
            kept = kept[run_with_polars(partial(_matching, kept, where))]
        kept = kept[::every]
        if random is None:
            return kept
        ranks = hashes([f"{seed}/{text}" for text in kept.keys()])  # noqa: SIM118 (not a dict)
        return kept[np.sort(np.argsort(ranks, kind="stable")[:random])]

    def table(
        self,
        columns: Names | None = None,
        *,
        workers: int | None = None,
        scheduler: str | None = None,
    ) -> "pl.DataFrame":
        """Describe each frame in one row, with its class shares, boxes, bus signals and more.

        Only the files that the columns need are read. The values are cached outside the data, and
        are computed again for the frames whose files have changed.

        Args:
            columns: One name or several, in which `*` stands for any text. The default is all.
            workers: The number of processes, by default one for each core.
            scheduler: The address of a Dask scheduler, whose workers then read the frames.

        Returns:
            A Polars table with `key` and the columns, in the dataset's order, pixels and classes.
            What a frame lacks is null. Damaged frames give a warning, and the column `error`.

        Raises:
            RequestError: A column is unknown, or `workers` is below 1, or the process was forked
                from one that had loaded Polars.
        """
        if polars_would_hang():
            raise RequestError("Polars would hang in this forked process. Make the table before.")
        from devkit.core.table.frame_table import FrameTable, describe_failures, failures

        names = None if columns is None else listed(columns)
        table = FrameTable(self, workers, scheduler).compute(names)
        if failed := failures(table):
            warn(describe_failures(failed))
        return table

    def splits(self, scheme: str | None = None) -> dict[str, Self]:
        """Divide the frames into their splits.

        Args:
            scheme: A built-in name or a TOML file. The default is the selection's scheme, or else
                the data's own splits.

        Returns:
            The splits that have a frame here, by name.

        Raises:
            RequestError: The scheme is unknown.
            DataError: The split file is invalid.
        """
        masks = self.split_masks(scheme or self.scheme)
        return {name: part for name, mask in masks.items() if (part := self[mask])}

    def drive(self, scene: str | None = None) -> Drive:
        """Open one scene as a recording over time.

        Args:
            scene: The scene's name. It can be left out if there is only one drive or one scene.

        Returns:
            The drive, with the selected frames of that scene.

        Raises:
            RequestError: The scene is unknown, or must be named.
            MissingError: The frames belong to no scene.
        """
        if not self.scenes:
            raise MissingError(f"{', '.join(self.roots)} has no frames that belong to a scene.")
        if scene is None and len(choices := self.drives or self.scenes) > 1:
            raise RequestError(f"Name one of the scenes: {', '.join(choices)}.")
        return Drive(self.select(scene=choices[0] if scene is None else scene))

    def whole(self) -> "Dataset":
        """Undo all selections and views.

        Returns:
            The dataset as `ta.open` gave it.
        """
        return Dataset.of(self.source)

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences that say how the files were read."""
        return self.source.notes

    @property
    def unread(self) -> tuple[Unread, ...]:
        """The files that opening left unread, each group with a `count`, `example` and `reason`."""
        return self.source.unread

    @property
    def damage(self) -> Mapping[str, str]:
        """The cause by file, for damage that hides frames, such as a cut-off tar."""
        return self.source.damage

    # Jobs and checks use the members below. They work on whole columns, without making samples.

    @property
    def conventions(self) -> Conventions:
        """The names and splits that the data's publisher fixed."""
        return self.source.conventions

    @property
    def identity(self) -> Hashable:
        """A key for weak caches, which all selections and views of one opening share."""
        return self.source

    @property
    def modality_bits(self) -> UInt8s:
        """The (N,) modalities of the frames, as the bit masks of `catalog.modality_bits`."""
        return self.source.catalog.modalities[self.rows]

    def has(self, *modalities: str) -> Bools:
        """Return the (N,) mask of the frames that have at least one of these modalities."""
        return np.asarray(self.modality_bits & modality_bits(modalities) != 0)

    def groups(self) -> dict[Group, Ints]:
        """Return the positions of the frames of each scene's camera, or of each folder's split."""
        catalog = self.source.catalog
        order = np.argsort(numbers := catalog.group_numbers(self.rows), kind="stable")
        counts = np.bincount(numbers, minlength=len(catalog.groups))
        parts = zip(catalog.groups, np.split(order, counts.cumsum()[:-1]), strict=True)
        return {group: positions for group, positions in parts if len(positions)}

    def with_rows(self, rows: Ints) -> Self:
        """Return the frames with these catalog rows in this view, whether selected or not."""
        return self._replaced(rows=rows)

    def readable_timestamps_us(self) -> Ints:
        """Return the (N,) image times, with `NO_TIME` where one is absent or its file damaged."""
        return self.source.timestamps_us(self.rows, lenient=True)

    def raw_bus(self, scene: str) -> RawBus:
        """Read the bus signals of a scene as its file has them."""
        return self.source.bus(scene)

    def stamp(self, row: int) -> str:
        """Return a text that changes when the files of a catalog row do."""
        return self.source.stamp(row)

    @property
    def has_splits(self) -> bool:
        """Whether the data, or the selected scheme, puts the frames into splits."""
        own = {group.split for group in self.source.catalog.groups} - {None, splits.EVERY_FRAME}
        return bool(self.scheme or self.conventions.split_schemes or own)

    def split_masks(self, scheme: str | None = None) -> dict[str, Bools]:
        """Return the (N,) mask of each split of a scheme, or of the data's default splits."""
        return {n: mask[self.rows] for n, mask in splits.partition(self.source, scheme).items()}

    def available_splits(self) -> dict[str, Bools]:
        """Return the (N,) mask of each built-in split of the data, by its name in `select`."""
        return {name: mask[self.rows] for name, mask in splits.available(self.source).items()}

    def _sample(self, row: int) -> Sample:
        return Sample(self.source, self.view, int(row), _drive_of)

    def _present(self, field: str) -> tuple[str, ...]:
        catalog = self.source.catalog
        numbers = np.flatnonzero(np.bincount(catalog.group_numbers(self.rows)))
        return tuple(sorted({getattr(catalog.groups[n], field) for n in numbers} - {None}))

    def _among(self, field: str, names: Sequence[str]) -> Bools:
        catalog = self.source.catalog
        values = [getattr(group, field) for group in catalog.groups]
        for name in set(names).difference(values):
            raise RequestError(unknown(field, name, sorted(set(values) - {None})))
        return np.array([value in names for value in values])[catalog.group_numbers(self.rows)]

    def _rows_at(self, index: Array) -> Ints:
        if index.dtype.kind == "O":  # as pandas gives keys, or a list that mixes types
            index = np.array(index.tolist())
        if index.ndim != 1 or (index.size and index.dtype.kind not in "biuUT"):
            raise RequestError(
                "Several frames are chosen by a list of keys, of positions or of booleans, not by "
                f"{index.dtype} values of the shape {index.shape}."
            )
        if index.dtype.kind in "UT" or not index.size:
            return self._rows_of(index.tolist())
        return self.rows[index]

    def _rows_of(self, keys: Sequence[str], origin: str = "") -> Ints:
        rows = np.array([-1 if row is None else row for row in self._find(keys)], np.int64)
        if not self.scenes and (rows < 0).any():  # a file of keys cannot hold every file name
            saved = dict(zip(map(as_saved, self.keys()), self.rows.tolist(), strict=True))
            rows = np.where(rows < 0, [saved.get(key, -1) for key in keys], rows)
        for place in np.flatnonzero(~np.isin(rows, self.rows))[:1].tolist():
            example = f" Keys look like {self[0].key!r}." if len(self) else ""
            raise UnknownKeyError(
                f"There is no frame {keys[place]!r}{origin} in this selection.{example}"
            )
        return rows

    def _find(self, keys: Sequence[str]) -> list[int | None]:
        """Find the catalog row of each key. Many keys are looked up in a dictionary."""
        known = {}
        if len(keys) > _FEW_KEYS:
            known = dict(zip(self.keys(), self.rows.tolist(), strict=True))
        return [known[key] if key in known else self.source.catalog.find(key) for key in keys]

    def _rows_among(self, keys: Sequence[str]) -> list[int]:
        if keys[0].lower().endswith(".json"):
            raise RequestError(f"exclude takes keys: ta.CheckReport.load({keys[0]!r}).error_keys.")
        return [row for row in self._find(keys) if row is not None]

    def _between(self, start: float | None, end: float | None) -> Self:
        first, last = -np.inf if start is None else start, np.inf if end is None else end
        if not first < last:
            raise RequestError(f"The start ({start} s) must lie before the end ({end} s).")
        times = self.readable_timestamps_us()
        if len(self) and (times == NO_TIME).all():
            raise MissingError("start and end need times, but none of these frames has one.")
        if untimed := int(np.count_nonzero(times == NO_TIME)):
            file = self.conventions.time_file
            warn(
                f"Left out: {untimed} frame{'s' * (untimed > 1)} whose {file} is absent or damaged."
            )
        seconds = np.full(len(self), np.nan)
        for scene in self.scenes:
            if (timed := self._among("scene", [scene]) & (times != NO_TIME)).any():
                seconds[timed] = (times[timed] - (self.source.origin_us(scene) or 0)) / 1e6
        return self[(seconds >= first) & (seconds < last)]


def _matching(dataset: Dataset, where: str) -> Bools:
    from devkit.core.table.frame_table import FrameTable  # Polars is slow to import

    return FrameTable(dataset).matching(where)


def _drive_of(sample: Sample) -> Drive:
    rows = sample.source.catalog.rows_of(str(sample.scene))
    return Drive(Dataset(sample.source, sample.view, rows))


def as_dataset(data: object) -> Dataset:
    """Return the argument of a command as a dataset. A sample becomes a dataset of one frame."""
    if isinstance(data, Sample):
        return Dataset(data.source, data.view, np.array([data.row]))
    if not isinstance(data, Dataset):
        raise RequestError(f"Expected a dataset, not {data!r}. ta.open(path) gives one.")
    return data


def require_frames(dataset: Dataset) -> Dataset:
    """Return the dataset, or raise `MissingError` if it is empty."""
    if not dataset:
        raise MissingError("The selection holds no frames. `a2d2 info` shows what there is.")
    return dataset


def listed(names: Names | None) -> tuple[str, ...]:
    """Return one name, several or none as a tuple."""
    return (names,) if isinstance(names, str) else tuple(() if names is None else names)
