"""Random crops, scales, flips and tones. Only the choices are made here; no pixel is touched."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from baselines.recipes import Recipe
from devkit.arrays import Floats, UInt8s
from devkit.errors import RequestError
from devkit.images import Size
from devkit.taxonomy import IGNORE
from devkit.view import Crop

_SPECK = 0.005  # a class with less of the frame than this is favoured no further


@dataclass(frozen=True)
class Draw:
    """One outcome: `crop` is resized to `size`, perhaps mirrored, and padded to `padded_size`."""

    crop: Crop
    size: Size
    padded_size: Size
    flip: bool = False
    brightness: float = 1.0
    contrast: float = 1.0

    @classmethod
    def unchanged(cls, size: Size) -> Self:
        return cls(Crop(0, 0, *size), size, size)


@dataclass(frozen=True)
class Augmentation:
    """The ranges from which crops, scales, flips and tones are drawn."""

    crop_size: Size | None = None
    """Width and height of the result; by default the frame's."""
    scale_range: tuple[float, float] = (1.0, 1.0)
    flip: bool = True
    brightness: float = 0.25
    """Its factor is drawn from 1 - brightness to 1 + brightness, and likewise for contrast."""
    contrast: float = 0.25
    rare_crops: float = 0.0
    """The share of crops that are placed on a class of the frame, small classes most often."""

    def __post_init__(self) -> None:
        shares = self.brightness, self.contrast, self.rare_crops
        if (
            min(*self.scale_range, *(self.crop_size or ())) <= 0
            or not 0 <= min(shares) <= max(shares) <= 1
        ):
            raise RequestError(f"Sizes and scales must be positive, and the rest 0 to 1: {self}.")

    @classmethod
    def of(cls, recipe: Recipe, frame: Size) -> Self:
        """A recipe's, with crops no larger than the frames."""
        size = min(recipe.crop_size[0], frame[0]), min(recipe.crop_size[1], frame[1])
        tones = recipe.brightness, recipe.contrast
        return cls(size, recipe.scale_range, recipe.flip, *tones, recipe.rare_crops)

    def draw(self, frame: Size, label: Callable[[], UInt8s], random: np.random.Generator) -> Draw:
        """`label` gives the whole frame's, and is called only for a rare crop."""
        wanted = self.crop_size or frame
        scale = np.exp(random.uniform(*np.log(sorted(self.scale_range))))
        extent = np.round(np.divide(wanted, scale)).clip(1, frame)
        size = np.where(extent < frame, wanted, np.round(extent * scale).clip(1, wanted))
        corner = random.integers(0, (frame - extent).astype(int), endpoint=True)
        if (
            random.random() < self.rare_crops
            and (pixel := _rare_pixel(label(), random)) is not None
        ):
            corner = (pixel - random.uniform(0.15, 0.85, 2) * extent).clip(0, frame - extent)
        return Draw(
            Crop(*map(int, (*corner, *extent))),
            (int(size[0]), int(size[1])),
            wanted,
            flip=self.flip and random.random() < 0.5,
            brightness=1 + random.uniform(-self.brightness, self.brightness),
            contrast=1 + random.uniform(-self.contrast, self.contrast),
        )


def _rare_pixel(label: UInt8s, random: np.random.Generator) -> Floats | None:
    """(u, v) of a pixel of a class that is drawn by the inverse root of its area."""
    sparse = label[::2, ::2]
    shares = np.bincount(sparse.ravel(), minlength=256)[:IGNORE] / sparse.size
    if not shares.any():
        return None
    odds = (shares > 0) / np.sqrt(shares + _SPECK)
    places = np.flatnonzero(sparse == random.choice(IGNORE, p=odds / odds.sum()))
    row, column = divmod(int(random.choice(places)), sparse.shape[1])
    return np.array([2 * column, 2 * row], np.float64)
