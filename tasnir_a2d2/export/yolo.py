"""Export to the layout of Ultralytics' YOLO, for detection and instance segmentation."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import override

from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import RequestError
from devkit.formats.images import Size
from tasnir_a2d2.export.objects import ImageObject, ObjectJob
from tasnir_a2d2.export.outlines import outline
from tasnir_a2d2.export.shared import image_file, write_ids
from tasnir_a2d2.jobs import JobFrame, Output


@dataclass(frozen=True)
class YoloExport(ObjectJob):
    """The job that writes each frame's image and label file, and `data.yaml`."""

    format = "yolo"
    training_lists = "train", "val"
    losses = (
        "Only images and 2D objects are kept.",
        "Crowd regions are left out, since the format cannot mark them.",
    )

    segment: bool = False
    """Whether to write a polygon for each object instead of a box."""

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        usable = super().prepare(dataset)
        if self.segment and not self.choice.has_masks:
            raise RequestError("3D boxes have no masks. Leave out --segment or --objects boxes.")
        for stem, count in Counter(map(_stem, usable.keys())).most_common(1):
            if count > 1:
                raise RequestError(f"{count} frames would get the name {stem}. Rename their files.")
        return usable

    @override
    def split_of(self, sample: Sample) -> str:
        split = super().split_of(sample)
        return "val" if split in ("valid", "validation") else split

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        name, size = f"{self.split_of(sample)}/{_stem(sample.key)}", sample.size
        objects = [found for found in self.choice.objects_in(sample) if not found.is_crowd]
        extension, content = image_file(sample)
        output.write(f"labels/{name}.txt", "".join(self._line(found, size) for found in objects))
        output.write(f"images/{name}.{extension}", content)

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        splits = self.lists_of(dataset)
        write_ids(output, frames, [_stem(frame.key) for frame in frames], splits)
        # Without a `path`, Ultralytics looks beside this file, so the folder can be moved.
        lines = [f"{s}: images/{s}" for s in ("train", "val", *{"test"}.intersection(splits))]
        names = (json.dumps(name, ensure_ascii=False) for name in self.choice.names)
        lines += ["names:", *(f"  {index}: {name}" for index, name in enumerate(names))]
        output.write("data.yaml", "\n".join(lines) + "\n")
        return []

    def _line(self, found: ImageObject, size: Size) -> str:
        """Format the class, and then a polygon or the centre and size, as shares of the image."""
        if self.segment:
            pixels = outline(found)
        else:
            corners = np.reshape(found.box, (2, 2))
            pixels = np.array([corners.mean(axis=0), corners[1] - corners[0]])
        shares = tuple((pixels / size).ravel().tolist())
        return f"{found.class_index}{' %.6f' * len(shares) % shares}\n"


def _stem(key: str) -> str:
    """Name a frame's files. Predictions name only this stem, so it holds the whole key."""
    return key.replace("/", "-")
