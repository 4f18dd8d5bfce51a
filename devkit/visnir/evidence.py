"""What a few of a folder's files tell about all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from devkit import images
from devkit.arrays import Array
from devkit.errors import DataError
from devkit.storage import File, Store
from devkit.taxonomy import IGNORE, Color, taxonomy
from devkit.visnir.classes import BLACK, Legend
from devkit.visnir.labels import present, stored_values
from devkit.visnir.layout import Layout

_PROBED_FILES = 5
_MOST_LISTED = 64
_ALSO_IN_PASCAL_VOC = {BLACK, (0, 128, 0), (128, 0, 128)}


def probe(store: Store, paths: Sequence[str], read: Callable[[File], Array]) -> Iterator[Array]:
    """Some files, spread over the folder. A damaged one fails its own frame, not the opening."""
    for path in paths[:: len(paths) // _PROBED_FILES + 1]:
        with suppress(DataError):
            yield read(File(store, path))


def has_tas500_colors(store: Store, labels: Sequence[str]) -> bool:
    """Whether most colours are TAS500's, be they painted or in a palette."""
    colors = _values(probe(store, labels, images.read))[1] - _ALSO_IN_PASCAL_VOC
    known = len(colors.intersection(taxonomy("tas500").colors))
    return known >= 2 and 3 * known >= 2 * len(colors)


def unnamed_classes(store: Store, labels: Sequence[str], layout: Layout) -> DataError:
    """The error for labels without classes. It lists their values, ready to be named."""
    legend = Legend.of(["unnamed"], [])
    numbers, colors = _values(probe(store, labels, lambda file: stored_values(file, legend)[0]))
    classes: list[str] | dict[str, int | str]
    if colors:
        listed = enumerate(sorted(colors)[:_MOST_LISTED])
        classes = {f"class {place}": f"#{bytes(color).hex()}" for place, color in listed}
    elif (last := max(numbers - {IGNORE}, default=0)) < _MOST_LISTED and numbers != {0, IGNORE}:
        classes = [f"class {number}" for number in range(last + 1)]
    else:
        classes = {f"class {number}": number for number in sorted(numbers)[:_MOST_LISTED]}
    return DataError(
        store,
        f"has labels such as {labels[0]}, but nothing says what their values mean. Pass classes= "
        "(--classes) with the names in id order or a taxonomy such as tas500, or describe the "
        f"folder. {replace(layout, classes=classes).as_advice()}",
    )


def _values(labels: Iterator[Array]) -> tuple[set[int], set[Color]]:
    numbers, colors = set[int](), set[Color]()
    for values in labels:
        if values.ndim == 2:
            numbers.update(present(values))
        else:
            packed = np.unique(images.as_8_bits(values[::2, ::2]) @ np.array([1 << 16, 1 << 8, 1]))
            colors.update((n >> 16, n >> 8 & 255, n & 255) for n in packed.tolist())
    return numbers, colors
