"""Label files of ids, palette indices or colours, as class ids."""

import cv2
import numpy as np

from devkit import images
from devkit.arrays import Array, Bools, UInt8s
from devkit.colors import ids_from_colors
from devkit.errors import DataError, UnknownClassError, reading
from devkit.storage import File
from devkit.taxonomy import IGNORE
from devkit.visnir.classes import BLACK, Legend
from devkit.visnir.layout import Layout


class Labels:
    """Reads the label files of one folder."""

    def __init__(self, layout: Layout, legend: Legend) -> None:
        self._layout, self._legend, self.taxonomy = layout, legend, legend.taxonomy

    def __repr__(self) -> str:
        return repr(self._legend)

    def read(self, file: File, image: str) -> UInt8s:
        try:
            return read_label(file, self._legend)
        except UnknownClassError as error:
            advice = self._layout.as_advice()
            cause = f"{error.cause}. Or add what is missing to classes or ignore. {advice}"
            raise UnknownClassError(file, cause) from None


def read_label(file: File, legend: Legend) -> UInt8s:
    """(H, W) ids. Transparent pixels were never painted, and are ignored."""
    values, transparent = stored_values(file, legend)
    if transparent is None:
        return _ids(values, legend, file)
    values[transparent] = BLACK if values.ndim == 3 else next(iter(legend.numbers))
    return np.where(transparent, np.uint8(IGNORE), _ids(values, legend, file))


def stored_values(file: File, legend: Legend) -> tuple[Array, Bools | None]:
    """(H, W) numbers or (H, W, 3) colours, whichever the file means; and where it is clear."""
    content = file.read()
    values, transparent = _decode(content, file, legend)
    if values.ndim == 3 and (grey := only_channel(values)) is not None:
        # Editors save ids as three equal channels, but asphalt and gravel are grey as well.
        painted = legend.has_own_colors and all(
            (value,) * 3 in legend.colors for value in present(grey)
        )
        values = values if painted else grey
    return values, transparent


def only_channel(pixels: Array) -> Array | None:
    """(H, W), if the three channels are equal."""
    red, green, blue = cv2.split(pixels)
    return red if np.array_equal(red, green) and np.array_equal(red, blue) else None


def present(numbers: Array) -> list[int]:
    return [int(number) for number in np.flatnonzero(np.bincount(numbers.ravel()))]


def _decode(content: bytes, file: File, legend: Legend) -> tuple[Array, Bools | None]:
    if images.plain_png_mode(content):
        return images.decode(content, file), None
    images.read_size(file)  # refuses a huge picture
    with reading(file, "an image"), images.opened(content, file) as image:
        if image.format not in ("PNG", "TIFF"):
            raise DataError(file, "is a JPEG, which changes values. Use the original label")
        clear = np.asarray(image.getchannel("A")) == 0 if image.mode in ("LA", "RGBA") else None
        if image.mode == "P":
            palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
            indices = np.array(image)
            return palette[indices] if _means_colors(palette, legend) else indices, None
        if image.mode == "I":  # as NumPy's default integers are saved
            if (ids := np.array(image)).min() < 0 or ids.max() >= 1 << 16:
                raise DataError(file, "has values outside 0 to 65535. Save ignored pixels as 255")
            return ids.astype(np.uint16), None
        if image.mode == "1":
            return np.array(image, np.uint8) * np.uint8(1 if 1 in legend.numbers else 255), None
    return images.decode(content, file), clear


def _means_colors(palette: UInt8s, legend: Legend) -> bool:
    """Indices are ids, as in Pascal VOC, unless a PNG optimiser may have renumbered them."""
    entries = [(red, green, blue) for red, green, blue in palette.tolist()]
    if entries[: len(legend.taxonomy)] == list(legend.taxonomy.colors):
        return False
    used = set(entries) - {BLACK}
    if all(len(set(color)) == 1 and color[0] in legend.numbers for color in used):
        return True
    return 2 * len(used.intersection(legend.colors)) >= len(used)


def _ids(values: Array, legend: Legend, file: File) -> UInt8s:
    if values.ndim == 3:
        return ids_from_colors(images.as_8_bits(values), legend.colors, file)
    table = np.full(max(np.iinfo(values.dtype).max, *legend.numbers) + 1, -1, np.int16)
    table[list(legend.numbers)] = list(legend.numbers.values())
    ids = cv2.LUT(values, table[:256]) if values.dtype == np.uint8 else table[values]
    if ids.min() < 0:
        strange = ", ".join(map(str, present(values[ids < 0])[:20]))
        raise UnknownClassError(
            file, f"has values that belong to none of the {len(legend.taxonomy)} classes: {strange}"
        )
    return ids.astype(np.uint8)
