"""From paths to a dataset."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from os import PathLike
from typing import get_args

from devkit.a2d2.calibration import read_rig
from devkit.a2d2.finding import Finder
from devkit.a2d2.index import CALIBRATION_NAME
from devkit.a2d2.scope import Scope
from devkit.a2d2.source import Stored
from devkit.combined import Combined
from devkit.dataset import Dataset
from devkit.deferred import Deferred
from devkit.errors import MissingError, RequestError, unknown
from devkit.pack.reader import PackSource, is_pack
from devkit.source import Source
from devkit.storage import File, Store
from devkit.storage.locations import Location, file_in, is_url, store_at
from devkit.taxonomy import TaxonomyLike

Classes = Sequence[str] | TaxonomyLike | None


def open(
    *sources: Location | Iterable[Location],
    calibration: Location | None = None,
    stored: Stored | None = None,
    classes: Classes = None,
) -> Dataset:
    """Index whatever is in one or more folders, tars, packs or s3:// URLs. No frame is read.

    A URL is listed on first use, and only in part if that use selects scenes or keys.

    Args:
        sources: Any part of A2D2 under any folder names, packs, or folders of images.
        calibration: `cams_lidars.json`, if it is not in or above the A2D2 folders.
        stored: What A2D2's pictures are, if not as published (labelled frames raw, drives
            undistorted). It holds for a frame's image, label and instances alike.
        classes: For image folders, what the label ids mean: names in id order, or a taxonomy.
    """
    if stored not in (None, *get_args(Stored)):
        raise unknown("stored geometry", stored, get_args(Stored))
    groups = ([source] if isinstance(source, str | PathLike) else source for source in sources)
    if not (locations := [location for group in groups for location in group]):
        raise RequestError("Name at least one folder, tar, pack or URL to open.")
    stores = tuple(dict.fromkeys(map(store_at, locations)))
    named = None if calibration is None else file_in(calibration, CALIBRATION_NAME)
    if named:
        read_rig(named)  # a file that was asked for by name fails at once
    opened = partial(_opened, stores, named, stored, classes)
    return Deferred.of(stores, opened) if any(map(is_url, locations)) else opened(None)


def _opened(
    stores: Sequence[Store],
    calibration: File | None,
    stored: Stored | None,
    classes: Classes,
    scope: Scope | None,
) -> Dataset:
    finder = Finder(stores)
    found: list[Source] = []
    for store in scope.narrow(stores) if scope else stores:
        finder.report(store)
        known = store.notes
        if is_pack(store):
            found.append(PackSource(store))
        elif store.has("dataset.toml") or not (finder.add(store) or scope):
            from devkit.visnir.source import open_image_folder

            found.append(open_image_folder(store, classes))
        finder.notes += store.notes[len(known) :]  # a folder warns of links while it is walked
    if finder.stores and classes is not None and not found:
        raise RequestError("A2D2's classes are built in. For others, use relabeled() (--taxonomy).")
    if finder.stores:
        found.append(finder.source(calibration, stored))
    elif not found:
        raise MissingError(f"{stores[0]} has no frames of this selection.")
    elif calibration or stored:
        raise RequestError("calibration and stored apply to A2D2's own files; a pack has its own.")
    source = found[0] if len(found) == 1 else Combined(found)
    source.notes = (*source.notes, *finder.notes)
    source.damage = finder.damage
    if source.unread:
        logging.getLogger("tasnir_a2d2").warning("\n".join(map(str, source.unread)))
    return Dataset.whole(source)
