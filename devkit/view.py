"""Lazy changes to a sample's pixels and classes."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple, Self

import cv2
import numpy as np

from devkit.arrays import UInt8s
from devkit.display import Displayed
from devkit.errors import MissingError, RequestError
from devkit.geometry.window import Window
from devkit.limits import MAX_PIXELS, MAX_SIDE
from devkit.taxonomy import Taxonomy, TaxonomyLike, taxonomy

if TYPE_CHECKING:
    from devkit.source import Source

_SAME_IDS = bytes(range(256))


class Crop(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Resize(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class View:
    undistort: bool = False
    steps: tuple[Crop | Resize, ...] = ()
    taxonomy: Taxonomy | None = None
    lookup: bytes = _SAME_IDS
    """From stored ids to those of `taxonomy`."""
    chosen: bool = False
    """Whether the user asked for these classes, even if they are the data's default."""

    def window(self, width: int, height: int) -> Window:
        window = Window(width, height)
        for step in self.steps:
            window = window.cropped(*step) if isinstance(step, Crop) else window.resized(*step)
        return window

    def relabel(self, ids: UInt8s) -> UInt8s:
        if self.lookup == _SAME_IDS or not ids.size:
            return ids
        table = np.frombuffer(self.lookup, np.uint8)
        return np.asarray(cv2.LUT(ids, table), np.uint8).reshape(ids.shape)

    def relabeled(self, target: Taxonomy, stored: Taxonomy) -> "View":
        if (
            stored.name not in target.mapping
            and self.taxonomy
            and self.taxonomy.name in target.mapping
        ):
            table = target.lookup_from(self.taxonomy)[list(self.lookup)]
        else:
            table = target.lookup_from(stored)
        same = table[: len(stored)].tobytes() == _SAME_IDS[: len(stored)]
        return replace(self, taxonomy=target, lookup=_SAME_IDS if same else table.tobytes())


@dataclass(frozen=True, eq=False, repr=False)
class Viewable(Displayed):
    """The views that datasets and samples share. However many are chained, pixels move once."""

    source: "Source"
    view: View

    @property
    def stored_taxonomy(self) -> Taxonomy:
        """The finest classes at hand, from which `relabeled` starts."""
        if self.source.taxonomy is None:
            raise MissingError(f"{', '.join(self.source.roots)} has no labels, and so no classes.")
        return self.source.taxonomy

    @property
    def taxonomy(self) -> Taxonomy:
        """What the ids of `label()` and `point_labels()` mean."""
        return self.view.taxonomy or self.stored_taxonomy

    def undistorted(self) -> Self:
        """Without lens distortion. Crops and sizes then count in undistorted pixels."""
        return replace(self, view=replace(self.view, undistort=True))

    def cropped(self, *, left: int, top: int, width: int, height: int) -> Self:
        """With every picture and the camera cut to this rectangle of the present pixels."""
        if not all(isinstance(edge, Integral) and edge >= 0 for edge in (left, top)):
            raise RequestError(f"A crop starts at whole pixels from 0 up, not at ({left}, {top}).")
        return self._with_step(Crop(int(left), int(top), *_checked(width, height)))

    def resized(self, *, width: int, height: int) -> Self:
        """With every picture and the camera at this size. Labels are never blended."""
        return self._with_step(Resize(*_checked(width, height)))

    def relabeled(self, to: TaxonomyLike) -> Self:
        """With other classes: a built-in name, a TOML file or a `Taxonomy`."""
        view = self.view.relabeled(taxonomy(to), self.stored_taxonomy)
        return replace(self, view=replace(view, chosen=True))

    def _with_step(self, step: Crop | Resize) -> Self:
        return replace(self, view=replace(self.view, steps=(*self.view.steps, step)))


def _checked(width: int, height: int) -> tuple[int, int]:
    whole = all(isinstance(side, Integral) and 0 < side <= MAX_SIDE for side in (width, height))
    if not whole or int(width) * int(height) > MAX_PIXELS:
        raise RequestError(
            f"{width}x{height} is no image size: give whole numbers from 1 to {MAX_SIDE:,}, "
            f"and at most {MAX_PIXELS:,} pixels."
        )
    return int(width), int(height)
