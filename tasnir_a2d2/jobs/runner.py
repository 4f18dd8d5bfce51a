"""Runs a job over a dataset: in parallel, atomically, and from where it was stopped."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from devkit.dataset import Dataset, as_dataset, require_frames
from devkit.errors import DataError, MissingError
from devkit.writing import WriteError, outside
from tasnir_a2d2.jobs.cluster import run_on_cluster
from tasnir_a2d2.jobs.job import Frame, Job, failures
from tasnir_a2d2.jobs.ledger import Ledger
from tasnir_a2d2.jobs.manifest import Manifest, Task
from tasnir_a2d2.jobs.options import RunOptions, check, share
from tasnir_a2d2.jobs.output import Output
from tasnir_a2d2.jobs.plan import Plan
from tasnir_a2d2.jobs.report import FramesFailedError, Report
from tasnir_a2d2.jobs.workers import run_tasks, worker_count
from tasnir_a2d2.progress import progress_bar

_FRAMES_WORTH_A_PROCESS = 12


def run(job: Job, dataset: Dataset, out: str | Path, **options: Unpack[RunOptions]) -> Report:
    """Write a job's output into a new folder, or finish it there.

    Raises `FramesFailedError` at the end if any frame failed.
    """
    check(options)
    usable = _prepared(job, dataset := as_dataset(dataset))
    plan = Plan(job, usable[: options.get("limit")], outside(dataset.source.roots, out))
    mine = list(range(len(plan))[share(options)])
    with Ledger(plan.root, Manifest(job.format, plan.settings(), job.losses)) as ledger:
        done = {number for number in mine if _still_good(number, plan, ledger)}
        pending = [number for number in mine if number not in done]
        resumed = plan.frame_count(list(done))
        guarded = replace(plan, at_stake=_at_stake(ledger, pending))
        with progress_bar(job.format, plan.frame_count(mine), resumed) as advance:
            for task in _results(guarded, pending, options):
                ledger.record(task)
                advance(len(task.frames))
        frames, failed = _frames(ledger, mine), _task_failures(ledger, mine)
        failed_late, awaited = _conclude(plan, ledger, mine)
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


def _still_good(number: int, plan: Plan, ledger: Ledger) -> bool:
    if (task := ledger.tasks.get(number)) is None:
        return False
    all_written = not task.withdrawn and all(frame.written for frame in task.frames)
    return all_written and ledger.is_whole(task) and task.stamp == plan.stamp(number)


def _at_stake(ledger: Ledger, pending: list[int]) -> frozenset[str]:
    tasks = [task for number in pending if (task := ledger.tasks.get(number))]
    frames = (frame for task in tasks if ledger.is_whole(task) for frame in task.frames)
    return frozenset(frame.key for frame in frames if frame.written)


def _results(plan: Plan, numbers: list[int], options: RunOptions) -> Iterator[Task]:
    if (scheduler := options.get("scheduler")) is not None:
        return run_on_cluster(plan, numbers, scheduler)
    worth = plan.frame_count(numbers) // _FRAMES_WORTH_A_PROCESS
    return run_tasks(plan, numbers, worker_count(options.get("workers"), len(numbers), worth))


def _conclude(plan: Plan, ledger: Ledger, mine: list[int]) -> tuple[dict[str, str], int]:
    """Finish the job unless other shards are awaited. Gives what failed here, and their frames."""
    with ledger.up_to_date():
        awaited, recorded = _awaited(plan, ledger, mine), sorted(ledger.tasks)
        frames = _frames(ledger, recorded)
        failed = {} if awaited else failures(_finish(plan, frames, ledger))
        all_failed = _task_failures(ledger, recorded) | failed
        whole = not awaited and not all_failed and any(frame.written for frame in frames)
        ledger.save(complete=whole, failed=all_failed)
        ledger.leave()
    return failed, plan.frame_count(awaited)


def _awaited(plan: Plan, ledger: Ledger, mine: list[int]) -> list[int]:
    """The tasks that are not done, or else those of other shards whose sources have changed."""
    tasks, everything = ledger.tasks, range(len(plan))
    if missing := [n for n in everything if n not in tasks or not ledger.is_whole(tasks[n])]:
        return missing  # stamps ask after every source file, so they wait until they decide
    return [n for n in sorted(set(everything).difference(mine)) if tasks[n].stamp != plan.stamp(n)]


def _finish(plan: Plan, frames: list[Frame], ledger: Ledger) -> list[Frame]:
    output, any_written = Output(plan.root), any(frame.written for frame in frames)
    try:
        others = plan.job.finish(plan.dataset, frames, output) if any_written else []
        ledger.record_summaries(list(output.commit()))
    finally:
        output.discard()
    return others


def _frames(ledger: Ledger, numbers: Iterable[int]) -> list[Frame]:
    return [frame for number in numbers for frame in ledger.tasks[number].frames]


def _task_failures(ledger: Ledger, numbers: Iterable[int]) -> dict[str, str]:
    failed: dict[str, str] = {}
    for task in (ledger.tasks[number] for number in numbers):
        failed |= failures(task.frames) | task.withdrawn
    return failed
