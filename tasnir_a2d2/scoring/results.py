"""The result of an evaluation: its figures as attributes, as a table and as JSON."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from baselines.selection import training_frames_note
from devkit.arrays import Floats, Ints
from devkit.core.taxonomy import Taxonomy
from devkit.errors import RequestError
from devkit.metrics.masks import ScoreClasses, Scores
from tasnir_a2d2.scoring.task import Figure, ScoringTask, Summary

RESULTS_FORMAT, RESULTS_VERSION = "evaluation", 1
Interval = tuple[float, float]
Values = dict[str, float | None]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation:
    """The scores of one set of predictions. Printing it shows a table.

    Each of `figures` is an attribute too, such as `miou`, `map_3d` or `abs_rel`. A figure without
    any ground truth is None.
    """

    scored: str
    """The path of the predictions or of the checkpoint, or the name of the function."""
    split: str
    """The name of the scored split."""
    frame_scores: dict[str, float | None]
    """Each frame's mIoU, its AbsRel, or its number of misses and false alarms, by key."""
    skipped: int
    """The number of the split's frames that lack the ground truth or an input of the network."""
    missing: tuple[str, ...]
    """The modalities that the skipped frames lack."""
    frames_without_predictions: int
    """The number of frames that count as having no detection, since their format omits them."""
    training_frames: int
    """The number of scored frames that the network or its stages were fitted on."""
    hints: tuple[str, ...]
    """Likely causes of a score that is near zero."""
    export: Path | None
    """The folder of the export that the predictions were made for."""
    scheme: str | None
    """The split scheme of that export's lists, if one was chosen."""
    unscored_frames: int
    """The number of predicted frames that were left out, since they are in its other lists."""
    resampled: str
    """What the bootstrap draws, such as `scenes`. It is empty for a single frame."""
    _settings: dict[str, Any]
    _task: ScoringTask[Any, Any]
    _summary: Summary

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._summary.figures:
            return self.figures[name]
        raise AttributeError(f"This evaluation has no {name!r}. Its figures are in `figures`.")

    def __dir__(self) -> list[str]:
        return [*{*super().__dir__(), *self._summary.figures}]

    def __repr__(self) -> str:
        main, rows = self._task.figures[0], self.by_class.values()
        over = f" over {sum(bool(row['count']) for row in rows)} of {len(rows)} classes"
        score = f"{main.title} {_shown(self.figures, main)}{over * bool(rows)}"
        return f"<Evaluation: {'. '.join([score, *self.hints])}>"

    def __str__(self) -> str:
        task, intervals = self._task, self.intervals
        overall = [
            [f.title, _shown(self.figures, f), _span(intervals.get(f.name), f)]
            for f in task.figures
        ]
        parts = [
            self.title,
            _row_table("class", self.by_class, task.figures, task.counted, True),
            _row_table(task.ranges_are, self.by_range, task.figures, task.counted, False),
            _table([["", "", "95% interval"]] * bool(intervals) + overall),
            "\n".join([*self.notes, *(f"Hint: {hint}" for hint in self.hints)]),
        ]
        return "\n\n".join(filter(None, parts))

    @property
    def task(self) -> str:
        """The name of the task."""
        return self._task.name

    @property
    def protocol(self) -> dict[str, Any]:
        """The `version` and the `settings` of the task's protocol. Scores compare if both agree."""
        return {"version": self._task.version, "settings": _plain(self._settings)}

    @property
    def columns(self) -> tuple[Figure, ...]:
        """The name, title and decimal places of each figure, with the main figure first."""
        return self._task.figures

    @property
    def frames(self) -> int:
        """The number of scored frames."""
        return len(self.frame_scores)

    @property
    def title(self) -> str:
        """A line that says what was scored."""
        article = "" if self.missing == ("boxes",) else "a "
        reason = f"skipped for {article}missing {' or '.join(self.missing)}"
        skipped = f" ({self.skipped:,} {reason})" if self.skipped else ""
        scheme = f" in the {self.scheme} export" if self.scheme else ""
        title = f"{self._task.title} on {self.frames:,} frames of {self.split}{scheme}{skipped}"
        return title + training_frames_note(self.training_frames)

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences about frames and predictions that counted in a special way."""
        count = self.frames_without_predictions
        empty = f"Frames without a prediction count as having no detection: {count:,}."
        others = (
            f"Predicted frames outside {self.split} are not scored: {self.unscored_frames:,}. "
            "--split chooses the list."
        )
        return *[empty] * bool(count), *[others] * bool(self.unscored_frames), *self._summary.notes

    @property
    def figures(self) -> Values:
        """The overall figures by name."""
        return dict(_plain(self._summary.figures))

    @property
    def intervals(self) -> dict[str, Interval]:
        """The figures' 95% bootstrap intervals. They are absent for a single frame."""
        return self._intervals(self._summary.resamples)

    @property
    def class_intervals(self) -> dict[str, Interval]:
        """The 95% bootstrap interval of each class's first figure."""
        return self._intervals(self._summary.class_resamples)

    @property
    def by_class(self) -> dict[str, Values]:
        """The figures of each class, such as `ap_3d`, and the `count` of its ground truth."""
        rows = self._summary.by_class
        names = dict.fromkeys(name for row in rows.values() for name in row)
        return {name: dict.fromkeys(names) | _plain(row) for name, row in rows.items()}

    @property
    def by_range(self) -> dict[str, Values]:
        """The figures of each range of distance or, for objects in images, of each size."""
        return dict(_plain(self._summary.by_range))

    @property
    def by_class_and_range(self) -> dict[str, dict[str, Values]]:
        """The figures of each class in each range."""
        return dict(_plain(self._summary.by_class_and_range))

    @property
    def miou(self) -> float:
        """For masks and points, the mean of `iou`."""
        return self._scores.miou

    @property
    def pixel_accuracy(self) -> float:
        """For masks and points, the share of the labelled ones that is correct."""
        return self._scores.pixel_accuracy

    @property
    def iou(self) -> dict[str, float | None]:
        """For masks and points, the IoU of each scored class, or None if it is absent."""
        return self._scores.iou

    @property
    def class_iou(self) -> Floats:
        """For masks and points, the (K,) IoU of all classes by id, with NaN for absent ones."""
        return self._scores.class_iou

    @property
    def matrix(self) -> Ints:
        """For masks and points, the (K, K + 1) confusion matrix, with the true class by row."""
        return self._scores.matrix

    @property
    def taxonomy(self) -> Taxonomy:
        """For masks and points, the K classes."""
        return self._scores.taxonomy

    @property
    def score_classes(self) -> ScoreClasses:
        """For masks and points, the classes that `miou` averages."""
        return self._scores.score_classes

    @property
    def _scores(self) -> Scores:
        if self._summary.scores is None:
            raise AttributeError  # Python then calls `__getattr__`, which words the error
        return self._summary.scores

    def worst_frames(self, count: int = 10) -> list[str]:
        """Rank the frames by `frame_scores`.

        Args:
            count: The largest number of frames to list.

        Returns:
            Their keys, with the worst first.
        """
        sign = -1 if self._task.frame_figure.lower_is_better else 1
        scores = {
            key: sign * score for key, score in self.frame_scores.items() if score is not None
        }
        return sorted(scores, key=scores.__getitem__)[:count]

    def difference_from(self, other: "Evaluation") -> tuple[float, Interval | None]:
        """Subtract another result's main figure from this one's.

        Args:
            other: A result of the same task on the same frames.

        Returns:
            The difference, and its paired 95% bootstrap interval, or None for a single frame.

        Raises:
            RequestError: The results have different tasks or frames.
        """
        if (self.task, self.frame_scores.keys()) != (other.task, other.frame_scores.keys()):
            raise RequestError("Only results of one task on the same frames can be compared.")
        name, ours, theirs = self.columns[0].name, self._summary, other._summary
        spans = self._intervals({name: ours.resamples[name] - theirs.resamples[name]})
        return ours.figures[name] - theirs.figures[name], spans.get(name)

    def as_dict(self) -> dict[str, Any]:
        """Convert the result to plain values, as `results.json` holds them.

        Returns:
            A dict with the figures and the other attributes. For masks and points it has the
            `classes` and the (K, K + 1) `confusion` matrix, and for detection the `curves`.
        """
        names = (
            *("task", "protocol", "scored", "export", "scheme", "split", "frames", "skipped"),
            *("frames_without_predictions", "training_frames", "notes", "hints", "intervals"),
            *("by_class", "class_intervals", "by_range", "by_class_and_range", "resampled"),
        )
        result: dict[str, Any] = {
            "format": RESULTS_FORMAT,
            "version": RESULTS_VERSION,
            **self.figures,
        }
        result |= {name: getattr(self, name) for name in names}
        if scores := self._summary.scores:
            result |= {"iou": scores.iou, "taxonomy": scores.taxonomy.name}
            result |= {"classes": scores.taxonomy.names, "confusion": scores.matrix}
        curves = {"curves": self._summary.curves} if self._summary.curves else {}
        return dict(_plain({**result, **curves, "frame_scores": self.frame_scores}))

    def _intervals(self, resamples: Mapping[str, Floats]) -> dict[str, Interval]:
        spans = {name: _interval(values) for name, values in resamples.items() if self.resampled}
        return {name: span for name, span in spans.items() if span}


