"""The way back from an export: its ids lead to keys, and its manifest gives its view."""

import csv
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from devkit.core.dataset import Dataset
from devkit.core.splits import EVERY_FRAME
from devkit.core.taxonomy import built_in_taxonomies
from devkit.core.view import Crop, Resize
from devkit.datasets.pack.format import RigEntry
from devkit.errors import (
    MAX_SPLIT_BYTES,
    DataError,
    MissingError,
    RequestError,
    if_present,
    reading,
)
from devkit.formats.text import decode_text
from devkit.reporting import warn
from devkit.storage.folder import file_at
from tasnir_a2d2.jobs.plan import digest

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
                raise DataError(path, "lacks one of the columns id, list and key")
            return [
                ExportedFrame(*(_unescaped(row[name]) for name in ExportedFrame._fields))
                for row in rows
            ]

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
        if self._differs(dataset, "calibration") and not dataset[0].is_packed:
            raise RequestError(
                f"{self.root} was written with another calibration than that of "
                f"{', '.join(dataset.roots)}. Name the same data, and the same --calibration."
            )
        if with_classes and self._differs(dataset, "classes"):
            name = self.settings["taxonomy"]
            if name in built_in_taxonomies() and not dataset.view.chosen:
                dataset = dataset.relabeled(name)
            if dataset.taxonomy.name != name or (
                self._differs(dataset, "classes") and name not in built_in_taxonomies()
            ):
                raise RequestError(
                    f"{self.root} has the classes of {name}, which differ from those of "
                    f"{dataset.taxonomy.name}. Choose the export's with --taxonomy."
                )
        return dataset

    def chosen(
        self, dataset: Dataset, split: str | None, predicted: Collection[str] | None
    ) -> tuple[str, Dataset]:
        """Select the exported frames to score.

        Args:
            dataset: The frames to select from.
            split: One of the export's lists, or a split of the data. The default is `test` or else
                `val` if there are predictions for it, and otherwise all lists that have some.
            predicted: The keys that have a prediction, or None if all can be predicted.

        Returns:
            The split's name and its frames.

        Raises:
            MissingError: The export has none of these frames.
        """
        splits = {frame.key: _SPLIT_OF_LIST.get(frame.list, frame.list) for frame in self.frames}
        keys = splits.keys() & dataset.keys()
        wanted: list[str]
        if split is None:
            covered = {splits[key] for key in keys if predicted is None or key in predicted}
            wanted = sorted(covered & {"test", "val"})[:1] or sorted(covered)
        elif (name := _SPLIT_OF_LIST.get(split, split)) in splits.values():
            wanted = [name]
        else:
            dataset, wanted = dataset.select(split=split), [*{*splits.values()}]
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

    def _differs(self, dataset: Dataset, setting: str) -> bool:
        recorded, present = self.settings.get(setting), _digests(dataset)[setting]
        return recorded is not None and present is not None and recorded != present


def _digests(dataset: Dataset) -> dict[str, object]:
    taxonomy = if_present(lambda: dataset.taxonomy)
    return {
        "classes": taxonomy and digest([taxonomy.names, taxonomy.colors, dataset.view.lookup]),
        "calibration": if_present(lambda: digest(RigEntry.of(dataset.rig))),
    }


def _unescaped(cell: str) -> str:
    """Undo `escape_formula`."""
    return (
        cell[1:] if cell[1:].lstrip().startswith(("=", "+", "-", "@")) and cell[0] == "'" else cell
    )
