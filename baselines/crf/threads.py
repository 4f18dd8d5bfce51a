"""Threads that live for one call.

Numba's own pool outlives calls, and then either breaks in a forked child or, when two threads use
it at once, ends the process.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from numba import config

MAX_THREADS = 8  # beyond this, memory is the limit
BAND_ROWS = 64
MIN_SHARE = 100_000  # floats; less is done sooner than a thread wakes


def split(count: int, parts: int) -> list[tuple[int, int]]:
    """(start, stop) of `parts` nearly equal ranges."""
    return list(pairwise(count * part // parts for part in range(parts + 1)))


def row_bands(height: int) -> list[tuple[int, int]]:
    """An even number of bands. They fix the order of sums, so the thread count has no say."""
    return split(height, 2 * (height // (2 * BAND_ROWS) + 1) if height > BAND_ROWS else 1)


class Threads(ThreadPoolExecutor):
    """As many threads as the process has cores, or as NUMBA_NUM_THREADS says."""

    def __init__(self) -> None:
        self.count: int = min(config.NUMBA_NUM_THREADS, MAX_THREADS)
        super().__init__(self.count)

    def share(self, task: Callable[..., None], rows: int, width: int, *args: object) -> None:
        """Run `task(*args, start, stop)` over independent rows of `width` floats."""
        own, *others = split(rows, min(self.count, rows * width // MIN_SHARE + 1))
        pending = [self.submit(task, *args, *part) for part in others]
        task(*args, *own)
        for future in pending:
            future.result()
