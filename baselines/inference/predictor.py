"""Load a trained network, and predict logits and labels for samples."""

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
from baselines.hardware import autocast, choose_device, choose_dtype, default_workers, read_ahead
from baselines.inference.fuse import fused
from baselines.models import BUILT_IN_MODELS, Network, build_network
from baselines.models.layers import resize
from baselines.recipes import Precision
from baselines.torch_dataset import normalised_on, read_pixels
from devkit.arrays import Array, Floats32, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.errors import DataError, RequestError, reading
from devkit.reporting import warn

_MAX_INPUT_PIXELS = 25_000_000  # an A2D2 image has 2.3 million
_FRAMES_PER_WORKER = 8


class Predictor:
    """A trained network. It runs at its training scale, and answers in the sample's own pixels."""

    def __init__(self, network: Network, card: Card, precision: Precision = "auto") -> None:
        self.card = card
        self.device = next(network.parameters()).device
        self.dtype = choose_dtype(self.device, precision)
        built_in = card.recipe.model in BUILT_IN_MODELS
        self.network = fused(network, self.dtype) if built_in else network.eval()
        self._autocast_to = torch.float32 if built_in else self.dtype

    @property
    def taxonomy(self) -> Taxonomy:
        """The classes that the network predicts."""
        return self.card.taxonomy

    def logits(self, sample: Sample) -> Floats32:
        """Predict the logits of a frame.

        Args:
            sample: The frame. It needs an image, and NIR if the network was trained with it.

        Returns:
            (K, H, W) logits in the sample's pixels, by the class ids of `taxonomy`.

        Raises:
            MissingError: The frame lacks an input of the network.
            RequestError: The frame is too large or overflows in fp16, or it is distorted but the
                network was trained on undistorted frames.
        """
        return self._sample_logits(sample).contiguous().cpu().numpy()

    def probabilities(self, sample: Sample) -> Floats32:
        """Predict the class probabilities of a frame.

        Args:
            sample: The frame. It needs an image, and NIR if the network was trained with it.

        Returns:
            The (K, H, W) softmax of `logits`.

        Raises:
            MissingError: The frame lacks an input of the network.
            RequestError: The frame is too large or overflows in fp16, or it is distorted but the
                network was trained on undistorted frames.
        """
        return self._sample_logits(sample).contiguous().softmax(0).cpu().numpy()

    def labels(self, sample: Sample) -> UInt8s:
        """Predict the most probable class of each pixel of a frame.

        Args:
            sample: The frame. It needs an image, and NIR if the network was trained with it.

        Returns:
            (H, W) class ids of `taxonomy`, in the sample's pixels.

        Raises:
            MissingError: The frame lacks an input of the network.
            RequestError: The frame is too large or overflows in fp16, or it is distorted but the
                network was trained on undistorted frames.
        """
        return _best_class(self._sample_logits(sample))

    def labels_of(self, pixels: Array) -> UInt8s:
        """Predict the most probable class of each pixel of an array, without resizing it.

        Args:
            pixels: (H, W, 3) RGB as uint8 or uint16, or (H, W, 4) if the network takes NIR.

        Returns:
            (H, W) class ids of `taxonomy`.

        Raises:
            RequestError: The array has a wrong shape or type, or is too large.
        """
        channels = self.card.recipe.in_channels
        if pixels.shape[2:] != (channels,) or pixels.dtype not in (np.uint8, np.uint16):
            raise RequestError(
                f"The network takes (H, W, {channels}) uint8 or uint16, "
                f"not {pixels.shape} {pixels.dtype}."
            )
        return _best_class(self._pixel_logits(pixels)[0])

    def pairs(self, frames: Dataset, workers: int | None = None) -> Iterator[tuple[UInt8s, UInt8s]]:
        """Predict many labelled frames, for scoring.

        Args:
            frames: The frames, each of which needs a label.
            workers: The number of processes that read ahead. By default only a GPU has any.

        Yields:
            The (H, W) true label and the (H, W) predicted class ids of each frame, in order.

        Raises:
            MissingError: A frame lacks its label or an input of the network.
        """
        if workers is None:
            workers = min(default_workers(self.device), len(frames) // _FRAMES_PER_WORKER)
        read = partial(_read_input_and_label, self.card, frames)
        for pixels, label in read_ahead(read, range(len(frames)), self.device, workers):
            logits = resize(self._pixel_logits(pixels.numpy()), label.shape)[0]
            yield label.numpy(), _best_class(logits)

    def _sample_logits(self, sample: Sample) -> Tensor:
        return resize(self._pixel_logits(_read_input(self.card, sample)), sample.size[::-1])[0]

    @torch.no_grad()
    def _pixel_logits(self, pixels: Array) -> Tensor:
        if (count := pixels[..., 0].size) > _MAX_INPUT_PIXELS:
            raise RequestError(
                f"The image has {count:,} pixels, but a network takes at most "
                f"{_MAX_INPUT_PIXELS:,}. Shrink it with --size."
            )
        with autocast(self.device, self._autocast_to):
            logits: Tensor = self.network(normalised_on(self.device, pixels)[None])[0]
        return logits[:, : len(self.taxonomy)]  # a learnt background is not a class


def _read_input(card: Card, sample: Sample) -> Array:
    """Read a frame's (H, W, C) pixels at the scale that the network was trained at."""
    width, height = card.geometry.input_size(sample)
    return read_pixels(sample.resized(width=width, height=height), card.recipe.nir)


def _read_input_and_label(card: Card, frames: Dataset, index: int) -> tuple[Array, UInt8s]:
    return _read_input(card, frames[index]), frames[index].label()


def _best_class(logits: Tensor) -> UInt8s:
    if logits.is_cpu:  # NumPy's arg-max is vectorised over the channels, which are last in memory
        return np.asarray(logits.permute(1, 2, 0).numpy().argmax(2), np.uint8)
    return logits.argmax(0).byte().cpu().numpy()


class Run(Predictor):
    """A trained network that `load_run` read from a checkpoint.

    It runs at the scale that it was trained at, and its results are in the sample's own pixels.
    It is pickled as its path, so other processes load the file again.

    Attributes:
        file: The path of the checkpoint.
        card: The recipe, the classes and the training frames.
        network: The PyTorch module, prepared for inference.
        device: The device that the network runs on.
        dtype: The floating-point type that the network computes in.
    """

    def __init__(self, file: Path, device: str | None, precision: Precision, trust: bool) -> None:
        self.file = file
        self._arguments = file, device, precision, trust
        card, tensors = read_checkpoint(file)
        place = choose_device(device)
        if precision == "auto" and place.type == "cuda" and card.recipe.model in BUILT_IN_MODELS:
            precision = "fp16"  # it is as fast as bfloat16, whose rounding lowers the scores
        super().__init__(_load_network(file, card, tensors, trust).to(place), card, precision)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @cached_property
    def digest(self) -> str:
        """The first 16 hexadecimal digits of the checkpoint file's SHA-256."""
        with reading(self.file), self.file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:16]

    def _pixel_logits(self, pixels: Array) -> Tensor:
        logits = super()._pixel_logits(pixels)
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
    """Load a trained network for inference.

    Args:
        run: A run's folder, a checkpoint file or the result of `train`. A `Run` is returned as it
            is, and the other arguments are then not used.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for 16 bits if the hardware supports them.
        trust_model: Allow a plug-in model, whose checkpoint names code that loading runs.

    Returns:
        The loaded network. An unfinished run is loaded with a warning.

    Raises:
        RequestError: The file, the device or the precision does not exist, or the model is a
            plug-in that is not trusted.
        DataError: The checkpoint is damaged, or its weights do not fit the model.
    """
    if isinstance(run, Run):
        return run
    loaded = Run(checkpoint_file(run), device, precision, trust_model)
    if (step := loaded.card.step) < (steps := loaded.card.recipe.steps):
        warn(f"{loaded.file} is unfinished, at step {step:,} of {steps:,}.")
    return loaded


def _load_network(file: Path, card: Card, tensors: Tensors, trust: bool) -> Network:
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
