"""Label files of ids, palette indices or colours, as class ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Protocol

import cv2
import numpy as np
from msgspec import structs

from devkit.arrays import Array, Bools, RunLengths, UInt8s
from devkit.core.taxonomy import IGNORE, Color, Taxonomy, ids_from_colors, taxonomy
from devkit.datasets.image_folder.classes import BLACK, ClassTable, Legend
from devkit.datasets.image_folder.layout import Layout, LayoutError, Value
from devkit.datasets.image_folder.pairing import probe, spread
from devkit.errors import DataError, UnknownClassError, reading
from devkit.formats import images
from devkit.storage import File, Store

_MOST_PROBED, _MOST_PALETTES, _MOST_LISTED = 32, 8, 64
_PALETTE_PNG = b"\x03"  # the colour type in the header
_ALSO_IN_PASCAL_VOC = {BLACK, (0, 128, 0), (128, 0, 128)}


class Labels(Protocol):
    """Reads the labels of one folder. Its `repr` changes when their meaning does."""

    taxonomy: Taxonomy

    def read(self, file: File, image: str) -> UInt8s:
        """Return the (H, W) class ids of the frame that has this label file and image path."""


class Masks:
    """The label pictures of one folder.

    One file cannot tell whether its 255 or black means "ignore". The first file that has such a
    pixel therefore settles the question for the folder, together with a sample of the others.
    """

    def __init__(self, paths: Sequence[str], layout: Layout, legend: Legend) -> None:
        self._sample = spread(paths, _MOST_PROBED)
        self._layout, self._stated, self._legend = layout, legend, legend
        self.taxonomy, self._are_palettes_checked = legend.taxonomy, False

    def __repr__(self) -> str:
        return repr((self.taxonomy, self._stated.numbers, self._stated.colors))

    def read(self, file: File, image: str) -> UInt8s:
        values, transparent = stored_values(file, self._legend)
        if not self._are_palettes_checked:
            self._check_palettes(file)
        if values.ndim == 3 and BLACK in self._legend.assumed:
            self._legend = self._with_black_settled(file)
        elif values.ndim == 2 and IGNORE in self._legend.assumed and values.max() == IGNORE:
            self._legend = self._with_255_settled(file)
        try:
            return _opaque_ids(values, transparent, self._legend, file)
        except UnknownClassError as error:
            suggestion = with_values_named(
                file.store, [file.path, *self._sample], self._layout, self._legend
            )
            cause = f"{error.cause}. Or add what is missing to classes or ignore"
            raise UnknownClassError(file, f"{cause}. {suggestion.as_advice()}") from None

    def _check_palettes(self, file: File) -> None:
        def indices(other: File) -> tuple[File, Array | None]:
            is_indexed = other.read()[25:26] == _PALETTE_PNG
            return other, stored_values(other, self._legend)[0] if is_indexed else None

        palettes = Palettes(self.taxonomy)
        for other, values in probe(file.store, self._sample, indices, _MOST_PALETTES):
            if values is None:
                break
            if values.ndim == 2:
                palettes.add(other, values)
        self._are_palettes_checked = True

    def _with_255_settled(self, file: File) -> Legend:
        legend = replace(self._legend, assumed=self._legend.assumed - {IGNORE})
        names, has_others = self.taxonomy.names, False
        for values, _ in self._probe(file):
            found = set(present(values)) if values.ndim == 2 else set()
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
        raise self._undecided(file, "255", _table(legend, colors=False) | second)

    def _with_black_settled(self, file: File) -> Legend:
        shares = [
            np.mean(~values.any(axis=2) & (True if transparent is None else ~transparent))
            for values, transparent in islice(self._probe(file), 1, 6)
            if values.ndim == 3
        ]
        if sum(shares) > len(shares) * (0.5 if len(self.taxonomy) > 1 else 0):
            table = {"background": "#000000"} | _table(self._legend, colors=True)
            raise self._undecided(file, '"#000000"', table)
        return replace(self._legend, assumed=self._legend.assumed - {BLACK})

    def _probe(self, file: File) -> Iterator[tuple[Array, Bools | None]]:
        paths, read = [file.path, *self._sample], partial(stored_values, legend=self._legend)
        return probe(file.store, paths, read, len(paths))

    def _undecided(self, file: File, value: str, classes: ClassTable) -> LayoutError:
        cause = (
            f"has pixels of {value}, which may be a class or may be ignored. "
            f"If they are ignored, say ignore = {value} instead of naming them"
        )
        return LayoutError(
            file, cause, structs.replace(self._layout, taxonomy=None, classes=classes)
        )


class Palettes:
    """Checks that masks with a palette show each class in one colour.

    A quantiser or a PNG optimiser numbers the colours of each file anew, and the indices are then
    no class ids.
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
    """(H, W) ids. Transparent pixels were never painted, and are ignored."""
    return _opaque_ids(*stored_values(file, legend), legend, file)


