"""Views: crops, resizes, undistortion and relabelling that are applied when a sample is read."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from devkit.arrays import UInt8s
from devkit.core.source import Source, Stored
from devkit.core.taxonomy import Taxonomy, TaxonomyLike, taxonomy
from devkit.errors import MAX_PIXELS, MAX_SIDE, MissingError, RequestError
from devkit.geometry.rig import Rig
from devkit.geometry.window import Window

_SAME_IDS = bytes(range(256))


class Crop(NamedTuple):
    """A step that cuts out a rectangle, in pixels."""

    left: int
    top: int
    width: int
    height: int


class Resize(NamedTuple):
    """A step that scales the image to a size, in pixels."""

    width: int
    height: int


# A benchmark's folder stores a hash of this class's repr, so its name and fields must stay.
@dataclass(frozen=True)
class View:
    """The changes between the stored frames and the samples."""

    undistort: bool = False
    steps: tuple[Crop | Resize, ...] = ()
    taxonomy: Taxonomy | None = None
    lookup: bytes = _SAME_IDS
    """The table from stored ids to those of `taxonomy`."""
    chosen: bool = False
    """Whether the user asked for these classes, even if they are the data's default."""

    @classmethod
    def default_of(cls, source: Source) -> Self:
        """Return the view that `ta.open` gives."""
        return cls(False, (), *source.default_classes) if source.default_classes else cls()

    def window(self, width: int, height: int) -> Window:
        """Collapse the steps into one, for a stored image of this size."""
        window = Window(width, height)
        for step in self.steps:
            window = window.cropped(*step) if isinstance(step, Crop) else window.resized(*step)
        return window

    def relabel(self, ids: UInt8s) -> UInt8s:
        """Convert stored class ids into those of `taxonomy`."""
        if self.lookup == _SAME_IDS or not ids.size:
            return ids
        table = np.frombuffer(self.lookup, np.uint8)
        return np.asarray(cv2.LUT(ids, table), np.uint8).reshape(ids.shape)

    def relabeled(self, target: Taxonomy, stored: Taxonomy) -> "View":
        """Return this view with other classes, mapped from the stored ones where possible."""
        shown = self.taxonomy
        if stored.name not in target.mapping and shown and shown.name in target.mapping:
            table = target.lookup_from(shown)[list(self.lookup)]
        else:
            table = target.lookup_from(stored)
        same = table[: len(stored)].tobytes() == _SAME_IDS[: len(stored)]
        return replace(self, taxonomy=target, lookup=_SAME_IDS if same else table.tobytes())


@dataclass(frozen=True, eq=False, repr=False)
class Viewable:
    """Base class of `Dataset` and `Sample`. A chain of views resamples the pixels only once."""

    source: Source
    view: View

    @property
    def roots(self) -> tuple[str, ...]:
        """The paths or URLs that the data is read from."""
        return self.source.roots

    @property
    def rig(self) -> Rig:
        """The calibration of all sensors, without the view. It raises `MissingError` if absent."""
        return self.source.rig

    @property
    def stored_override(self) -> Stored | None:
        """The `stored` argument of `ta.open`."""
        return self.source.stored_override

    @property
    def stored_taxonomy(self) -> Taxonomy:
        """The classes of the stored labels, from which `relabeled` starts."""
        if self.source.taxonomy is None:
            raise MissingError(f"{', '.join(self.roots)} has no labels, and so no classes.")
        return self.source.taxonomy

    @property
    def taxonomy(self) -> Taxonomy:
        """The classes that the ids of `label()` and `point_labels()` stand for."""
        return self.view.taxonomy or self.stored_taxonomy

    def undistorted(self) -> Self:
        """Remove the lens distortion. Crops and sizes then count in undistorted pixels.

        Returns:
            The same frames, with a pinhole camera.
        """
        return self.with_view(replace(self.view, undistort=True))

    def cropped(self, *, left: int, top: int, width: int, height: int) -> Self:
        """Cut all images and the camera to a rectangle of the present pixels.

        Args:
            left: The first column.
            top: The first row.
            width: The number of columns.
            height: The number of rows.

        Returns:
            The same frames, cropped.

        Raises:
            RequestError: A number is negative, too large or not whole. A rectangle that leaves
                the image raises this when a frame is read.
        """
        if not all(isinstance(edge, Integral) and edge >= 0 for edge in (left, top)):
            raise RequestError(f"A crop starts at whole pixels from 0 up, not at ({left}, {top}).")
        return self._with_step(Crop(int(left), int(top), *_checked(width, height)))

    def resized(self, *, width: int, height: int) -> Self:
        """Scale all images and the camera. Labels and instances take the nearest pixel.

        Args:
            width: The new width in pixels.
            height: The new height in pixels.

        Returns:
            The same frames, resized.

        Raises:
            RequestError: The size is not positive, too large or not whole.
        """
        return self._with_step(Resize(*_checked(width, height)))

    def relabeled(self, to: TaxonomyLike) -> Self:
        """Map the labels to other classes.

        Args:
            to: The name of a built-in taxonomy, the path of a TOML file, or a `Taxonomy`.

        Returns:
            The same frames, whose `label()` and `point_labels()` give the new ids.

        Raises:
            RequestError: The taxonomy is unknown, or does not map every stored class.
            MissingError: The data has no labels.
        """
        view = self.view.relabeled(taxonomy(to), self.stored_taxonomy)
        return self.with_view(replace(view, chosen=True))

    def as_stored(self) -> Self:
        """Remove all views, the default classes included.

        Returns:
            The same frames, with the stored pixels and the classes of `stored_taxonomy`.
        """
        return self.with_view(View())

    def with_view(self, view: View) -> Self:
        """Replace all views by those of another dataset or sample.

        Args:
            view: The `view` attribute of a dataset or sample of the same data.

        Returns:
            The same frames in that view.
        """
        return self._replaced(view=view)

    def _replaced(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def _with_step(self, step: Crop | Resize) -> Self:
        return self.with_view(replace(self.view, steps=(*self.view.steps, step)))

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """Render this object in Jupyter. Drawing is a higher layer, so pyproject.toml names it."""
        from importlib.metadata import entry_points

        renderers = entry_points(group="tasnir_a2d2.notebook")
        return {"text/plain": repr(self)} | {r.name: r.load()(self) for r in renderers}


def _checked(width: int, height: int) -> tuple[int, int]:
    whole = all(isinstance(side, Integral) and 0 < side <= MAX_SIDE for side in (width, height))
    if not whole or int(width) * int(height) > MAX_PIXELS:
        raise RequestError(
            f"{width}x{height} is not a valid image size: give whole numbers from 1 to "
            f"{MAX_SIDE:,}, and at most {MAX_PIXELS:,} pixels."
        )
    return int(width), int(height)
