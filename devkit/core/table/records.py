"""The cached records of the measures, and the parallel work that fills in the missing ones.

On disk, each measure of a data set and view has a folder of Parquet files. New records go into a
new file, so several processes can add to one folder, and a stopped run loses only seconds.
"""

import copy
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Self
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from devkit.arrays import Bools, Ints
from devkit.core.source import Source
from devkit.core.table.measures import Measure, Record, read_task
from devkit.reporting import progress_bar
from devkit.storage import cache
from devkit.storage.locations import is_url
from devkit.workers import FRAMES_PER_TASK, map_tasks, require_workers

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset

Progress = Callable[[int, int], None]
"""A function that takes the numbers of finished and of all frames. It may raise to stop."""

_SAVE_SECONDS = 2
_MAX_FILES = 8
_FRAMES_PER_LIGHT_TASK = 64
_REQUESTS_AT_ONCE = 16


@dataclass
class _SharedRecords:
    """What all selections and views of one opened data set share."""

    keys: pl.Series
    records: dict[Path, "Records"] = field(default_factory=dict)


_openings = WeakKeyDictionary[Source, _SharedRecords]()
_lock = threading.RLock()  # a table may be filled in the background while it is read


def _opening(source: Source) -> _SharedRecords:
    with _lock:
        if source not in _openings:
            keys = source.catalog.keys(np.arange(len(source.catalog)))
            _openings[source] = _SharedRecords(text_column("key", keys))
        return _openings[source]


def catalog_keys(source: Source) -> pl.Series:
    """Return the key of every row of the catalog."""
    return _opening(source).keys


def text_column(name: str, texts: Sequence[str]) -> pl.Series:
    """Make a column of texts. The bytes of a file name that are not UTF-8 become escapes."""
    try:
        return pl.Series(name, texts, pl.String)
    except UnicodeEncodeError:
        return pl.Series(name, [text.encode(errors="backslashreplace").decode() for text in texts])


class Records:
    """The records of one measure for one opened data set, in memory and in the disk cache."""

    def __init__(self, measure: Measure, folder: Path, keys: pl.Series) -> None:
        self._measure, self._folder, self._keys = measure, folder, keys
        self._frame = pl.DataFrame(schema={"stamp": pl.Int64})
        self._places = np.full(len(keys), -1)
        """The position in `_frame` of each catalog row's record, or -1."""
        self._is_current = np.zeros(len(keys), bool)
        """Whether a row's record was found to match the frame's files."""
        self._checked_at = np.full(len(keys), -np.inf)
        """The time of that comparison, on the clock of `time.monotonic`."""
        if (stored := self._load()) is not None:
            rows = keys.to_frame().with_row_index("row")
            self._append(stored.join(rows, on="key"))

    @classmethod
    def of(cls, dataset: "Dataset", measure: Measure) -> "Records":
        """Return the records of a measure in the dataset's view. The disk is read only once."""
        source, view = dataset.source, dataset.view
        pixels = measure.uses_pixels and (view.undistort, view.steps, source.stored_override)
        data = type(source).__qualname__, sorted(source.roots), source.taxonomy
        folder = cache.cache_path("tables", data, measure.name, measure.revision, pixels)
        with _lock:
            opening = _opening(source)
            if folder not in opening.records:
                opening.records[folder] = cls(measure, folder, opening.keys)
            return opening.records[folder]

    @property
    def fields(self) -> list[str]:
        """The names that occur in any record."""
        return self._frame.columns

    def applicable(self, dataset: "Dataset") -> Bools:
        """Return the (N,) mask of the frames that have the files of this measure."""
        needs = self._measure.needs
        return dataset.has(*needs) if needs else np.ones(len(dataset), bool)

    def stored(self, dataset: "Dataset") -> Bools:
        """Return the (N,) mask of the frames that have a record, even an outdated one."""
        return np.asarray(self._places[dataset.rows] >= 0)

    def missing(self, dataset: "Dataset", max_age: float = np.inf) -> Bools:
        """Find the frames that must be read.

        Args:
            dataset: The frames.
            max_age: The seconds for which a comparison of a record with its files is trusted.

        Returns:
            The (N,) mask of the applicable frames whose record is absent or outdated.
        """
        rows, applicable = dataset.rows, self.applicable(dataset)
        is_trusted = self._is_current[rows] & (self._checked_at[rows] > time.monotonic() - max_age)
        doubtful = rows[applicable & self.stored(dataset) & ~is_trusted]
        if len(doubtful):
            stamps = self._present_stamps(dataset, doubtful)
            with _lock:
                recorded = self._frame["stamp"].to_numpy()[self._places[doubtful]]
                self._is_current[doubtful] = stamps == recorded
                self._checked_at[doubtful] = time.monotonic()
        return np.asarray(applicable & ~self._is_current[rows])

    def select(self, rows: Ints, *columns: pl.Expr) -> pl.DataFrame:
        """Evaluate expressions for catalog rows. A row without a current record gives nulls."""
        with _lock:
            frame, places = self._frame, np.where(self._is_current[rows], self._places[rows], -1)
        used = {name for column in columns for name in column.meta.root_names()}
        absent = (pl.lit(None).alias(name) for name in used.difference(frame.columns))
        values = frame.lazy().with_columns(absent).select("stamp", *columns).drop("stamp")
        return values.collect().select(pl.all().gather(pl.Series(places).replace(-1, None)))

    def add(self, records: Sequence[Record]) -> None:
        """Keep records that were just read, and write them to the cache."""
        if records:
            new = pl.from_dicts(records, infer_schema_length=None)
            self._write(new.with_columns(self._keys.gather(new["row"])).drop("row"))
            with _lock:
                self._append(new)
                rows = new["row"].to_numpy()
                self._is_current[rows], self._checked_at[rows] = True, time.monotonic()

    def _append(self, new: pl.DataFrame) -> None:
        self._places[new["row"].to_numpy()] = len(self._frame) + np.arange(len(new))
        parts = [self._frame, new.drop("row", "key", strict=False)]
        is_scattered = self._frame.n_chunks() > _MAX_FILES
        self._frame = pl.concat(parts, how="diagonal_relaxed", rechunk=is_scattered)

    def _present_stamps(self, dataset: "Dataset", rows: Ints) -> Ints:
        stamps = partial(self._measure.stamps, dataset)
        if not any(map(is_url, dataset.roots)):
            return stamps(rows)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:  # each file takes one request
            return np.concatenate(list(pool.map(stamps, np.array_split(rows, _REQUESTS_AT_ONCE))))

    def _load(self) -> pl.DataFrame | None:
        """Read the newest record of each key, and merge the files if there are many."""
        paths: list[Path] = []
        with suppress(OSError):
            paths = sorted(self._folder.glob("[0-9]*"))
        contents = filter(None, map(cache.load, paths))
        if not (parts := [pl.read_parquet(BytesIO(content)) for content in contents]):
            return None
        stored = pl.concat(parts, how="diagonal_relaxed").unique("key", keep="last")
        if len(paths) > _MAX_FILES and self._write(stored).exists():
            for path in paths:
                with suppress(OSError):
                    path.unlink()
        return stored

    def _write(self, records: pl.DataFrame) -> Path:
        records.write_parquet(content := BytesIO(), compression="lz4", statistics=False)
        path = self._folder / f"{time.time_ns():020}-{uuid.uuid4().hex}"
        cache.store(path, content.getvalue())
        return path


