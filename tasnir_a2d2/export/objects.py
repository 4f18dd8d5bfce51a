"""The 2D objects of a frame, as the detection formats write them and `evaluate` scores them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import cv2
import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Bools, RunLengths, UInt16s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.view import View
from devkit.datasets.a2d2.index import CATEGORIES
from devkit.datasets.a2d2.instances import INDEX_BITS, INSTANCE_CLASSES, has_sub_colors, is_crowd
from devkit.errors import DataError, MissingError, RequestError, corrected, if_present
from devkit.formats.images import Size
from tasnir_a2d2.export.shared import SplitJob, derivation_notes, instance_masks, object_instances

Area = tuple[slice, slice]
"""The rows and the columns of a rectangle in an image."""
_MIN_REGION_PIXELS = 16
# An object of the label is numbered `(class index + 1) << 24 | number`, with 0 for a crowd region.
_NUMBER_BITS = 24
_FIRST_REGION = 1 << 16  # lower numbers are instance values


@dataclass(frozen=True, eq=False)
class ImageObject:
    """One object in a sample's pixels."""

    class_index: int
    """The position of its class in `ObjectChoice.names`."""
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, clipped to the image, whose corners are (0, 0) and (W, H)."""
    patch: Bools | None = None
    """The mask of the pixels inside `box`, or None for a projected 3D box."""
    is_crowd: bool = False
    """Whether it is a region of objects that are too small or cannot be told apart."""

    def mask(self, size: Size) -> Bools:
        """Return the (H, W) mask in an image of this width and height. It needs a `patch`."""
        left, top, right, bottom = map(int, self.box)
        mask = np.zeros(size[::-1], bool)
        mask[top:bottom, left:right] = self.patch
        return mask


@dataclass(frozen=True)
class ObjectChoice:
    """Where objects come from, and which classes they have. The default is A2D2's instances."""

    origin: Literal["instances", "label", "boxes"] = "instances"
    names: tuple[str, ...] = tuple(INSTANCE_CLASSES)
    """The class names, in the order of the export."""
    stored_ids: tuple[tuple[int, ...], ...] = ()
    """For the origin `label`, the ids in the stored label that make up each class."""

    @classmethod
    def parse(cls, objects: str | Sequence[str], dataset: Dataset) -> Self:
        """Read the option `objects`.

        Args:
            objects: `instances`, `boxes`, or classes of the dataset's taxonomy. Several classes
                are a list, or one text with commas.
            dataset: The frames, in the view whose classes are named.

        Returns:
            The choice. It no longer depends on the dataset's taxonomy.

        Raises:
            RequestError: A class is unknown or repeated, or there is none.
            MissingError: Classes are named, but the data has no labels.
        """
        parts = objects.split(",") if isinstance(objects, str) else objects
        typed = [name for part in parts if (name := str(part).strip())]
        if (word := ",".join(typed).lower()) in ("instances", "boxes"):
            classes = if_present(lambda: dataset.taxonomy.names) or ()
            if word not in map(str.lower, classes) or dataset.has(word).any():
                return cls.from_settings({"objects": word})
        known = dataset.taxonomy.names
        names = tuple(corrected(f"{dataset.taxonomy.name} class", name, known) for name in typed)
        if not names or len(set(names)) < len(names):
            raise RequestError(
                f"objects takes instances, boxes, or class names once each, not {objects!r}."
            )
        shown = np.frombuffer(dataset.view.lookup, np.uint8)[: len(dataset.stored_taxonomy)]
        ids = (np.flatnonzero(shown == known.index(name)).tolist() for name in names)
        return cls("label", names, tuple(map(tuple, ids)))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Rebuild the choice from the `settings` in an export's manifest."""
        if (objects := settings.get("objects", "instances")) == "instances":
            return cls()
        if objects == "boxes":
            return cls("boxes", tuple(CATEGORIES))
        return cls("label", tuple(objects), tuple(map(tuple, settings["object_ids"])))

    def settings(self) -> dict[str, Any]:
        """Describe the choice for a manifest. The default has no entry, as in release 0.1."""
        if self.origin == "label":
            return {"objects": self.names, "object_ids": self.stored_ids}
        return {"objects": "boxes"} if self.origin == "boxes" else {}

    @property
    def modality(self) -> str:
        """The modality that a frame needs to have these objects."""
        return "boxes" if self.origin == "boxes" else "label"

    @property
    def has_masks(self) -> bool:
        """Whether the objects have masks as well as boxes."""
        return self.origin != "boxes"

    def uses_instances(self, data: Dataset | Sample) -> bool:
        """Return whether the objects depend on the stored or derived instances of this data."""
        if self.origin != "label" or not has_sub_colors(stored := data.stored_taxonomy):
            return self.has_masks
        names = (stored.names[i] for ids in self.stored_ids for i in ids)
        return any(name.rstrip(" 1234") in INSTANCE_CLASSES for name in names)

    def objects_in(self, sample: Sample) -> list[ImageObject]:
        """Find a frame's objects, in the pixels of its view.

        Args:
            sample: The frame. Its taxonomy does not matter.

        Returns:
            The objects, including crowd regions. Those with masks do not overlap.

        Raises:
            MissingError: The frame has no such annotations.
        """
        if self.origin == "boxes":
            return list(self._projected_boxes(sample))
        if self.origin == "label":
            return self._label_objects(sample.cached())
        if (instances := instance_masks(sample)) is None:
            raise MissingError(
                f"{sample.key} has no instances, and its label gives none. To take the objects "
                "from the label, name their classes with --objects."
            )
        derived = "instances" not in sample.modalities
        return [
            _with_mask((value >> INDEX_BITS) - 1, area, patch, derived and is_crowd(value))
            for value, area, patch in regions(instances)
            if value >> INDEX_BITS in INSTANCE_CLASSES.values()
        ]

    def _projected_boxes(self, sample: Sample) -> Iterator[ImageObject]:
        """Yield the 3D boxes whose 2D box has at least a pixel's width and height in the image."""
        indices, limits = {n.lower(): i for i, n in enumerate(self.names)}, np.tile(sample.size, 2)
        for box in sample.boxes():
            if (index := indices.get(box.category.lower())) is None:
                cause = f"have the category {box.category!r}, which is not one of A2D2's 14"
                raise DataError(f"The boxes of {sample.key}", cause)
            if box.box2d is not None:
                left, top, right, bottom = (box.box2d + 0.5).clip(0, limits).tolist()
                if min(right - left, bottom - top) >= 1:
                    yield ImageObject(index, (left, top, right, bottom))

    def _label_objects(self, sample: Sample) -> list[ImageObject]:
        """Divide the chosen classes by the instances where they have some, or else by contact."""
        label = sample.with_view(View(sample.view.undistort, sample.view.steps)).label()
        instances = object_instances(sample) if self.uses_instances(sample) else None
        classes = {i: index for index, ids in enumerate(self.stored_ids) for i in ids}
        numbered, first = np.zeros(label.shape, np.uint32), _FIRST_REGION
        for stored_id, area, patch in regions(label, list(classes)):
            if instances is not None and _are_counted(instances[area][patch], stored_id, sample):
                numbers = instances[area][patch].astype(np.uint32)
            else:
                count, parts = cv2.connectedComponents(patch.view(np.uint8))
                found = parts[patch].astype(np.uint32)
                numbers = (found + first) * (np.bincount(found) >= _MIN_REGION_PIXELS)[found]
                first += count
            numbered[area][patch] = numbers | (classes[stored_id] + 1) << _NUMBER_BITS
        return [
            _with_mask((value >> _NUMBER_BITS) - 1, area, patch, not value % (1 << _NUMBER_BITS))
            for value, area, patch in regions(numbered)
        ]


