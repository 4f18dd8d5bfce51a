"""Score opened predictions frame by frame, in this process, in several or on a cluster."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from baselines.selection import ClassPresence, evenly_spaced
from devkit.core.sample import Sample
from devkit.errors import RequestError, if_present
from devkit.reporting import progress_bar
from devkit.workers import FRAMES_PER_TASK, require_workers, run_on_cluster, run_tasks, worker_count
from tasnir_a2d2.scoring.predictions import Predictions
from tasnir_a2d2.scoring.results import Evaluation
from tasnir_a2d2.scoring.task import SceneBootstrap

_SECONDS_TO_START_A_WORKER = 1.0
_FRAMES_FOR_HINTS = 12

Counted = tuple[int, tuple[float, Any]]
"""A frame's position, with what `ScoringTask.count` returns for it."""
Batch = tuple[int, list[Any] | None]
"""The position of a task's first frame, and its checked predictions unless they are in files."""


def count_frames(
    predictions: Predictions, workers: int | None = None, scheduler: str | None = None
) -> Iterator[Counted]:
    """Compare each frame with its prediction, in the order of completion.

    Values and functions stay in this process, so they need not be picklable. Workers get each
    frame's checked prediction, and read the ground truth.

    Yields:
        Each frame's position and counts.

    Raises:
        RequestError: A function would have to feed a cluster, which could only wait for it.
    """
    require_workers(workers)
    frames, in_memory = predictions.frames, predictions.value_of is not None
    if scheduler is not None and predictions.runs_a_model:
        raise RequestError(
            "A scheduler needs saved predictions. `a2d2 predict` writes a network's."
        )
    firsts = range(0, len(frames), FRAMES_PER_TASK)
    batches = (
        (first, [*map(predictions.of, frames[first:][:FRAMES_PER_TASK])] if in_memory else None)
        for first in firsts
    )
    work = partial(_count_batch, replace(predictions, value_of=None))
    if scheduler is not None:
        finished = run_on_cluster(work, batches, scheduler)
    else:
        # The first batch loads and compiles. The second shows whether workers would pay off.
        for batch in islice(batches, 2 * (workers is None)):
            start = time.perf_counter()
            counted = work(batch)
            seconds = (time.perf_counter() - start) * len(firsts) * (not predictions.runs_a_model)
            yield from counted
        useful = 1 if workers else int(seconds / _SECONDS_TO_START_A_WORKER)
        finished = run_tasks(
            work, batches, worker_count(workers, len(firsts) - 2 * (not workers), useful)
        )
    for counted in finished:
        yield from counted


def _count_batch(predictions: Predictions, batch: Batch) -> list[Counted]:
    first, values = batch
    samples = [*predictions.frames[first : first + FRAMES_PER_TASK]]
    counts = map(predictions.task.count, samples, values or map(predictions.of, samples))
    return [*enumerate(counts, first)]


def _pixel_settings(sample: Sample) -> dict[str, Any]:
    """Describe a frame's pixels. Its view would not show what a pack has already applied."""
    undistorted = if_present(lambda: not sample.camera.distortion.any())
    return {"image_size": sample.size, "undistorted": undistorted}


def evaluation_of(predictions: Predictions, counted: Iterable[Counted]) -> Evaluation:
    """Compute the figures from the counts of all frames, which may come in any order."""
    task, frames, skipped = predictions.task, predictions.frames, predictions.skipped
    scores, bootstrap = np.full(len(frames), np.nan), SceneBootstrap.of(frames)

    def counts() -> Iterator[tuple[int, Any]]:
        with progress_bar("evaluate", len(frames)) as advance:
            for position, (score, counts) in counted:
                scores[position] = score
                yield position, counts
                advance(1)

    summary = task.summarize(counts(), bootstrap)
    if task.name == "masks" and summary.scores:
        ClassPresence.of_scores(summary.scores, predictions.split).report([*summary.by_class])
    pairs = ((s, predictions.of(s)) for s in evenly_spaced(frames, _FRAMES_FOR_HINTS))
    by_key = zip(frames.keys(), scores.tolist(), strict=True)
    return Evaluation(
        scored=predictions.name,
        split=predictions.split,
        frame_scores={key: None if np.isnan(score) else score for key, score in by_key},
        skipped=len(skipped),
        missing=tuple(n for n in (*task.needs, *predictions.needs) if not skipped.has(n).all()),
        frames_without_predictions=predictions.without_file,
        training_frames=predictions.training_frames,
        hints=task.hints(summary, pairs),
        export=predictions.export,
        scheme=predictions.scheme,
        unscored_frames=predictions.unscored,
        resampled=bootstrap.unit if bootstrap.count > 1 else "",
        _settings=task.settings() | (_pixel_settings(frames[0]) if task.uses_pixels else {}),
        _task=task,
        _summary=summary,
    )
