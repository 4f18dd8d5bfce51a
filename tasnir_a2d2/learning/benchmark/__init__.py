"""Fit the TAS-NIR method on validation frames, and score every variant of it on test frames."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baselines.benchmark.results import Settings
from baselines.benchmark.splits import Splits
from baselines.crf import dense_crf
from baselines.metrics import ScoreClasses, scored_classes
from devkit.dataset import Dataset
from devkit.errors import RequestError, needs_extra
from devkit.writing import exclusive, outside
from tasnir_a2d2 import baselines
from tasnir_a2d2.learning.benchmark.outcome import Benchmark

if TYPE_CHECKING:
    from baselines.inference.loading import RunLike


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
) -> Benchmark:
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
        from baselines.benchmark.trial import run_trial
        from tasnir_a2d2.learning.benchmark.folder import BenchmarkFolder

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
    with exclusive(root := outside(dataset.source.roots, out)):
        folder = BenchmarkFolder(root, runs, chosen, settings)
        dense_crf([[[1]]], [[0]], backend=crf_backend)  # a missing back end fails before the work
        return folder.save(list(map(run_trial, runs, splits, settings)))
