"""The `stats` command, which counts class pixels, instances and 3D boxes over a dataset."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from devkit.arrays import Array, RunLengths
from devkit.core.dataset import Dataset, as_dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.core.view import View
from devkit.datasets.a2d2.instances import (
    INDEX_BITS,
    INSTANCE_CLASSES,
    is_crowd,
    remnants_as_crowd,
)
from devkit.errors import DataError, Error, MissingError, RequestError, if_present
from devkit.geometry.box import Box
from devkit.workers import map_frames
from devkit.writing import require_outside
from tasnir_a2d2.draw.plots import StatisticsSheet

_DISTANCE_EDGES_M = np.arange(0, 151, 5)
_AZIMUTH_EDGES_DEG = np.arange(-180, 181, 2)
_ORIGINS = ("label", "instances", "derived_instances", "boxes")
_INSTANCE_NAMES: dict[object, str] = {number: name for name, number in INSTANCE_CLASSES.items()}


class UnreadFramesError(Error):
    """The error of `stats` when some frames are broken.

    Attributes:
        statistics: The counts of all other frames. It lists the broken ones under `failed`.
    """

    def __init__(self, statistics: dict[str, Any]) -> None:
        super().__init__(statistics)
        self.statistics = statistics

    def __str__(self) -> str:
        failed = self.statistics["failed"]
        lines = [f"  {key}: {cause}" for key, cause in list(failed.items())[:20]]
        advice = "`a2d2 check` lists all broken frames, and --exclude leaves them out."
        return "\n".join([f"{len(failed):,} failed and were not counted:", *lines, advice])


def stats(
    dataset: Dataset,
    out: str | PathLike[str] | None = None,
    *,
    limit: int | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Count the pixels of each class, the instances, and the boxes by distance and azimuth.

    Pixels are counted in the dataset's view and classes. Distances in metres and azimuths in
    degrees are those of each box's centre, in the camera's x-y plane, with left positive.

    Args:
        dataset: The frames to count, or one sample.
        out: A .png, .svg or .pdf file for the plots, or a folder for `stats.png` and `stats.json`.
            Either needs the `viz-headless` extra.
        limit: The highest number of frames to count.
        workers: The number of processes, by default one for each core.

    Returns:
        Plain JSON values, with the counts under `classes`, `instances` and `boxes`.

    Raises:
        MissingError: No frame has a label, instances or boxes, or `out` needs the extra.
        RequestError: An argument is invalid, or `out` lies inside the data.
        UnreadFramesError: Some frames are broken. This `ta.Error` is raised at the end, and its
            `statistics` holds the result for the other frames.
    """
    dataset = as_dataset(dataset)
    if limit is not None and limit < 1:
        raise RequestError("limit must be 1 or more.")
    usable = dataset[dataset.has("label", "instances", "boxes")]
    if dataset and not usable:
        raise MissingError(f"None of the {len(dataset):,} frames has a label, instances or boxes.")
    sheet = None if out is None else StatisticsSheet(require_outside(dataset.roots, Path(out)))
    total = _Counts()
    for _, found in map_frames("stats", _count_frame, usable[:limit], workers):
        total.add(found)
    statistics = {
        "frames": len(usable[:limit]) - len(total.failed),
        "skipped": len(dataset) - len(usable),
        "failed": dict(sorted(total.failed.items())),
        "frames_with": {origin: total.counts["frames"][origin] for origin in _ORIGINS},
        **_classes(dataset, total),
        "instances": {
            _INSTANCE_NAMES.get(number, f"class {number}"): count
            for number, count in _largest_first(total.counts["instances"])
        },
        **_boxes(total),
    }
    if sheet and statistics["frames"]:
        sheet.write(statistics)
    if total.failed:
        raise UnreadFramesError(statistics)
    return statistics


@dataclass
class _Counts:
    """Counts that add up over frames. All are integers, so the frames' order does not matter."""

    counts: dict[str, Counter[object]] = field(default_factory=lambda: defaultdict(Counter))
    """For each quantity, the counts by class id, by category, or by category and bin."""
    failed: dict[str, str] = field(default_factory=dict)

    def add(self, other: "_Counts") -> None:
        for name, counts in other.counts.items():
            self.counts[name].update(counts)
        self.failed |= other.failed


