"""The columns of the table, in groups whose values are computed together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from typing_extensions import override

from devkit.arrays import Floats, Ints
from devkit.core.table import measures
from devkit.core.table.measures import Measure, column_name
from devkit.core.table.records import Records, catalog_keys, text_column
from devkit.core.taxonomy import IGNORE
from devkit.drive.bus import Bus, Signal
from devkit.drive.gps import Track
from devkit.drive.times import NO_TIME
from devkit.errors import DataError, if_present

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset

_POSITION = "latitude", "longitude"


class ColumnGroup(ABC):
    """Base class of the columns that come from the same files."""

    measure: Measure | None = None
    """The measure whose records the columns need."""

    @abstractmethod
    def names(self, dataset: "Dataset") -> list[str]:
        """List the columns that the group has for a dataset."""

    @abstractmethod
    def values(
        self, dataset: "Dataset", names: Sequence[str], errors: dict[int, str]
    ) -> pl.DataFrame:
        """Make columns from the present records, and add damaged catalog rows to `errors`."""

    def names_need_records(self, dataset: "Dataset") -> bool:
        """Return whether `names` is complete only after all frames were measured."""
        return False


class _CatalogColumns(ColumnGroup):
    """The columns that need no file of a frame."""

    @override
    def names(self, dataset: "Dataset") -> list[str]:
        return ["key", "scene", "camera", "split"]

    @override
    def values(
        self, dataset: "Dataset", names: Sequence[str], errors: dict[int, str]
    ) -> pl.DataFrame:
        return pl.DataFrame([self._column(dataset, name) for name in names])

    def _column(self, dataset: "Dataset", name: str) -> pl.Series:
        catalog = dataset.source.catalog
        if name == "key":
            return catalog_keys(dataset.source).gather(dataset.rows)
        if name == "split":
            masks = dataset.split_masks(dataset.scheme) if dataset.has_splits else {}
            numbers = np.zeros(len(dataset), np.int64)
            for number, mask in enumerate(masks.values(), 1):
                numbers[mask] = number
            return pl.Series(name, [None, *masks], pl.String).gather(numbers)
        texts = text_column(name, [getattr(group, name) for group in catalog.groups])
        return texts.gather(catalog.group_numbers(dataset.rows))


class _RecordColumns(ColumnGroup):
    """Columns that are expressions over the records of a measure."""

    measure: Measure

    def __init__(self, measure: Measure, **types: type[pl.DataType]) -> None:
        self.measure, self._types = measure, types

    @override
    def names(self, dataset: "Dataset") -> list[str]:
        return list(self._types)

    @override
    def values(
        self, dataset: "Dataset", names: Sequence[str], errors: dict[int, str]
    ) -> pl.DataFrame:
        columns = self._expressions(dataset, names)
        return Records.of(dataset, self.measure).select(dataset.rows, *columns)

    def _expressions(self, dataset: "Dataset", names: Sequence[str]) -> list[pl.Expr]:
        return [pl.col(name).cast(self._types[name]) for name in names]


class _ShareColumns(_RecordColumns):
    """Each class's share of the pixels that are not ignored, in the classes of the view."""

    @override
    def names(self, dataset: "Dataset") -> list[str]:
        names: list[str] = []
        for number, name in enumerate(dataset.taxonomy.names if dataset.source.taxonomy else ()):
            name = f"share_{column_name(name)}"
            names.append(f"{name}_{number}" if name in names else name)
        return names

    @override
    def _expressions(self, dataset: "Dataset", names: Sequence[str]) -> list[pl.Expr]:
        every = self.names(dataset)
        total = class_pixels(dataset, *range(len(every)))
        shares = {name: class_pixels(dataset, every.index(name)) / total for name in names}
        return [share.fill_nan(None).alias(name) for name, share in shares.items()]


def class_pixels(dataset: "Dataset", *ids: int) -> pl.Expr:
    """Make the expression over a label's record that counts the pixels of the view's class ids."""
    stored = [*range(len(dataset.stored_taxonomy)), IGNORE]
    fields = [f"pixels_{number}" for number in stored if dataset.view.lookup[number] in ids]
    present = set(Records.of(dataset, measures.LABEL).fields).intersection(fields)
    return pl.sum_horizontal(pl.col("stamp") * 0, *sorted(present))  # 0 for each record at least


