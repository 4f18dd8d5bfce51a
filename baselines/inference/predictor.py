"""Load a trained network, and predict logits and labels for samples.

This module needs no torch. A checkpoint loads PyTorch, and an ONNX file loads ONNX Runtime.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

import numpy as np

from baselines.card import Card
from baselines.checkpoint import ONNX_SUFFIX, checkpoint_file, file_digest
from baselines.inference.backend import Backend, Logits
from baselines.inference.passes import Passes
from baselines.pixels import read_pixels
from baselines.recipes import Precision
from devkit.arrays import Array, Floats32, UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.errors import RequestError, needs_extra
from devkit.formats.images import Size
from devkit.reporting import warn

if TYPE_CHECKING:
    from baselines.models import Network


class NetworkOptions(TypedDict, total=False):
    """The keywords of `load_run`, which `evaluate`, `predict` and `benchmark` pass on to it."""

    device: str | None
    precision: Precision
    trust_model: bool
    window: Size | None
    flip: bool
    scales: Sequence[float] | None


def pop_network_options(options: Any) -> NetworkOptions:
    """Remove the keywords of `load_run` from a dict of keywords, and return them."""
    names = NetworkOptions.__optional_keys__ & options.keys()
    return cast(NetworkOptions, {name: options.pop(name) for name in names})


class Predictor:
    """A trained network. It runs at its training scale, and answers in the sample's own pixels."""

    def __init__(
        self,
        network: "Network | Backend",
        card: Card,
        precision: Precision = "auto",
        passes: Passes | None = None,
    ) -> None:
        if not isinstance(network, Backend):
            from baselines.inference.torch_backend import TorchBackend

            network = TorchBackend(network, card, precision)
        self.card, self._backend = card, network
        self.network, self.device, self.dtype = network.network, network.device, network.dtype
        passes = passes or Passes()
        self._passes = replace(passes, window=passes.window or card.recipe.window)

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
        backend = self._backend.for_next_frame()
        return backend.as_numpy(self._logits(backend, sample))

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
        backend = self._backend.for_next_frame()
        return backend.as_numpy(backend.softmax(self._logits(backend, sample)))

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
        backend = self._backend.for_next_frame()
        return backend.best_class(self._logits(backend, sample))

    def labels_of(self, pixels: Array) -> UInt8s:
        """Predict the labels of an array, as `labels` does for a sample of that array.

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
        nir = pixels[..., 3] if self.card.recipe.nir else None
        return self.labels(Sample.from_arrays(pixels[..., :3], nir))

    def pairs(self, frames: Dataset, workers: int | None = None) -> Iterator[tuple[UInt8s, UInt8s]]:
        """Predict many labelled frames, for scoring.

        Args:
            frames: The frames, each of which needs a label.
            workers: The number of processes that read ahead for a checkpoint. By default only a
                GPU has any.

        Yields:
            The (H, W) true label and the (H, W) predicted class ids of each frame, in order.

        Raises:
            MissingError: A frame lacks its label or an input of the network.
        """
        read = partial(_read_input_and_label, self.card, frames)
        for pixels, label in self._backend.read_ahead(read, len(frames), workers):
            backend = self._backend.for_next_frame()
            yield label, backend.best_class(self._run(backend, pixels, label.shape[::-1]))

    def _logits(self, backend: Backend, sample: Sample) -> Logits:
        return self._run(backend, read_input(self.card, sample), sample.size)

    def _run(self, backend: Backend, pixels: Array, size: Size) -> Logits:
        self._passes.require_fit(pixels.shape[1::-1], size, len(self.taxonomy))
        return self._passes.logits(backend, pixels, size)


def read_input(card: Card, sample: Sample) -> Array:
    """Read a frame's (H, W, C) pixels at the scale that the network was trained at."""
    width, height = card.geometry.input_size(sample)
    return read_pixels(sample.resized(width=width, height=height), card.recipe.nir)


def _read_input_and_label(card: Card, frames: Dataset, index: int) -> tuple[Array, UInt8s]:
    return read_input(card, frames[index]), frames[index].label()


