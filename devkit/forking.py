"""Use Polars safely in a forked process, such as a DataLoader's worker.

A fork copies Polars' thread pool without its threads, so the child's first query would hang.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

R = TypeVar("R")
_RUN_PICKLED = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
work, answers, sys.stdout = pickle.load(sys.stdin.buffer), sys.stdout.buffer, sys.stderr
try:
    pickle.dump((work(), None), answers)
except Exception as error:
    pickle.dump((None, error), answers)
"""
_forks_with_polars: list[bool] = []

with suppress(AttributeError):  # Windows cannot fork
    os.register_at_fork(after_in_child=lambda: _forks_with_polars.append("polars" in sys.modules))


def polars_would_hang() -> bool:
    """Tell whether this process was forked from one that had loaded Polars."""
    return any(_forks_with_polars)


def run_with_polars(work: Callable[[], R]) -> R:
    """Call a picklable function, in a new interpreter if Polars would hang in this one."""
    if not polars_would_hang():
        return work()
    # A DataLoader's worker may not use `multiprocessing`.
    request = pickle.dumps(sys.path) + pickle.dumps(work)
    answer = subprocess.check_output([sys.executable, "-P", "-c", _RUN_PICKLED], input=request)
    outcome: tuple[R, Any] = pickle.loads(answer)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
