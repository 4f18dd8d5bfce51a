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

from devkit.arrays import Array, Bools, Ints, RunLengths
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.errors import if_present, reading
from devkit.formats.images import Size
from tasnir_a2d2.export.objects import ImageObject, ObjectJob
from tasnir_a2d2.export.outlines import outline
from tasnir_a2d2.export.shared import image_file, write_ids
from tasnir_a2d2.jobs import JobFrame, Output

Json = dict[str, Any]
_INFO = {"description": "Written by tasnir-a2d2. The licence of the source data applies."}
# The polygons have a folder of their own, since Ultralytics converts every JSON file in a folder.
_FILES = {"instances": "instances", "stuff": "stuff", "polygons": "polygons/instances"}
_SHIFTS = np.arange(0, 35, 5)  # a run length has up to seven groups of five bits


@dataclass(frozen=True)
class CocoExport(ObjectJob):
    """The job that writes the images, and the annotation files of each split."""

    format = "coco"
    revision = 2
    losses = ("Only images, labels and 2D objects are kept.",)

    @property
    @override
    def uses(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*super().uses, "label"]))

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> list[str]:
        name = sample.key.replace("/", "-")
        (extension, content), (width, height) = image_file(sample), sample.size
        image = {
            "id": index + 1,
            "file_name": f"{index + 1:06}-{name}.{extension}",
            "key": sample.key,
        }
        kinds = self._annotations(sample.cached())
        is_derived = "instances" not in sample.modalities and self.choice.uses_instances(sample)
        if "instances" in kinds and is_derived:
            image["derived_instances"] = True
        output.write(f"images/{image['file_name']}", content)
        part = {"image": image | {"width": width, "height": height}, **kinds}
        output.write(_part_file(index), msgspec.json.encode(part))
        return list(kinds)

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        splits, parts = self.lists_of(dataset), dict[tuple[str, str], list[Path]]()
        for index, (split, frame) in enumerate(zip(splits, frames, strict=True)):
            for kind in frame.record or ():
                parts.setdefault((kind, split), []).append(output.root / _part_file(index))
        for (kind, split), paths in parts.items():
            names = dataset.taxonomy.names if kind == "stuff" else self.choice.names
            name = f"annotations/{_FILES[kind]}_{split}.json"
            with output.file(name) as path, path.open("wb") as file:
                _join_parts(paths, kind, names, file)
        write_ids(output, frames, [str(index + 1) for index in range(len(frames))], splits)
        return []

    def _annotations(self, sample: Sample) -> dict[str, list[Json]]:
        """Encode a frame's label as `stuff`, and any objects as `instances` and `polygons`."""
        kinds = {}
        if "label" in sample.modalities:
            masks = encode_masks(sample.label(), IGNORE)
            kinds["stuff"] = [{"category_id": index + 1, **mask} for index, mask in masks]
        if (objects := if_present(lambda: self.choice.objects_in(sample))) is not None:
            kinds["instances"] = [_annotation(found, sample.size) for found in objects]
            if self.choice.has_masks:  # as in COCO itself, a crowd keeps its run lengths
                kinds["polygons"] = [
                    entry | ({} if o.is_crowd else {"segmentation": [outline(o).ravel().tolist()]})
                    for o, entry in zip(objects, kinds["instances"], strict=True)
                ]
        return kinds


def _part_file(index: int) -> str:
    """Return the name of the file that holds the annotations of one frame."""
    return f"annotations/by_image/{index + 1:06}.json"


def _annotation(found: ImageObject, size: Size) -> Json:
    """Encode an object's class, box and area, and its mask if it has one."""
    left, top, right, bottom = found.box
    box = [round(side, 3) for side in (left, top, right - left, bottom - top)]
    entry = {"category_id": found.class_index + 1, "iscrowd": int(found.is_crowd), "bbox": box}
    if found.patch is None:
        return entry | {"area": round(box[2] * box[3], 3)}
    edges = _edges(found.patch, int(left), int(top), height=size[1])
    area = int(np.count_nonzero(found.patch))
    return entry | {"area": area, "segmentation": _run_lengths(edges, size[::-1])}


def _edges(patch: Bools, left: int, top: int, height: int) -> Ints:
    """Return where runs start and end, counting down the columns of the image around a patch."""
    padded = cv2.copyMakeBorder(patch.view(np.uint8), 1, 1, 0, 0, cv2.BORDER_CONSTANT)
    flat = cv2.transpose(padded).ravel()
    columns, rows = np.divmod(np.flatnonzero(flat[1:] != flat[:-1]), len(padded))
    edges, counts = np.unique((columns + left) * height + rows + top, return_counts=True)
    return np.asarray(edges[counts == 1])  # a run that continues in the next column has no edge


def _run_lengths(edges: Ints, shape: tuple[int, ...]) -> Json:
    counts = np.trim_zeros(np.diff(edges, prepend=0, append=shape[0] * shape[1]), "b")
    return {"size": shape, "counts": _compress_counts(counts)}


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
        segmentation = _run_lengths(np.stack([starts, starts + lengths], axis=1).ravel(), ids.shape)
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