def fill(
    dataset: "Dataset",
    measures: Sequence[Measure],
    *,
    max_age: float = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    title: str = "table",
) -> dict[int, str]:
    """Read the frames whose records are absent or outdated. A failure is never cached.

    Args:
        dataset: The frames, in the view to measure.
        measures: The measures that are needed.
        max_age: The seconds for which a comparison of a record with its files is trusted.
        workers: The number of processes, or None for up to one for each core.
        scheduler: The address of a Dask scheduler, whose workers are used instead.
        progress: A function to call instead of showing a progress bar.
        title: The text before the progress bar.

    Returns:
        The error of each damaged frame, by catalog row.
    """
    require_workers(workers)
    stores = [Records.of(dataset, measure) for measure in measures]
    missing = np.array([store.missing(dataset, max_age) for store in stores], bool)
    if not missing.any():
        return {}
    rows, firsts = np.unique(dataset.rows[unread := missing.any(axis=0)], return_index=True)
    wanted = missing.T[unread][firsts]
    reader = dataset.with_rows(rows[:0])
    if any((s.stored(dataset) & mask).any() for s, mask in zip(stores, missing, strict=True)):
        # Files have changed, and a copy of the source forgets what it has kept of them.
        reader = replace(reader, source=copy.copy(reader.source))
    is_heavy = any(m.uses_pixels for m, mask in zip(measures, missing, strict=True) if mask.any())
    step = FRAMES_PER_TASK if is_heavy else _FRAMES_PER_LIGHT_TASK
    tasks = [(rows[n : n + step], wanted[n : n + step]) for n in range(0, len(rows), step)]
    errors: dict[int, str] = {}
    done, finished = 0, map_tasks(partial(read_task, reader, measures), tasks, workers, scheduler)
    shown = progress is None and len(tasks) > 1
    with _Unsaved(stores) as unsaved, progress_bar(title, len(rows), shown=shown) as advance:
        for count, records, failed in finished:
            unsaved.add(records)
            errors |= failed
            advance(count)
            done += count
            if progress:
                progress(done, len(rows))
    return errors


class _Unsaved:
    """Collects new records, and saves them every few seconds and when the work ends or fails."""

    def __init__(self, stores: Sequence[Records]) -> None:
        self._waiting: dict[Records, list[Record]] = {store: [] for store in stores}
        self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._save()

    def add(self, records: Sequence[Sequence[Record]]) -> None:
        for waiting, new in zip(self._waiting.values(), records, strict=True):
            waiting += new
        if time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        for store, waiting in self._waiting.items():
            store.add(waiting)
            waiting.clear()
        self._saved_at = time.monotonic()
