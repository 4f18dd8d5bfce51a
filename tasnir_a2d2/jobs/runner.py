"""Runs a job over a dataset: in parallel, atomically, and from where it was stopped."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.errors import DataError, MissingError
from devkit.reporting import progress_bar, warn
from devkit.writing import WriteError, outside
from tasnir_a2d2.jobs.job import (
    FramesFailedError,
    Job,
    JobFrame,
    Output,
    Report,
    RunOptions,
    check,
    failures,
    share,
)
from tasnir_a2d2.jobs.manifest import Ledger, Manifest
from tasnir_a2d2.jobs.plan import Assignment, Outcome, Plan
from tasnir_a2d2.jobs.workers import run_on_cluster, run_tasks, worker_count

_FRAMES_WORTH_A_PROCESS = 12


def run(job: Job, dataset: Dataset, out: str | Path, **options: Unpack[RunOptions]) -> Report:
    """Write a job's output into a new folder, or finish it there.

    Raises `FramesFailedError` at the end if any frame failed.
    """
    check(options)
    job = replace(job)  # a copy has empty caches, which then belong to this dataset alone
    usable = _prepared(job, dataset := as_dataset(dataset))
    plan = Plan(job, usable[: options.get("limit")], outside(dataset.roots, out))
    mine = list(range(len(plan))[share(options)])
    resumed = 0
    with Ledger(plan.root, Manifest(job.format, plan.settings(), job.losses)) as ledger:
        assignments = [Assignment(number, ledger.tasks.get(number)) for number in mine]
        with progress_bar(job.format, plan.frame_count(mine)) as advance:
            for task, was_done in _outcomes(plan, assignments, options):
                ledger.record(task)
                resumed += was_done * len(task.frames)
                advance(len(task.frames))
        frames, failed = _frames(ledger, mine), _task_failures(ledger, mine)
        failed_late, awaited = _conclude(plan, ledger, mine)
    for note in ledger.notes:
        warn(note)
    skipped = len(dataset) - len(usable) + sum(bool(frame.skipped) for frame in frames)
    written, failed = sum(frame.written for frame in frames), failed | failed_late
    report = Report(plan.root, written, resumed, skipped, failed, awaited)
    if failed:
        raise FramesFailedError(report)
    if awaited and options.get("shard") is None:
        raise WriteError(f"{plan.root} was changed during the run. Run the same command again.")
    if not awaited and not any(f.written for f in _frames(ledger, range(len(plan)))):
        raise MissingError(f"No frame could be used. {ledger.tasks[0].frames[0].skipped}")
    return report


def _prepared(job: Job, dataset: Dataset) -> Dataset:
    """Whatever would fail every frame alike fails here, once, before anything is written."""
    usable = require_frames(job.prepare(require_frames(dataset)))
    if usable.view.undistort:
        _ = usable.rig
    with suppress(DataError, MissingError):
        _ = usable[0].size
    return usable


def _outcomes(plan: Plan, assignments: list[Assignment], options: RunOptions) -> Iterator[Outcome]:
    if (scheduler := options.get("scheduler")) is not None:
        return run_on_cluster(plan, assignments, scheduler)
    worth = plan.frame_count([number for number, _ in assignments]) // _FRAMES_WORTH_A_PROCESS
    workers = worker_count(options.get("workers"), len(assignments), worth)
    return run_tasks(plan, assignments, workers)


def _conclude(plan: Plan, ledger: Ledger, mine: list[int]) -> tuple[dict[str, str], int]:
    """Finish the job unless other shards are awaited. Gives what failed here, and their frames."""
    with ledger.up_to_date():
        awaited, recorded = _awaited(plan, ledger, mine), sorted(ledger.tasks)
        frames = _frames(ledger, recorded)
        damage = plan.dataset.damage.items()
        failed = {file: f"{cause}. Then choose a new folder" for file, cause in damage}
        if not awaited and any(frame.written for frame in frames):
            failed |= _finish(plan, frames, ledger)
        if not any(task.withdrawn for task in ledger.tasks.values()):  # else the old notes hold
            ledger.notes = plan.job.notes(plan.dataset)
        all_failed = _task_failures(ledger, recorded) | failed
        whole = not awaited and not all_failed and any(frame.written for frame in frames)
        ledger.save(complete=whole, failed=all_failed)
        ledger.leave()
    return failed, plan.frame_count(awaited)


def _awaited(plan: Plan, ledger: Ledger, mine: list[int]) -> list[int]:
    """The tasks that are not done, or else those of other shards that are out of date."""
    tasks = ledger.tasks
    settled = {n for n, task in tasks.items() if task.withdrawn or task.has_sizes_in(plan.root)}
    if missing := [number for number in range(len(plan)) if number not in settled]:
        return missing  # stamps ask after every source file, so they wait until they decide
    others = [tasks[n] for n in sorted(settled.difference(mine)) if not tasks[n].withdrawn]
    fresh = replace(plan)  # it has not remembered any file's state
    return [
        task.number
        for task in others
        if (task.stamp, task.revision) != (fresh.stamp(task.number), plan.job.revision)
    ]


def _finish(plan: Plan, frames: list[JobFrame], ledger: Ledger) -> dict[str, str]:
    """Write the files that describe the whole, and return the failures of their own parts.

    If the source has less than the tasks were written from, only missing files are written.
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
