"""The `evaluate` command, which scores predictions or a network against the ground truth."""

import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Unpack, cast, overload

import numpy as np

from baselines.inference.predictor import NetworkOptions, RunLike, load_run, pop_network_options
from baselines.prediction_files import OUTPUT_FILES, REPORT_FILE, RESULTS_FILE
from baselines.selection import having, scoring_split
from devkit.arrays import UInt8s
from devkit.core.dataset import Dataset, as_dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.errors import RequestError
from devkit.metrics.masks import confusion, scored_classes
from devkit.writing import exclusive, require_outside, write_file
from tasnir_a2d2.export.shared import in_key_order
from tasnir_a2d2.scoring.predictions import (
    Predictions,
    PredictionsLike,
    TaskOptions,
    open_predictions,
)
from tasnir_a2d2.scoring.results import RESULTS_FORMAT, Comparison, Evaluation
from tasnir_a2d2.scoring.runner import Counted, count_frames, evaluation_of
from tasnir_a2d2.scoring.segmentation import MaskTask


class CheckpointOptions(NetworkOptions, total=False):
    """The options of `evaluate` that apply to a network."""

    stages: str | None
    stages_from: str | Path | None
    allow_other_classes: bool
    allow_training_frames: bool


class EvaluateOptions(CheckpointOptions, TaskOptions, total=False):
    """The keywords of `evaluate`, apart from `predictions`."""

    task: str | None
    export: str | Path | None
    split: str | None
    out: str | Path | None
    limit: int | None
    workers: int | None
    scheduler: str | None


