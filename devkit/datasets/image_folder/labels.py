"""Label images, which hold class ids, palette indices or colours.

This module reads them as class ids, and tells them from photographs by their content.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from msgspec import structs
from typing_extensions import override

from devkit.arrays import Array, Bools, RunLengths, UInt8s
from devkit.core.taxonomy import IGNORE, Color, Taxonomy, ids_from_colors, taxonomy
from devkit.datasets.image_folder.classes import BLACK, ClassTable, Legend, hex_color
from devkit.datasets.image_folder.layout import Layout, LayoutError, Value
from devkit.datasets.image_folder.pairing import probe, spread
from devkit.errors import DataError, UnknownClassError, reading
from devkit.formats import images
from devkit.storage import File, Store

_MAX_PROBED, _MAX_PALETTES, _MAX_LISTED = 32, 8, 64
_PALETTE_PNG = b"\x03"  # the colour type in the header
_ALSO_IN_PASCAL_VOC = {BLACK, (0, 128, 0), (128, 0, 128)}
_MASK_FLATNESS = 0.85  # the smallest share of a mask's pixels that equal their right neighbour
_JPEG_NOISE = 4  # of 255


class Labels(Protocol):
    """A reader of one folder's labels. Its `repr` changes when the meaning of the labels does."""

    taxonomy: Taxonomy

    def read(self, file: File, image: str) -> tuple[UInt8s, int]:
        """Read a frame's (H, W) class ids as stored, and the label file's EXIF orientation."""


class _StoredLabel(NamedTuple):
    """The content of a label file, before its values are mapped to class ids."""

    values: Array
    """The (H, W) numbers or the (H, W, 3) colours."""
    transparent: Bools | None
    orientation: int


class Masks(Labels):
    """The reader of a folder's label images.

    A single file does not show whether 255 or black means "ignore". When the first such pixel is
    read, its file and a sample of the other files decide this for the whole folder.
    """

    def __init__(self, paths: Sequence[str], layout: Layout, legend: Legend) -> None:
        self._sample = spread(paths, _MAX_PROBED)
        self._layout, self._stated, self._legend = layout, legend, legend
        self.taxonomy, self._are_palettes_checked = legend.taxonomy, False

    def __repr__(self) -> str:
        return repr((self.taxonomy, self._stated.numbers, self._stated.colors))

    @override
    def read(self, file: File, image: str) -> tuple[UInt8s, int]:
        values, _, orientation = label = _read_stored(file, self._legend)
        if not self._are_palettes_checked:
            self._check_palettes(file)
        if values.ndim == 3 and BLACK in self._legend.assumed:
            self._legend = self._legend_for_black(file)
        elif values.ndim == 2 and IGNORE in self._legend.assumed and values.max() == IGNORE:
            self._legend = self._legend_for_255(file)
        try:
            return _opaque_ids(label, self._legend, file), orientation
        except UnknownClassError as error:
            paths = [file.path, *self._sample]
            suggestion = with_values_named(file.store, paths, self._layout, self._legend)
            cause = f"{error.cause}. Or add what is missing to classes or ignore"
            raise UnknownClassError(file, f"{cause}. {suggestion.as_advice()}") from None

    def _check_palettes(self, file: File) -> None:
        """Check that a sample of the label files agrees on the colour of each palette index."""

        def indices(other: File) -> tuple[File, Array | None]:
            is_indexed = other.read()[25:26] == _PALETTE_PNG
            return other, _read_stored(other, self._legend).values if is_indexed else None

        palettes = Palettes(self.taxonomy)
        for other, values in probe(file.store, self._sample, indices, _MAX_PALETTES):
            if values is None:
                break
            if values.ndim == 2:
                palettes.add(other, values)
        self._are_palettes_checked = True

    def _legend_for_255(self, file: File) -> Legend:
        """Decide whether 255 is ignored or is the second of two classes, or raise an error."""
        legend = replace(self._legend, assumed=self._legend.assumed - {IGNORE})
        names, has_others = self.taxonomy.names, False
        for values, _, _ in self._probe(file):
            found = set(_distinct_numbers(values)) if values.ndim == 2 else set()
            ids = {legend.numbers.get(value) for value in found} - {0, IGNORE}
            if ids and (IGNORE in found or len(names) > 2):
                return legend
            has_others |= bool(ids)
        if len(names) == 2 and not has_others and legend.numbers.get(1) == 1:
            numbers = {value: id_ for value, id_ in legend.numbers.items() if value != 1}
            return replace(legend, numbers=numbers | {IGNORE: 1})
        own: list[Value] = [value for value, id_ in legend.numbers.items() if id_ == 1]
        second: ClassTable = (
            {names[1]: [*own, IGNORE]} if len(names) == 2 else {"class 255": [IGNORE]}
        )
        raise self._ambiguity_error(file, "255", _class_table(legend, colors=False) | second)

    def _legend_for_black(self, file: File) -> Legend:
        """Confirm that black is ignored, or raise an error if it may be a class."""
        shares = [
            np.mean(~values.any(axis=2) & (True if transparent is None else ~transparent))
            for values, transparent, _ in islice(self._probe(file), 1, 6)
            if values.ndim == 3
        ]
        if sum(shares) > len(shares) * (0.5 if len(self.taxonomy) > 1 else 0):
            table = {"background": "#000000"} | _class_table(self._legend, colors=True)
            raise self._ambiguity_error(file, '"#000000"', table)
        return replace(self._legend, assumed=self._legend.assumed - {BLACK})

    def _probe(self, file: File) -> Iterator[_StoredLabel]:
        paths, read = [file.path, *self._sample], partial(_read_stored, legend=self._legend)
        return probe(file.store, paths, read, len(paths))

    def _ambiguity_error(self, file: File, value: str, classes: ClassTable) -> LayoutError:
        cause = (
            f"has pixels of {value}, which may be a class or may be ignored. "
            f"If they are ignored, write ignore = {value} instead of naming them"
        )
        return LayoutError(file, cause, self._layout.with_classes(classes))


