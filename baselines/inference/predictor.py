"""From a sample to logits and labels.

From a run on disk to a predictor.
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from textwrap import shorten
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from baselines.card import Card
from baselines.checkpoint import Tensors, checkpoint_file, read_checkpoint
from baselines.hardware import autocast, choose_device, choose_dtype
from baselines.inference.fuse import fused
from baselines.models import BUILT_IN_MODELS, Network, build_network
from baselines.models.layers import resize
from baselines.recipes import Precision
from baselines.torch_dataset import default_workers, normalised_on, read_ahead, read_pixels
from devkit.arrays import Array, Floats32, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.errors import DataError, RequestError, reading
from devkit.reporting import warn

MAX_INPUT_PIXELS = 25_000_000  # A2D2: 2.3 million
_FRAMES_WORTH_A_WORKER = 8


class Predictor:
    """A trained network. Whatever size it runs at, its results are in the sample's own pixels."""

    def __init__(self, network: Network, card: Card, precision: Precision = "auto") -> None:
        self.card = card
        self.device = next(network.parameters()).device
        self.dtype = choose_dtype(self.device, precision)
        built_in = card.recipe.model in BUILT_IN_MODELS
        self.network = fused(network, self.dtype) if built_in else network.eval()
        self._autocast_to = torch.float32 if built_in else self.dtype

    @property
    def taxonomy(self) -> Taxonomy:
        return self.card.taxonomy

    def logits(self, sample: Sample) -> Floats32:
        """(K, H, W), by the ids of `taxonomy`."""
        return self._of_sample(sample).contiguous().cpu().numpy()

    def probabilities(self, sample: Sample) -> Floats32:
        """(K, H, W), the softmax of the logits."""
        return self._of_sample(sample).contiguous().softmax(0).cpu().numpy()

    def labels(self, sample: Sample) -> UInt8s:
        """(H, W) ids of `taxonomy`."""
        return _best_class(self._of_sample(sample))

    def labels_of(self, pixels: Array) -> UInt8s:
        """(H, W) ids for (H, W, 3) RGB of 8 or 16 bits, with NIR as a fourth channel if needed."""
        channels = self.card.recipe.in_channels
        if pixels.shape[2:] != (channels,) or pixels.dtype not in (np.uint8, np.uint16):
            raise RequestError(
                f"The network takes (H, W, {channels}) uint8 or uint16, "
                f"not {pixels.shape} {pixels.dtype}."
            )
        return _best_class(self._of_pixels(pixels)[0])

    def pairs(self, frames: Dataset, workers: int | None = None) -> Iterator[tuple[UInt8s, UInt8s]]:
        """Each frame's own label and its `labels`. `workers` read ahead, by default for a GPU."""
        if workers is None:
            workers = min(default_workers(self.device), len(frames) // _FRAMES_WORTH_A_WORKER)
        read = partial(_input_and_label, self.card, frames)
        for pixels, label in read_ahead(read, range(len(frames)), self.device, workers):
            logits = resize(self._of_pixels(pixels.numpy()), label.shape)[0]
            yield label.numpy(), _best_class(logits)

    def _of_sample(self, sample: Sample) -> Tensor:
        return resize(self._of_pixels(_input(self.card, sample)), sample.size[::-1])[0]

    @torch.no_grad()
    def _of_pixels(self, pixels: Array) -> Tensor:
        if (count := pixels[..., 0].size) > MAX_INPUT_PIXELS:
            raise RequestError(
                f"The image has {count:,} pixels, and a network takes {MAX_INPUT_PIXELS:,}. "
                "Shrink it with --size."
            )
        with autocast(self.device, self._autocast_to):
            logits: Tensor = self.network(normalised_on(self.device, pixels)[None])[0]
        return logits[:, : len(self.taxonomy)]  # background, if it was learnt, is no class


def _input(card: Card, sample: Sample) -> Array:
    width, height = card.geometry.input_size(sample)
    return read_pixels(sample.resized(width=width, height=height), card.recipe.nir)


def _input_and_label(card: Card, frames: Dataset, index: int) -> tuple[Array, UInt8s]:
    return _input(card, frames[index]), frames[index].label()


def _best_class(logits: Tensor) -> UInt8s:
    if logits.is_cpu:  # NumPy's arg-max is vectorised along the channels, which lie last
        return np.asarray(logits.permute(1, 2, 0).numpy().argmax(2), np.uint8)
    return logits.argmax(0).byte().cpu().numpy()


class Run(Predictor):
    """A predictor that came from a checkpoint, and goes to other processes by its path."""

    def __init__(self, file: Path, device: str | None, precision: Precision, trust: bool) -> None:
        self.file = file
        self._arguments = file, device, precision, trust
        card, tensors = read_checkpoint(file)
        place = choose_device(device)
        if precision == "auto" and place.type == "cuda" and card.recipe.model in BUILT_IN_MODELS:
            precision = "fp16"  # as fast as bfloat16, which lowers scores by its coarser steps
        super().__init__(_network(file, card, tensors, trust).to(place), card, precision)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @cached_property
    def digest(self) -> str:
        """Changes when the checkpoint does."""
        with reading(self.file), self.file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:16]

    def _of_pixels(self, pixels: Array) -> Tensor:
        logits = super()._of_pixels(pixels)
        if self.dtype == torch.float16 and not logits.sum().isfinite():
            raise RequestError(f"{self.file} overflows in fp16. Use --precision bf16 or fp32.")
        return logits


RunLike = Run | str | PathLike[str]


def load_run(
    run: RunLike,
    *,
    device: str | None = None,
    precision: Precision = "auto",
    trust_model: bool = False,
) -> Run:
    """The network in a run's folder or a checkpoint file. One that is loaded stays as it is.

    A model that is not built in is code that the file names, which runs only with `trust_model`.
    """
    if isinstance(run, Run):
        return run
    loaded = Run(checkpoint_file(run), device, precision, trust_model)
    if (step := loaded.card.step) < (steps := loaded.card.recipe.steps):
        warn(f"{loaded.file} is unfinished, at step {step:,} of {steps:,}.")
    return loaded


def _network(file: Path, card: Card, tensors: Tensors, trust: bool) -> Network:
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
    return network.to(memory_format=torch.channels_last)
