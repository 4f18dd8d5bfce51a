"""The function that runs a job: in parallel, with atomic writes, and resuming earlier work."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np

from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.errors import DataError, MissingError, RequestError, if_present, unknown
from devkit.reporting import progress_bar, warn
from devkit.workers import run_on_cluster, run_tasks, worker_count
from devkit.writing import WriteError, require_outside
from tasnir_a2d2.jobs.job import FramesFailedError, Job, JobFrame, Output, Report, failures
from tasnir_a2d2.jobs.manifest import Ledger, Manifest
from tasnir_a2d2.jobs.plan import Assignment, Outcome, Plan

_MIN_FRAMES_PER_WORKER = 12  # fewer frames do not repay the start of a process
_NOT_UTF_8 = re.compile("[\ud800-\udfff]")  # Python gives such bytes of a file name as surrogates


class RunOptions(TypedDict, total=False):
    """The options that every job takes. They do not change the content of a frame's files."""

    limit: int | None
    """The largest number of frames to process. Frames that the job cannot use do not count."""
    workers: int | None
    """The number of processes. The default is one for each core."""
    scheduler: str | None
    """The address of a Dask scheduler, whose workers then do the work."""
    shard: str | tuple[int, int] | None
    """`"I/N"` or `(I, N)`, to do only part I of N. The last part to end completes the output."""


def run(job: Job, dataset: Dataset, out: str | Path, **options: Unpack[RunOptions]) -> Report:
    """Write a job's output into a new folder, or complete it in the folder of an earlier run.

    Args:
        job: The job, with its options.
        dataset: The frames, in the view to write.
        out: The output folder. It must lie outside the data set.
        **options: `limit`, `workers`, `scheduler` and `shard`, as `RunOptions` describes them.

    Returns:
        The numbers of frames that were written and skipped.

    Raises:
        FramesFailedError: Some frames failed. All others are finished first.
        MissingError: No frame has what the job needs.
        RequestError: An option is invalid, or the folder holds other files or other settings.
        WriteError: The folder cannot be written, or was changed during the run.
    """
    _check_options(options)
    job = replace(job)  # the copy has empty caches, so none holds another dataset's values
    usable = _prepared(job, dataset := as_dataset(dataset))
    plan = Plan(job, usable[: options.get("limit")], require_outside(dataset.roots, out))
    own_tasks = list(range(len(plan))[_shard_slice(options)])
    resumed = 0
    with Ledger(plan.root, Manifest(job.format, plan.settings(), job.losses)) as ledger:
        assignments = [Assignment(number, ledger.tasks.get(number)) for number in own_tasks]
        with progress_bar(job.format, plan.frame_count(own_tasks)) as advance:
            for task, was_done in _outcomes(plan, assignments, options):
                ledger.record(task)
                resumed += was_done * len(task.frames)
                advance(len(task.frames))
        frames, failed = _frames(ledger, own_tasks), _task_failures(ledger, own_tasks)
        failed_late, awaited = _conclude(plan, ledger, own_tasks)
    for note in ledger.notes:
        warn(note)
    reasons = dict(_left_out(job, dataset, usable) + _skipped_while_writing(frames))
    written, failed = sum(frame.written for frame in frames), failed | failed_late
    report = Report(plan.root, written, resumed, sum(reasons.values()), failed, awaited, reasons)
    if failed:
        raise FramesFailedError(report)
    if awaited and options.get("shard") is None:
        raise WriteError(f"{plan.root} was changed during the run. Run the same command again.")
    if not awaited and not any(f.written for f in _frames(ledger, range(len(plan)))):
        raise MissingError(f"No frame could be used. {ledger.tasks[0].frames[0].skipped}")
    return report


def _check_options(options: RunOptions) -> None:
    """Raise `RequestError` if a run option is unknown or invalid."""
    for name in options.keys() - RunOptions.__annotations__.keys():
        raise RequestError(unknown("option", name, RunOptions.__annotations__))
    for name, count in ("limit", options.get("limit")), ("workers", options.get("workers")):
        if count is not None and count < 1:
            raise RequestError(f"{name} must be 1 or more.")
    if options.get("scheduler") is not None and options.get("workers"):
        raise RequestError("Give workers or a scheduler, not both: a cluster has its own workers.")
    _shard_slice(options)


def _shard_slice(options: RunOptions) -> slice:
    """Return this shard's slice of the tasks. Shards count from 0 or 1, so N is the same as 0."""
    if (shard := options.get("shard")) is None:
        return slice(None)
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not count or index > count:
        raise RequestError(f"A shard is I/N with I from 0 to N-1 (or 1 to N), not {text!r}.")
    return slice(index % count, None, count)


def _prepared(job: Job, dataset: Dataset) -> Dataset:
    """Prepare the dataset, and raise now any error that every frame would raise later."""
    usable = require_frames(job.prepare(require_frames(dataset)))
    if usable.view.undistort and if_present(lambda: usable.rig) is None:
        with suppress(DataError):  # a folder of images has no rig, but may state its lens
            _ = usable[0].camera
    for key in filter(_NOT_UTF_8.search, usable.keys()):
        raise DataError(f"The file name of {key!r}", "is not valid UTF-8. Rename its files")
    with suppress(DataError, MissingError):
        _ = usable[0].size
    return usable