@dataclass(frozen=True, repr=False)
class Comparison(Sequence[Evaluation]):
    """The evaluations of several sets of predictions on the same frames, as a sequence.

    Printing it shows a table, with each set's difference from the first.
    """

    evaluations: tuple[Evaluation, ...]
    """One evaluation for each set, in the given order."""

    def __len__(self) -> int:
        return len(self.evaluations)

    @overload
    def __getitem__(self, index: int) -> Evaluation: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Evaluation]: ...
    def __getitem__(self, index: int | slice) -> Evaluation | Sequence[Evaluation]:
        return self.evaluations[index]

    def __iter__(self) -> Iterator[Evaluation]:
        return iter(self.evaluations)

    def __repr__(self) -> str:
        return f"<Comparison of {len(self)} sets of predictions for {self[0].task}>"

    def __str__(self) -> str:
        main, *_ = figures = self[0].columns
        rows = [["", *(f.title for f in figures), f"{main.title} difference", "95% interval"]]
        for name, result, (change, span) in zip(self.names, self, self.differences, strict=True):
            against = [f"{change:+.{main.digits}f}", _span(span, main)] * (result is not self[0])
            rows.append([name, *(_shown(result.figures, f) for f in figures), *against])
        pairs = zip(self.names, self, strict=True)
        notes = [f"{name}: {note}" for name, r in pairs for note in (*r.notes, *r.hints)]
        return "\n\n".join(filter(None, [self[0].title, _table(rows), "\n".join(notes)]))

    @property
    def names(self) -> list[str]:
        """A short name for each set: the fewest last parts of its path that tell it apart."""
        paths = [Path(result.scored).parts for result in self]
        for length in range(1, max(map(len, paths)) + 1):
            if len({*(names := [str(Path(*parts[-length:])) for parts in paths])}) == len(paths):
                return names
        return [f"{Path(result.scored).name} {number}" for number, result in enumerate(self, 1)]

    @property
    def differences(self) -> list[tuple[float, Interval | None]]:
        """Each set's main figure minus the first set's, with its paired 95% bootstrap interval."""
        return [result.difference_from(self[0]) for result in self]

    def as_dict(self) -> dict[str, Any]:
        """Convert the results to plain values, as `results.json` holds them.

        Returns:
            A dict whose `results` lists each `Evaluation.as_dict`, with its `difference` from the
            first and the `difference_interval`.
        """
        results = [
            {**result.as_dict(), "difference": change, "difference_interval": span and [*span]}
            for result, (change, span) in zip(self, self.differences, strict=True)
        ]
        return {"format": RESULTS_FORMAT, "version": RESULTS_VERSION, "results": results}


