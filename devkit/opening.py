"""From paths to a dataset."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from os import PathLike
from typing import get_args

from devkit.a2d2.calibration import read_rig
from devkit.a2d2.finding import NEAR_MISS, Finder
from devkit.a2d2.index import CALIBRATION_NAME
from devkit.a2d2.scope import Scope
from devkit.a2d2.source import Stored
from devkit.accounting import ANY_NAME, Account, Cause
from devkit.catalog import modality_bits
from devkit.combined import Combined
from devkit.dataset import Dataset
from devkit.deferred import Deferred
from devkit.errors import MissingError, RequestError, unknown
from devkit.pack.reader import PackSource, is_pack
from devkit.source import Source
from devkit.storage import File, Store
from devkit.storage.locations import Location, file_in, is_url, store_at
from devkit.taxonomy import TaxonomyLike
from devkit.unread import merged

Classes = Sequence[str] | TaxonomyLike | None
_NOT_OF_THE_PACK = Cause(
    ANY_NAME, "not belonging to the pack", "Keep other data outside its folder."
)


def open(
    *sources: Location | Iterable[Location],
    calibration: Location | None = None,
    stored: Stored | None = None,
    classes: Classes = None,
) -> Dataset:
    """Index whatever is in one or more folders, tars, packs or s3:// URLs. No frame is read.

    A URL is listed on first use, and only in part if that use selects scenes or keys. Files that
    are left unread are reported in one warning, unless a `.a2d2ignore` file lists them.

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
    finder, stores = Finder(), scope.narrow(stores) if scope else stores
    found: list[Source] = []
    accounts = []
    for store in stores:
        account = Account(store, stores)
        if is_pack(store):
            found.append(_pack(account))
        elif store.has("dataset.toml") or not (finder.add(account) or scope):
            search, account = account, Account(store, stores)
            found.append(_image_folder(account, classes, search))
        accounts.append(account)
    if finder.accounts and classes is not None and not found:
        raise RequestError("A2D2's classes are built in. For others, use relabeled() (--taxonomy).")
    if finder.accounts:
        found.append(finder.source(calibration, stored))
    elif not found:
        raise MissingError(f"{stores[0]} has no frames of this selection.")
    elif calibration or stored:
        raise RequestError("calibration and stored apply to A2D2's own files; a pack has its own.")
    source = found[0] if len(found) == 1 else Combined(found)
    source.notes = (*source.notes, *(note for account in accounts for note in account.notes()))
    source.damage = {file: cause for each in accounts for file, cause in each.damage().items()}
    source.unread = merged(source.unread)
    if source.unread:
        logging.getLogger("tasnir_a2d2").warning("\n".join(map(str, source.unread)))
    if classes is not None and not (source.catalog.modalities & modality_bits(["label"])).any():
        raise MissingError(
            f"classes (--classes) names the classes of labels, but no label was found in "
            f"{', '.join(source.roots)}. Leave it out, or say where they are in a dataset.toml."
        )
    return Dataset.whole(source)


def _pack(account: Account) -> Source:
    source = PackSource(account.store)
    own = {*source.files, "manifest.json"}
    for run in account.runs(account.store):
        if run not in own:
            account.add_unknown(account.store, run)
    source.unread = tuple(account.unread(_NOT_OF_THE_PACK))
    return source


def _image_folder(account: Account, classes: Classes, search: Account) -> Source:
    """Open a folder of images. `search` has what the search for A2D2's files left unread."""
    from devkit.visnir.source import open_image_folder

    try:
        source = open_image_folder(account.store, account.paths(), classes)
    except MissingError as error:  # it may have been meant as A2D2, so say what that left out
        if unread := merged(search.unread(NEAR_MISS)):
            raise MissingError("\n".join(map(str, [*unread, error]))) from error
        raise
    source.unread = (*source.unread, *account.faults(account.store))
    return source
