"""The frames that the page's controls select, in their order, and the `--where` that repeats it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from starlette.datastructures import QueryParams

from devkit.arrays import Bools, Ints
from devkit.core.dataset import Dataset
from devkit.errors import RequestError, unknown
from devkit.lru import LruCache
from tasnir_a2d2.browser.columns import FINDING_COLUMNS, SCORE, LoadedColumns

FACETS = "split", "camera", "scene"
"""The columns whose values the page lists."""
_MAX_LISTED_KEYS = 500


@dataclass(frozen=True)
class Query:
    """A filter and an order. All controls become part of one SQL condition."""

    where: str
    sort: str
    descending: bool

    @classmethod
    def parse(
        cls, values: QueryParams, shares: dict[str, str], is_higher_worse: bool | None
    ) -> Self:
        """Read a query from the values in the page's address.

        Args:
            values: Any number of `scene`, `camera`, `split`, `class` and `finding`, and one
                `where`, `sort` and `order`.
            shares: The column of each class, by its name.
            is_higher_worse: Whether a higher score is worse, or None if there are no scores.

        Returns:
            The query. With scores, it starts with the worst frame unless it names another order.

        Raises:
            RequestError: A class or a severity is unknown.
        """
        parts = [_one_of(name, chosen) for name in FACETS if (chosen := values.getlist(name))]
        for name, columns in ("class", shares), ("finding", FINDING_COLUMNS):
            for value in values.getlist(name):
                if value not in columns:
                    raise RequestError(unknown(name, value, columns))
                parts.append(f"{columns[value]} > 0")
        if typed := values.get("where", "").strip():
            parts.append(f"({typed})" if parts else typed)
        sort = values.get("sort") or ("key" if is_higher_worse is None else SCORE)
        usual = bool(is_higher_worse) if sort == SCORE else sort in FINDING_COLUMNS.values()
        order = values.get("order")
        return cls(" and ".join(parts), sort, order == "descending" if order else usual)


def _one_of(column: str, texts: Sequence[str]) -> str:
    quoted = ["'" + text.replace("'", "''") + "'" for text in texts]
    return f"{column} = {quoted[0]}" if len(texts) == 1 else f"{column} in ({', '.join(quoted)})"


@dataclass(frozen=True)
class FoundFrames:
    """The result of a query."""

    query: Query
    columns: list[str]
    """The columns that the condition uses."""
    mask: Bools
    """(N,) whether each frame of the dataset is selected."""
    positions: Ints
    """The selected frames' positions in the dataset, in the order of the query."""
    damaged: int
    """The number of frames that were left out because the condition cannot be tested."""


class Finder:
    """The queries over the loaded columns. The latest results are kept, for paging through them."""

    def __init__(self, dataset: Dataset, columns: LoadedColumns) -> None:
        self._dataset, self._columns = dataset, columns
        self._results = LruCache[Query, FoundFrames](8)
        self._orders = LruCache[tuple[str, bool], Ints](8)

    def find(self, query: Query) -> FoundFrames | None:
        """Answer a query, or return None while its columns are being computed."""
        condition = self._columns.condition(query.where) if query.where else None
        used = condition.columns if condition else []
        if not self._columns.load([*used, query.sort]):
            return None

        def evaluate() -> FoundFrames:
            damaged = self._columns.damaged(used)
            mask = condition.mask(self._columns.table) & ~damaged if condition else ~damaged
            order = self._order(query.sort, query.descending)
            return FoundFrames(query, used, mask, order[mask[order]], int(damaged.sum()))

        return self._results.get(query, evaluate)

    def keys(self, positions: Ints) -> list[str]:
        """Return the keys of some frames."""
        return self._columns.table["key"].gather(positions).to_list()

    def recipe(self, found: FoundFrames) -> dict[str, Any]:
        """Write the `option` and the `python` that select the same frames again, with a `note`."""
        where, notes, count = found.query.where or "true", [], len(found.positions)
        if own := [name for name in found.columns if name in self._columns.own]:
            notes.append(f"Only this page has the column {own[0]}, so the frames must be listed.")
            if count > _MAX_LISTED_KEYS:
                return {"total": count, "note": f"{notes[0]} They are too many for a command line."}
            where = _one_of("key", self.keys(np.flatnonzero(found.mask)))
        elif len(self._dataset) < len(self._dataset.whole()):
            notes.append(
                "The condition applies to the frames that this page was started with. Repeat the "
                "options that chose those, or use the file."
            )
        is_plain = not set(where).intersection('"$`\\!\n')  # a shell expands these in "quotes"
        option = f'--where "{where}"' if is_plain else f"--where {shlex.quote(where)}"
        python = f"ds.select(where={where!r})"
        return {"total": count, "option": option, "python": python, "note": " ".join(notes)}

    def _order(self, name: str, descending: bool) -> Ints:
        def sort() -> Ints:
            table = self._columns.table
            if name == "key":  # the dataset's own order, in which frame 10 follows frame 9
                return np.arange(len(table))[:: -1 if descending else 1]
            if name not in table:
                raise RequestError(unknown("column", name, table.columns))
            rows = table.select(name).with_row_index("__position")
            rows = rows.sort(name, descending=descending, nulls_last=True, maintain_order=True)
            return rows["__position"].to_numpy().astype(np.int64)

        return self._orders.get((name, descending), sort)
