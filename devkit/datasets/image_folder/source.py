"""The source that decodes the frames of an image folder."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from msgspec.structs import replace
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
from devkit.geometry.camera import Camera
from devkit.geometry.homography import Registration, overlap, warp_nir
from devkit.geometry.lens import Lens, warp_through_lenses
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
        layout, pairing, labels, self.notes, self.unread, self.description = contents
        self._store, self.layout, self._labels = store, layout, labels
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
        return self.file_size(row, "image")

    @override
    def camera(self, row: int) -> Camera:
        if lens := self.lens(row, "image"):
            return lens.camera("image")
        raise self._lacks(f"calibration. State its lens under [image_lens] in {LAYOUT_FILE}")

    @override
    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        if modality == "image":
            return self.decode(row, "image")[band]
        return {"nir": self._nir, "label": self._label}[modality](row)[band]

    @override
    def encoded(self, row: int, modality: str) -> bytes:
        """Return the stored file if all libraries decode it to `pixels`, or else a new PNG."""
        file = self.file(row, modality)
        if modality == "image":
            if bands.is_stored_as_read(self._image_header(row), self.layout):
                return images.read_intact(file)
            return images.encode_png(self.decode(row, "image"))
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
            size = self.file_size(row, "nir")
            if self.layout.image_lens or self.layout.nir_lens:
                return self._registered(row, np.zeros(size[::-1], np.uint8))[1]
            return overlap(self._vis_from_nir, size, self.size(row))
        else:
            measured = self._registered(row, measured)[0]
        # A pixel that is blended with a missing one is darker than it should be.
        return np.asarray(measured == 255)

    @override
    def stamp(self, row: int) -> str:
        states = [self.file(row, role).state() for role in self._frames[row]]
        return repr((states, self._settings))

    @cached_property
    def _settings(self) -> str:
        # Job manifests store a hash of this text, so these reprs must stay as they are.
        return repr((self.layout, self._labels))

    def file(self, row: int, role: str) -> File:
        """Return a frame's `image`, `nir` or `label` file."""
        return File(self._store, self._frames[row][role])

    def file_size(self, row: int, role: str) -> images.Size:
        """Return the size of a frame's `image` or `nir` file, in the frame's orientation."""
        header = self._header(row, role)
        return images.oriented_size(header.size, self._orientation(row, role, header.orientation))

    def lens(self, row: int, role: str) -> Lens | None:
        """Return the stated lens of `image` or `nir`, after checking that it fits the file."""
        lens = self.layout.image_lens if role == "image" else self.layout.nir_lens
        if lens and (size := self.file_size(row, role)) != lens.size:
            cause = f"is {size[0]}x{size[1]}, but [{role}_lens] in {LAYOUT_FILE} is for size"
            raise DataError(self.file(row, role), f"{cause} = {list(lens.size)}")
        return lens

    def oriented_for_registration(self, rows: Iterable[int]) -> Self:
        """Return a copy that turns the files of these frames as it will with a registration.

        A registration of files with EXIF tags needs `orientation`, so the copy's layout states it.
        """
        files = [(row, role) for row in rows for role in ("image", "nir")]
        tags = {file: tag for file in files if (tag := self._header(*file).orientation) != UPRIGHT}
        reading = self.layout.orientation
        if tags and not reading:
            is_turned = any(self._orientation(*file, tag) != UPRIGHT for file, tag in tags.items())
            reading = "upright" if is_turned else "stored"
        folder, identity = copy.copy(self), Registration(((1, 0, 0), (0, 1, 0), (0, 0, 1)))
        folder.layout = replace(self.layout, orientation=reading, registration=identity)
        folder._orientations = LruCache()
        return folder

    def _header(self, row: int, role: str) -> ImageHeader:
        if role == "image":
            return self._image_header(row)
        return images.read_header(self.file(row, role))

    def _image_header(self, row: int) -> ImageHeader:
        return self._headers.get(row, lambda: images.read_header(self.file(row, "image")))

    def _orientation(self, row: int, role: str, tag: int) -> int:
        """Choose the orientation to apply to a frame's file, whose own EXIF tag is `tag`."""
        if tag == UPRIGHT and self._image_header(row).orientation == UPRIGHT:
            return UPRIGHT

        def choose() -> dict[str, int]:
            return orientation.choose(self._store, self._frames[row], self.layout, self._labels)

        return self._orientations.get(row, choose).get(role, UPRIGHT)

    def decode(self, row: int, role: str) -> Array:
        """Decode a frame's `image` or `nir` file, at full scale and in the frame's orientation."""
        file = self.file(row, role)
        known = self._image_header(row) if role == "image" else None
        values, header = bands.read_bands(file, self.layout, role, known)
        pixels = bands.full_scale(values, header, self.layout, role, file)
        if role == "nir":
            pixels = bands.one_band(pixels, file)
        return images.oriented(pixels, self._orientation(row, role, header.orientation))

    def _nir(self, row: int) -> Array:
        """Read the NIR image. It is warped to the colour image only if there is a registration."""
        nir = self.decode(row, "nir")
        if self._vis_from_nir is not None:
            return self._registered(row, nir)[0]
        if self.layout.nir_lens:
            cause = f"has a lens of its own in {LAYOUT_FILE}, so it needs a [registration]"
            raise DataError(self.file(row, "nir"), f"{cause}. `a2d2 calibrate nir` finds one")
        (height, width), size = nir.shape, self.size(row)
        if not (self.layout.nir_stretch or images.is_same_shape((width, height), size)):
            raise DataError(
                self.file(row, "nir"),
                f"is {width}x{height}, another shape than its image of {self._describe_size(row)}. "
                f"In {LAYOUT_FILE}, add the [registration] that `a2d2 calibrate nir` finds, or "
                "nir_stretch = true if both show the same field of view",
            )
        return nir

    def _registered(self, row: int, nir: Array) -> tuple[Array, Bools]:
        """Warp pixels of the NIR camera into the colour image, and mark those that they cover."""
        assert self._vis_from_nir is not None
        width, height = self.size(row)
        if any(lenses := (self.lens(row, "image"), self.lens(row, "nir"))):
            return warp_through_lenses(nir, self._vis_from_nir, (width, height), *lenses)
        return warp_nir(nir, self._vis_from_nir, width=width, height=height)

    def _measured_nir(self, row: int) -> Array | None:
        """Return 255 where the NIR file has a value and 0 elsewhere, or None if it has no gaps."""
        file = self.file(row, "nir")
        is_tiff = file.path.lower().endswith((".tif", ".tiff"))
        if not is_tiff or images.read_header(file).dtype in bands.PIXEL_TYPES:
            return None
        values, header = bands.read_bands(file, self.layout, "nir")
        if not (missing := np.atleast_3d(bands.missing(values, header)).any(axis=2)).any():
            return None
        measured = np.where(missing, np.uint8(0), np.uint8(255))
        return images.oriented(measured, self._orientation(row, "nir", header.orientation))

    def _label(self, row: int) -> Array:
        """Read the class ids in the frame's orientation, and check that they fit the image."""
        if self._labels is None:
            raise self._lacks("classes")
        file = self.file(row, "label")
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