def _outcomes(plan: Plan, assignments: list[Assignment], options: RunOptions) -> Iterator[Outcome]:
    """Run the tasks on the cluster or on this machine, and yield them as they finish."""
    if (scheduler := options.get("scheduler")) is not None:
        return run_on_cluster(plan, assignments, scheduler)
    useful = plan.frame_count([number for number, _ in assignments]) // _MIN_FRAMES_PER_WORKER
    workers = worker_count(options.get("workers"), len(assignments), useful)
    return run_tasks(plan, assignments, workers)


def _conclude(plan: Plan, ledger: Ledger, own_tasks: list[int]) -> tuple[dict[str, str], int]:
    """Finish the job if all shards are done. Return new failures and the awaited frame count."""
    with ledger.locked():
        awaited, recorded = _awaited_tasks(plan, ledger, own_tasks), sorted(ledger.tasks)
        frames = _frames(ledger, recorded)
        damage = plan.dataset.damage.items()
        failed = {file: f"{cause}. Then choose a new folder" for file, cause in damage}
        if not awaited and any(frame.written for frame in frames):
            failed |= _finish(plan, frames, ledger)
        if not any(task.withdrawn for task in ledger.tasks.values()):  # else keep the old notes
            ledger.notes = plan.job.notes(plan.dataset)
        all_failed = _task_failures(ledger, recorded) | failed
        complete = not awaited and not all_failed and any(frame.written for frame in frames)
        ledger.save(complete=complete, failed=all_failed)
        ledger.leave()
    return failed, plan.frame_count(awaited)


def _awaited_tasks(plan: Plan, ledger: Ledger, own_tasks: list[int]) -> list[int]:
    """List the unfinished tasks or, if there are none, the outdated tasks of other shards."""
    tasks = ledger.tasks
    settled = {n for n, task in tasks.items() if task.withdrawn or task.has_sizes_in(plan.root)}
    if missing := [number for number in range(len(plan)) if number not in settled]:
        return missing  # this spares the stamps, which look up every source file
    others = [tasks[n] for n in sorted(settled.difference(own_tasks)) if not tasks[n].withdrawn]
    fresh = replace(plan)  # the copy has no cached stamps
    return [
        task.number
        for task in others
        if (task.stamp, task.revision) != (fresh.stamp(task.number), plan.job.revision)
    ]


def _finish(plan: Plan, frames: list[JobFrame], ledger: Ledger) -> dict[str, str]:
    """Call `Job.finish`, and commit its files.

    If the source has lost data since the tasks were written, existing files are not replaced.

    Returns:
        The error messages of the inputs that failed in `Job.finish`, by name.
    """
    tasks = ledger.tasks.values()
    source_has_less = any(task.withdrawn for task in tasks)
    existing = [name for name in ledger.summaries if (plan.root / name).is_file()]
    if source_has_less and existing and existing == ledger.summaries:
        return {}
    output = Output(plan.root)
    try:
        failed = failures(plan.job.finish(plan.dataset, frames, output))
        source_has_less |= any(key in task.shared_inputs for task in tasks for key in failed)
        kept = existing if source_has_less else []
        for name in output.staged.keys() & kept:
            output.staged.pop(name).unlink()
        ledger.summaries = [*kept, *output.staged]
        output.commit()
        ledger.remove(set(existing).difference(ledger.summaries))
        return failed
    finally:
        output.discard()


def _frames(ledger: Ledger, numbers: Iterable[int]) -> list[JobFrame]:
    return [frame for number in numbers for frame in ledger.tasks[number].frames]


def _task_failures(ledger: Ledger, numbers: Iterable[int]) -> dict[str, str]:
    failed: dict[str, str] = {}
    for task in (ledger.tasks[number] for number in numbers):
        failed |= failures(task.frames) | task.withdrawn
    return failed


def _left_out(job: Job, dataset: Dataset, usable: Dataset) -> Counter[str]:
    """Count the frames that `Job.prepare` left out, by reason."""
    counts: Counter[str] = Counter()
    if len(usable) < len(dataset):
        skipped = dataset[~np.isin(dataset.rows, usable.rows)]
        unexplained = np.ones(len(skipped), bool)
        for reason, mask in job.skip_reasons(skipped).items():
            counts[reason] = int((unexplained & mask).sum())
            unexplained &= ~mask
        counts["is not used by this format"] = int(unexplained.sum())
        counts["is selected more than once"] = len(dataset) - len(usable) - len(skipped)
    return counts


def _skipped_while_writing(frames: list[JobFrame]) -> Counter[str]:
    """Count the frames that raised `MissingError`, by reason. Unusual ones share an example."""
    counts: Counter[str] = Counter()
    other = ""
    for frame in frames:
        if frame.skipped:
            if lack := re.match(r" (has no [\w ]+)[,.]", frame.skipped.removeprefix(frame.key)):
                counts[lack[1]] += 1
            else:
                other = other or f"could not be used, such as {frame.key}: {frame.skipped}"
                counts[other.removesuffix(".")] += 1
    return counts
