"""Read in other processes, so that a GPU need not wait."""

import os
from collections.abc import Callable, Iterator
from multiprocessing import current_process
from typing import Any

import torch
from loky import cpu_count

from devkit.errors import Error, RequestError

_MOST_WORKERS = 16


def default_workers(device: torch.device) -> int:
    """None on a CPU, where the network needs every core; else this GPU's share of the cores."""
    if device.type == "cpu":
        return 0
    cores = int(cpu_count()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_MOST_WORKERS, max(1, cores - 1))


def read_ahead(
    read: Callable[[int], Any], numbers: range, device: torch.device, workers: int
) -> Iterator[Any]:
    """What `read` gives for each number, in order, with its arrays as tensors."""
    if workers < 0:
        raise RequestError(f"workers must be 0 or more, not {workers}.")
    if current_process().daemon:  # such a process may not start others
        workers = 0
    for item in torch.utils.data.DataLoader(
        _Items(read), None, sampler=numbers, num_workers=workers, pin_memory=device.type == "cuda"
    ):
        if isinstance(item, Error):
            raise item
        yield item


class _Items(torch.utils.data.Dataset[Any]):
    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = read

    def __getitem__(self, number: int) -> Any:
        """An error is returned: raised in a worker, it would arrive as a traceback."""
        try:
            return self._read(number)
        except Error as error:
            return error
