"""From a run on disk to a predictor."""

import hashlib
import sys
from functools import cached_property
from os import PathLike
from pathlib import Path
from textwrap import shorten
from typing import Any

import msgspec
import torch
from torch import Tensor

from baselines.card import Card
from baselines.checkpoint import checkpoint_file, read_checkpoint
from baselines.hardware import choose_device
from baselines.inference.predictor import Predictor
from baselines.models import BUILT_IN_MODELS, Network, build_network
from baselines.recipes.fields import Precision
from baselines.tensor_files import Tensors
from devkit.arrays import Array
from devkit.errors import DataError, RequestError, reading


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
        print(f"{loaded.file} is unfinished, at step {step:,} of {steps:,}.", file=sys.stderr)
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