class Palettes:
    """A check that masks with a palette show each class in one colour.

    A quantiser or a PNG optimiser renumbers the colours of each file. The indices are then not
    class ids.
    """

    def __init__(self, taxonomy: Taxonomy) -> None:
        self._names = taxonomy.names
        self._first: dict[int, tuple[Color, File]] = {}

    def add(self, file: File, ids: UInt8s) -> list[Color]:
        """Check a file with these class ids, and return the colours that are known so far."""
        with reading(file, "an image"), images.opened(file.read(), file) as image:
            colors = np.asarray(image.convert("RGBA")).reshape(-1, 4) if image.mode == "P" else None
        if colors is not None:
            places = np.full(256, -1)
            places[ids.ravel()] = np.arange(ids.size)
            for id_ in np.flatnonzero(places[: len(self._names)] >= 0).tolist():
                color = tuple(colors[places[id_], :3].tolist())
                first, other = self._first.setdefault(id_, (color, file))
                if color != first:
                    cause = (
                        f"gives the index of {self._names[id_]} another colour than {other} does"
                    )
                    advice = "Save the masks as grey class ids, or give the classes their colours"
                    raise DataError(file, f"{cause}, so indices and colours disagree. {advice}")
        return [color for _, (color, _) in sorted(self._first.items())]


def read_label(file: File, legend: Legend) -> UInt8s:
    """Read a label image as (H, W) class ids. Transparent pixels get 255, for ignore."""
    return _opaque_ids(_read_stored(file, legend), legend, file)


def _read_stored(file: File, legend: Legend) -> _StoredLabel:
    """Read a label file as numbers or as colours, whichever the legend suggests that it means."""
    content, palette, transparent = file.read(), None, None
    if images.plain_png_mode(content):
        values, header = images.decode_bands(content, file)
    else:
        header = images.decode_header(content, file)  # this also refuses a huge image
        is_tiff = content.startswith(images.TIFF_SIGNATURES)
        decode = images.decode_tiff_label if is_tiff else _decode_png
        values, palette, transparent = decode(content, file)
    if palette is not None and _means_colors(palette, values, legend):
        values = palette[values.astype(np.intp)]
    elif values.dtype == bool:
        values = values * np.uint8(1 if 1 in legend.numbers else 255)
    if values.ndim == 3 and (grey := images.only_channel(values)) is not None:
        # Editors save ids as three equal channels, but asphalt and gravel are grey as well.
        painted = legend.has_own_colors and all(
            (value,) * 3 in legend.colors for value in _distinct_numbers(grey)
        )
        values = values if painted else grey
    return _StoredLabel(values, transparent, header.orientation)


