"""Tasks on this machine.

Tasks on a Dask cluster.

Reads a dataset in parallel for a result, where a job would write files.
"""

import os
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing import current_process
from typing import Any, Generic, TypeVar

from devkit.core.dataset import Dataset, require_frames
from devkit.core.sample import Sample
from devkit.errors import Error, RequestError, needs_extra
from devkit.reporting import progress_bar
from tasnir_a2d2.jobs.job import check

T = TypeVar("T")
R = TypeVar("R")
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
_work: Callable[[Any], Any]


def cpu_count() -> int:
    """The cores that this process may use, under a container's or Slurm's limits too."""
    from loky import cpu_count as usable

    return int(usable())


def worker_count(asked: int | None, tasks: int, worth: int) -> int:
    """Unless `asked`, one for each core, or as many as the work is `worth` starting."""
    if current_process().daemon:  # a DataLoader's worker, for one, may not start processes
        return 1
    if asked is None:
        asked = min(cpu_count(), worth) if worth > 1 else 1
    return max(1, min(asked, tasks))


def run_tasks(work: Callable[[T], R], tasks: Iterable[T], workers: int) -> Iterator[R]:
    """The results as they come. `work` is sent to each process once."""
    if workers == 1:
        yield from map(work, tasks)
        return
    # Unlike the standard pools, loky neither forks threads nor runs the user's script again.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        workers, initializer=_start, initargs=(work, os.getpid()), env=_ONE_THREAD
    )
    try:
        yield from few_at_a_time(lambda task: pool.submit(_call, task), tasks, 4 * workers)
    except BrokenExecutor as error:
        raise Error(
            "A worker died, perhaps for lack of memory. Run the command again with fewer --workers."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def few_at_a_time(submit: Callable[[T], Future[R]], tasks: Iterable[T], most: int) -> Iterator[R]:
    """Keep an executor busy without holding a future for every task."""
    waiting = iter(tasks)
    running: set[Future[R]] = set()
    while running := running | set(map(submit, islice(waiting, most - len(running)))):
        done, running = wait(running, return_when=FIRST_COMPLETED)
        yield from (future.result() for future in done)


def _start(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _call(task: object) -> Any:
    return _work(task)


def _exit_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


_TASKS_IN_FLIGHT = 2048  # enough for a thousand cores, and no burden on the scheduler
_RESUME = "Run the same command again to resume."
_this_thread = threading.local()


def run_on_cluster(work: Callable[[T], R], tasks: Iterable[T], address: str) -> Iterator[R]:
    """The results as they come. Dask repeats the tasks of a worker that dies."""
    with needs_extra("cluster"):
        from distributed import KilledWorker

    with _connect(address) as client:
        # As a task's result, `work` reaches each worker once, and is made anew if it is lost.
        pickled = client.submit(bytes, pickle.dumps(work), pure=False)
        submit = partial(
            client.get_executor(pure=False).submit, _call_on_cluster, uuid.uuid4().hex, pickled
        )
        try:
            yield from few_at_a_time(submit, tasks, _TASKS_IN_FLIGHT)
        except KilledWorker as error:
            cause = "A task ended several workers, perhaps for lack of memory."
            raise Error(f"{cause} {_RESUME}") from error
        except (CancelledError, OSError) as error:
            raise Error(f"The scheduler at {address} was lost. {_RESUME}") from error
        except ImportError as error:
            raise Error(f"The workers need the same release of tasnir-a2d2: {error}") from error


def _connect(address: str) -> Any:
    from distributed import Client

    if not address.strip():  # such as an unset shell variable
        raise RequestError("The scheduler's address is empty. It looks like tcp://HOST:8786.")
    try:
        return Client(address.strip(), set_as_default=False)  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise RequestError(f"{address!r} is no address like tcp://HOST:8786: {error}") from error
    except OSError as error:
        raise Error(f"No Dask scheduler answers at {address}: {error}") from error


def _call_on_cluster(run: str, pickled: bytes, task: object) -> Any:
    """Each thread has a copy of its own, since a source's caches are not locked."""
    if getattr(_this_thread, "run", None) != run:
        _this_thread.work, _this_thread.run = pickle.loads(pickled), run
    return _this_thread.work(task)


_FRAMES_PER_TASK = 8
_TASKS_WORTH_A_PROCESS = 3


@dataclass(frozen=True)
class _FrameBatches(Generic[R]):
    read: Callable[[Sample], R]
    dataset: Dataset

    def __call__(self, first: int) -> list[tuple[int, R]]:
        samples = self.dataset[first : first + _FRAMES_PER_TASK]
        return [(place, self.read(sample)) for place, sample in enumerate(samples, first)]


def map_frames(
    title: str, read: Callable[[Sample], R], dataset: Dataset, workers: int | None
) -> Iterator[tuple[int, R]]:
    """Each frame's place in `dataset` with what `read` gave, in the order that they finish."""
    check({"workers": workers})
    require_frames(dataset)
    firsts = range(0, len(dataset), _FRAMES_PER_TASK)
    workers = worker_count(workers, len(firsts), worth=len(firsts) // _TASKS_WORTH_A_PROCESS)
    with progress_bar(title, len(dataset)) as advance:
        for results in run_tasks(_FrameBatches(read, dataset), firsts, workers):
            yield from results
            advance(len(results))
