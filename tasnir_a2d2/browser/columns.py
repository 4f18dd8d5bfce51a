"""The columns that the page filters by, which are computed in the background when it needs them."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from devkit.arrays import Bools
from devkit.core.dataset import Dataset
from devkit.core.table.columns import GROUPS
from devkit.core.table.condition import Condition
from devkit.core.table.frame_table import ERROR, FrameTable
from devkit.core.table.records import Progress, Records, text_column
from devkit.errors import Error, corrected
from tasnir_a2d2.checks.findings import CheckReport

if TYPE_CHECKING:
    from tasnir_a2d2.browser.scores import FrameScores

SCORE = "score"
"""The column with the scores of the predictions, which is also a group of its own."""
FINDING_COLUMNS = {"error": "check_errors", "warning": "check_warnings"}
"""The column that counts each frame's findings, by their severity."""
_FEW_FRAMES = 500  # a group is computed without a request if the cache lacks no more frames
_PATIENCE_S = 0.3  # a request waits this long for its columns, and then reports their progress
_ABANDONED_S = 2  # work gives way to newer work if no request has asked for it for this long


class _GivenUpError(Exception):
    """The work on a group of columns stops. Its finished frames stay in the table's cache."""


@dataclass(frozen=True)
class _LoadedGroup:
    """The columns of one group, which may have been read for only some frames."""

    values: pl.DataFrame
    """One row for each frame of the dataset. A frame that was not read has nulls."""
    is_read: Bools
    is_damaged: Bools


_Job = tuple[str, bytes]  # a group, and the mask of the frames for which it is needed


