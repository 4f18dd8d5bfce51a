"""The way back from an export: its ids lead to keys, and its manifest gives its view."""

import csv
import glob
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import msgspec
import numpy as np

from devkit.core.dataset import Dataset
from devkit.core.splits import EVERY_FRAME, scheme_and_name
from devkit.core.taxonomy import built_in_taxonomies
from devkit.core.view import Crop, Resize
from devkit.datasets.a2d2.index import CONVENTIONS
from devkit.errors import (
    MAX_SPLIT_BYTES,
    DataError,
    MissingError,
    RequestError,
    reading,
    unknown,
)
from devkit.formats import images
from devkit.formats.text import decode_text
from devkit.reporting import warn
from devkit.storage.folder import file_at
from tasnir_a2d2.export.objects import ObjectChoice
from tasnir_a2d2.jobs.plan import view_settings

TASKS_OF_FORMAT = {
    "kitti": ("boxes",),
    "semantic-kitti": ("points",),
    "xmuda": ("points",),
    "cityscapes": ("masks",),
    "coco": ("boxes2d", "instances"),
    "yolo": ("boxes2d", "instances"),
}
"""The formats whose consumers name a frame by its id, with the tasks that they solve."""
_MANIFEST, _IDS = "manifest.json", "ids.csv"
_SPLIT_OF_LIST = {"valid": "val", "test_labelled": "test"}
_LIST_WITHOUT_TRUTH = {"kitti": "test", "semantic-kitti": ""}
_IMAGE_OF_ID = {
    "yolo": "images/*/{}.[pj][np]g",
    "coco": "images/{:0>6}-*",
    "cityscapes": "leftImg8bit/*/*/{}_leftImg8bit.png",
}
_THUMBNAIL, _SAME_IMAGE_LEVELS = (48, 30), 3  # JPEG changes about 1, and undistortion about 8


class _ManifestHead(msgspec.Struct):
    format: str
    settings: dict[str, Any]


class ExportedFrame(NamedTuple):
    """One line of `ids.csv`."""

    id: str
    list: str
    key: str


