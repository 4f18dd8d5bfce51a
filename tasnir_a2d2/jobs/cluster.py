"""Tasks on a Dask cluster."""

import pickle
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, TypeVar

from devkit.errors import Error, RequestError, needs_extra
from tasnir_a2d2.jobs.workers import few_at_a_time

T = TypeVar("T")
R = TypeVar("R")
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
        submit = partial(client.get_executor(pure=False).submit, _call, uuid.uuid4().hex, pickled)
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


def _call(run: str, pickled: bytes, task: object) -> Any:
    """Each thread has a copy of its own, since a source's caches are not locked."""
    if getattr(_this_thread, "run", None) != run:
        _this_thread.work, _this_thread.run = pickle.loads(pickled), run
    return _this_thread.work(task)