class LoadedColumns:
    """The table of a dataset in memory. It gains columns, but a column never changes.

    Attributes:
        table: The columns that are loaded for all frames, in the order of the dataset.
        own: The columns that only the page has, and that `--where` does not know.
    """

    def __init__(
        self,
        dataset: Dataset,
        scores: "FrameScores | None",
        report: CheckReport | None,
        workers: int | None,
    ) -> None:
        self._dataset, self._scores, self._workers = dataset, scores, workers
        self._names = FrameTable(dataset, workers)
        self.table = self._names.compute(self._names.names("catalog"))
        if report:
            self.table = self.table.with_columns(
                _count_findings(report, severity).alias(name)
                for severity, name in FINDING_COLUMNS.items()
            )
        self.own = [SCORE] * bool(scores) + [*FINDING_COLUMNS.values()] * bool(report)
        self._groups = dict.fromkeys(self.own, SCORE)
        """The group of each column that is known so far."""
        self._loaded: dict[str, _LoadedGroup] = {}
        self._jobs: dict[_Job, threading.Thread] = {}
        self._asked_at: dict[_Job, float] = {}
        self._failures: dict[str, Error] = {}
        self._progress: dict[str, object] | None = None
        self._lock, self._one_job_at_a_time = threading.Lock(), threading.Lock()
        self._survey = threading.Thread()
        self._is_closed = False
        for group, columns in GROUPS.items():
            if group != "bus" and not columns.names_need_records(dataset):
                self._add_names(group)

    @property
    def names(self) -> list[str]:
        """The columns that are known so far and that some frame can have."""
        table = self.table
        empty = {column.name for column in table if column.null_count() == len(table)}
        return [name for name in list(self._groups) if name not in empty or name in self.own]

    @property
    def shares(self) -> list[str]:
        """The column of each class, in the order of the class ids."""
        return self._names.names("label") if self._dataset.has("label").any() else []

    @property
    def progress(self) -> dict[str, object] | None:
        """The `text` and the finished `share` of the work in the background, if there is any."""
        if self._survey.is_alive() or self._jobs:
            return self._progress or {"text": "Loading the table"}
        return None

    def condition(self, text: str) -> Condition:
        """Parse an SQL condition over the columns."""
        return self._names.condition(text, self.own)

    def load(self, names: Iterable[str], among: Bools) -> bool:
        """Start to compute columns for an (N,) mask of frames, and tell whether they are there."""
        groups = {self._group(name) for name in names if name not in self.table.columns}
        deadline = time.monotonic() + _PATIENCE_S
        for group in groups:
            if failure := self._failures.pop(group, None):
                raise failure
        lacking = [group for group in sorted(groups) if not self._has(group, among)]
        for job in [self._start(group, among) for group in lacking]:
            job.join(max(deadline - time.monotonic(), 0))
        return all(self._has(group, among) for group in lacking)

    def table_for(self, among: Bools) -> pl.DataFrame:
        """Return `table` with the further columns that are loaded for an (N,) mask of frames."""
        table = self.table
        for group, loaded in list(self._loaded.items()):
            if self._has(group, among):
                table = _with_new_columns(table, loaded.values)
        return table

    def damaged(self, names: Iterable[str]) -> Bools:
        """Return the (N,) mask of the frames for which these loaded columns could not be read."""
        damaged = np.zeros(len(self.table), bool)
        for name in set(names).difference(FINDING_COLUMNS.values()):
            if loaded := self._loaded.get(self._groups[name]):
                damaged |= loaded.is_damaged
        return damaged

    def look_for_cached(self, wait: Callable[[], None]) -> None:
        """Start to load the columns that cost little. Only the first call has an effect.

        Args:
            wait: A function that returns when more urgent work has ended.
        """
        with self._lock:
            if self._survey.ident is None:
                self._survey = threading.Thread(target=self._find_cached, args=[wait], daemon=True)
                self._survey.start()

    def close(self) -> None:
        """Stop the work in the background."""
        self._is_closed = True
        with self._one_job_at_a_time:
            pass

    def _has(self, group: str, among: Bools) -> bool:
        return group in self._loaded and bool(self._loaded[group].is_read[among].all())

    def _group(self, name: str) -> str:
        """Find a column's group. An unknown name raises an error that names the nearest."""
        if name not in self._groups:
            name = corrected("column", name, [*self.own, *self._names.all_names()])
        return self._groups.get(name) or self._names.all_names()[name]

    def _add_names(self, group: str) -> bool:
        """Add the names of a group, unless no frame has its files. Return whether it has any."""
        needs = ("bus",) if group == "bus" else getattr(GROUPS[group].measure, "needs", ())
        names = self._names.names(group) if not needs or self._dataset.has(*needs).any() else []
        self._groups = self._groups | {n: group for n in names if n not in self._groups}
        return bool(names)

    def _find_cached(self, wait: Callable[[], None]) -> None:
        wait()
        for group, columns in GROUPS.items():
            with suppress(Error):  # a request for its columns reports it
                if columns.measure and not self._is_closed and self._add_names(group):
                    missing = Records.of(self._dataset, columns.measure).missing(self._dataset)
                    if missing.sum() <= _FEW_FRAMES:
                        self._start(group, np.ones_like(missing), is_asked_for=False)

    def _start(self, group: str, among: Bools, is_asked_for: bool = True) -> threading.Thread:
        if group == SCORE or GROUPS[group].names_need_records(self._dataset):
            among = np.ones_like(among)  # these are always computed for all frames
        job = group, among.tobytes()
        with self._lock:
            if is_asked_for:
                self._asked_at[job] = time.monotonic()
            if job not in self._jobs:
                self._jobs[job] = threading.Thread(target=self._run, args=[job, among], daemon=True)
                self._jobs[job].start()
            return self._jobs[job]

    def _run(self, job: _Job, among: Bools) -> None:
        group = job[0]
        with self._one_job_at_a_time:
            try:
                if not self._is_closed and not self._has(group, among):
                    self._compute(group, among, partial(self._report, job))
            except _GivenUpError:
                pass
            except Exception as error:  # without this, the page would wait for ever
                self._failures[group] = Error(f"The {group} columns cannot be computed: {error}")
            finally:
                with self._lock:
                    self._progress = None
                    self._asked_at.pop(job, None)
                    del self._jobs[job]

    def _compute(self, group: str, among: Bools, report: Progress) -> None:
        if group in self._loaded:  # the frames that were read before come from the cache
            among = among | self._loaded[group].is_read
        if group == SCORE and self._scores:
            scores, damaged = self._scores.of_all(self._workers, report)
            values = pl.DataFrame({SCORE: scores}, nan_to_null=True)
        else:
            values, damaged = self._read(group, among, report)
        self._loaded[group] = _LoadedGroup(values, among, damaged)
        if among.all():
            self.table = _with_new_columns(self.table, values)

    def _read(self, group: str, among: Bools, report: Progress) -> tuple[pl.DataFrame, Bools]:
        """Read a group for some frames. Return a row for every frame, and the damaged ones."""
        self._add_names(group)
        table = FrameTable(self._dataset[among], self._workers, progress=report)
        values = table.compute(table.names(group), recheck=False)
        # A scene can lack a bus signal that other scenes have.
        absent = [name for name in (*self._names.names(group), ERROR) if name not in values]
        values = values.with_columns(pl.lit(None, pl.Float64).alias(name) for name in absent)
        if not among.all():
            places = pl.Series(np.where(among, among.cumsum() - 1, -1)).replace(-1, None)
            values = values.select(pl.all().gather(places))
        return values.drop(ERROR).rechunk(), values[ERROR].is_not_null().to_numpy()

    def _report(self, job: _Job, done: int, total: int) -> None:
        """Take the progress of a job, and stop it if other work is wanted more."""
        what = "scores" if job[0] == SCORE else f"the {job[0]} columns"
        self._progress = {"text": f"Computing {what}: {done:,} of {total:,}", "share": done / total}
        asked_at = dict(self._asked_at)
        is_outranked = max(asked_at.values(), default=0) > asked_at.get(job, 0) + _ABANDONED_S
        if done < total and (self._is_closed or is_outranked):
            raise _GivenUpError


def _with_new_columns(table: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    return table.hstack([column for column in more if column.name not in table])


def _count_findings(report: CheckReport, severity: str) -> pl.Expr:
    counts = Counter(finding.key for finding in report.findings if finding.severity == severity)
    keys = text_column("key", list(counts))
    return pl.col("key").replace_strict(keys, [*counts.values()], default=0, return_dtype=pl.Int64)