def _interval(resamples: Floats) -> Interval | None:
    if not len(values := resamples[~np.isnan(resamples)]):
        return None
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    return low, high


def _plain(value: Any) -> Any:
    """Convert nested values to those of JSON, with None for NaN."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, Path):
        return str(value)
    return None if isinstance(value, float) and math.isnan(value) else value


def _shown(values: Values, figure: Figure, name: str = "") -> str:
    value = values.get(name or figure.name)
    return "absent" if value is None else f"{value:.{figure.digits}f}"


def _span(interval: Interval | None, figure: Figure) -> str:
    return " to ".join(f"{end:.{figure.digits}f}" for end in interval or ())


def _row_table(
    heading: str,
    rows: Mapping[str, Values],
    figures: Sequence[Figure],
    counted: str,
    of_class: bool,
) -> str:
    """Format the figures of each class or range, with the amount of its ground truth."""
    names = {f: f.of_class if of_class else f.name for f in figures}
    if not (shown := [f for f in figures if any(names[f] in row for row in rows.values())]):
        return ""
    lines = [[heading, *(f.class_title if of_class else f.title for f in shown), counted]]
    for name, row in rows.items():
        cells = [*(_shown(row, f, names[f]) for f in shown), f"{row['count']:,}"]
        lines.append([name, *(cells if row["count"] else ["absent"])])
    return _table(lines)


def _table(rows: list[list[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows)))]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)