def _count_frame(sample: Sample) -> _Counts:
    """Count one frame. A frame with a broken file is only listed under `failed`."""
    found = _Counts()
    try:
        if "label" in sample.modalities:
            _count_label(sample, found)
        if "instances" in sample.modalities:
            _count_objects(_areas(sample.instances()), "instances", found)
        if "boxes" in sample.modalities:
            _count_boxes(sample.stored_boxes(), found)
    except DataError as error:
        return _Counts(failed={sample.key: str(error)})
    return found


def _count_label(sample: Sample, found: _Counts) -> None:
    """Count a label's pixels and, if the frame has no instance file, its derived instances."""
    view, sample = sample.view, sample.cached()
    # The label is read in the stored classes, whose sub-colours tell instances apart.
    label = sample.with_view(View(view.undistort, view.steps)).label()
    for stored_id, pixels in _areas(label).items():
        found.counts["pixels"][view.lookup[stored_id]] += pixels
    found.counts["frames with class"].update(found.counts["pixels"].keys())
    found.counts["frames"]["label"] += 1
    if "instances" not in sample.modalities:
        derived = if_present(lambda: sample.instances(derived=True))
        if derived is not None:
            objects = (value for value in _areas(remnants_as_crowd(derived)) if not is_crowd(value))
            _count_objects(objects, "derived_instances", found)


def _count_objects(values: Iterable[int], origin: str, found: _Counts) -> None:
    found.counts["instances"].update(value >> INDEX_BITS for value in values if value)
    found.counts["frames"][origin] += 1


def _count_boxes(boxes: list[Box], found: _Counts) -> None:
    for box in boxes:
        forward, left, _ = box.center
        distance, azimuth = np.hypot(forward, left), np.degrees(np.arctan2(left, forward))
        found.counts["boxes"][box.category] += 1
        found.counts["millimetres"][box.category] += round(distance * 1000)
        found.counts["distances"][box.category, _bin(distance, _DISTANCE_EDGES_M)] += 1
        found.counts["azimuths"][box.category, _bin(azimuth, _AZIMUTH_EDGES_DEG)] += 1
    found.counts["frames"]["boxes"] += 1


def _bin(value: float, edges: Array) -> int:
    """Find the histogram bin of a value. The last bin includes all larger values."""
    return int(np.digitize(value, edges[1:-1]))


def _areas(ids: Array) -> dict[int, int]:
    """Count the pixels of each id, by run-length encoding, which is fast on masks."""
    runs = RunLengths.of(ids)
    areas = np.bincount(runs.values(ids), runs.lengths)
    return {int(value): int(areas[value]) for value in np.flatnonzero(areas)}


def _classes(dataset: Dataset, total: _Counts) -> dict[str, Any]:
    """Summarise each class in id order, even if absent. Shares leave out the ignored pixels."""
    pixels, frames = total.counts["pixels"], total.counts["frames with class"]
    taxonomy = dataset.taxonomy if pixels else None
    labelled = max(1, pixels.total() - pixels[IGNORE])
    classes = {
        name: {
            "pixels": pixels[number],
            "share": pixels[number] / labelled,
            "frames": frames[number],
        }
        for number, name in enumerate(taxonomy.names if taxonomy else ())
    }
    name = taxonomy and taxonomy.name
    return {"taxonomy": name, "classes": classes, "ignored_pixels": pixels[IGNORE]}


def _boxes(total: _Counts) -> dict[str, Any]:
    def histogram(name: str, category: object, edges: Array) -> list[int]:
        return [total.counts[name][category, number] for number in range(len(edges) - 1)]

    boxes = {
        category: {
            "count": count,
            "mean_distance_m": round(total.counts["millimetres"][category] / count / 1000, 3),
            "distances": histogram("distances", category, _DISTANCE_EDGES_M),
            "azimuths": histogram("azimuths", category, _AZIMUTH_EDGES_DEG),
        }
        for category, count in _largest_first(total.counts["boxes"])
    }
    return {
        "boxes": boxes,
        "distance_edges_m": _DISTANCE_EDGES_M.tolist(),
        "azimuth_edges_deg": _AZIMUTH_EDGES_DEG.tolist(),
    }


def _largest_first(counts: Counter[object]) -> list[tuple[object, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], str(item[0])))
