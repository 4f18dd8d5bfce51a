"""A folder of images as a source."""

import numpy as np

from devkit import images
from devkit.arrays import Array, Bools
from devkit.errors import DataError
from devkit.source import ALL_ROWS, Source
from devkit.storage import File, Store
from devkit.visnir import bands
from devkit.visnir.labels import Labels
from devkit.visnir.layout import NAME, Layout
from devkit.visnir.pairing import Pairing
from devkit.visnir.registration import overlap, warp_nir

_SHAPE_TOLERANCE = 0.02


class ImageFolder(Source):
    def __init__(
        self, store: Store, layout: Layout, pairing: Pairing, labels: Labels | None
    ) -> None:
        self._store, self._layout, self._labels = store, layout, labels
        self._frames = list(pairing.frames.values())
        self._vis_from_nir = layout.registration.vis_from_nir() if layout.registration else None
        self.roots, self.catalog = (str(store),), pairing.catalog()
        self.taxonomy = labels.taxonomy if labels else None

    def size(self, row: int) -> images.Size:
        return self.remember(("size", row), lambda: images.read_size(self._file(row, "image")))

    def pixels(self, row: int, modality: str, band: slice = ALL_ROWS) -> Array:
        read = {"image": self._image, "nir": self._nir, "label": self._label}[modality]
        return read(row)[band]

    def encoded(self, row: int, modality: str) -> bytes | None:
        file = self._file(row, modality)
        if modality == "image":
            return images.read_intact(file) if self._layout.image_bits in (None, 16) else None
        nir, stored = self._nir(row), images.decode(content := file.read(), file)
        # A small NIR image is worth keeping small, also once its channels or bits are put right.
        return content if np.array_equal(nir, stored) else images.encode_png(nir)

    def nir_mask(self, row: int) -> Bools | None:
        if self._vis_from_nir is None:
            return None
        return overlap(self._vis_from_nir, images.read_size(self._file(row, "nir")), self.size(row))

    def stamp(self, row: int) -> str:
        states = [self._file(row, role).state() for role in self._frames[row]]
        return repr((states, self.remember("settings", lambda: repr((self._layout, self._labels)))))

    def _file(self, row: int, role: str) -> File:
        return File(self._store, self._frames[row][role])

    def _image(self, row: int) -> Array:
        file = self._file(row, "image")
        return bands.full_scale(images.read(file), self._layout.image_bits, file)

    def _nir(self, row: int) -> Array:
        file = self._file(row, "nir")
        nir = bands.one_band(images.read(file), self._layout.nir_channel, file)
        nir = bands.full_scale(nir, self._layout.nir_bits, file)
        if self._vis_from_nir is None:
            self._require_same_field(row, nir)
            return nir
        width, height = self.size(row)
        return warp_nir(nir, self._vis_from_nir, width=width, height=height)[0]

    def _require_same_field(self, row: int, nir: Array) -> None:
        (width, height), (nir_height, nir_width) = self.size(row), nir.shape[:2]
        off = abs(nir_width * height / width - nir_height)
        if off > 1 + _SHAPE_TOLERANCE * nir_height and not self._layout.nir_stretch:
            raise DataError(
                self._file(row, "nir"),
                f"is {nir_width}x{nir_height}, another shape than its image of {width}x{height}. "
                f"In {NAME}, add [registration], or nir_stretch = true if both show the same field",
            )

    def _label(self, row: int) -> Array:
        if self._labels is None:
            raise self._lacks("classes")
        file = self._file(row, "label")
        label = self._labels.read(file, self._frames[row]["image"])
        if label.shape[::-1] != (size := self.size(row)):
            shapes = "is {}x{}, but its image is {}x{}".format(*label.shape[::-1], *size)
            raise DataError(file, f"{shapes}. Export both at one size")
        return label