class Run(Predictor):
    """A trained network that `load_run` read from a checkpoint or an ONNX file.

    It runs at the scale that it was trained at, and its results are in the sample's own pixels.
    It is pickled as its path, so other processes load the file again.

    Attributes:
        file: The path of the checkpoint or the ONNX file.
        card: The recipe, the classes and the training frames.
        network: The PyTorch module, prepared for inference, or the ONNX Runtime session.
        device: The device that the network runs on.
        dtype: The type that the network computes in. For an ONNX file it is a name.
    """

    def __init__(self, file: Path, options: NetworkOptions) -> None:
        self.file, self._options = file, options
        self._exported_from: str | None = None
        scales = options.get("scales")
        self._requested = Passes(
            options.get("window"), bool(options.get("flip")), (1.0,) if scales is None else scales
        )
        device, precision = options.get("device"), options.get("precision", "auto")
        backend: Backend
        if file.suffix.lower() == ONNX_SUFFIX:
            from baselines.inference.onnx_backend import read_onnx

            header, backend = read_onnx(file, device, precision)
            card, self._exported_from = header.card, header.checkpoint
        else:
            with needs_extra("baselines"):
                from baselines.inference.torch_backend import CheckpointBackend
            backend = CheckpointBackend(file, device, precision, options.get("trust_model", False))
            card = backend.card
        super().__init__(backend, card, passes=self._requested)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file, self._options)

    @cached_property
    def digest(self) -> str:
        """The first 16 hexadecimal digits of the file's SHA-256."""
        return file_digest(self.file)

    @property
    def checkpoint_digest(self) -> str:
        """The `digest` of the checkpoint, or of the one that an ONNX file was exported from."""
        return self._exported_from or self.digest

    @property
    def settings(self) -> dict[str, Any]:
        """Plain values that differ between any two runs whose predictions may differ."""
        plain = asdict(Passes())
        chosen = {name: v for name, v in asdict(self._requested).items() if v != plain[name]}
        listed = {name: list(v) if isinstance(v, tuple) else v for name, v in chosen.items()}
        return {"checkpoint": self.digest, "precision": str(self.dtype), **listed}


RunLike = Run | str | PathLike[str]


def load_run(
    run: RunLike,
    *,
    device: str | None = None,
    precision: Precision = "auto",
    trust_model: bool = False,
    window: Size | None = None,
    flip: bool = False,
    scales: Sequence[float] | None = None,
) -> Run:
    """Load a trained network for inference. An ONNX file needs no torch.

    Args:
        run: A run's folder, a checkpoint, an ONNX file of `export_model` or the result of `train`.
            A `Run` is returned as it is, or loaded again if other arguments are given.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one, and the CPU for an
            ONNX file.
        precision: `fp32`, `bf16` or `fp16`. `auto` is fp32 on a CPU, and 16 bits on a GPU.
        trust_model: Allow a plug-in model, whose checkpoint names code that loading runs.
        window: The width and height of sliding windows, in pixels at the training scale. The
            default is the recipe's `window`, or else 2048x2048 for frames with more pixels.
        flip: Average the probabilities with those of the mirrored frame.
        scales: Average the probabilities over these zoom factors, such as `[0.75, 1, 1.25]`.

    Returns:
        The loaded network. An unfinished run is loaded with a warning.

    Raises:
        RequestError: The file, the device or the precision does not exist, the window or a scale
            is invalid, or the model is a plug-in that is not trusted.
        DataError: The file is damaged or comes from another tool, or its weights do not fit.
        MissingError: The extra that the file needs is not installed.
    """
    options = NetworkOptions(
        device=device, trust_model=trust_model, window=window, flip=flip, scales=scales
    )
    given: Any = {name: v for name, v in options.items() if v is not None and v is not False}
    given |= {} if precision == "auto" else {"precision": precision}
    if isinstance(run, Run):
        return Run(run.file, run._options | given) if given.keys() - {"trust_model"} else run
    loaded = Run(checkpoint_file(run), given)
    if (step := loaded.card.step) < (steps := loaded.card.recipe.steps):
        warn(f"{loaded.file} is unfinished, at step {step:,} of {steps:,}.")
    return loaded
