"""The distributions of a selection beside those of all frames: over values, names and classes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import polars as pl

from devkit.arrays import Array, Bools, Floats
from devkit.core.catalog import natural_order
from devkit.lru import LruCache
from tasnir_a2d2.browser.columns import FINDING_COLUMNS, SCORE, LoadedColumns
from tasnir_a2d2.browser.selection import FACETS, FoundFrames

T = TypeVar("T")
_SHOWN = 4
_FIRST_CHOICES = SCORE, "brightness", "vehicle_speed", "steering_wheel_angle", "points", "ndvi"
_MIN_BINS, _MAX_BINS = 10, 40
_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}


@dataclass(frozen=True)
class _Bins:
    """The bin of every frame in one column. With it, a selection is counted in one pass."""

    labels: list[Any]
    """The name of each bin or, for numbers, the edges of the bins."""
    codes: Array
    """(N,) each frame's bin. The bin after the last holds the frames without a value."""
    totals: list[int]

    @classmethod
    def of_names(cls, column: pl.Series) -> Self:
        names = column.drop_nulls().unique().to_list()
        names.sort(key=lambda name: (_SPLIT_ORDER.get(name, 3), natural_order(name)))
        codes = column.cast(pl.Enum(names)).to_physical().cast(pl.Int64).fill_null(len(names))
        return cls._of(names, codes.to_numpy(), len(names))

    @classmethod
    def of_numbers(cls, column: pl.Series) -> Self:
        values = column.cast(pl.Float64).to_numpy()
        known = values[np.isfinite(values)]
        edges = _round_edges(known, column.dtype.is_integer()) if len(known) else [0.0]
        codes = np.searchsorted(edges, np.where(np.isfinite(values), values, np.inf), "right") - 1
        return cls._of(edges, codes.astype(np.uint8), len(edges) - 1)

    @classmethod
    def _of(cls, labels: list[Any], codes: Array, bins: int) -> Self:
        return cls(labels, codes, np.bincount(codes, minlength=bins + 1).tolist())

    def counts(self, mask: Bools) -> list[int]:
        counts: list[int] = np.bincount(self.codes[mask], minlength=len(self.totals)).tolist()
        return counts


def _round_edges(values: Floats, is_whole: bool) -> list[float]:
    """Choose edges that are short in an expression. The last lies above the largest value."""
    low, high = float(values.min()), float(values.max())
    bins = np.clip(3 * math.sqrt(len(values)), _MIN_BINS, _MAX_BINS)
    least = max((high - low or abs(high) or 1) / bins, abs(high) * 1e-12, is_whole, 1e-12)
    power = math.floor(math.log10(least))
    step = next(n * 10.0**power for n in (1, 2, 5, 10) if n * 10.0**power >= least)
    numbers = range(math.floor(low / step) - 1, math.floor(high / step) + _MIN_BINS)
    edges = [round(number * step, -power) for number in numbers]
    first, last = np.searchsorted(edges, [low, high], "right")
    return edges[first - 1 : max(last + 1, first + _MIN_BINS // 2)]


class Histograms:
    """The counts that the page draws as bars."""

    def __init__(self, columns: LoadedColumns) -> None:
        self._columns = columns
        self._bins, self._present = LruCache[str, _Bins](), LruCache[str, Bools](300)

    @property
    def numeric(self) -> list[str]:
        """The columns that a histogram can show."""
        return [name for name in self._columns.names if name not in ("key", *FACETS)]

    def facets(self, mask: Bools) -> dict[str, list[dict[str, Any]]]:
        """Count the frames of each split, camera and scene, and those with findings."""
        facets, table = {}, self._columns.table
        for name in FACETS:
            bins = self._made(self._bins, _Bins.of_names, table[name])
            rows = zip(bins.labels, bins.counts(mask), bins.totals, strict=False)
            facets[name] = [{"value": v, "selected": some, "all": every} for v, some, every in rows]
        severities = [(s, c) for s, c in FINDING_COLUMNS.items() if c in self._columns.own]
        facets["finding"] = [{"value": s, **self._positive(table[c], mask)} for s, c in severities]
        return {name: rows for name, rows in facets.items() if rows}

    def classes(self, found: FoundFrames) -> list[dict[str, int]] | None:
        """Count the frames in which each class occurs, if the class shares are loaded."""
        shares, table = self._columns.shares, self._columns.table_for(found.scope)
        is_loaded = shares and shares[0] in table
        return [self._positive(table[name], found.mask) for name in shares] if is_loaded else None

    def of_values(self, found: FoundFrames, chosen: Sequence[str]) -> list[dict[str, Any]]:
        """Make the histograms of the chosen columns, or else of those that suit the query."""
        numeric = self.numeric
        if not (shown := [name for name in chosen if name in numeric][:_SHOWN]):
            usual = [n for n in (*_FIRST_CHOICES, *self._columns.shares) if n in numeric][:_SHOWN]
            used = [n for n in dict.fromkeys([found.query.sort, *found.columns]) if n in numeric]
            # The usual ones keep their places, so that a histogram stays where it was dragged.
            spare = [name for name in usual if name not in used]
            extra = [name for name in used if name not in usual]
            dropped = spare[::-1][: max(len(usual) + len(extra) - _SHOWN, 0)]
            shown = [name for name in (*usual, *extra) if name not in dropped][:_SHOWN]
        table = self._columns.table_for(found.scope)
        return [{"column": n, **self._histogram(table, n, found.mask)} for n in shown]

    def _histogram(self, table: pl.DataFrame, name: str, mask: Bools) -> dict[str, Any]:
        if name not in table:
            return {}
        bins = self._made(self._bins, _Bins.of_numbers, table[name])
        *some, missing = bins.counts(mask)
        return {"edges": bins.labels, "all": bins.totals[:-1], "selected": some, "missing": missing}

    def _positive(self, column: pl.Series, mask: Bools) -> dict[str, int]:
        has = self._made(self._present, lambda c: (c > 0).fill_null(False).to_numpy(), column)
        return {"selected": int(np.count_nonzero(has & mask)), "all": int(np.count_nonzero(has))}

    def _made(
        self, cache: LruCache[str, T], make: Callable[[pl.Series], T], column: pl.Series
    ) -> T:
        """Apply `make` to a column. The result is kept once the column is read for all frames."""
        if (complete := self._columns.table.get_column(column.name, default=None)) is None:
            return make(column)
        return cache.get(column.name, lambda: make(complete))
