"""Two ready-made sources: one for frames in ordinary files, and one for arrays in memory."""

import inspect
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from devkit.arrays import Array
from devkit.core.catalog import Catalog
from devkit.core.source import ALL_ROWS, Source
from devkit.core.taxonomy import IGNORE, Classes, Taxonomy, as_taxonomy
from devkit.errors import MAX_PIXELS, MAX_SIDE, DataError, RequestError, UnknownClassError
from devkit.formats import images
from devkit.storage import File, Store


class FileSource(Source):
    """Base class for a data set with one file for each frame and modality.

    It reads images, NIR and labels of class ids. A subclass adds the class method `open`, and
    overrides what else the data has, such as `rig` and `lidar`. When a job is run again, it redoes
    the frames whose files have changed, and all frames if the subclass's module has.

    Args:
        store: The folder, tar or bucket.
        frames: The path of each modality, by the frame's key. A key is `scene/camera/number` or
            `split/name`. Each frame needs an `image`.
        shared_files: The paths of further files that the subclass reads, such as a calibration.

    Raises:
        RequestError: A key or the name of a modality is invalid, or there are labels but the
            subclass has no `taxonomy`.
    """

    def __init__(
        self,
        store: Store,
        frames: Mapping[str, Mapping[str, str]],
        shared_files: Sequence[str] = (),
    ) -> None:
        self.roots, self._store, self._shared = (str(store),), store, shared_files
        self.catalog, keys = Catalog.from_keys(frames)
        self._frames = [frames[key] for key in keys]
        self.taxonomy = self.taxonomy and as_taxonomy(self.taxonomy)
        if not self.taxonomy and any("label" in frame for frame in self._frames):
            raise RequestError(f"{type(self).__name__} has labels, so it needs a taxonomy.")
        self._code = 0
        with suppress(OSError, TypeError):  # a class from a notebook has no file
            self._code = zlib.crc32(Path(inspect.getfile(type(self))).read_bytes())
        self.files = [*shared_files, *(path for frame in self._frames for path in frame.values())]

    def file(self, row: int, modality: str) -> File:
        """Find a file of a frame.

        Args:
            row: The frame's row in the catalog.
            modality: A name such as `lidar`.

        Returns:
            The file. Its method `read()` gives the bytes.

        Raises:
            MissingError: The frame lacks this modality.
        """
        if modality not in self._frames[row]:
            raise self._lacks(f"{modality} of {self.catalog.key(row)}")
        return File(self._store, self._frames[row][modality])

    def shared_file(self, path: str) -> File:
        """Find a file that belongs to all frames.

        Args:
            path: One of `shared_files`.

        Returns:
            The file. Its method `read()` gives the bytes.
        """
        return File(self._store, path)

    @override
    def size(self, row: int) -> images.Size:
        return images.read_size(self.file(row, "image"))

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        pixels = images.read(file := self.file(row, modality))
        if modality in ("label", "instances") and pixels.shape[::-1] != self.size(row):
            raise DataError(file, "must have one channel, and the size of its image")
        if modality != "label":
            return pixels[band]
        if (unknown := _unknown_id(pixels, self.taxonomy)) is not None:
            raise UnknownClassError(file, f"has the id {unknown}, which no class has")
        return pixels[band].astype(np.uint8, copy=False)

    @override
    def encoded(self, row: int, modality: str) -> bytes:
        return images.read_intact(self.file(row, modality))

    @override
    def stamp(self, row: int) -> str:
        paths = *self._frames[row].values(), *self._shared
        return repr([self._code, *(File(self._store, path).state() for path in paths)])


class ArraySource(Source):
    """One frame in memory. `Sample.from_arrays` describes the arguments."""

    def __init__(
        self,
        image: ArrayLike,
        nir: ArrayLike | None,
        label: ArrayLike | None,
        classes: Classes | None,
    ) -> None:
        self.roots, self.taxonomy = ("<arrays>",), None if classes is None else as_taxonomy(classes)
        self._arrays = {"image": _checked_pixels("image", image, channels=3)}
        if nir is not None:
            self._arrays["nir"] = _checked_pixels("nir", nir, channels=1)
            self._require_same_field_of_view(self._arrays["nir"])
        if label is not None:
            self._arrays["label"] = self._checked_label(np.asarray(label))
        self.catalog, _ = Catalog.from_keys({"all/0": self._arrays})

    @override
    def size(self, row: int) -> images.Size:
        height, width = self._arrays["image"].shape[:2]
        return width, height

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        return self._arrays[modality][band].copy()

    @override
    def stamp(self, row: int) -> str:
        return repr([(array.shape, zlib.crc32(array.data)) for array in self._arrays.values()])

    def _require_same_field_of_view(self, nir: Array) -> None:
        (height, width), (image_width, image_height) = nir.shape, self.size(0)
        if not images.is_same_shape((width, height), (image_width, image_height)):
            raise RequestError(
                f"nir is {width}x{height}, but image is {image_width}x{image_height}, which is "
                "another aspect ratio. Align them first, for example with ta.warp_nir."
            )

    def _checked_label(self, label: Array) -> Array:
        if self.taxonomy is None:
            raise RequestError("A label needs a taxonomy, such as a list of its class names.")
        if label.dtype.kind not in "biu" or label.shape != self.size(0)[::-1]:
            raise RequestError(
                f"label must hold integer class ids in the shape {self.size(0)[::-1]}, "
                f"not {label.dtype} in the shape {label.shape}."
            )
        if (unknown := _unknown_id(label, self.taxonomy)) is not None:
            raise RequestError(
                f"label has the id {unknown}, but the classes have the ids 0 to "
                f"{len(self.taxonomy) - 1}, and 255 means ignore."
            )
        return label.astype(np.uint8, order="C")


def _unknown_id(label: Array, classes: Taxonomy | None) -> int | None:
    is_unknown = (label < 0) | ((label >= len(classes or ())) & (label != IGNORE))
    return int(label[is_unknown][0]) if is_unknown.any() else None


def _checked_pixels(name: str, values: ArrayLike, channels: int) -> Array:
    """Return a copy with one channel, or with `channels` of them."""
    pixels = np.array(values, order="C")
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (channels,)) or not pixels.size:
        shapes = "(H, W, 3) or (H, W)" if channels == 3 else "(H, W)"
        raise RequestError(f"{name} must have the shape {shapes}, not {pixels.shape}.")
    if pixels.dtype not in (np.uint8, np.uint16):
        raise RequestError(
            f"{name} must be uint8 or uint16, not {pixels.dtype}. For values in 0..1, pass "
            f"({name} * 65535).round().astype('uint16')."
        )
    height, width = pixels.shape[:2]
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise RequestError(
            f"{name} is {width}x{height}. The limits are {MAX_SIDE:,} pixels a side, "
            f"and {MAX_PIXELS:,} in all."
        )
    return pixels
