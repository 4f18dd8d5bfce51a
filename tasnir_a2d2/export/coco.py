"""Export to COCO's JSON, for Detectron2 and MMDetection.

Objects go into the `instances` files, and semantic classes into the `stuff` files. Each frame's
annotations are first written to a file of their own, so that they are never all in memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import msgspec
import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Ints, RunLengths
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.datasets.a2d2.instances import INDEX_BITS, INSTANCE_CLASSES, is_crowd
from devkit.errors import reading
from tasnir_a2d2.export.shared import SplitJob, derivation_notes, image_file, instance_masks
from tasnir_a2d2.jobs import JobFrame, Output

Json = dict[str, Any]
_INFO = {"description": "Written by tasnir-a2d2. The licence of the source data applies."}
_SHIFTS = np.arange(0, 35, 5)  # a run length has up to seven groups of five bits


@dataclass(frozen=True)
class CocoExport(SplitJob):
    """The job that writes the images, and the annotation files of each split."""

    format = "coco"
    revision = 1
    needs = "image", "label"
    uses = "image", "label", "instances"
    losses = ("Only images, labels and instances are kept.",)

    @override
    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        return derivation_notes(dataset)

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> list[str]:
        name = sample.key.replace("/", "-")
        (extension, content), (width, height) = image_file(sample), sample.size
        image = {
            "id": index + 1,
            "file_name": f"{index + 1:06}-{name}.{extension}",
            "key": sample.key,
        }
        kinds = _annotations(sample)
        if "instances" in kinds and "instances" not in sample.modalities:
            image["derived_instances"] = True
        output.write(f"images/{image['file_name']}", content)
        part = {"image": image | {"width": width, "height": height}, **kinds}
        output.write(_part_file(index), msgspec.json.encode(part))
        return list(kinds)

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        categories = {"instances": list(INSTANCE_CLASSES), "stuff": dataset.taxonomy.names}
        parts: dict[tuple[str, str], list[Path]] = {}
        for index, (sample, frame) in enumerate(zip(dataset, frames, strict=True)):
            for kind in frame.record or ():
                place = kind, self.split_of(sample)
                parts.setdefault(place, []).append(output.root / _part_file(index))
        for (kind, split), paths in parts.items():
            with output.file(f"annotations/{kind}_{split}.json") as path, path.open("wb") as file:
                _join_parts(paths, kind, categories[kind], file)
        return []


def _part_file(index: int) -> str:
    """Return the name of the file that holds the annotations of one frame."""
    return f"annotations/by_image/{index + 1:06}.json"


def _annotations(sample: Sample) -> dict[str, list[Json]]:
    """Encode a frame's masks as `stuff` annotations and, if it has any, as `instances`."""
    kinds = {
        "stuff": [{"category_id": i + 1, **m} for i, m in encode_masks(sample.label(), IGNORE)]
    }
    if (instances := instance_masks(sample)) is not None:
        derived = "instances" not in sample.modalities
        kinds["instances"] = [
            {"category_id": value >> INDEX_BITS, "iscrowd": int(derived and is_crowd(value)), **m}
            for value, m in encode_masks(instances, 0)
            if value >> INDEX_BITS in INSTANCE_CLASSES.values()
        ]
    return kinds


def _join_parts(parts: list[Path], kind: str, names: Sequence[str], file: BinaryIO) -> None:
    """Stream one kind of annotation from the frames' files into one COCO file."""
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    head = {"info": _INFO, "licenses": [], "categories": categories}
    annotations = (
        {"image_id": part["image"]["id"], "iscrowd": 0, **annotation}
        for part in _read_parts(parts)
        for annotation in part[kind]
    )
    file.write(msgspec.json.encode(head).removesuffix(b"}"))
    _write_list(file, "images", (part["image"] for part in _read_parts(parts)))
    _write_list(file, "annotations", ({"id": i, **a} for i, a in enumerate(annotations, 1)))
    file.write(b"}\n")


def _read_parts(parts: list[Path]) -> Iterator[Json]:
    for path in parts:
        with reading(path, "annotations; delete it and run again"):
            part = msgspec.json.decode(path.read_bytes())
        yield part


def _write_list(file: BinaryIO, name: str, items: Iterable[Json]) -> None:
    file.write(f',"{name}":['.encode())
    file.writelines(b"," * bool(i) + msgspec.json.encode(item) for i, item in enumerate(items))
    file.write(b"]")


def encode_masks(ids: Array, background: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each id of an (H, W) image with its run-length `segmentation`, `area` and `bbox`."""
    columns = cv2.transpose(ids)
    runs = RunLengths.of(columns)
    values = runs.values(columns)
    for value in np.unique(values[values != background]).tolist():
        starts, lengths = runs.starts[values == value], runs.lengths[values == value]
        edges = np.stack([starts, starts + lengths], axis=1).ravel()
        counts = np.trim_zeros(np.diff(edges, prepend=0, append=ids.size), "b")
        segmentation = {"size": ids.shape, "counts": _compress_counts(counts)}
        box = _bounding_box(starts, starts + lengths - 1, height=len(ids))
        yield value, {"segmentation": segmentation, "area": int(lengths.sum()), "bbox": box}


def _bounding_box(firsts: Ints, lasts: Ints, height: int) -> list[int]:
    """Return the x, y, width and height around runs that go down the columns of an image."""
    (left, tops), (right, bottoms) = np.divmod(firsts, height), np.divmod(lasts, height)
    # A run that continues in the next column touches both the top and the bottom.
    top, bottom = (0, height - 1) if (left != right).any() else (tops.min(), bottoms.max())
    return [int(left[0]), int(top), int(right[-1] - left[0] + 1), int(bottom - top + 1)]


def _compress_counts(counts: Ints) -> str:
    """Encode run lengths as COCO's text: differences in 5-bit groups, with a continuation bit."""
    numbers = counts.copy()
    numbers[3:] -= counts[1:-2]
    shifted = numbers[:, None] >> _SHIFTS
    continues = (shifted < -16) | (shifted > 15)
    used = np.column_stack([np.ones(len(numbers), bool), continues[:, :-1]])
    characters = (shifted & 31 | continues << 5) + ord("0")
    return str(characters[used].astype(np.uint8).tobytes().decode())
