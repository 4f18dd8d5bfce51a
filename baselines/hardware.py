"""Which device to use, and in which precision it is fastest."""

import os

import torch

from baselines.recipes import Precision
from devkit.errors import RequestError, unknown

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | None = None) -> torch.device:
    """The named device; by default this process's GPU if there is one, else the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = name or ("cuda" if gpus else "cpu")
    if name == "cuda" and gpus:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name not in ("cpu", *gpus):
        raise RequestError(unknown("device", name, ["cpu", *gpus]))
    return torch.device(name)


def choose_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    """`auto` takes 16 bits only where the hardware computes in them: emulation is slower."""
    if precision == "auto":
        if device.type == "cuda":
            return (
                torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.half
            )
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    if precision not in _DTYPES:
        raise RequestError(unknown("precision", precision, ["auto", *_DTYPES]))
    if precision == "fp16" and device.type == "cpu":
        raise RequestError("fp16 is for GPUs. On a CPU, use auto, bf16 or fp32.")
    return _DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)
