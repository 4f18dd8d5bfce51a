"""Decide how a folder of predicted PNG masks stores its classes, and decode them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import numpy as np

from baselines.prediction_files import CLASSES_FILE, SPLIT_FILE, PredictionFolder
from baselines.selection import BlockSplit
from devkit.arrays import UInt8s
from devkit.core.taxonomy import Taxonomy, taxonomy
from devkit.datasets.image_folder.classes import Legend
from devkit.datasets.image_folder.labels import Palettes, read_label
from devkit.errors import (
    MAX_SETTINGS_BYTES,
    MAX_SPLIT_BYTES,
    DataError,
    RequestError,
    UnknownClassError,
    reading,
)
from devkit.formats.text import parse_json
from devkit.reporting import warn
from devkit.storage import File
from devkit.storage.folder import file_at, names_a_file
from tasnir_a2d2.export.cityscapes import LABEL_IDS

_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_CITYSCAPES_IDS = 34  # its label ids, of which 19 are scored
Decoder = Callable[[File], UInt8s]
T = TypeVar("T")


def recorded_split(folder: PredictionFolder) -> BlockSplit | None:
    """Read the split that `predict` recorded beside its masks, for data that has none."""
    return _read_json(folder, SPLIT_FILE, BlockSplit, MAX_SPLIT_BYTES)


def mask_decoder(folder: PredictionFolder, files: Iterable[File], classes: Taxonomy) -> Decoder:
    """Make the reader of a folder's masks, which hold ids, palette indices or colours.

    Returns:
        A function that reads a file as (H, W) class ids.

    Raises:
        RequestError: `predict` recorded other classes in the folder.
    """
    recorded = _read_json(folder, CLASSES_FILE, tuple[str, ...], MAX_SETTINGS_BYTES)
    if recorded not in (None, classes.names):
        raise RequestError(
            f"{folder.store.root / CLASSES_FILE} lists other classes than the data's "
            f"{classes.name}. Choose the same classes with --taxonomy."
        )
    binary = None if recorded else _binary_legend(files, classes)
    return partial(_read_mask, classes, binary or Legend.of(classes, ignore=[]), Palettes(classes))


def cityscapes_decoder(files: Iterable[File], classes: Taxonomy) -> Decoder:
    """Make the reader of results for a Cityscapes export. Tools write label ids or train ids.

    Returns:
        A function that reads a file as (H, W) ids of `classes`.

    Raises:
        DataError: The values could be either kind of id.
    """
    cityscapes = taxonomy("cityscapes")
    label_ids = LABEL_IDS[: len(cityscapes)].tolist()
    as_stored = Legend.of([str(value) for value in range(_CITYSCAPES_IDS)], ignore=[])
    only_label_ids = [value for value in label_ids if value >= len(cityscapes)]
    only_train_ids = [value for value in range(1, len(cityscapes)) if value not in label_ids]
    for file in files:  # most pixels decide, since some tools write the train id 19 for no class
        counts = np.bincount(read_label(file, as_stored).ravel(), minlength=256)
        counts[len(cityscapes)] = 0
        if lead := counts[only_label_ids].sum() - counts[only_train_ids].sum():
            break
    else:
        cause = "and the other masks could hold Cityscapes' label ids or its train ids"
        raise DataError(file, f"{cause}. Score more frames")
    table = np.full(256, 255, np.uint8)
    for train_id, name in enumerate(cityscapes.names):
        if name in classes.names:
            table[label_ids[train_id] if lead > 0 else train_id] = classes.index(name)
    return partial(_read_through, table, as_stored)


def _read_through(table: UInt8s, legend: Legend, file: File) -> UInt8s:
    return table[read_label(file, legend)]


def _read_json(folder: PredictionFolder, name: str, kind: type[T], most_bytes: int) -> T | None:
    if not names_a_file(file := folder.store.root / name):
        return None
    with reading(file, f"the {name} of `a2d2 predict`"):
        return parse_json(file_at(file).read(most_bytes), kind)


def _read_mask(classes: Taxonomy, legend: Legend, palettes: Palettes, file: File) -> UInt8s:
    names = classes.names
    try:
        ids = read_label(file, legend)
    except UnknownClassError as error:
        raise DataError(file, f"{error.cause}. Does --taxonomy name the tool's classes?") from None
    # A quantiser or a PNG optimiser may have renumbered the palette indices.
    colors = palettes.add(file, ids)
    black_second = len(names) == len(colors) == 2 and colors[1] == _BLACK != colors[0]
    if black_second and not _is_bright_first(classes):
        cause = f"has black at index 1, which may mean {names[0]} or {names[1]}"
        raise DataError(file, f"{cause}. Save the masks as grey class ids")
    return ids


def _binary_legend(files: Iterable[File], classes: Taxonomy) -> Legend | None:
    """Return the legend of two classes stored as 0 and 255, if the masks are stored that way."""
    if len(classes) != 2:
        return None
    dark, bright = classes.names[::-1] if _is_bright_first(classes) else classes.names
    legend = Legend.of({name: 255 * (name == bright) for name in classes.names}, ignore=[])
    try:
        with_255 = sum(classes.index(bright) in read_label(file, legend) for file in files)
    except UnknownClassError:
        return None
    if with_255:
        warn(f"The masks hold only 0 and 255. They are read as {dark} and {bright}.")
    return legend if with_255 else None


def _is_bright_first(classes: Taxonomy) -> bool:
    """Tell whether the colours of two classes show that the second is the black background."""
    return classes.colors[0] == _WHITE or classes.colors[1] == _BLACK
