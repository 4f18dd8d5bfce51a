"""The `table` command, which saves the table of frames or the keys of a selection."""

from io import BytesIO
from os import PathLike
from pathlib import Path

import polars as pl

from devkit.core.dataset import Dataset, Names, as_dataset, listed, require_frames
from devkit.core.table.frame_table import FrameTable, describe_failures, failures
from devkit.errors import Error, RequestError
from devkit.writing import atomic, require_outside

_SUFFIXES = ".parquet", ".csv", ".txt"


class IncompleteTableError(Error):
    """The error of `table` when some frames are damaged.

    Attributes:
        table: The table of all frames. Its column `error` has the cause for the damaged ones.
    """

    def __init__(self, table: pl.DataFrame) -> None:
        super().__init__(table)
        self.table = table

    def __str__(self) -> str:
        return describe_failures(failures(self.table))


def table(
    dataset: Dataset,
    out: str | PathLike[str] | None = None,
    *,
    columns: Names | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> pl.DataFrame:
    """Compute the table of `Dataset.table`, and save it.

    Each of the files also records the selection, which `select(keys=out)` and `--keys` repeat.

    Args:
        dataset: The frames, or one sample.
        out: A .parquet or .csv file, or a .txt file for the keys alone.
        columns: One name or several, in which `*` stands for any text. The default is all.
        workers: The number of processes, by default one for each core.
        scheduler: The address of a Dask scheduler, whose workers then read the frames.

    Returns:
        A Polars table with `key` and the columns, and one row for each frame.

    Raises:
        MissingError: The selection holds no frames.
        RequestError: A column or the type of `out` is unknown, or `out` lies inside the data.
        IncompleteTableError: Some frames are damaged. This `ta.Error` is raised after the file is
            written, and its `table` holds the result.
    """
    dataset = require_frames(as_dataset(dataset))
    names = None if columns is None else listed(columns)
    frames = FrameTable(dataset, workers, scheduler)
    if out is None:
        result = frames.compute(names)
    else:
        target = require_outside(dataset.roots, Path(out))
        if (suffix := target.suffix.lower()) not in _SUFFIXES or target.is_dir():
            raise RequestError(f"{target} is not a .parquet, .csv or .txt file.")
        if suffix == ".txt" and names:
            raise RequestError("A .txt file holds only keys. For columns, use .csv or .parquet.")
        with atomic(target) as path:
            path.touch()  # an output that cannot be written fails before the long work
            result = frames.compute(() if suffix == ".txt" else names)
            _write(result, path, suffix)
    if failures(result):
        raise IncompleteTableError(result)
    return result


def as_csv(frames: pl.DataFrame) -> str:
    """Format a table as CSV. A text that spreadsheets would run as a formula gets an apostrophe."""
    return frames.with_columns(pl.col(pl.String).str.replace(r"^[=+\-@\t\r']", "'$0")).write_csv()


def _write(frames: pl.DataFrame, path: Path, suffix: str) -> None:
    if suffix == ".parquet":
        frames.write_parquet(content := BytesIO())  # Polars would hide the cause of a failed write
        path.write_bytes(content.getvalue())
    else:
        text = as_csv(frames) if suffix == ".csv" else "".join(f"{key}\n" for key in frames["key"])
        path.write_bytes(text.encode())
