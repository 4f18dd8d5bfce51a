"""Runs a job over a dataset: in parallel, atomically, and from where it was stopped."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

import msgspec

from devkit.dataset import Dataset
from devkit.errors import DataError, MissingError, RequestError, if_present
from devkit.pack.contents import RigEntry
from devkit.writing import outside
from tasnir_a2d2.jobs.job import Job
from tasnir_a2d2.jobs.ledger import Ledger, Manifest, Task
from tasnir_a2d2.jobs.output import Output
from tasnir_a2d2.jobs.report import FramesFailedError, Report
from tasnir_a2d2.jobs.workers import cpu_count, run_tasks
from tasnir_a2d2.progress import progress_bar

_FRAMES_WORTH_A_PROCESS = 12


class RunOptions(TypedDict, total=False):
    """What every job takes."""

    limit: int | None
    """At most this many of the frames that the job can use."""
    workers: int | None
    """Processes; by default one for each core. The output is the same for any number."""


@dataclass(frozen=True)
class _Plan:
    job: Job
    dataset: Dataset
    root: Path

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.job.frames_per_task)

    def samples(self, number: int) -> Dataset:
        size = self.job.frames_per_task
        return self.dataset[number * size : (number + 1) * size]

    def stamp(self, number: int) -> str:
        with suppress(DataError):  # a file that is gone fails its frame
            return _digest([s.source.stamp(s.row) for s in self.samples(number)])
        return ""

    def __call__(self, number: int) -> Task:
        stamp, output = self.stamp(number), Output(self.root)
        try:
            first_index = number * self.job.frames_per_task
            frames = self.job.write_task(self.samples(number), first_index, output)
            return Task(number, stamp, output.commit(), frames)
        finally:
            output.discard()


def run(job: Job, dataset: Dataset, out: str | Path, **options: Unpack[RunOptions]) -> Report:
    """Write a job's output into a new folder, or finish it there.

    Raises `FramesFailedError` at the end if any frame failed.
    """
    limit, workers = options.get("limit"), options.get("workers")
    if any(count is not None and count < 1 for count in (limit, workers)):
        raise RequestError("limit and workers must be 1 or more.")
    usable = _prepared(job, dataset)
    plan = _Plan(job, usable[:limit], outside(dataset.source.roots, out))
    ledger = Ledger(plan.root, Manifest(job.format, _settings(plan), job.losses))
    finished = {n for n, task in ledger.tasks.items() if _still_good(task, plan, ledger)}
    pending = [number for number in range(len(plan)) if number not in finished]
    resumed = sum(frame.written for number in finished for frame in ledger.tasks[number].frames)
    to_do = sum(len(plan.samples(number)) for number in pending)
    if workers is None:
        workers = min(cpu_count(), worth) if (worth := to_do // _FRAMES_WORTH_A_PROCESS) > 1 else 1
    with progress_bar(job.format, len(plan.dataset), len(plan.dataset) - to_do) as advance:
        for task in run_tasks(plan, pending, max(1, min(workers, len(pending)))):
            ledger.record(task)
            advance(len(task.frames))
    return _finish(plan, ledger, resumed, left_out=len(dataset) - len(usable))


def _prepared(job: Job, dataset: Dataset) -> Dataset:
    """Whatever would fail every frame alike fails here, once, before anything is written."""
    if not (usable := job.prepare(dataset)):
        raise MissingError("The selection holds no frames. `a2d2 info` shows what there is.")
    if usable.view.undistort:
        _ = usable.rig
    with suppress(DataError, MissingError):
        _ = usable[0].size
    return usable


def _finish(plan: _Plan, ledger: Ledger, resumed: int, left_out: int) -> Report:
    frames = [frame for number in range(len(plan)) for frame in ledger.tasks[number].frames]
    written = sum(frame.written for frame in frames)
    output = Output(plan.root)
    try:
        others = plan.job.finish(plan.dataset, frames, output) if written else []
        output.commit()
    finally:
        output.discard()
    failed = {frame.key: frame.failed for frame in (*frames, *others) if frame.failed}
    skipped = [frame.skipped for frame in frames if frame.skipped]
    ledger.close(failed)
    report = Report(plan.root, written, resumed, left_out + len(skipped), failed)
    if failed:
        raise FramesFailedError(report)
    if not written:
        raise MissingError(f"No frame could be used. {skipped[0]}")
    return report


def _still_good(task: Task, plan: _Plan, ledger: Ledger) -> bool:
    all_written = all(frame.written for frame in task.frames)
    return all_written and ledger.is_whole(task) and task.stamp == plan.stamp(task.number)


def _settings(plan: _Plan) -> dict[str, Any]:
    dataset, view = plan.dataset, plan.dataset.view
    taxonomy = if_present(lambda: dataset.taxonomy)
    settings = {
        **plan.job.settings(),
        "undistort": view.undistort,
        "view": [{type(step).__name__.lower(): step._asdict()} for step in view.steps],
        "taxonomy": taxonomy and taxonomy.name,
        "classes": taxonomy and _digest([taxonomy.names, taxonomy.colors, view.lookup]),
        "calibration": if_present(lambda: _digest(RigEntry.of(dataset.rig))),
        "stored": dataset.source.stored_override,
        "source": _digest(sorted(str(Path(root).resolve()) for root in dataset.source.roots)),
        "selection": _digest(dataset.keys()),
    }
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str))
    return plain


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