def has_tas500_colors(store: Store, paths: Sequence[str]) -> bool:
    """Whether most colours of some labels are TAS500's, be they painted or in a palette."""
    colors = _values(probe(store, paths, images.read))[1] - _ALSO_IN_PASCAL_VOC
    known = len(colors.intersection(taxonomy("tas500").colors))
    return known >= 2 and 3 * known >= 2 * len(colors)


def with_values_named(
    store: Store, paths: Sequence[str], layout: Layout, legend: Legend | None
) -> Layout:
    """Suggest a layout in which each value of some labels has a class, if only by a number."""
    read = partial(stored_values, legend=legend or Legend.of(["unnamed"], []))
    numbers, colors = _values(values for values, _ in probe(store, paths, read, 2 * _MOST_PROBED))
    if 0 < max(numbers - {IGNORE}, default=0) < _MOST_LISTED or numbers == {IGNORE}:
        numbers.discard(IGNORE)  # beside small ids, it means "ignore"
    classes: list[str] | ClassTable
    if not legend and not colors and max(numbers, default=0) < _MOST_LISTED:
        classes = [f"class {number}" for number in range(max(numbers, default=0) + 1)]
        return structs.replace(layout, classes=classes)
    found: list[Value] = [_as_text(color) for color in sorted(colors)] or [*sorted(numbers)]
    if legend and len(found) == len(legend.taxonomy) and not isinstance(layout.classes, dict):
        classes = dict(zip(legend.taxonomy.names, found, strict=True))
    else:
        classes = _table(legend, colors=bool(colors)) if legend else {}
        known = {*map(_as_text, legend.colors), *legend.numbers} if legend else set()
        classes |= {f"class {v}": v for v in found[:_MOST_LISTED] if v not in known}
    return structs.replace(layout, taxonomy=None, classes=classes)


def _table(legend: Legend, *, colors: bool) -> ClassTable:
    """Return each class with its stored colours or numbers."""
    ids: dict[Value, int] = {_as_text(color): id_ for color, id_ in legend.colors.items()}
    ids = ids if colors else dict[Value, int](legend.numbers.items())
    names = enumerate(legend.taxonomy.names)
    table = {name: [value for value in ids if ids[value] == id_] for id_, name in names}
    return {name: v if len(v) > 1 else v[0] for name, v in table.items() if v}


def _as_text(color: Color) -> str:
    return f"#{bytes(color).hex()}"


def _values(labels: Iterable[Array]) -> tuple[set[int], set[Color]]:
    numbers, colors = set[int](), set[Color]()
    for values in labels:
        if values.ndim == 2:
            numbers.update(present(values))
        else:
            packed = images.as_8_bits(values) @ np.array([1 << 16, 1 << 8, 1], np.int32)
            found = np.unique(RunLengths.of(packed).values(packed))
            colors.update((n >> 16, n >> 8 & 255, n & 255) for n in found.tolist())
    return numbers, colors


def _opaque_ids(values: Array, transparent: Bools | None, legend: Legend, file: File) -> UInt8s:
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
    is_tiff = content.startswith(images.TIFF_SIGNATURES)
    values, palette, clear = (images.decode_tiff_label if is_tiff else _decode_png)(content, file)
    if palette is not None and _means_colors(palette, values, legend):
        return palette[values.astype(np.intp)], clear
    if values.dtype == bool:
        return values * np.uint8(1 if 1 in legend.numbers else 255), clear
    return values, clear


def _decode_png(content: bytes, file: File) -> tuple[Array, UInt8s | None, Bools | None]:
    """Return the stored values, the palette and the transparent pixels."""
    images.read_size(file)  # refuses a huge picture
    with reading(file, "an image"), images.opened(content, file) as image:
        if image.format != "PNG":
            raise DataError(file, "is a JPEG, which changes values. Use the original label")
        if image.mode == "P":
            return np.array(image), np.array(image.getpalette(), np.uint8).reshape(-1, 3), None
        if image.mode == "1":
            return np.array(image, np.uint8) > 0, None, None
        clear = np.asarray(image.getchannel("A")) == 0 if image.mode in ("LA", "RGBA") else None
    return images.decode(content, file), None, clear


def _means_colors(palette: UInt8s, indices: Array, legend: Legend) -> bool:
    """Indices are ids, as in Pascal VOC, unless a PNG optimiser may have renumbered them."""
    entries = [(red, green, blue) for red, green, blue in palette.tolist()]
    if entries[: (count := len(legend.taxonomy))] == list(legend.taxonomy.colors):
        # A quantiser may hit the classes' order by chance, and then put black, for ignore, next.
        is_black_next = count not in legend.numbers and entries[count:][:1] == [BLACK]
        return is_black_next and int(indices.max()) == count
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
