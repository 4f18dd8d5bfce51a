"""A folder of images as a source."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Bools, UInt8s, UInt16s
from devkit.core.source import ALL_ROWS, Source
from devkit.datasets.a2d2.instances import derive_instances
from devkit.datasets.image_folder import bands, orientation
from devkit.datasets.image_folder import bands as bit_depth
from devkit.datasets.image_folder.labels import Labels
from devkit.datasets.image_folder.layout import NAME, Layout
from devkit.datasets.image_folder.pairing import Pairing
from devkit.errors import MAX_FILE_BYTES, DataError
from devkit.formats import images
from devkit.formats.images import UPRIGHT, ImageHeader
from devkit.geometry.homography import overlap, warp_nir
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window
from devkit.lru import LruCache
from devkit.storage import File, Store


@dataclass(frozen=True)
class _LoadedFile(File):
    """A file that is in memory, so that its header and its pixels cost one request."""

    content: bytes = field(repr=False, compare=False)

    def read(self, limit: int = MAX_FILE_BYTES) -> bytes:
        return self.content


class ImageFolder(Source):
    """Reads the frames of a folder of images. `ImageFolderOpener` finds them."""

    open_options = ("classes",)

    def __init__(
        self, store: Store, layout: Layout, pairing: Pairing, labels: Labels | None
    ) -> None:
        self._store, self._layout, self._labels = store, layout, labels
        self._frames = list(pairing.frames.values())
        self._vis_from_nir = layout.registration.vis_from_nir() if layout.registration else None
        self.roots, self.catalog = (str(store),), pairing.catalog()
        self.taxonomy = labels.taxonomy if labels else None
        self._headers, self._orientations = (
            LruCache[int, ImageHeader](),
            LruCache[int, dict[str, int]](),
        )

    @override
    def size(self, row: int) -> images.Size:
        header = self._image_header(row)
        return images.oriented_size(header.size, self._orientation(row, "image", header))

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        if modality == "image":
            return self._picture(row, "image")[band]
        return {"nir": self._nir, "label": self._label}[modality](row)[band]

    @override
    def encoded(self, row: int, modality: str) -> bytes:
        """The stored file if every loader reads it as `pixels`, or else a PNG of them."""
        file = self._file(row, modality)
        if modality == "image":
            if bands.is_stored_as_read(self._image_header(row), self._layout):
                return images.read_intact(file)
            return images.encode_png(self._picture(row, "image"))
        nir, (stored, header) = self._nir(row), images.decode_bands(content := file.read(), file)
        is_same = header.is_plain and nir.dtype == stored.dtype and np.array_equal(nir, stored)
        # A small NIR image is worth keeping small, also once its channels or bits are put right.
        return content if is_same else images.encode_png(nir)

    @override
    def nir_mask(self, row: int) -> Bools | None:
        measured = self._measured_nir(row)
        if self._vis_from_nir is None:
            if measured is None:
                return None
            measured = Warp(Window(*measured.shape[::-1]).resized(*self.size(row))).bilinear(
                measured
            )
        elif measured is None:
            header = images.read_header(self._file(row, "nir"))
            size = images.oriented_size(header.size, self._orientation(row, "nir", header))
            return overlap(self._vis_from_nir, size, self.size(row))
        else:
            measured = self._registered(row, measured)
        # A pixel that is blended with a missing one is darker than it should be.
        return np.asarray(measured == 255)

    @override
    def stamp(self, row: int) -> str:
        states = [self._file(row, role).state() for role in self._frames[row]]
        return repr((states, self._settings))

    @override
    def derive_instances(self, row: int, label: UInt8s) -> UInt16s:
        assert self.taxonomy
        return derive_instances(label, self.taxonomy)

    @cached_property
    def _settings(self) -> str:
        # Job manifests store a hash of this text, so these reprs must stay as they are.
        return repr((self._layout, self._labels))

    def _file(self, row: int, role: str) -> File:
        return File(self._store, self._frames[row][role])

    def _image_header(self, row: int) -> ImageHeader:
        return self._headers.get(row, lambda: images.read_header(self._file(row, "image")))

    def _orientation(self, row: int, role: str, header: ImageHeader | None) -> int:
        """The orientation to apply to a file. Without tags, no other file is looked at."""
        is_tagged = header is not None and header.orientation != UPRIGHT
        if not is_tagged and self._image_header(row).orientation == UPRIGHT:
            return UPRIGHT

        def choose() -> dict[str, int]:
            return orientation.choose(self._store, self._frames[row], self._layout, self._labels)

        return self._orientations.get(row, choose).get(role, UPRIGHT)

    def _picture(self, row: int, role: str) -> Array:
        file = self._file(row, role)
        values, header = bands.read_bands(file, self._layout, role)
        pixels = bit_depth.full_scale(values, header, self._layout, role, file)
        if role == "nir":
            pixels = bands.one_band(pixels, file)
        return images.oriented(pixels, self._orientation(row, role, header))

    def _nir(self, row: int) -> Array:
        nir = self._picture(row, "nir")
        if self._vis_from_nir is not None:
            return self._registered(row, nir)
        (height, width), size = nir.shape, self.size(row)
        if not (self._layout.nir_stretch or images.is_same_shape((width, height), size)):
            raise DataError(
                self._file(row, "nir"),
                f"is {width}x{height}, another shape than its image of {self._described(row)}. "
                f"In {NAME}, add [registration], or nir_stretch = true if both show the same field",
            )
        return nir

    def _registered(self, row: int, nir: Array) -> Array:
        assert self._vis_from_nir is not None
        width, height = self.size(row)
        return warp_nir(nir, self._vis_from_nir, width=width, height=height)[0]

    def _measured_nir(self, row: int) -> Array | None:
        """255 where the NIR file has a value and 0 elsewhere, or None if it lacks none."""
        file = self._file(row, "nir")
        is_tiff = file.path.lower().endswith((".tif", ".tiff"))
        if not is_tiff or images.read_header(file).dtype in bit_depth.PIXEL_TYPES:
            return None
        values, header = bands.read_bands(file, self._layout, "nir")
        if not (missing := np.atleast_3d(bit_depth.missing(values, header)).any(axis=2)).any():
            return None
        measured = np.where(missing, np.uint8(0), np.uint8(255))
        return images.oriented(measured, self._orientation(row, "nir", header))

    def _label(self, row: int) -> Array:
        if self._labels is None:
            raise self._lacks("classes")
        file, header = self._file(row, "label"), None
        if orientation.is_picture(file):
            file = _LoadedFile(file.store, file.path, content := file.read())
            header = images.decode_header(content, file)
        label = self._labels.read(file, self._frames[row]["image"])
        label = images.oriented(label, self._orientation(row, "label", header))
        if label.shape[::-1] != self.size(row):
            height, width = label.shape
            sizes = f"is {width}x{height}, but its image is {self._described(row)}"
            raise DataError(file, f"{sizes}. Export both at one size")
        return label

    def _described(self, row: int) -> str:
        """The image's size, for messages."""
        (width, height), tag = self.size(row), self._image_header(row).orientation
        return f"{width}x{height}" + f", with the EXIF orientation {tag}" * (tag != UPRIGHT)
