"""Fit the TAS-NIR method on validation frames, and score every variant of it on test frames.

What a benchmark returns and prints.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from baselines.benchmark.fit import Splits
from baselines.benchmark.results import Reliability, Results, Row, Settings
from baselines.postprocess.crf import dense_crf
from baselines.postprocess.pipeline import BEST, NETWORK
from baselines.selection import training_frames_note
from devkit.core.dataset import Dataset
from devkit.errors import RequestError, needs_extra
from devkit.metrics.masks import ScoreClasses, scored_classes
from devkit.writing import exclusive, outside
from tasnir_a2d2 import baselines

if TYPE_CHECKING:
    from baselines.inference.predictor import RunLike


def benchmark(
    dataset: Dataset,
    out: str | Path,
    *,
    checkpoint: "RunLike | Sequence[RunLike]",
    split: str = "test",
    fit_split: str | None = None,
    score_classes: ScoreClasses = None,
    fit_frames: int = 20,
    crf_backend: str = "numba",
    limit: int | None = None,
    allow_other_classes: bool = False,
    allow_training_frames: bool = False,
    **loading: Any,
) -> "Benchmark":
    """Write `results.json` and `report.html`, and save the fitted stages with each run.

    Args:
        dataset: With both splits in it, or without splits if the runs recorded their own.
        checkpoint: One run or several. `loading` goes to `baselines.load_run`.
        fit_split: What to fit, tune and choose on; by default the `val` beside `split`.
        score_classes: Those to average and to tune for: names, or `tas-nir-9`.
        fit_frames: The most validation frames to fit temperatures and tune on.
        crf_backend: As in `baselines.dense_crf`.
        limit: The most frames of each split.
        allow_other_classes: Match classes by name, and ignore those that the network lacks.
        allow_training_frames: Fit on, or score, frames that a network was trained on. With
            `split="all"`, it also lets the frames to fit on be scored.
    """
    with needs_extra("baselines"):
        from baselines.benchmark.score import run_trial
        from tasnir_a2d2.draw.report.folder import BenchmarkFolder

    several = isinstance(checkpoint, Sequence) and not isinstance(checkpoint, str | PathLike)
    named: Any = checkpoint if several else [checkpoint]
    if not named or fit_frames < 1 or (limit is not None and limit < 1):
        raise RequestError("A benchmark needs a checkpoint, and fit_frames and limit from 1 up.")
    runs = [baselines.load_run(run, **loading) for run in named]
    cards = [run.card for run in runs]
    chosen = Splits.choose(dataset, split, fit_split, cards, limit, allow_training_frames)
    splits = [chosen.matched(r.card, allow_other_classes, allow_training_frames) for r in runs]
    classes = [scored_classes(run.taxonomy, score_classes) for run in runs]
    for names, frames in dict(zip(classes, splits, strict=True)).items():
        frames.check_classes(names)
    settings = [Settings(names, fit_frames, crf_backend) for names in classes]
    with exclusive(root := outside(dataset.roots, out)):
        folder = BenchmarkFolder(root, runs, chosen, settings)
        dense_crf([[[1]]], [[0]], backend=crf_backend)  # a missing back end fails before the work
        return folder.save(list(map(run_trial, runs, splits, settings)))


RESULTS_FILE, REPORT_FILE = "results.json", "report.html"
_MOST_CLASS_COLUMNS = 12


@dataclass(frozen=True)
class Benchmark:
    """The scores of every row, and the folder that holds the report."""

    out: Path
    results: tuple[Results, ...]
    """One for each checkpoint."""

    @property
    def rows(self) -> dict[str, Row]:
        """Of the first checkpoint, by name."""
        return {row.name: row for row in self.results[0].rows}

    @property
    def comparison(self) -> list[dict[str, Any]]:
        """A line for each checkpoint, like Table 5 of the A2D2 paper."""
        return [
            {
                "checkpoint": results.checkpoint.file,
                "model": results.checkpoint.model,
                "training": results.checkpoint.training,
                "classes": len(results.settings.score_classes),
                "miou": results.row(NETWORK).miou,
                "best_miou": results.row(BEST).miou,
            }
            for results in self.results
        ]

    def as_dict(self) -> dict[str, Any]:
        first, *others = msgspec.to_builtins(self.results)
        return {**first, "comparison": self.comparison, "other_checkpoints": others}

    def __str__(self) -> str:
        parts = [part for results in self.results for part in _described(results)]
        if len(lines := self.comparison) > 1:
            header = "checkpoint", "model", "training", "classes", "mIoU", "best"
            parts.append(_table([header, *(list(line.values()) for line in lines)], texts=3))
        return "\n\n".join([*parts, f"Report: {self.out / REPORT_FILE}"])


def _described(results: Results) -> list[str]:
    frames = results.frames
    title = (
        f"{results.checkpoint.file}\nIoU in percent on {frames.test:,} frames of {results.split}, "
        f"fitted on {frames.validation:,} of {results.fit_split}"
    ) + (f" ({frames.skipped:,} skipped)" if frames.skipped else "")
    title += training_frames_note(frames.training)
    choice = f"best is {results.best}, chosen on {results.fit_split}."
    return [title, _rows(results), choice + _losses(results.row(BEST)), _calibration(results)]


def _rows(results: Results) -> str:
    names = results.settings.score_classes
    names = names if len(names) <= _MOST_CLASS_COLUMNS else ()
    lines = [
        [row.name, row.validation_miou, row.miou, f"{row.gain:+.2f}", *map(row.iou.get, names)]
        for row in results.rows
    ]
    return _table([["row", "validation", "mIoU", "gain", *names], *lines])


def _losses(row: Row) -> str:
    lost = sorted((gain, name) for name, gain in row.class_gain.items() if gain and gain <= -0.01)
    listed = ", ".join(f"{name} {gain:+.2f}" for gain, name in lost)
    return f" Classes that lose by it: {listed or 'none'}."


def _calibration(results: Results) -> str:
    def errors(of: Reliability | None) -> list[object]:
        return [of.ece, of.mce, f"{of.nll:.3f}"] if of else [None] * 3

    header = ["temperature", "ECE", "MCE", "NLL", "boundary ECE", "MCE", "NLL"]
    lines = [
        [c.temperature, *errors(c.everywhere), *errors(c.boundaries)] for c in results.calibration
    ]
    return _table([header, *lines])


def _table(lines: Sequence[Sequence[object]], texts: int = 1) -> str:
    """The first `texts` columns align left, the rest right."""
    columns = [list(map(_cell, column)) for column in zip(*lines, strict=True)]
    aligned = [
        [(cell.ljust if place < texts else cell.rjust)(max(map(len, column))) for cell in column]
        for place, column in enumerate(columns)
    ]
    return "\n".join(map("  ".join, zip(*aligned, strict=True)))


def _cell(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else "-" if value is None else str(value)
