"""Export to the Cityscapes layout, for MMSegmentation and Cityscapes' own evaluator."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import msgspec
import numpy as np
from typing_extensions import override

from devkit.arrays import Array, RunLengths, UInt8s, UInt16s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import taxonomy
from devkit.errors import RequestError
from devkit.formats.images import encode_png
from tasnir_a2d2.export.objects import regions
from tasnir_a2d2.export.outlines import contours, joined
from tasnir_a2d2.export.shared import (
    SplitJob,
    derivation_notes,
    object_instances,
    png_file,
    write_ids,
)
from tasnir_a2d2.jobs import JobFrame, Output

_CLASSES = taxonomy("cityscapes")
LABEL_IDS = np.zeros(256, np.uint8)  # by train id; 0 is "unlabeled"
LABEL_IDS[: len(_CLASSES)] = 7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33
_NAMES = {0: "unlabeled"} | dict(zip(LABEL_IDS.tolist(), _CLASSES.names, strict=False))
_FIRST_ID_WITH_INSTANCES = 24
_INSTANCES_PER_CLASS = 1000


@dataclass(frozen=True)
class CityscapesExport(SplitJob):
    """The job that writes each frame's image, label ids, train ids, instance ids and polygons."""

    format = "cityscapes"
    revision = 2
    needs = "image", "label"
    uses = "image", "label", "instances"
    losses = ("Classes are merged into Cityscapes' 19, or ignored.",)

    @override
    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        return *super().notes(dataset), *derivation_notes(dataset)

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        usable = super().prepare(dataset)
        if set(usable.taxonomy.names) <= set(_CLASSES.names):
            return usable
        if usable.view.taxonomy != usable.whole().view.taxonomy:
            raise RequestError(
                f"This format has Cityscapes' classes, which {usable.taxonomy.name} is not made "
                "of. Leave out --taxonomy, or use --to coco, which takes any classes."
            )
        try:
            return usable.relabeled(_CLASSES)
        except RequestError as error:
            raise RequestError(
                f"{error} Do so in a --taxonomy file whose classes have Cityscapes' names, or use "
                "--to coco, which takes any classes."
            ) from error

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        name = f"{self.split_of(sample)}/{_file_stem(sample, index)}"
        label, instances = sample.label(), object_instances(sample)
        runs = RunLengths.of(label) if instances is None else RunLengths.of(label, instances)
        train_ids = _CLASSES.lookup_from(sample.taxonomy)[runs.values(label)]
        label_ids = LABEL_IDS[train_ids]
        objects = np.zeros_like(label_ids) if instances is None else runs.values(instances)
        images: dict[str, Array] = {
            "labelIds": label_ids,
            "labelTrainIds": train_ids,
            "instanceIds": _instance_ids(label_ids, objects),
        }
        output.write(f"leftImg8bit/{name}_leftImg8bit.png", png_file(sample))
        for kind, values in images.items():
            pixels = runs.painted(values, label.shape)
            output.write(f"gtFine/{name}_gtFine_{kind}.png", encode_png(pixels))
            if kind == "instanceIds":
                output.write(f"gtFine/{name}_gtFine_polygons.json", _polygons(pixels))

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        stems = [_file_stem(s, index).partition("/")[2] for index, s in enumerate(dataset)]
        write_ids(output, frames, stems, self.lists_of(dataset))
        return []


def _polygons(instance_ids: UInt16s) -> bytes:
    """Encode an (H, W) image of instance ids as polygons that give it back when drawn in order."""
    # Regions without instances come first, the largest first, so that each covers the one around
    # it. Objects come last. Each is one polygon, since readers count every polygon as an object.
    stuff, things = [], []
    for number, (rows, columns), patch in regions(instance_ids + 1):
        value = number - 1  # `regions` leaves out 0, but unlabelled holes must be drawn too
        label_id = value // _INSTANCES_PER_CLASS or value
        corner, name = (columns.start, rows.start), _NAMES[label_id]
        if label_id == value:
            name += "group" * (label_id >= _FIRST_ID_WITH_INSTANCES)
            stuff += [(name, part + corner) for part in contours(patch, holes=False)]
        else:
            things.append((name, joined(contours(patch, holes=True)) + corner))
    stuff.sort(key=lambda entry: -cv2.contourArea(entry[1].astype(np.int32)))
    objects = [
        # Readers reject a polygon of under three corners, so a pixel or a line repeats its own.
        {"label": name, "polygon": corners.tolist() * (3 if len(corners) < 3 else 1)}
        for name, corners in stuff + things
    ]
    height, width = instance_ids.shape
    return msgspec.json.encode({"imgHeight": height, "imgWidth": width, "objects": objects})


def _file_stem(sample: Sample, index: int) -> str:
    """Return `<city>/<city>_<6 digits>_<6 digits>`. Readers split this name at underscores."""
    city = re.sub("[^0-9A-Za-z]+", "-", sample.key.rpartition("/")[0])
    millions, rest = divmod(index if sample.frame_number is None else sample.frame_number, 10**6)
    return f"{city}/{city}_{millions:06}_{rest:06}"


def _instance_ids(label_ids: UInt8s, objects: Array) -> UInt16s:
    """Number the objects of each class. Other pixels keep the label id, which means a crowd."""
    ids = label_ids.astype(np.uint16)
    counted = (objects > 0) & (label_ids >= _FIRST_ID_WITH_INSTANCES)
    for label_id in np.unique(label_ids[counted]).tolist():
        which = counted & (label_ids == label_id)
        index = np.unique(objects[which], return_inverse=True)[1]
        ids[which] = np.where(
            index < _INSTANCES_PER_CLASS, label_id * _INSTANCES_PER_CLASS + index, label_id
        )
    return ids
