"""The table of a dataset, which computes only the columns that are asked for."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from devkit.arrays import Bools
from devkit.core.table.columns import GROUPS
from devkit.core.table.condition import Condition
from devkit.core.table.measures import Measure
from devkit.core.table.records import Progress, Records, fill, text_column
from devkit.errors import RequestError, corrected, unknown
from devkit.reporting import warn

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset

ERROR = "error"
"""The column with each frame's error, which a table has only if some frame is damaged."""
_ERRORS_SHOWN = 20
# Looking at every file takes longer than a filter, so a series of large filters does it once.
_FEW_FRAMES, _TRUSTED_SECONDS = 2000, 60
_PREFIXES = {"label": ("share_",), "boxes": ("boxes_", "nearest_")}


@dataclass(frozen=True)
class FrameTable:
    """One row for each frame of a dataset, in its order and view. Threads may share one."""

    dataset: "Dataset"
    workers: int | None = None
    """The number of processes, or None for up to one for each core."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose workers are used instead."""
    progress: Progress | None = None
    """A function that replaces the progress bar. If it raises, the finished frames stay cached."""
    _names: dict[str, list[str]] = field(default_factory=dict, init=False)

    def names(self, group: str) -> list[str]:
        """List the columns of one of `GROUPS`. For `bus`, this reads the bus files."""
        if group not in self._names:
            columns = GROUPS[group]
            if columns.measure and columns.names_need_records(self.dataset):
                self._fill([columns.measure], np.inf)
            self._names[group] = columns.names(self.dataset)
        return self._names[group]

    def all_names(self) -> dict[str, str]:
        """Return the group of every column, in the order of the table."""
        groups: dict[str, str] = {}
        for name, group in self._each_name():
            groups.setdefault(name, group)
        return groups

    def condition(self, text: str, extra: Collection[str] = ()) -> Condition:
        """Parse an SQL condition over the table's columns, and over the caller's `extra` ones."""
        return Condition(text, lambda typed: self._resolve(typed, extra))

    def compute(
        self, columns: Iterable[str] | None = None, *, recheck: bool = True
    ) -> pl.DataFrame:
        """Compute columns, or take them from the cache.

        Args:
            columns: Their names, in which `*` stands for any text. The default is all.
            recheck: False trusts the values that this opening has already compared with the files.

        Returns:
            `key` and the columns. If frames are damaged, the values from their damaged files are
            null, and the column `error` follows.

        Raises:
            RequestError: A column is unknown.
        """
        names = self.all_names() if columns is None else self._expand(columns)
        table, errors = self._compute(
            list(dict.fromkeys(["key", *names])), 0 if recheck else np.inf
        )
        if not errors:
            return table
        causes = text_column(ERROR, list(errors.values()))
        column = pl.Series(self.dataset.rows).replace_strict(list(errors), causes, default=None)
        return table.with_columns(column.alias(ERROR))

    def cached(self, groups: Iterable[str] = GROUPS) -> pl.DataFrame:
        """Return the columns of those groups that have all frames cached. No frame is read."""
        parts = []
        for group in groups:
            columns = GROUPS[group]
            records = columns.measure and Records.of(self.dataset, columns.measure)
            if not (records and records.missing(self.dataset).any()) and self.names(group):
                parts += columns.values(self.dataset, self.names(group), {}).get_columns()
        return pl.DataFrame(list({column.name: column for column in parts[::-1]}.values())[::-1])

    def matching(self, where: str) -> Bools:
        """Return the (N,) mask of the frames that meet a condition, and warn of damaged ones."""
        condition = self.condition(where)
        names = condition.columns or ["scene"]
        condition.mask(self._values(names, self.dataset[:0], {}))  # fails before the long work
        self._warn_of_unknown(condition.names)
        table, errors = self._compute(names, _TRUSTED_SECONDS * (len(self.dataset) > _FEW_FRAMES))
        mask = condition.mask(table)
        if not errors:
            return mask
        failed = errors_by_key(self.dataset, errors)
        warn(describe_failures(failed, "left out, since the condition cannot be tested"))
        return mask & ~np.isin(self.dataset.rows, list(errors))

    def _warn_of_unknown(self, names: Sequence[tuple[str, str]]) -> None:
        """Warn of names that no frame has. They are no error, since a copy may be partial."""
        whole = replace(self.dataset.whole(), scheme=self.dataset.scheme)
        for column in dict(names):
            known = self._values([column], whole, {})[column].drop_nulls().unique().sort().to_list()
            for name in [name for c, name in names if c == column and name not in known][:1]:
                warn(unknown(column, name, known))

    def _compute(self, names: Sequence[str], max_age: float) -> tuple[pl.DataFrame, dict[int, str]]:
        needed = dict.fromkeys(GROUPS[group].measure for group in self._by_group(names))
        errors = self._fill(list(filter(None, needed)), max_age)
        return self._values(names, self.dataset, errors), errors

    def _values(
        self, names: Sequence[str], frames: "Dataset", errors: dict[int, str]
    ) -> pl.DataFrame:
        parts = [GROUPS[g].values(frames, own, errors) for g, own in self._by_group(names).items()]
        return pl.DataFrame([column for part in parts for column in part]).select(names)

    def _fill(self, measures: Sequence[Measure], max_age: float) -> dict[int, str]:
        return fill(
            self.dataset,
            measures,
            max_age=max_age,
            workers=self.workers,
            scheduler=self.scheduler,
            progress=self.progress,
        )

    def _each_name(self) -> Iterator[tuple[str, str]]:
        """Yield each column with its group, lazily, so that a search may stop before the bus."""
        return ((name, group) for group in GROUPS for name in self.names(group))

    def _by_group(self, names: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in names:
            group = next(group for other, group in self._each_name() if other == name)
            groups.setdefault(group, []).append(name)
        return groups

    def _expand(self, patterns: Iterable[str]) -> Iterator[str]:
        for pattern in map(str.strip, patterns):
            every = self.all_names() if "*" in pattern else ()
            matches = [name for name in every if fnmatchcase(name, pattern.lower())]
            yield from matches or [self._resolve(pattern)]

    def _resolve(self, typed: str, extra: Collection[str] = ()) -> str:
        """Find the column for a name, which may differ in case or lack a final `_`."""
        if typed in extra:
            return typed
        for spelling in typed.lower(), f"{typed.lower()}_":
            if any(name == spelling for name, _ in self._each_name()):
                return spelling
        names = [*extra, *self.all_names()]
        try:  # a word such as `speed` is nearest to a name that holds it
            holding = [name for name in names if f"_{typed.lower()}_" in f"_{name.lower()}_"]
            return corrected("column", typed, holding or names)
        except RequestError as error:
            raise RequestError(f"{error}{self._missing_origin(typed.lower())}") from None

    def _missing_origin(self, name: str) -> str:
        """Explain an unknown column, if the files that it could come from are absent or damaged."""
        for origin, starts in _PREFIXES.items():
            if name.startswith(starts):
                return f" These frames have no {origin} files." * (not self.names(origin))
        if self.dataset.scenes and not self.dataset.whole().has("bus").any():
            return " This data has no bus files, and so no columns of bus signals."
        errors: dict[int, str] = {}
        GROUPS["bus"].values(self.dataset, (), errors)
        return f" A bus file is damaged: {next(iter(errors.values()))}" if errors else ""


def errors_by_key(dataset: "Dataset", errors: Mapping[int, str]) -> dict[str, str]:
    """Convert errors by catalog row into errors by key, in key order."""
    return {dataset.source.catalog.key(row): errors[row] for row in sorted(errors)}


def failures(table: pl.DataFrame) -> dict[str, str]:
    """Return the error by key, for the damaged frames of a table."""
    return dict(table.select("key", ERROR).drop_nulls().rows()) if ERROR in table.columns else {}


def describe_failures(
    failed: Mapping[str, str], outcome: str = "given nulls, and a cause in the column 'error'"
) -> str:
    """Write the message that lists damaged frames. `outcome` says what became of them."""
    count = f"{len(failed):,} damaged frame{'s were' if len(failed) > 1 else ' was'}"
    lines = [f"  {key}: {cause}" for key, cause in list(failed.items())[:_ERRORS_SHOWN]]
    advice = "`a2d2 check` lists all broken frames, and --exclude leaves them out."
    return "\n".join([f"{count} {outcome}:", *lines, advice])
