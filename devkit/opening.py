"""From paths to a dataset."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import get_args

from devkit.a2d2.calibration import read_rig
from devkit.a2d2.index import CALIBRATION_NAME, IndexBuilder
from devkit.a2d2.source import A2D2Source, Stored
from devkit.combined import Combined
from devkit.dataset import Dataset
from devkit.errors import MissingError, RequestError, unknown
from devkit.pack.reader import PackSource, is_pack
from devkit.source import Source
from devkit.storage import File, Folder, Store
from devkit.storage.folder import file_at
from devkit.taxonomy import TaxonomyLike

Location = str | PathLike[str]


def open(
    *sources: Location | Iterable[Location],
    calibration: Location | None = None,
    stored: Stored | None = None,
    classes: Sequence[str] | TaxonomyLike | None = None,
) -> Dataset:
    """Index whatever is in one or more folders or packs. No frame is read yet.

    Args:
        sources: Any part of A2D2 under any folder names, packs, or folders of images.
        calibration: `cams_lidars.json`, if it is not in or above the A2D2 folders.
        stored: What A2D2's pictures are, if not as published (labelled frames raw, drives
            undistorted). It holds for a frame's image, label and instances alike.
        classes: For image folders, what the label ids mean: names in id order, or a taxonomy.
    """
    if stored not in (None, *get_args(Stored)):
        raise unknown("stored geometry", stored, get_args(Stored))
    found: list[Source] = []
    builder = IndexBuilder()
    a2d2: list[Store] = []
    for store in _stores(sources):
        if is_pack(store):
            found.append(PackSource(store))
        elif not store.has("dataset.toml") and builder.add(store):
            a2d2.append(store)
        else:
            from devkit.visnir.source import open_image_folder

            found.append(open_image_folder(store, classes))
    if index := builder.build():
        files = _calibrations(calibration, index.calibrations, a2d2)
        found.append(A2D2Source(index, tuple(map(str, a2d2)), files, stored))
    elif a2d2:
        raise MissingError(
            f"{a2d2[0]} has no frames. A2D2's files are named like "
            "20181107133258_camera_frontcenter_000000250.png; unpack its tars first."
        )
    elif calibration or stored:
        raise RequestError("calibration and stored apply to A2D2's own files; a pack has its own.")
    if classes is not None and len(found) == 1 and index:
        raise RequestError("A2D2's classes are built in. For others, use relabeled() (--taxonomy).")
    return Dataset.whole(found[0] if len(found) == 1 else Combined(found))


def _stores(sources: Iterable[Location | Iterable[Location]]) -> list[Store]:
    groups = ([source] if isinstance(source, str | PathLike) else source for source in sources)
    paths = [Path(location).expanduser().absolute() for group in groups for location in group]
    if not paths:
        raise RequestError("Name at least one folder or pack to open.")
    for path in paths:
        if not path.is_dir():
            cause = (
                "is a file; give the folder that holds it" if path.exists() else "does not exist"
            )
            raise RequestError(f"{path} {cause}.")
    return [Folder(path) for path in dict.fromkeys(paths)]


def _calibrations(
    given: Location | None, inside: tuple[File, ...], stores: list[Store]
) -> tuple[File, ...]:
    if given is not None:
        is_folder = Path(given).expanduser().is_dir()
        file = file_at(Path(given) / CALIBRATION_NAME if is_folder else given)
        read_rig(file)  # a file that was asked for by name fails at once
        return (file,)
    return inside or tuple({f: None for store in stores if (f := store.above(CALIBRATION_NAME))})