class _BoxColumns(_RecordColumns):
    """The number of 3D boxes of each category, and the distance of the nearest."""

    @override
    def names_need_records(self, dataset: "Dataset") -> bool:
        return not dataset.conventions.box_categories and bool(dataset.has("boxes").any())

    @override
    def names(self, dataset: "Dataset") -> list[str]:
        categories = list(map(column_name, dataset.conventions.box_categories))
        if self.names_need_records(dataset):
            fields = sorted(Records.of(dataset, self.measure).fields)
            categories = [f.removeprefix("boxes_") for f in fields if f.startswith("boxes_")]
        return [f"boxes_{c}" for c in categories] + [f"nearest_{c}_m" for c in categories]

    @override
    def _expressions(self, dataset: "Dataset", names: Sequence[str]) -> list[pl.Expr]:
        return [
            pl.col(name).cast(pl.Int64).fill_null(0)
            if name.startswith("boxes_")
            else pl.col(name).cast(pl.Float64)
            for name in names
        ]


class _BusSignalColumns(ColumnGroup):
    """The bus signals and the GPS position. They are not cached, since interpolation is fast."""

    measure: Measure = measures.TIME

    @override
    def names(self, dataset: "Dataset") -> list[str]:
        signals = {name for bus in _readable_buses(dataset) for name in bus}
        if not signals:  # these frames lack the columns that the other scenes have
            signals = set(next(_readable_buses(dataset.whole()), ()))
        return [*sorted(set(map(_signal_column, signals))), *_POSITION]

    @override
    def values(
        self, dataset: "Dataset", names: Sequence[str], errors: dict[int, str]
    ) -> pl.DataFrame:
        time = pl.col("timestamp_us").cast(pl.Int64)
        recorded = Records.of(dataset, self.measure).select(dataset.rows, time)
        times = recorded.to_series().fill_null(NO_TIME).to_numpy()
        columns: dict[str, Floats] = {name: np.full(len(dataset), np.nan) for name in names}
        for positions, scene in _scenes_with_bus(dataset):
            try:
                bus = scene[0].drive().bus
            except DataError as error:
                errors |= dict.fromkeys(scene.rows.tolist(), str(error))
                continue
            timed = positions[times[positions] != NO_TIME]
            for name, signal in _signals(bus, names):
                columns[name][timed] = signal.at(times[timed])
        return pl.DataFrame(columns, nan_to_null=True)


def _scenes_with_bus(dataset: "Dataset") -> Iterator[tuple[Ints, "Dataset"]]:
    """Yield the positions and the frames of each scene that has a bus file."""
    has_bus, scenes = dataset.has("bus"), dict[str | None, list[Ints]]()
    for group, positions in dataset.groups().items():
        scenes.setdefault(group.scene, []).append(positions[has_bus[positions]])
    for positions in map(np.concatenate, scenes.values()):
        if len(positions):
            yield positions, dataset[positions]


def _readable_buses(dataset: "Dataset") -> Iterator[Bus]:
    for _, scene in _scenes_with_bus(dataset):
        with suppress(DataError):  # it is reported with the values
            yield scene[0].drive().bus


def _signals(bus: Bus, names: Sequence[str]) -> Iterator[tuple[str, Signal]]:
    """Yield the signal of each column that this bus has. A position needs a valid GPS fix."""
    yield from ((name, bus[own]) for own in bus if (name := _signal_column(own)) in names)
    position = set(_POSITION).intersection(names)
    if position and (track := if_present(lambda: Track.of(bus, ""))):
        for name in position:
            yield name, Signal(track.timestamps_us, getattr(track, name), "deg")


def _signal_column(signal: str) -> str:
    name = column_name(signal)
    return f"bus_{name}" if name in _POSITION else name


GROUPS: dict[str, ColumnGroup] = {
    "catalog": _CatalogColumns(),
    "time": _RecordColumns(measures.TIME, timestamp_us=pl.Int64),
    "image": _RecordColumns(measures.IMAGE, brightness=pl.Float64),
    "vegetation": _RecordColumns(measures.VEGETATION, ndvi=pl.Float64, evi=pl.Float64),
    "lidar": _RecordColumns(measures.LIDAR, points=pl.Int64),
    "label": _ShareColumns(measures.LABEL),
    "boxes": _BoxColumns(measures.BOXES),
    "bus": _BusSignalColumns(),
}
"""The groups in the order of the table. Only the last two may read files to know their names."""
