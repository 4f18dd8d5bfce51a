"""Parallel execution of tasks, in processes on this machine or on a Dask cluster.

Jobs use `run_tasks` and `run_on_cluster`. `map_frames` serves code that computes a result for each
frame and writes no files. Workers should be processes, also on a cluster, since decoding holds
Python's global interpreter lock.
"""

import os
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from contextlib import contextmanager
from functools import partial
from itertools import islice
from multiprocessing import current_process
from typing import TYPE_CHECKING, Any, TypeVar

from devkit.errors import Error, RequestError, needs_extra
from devkit.reporting import progress_bar

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset
    from devkit.core.sample import Sample

T = TypeVar("T")
R = TypeVar("R")
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
_TASKS_IN_FLIGHT = 2048  # enough for a thousand cores, and few enough for the scheduler
_RESUME = "Run the same command again to resume."
FRAMES_PER_TASK = 8
_MIN_TASKS_PER_WORKER = 3

_work: Callable[[Any], Any]  # the function that this worker process runs
_this_thread = threading.local()  # holds that function in a thread of a Dask worker


def worker_count(requested: int | None, tasks: int, useful: int) -> int:
    """Choose the number of processes. The default is one for each core, but at most `useful`."""
    if current_process().daemon:  # such as a DataLoader's worker, which may not start processes
        return 1
    if requested is None and useful > 1:
        from loky import cpu_count  # it respects the limits of a container or of Slurm

        requested = min(int(cpu_count()), useful)
    return max(1, min(requested or 1, tasks))


def run_tasks(work: Callable[[T], R], tasks: Iterable[T], workers: int) -> Iterator[R]:
    """Yield `work(task)` for each task as it finishes. Each process receives `work` only once."""
    if workers == 1:
        yield from map(work, tasks)
        return
    try:
        with process_pool(work, workers) as submit:
            yield from _submit_gradually(submit, tasks, 4 * workers)
    except BrokenExecutor as error:
        raise Error(
            "A worker died, perhaps for lack of memory. Run the command again with fewer --workers."
        ) from error


@contextmanager
def process_pool(work: Callable[[T], R], workers: int) -> Iterator[Callable[[T], Future[R]]]:
    """Start processes that each receive `work` once, and yield the function that submits a task."""
    # Unlike the standard pools, loky neither forks threads nor runs the user's script again.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        workers, initializer=_start_worker, initargs=(work, os.getpid()), env=_ONE_THREAD
    )
    try:
        yield partial(pool.submit, _call)
    finally:
        pool.shutdown(kill_workers=True)


def _submit_gradually(
    submit: Callable[[T], Future[R]], tasks: Iterable[T], limit: int
) -> Iterator[R]:
    """Submit tasks and yield their results, with at most `limit` of them pending at a time."""
    waiting = iter(tasks)
    running: set[Future[R]] = set()
    while running := running | set(map(submit, islice(waiting, limit - len(running)))):
        done, running = wait(running, return_when=FIRST_COMPLETED)
        yield from (future.result() for future in done)


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _call(task: object) -> Any:
    return _work(task)


def _exit_with_parent(parent: int) -> None:
    """End this worker when its parent is gone, since a killed parent cannot stop it."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def run_on_cluster(work: Callable[[T], R], tasks: Iterable[T], address: str) -> Iterator[R]:
    """Yield `work(task)` for each task as Dask finishes it. A dead worker's tasks are repeated."""
    with needs_extra("cluster"):
        from distributed import KilledWorker

    with _connect(address) as client:
        # As a task's result, `work` reaches each worker once, and is rebuilt if it is lost.
        pickled = client.submit(bytes, pickle.dumps(work), pure=False)
        submit = partial(
            client.get_executor(pure=False).submit, _call_on_cluster, uuid.uuid4().hex, pickled
        )
        try:
            yield from _submit_gradually(submit, tasks, _TASKS_IN_FLIGHT)
        except KilledWorker as error:
            cause = "Several workers died on one task, perhaps for lack of memory."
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
        raise RequestError(
            f"{address!r} is not an address like tcp://HOST:8786: {error}"
        ) from error
    except OSError as error:
        raise Error(f"No Dask scheduler answers at {address}: {error}") from error


def _call_on_cluster(run: str, pickled: bytes, task: object) -> Any:
    """Run a task with this thread's own copy of the work, since a source's caches have no lock."""
    if getattr(_this_thread, "run", None) != run:
        _this_thread.work, _this_thread.run = pickle.loads(pickled), run
    return _this_thread.work(task)


def require_workers(workers: int | None) -> None:
    """Raise `RequestError` if the number of processes is less than 1."""
    if workers is not None and workers < 1:
        raise RequestError("workers must be 1 or more.")


def map_tasks(
    work: Callable[[T], R], tasks: Sequence[T], workers: int | None, scheduler: str | None = None
) -> Iterator[R]:
    """Apply a function to tasks of a few frames each, on this machine or on a cluster.

    Args:
        work: The function. It must be picklable.
        tasks: Its arguments.
        workers: The number of processes, or None for up to one for each core.
        scheduler: The address of a Dask scheduler, whose workers are used instead.

    Returns:
        The results, in the order of completion.
    """
    require_workers(workers)
    if scheduler is not None:
        return run_on_cluster(work, tasks, scheduler)
    useful = len(tasks) // _MIN_TASKS_PER_WORKER
    return run_tasks(work, tasks, worker_count(workers, len(tasks), useful))


def map_frames(
    title: str,
    read: "Callable[[Sample], R]",
    dataset: "Dataset",
    workers: int | None,
    scheduler: str | None = None,
) -> Iterator[tuple[int, R]]:
    """Apply a function to every frame in parallel, with a progress bar.

    Args:
        title: The text before the progress bar.
        read: The function. It must be picklable.
        dataset: The frames.
        workers: The number of processes, or None for up to one for each core.
        scheduler: The address of a Dask scheduler, whose workers are used instead.

    Yields:
        A frame's position in `dataset` and the function's result, in the order of completion.
    """
    firsts = range(0, len(dataset), FRAMES_PER_TASK)
    finished = map_tasks(partial(_read_frames, read, dataset), firsts, workers, scheduler)
    with progress_bar(title, len(dataset)) as advance:
        for results in finished:
            yield from results
            advance(len(results))


def _read_frames(
    read: "Callable[[Sample], R]", dataset: "Dataset", first: int
) -> list[tuple[int, R]]:
    """Apply `read` to the frames of one task, and return each result with the frame's position."""
    return list(enumerate(map(read, dataset[first : first + FRAMES_PER_TASK]), first))