@dataclass(frozen=True)
class ObjectJob(SplitJob):
    """Base class of jobs that write images with their 2D objects."""

    objects: str | Sequence[str] = "instances"
    """`instances`, `boxes`, or the classes of the label to take objects from."""
    choice: ObjectChoice = field(default=ObjectChoice(), init=False)
    """The meaning of `objects`. `prepare` sets it, since class names depend on the dataset."""

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return "image", self.choice.modality

    @property
    @override
    def uses(self) -> tuple[str, ...]:
        return *self.needs, *["instances"] * self.choice.has_masks

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        object.__setattr__(self, "choice", ObjectChoice.parse(self.objects, dataset))
        return super().prepare(dataset)

    @override
    def settings(self) -> dict[str, Any]:
        others = {k: v for k, v in super().settings().items() if k not in ("objects", "choice")}
        return others | self.choice.settings()

    @override
    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        derived = derivation_notes(dataset) if self.choice.uses_instances(dataset) else ()
        return *super().notes(dataset), *derived


def _are_counted(instances: UInt16s, stored_id: int, sample: Sample) -> bool:
    """Decide whether a stored class has instances, given their values in its pixels."""
    if has_sub_colors(stored := sample.stored_taxonomy):
        return stored.names[stored_id].rstrip(" 1234") in INSTANCE_CLASSES
    return bool(2 * np.count_nonzero(instances) > len(instances))


def _with_mask(class_index: int, area: Area, patch: Bools, crowd: bool) -> ImageObject:
    rows, columns = area
    box = columns.start, rows.start, columns.stop, rows.stop
    return ImageObject(class_index, box, patch, crowd)


def regions(ids: Array, wanted: Sequence[int] | None = None) -> Iterator[tuple[int, Area, Bools]]:
    """Find the pixels of each id in an image.

    Args:
        ids: (H, W) integers.
        wanted: The ids to look for. The default is all except 0.

    Yields:
        In ascending order, each id that occurs, the rectangle around it, and its mask in there.
    """
    runs, width = RunLengths.of(ids), ids.shape[1]
    values = runs.values(ids)
    kept = np.flatnonzero(values if wanted is None else np.isin(values, wanted))
    kept = kept[values[kept].argsort(kind="stable")]
    found, firsts = np.unique(values[kept], return_index=True)
    tops, lefts = np.divmod(runs.starts[kept], width)
    bottoms, rights = np.divmod(runs.starts[kept] + runs.lengths[kept] - 1, width)
    # A run that continues in the next row touches both the left and the right edge.
    lefts[tops != bottoms], rights[tops != bottoms] = 0, width - 1
    lows = np.minimum.reduceat([tops, lefts], firsts, axis=1).T.tolist()
    highs = np.maximum.reduceat([bottoms, rights], firsts, axis=1).T.tolist()
    for value, (top, left), (bottom, right) in zip(found.tolist(), lows, highs, strict=True):
        area = slice(top, bottom + 1), slice(left, right + 1)
        yield value, area, ids[area] == value
