"""The backend that runs a checkpoint in PyTorch, and hands a long CPU job to ONNX Runtime."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from textwrap import shorten

import msgspec
import numpy as np
import torch
from typing_extensions import override

from baselines.card import Card
from baselines.checkpoint import read_checkpoint
from baselines.hardware import autocast, choose_device, choose_dtype, default_workers, read_ahead
from baselines.inference.backend import Backend, Logits
from baselines.inference.modules import PixelNetwork, prepared
from baselines.models import BUILT_IN_MODELS, Network, build_network
from baselines.models.layers import resize
from baselines.recipes import Precision
from devkit.arrays import Array, Floats32, UInt8s
from devkit.errors import DataError, RequestError
from devkit.formats.images import Size

_FRAMES_PER_WORKER = 8


def load_network(file: Path, trust: bool) -> tuple[Card, Network]:
    """Read a checkpoint, and build its network on the CPU.

    Args:
        file: The checkpoint.
        trust: Allow a plug-in model, whose code then runs.

    Returns:
        The card and the network.

    Raises:
        RequestError: The model is a plug-in that is not trusted.
        DataError: The checkpoint is damaged, or its weights do not fit the model.
    """
    card, tensors = read_checkpoint(file)
    recipe = msgspec.structs.replace(card.recipe, pretrained=False)  # nothing to download
    if recipe.model not in BUILT_IN_MODELS and not trust:
        raise RequestError(
            f"{file} holds the model {recipe.model!r} with the options {recipe.model_options}, "
            "and loading it runs that code. If you trust it, pass --trust-model."
        )
    network = build_network(recipe, len(card.taxonomy))
    try:
        network.model.load_state_dict(tensors)
    except RuntimeError as error:
        cause = shorten(str(error), 300)
        raise DataError(file, f"holds weights that do not fit {recipe.model}: {cause}") from None
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise DataError(file, "holds weights that are not finite. Train it again")
    return card, network.eval().to(memory_format=torch.channels_last)


class TorchBackend(Backend):
    """A network in PyTorch, on the device that its weights are on."""

    xp = torch

    def __init__(self, network: Network, card: Card, precision: Precision = "auto") -> None:
        self.device = next(network.parameters()).device
        built_in = card.recipe.model in BUILT_IN_MODELS
        if precision == "auto" and self.device.type == "cpu":
            precision = "fp32"  # only some CPUs have bfloat16, and it changes the scores
        self.dtype = choose_dtype(self.device, precision)
        self.network = prepared(network, self.dtype) if built_in else network
        self._module = PixelNetwork(self.network, card)

    @override
    @torch.no_grad()
    def logits(self, pixels: Array) -> Logits:
        # A GPU is sent the integer pixels, which take a quarter of the bytes.
        levels = torch.tensor(np.ascontiguousarray(pixels), device=self.device).float()
        if pixels.dtype == np.uint16:
            levels /= 257
        with autocast(self.device, self.dtype):
            return self._module(levels[None])[0]

    @override
    def resized(self, logits: Logits, size: Size) -> Logits:
        return resize(logits[None], size[::-1])[0]

    @override
    def as_numpy(self, logits: Logits) -> Floats32:
        return np.asarray(logits.contiguous().cpu().numpy())

    @override
    def best_class(self, logits: Logits) -> UInt8s:
        if logits.is_cpu:  # NumPy's arg-max is vectorised over the channels, if they are last
            return np.asarray(logits.permute(1, 2, 0).numpy().argmax(2), np.uint8)
        return np.asarray(logits.argmax(0).byte().cpu().numpy())

    @override
    def read_ahead(
        self, read: Callable[[int], tuple[Array, ...]], count: int, workers: int | None
    ) -> Iterator[tuple[Array, ...]]:
        if workers is None:
            workers = min(default_workers(self.device), count // _FRAMES_PER_WORKER)
        for tensors in read_ahead(read, range(count), self.device, workers):
            yield tuple(tensor.numpy() for tensor in tensors)


class CheckpointBackend(TorchBackend):
    """A network that was loaded from a file, and whose weights therefore no longer change.

    ONNX Runtime is faster on a CPU, but the export takes many seconds. So a built-in network starts
    in PyTorch, and is exported once it has done about as much work as the export is. The work is
    counted and not timed, so that a job gives the same labels each time. A resumed job switches at
    another frame, which changes the logits only by rounding.
    """

    WORK_BEFORE_EXPORT = 5e14
    """In pixels times weights. It is 22 frames of 1200x480 for DeepLabV3+ on ResNet-50."""

    def __init__(self, file: Path, device: str | None, precision: Precision, trust: bool) -> None:
        place = choose_device(device)
        self.card, network = load_network(file, trust)
        built_in = self.card.recipe.model in BUILT_IN_MODELS
        if precision == "auto" and place.type == "cuda" and built_in:
            precision = "fp16"  # it is as fast as bfloat16, whose rounding lowers the scores
        super().__init__(network.to(place), self.card, precision)
        self._file = file
        self._weights = sum(parameter.numel() for parameter in network.parameters())
        self._work = 0
        may_export = built_in and place.type == "cpu" and self.dtype == torch.float32
        self._final: Backend | None = None if may_export else self

    @override
    def logits(self, pixels: Array) -> Logits:
        logits = super().logits(pixels)
        self._work += pixels[..., 0].size * self._weights
        if self.dtype == torch.float16 and not logits.sum().isfinite():
            raise RequestError(f"{self._file} overflows in fp16. Use --precision bf16 or fp32.")
        return logits

    @override
    def for_next_frame(self) -> Backend:
        if self._final is None and self._work >= self.WORK_BEFORE_EXPORT:
            from baselines.inference.export import export_graph
            from baselines.inference.onnx_backend import OnnxBackend

            self._final = self
            with suppress(RequestError):  # a few of timm's backbones cannot be exported
                model = export_graph(self.network, self.card).SerializeToString()
                self._final = OnnxBackend(model, threads=torch.get_num_threads())
        return self._final or self