@overload
def evaluate(  # type: ignore[overload-overlap]
    dataset: Dataset,
    checkpoint: RunLike | None = None,
    *,
    predictions: PredictionsLike | None = None,
    **options: Unpack[EvaluateOptions],
) -> Evaluation: ...
@overload
def evaluate(
    dataset: Dataset, *, predictions: Sequence[PredictionsLike], **options: Unpack[EvaluateOptions]
) -> Comparison: ...
def evaluate(
    dataset: Dataset,
    checkpoint: RunLike | None = None,
    *,
    predictions: PredictionsLike | Sequence[PredictionsLike] | None = None,
    task: str | None = None,
    export: str | Path | None = None,
    split: str | None = None,
    out: str | Path | None = None,
    limit: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Evaluation | Comparison:
    """Score predictions, or a segmentation network, against the ground truth.

    Args:
        dataset: The frames. They are scored in this view, or in that of the export.
        checkpoint: The network to score: a run's folder, a model file or a loaded run.
        predictions: What to score instead: a folder or a file that another tool wrote, a mapping
            from keys, or a function of a sample. A list of these gives a comparison.
        task: `masks`, `points`, `depth`, `boxes`, `boxes2d` or `instances`. Files usually show it.
        export: The folder of the export that the predictions were made for. It gives the frames,
            the classes and the view. It is found by itself if the predictions lie in it.
        split: The split to score, or `all`. The default is `test`, unless `dataset` already lies
            in one split, or the predictions cover only another list of the export. If the data has
            no splits, those that `train` saved are used.
        out: A folder for `results.json` and `report.html`.
        limit: The largest number of frames to score.
        workers: The number of processes. By default a long job has one for each core. For a
            network, they read ahead, and only a GPU has any by default.
        scheduler: The address of a Dask scheduler, whose workers then read and compare the frames.
        **options: For the task: `score_classes` (the classes to average, or `tas-nir-9`),
            `objects` (as in `convert`), `keep_hidden` (points), `median_scaling` (depth),
            `branch` (xMUDA's `3d`, `2d` or `ensemble`) and `min_score` (from which a detection is
            drawn, and counts among a frame's errors). For a network: the keywords of `load_run`,
            `stages` (a row that `benchmark` fitted, such as `best`), `stages_from` (that
            benchmark's folder), `allow_other_classes` (match the classes by name) and
            `allow_training_frames`.

    Returns:
        The scores, or a `Comparison` for a list of predictions.

    Raises:
        RequestError: Not exactly one of `checkpoint` and `predictions` is given, the task is
            unclear, the split or a class is unknown, or the frames include training frames.
        MissingError: No frame can be scored, or a frame has no prediction.
        DataError: A frame, a prediction or the checkpoint is invalid.
        TypeError: A keyword is unknown.
    """
    for name in options.keys() - EvaluateOptions.__annotations__.keys():
        raise TypeError(f"evaluate() got an unexpected keyword argument {name!r}")
    dataset = as_dataset(dataset)
    settings: Any = {n: options.pop(n) for n in TaskOptions.__annotations__ if n in options}
    settings = {name: value for name, value in settings.items() if value is not None}
    are_several = isinstance(predictions, list | tuple)
    counted: Iterator[Counted] | None = None
    if checkpoint is not None and predictions is None:
        if (
            task not in (None, "masks")
            or export
            or scheduler
            or settings.keys() - {"score_classes"}
        ):
            raise RequestError("A network is scored on masks, on this machine, without an export.")
        opened, counted = _network(dataset, checkpoint, split, limit, workers, settings, options)
        sets = [opened]
    elif predictions is not None and not (
        checkpoint or {"stages", "stages_from"} & _given(options)
    ):
        sets = []
        for one in cast("Sequence[Any]", predictions if are_several else [predictions]):
            sets.append(
                open_predictions(dataset, one, task, export, split=split, limit=limit, **settings)
            )
        _require_comparable(sets)
    else:
        raise RequestError("Give either --checkpoint or --predictions; --stages needs the first.")

    folder = None if out is None else require_outside(dataset.roots, out)
    with exclusive(folder) if folder else nullcontext():
        if folder:
            _require_replaceable(folder, sets)
        results = [evaluation_of(p, counted or count_frames(p, workers, scheduler)) for p in sets]
        result = Comparison((*results,)) if are_several else results[0]
        if folder:
            from tasnir_a2d2.draw.report.evaluation import report_page

            page = report_page(Comparison((*results,)), sets)
            write_file(folder / RESULTS_FILE, json.dumps(result.as_dict(), indent=1).encode())
            write_file(folder / REPORT_FILE, page.encode())
    return result


def _given(options: dict[str, Any]) -> set[str]:
    return {name for name, value in options.items() if value is not None}


def _network(
    dataset: Dataset,
    checkpoint: RunLike,
    split: str | None,
    limit: int | None,
    workers: int | None,
    settings: TaskOptions,
    options: dict[str, Any],
) -> tuple[Predictions, Iterator[Counted]]:
    """Choose the frames for a network, and return its predictions with their lazy counts."""
    run = load_run(checkpoint, **pop_network_options(options))
    name, chosen = scoring_split(in_key_order(dataset), split, run.card.split_for(dataset))
    usable = having(chosen, ("label", *run.card.needs), name)
    other_classes = options.get("allow_other_classes", False)
    frames = run.card.matched(usable[:limit], allow_other_classes=other_classes)
    staged = None
    if {"stages", "stages_from"} & _given(options):
        from baselines.postprocess.staged_run import staged_run  # it loads Numba

        staged = staged_run(run, frames, options.get("stages"), options.get("stages_from"))
    if not options.get("allow_training_frames"):
        run.card.require_unseen(frames)
        if staged:
            staged.require_unseen(frames)

    classes = frames.taxonomy
    table = np.full(256, IGNORE, np.uint8)  # from the network's ids to the data's, by name
    for class_id, class_name in enumerate(run.taxonomy.names):
        table[class_id] = classes.index(class_name) if class_name in classes.names else IGNORE

    def in_classes(ids: UInt8s) -> UInt8s:
        return ids if run.taxonomy.names == classes.names else table[ids]

    def labels(sample: Sample) -> UInt8s:
        return in_classes((staged or run).labels(sample))

    task = MaskTask(classes, scored_classes(classes, settings.get("score_classes")))
    pairs = (
        ((s.label(), staged.labels(s)) for s in frames) if staged else run.pairs(frames, workers)
    )
    matrices = (confusion(label, in_classes(ids), len(classes))[None] for label, ids in pairs)
    predictions = Predictions(
        task,
        frames,
        f"{run.file} with the stages {staged.row}" if staged else str(run.file),
        name,
        skipped=chosen[~np.isin(chosen.rows, usable.rows)],
        value_of=labels,
        training_frames=len({*run.card.seen(frames), *(staged.seen(frames) if staged else ())}),
        needs=run.card.needs,
    )
    return predictions, enumerate(map(task.scored, matrices))


def _require_comparable(sets: Sequence[Predictions]) -> None:
    """Refuse sets of predictions whose scores would not mean the same."""
    if not sets:
        raise RequestError("The list of predictions is empty.")
    first = sets[0]
    for other in sets[1:]:
        both = f"{first.name} and {other.name}"
        if other.task.name != first.task.name:
            tasks = f"{first.task.name} and {other.task.name}"
            raise RequestError(f"{both} are for {tasks}. Name one with --task.")
        if other.task.settings() != first.task.settings() or other.frames.view != first.frames.view:
            raise RequestError(f"{both} were made for exports with other classes or views.")
        if not np.array_equal(other.frames.rows, first.frames.rows):
            raise RequestError(f"{both} cover different frames. Name one split with --split.")


def _require_replaceable(folder: Path, sets: Sequence[Predictions]) -> None:
    """Allow a rerun into a folder only if it scores at least what the earlier run scored."""
    if not (taken := [name for name in OUTPUT_FILES if (folder / name).exists()]):
        return
    keys, names = {*sets[0].frames.keys()}, {predictions.name for predictions in sets}
    with suppress(OSError, ValueError, TypeError, KeyError):
        earlier = json.loads((folder / RESULTS_FILE).read_bytes())
        if earlier["format"] == RESULTS_FORMAT and all(
            one["task"] == sets[0].task.name
            and one["scored"] in names
            and keys.issuperset(one["frame_scores"])
            for one in earlier.get("results", [earlier])
        ):
            return
    raise RequestError(
        f"{folder / taken[0]} exists, and is about other predictions or frames. Choose another "
        "folder, or delete it."
    )
