"""Counts that add up over frames. All are whole numbers, so their order does not matter.

The statistics of a whole dataset.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from devkit.arrays import Array, RunLengths
from devkit.core.catalog import modality_bits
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
from devkit.writing import outside
from tasnir_a2d2.draw.plots import Sheet
from tasnir_a2d2.jobs.workers import map_frames

DISTANCE_EDGES_M = np.arange(0, 151, 5)
AZIMUTH_EDGES_DEG = np.arange(-180, 181, 2)


@dataclass
class Counts:
    counts: dict[str, Counter[object]] = field(default_factory=lambda: defaultdict(Counter))
    """By what is counted, and then by class id, category or (category, bin)."""
    failed: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Counts") -> None:
        for name, counts in other.counts.items():
            self.counts[name].update(counts)
        self.failed |= other.failed


def tally_frame(sample: Sample) -> Counts:
    """A frame with a broken file counts for nothing."""
    tally = Counts()
    try:
        if "label" in sample.modalities:
            _count_label(sample, tally)
        if "instances" in sample.modalities:
            _count_objects(_areas(sample.instances()), "instances", tally)
        if "boxes" in sample.modalities:
            _count_boxes(sample.stored_boxes(), tally)
    except DataError as error:
        return Counts(failed={sample.key: str(error)})
    return tally


def _count_label(sample: Sample, tally: Counts) -> None:
    """It is read in the stored classes, whose sub-colours tell instances apart."""
    view, sample = sample.view, sample.cached()
    label = sample.with_view(View(view.undistort, view.steps)).label()
    for stored_id, pixels in _areas(label).items():
        tally.counts["pixels"][view.lookup[stored_id]] += pixels
    tally.counts["frames with class"].update(tally.counts["pixels"].keys())
    tally.counts["frames"]["label"] += 1
    if "instances" not in sample.modalities:
        derived = if_present(lambda: sample.instances(derived=True))
        if derived is not None:
            objects = (value for value in _areas(remnants_as_crowd(derived)) if not is_crowd(value))
            _count_objects(objects, "derived_instances", tally)


def _count_objects(values: Iterable[int], origin: str, tally: Counts) -> None:
    tally.counts["instances"].update(value >> INDEX_BITS for value in values if value)
    tally.counts["frames"][origin] += 1


def _count_boxes(boxes: list[Box], tally: Counts) -> None:
    for box in boxes:
        forward, left, _ = box.center
        distance, azimuth = np.hypot(forward, left), np.degrees(np.arctan2(left, forward))
        tally.counts["boxes"][box.category] += 1
        tally.counts["millimetres"][box.category] += round(distance * 1000)
        tally.counts["distances"][box.category, _bin(distance, DISTANCE_EDGES_M)] += 1
        tally.counts["azimuths"][box.category, _bin(azimuth, AZIMUTH_EDGES_DEG)] += 1
    tally.counts["frames"]["boxes"] += 1


def _bin(value: float, edges: Array) -> int:
    """The last bin takes all that lies beyond it."""
    return int(np.digitize(value, edges[1:-1]))


def _areas(ids: Array) -> dict[int, int]:
    """Pixels by id. Labels are long runs of one id, so only the runs are counted."""
    runs = RunLengths.of(ids)
    areas = np.bincount(runs.values(ids), runs.lengths)
    return {int(value): int(areas[value]) for value in np.flatnonzero(areas)}


_COUNTED = modality_bits(["label", "instances", "boxes"])
_ORIGINS = ("label", "instances", "derived_instances", "boxes")
_INSTANCE_NAMES: dict[object, str] = {number: name for name, number in INSTANCE_CLASSES.items()}


class UnreadFramesError(Error):
    """Some frames are broken. `statistics` has all the others, and lists these under `failed`."""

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
    """Class pixels, instances, and boxes by distance and azimuth, as plain JSON values.

    Pixels are counted in the dataset's view and classes. `out` is a .png, .svg or .pdf for the
    plots, or a folder for `stats.png` and `stats.json`; either needs the `viz-headless` extra. If
    frames are broken, an error is raised at the end, whose `statistics` has the rest.
    """
    dataset = as_dataset(dataset)
    if limit is not None and limit < 1:
        raise RequestError("limit must be 1 or more.")
    usable = dataset[dataset.modality_bits & _COUNTED != 0]
    if dataset and not usable:
        raise MissingError(f"None of the {len(dataset):,} frames has a label, instances or boxes.")
    sheet = None if out is None else Sheet(outside(dataset.roots, Path(out)))
    total = Counts()
    for _, tally in map_frames("stats", tally_frame, usable[:limit], workers):
        total.add(tally)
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


def _classes(dataset: Dataset, total: Counts) -> dict[str, Any]:
    """In id order, with those that never occur. Shares are of the pixels that are not ignored."""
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


def _boxes(total: Counts) -> dict[str, Any]:
    def histogram(name: str, category: object, edges: Array) -> list[int]:
        return [total.counts[name][category, place] for place in range(len(edges) - 1)]

    boxes = {
        category: {
            "count": count,
            "mean_distance_m": round(total.counts["millimetres"][category] / count / 1000, 3),
            "distances": histogram("distances", category, DISTANCE_EDGES_M),
            "azimuths": histogram("azimuths", category, AZIMUTH_EDGES_DEG),
        }
        for category, count in _largest_first(total.counts["boxes"])
    }
    return {
        "boxes": boxes,
        "distance_edges_m": DISTANCE_EDGES_M.tolist(),
        "azimuth_edges_deg": AZIMUTH_EDGES_DEG.tolist(),
    }


def _largest_first(counts: Counter[object]) -> list[tuple[object, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], str(item[0])))