def _decode_png(content: bytes, file: File) -> tuple[Array, UInt8s | None, Bools | None]:
    """Decode a PNG label to its stored values, its palette and its mask of transparent pixels."""
    with reading(file, "an image"), images.opened(content, file) as image:
        if image.format != "PNG":
            raise DataError(file, "is a JPEG, which changes values. Use the original label")
        if image.mode == "P":
            return np.array(image), np.array(image.getpalette(), np.uint8).reshape(-1, 3), None
        if image.mode == "1":
            return np.array(image, np.uint8) > 0, None, None
        alpha = np.asarray(image.getchannel("A")) if image.mode in ("LA", "RGBA") else None
    return images.decode(content, file), None, None if alpha is None else alpha == 0


def _means_colors(palette: UInt8s, indices: Array, legend: Legend) -> bool:
    """Return whether the colours of a palette give the classes, and not its indices."""
    # The indices are the ids, as in Pascal VOC, unless an optimiser may have renumbered them.
    entries = [(red, green, blue) for red, green, blue in palette.tolist()]
    if entries[: (count := len(legend.taxonomy))] == list(legend.taxonomy.colors):
        # A quantiser may hit the classes' order by chance, and then put black, for ignore, next.
        is_black_next = count not in legend.numbers and entries[count:][:1] == [BLACK]
        return is_black_next and int(indices.max()) == count
    used = set(entries) - {BLACK}
    if all(len(set(color)) == 1 and color[0] in legend.numbers for color in used):
        return True
    return 2 * len(used.intersection(legend.colors)) >= len(used)


def _opaque_ids(label: _StoredLabel, legend: Legend, file: File) -> UInt8s:
    """Map stored values to class ids, and give 255 to the transparent pixels."""
    values, transparent, _ = label
    if transparent is None:
        return _class_ids(values, legend, file)
    values[transparent] = BLACK if values.ndim == 3 else next(iter(legend.numbers))
    return np.where(transparent, np.uint8(IGNORE), _class_ids(values, legend, file))


def _class_ids(values: Array, legend: Legend, file: File) -> UInt8s:
    """Map stored numbers or colours to class ids, or raise an `UnknownClassError`."""
    if values.ndim == 3:
        return ids_from_colors(images.as_8_bits(values), legend.colors, file)
    table = np.full(max(np.iinfo(values.dtype).max, *legend.numbers) + 1, -1, np.int16)
    table[list(legend.numbers)] = list(legend.numbers.values())
    ids = cv2.LUT(values, table[:256]) if values.dtype == np.uint8 else table[values]
    if ids.min() < 0:
        unknown = ", ".join(map(str, _distinct_numbers(values[ids < 0])[:20]))
        raise UnknownClassError(
            file, f"has values that belong to none of the {len(legend.taxonomy)} classes: {unknown}"
        )
    return ids.astype(np.uint8)


