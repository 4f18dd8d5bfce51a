"""Counts that add up over frames. All are whole numbers, so their order does not matter."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from devkit.a2d2.instances import INDEX_BITS, derive_instances, is_crowd, remnants_as_crowd
from devkit.arrays import Array, UInt8s, UInt16s
from devkit.errors import DataError, if_present
from devkit.geometry.box import Box
from devkit.runs import Runs
from devkit.sample import Sample
from devkit.view import View

DISTANCE_EDGES_M = np.arange(0, 151, 5)
AZIMUTH_EDGES_DEG = np.arange(-180, 181, 2)


@dataclass
class Tally:
    counts: dict[str, Counter[object]] = field(default_factory=lambda: defaultdict(Counter))
    """By what is counted, and then by class id, category or (category, bin)."""
    failed: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        for name, counts in other.counts.items():
            self.counts[name].update(counts)
        self.failed |= other.failed


def tally_frame(sample: Sample) -> Tally:
    """A frame with a broken file counts for nothing."""
    tally = Tally()
    try:
        if "label" in sample.modalities:
            _count_label(sample, tally)
        if "instances" in sample.modalities:
            _count_objects(_areas(sample.instances()), "instances", tally)
        if "boxes" in sample.modalities:
            _count_boxes(sample.source.boxes(sample.row), tally)
    except DataError as error:
        return Tally(failed={sample.key: str(error)})
    return tally


def _count_label(sample: Sample, tally: Tally) -> None:
    """It is read in the stored classes, whose sub-colours tell instances apart."""
    view = sample.view
    label = replace(sample, view=View(view.undistort, view.steps)).label()
    for stored_id, pixels in _areas(label).items():
        tally.counts["pixels"][view.lookup[stored_id]] += pixels
    tally.counts["frames with class"].update(tally.counts["pixels"].keys())
    tally.counts["frames"]["label"] += 1
    if "instances" not in sample.modalities:
        derived = if_present(lambda: _derived_instances(sample, label))
        if derived is not None:
            objects = (value for value in _areas(remnants_as_crowd(derived)) if not is_crowd(value))
            _count_objects(objects, "derived_instances", tally)


def _derived_instances(sample: Sample, label: UInt8s) -> UInt16s:
    """They come from the whole stored label. If `label` is that one, it is not decoded again."""
    if sample.is_as_stored and sample.source.derived_instances(sample.row) is None:
        return derive_instances(label, sample.stored_taxonomy)
    return sample.instances(derived=True)


def _count_objects(values: Iterable[int], origin: str, tally: Tally) -> None:
    tally.counts["instances"].update(value >> INDEX_BITS for value in values if value)
    tally.counts["frames"][origin] += 1


def _count_boxes(boxes: list[Box], tally: Tally) -> None:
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
    runs = Runs.of(ids)
    areas = np.bincount(runs.values(ids), runs.lengths)
    return {int(value): int(areas[value]) for value in np.flatnonzero(areas)}
