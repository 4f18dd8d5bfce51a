"""COCO's JSON, for Detectron2 and MMDetection: objects as `instances`, classes as `stuff`.

COCO's masks: run lengths down the columns, packed into text.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import msgspec
import numpy as np

from devkit.arrays import Array, Ints, RunLengths
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.datasets.a2d2.instances import INDEX_BITS, INSTANCE_CLASSES
from devkit.errors import reading
from tasnir_a2d2.export.shared import SplitJob, derivation_notes, image_file, instance_masks
from tasnir_a2d2.jobs import JobFrame, Output

Json = dict[str, Any]
_INFO = {"description": "Written by tasnir-a2d2. The licence of the source data applies."}


@dataclass(frozen=True)
class Coco(SplitJob):
    format = "coco"
    revision = 1

    @property
    def needs(self) -> tuple[str, ...]:
        return "image", "label"

    @property
    def uses(self) -> tuple[str, ...]:
        return "image", "label", "instances"

    @property
    def losses(self) -> tuple[str, ...]:
        return ("Only images, labels and instances are kept.",)

    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        return derivation_notes(dataset)

    def write_frame(self, sample: Sample, index: int, output: Output) -> list[str]:
        """Annotations wait in a file for each image, so that memory need not hold them all."""
        name = sample.key.replace("/", "-")
        (ending, content), (width, height) = image_file(sample), sample.size
        image = {"id": index + 1, "file_name": f"{index + 1:06}-{name}.{ending}", "key": sample.key}
        kinds = _annotations(sample)
        if "instances" in kinds and "instances" not in sample.modalities:
            image["derived_instances"] = True
        output.write(f"images/{image['file_name']}", content)
        whole = {"image": image | {"width": width, "height": height}, **kinds}
        output.write(_part(index), msgspec.json.encode(whole))
        return list(kinds)

    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        categories = {"instances": list(INSTANCE_CLASSES), "stuff": dataset.taxonomy.names}
        parts: dict[tuple[str, str], list[Path]] = {}
        for index, (sample, frame) in enumerate(zip(dataset, frames, strict=True)):
            for kind in frame.record or ():
                place = kind, self.split_of(sample)
                parts.setdefault(place, []).append(output.root / _part(index))
        for (kind, split), paths in parts.items():
            with output.file(f"annotations/{kind}_{split}.json") as path, path.open("wb") as file:
                _join(paths, kind, categories[kind], file)
        return []


def _part(index: int) -> str:
    return f"annotations/by_image/{index + 1:06}.json"


def _annotations(sample: Sample) -> dict[str, list[Json]]:
    kinds = {"stuff": [{"category_id": i + 1, **m} for i, m in masks(sample.label(), IGNORE)]}
    if instances := instance_masks(sample):
        kinds["instances"] = [
            {"category_id": value >> INDEX_BITS, "iscrowd": int(instances.is_crowd(value)), **mask}
            for value, mask in masks(instances.values, 0)
            if value >> INDEX_BITS in INSTANCE_CLASSES.values()
        ]
    return kinds


def _join(parts: list[Path], kind: str, names: Sequence[str], file: BinaryIO) -> None:
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    head = {"info": _INFO, "licenses": [], "categories": categories}
    annotations = (
        {"image_id": part["image"]["id"], "iscrowd": 0, **annotation}
        for part in _read(parts)
        for annotation in part[kind]
    )
    file.write(msgspec.json.encode(head).removesuffix(b"}"))
    _write_list(file, "images", (part["image"] for part in _read(parts)))
    _write_list(file, "annotations", ({"id": i, **a} for i, a in enumerate(annotations, 1)))
    file.write(b"}\n")


def _read(parts: list[Path]) -> Iterator[Json]:
    for path in parts:
        with reading(path, "annotations; delete it and run again"):
            part = msgspec.json.decode(path.read_bytes())
        yield part


def _write_list(file: BinaryIO, name: str, items: Iterable[Json]) -> None:
    file.write(f',"{name}":['.encode())
    file.writelines(b"," * bool(i) + msgspec.json.encode(item) for i, item in enumerate(items))
    file.write(b"]")


_SHIFTS = np.arange(0, 35, 5)


def masks(ids: Array, background: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each id of an (H, W) image, with its COCO `segmentation`, `area` and `bbox`."""
    columns = cv2.transpose(ids)
    runs = RunLengths.of(columns)
    values = runs.values(columns)
    for value in np.unique(values[values != background]).tolist():
        starts, lengths = runs.starts[values == value], runs.lengths[values == value]
        edges = np.stack([starts, starts + lengths], axis=1).ravel()
        counts = np.trim_zeros(np.diff(edges, prepend=0, append=ids.size), "b")
        segmentation = {"size": ids.shape, "counts": _packed(counts)}
        box = _bounds(starts, starts + lengths - 1, height=len(ids))
        yield value, {"segmentation": segmentation, "area": int(lengths.sum()), "bbox": box}


def _bounds(firsts: Ints, lasts: Ints, height: int) -> list[int]:
    """x, y, width, height. A run that goes on in the next column touches top and bottom."""
    (left, tops), (right, bottoms) = np.divmod(firsts, height), np.divmod(lasts, height)
    top, bottom = (0, height - 1) if (left != right).any() else (tops.min(), bottoms.max())
    return [int(left[0]), int(top), int(right[-1] - left[0] + 1), int(bottom - top + 1)]


def _packed(counts: Ints) -> str:
    """Signed differences in groups of five bits; the sixth says that another follows."""
    numbers = counts.copy()
    numbers[3:] -= counts[1:-2]
    shifted = numbers[:, None] >> _SHIFTS
    goes_on = (shifted < -16) | (shifted > 15)
    used = np.column_stack([np.ones(len(numbers), bool), goes_on[:, :-1]])
    characters = (shifted & 31 | goes_on << 5) + ord("0")
    return str(characters[used].astype(np.uint8).tobytes().decode())
