"""A folder's images as its cameras took them, and its `dataset.toml` with a new registration."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import tomlkit

from devkit.arrays import Array, Floats
from devkit.core.dataset import Dataset
from devkit.datasets.image_folder.layout import LAYOUT_FILE, normalised_key
from devkit.datasets.image_folder.source import ImageFolder
from devkit.errors import MAX_SETTINGS_BYTES, DataError, MissingError, RequestError, reading
from devkit.formats.text import decode_text
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window


@dataclass(frozen=True, eq=False)
class UnregisteredPairs:
    """Some frames of an image folder that have NIR, before any registration."""

    folder: ImageFolder
    rows: dict[str, int]
    """The row of each frame in the catalog, by its key."""
    stated: Floats | None
    """The `vis_from_nir` that the folder states now, if any."""

    @classmethod
    def of(cls, dataset: Dataset, most: int) -> Self:
        """Choose up to `most` frames with NIR, evenly spaced, from one folder without a view."""
        if not len(frames := dataset[dataset.has("nir")]):
            raise MissingError("No selected frame has NIR. `a2d2 info` shows what there is.")
        if not isinstance(folder := dataset.source, ImageFolder):
            raise RequestError(
                f"A registration belongs in the {LAYOUT_FILE} of one folder of images, but this is "
                f"{', '.join(dataset.roots)}. Open the folder that holds the cameras' own files."
            )
        if dataset.view.steps or dataset.view.undistort:
            raise RequestError(
                "A registration is found for the stored images, so they cannot be cropped, resized "
                f"or undistorted here. The lenses in {LAYOUT_FILE} are always used."
            )
        places = np.linspace(0, len(frames) - 1, min(most, len(frames))).round().astype(int)
        rows = {sample.key: sample.row for sample in frames[places]}
        stated = folder.layout.registration.vis_from_nir() if folder.layout.registration else None
        return cls(folder.oriented_for_registration(rows.values()), rows, stated)

    @property
    def description_path(self) -> str:
        """The path at which the folder's `dataset.toml` is, or would be."""
        return str(self.folder.description or f"{self.folder.roots[0]}/{LAYOUT_FILE}")

    def read(self, key: str) -> tuple[Array, Array]:
        """Read a frame's image and NIR, each without the distortion of its stated lens."""
        return self._read(key, "image"), self._read(key, "nir")

    def description_with(self, vis_from_nir: Floats) -> str:
        """Return the folder's `dataset.toml` with this registration. Its comments are kept."""
        document = tomlkit.document()
        if file := self.folder.description:
            with reading(file, "TOML"):
                text = decode_text(file.read(MAX_SETTINGS_BYTES))
                document = tomlkit.parse(text.replace("\r\n", "\n"))
        written = {normalised_key(key): key for key in document}
        if "registration" in written:
            del document[written["registration"]]
        if (orientation := self.folder.layout.orientation) and "orientation" not in written:
            document["orientation"] = orientation
        rows = "".join(f"    {[float(f'{v:.10g}') for v in row]},\n" for row in vis_from_nir)
        table = f"[registration]  # found by `a2d2 calibrate nir`\nhomography = [\n{rows}]\n"
        return f"{document.as_string().rstrip()}\n\n{table}".lstrip()

    def _read(self, key: str, role: str) -> Array:
        row, first = self.rows[key], next(iter(self.rows.values()))
        size, usual = (self.folder.file_size(one, role) for one in (row, first))
        if size != usual:
            raise DataError(
                self.folder.file(row, role),
                f"is {size[0]}x{size[1]}, but {self.folder.file(first, role).path} is "
                f"{usual[0]}x{usual[1]}. One registration holds for one size of each camera",
            )
        pixels, lens = self.folder.decode(row, role), self.folder.lens(row, role)
        return Warp(Window(*size), lens.camera(role)).bilinear(pixels) if lens else pixels
