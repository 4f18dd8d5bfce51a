"""The frames that the page's controls select, in their order, and the `--where` that repeats it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import polars as pl
from starlette.datastructures import QueryParams

from devkit.arrays import Bools, Ints
from devkit.core.dataset import Dataset
from devkit.errors import RequestError, unknown
from devkit.lru import LruCache
from tasnir_a2d2.browser.columns import FINDING_COLUMNS, SCORE, LoadedColumns

FACETS = "split", "camera", "scene"
"""The columns whose values the page lists."""
_MAX_LISTED_KEYS = 500
_PART_NOTE = (
    "This page was started with a part of the data, and the condition can select frames outside "
    "it. The file holds exactly this selection."
)
_VIEW_NOTE = (
    "The values depend on the classes and the pixels of this page's view, so the other command "
    "needs the same options for them, such as --taxonomy."
)


@dataclass(frozen=True)
class Query:
    """A filter and an order. All controls become SQL conditions."""

    scope: str
    """The condition on the split, camera and scene. No frame outside it needs to be read."""
    conditions: tuple[str, ...]
    """The conditions on classes and findings."""
    typed: str
    sort: str
    descending: bool

    @property
    def where(self) -> str:
        """The whole filter as one condition, or an empty text if there is none."""
        return _all_of([self.scope, *self.conditions], self.typed)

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
        scope = [_one_of(name, chosen) for name in FACETS if (chosen := values.getlist(name))]
        parts = []
        for name, columns in ("class", shares), ("finding", FINDING_COLUMNS):
            for value in values.getlist(name):
                if value not in columns:
                    raise RequestError(unknown(name, value, columns))
                parts.append(f"{columns[value]} > 0")
        sort = values.get("sort") or ("key" if is_higher_worse is None else SCORE)
        usual = bool(is_higher_worse) if sort == SCORE else sort in FINDING_COLUMNS.values()
        order, typed = values.get("order"), values.get("where", "").strip()
        descending = order == "descending" if order else usual
        return cls(_all_of(scope), tuple(parts), typed, sort, descending)


def _all_of(conditions: Sequence[str], typed: str = "") -> str:
    """Join conditions by AND. Only the `typed` one can hold an OR, and so gets parentheses."""
    joined = " and ".join(filter(None, conditions))
    return f"{joined} and ({typed})" if joined and typed else joined or typed


def _one_of(column: str, texts: Sequence[str]) -> str:
    quoted = ["'" + text.replace("'", "''") + "'" for text in texts]
    return f"{column} = {quoted[0]}" if len(texts) == 1 else f"{column} in ({', '.join(quoted)})"


@dataclass(frozen=True)
class FoundFrames:
    """The result of a query."""

    query: Query
    columns: list[str]
    """The columns that the condition uses."""
    scope: Bools
    """(N,) whether each frame of the dataset has a chosen split, camera and scene."""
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
        self._scopes = LruCache[str, Bools](8)

    def find(self, query: Query) -> FoundFrames | None:
        """Answer a query, or return None while its columns are being computed."""
        columns = self._columns
        if query.typed:  # an error must quote what the user has typed, and nothing else
            columns.condition(query.typed)
        condition = columns.condition(query.where) if query.where else None
        scope = self._scopes.get(query.scope, lambda: self._scope(query.scope))
        used = condition.columns if condition else []
        if not columns.load([*used, query.sort], scope):
            return None

        def evaluate() -> FoundFrames:
            is_lasting = query.sort in columns.table  # otherwise the column can gain values
            table, damaged = columns.table_for(scope), columns.damaged(used) & scope
            mask = condition.mask(table) & ~damaged if condition else ~damaged
            sort = partial(_order, table, query.sort, query.descending)
            order = self._orders.get((query.sort, query.descending), sort) if is_lasting else sort()
            return FoundFrames(query, used, scope, mask, order[mask[order]], int(damaged.sum()))

        return self._results.get(query, evaluate)

    def keys(self, positions: Ints) -> list[str]:
        """Return the keys of some frames."""
        return self._columns.table["key"].gather(positions).to_list()

    def recipe(self, found: FoundFrames) -> dict[str, Any]:
        """Write the `option` and the `python` that select the same frames again, with a `note`."""
        count, notes = len(found.positions), []
        own = [name for name in found.columns if name in self._columns.own]
        has_other_splits = self._dataset.scheme and "split" in found.columns
        start = None if has_other_splits else self._starting_condition
        if own:
            notes.append(f"Only this page has the column {own[0]}, so the frames must be listed.")
            if count > _MAX_LISTED_KEYS:
                return {"total": count, "note": f"{notes[0]} They are too many for a command line."}
        if own or (start is None and count <= _MAX_LISTED_KEYS):
            where = _one_of("key", self.keys(np.flatnonzero(found.mask)))
        else:
            query = found.query
            where = _all_of([start or "", query.scope, *query.conditions], query.typed) or "true"
            notes += [_PART_NOTE] * (start is None)
            if set(found.columns).difference(["key", *FACETS]):
                notes += [_VIEW_NOTE] * (self._dataset.view != self._dataset.whole().view)
        is_plain = not set(where).intersection('"$`\\!\n')  # a shell expands these in "quotes"
        option = f'--where "{where}"' if is_plain else f"--where {shlex.quote(where)}"
        python = f"ds.select(where={where!r})"
        return {"total": count, "option": option, "python": python, "note": " ".join(notes)}

    @cached_property
    def _starting_condition(self) -> str | None:
        """The condition that selects the page's frames among all, or None if none is found.

        Repeating the page's options is not enough, since `--every` and `--random` follow `--where`.
        """
        whole, table = self._dataset.whole(), self._columns.table
        if len(self._dataset) == len(whole):
            return ""
        every, parts = whole.table(FACETS), []
        for name in FACETS:  # each name is used only if it narrows the frames further
            values = sorted(table[name].drop_nulls().unique())
            if values and not table[name].has_nulls():
                kept = every.filter(pl.col(name).is_in(values))
                parts += [_one_of(name, values)] * (len(kept) < len(every))
                every = kept
        return _all_of(parts) if set(every["key"]) == set(table["key"]) else None

    def _scope(self, condition: str) -> Bools:
        return self._columns.condition(condition or "true").mask(self._columns.table)


def _order(table: pl.DataFrame, name: str, descending: bool) -> Ints:
    """Return the positions of all frames, sorted by a column and with the nulls last."""
    if name == "key":  # the dataset's own order, in which frame 10 follows frame 9
        return np.arange(len(table))[:: -1 if descending else 1]
    if name not in table:
        raise RequestError(unknown("column", name, table.columns))
    rows = table.select(name).with_row_index("__position")
    rows = rows.sort(name, descending=descending, nulls_last=True, maintain_order=True)
    return rows["__position"].to_numpy().astype(np.int64)
