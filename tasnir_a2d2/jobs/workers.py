"""Tasks on this machine."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from itertools import islice
from multiprocessing import current_process
from typing import Any, TypeVar

from devkit.errors import Error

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
