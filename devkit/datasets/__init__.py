"""The registry of data set readers, and `open`, which finds the one for each path."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import TypeVar, get_args

from devkit.core.combined import Combined
from devkit.core.dataset import Dataset
from devkit.core.source import OpenRequest, Source, Stored
from devkit.core.taxonomy import Classes
from devkit.datasets.a2d2.calibration import read_calibration
from devkit.datasets.a2d2.index import CALIBRATION_NAME, Scope
from devkit.datasets.remote import LazyDataset
from devkit.errors import MissingError, RequestError, unknown
from devkit.reporting import warn
from devkit.storage.accounting import Account, merge_unread
from devkit.storage.locations import Location, file_in, is_url, store_at

_BUILT_IN = (
    "devkit.datasets.pack.source:PackSource",
    "devkit.datasets.a2d2.source:A2D2Source",
    "devkit.datasets.image_folder.source:ImageFolder",  # the last, since it takes any folder
)
"""The readers in the order in which they are asked. Each is imported only when its turn comes."""
_registered: list[type[Source]] = []
_PLUGINS_VARIABLE = "A2D2_PLUGINS"
_ONLY_FOR_A2D2 = "calibration and stored apply to A2D2's own files. Other data brings its own."
_UNUSED_OPTIONS = {
    "calibration": _ONLY_FOR_A2D2,
    "stored": _ONLY_FOR_A2D2,
    "classes": "The classes of this data are built in. For others, use relabeled() (--taxonomy).",
}
SourceType = TypeVar("SourceType", bound=type[Source])


def register(source_type: SourceType) -> SourceType:
    """Let `open` read a new kind of data set. Use it as a class decorator.

    For the `a2d2` command, name the class's module in the environment variable `A2D2_PLUGINS`.

    Args:
        source_type: A subclass of `Source` or `FileSource`. It is asked before the built-in ones.

    Returns:
        The same class.
    """
    _registered.insert(0, source_type)
    return source_type


def open(
    *sources: Location | Iterable[Location],
    calibration: Location | None = None,
    stored: Stored | None = None,
    classes: Classes | None = None,
) -> Dataset:
    """Index the frames in one or more folders, tars, packs or s3:// URLs. No frame is read.

    A URL is listed on first use, and only in part if that use selects scenes or keys. Files that
    are left unread are reported in one warning, unless a `.a2d2ignore` file lists them.

    Args:
        *sources: Any part of A2D2 under any folder names, packs, folders of images, or data that
            a registered source reads. A single image or video file can be opened alone.
        calibration: The path of `cams_lidars.json`, if it is not in or above the A2D2 folders.
        stored: `raw` or `undistorted`, if A2D2's images are not stored as published (labelled
            frames raw, drives undistorted). It holds for image, label and instances alike.
        classes: The classes of an image folder's label ids: names in id order, or a taxonomy.

    Returns:
        All frames, in key order.

    Raises:
        RequestError: A path does not exist, an option does not apply to this data, or the sources
            do not fit together.
        MissingError: There are no frames.
        DataError: A file that describes the data is invalid, or the layout is ambiguous.
    """
    if stored not in (None, *get_args(Stored)):
        raise RequestError(unknown("stored geometry", stored, get_args(Stored)))
    groups = ([source] if isinstance(source, str | os.PathLike) else source for source in sources)
    if not (locations := [location for group in groups for location in group]):
        raise RequestError("Name at least one folder, tar, pack or URL to open.")
    if len(locations) == 1 and os.path.isfile(os.path.expanduser(locations[0])):  # noqa: PTH111, PTH113
        from devkit.datasets.media import is_media, open_media

        if is_media(locations[0]):
            if any(option is not None for option in (calibration, stored, classes)):
                raise RequestError("An image or a video takes no calibration, stored or classes.")
            return open_media(locations[0])
    stores = tuple(dict.fromkeys(map(store_at, locations)))
    named = None if calibration is None else file_in(calibration, CALIBRATION_NAME)
    if named:
        read_calibration(named)  # a file that was asked for by name fails at once
    index = partial(_index, OpenRequest(stores, named, stored, classes))
    return LazyDataset(stores, index) if any(map(is_url, locations)) else index(None)


def _index(request: OpenRequest, scope: Scope | None) -> Dataset:
    if scope:
        request = replace(request, stores=scope.narrow(request.stores), is_partial=True)
    if not (found := _find_sources(request)):
        raise MissingError(f"{request.stores[0]} has no frames of this selection.")
    parts = list(found)
    for option, problem in _UNUSED_OPTIONS.items():
        is_given = getattr(request, option) is not None
        if is_given and not any(option in part.open_options for part in parts):
            raise RequestError(problem)
    source = parts[0] if len(parts) == 1 else Combined(parts)
    accounts = [account for own in found.values() for account in own]
    source.notes = (*source.notes, *(note for account in accounts for note in account.notes()))
    source.damage = {file: cause for each in accounts for file, cause in each.damage().items()}
    source.unread = merge_unread(source.unread)
    if source.unread:
        warn("\n".join(map(str, source.unread)))
    dataset = Dataset.of(source)
    if request.classes is not None and not dataset.has("label").any():
        raise MissingError(
            f"classes (--classes) names the classes of labels, but no label was found in "
            f"{', '.join(source.roots)}. Leave it out, or say where they are in a dataset.toml."
        )
    return dataset


def _find_sources(request: OpenRequest) -> dict[Source, list[Account]]:
    """Offer the stores to one reader after another, until each store is taken."""
    found: dict[Source, list[Account]] = {}
    left, asked = list(request.stores), list[type[Source]]()
    for source_type in _source_types():
        try:
            for source, accounts in source_type.open_all(tuple(left), request):
                found[source] = accounts
                left = [store for store in left if all(store != a.store for a in accounts)]
        except MissingError as error:  # the data may have been meant for an earlier reader
            hints = merge_unread(
                hint for kind in asked for hint in kind.near_misses(left[0], request)
            )
            if hints:
                raise MissingError("\n".join(map(str, [*hints, error]))) from error
            raise
        if not left:
            break
        asked.append(source_type)
    return found


def _source_types() -> Iterator[type[Source]]:
    for name in os.environ.get(_PLUGINS_VARIABLE, "").replace(",", " ").split():
        try:
            import_module(name)
        except ImportError as error:
            raise RequestError(
                f"{_PLUGINS_VARIABLE} names {name!r}, which cannot be imported ({error}). Give the "
                "name of a module without .py, and install it or add its folder to PYTHONPATH."
            ) from error
    yield from _registered
    yield from map(resolve_name, _BUILT_IN)
