"""The random crops, scales, flips and exposures of training images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from baselines.recipes import Recipe
from devkit.arrays import Floats, UInt8s
from devkit.core.taxonomy import IGNORE
from devkit.core.view import Crop
from devkit.errors import RequestError
from devkit.formats.images import Size

_SMALLEST_SHARE = 0.005  # rare crops do not favour a class further below this share of the frame


@dataclass(frozen=True)
class AugmentationDraw:
    """The random choices for one training image.

    The region `crop` is resized to `size`, mirrored if `flip` is set, and padded to `padded_size`.
    Sizes are a width and a height in pixels. `brightness`, `contrast` and `nir_gain` are factors.
    """

    crop: Crop
    size: Size
    padded_size: Size
    flip: bool = False
    brightness: float = 1.0
    contrast: float = 1.0
    nir_gain: float = 1.0


@dataclass(frozen=True)
class Augmentation:
    """The ranges from which random crops, scales, flips and exposures are drawn.

    Raises:
        RequestError: A size, scale or gain is not positive, or another value lies outside 0..1.
    """

    crop_size: Size | None = None
    """The width and height of the result in pixels. The default is the frame's size."""
    scale_range: tuple[float, float] = (1.0, 1.0)
    """The smallest and the largest zoom factor. The factor is drawn log-uniformly."""
    flip: bool = True
    """Whether half of the images are mirrored horizontally."""
    brightness: float = 0.25
    """The brightness factor is drawn from `1 - brightness` to `1 + brightness`."""
    contrast: float = 0.25
    """The contrast factor is drawn from `1 - contrast` to `1 + contrast`."""
    rare_crops: float = 0.0
    """The share of crops that are placed on a class of the frame, small classes most often."""
    nir_gain_range: tuple[float, float] = (0.35, 2.0)
    """The smallest and the largest factor on NIR alone, whose camera sets its own exposure. The
    factor is drawn log-uniformly, and values that exceed white saturate."""

    def __post_init__(self) -> None:
        shares = self.brightness, self.contrast, self.rare_crops
        positive = min(*self.scale_range, *self.nir_gain_range, *(self.crop_size or ())) > 0
        if not (positive and 0 <= min(shares) <= max(shares) <= 1):
            raise RequestError(
                f"Sizes, scales and gains must be positive, and other values in 0..1: {self}."
            )

    @classmethod
    def of(cls, recipe: Recipe, frame: Size) -> Self:
        """Make the augmentation that a recipe describes.

        Args:
            recipe: The training settings.
            frame: The width and height of the frames, in pixels.

        Returns:
            The recipe's augmentation, with crops that are no larger than the frames.
        """
        size = min(recipe.crop_size[0], frame[0]), min(recipe.crop_size[1], frame[1])
        jitter = recipe.brightness, recipe.contrast
        others = recipe.rare_crops, recipe.nir_gain_range
        return cls(size, recipe.scale_range, recipe.flip, *jitter, *others)

    def draw(
        self, frame: Size, label: Callable[[], UInt8s], random: np.random.Generator
    ) -> AugmentationDraw:
        """Make the random choices for one image, without reading or changing its pixels.

        Args:
            frame: The width and height of the frame, in pixels.
            label: A function that returns the frame's (H, W) label. Only a rare crop calls it.
            random: The random number generator.

        Returns:
            The `crop` in the frame's pixels, its `size` after resizing, the `padded_size`, `flip`,
            and the factors `brightness`, `contrast` and `nir_gain`.
        """
        wanted = self.crop_size or frame
        scale = _log_uniform(self.scale_range, random)
        extent = np.round(np.divide(wanted, scale)).clip(1, frame)
        size = np.where(extent < frame, wanted, np.round(extent * scale).clip(1, wanted))
        corner = random.integers(0, (frame - extent).astype(int), endpoint=True)
        pixel = _rare_pixel(label(), random) if random.random() < self.rare_crops else None
        if pixel is not None:
            corner = (pixel - random.uniform(0.15, 0.85, 2) * extent).clip(0, frame - extent)
        return AugmentationDraw(
            Crop(*map(int, (*corner, *extent))),
            (int(size[0]), int(size[1])),
            wanted,
            flip=self.flip and random.random() < 0.5,
            brightness=1 + random.uniform(-self.brightness, self.brightness),
            contrast=1 + random.uniform(-self.contrast, self.contrast),
            # This is drawn last, so that a run without it resumes with the same other choices.
            nir_gain=_log_uniform(self.nir_gain_range, random),
        )


def _log_uniform(limits: tuple[float, float], random: np.random.Generator) -> float:
    return float(np.exp(random.uniform(*np.log(sorted(limits)))))


def _rare_pixel(label: UInt8s, random: np.random.Generator) -> Floats | None:
    """Draw a class by the inverse square root of its area, and return (u, v) of a pixel of it."""
    sparse = label[::2, ::2]
    shares = np.bincount(sparse.ravel(), minlength=256)[:IGNORE] / sparse.size
    if not shares.any():
        return None
    weights = (shares > 0) / np.sqrt(shares + _SMALLEST_SHARE)
    places = np.flatnonzero(sparse == random.choice(IGNORE, p=weights / weights.sum()))
    row, column = divmod(int(random.choice(places)), sparse.shape[1])
    return np.array([2 * column, 2 * row], np.float64)
