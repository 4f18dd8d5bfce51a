"""Reads a dataset in parallel for a result, where a job would write files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from devkit.dataset import Dataset, require_frames
from devkit.errors import RequestError
from devkit.sample import Sample
from tasnir_a2d2.jobs.workers import cpu_count, run_tasks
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
    if workers is not None and workers < 1:
        raise RequestError("workers must be 1 or more.")
    require_frames(dataset)
    firsts = range(0, len(dataset), _FRAMES_PER_TASK)
    if workers is None:
        workers = min(cpu_count(), worth) if (worth := len(firsts) // _TASKS_WORTH_A_PROCESS) else 1
    with progress_bar(title, len(dataset)) as advance:
        for results in run_tasks(_Batches(read, dataset), firsts, min(workers, len(firsts))):
            yield from results
            advance(len(results))