def with_values_named(
    store: Store, paths: Sequence[str], layout: Layout, legend: Legend | None
) -> Layout:
    """Suggest a layout that gives a class to each value in a sample of the label files."""
    read = partial(_read_stored, legend=legend or Legend.of(["unnamed"], []))
    labels = probe(store, paths, read, 2 * _MAX_PROBED)
    numbers, colors = _distinct_values(label.values for label in labels)
    if 0 < max(numbers - {IGNORE}, default=0) < _MAX_LISTED or numbers == {IGNORE}:
        numbers.discard(IGNORE)  # beside small ids, it means "ignore"
    classes: list[str] | ClassTable
    if not legend and not colors and max(numbers, default=0) < _MAX_LISTED:
        classes = [f"class {number}" for number in range(max(numbers, default=0) + 1)]
        return structs.replace(layout, classes=classes)
    found: list[Value] = [hex_color(color) for color in sorted(colors)] or [*sorted(numbers)]
    if legend and len(found) == len(legend.taxonomy) and not isinstance(layout.classes, dict):
        classes = dict(zip(legend.taxonomy.names, found, strict=True))
    else:
        classes = _class_table(legend, colors=bool(colors)) if legend else {}
        known = {*map(hex_color, legend.colors), *legend.numbers} if legend else set()
        classes |= {f"class {v}": v for v in found[:_MAX_LISTED] if v not in known}
    return layout.with_classes(classes)


def _class_table(legend: Legend, *, colors: bool) -> ClassTable:
    """Return the stored colours, or else the stored numbers, of each class by its name."""
    ids: dict[Value, int] = {hex_color(color): id_ for color, id_ in legend.colors.items()}
    ids = ids if colors else dict[Value, int](legend.numbers.items())
    names = enumerate(legend.taxonomy.names)
    table = {name: [value for value in ids if ids[value] == id_] for id_, name in names}
    return {name: v if len(v) > 1 else v[0] for name, v in table.items() if v}


def has_tas500_colors(store: Store, paths: Sequence[str]) -> bool:
    """Return whether most colours in a sample of the label files are those of TAS500."""
    colors = _distinct_values(probe(store, paths, images.read))[1] - _ALSO_IN_PASCAL_VOC
    known = len(colors.intersection(taxonomy("tas500").colors))
    return known >= 2 and 3 * known >= 2 * len(colors)


def _distinct_values(labels: Iterable[Array]) -> tuple[set[int], set[Color]]:
    """Collect the numbers of the grey labels, and the colours of the RGB labels."""
    numbers, colors = set[int](), set[Color]()
    for values in labels:
        if values.ndim == 2:
            numbers.update(_distinct_numbers(values))
        else:
            packed = images.as_8_bits(values) @ np.array([1 << 16, 1 << 8, 1], np.int32)
            found = np.unique(RunLengths.of(packed).values(packed))
            colors.update((n >> 16, n >> 8 & 255, n & 255) for n in found.tolist())
    return numbers, colors


def _distinct_numbers(numbers: Array) -> list[int]:
    return [int(number) for number in np.flatnonzero(np.bincount(numbers.ravel()))]


def are_masks(store: Store, paths: Sequence[str]) -> bool:
    """Return whether a series of files are masks, judged by the first probed one with content."""
    return next((found for found in probe(store, paths, _is_mask) if found is not None), False)


def have_same_borders(store: Store, one: str, other: str) -> bool:
    """Return whether two masks have the same region borders, as two forms of one label do."""
    try:
        first, second = (_row_differences(images.read(File(store, p))) > 0 for p in (one, other))
    except DataError:
        return False
    # Two classes may share a colour, so some borders may be missing.
    return first.shape == second.shape and bool(
        0.9 * np.sum(first | second) <= np.sum(first & second)
    )


def _is_mask(file: File) -> bool | None:
    """Return whether an image has few colours in flat regions, or None if it is blank."""
    pixels = np.atleast_3d(images.read(file))[::4]
    if (pixels == pixels[0, 0]).all():
        return None
    is_lossy = file.name.lower().endswith((".jpg", ".jpeg"))
    if np.mean(_row_differences(pixels) <= _JPEG_NOISE * is_lossy) < _MASK_FLATNESS:
        return False
    colors = pixels[:, ::3].reshape(-1, pixels.shape[2]) >> 4 * is_lossy
    counts = np.sort(np.unique(colors, axis=0, return_counts=True)[1])
    return bool(counts[-2:].sum() > 0.95 * counts.sum() if is_lossy else len(counts) <= 256)


def _row_differences(pixels: Array) -> Array:
    """Return how much each pixel differs from the next in its row."""
    return np.asarray(np.abs(np.diff(np.atleast_3d(pixels).astype(np.int32), axis=1)).max(axis=2))