@dataclass(frozen=True)
class ExportRecord:
    """What an export's folder records about itself."""

    root: Path
    format: str
    settings: dict[str, Any]

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Read the manifest of an export, or raise an error if the folder has none."""
        root = Path(folder).expanduser().absolute()
        if not (root / _MANIFEST).is_file():
            raise RequestError(f"{root} has no {_MANIFEST}. Name the folder that `convert` wrote.")
        with reading(root / _MANIFEST, "the manifest of an export"):
            head = msgspec.json.decode(file_at(root / _MANIFEST).read(), type=_ManifestHead)
        return cls(root, head.format, head.settings)

    @classmethod
    def around(cls, predictions: Path) -> Self | None:
        """Find the export in whose folder a consumer has left its predictions."""
        for folder in predictions, *predictions.parents:
            if (folder / _MANIFEST).is_file() and (folder / _IDS).is_file():
                return found if (found := cls.open(folder)).format in TASKS_OF_FORMAT else None
        return None

    @cached_property
    def frames(self) -> list[ExportedFrame]:
        """The exported frames."""
        if not (path := self.root / _IDS).is_file():
            raise MissingError(f"{self.root} has no {_IDS}. The same `convert` command adds it.")
        with reading(path, "an export's table of ids"):
            rows = csv.DictReader(decode_text(file_at(path).read(MAX_SPLIT_BYTES)).splitlines())
            if not {*ExportedFrame._fields} <= {*(rows.fieldnames or ())}:
                cause = "does not start with the line id,list,key"
                raise DataError(path, f"{cause}. The same `convert` command restores it")
            cells = ([(row[name] or "").strip() for name in ExportedFrame._fields] for row in rows)
            return [ExportedFrame(*map(_unescaped, row)) for row in cells if any(row)]

    @property
    def scheme(self) -> str | None:
        """The built-in split scheme that was chosen for the export's lists, if one was."""
        return name if (name := self.settings.get("scheme")) in CONVENTIONS.split_schemes else None

    def key_of(self, name: str) -> str | None:
        """Return the key of the frame that a tool calls by this name, if the export has it."""
        return self._keys.get(name) or self._keys.get(_without_zeros(name))

    @cached_property
    def _keys(self) -> dict[str, str]:
        # Ultralytics and spreadsheets drop the leading zeros of a number.
        keys = {_without_zeros(frame.id): frame.key for frame in self.frames}
        if self.format == "coco":  # Ultralytics names a frame after its image file
            keys |= {f"{f.id:0>6}-{f.key.replace('/', '-')}": f.key for f in self.frames}
        return keys | {frame.id: frame.key for frame in self.frames}

    def viewed(self, dataset: Dataset, *, with_classes: bool) -> Dataset:
        """Give a dataset the export's undistortion, crop and size, and optionally its classes.

        Returns:
            The frames, as the consumer saw them.

        Raises:
            RequestError: The dataset has another size or calibration, or cannot get the classes.
        """
        with reading(self.root / _MANIFEST, "the manifest of an export"):
            kinds = {"crop": Crop, "resize": Resize}
            listed = (item for step in self.settings["view"] for item in step.items())
            steps = tuple(kinds[kind](**numbers) for kind, numbers in listed)
            view = replace(dataset.view, undistort=self.settings["undistort"], steps=steps)
        if dataset.view.steps not in ((), steps):
            raise RequestError(
                f"{self.root} has another crop or size. Leave out --crop and --size, since the "
                "export's are used."
            )
        dataset = dataset.with_view(view)
        if not dataset[0].is_packed:
            if self._differs(dataset, "calibration"):
                raise RequestError(
                    f"{self.root} was written with another calibration than that of "
                    f"{', '.join(dataset.roots)}. Name the same data, and the same --calibration."
                )
            if self.settings.get("stored") not in (None, dataset.stored_override):
                raise RequestError(f"{self.root} was written with another --stored. Give the same.")
        self._require_same_images(dataset)
        return self._in_classes(dataset) if with_classes else dataset

    def objects(self, dataset: Dataset) -> ObjectChoice:
        """Return the export's 2D objects, with the ids under which this data stores them."""
        choice, name = ObjectChoice.from_settings(self.settings), self.settings.get("taxonomy")
        if choice.origin != "label" or name not in built_in_taxonomies():
            return choice
        # A pack may store other classes than the exported data did.
        return ObjectChoice.parse(choice.names, self._in_classes(dataset.as_stored()))

    def chosen(
        self, dataset: Dataset, split: str | None, predicted: Collection[str] | None
    ) -> tuple[str, Dataset]:
        """Select the exported frames to score.

        Args:
            dataset: The frames to select from.
            split: One of the export's lists, `all`, or a `SCHEME/NAME`. The default is `test` or
                else `val` if there are predictions for it, and otherwise all lists that have some.
            predicted: The keys that have a prediction, or None if all can be predicted.

        Returns:
            The split's name and its frames.

        Raises:
            RequestError: The export has no such list.
            MissingError: The export has none of these frames.
        """
        splits = {frame.key: _SPLIT_OF_LIST.get(frame.list, frame.list) for frame in self.frames}
        lists = sorted({*splits.values()})
        if split is None:
            wanted = self._covered_lists({*dataset.keys()}.intersection(predicted or splits))
        elif (name := _SPLIT_OF_LIST.get(split, split)) in lists:
            wanted = [name]
        elif split == EVERY_FRAME or scheme_and_name(split)[0]:
            dataset, wanted = dataset.select(split=split), lists
        else:  # the data's own split of this name could hold the export's training frames
            raise RequestError(unknown("exported list", split, [*lists, EVERY_FRAME]))
        split = split or " and ".join(wanted) or EVERY_FRAME
        frames = dataset[np.array([n in wanted for n in map(splits.get, dataset.keys())], bool)]
        if not frames:
            raise MissingError(
                f"No selected frame of {', '.join(dataset.roots)} is in {self.root} and has a "
                f"prediction in the split {split}. Were they made for this data?"
            )
        listed = {key for key, name in splits.items() if name in wanted}
        if absent := listed.difference(dataset.whole().keys()):
            warn(f"The data lacks {len(absent):,} of the exported frames, such as {min(absent)}.")
        return split, frames

    def _require_same_images(self, dataset: Dataset) -> None:
        """Compare one exported image with the data's. The manifest lacks a pack's own view."""
        if self.format not in _IMAGE_OF_ID:
            return
        keys = {*compress(dataset.keys(), dataset.has("image"))}
        if not (frame := next((frame for frame in self.frames if frame.key in keys), None)):
            return
        paths = self.root.glob(_IMAGE_OF_ID[self.format].format(glob.escape(frame.id)))
        if not (path := next(paths, None)):  # the images need not be kept for scoring
            return
        exported = images.as_8_bits(images.as_rgb(images.read(file_at(path))))
        pair = exported, dataset[frame.key].image()
        theirs, ours = (cv2.resize(i, _THUMBNAIL, interpolation=cv2.INTER_AREA) for i in pair)
        if pair[0].shape != pair[1].shape or cv2.absdiff(theirs, ours).mean() > _SAME_IMAGE_LEVELS:
            raise RequestError(
                f"{path} is not the image of {frame.key} in {', '.join(dataset.roots)}. Name the "
                "data that was exported. A pack has a size and an undistortion of its own."
            )

    def _covered_lists(self, keys: Collection[str]) -> list[str]:
        """Choose among the lists of these frames. Those with ground truth come first."""
        covered = {frame.list for frame in self.frames if frame.key in keys}
        covered = covered - {_LIST_WITHOUT_TRUTH.get(self.format)} or covered
        names = {_SPLIT_OF_LIST.get(name, name) for name in covered}
        return sorted(names & {"test", "val"})[:1] or sorted(names)

    def _in_classes(self, dataset: Dataset) -> Dataset:
        if not self._differs(dataset, "classes"):
            return dataset
        is_built_in = (name := self.settings["taxonomy"]) in built_in_taxonomies()
        if is_built_in and not dataset.view.chosen:
            dataset = dataset.relabeled(name)
        if dataset.taxonomy.name != name or not is_built_in:
            raise RequestError(
                f"{self.root} has the classes of {name}, which differ from those of "
                f"{dataset.taxonomy.name}. Choose the export's with --taxonomy."
            )
        return dataset

    def _differs(self, dataset: Dataset, setting: str) -> bool:
        recorded, present = self.settings.get(setting), view_settings(dataset)[setting]
        return recorded is not None and present is not None and recorded != present


def _without_zeros(name: str) -> str:
    return str(int(name)) if name.isdecimal() else name


def _unescaped(cell: str) -> str:
    """Undo `escape_formula`."""
    return (
        cell[1:] if cell[1:].lstrip().startswith(("=", "+", "-", "@")) and cell[0] == "'" else cell
    )
