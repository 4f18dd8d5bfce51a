"""Reads a dataset in parallel for a result, where a job would write files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from devkit.dataset import Dataset, require_frames
from devkit.sample import Sample
from tasnir_a2d2.jobs.options import check
from tasnir_a2d2.jobs.workers import run_tasks, worker_count
from tasnir_a2d2.progress import progress_bar

R = TypeVar("R")
_FRAMES_PER_TASK = 8
_TASKS_WORTH_A_PROCESS = 3


@dataclass(frozen=True)
class _Batches(Generic[R]):
    read: Callable[[Sample], R]
    dataset: Dataset

    def __call__(self, first: int) -> list[tuple[int, R]]:
        samples = self.dataset[first : first + _FRAMES_PER_TASK]
        return [(place, self.read(sample)) for place, sample in enumerate(samples, first)]


def survey(
    title: str, read: Callable[[Sample], R], dataset: Dataset, workers: int | None
) -> Iterator[tuple[int, R]]:
    """Each frame's place in `dataset` with what `read` gave, in the order that they finish."""
    check({"workers": workers})
    require_frames(dataset)
    firsts = range(0, len(dataset), _FRAMES_PER_TASK)
    workers = worker_count(workers, len(firsts), worth=len(firsts) // _TASKS_WORTH_A_PROCESS)
    with progress_bar(title, len(dataset)) as advance:
        for results in run_tasks(_Batches(read, dataset), firsts, workers):
            yield from results
            advance(len(results))
