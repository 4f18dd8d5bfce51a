"""Files that list the keys of a selection, so that it can be repeated on another machine."""

import csv
from io import BytesIO, StringIO
from os import PathLike
from pathlib import Path

from devkit.errors import MAX_SPLIT_BYTES, DataError, RequestError, reading
from devkit.formats.text import decode_text
from devkit.storage.folder import file_at


def read_keys(path: str | PathLike[str]) -> list[str]:
    """Read the keys of a saved selection.

    Args:
        path: A text file with one key in each line, in which `#` starts a comment line, or a
            .csv, .tsv or .parquet file with the column `key`.

    Returns:
        The keys, in the order of the file.

    Raises:
        RequestError: `path` is not a path.
        DataError: The file is unreadable, or lists no key.
    """
    if not isinstance(path, str | PathLike):
        raise RequestError("keys takes the path of a file. For a list of keys, use key=.")
    file, suffix = file_at(path), Path(path).suffix.lower()
    with reading(file, "a list of keys"):
        if suffix == ".parquet":
            import polars as pl

            cells = pl.read_parquet(BytesIO(file.read()), columns=["key"])["key"].to_list()
        elif suffix in (".csv", ".tsv"):
            cells = _key_column(decode_text(file.read()))
        else:
            cells = decode_text(file.read(MAX_SPLIT_BYTES)).splitlines()
        keys = [key for cell in cells if (key := (cell or "").strip()) and key[0] != "#"]
    if not keys:
        raise DataError(file, "lists no key")
    return keys


def as_saved(key: str) -> str:
    """Return what `read_keys` gives for a saved key: no outer spaces, and escapes for non-UTF-8."""
    return key.strip().encode(errors="backslashreplace").decode()


def _key_column(text: str) -> list[str]:
    """Read the cells below the header `key`, with any of the delimiters that spreadsheets use."""
    for delimiter in ",;\t":
        rows = csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for header in rows:
            if "key" in (names := [name.strip().lower() for name in header]):
                place = names.index("key")
                # An apostrophe keeps a spreadsheet from reading a text as a formula.
                return [row[place].removeprefix("'") for row in rows if len(row) > place]
    raise ValueError("it has no column 'key'")
