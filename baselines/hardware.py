"""The device and precision that a network runs with, and the processes that load its data."""

import os
from collections.abc import Callable, Iterator
from multiprocessing import current_process
from typing import Any

import torch
from loky import cpu_count

from baselines.recipes import Precision
from devkit.errors import Error, RequestError, unknown

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_WORKERS = 16


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device. The default is this process's GPU if there is one, else the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = name or ("cuda" if gpus else "cpu")
    if name == "cuda" and gpus:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name not in ("cpu", *gpus):
        raise RequestError(unknown("device", name, ["cpu", *gpus]))
    return torch.device(name)


def choose_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    """Return the type to compute in. `auto` takes 16 bits only if the hardware supports them."""
    if precision == "auto":  # emulated 16-bit arithmetic is slower than fp32
        if device.type == "cuda":
            has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
            return torch.bfloat16 if has_bf16 else torch.float16
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    if precision not in _DTYPES:
        raise RequestError(unknown("precision", precision, ["auto", *_DTYPES]))
    if precision == "fp16" and device.type == "cpu":
        raise RequestError("fp16 is for GPUs. On a CPU, use auto, bf16 or fp32.")
    return _DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context for mixed precision in `dtype`, which does nothing for float32."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


def default_workers(device: torch.device) -> int:
    """Return the number of loader processes: a GPU's share of the cores, and 0 for a CPU."""
    if device.type == "cpu":  # the network needs every core
        return 0
    cores = int(cpu_count()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_MAX_WORKERS, max(1, cores - 1))


def read_ahead(
    read: Callable[[int], Any], numbers: range, device: torch.device, workers: int
) -> Iterator[Any]:
    """Yield `read(number)` for each number in order. Workers read ahead; arrays become tensors."""
    if workers < 0:
        raise RequestError(f"workers must be 0 or more, not {workers}.")
    if current_process().daemon:  # a daemon process may not start others
        workers = 0
    for item in torch.utils.data.DataLoader(
        _Reads(read), None, sampler=numbers, num_workers=workers, pin_memory=device.type == "cuda"
    ):
        if isinstance(item, Error):
            raise item
        yield item


class _Reads(torch.utils.data.Dataset[Any]):
    """An adapter that lets a `DataLoader` call a function for each number."""

    def __init__(self, read: Callable[[int], Any]) -> None:
        self._read = read

    def __getitem__(self, number: int) -> Any:
        """Return the item or its error. Raised in a worker, the error would become a traceback."""
        try:
            return self._read(number)
        except Error as error:
            return error
