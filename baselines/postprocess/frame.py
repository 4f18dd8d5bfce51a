"""One frame as the stages see it: its images, which are read once, and a network's logits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np

from baselines.postprocess.nir_fusion import NirBands
from baselines.postprocess.pipeline import NirInput
from devkit.arrays import Array, Floats32, UInt8s
from devkit.core.sample import Sample
from devkit.core.view import Crop
from devkit.errors import RequestError
from devkit.formats.images import Size, as_8_bits, is_same_shape

_FLAT_GREY = 128
_PADDING_SHARE = 0.15  # logits whose width differs by less are padded or cut, and not scaled
_MIN_PROBABILITY = 1e-12
_MIN_LOG_PROBABILITY = math.log(_MIN_PROBABILITY)


@dataclass(frozen=True, eq=False)
class FrameImages:
    """The images of a sample. Each is read on first use, and then kept."""

    sample: Sample

    @cached_property
    def image(self) -> UInt8s:
        """The (H, W, 3) RGB image, in 8 bits."""
        return as_8_bits(self._pixels)

    @cached_property
    def label(self) -> UInt8s:
        """The (H, W) class ids of the ground truth."""
        return self.sample.label()

    @cached_property
    def bands(self) -> NirBands:
        """The NIR image. If the sample has none, it is missing in every pixel."""
        if "nir" in self.sample.modalities:
            return NirBands.of(self._pixels, self.sample.nir(), self.sample.nir_mask())
        nothing = np.zeros(self._pixels.shape[:2], np.uint8)
        return NirBands.of(self._pixels, nothing, nothing > 0)

    def uncorrected(self, nir: NirInput) -> NirBands:
        """Return `bands`, or for the control a flat grey in their place."""
        if nir != "flat":
            return self.bands
        grey = np.full(self._pixels.shape[:2], _FLAT_GREY, np.uint8)
        return NirBands.of(self._pixels, grey, grey > 0)

    @cached_property
    def _pixels(self) -> Array:
        return self.sample.image()


@dataclass(frozen=True, eq=False)
class LogitFrame(FrameImages):
    """A sample and a network's logits for it."""

    logits: Floats32
    """The contiguous (K, H, W) logits, in the sample's pixels."""

    @classmethod
    def of(cls, sample: Sample, output: Any, classes: int) -> Self:
        """Check a model's output for a sample, and convert it into logits in the sample's pixels.

        Args:
            sample: The frame.
            output: Logits or probabilities as an array or a tensor of shape (K, h, w) or
                (1, K, h, w). They cover the whole frame, but may have another resolution.
            classes: The number of classes, K.

        Returns:
            The frame with its logits.

        Raises:
            RequestError: The output has a wrong shape or type, or is not finite.
        """
        logits, name = _as_planes(output, sample.key), f"The logits of {sample.key}"
        if logits.ndim != 3 or not _covers(logits.shape[:0:-1], sample):
            width, height = sample.size
            raise RequestError(
                f"{sample.key} needs logits of shape (K, {height}, {width}), not {logits.shape}. "
                "Put the classes first, and undo any padding, cropping or stretching."
            )
        if len(logits) != classes:
            raise RequestError(f"{name} must be for {classes} classes, not {len(logits)}.")
        if (lowest := logits.min()) == -np.inf and np.isfinite(best := logits.max(0)).all():
            logits = np.maximum(logits, best + _MIN_LOG_PROBABILITY)  # the logarithm of 0
            lowest = logits.min()
        if not (np.isfinite(lowest) and np.isfinite(highest := logits.max())):
            raise RequestError(f"{name} hold NaN or infinity. Run the network in fp32.")
        if lowest >= 0 and highest <= 1 and np.allclose(logits.sum(0), 1, atol=0.02):
            logits = np.log(np.maximum(logits, _MIN_PROBABILITY))
        return cls(sample, resized_planes(logits, sample.size))

    def resized(self, size: Size) -> Self:
        """Return the same frame in another resolution."""
        if size == self.sample.size:
            return self
        sample = self.sample.resized(width=size[0], height=size[1])
        return type(self)(sample, resized_planes(self.logits, size))


def _as_planes(output: Any, key: str) -> Floats32:
    if hasattr(output, "detach"):  # a PyTorch tensor, on any device and of any precision
        output = output.detach().float().cpu().numpy()
    try:
        array = np.asarray(output)
    except (ValueError, TypeError, RuntimeError):  # such as the outputs of several heads
        raise RequestError(
            f"The logits of {key} must be one array, not a {type(output).__name__} of several."
        ) from None
    if array.dtype.kind != "f":
        found = type(output).__name__ if array.dtype == object else array.dtype
        raise RequestError(f"The logits of {key} must be floating-point numbers, not {found}.")
    return np.ascontiguousarray(array[0] if array.shape[:-3] == (1,) else array, "f4")


def _covers(size: tuple[int, ...], sample: Sample) -> bool:
    """Tell whether logits of this width and height show the same view as the sample."""
    if size == sample.size:
        return True
    if size == sample.stored_size:
        return not any(isinstance(step, Crop) for step in sample.view.steps)
    is_scaled = min(size) > 0 and abs(size[0] / sample.size[0] - 1) > _PADDING_SHARE
    return is_scaled and is_same_shape((size[0], size[1]), sample.size)


def resized_planes(planes: Floats32, size: Size) -> Floats32:
    """Resample (K, H, W) planes to a width and height."""
    if planes.shape[:0:-1] == size:
        return planes
    how = cv2.INTER_AREA if size[0] < planes.shape[2] else cv2.INTER_LINEAR
    result = np.empty((len(planes), *size[::-1]), np.float32)
    for plane, out in zip(planes, result, strict=True):
        cv2.resize(plane, size, out, interpolation=how)
    return result
