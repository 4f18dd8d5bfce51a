"""The columns that the page filters by, which are computed in the background when it needs them."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from devkit.arrays import Bools
from devkit.core.dataset import Dataset
from devkit.core.table.columns import GROUPS
from devkit.core.table.condition import Condition
from devkit.core.table.frame_table import ERROR, FrameTable
from devkit.core.table.records import Records, text_column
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


class LoadedColumns:
    """The table of a dataset in memory. It gains columns, but a column never changes.

    Attributes:
        table: The columns that are loaded, in the order of the dataset.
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
        self._loaded = {"catalog"}
        self._damaged: dict[str, Bools] = {}
        self._jobs: dict[str, threading.Thread] = {}
        self._asked_at: dict[str, float] = {}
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
        if any(job.is_alive() for job in [self._survey, *list(self._jobs.values())]):
            return self._progress or {"text": "Loading the table"}
        return None

    def condition(self, text: str) -> Condition:
        """Parse an SQL condition over the columns."""
        return self._names.condition(text, self.own)

    def load(self, names: Iterable[str]) -> bool:
        """Start to compute the columns that are not loaded, and tell whether all are there now."""
        groups = {self._group(name) for name in names if name not in self.table.columns}
        deadline = time.monotonic() + _PATIENCE_S
        for group in groups:
            if failure := self._failures.pop(group, None):
                raise failure
        for job in [self._start(group) for group in sorted(groups)]:
            job.join(max(deadline - time.monotonic(), 0))
        return groups <= self._loaded

    def damaged(self, names: Iterable[str]) -> Bools:
        """Return the (N,) mask of the frames for which these loaded columns could not be read."""
        damaged = np.zeros(len(self.table), bool)
        for name in set(names).difference(FINDING_COLUMNS.values()):
            damaged |= self._damaged.get(self._groups[name], False)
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
                    if missing.sum() <= _FEW_FRAMES and group not in self._loaded:
                        self._start(group, is_asked_for=False)

    def _start(self, group: str, is_asked_for: bool = True) -> threading.Thread:
        with self._lock:
            if is_asked_for:
                self._asked_at[group] = time.monotonic()
            if group not in self._jobs or not self._jobs[group].is_alive():
                self._jobs[group] = threading.Thread(target=self._run, args=[group], daemon=True)
                self._jobs[group].start()
            return self._jobs[group]

    def _run(self, group: str) -> None:
        with self._one_job_at_a_time:
            try:
                if not self._is_closed and group not in self._loaded:
                    self._compute(group)
            except _GivenUpError:
                pass
            except Exception as error:  # without this, the page would wait for ever
                self._failures[group] = Error(f"The {group} columns cannot be computed: {error}")
            finally:
                self._progress = None

    def _compute(self, group: str) -> None:
        report = partial(self._report, group)
        if group == SCORE and self._scores:
            scores, damaged = self._scores.of_all(self._workers, report)
            new = pl.DataFrame({SCORE: scores}, nan_to_null=True)
        else:
            self._add_names(group)
            table = FrameTable(self._dataset, self._workers, progress=report)
            new = table.compute(self._names.names(group), recheck=False)
            errors = new.get_column(ERROR, default=pl.Series([None] * len(new)))
            damaged = errors.is_not_null().to_numpy()
        self._damaged[group] = damaged
        fresh = new.drop(ERROR, *self.table.columns, strict=False)
        self.table = self.table.with_columns(fresh.rechunk().get_columns())
        self._loaded.add(group)

    def _report(self, group: str, done: int, total: int) -> None:
        """Take the progress of a group's work, and stop that work if other work is wanted more."""
        what = "scores" if group == SCORE else f"the {group} columns"
        self._progress = {"text": f"Computing {what}: {done:,} of {total:,}", "share": done / total}
        asked_at = dict(self._asked_at)
        waiting = (at for other, at in asked_at.items() if other not in self._loaded)
        is_outranked = max(waiting, default=0) > asked_at.get(group, 0) + _ABANDONED_S
        if done < total and (self._is_closed or is_outranked):
            raise _GivenUpError


def _count_findings(report: CheckReport, severity: str) -> pl.Expr:
    counts = Counter(finding.key for finding in report.findings if finding.severity == severity)
    keys = text_column("key", list(counts))
    return pl.col("key").replace_strict(keys, [*counts.values()], default=0, return_dtype=pl.Int64)
