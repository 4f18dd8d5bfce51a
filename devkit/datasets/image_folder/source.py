"""The source that decodes the frames of an image folder."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Bools
from devkit.core.source import ALL_ROWS, OpenRequest, Source
from devkit.datasets.a2d2.instances import derive_instances
from devkit.datasets.image_folder import bands, orientation
from devkit.datasets.image_folder.layout import LAYOUT_FILE
from devkit.datasets.image_folder.opening import FolderContents, find_contents
from devkit.errors import DataError
from devkit.formats import images
from devkit.formats.images import UPRIGHT, ImageHeader
from devkit.geometry.homography import overlap, warp_nir
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window
from devkit.lru import LruCache
from devkit.storage import File, Store
from devkit.storage.accounting import Account


class ImageFolder(Source):
    """A folder of images, with optional NIR images and labels. It accepts any store."""

    derive_instances = staticmethod(derive_instances)
    open_options = ("classes",)

    def __init__(self, store: Store, contents: FolderContents) -> None:
        layout, pairing, labels, self.notes, self.unread = contents
        self._store, self._layout, self._labels = store, layout, labels
        self._frames = list(pairing.frames.values())
        self._vis_from_nir = layout.registration.vis_from_nir() if layout.registration else None
        self.roots, self.catalog = (str(store),), pairing.catalog()
        self.taxonomy = labels.taxonomy if labels else None
        self._headers = LruCache[int, ImageHeader]()
        self._orientations = LruCache[int, dict[str, int]]()

    @classmethod
    @override
    def open_all(
        cls, stores: Sequence[Store], request: OpenRequest
    ) -> Iterator[tuple[Source, list[Account]]]:
        for store in stores:
            if store.has(LAYOUT_FILE) or not request.is_partial:
                account = request.account(store)
                source = cls(store, find_contents(store, account.paths(), request.classes))
                source.unread = (*source.unread, *account.faults(store))
                yield source, [account]

    @override
    def size(self, row: int) -> images.Size:
        return self._oriented_size(row, "image", self._image_header(row))

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        if modality == "image":
            return self._decode(row, "image")[band]
        return {"nir": self._nir, "label": self._label}[modality](row)[band]

    @override
    def encoded(self, row: int, modality: str) -> bytes:
        """Return the stored file if all libraries decode it to `pixels`, or else a new PNG."""
        file = self._file(row, modality)
        if modality == "image":
            if bands.is_stored_as_read(self._image_header(row), self._layout):
                return images.read_intact(file)
            return images.encode_png(self._decode(row, "image"))
        nir, (stored, header) = self._nir(row), images.decode_bands(content := file.read(), file)
        is_same = header.is_plain and nir.dtype == stored.dtype and np.array_equal(nir, stored)
        # A small NIR image keeps its resolution, also if its channels or bits were converted.
        return content if is_same else images.encode_png(nir)

    @override
    def nir_mask(self, row: int) -> Bools | None:
        measured = self._measured_nir(row)
        if self._vis_from_nir is None:
            if measured is None:
                return None
            to_image = Warp(Window(*measured.shape[::-1]).resized(*self.size(row)))
            measured = to_image.bilinear(measured)
        elif measured is None:
            size = self._oriented_size(row, "nir", images.read_header(self._file(row, "nir")))
            return overlap(self._vis_from_nir, size, self.size(row))
        else:
            measured = self._registered(row, measured)
        # A pixel that is blended with a missing one is darker than it should be.
        return np.asarray(measured == 255)

    @override
    def stamp(self, row: int) -> str:
        states = [self._file(row, role).state() for role in self._frames[row]]
        return repr((states, self._settings))

    @cached_property
    def _settings(self) -> str:
        # Job manifests store a hash of this text, so these reprs must stay as they are.
        return repr((self._layout, self._labels))

    def _file(self, row: int, role: str) -> File:
        return File(self._store, self._frames[row][role])

    def _image_header(self, row: int) -> ImageHeader:
        return self._headers.get(row, lambda: images.read_header(self._file(row, "image")))

    def _orientation(self, row: int, role: str, tag: int) -> int:
        """Choose the orientation to apply to a frame's file, whose own EXIF tag is `tag`."""
        if tag == UPRIGHT and self._image_header(row).orientation == UPRIGHT:
            return UPRIGHT

        def choose() -> dict[str, int]:
            return orientation.choose(self._store, self._frames[row], self._layout, self._labels)

        return self._orientations.get(row, choose).get(role, UPRIGHT)

    def _oriented_size(self, row: int, role: str, header: ImageHeader) -> images.Size:
        return images.oriented_size(header.size, self._orientation(row, role, header.orientation))

    def _decode(self, row: int, role: str) -> Array:
        """Decode a frame's `image` or `nir` file, at full scale and in the frame's orientation."""
        file = self._file(row, role)
        known = self._image_header(row) if role == "image" else None
        values, header = bands.read_bands(file, self._layout, role, known)
        pixels = bands.full_scale(values, header, self._layout, role, file)
        if role == "nir":
            pixels = bands.one_band(pixels, file)
        return images.oriented(pixels, self._orientation(row, role, header.orientation))

    def _nir(self, row: int) -> Array:
        """Read the NIR image. It is warped to the colour image only if there is a registration."""
        nir = self._decode(row, "nir")
        if self._vis_from_nir is not None:
            return self._registered(row, nir)
        (height, width), size = nir.shape, self.size(row)
        if not (self._layout.nir_stretch or images.is_same_shape((width, height), size)):
            raise DataError(
                self._file(row, "nir"),
                f"is {width}x{height}, another shape than its image of {self._describe_size(row)}. "
                f"In {LAYOUT_FILE}, add [registration], or nir_stretch = true if both show the "
                "same field of view",
            )
        return nir

    def _registered(self, row: int, nir: Array) -> Array:
        """Warp pixels of the NIR camera into the colour image, by the layout's homography."""
        assert self._vis_from_nir is not None
        width, height = self.size(row)
        return warp_nir(nir, self._vis_from_nir, width=width, height=height)[0]

    def _measured_nir(self, row: int) -> Array | None:
        """Return 255 where the NIR file has a value and 0 elsewhere, or None if it has no gaps."""
        file = self._file(row, "nir")
        is_tiff = file.path.lower().endswith((".tif", ".tiff"))
        if not is_tiff or images.read_header(file).dtype in bands.PIXEL_TYPES:
            return None
        values, header = bands.read_bands(file, self._layout, "nir")
        if not (missing := np.atleast_3d(bands.missing(values, header)).any(axis=2)).any():
            return None
        measured = np.where(missing, np.uint8(0), np.uint8(255))
        return images.oriented(measured, self._orientation(row, "nir", header.orientation))

    def _label(self, row: int) -> Array:
        """Read the class ids in the frame's orientation, and check that they fit the image."""
        if self._labels is None:
            raise self._lacks("classes")
        file = self._file(row, "label")
        label, tag = self._labels.read(file, self._frames[row]["image"])
        label = images.oriented(label, self._orientation(row, "label", tag))
        if label.shape[::-1] != self.size(row):
            height, width = label.shape
            sizes = f"is {width}x{height}, but its image is {self._describe_size(row)}"
            raise DataError(file, f"{sizes}. Export both at one size")
        return label

    def _describe_size(self, row: int) -> str:
        """Format the size of the frame's image and its orientation tag, for a message."""
        (width, height), tag = self.size(row), self._image_header(row).orientation
        return f"{width}x{height}" + f", with the EXIF orientation {tag}" * (tag != UPRIGHT)
