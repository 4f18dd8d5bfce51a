"""COCO's JSON, for Detectron2 and MMDetection: objects as `instances`, classes as `stuff`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from devkit.a2d2.instances import INDEX_BITS, INSTANCE_CLASSES
from devkit.dataset import Dataset
from devkit.errors import reading
from devkit.sample import Sample
from devkit.taxonomy import IGNORE
from tasnir_a2d2.export.masks import derivation_notes, instance_masks
from tasnir_a2d2.export.rle import masks
from tasnir_a2d2.export.shared import SplitJob, image_file
from tasnir_a2d2.jobs import Frame, Output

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

    def finish(self, dataset: Dataset, frames: Sequence[Frame], output: Output) -> list[Frame]:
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
