"""Frames that lack a file which their like have. A partial download does, so it is no error."""

from collections.abc import Iterator

import numpy as np

from devkit.arrays import Bools, Ints
from devkit.catalog import modality_bits, modality_names
from devkit.dataset import Dataset
from devkit.errors import if_present
from devkit.source import Source
from tasnir_a2d2.checks.findings import CALIBRATION, Finding, warn_of_frames

_PUBLISHED_WITHOUT_LIDAR = ("20181016_095036", "20181204_191844")
_FOR_SOME_FRAMES_ONLY = modality_bits(["boxes", "bus"])


def missing_partners(dataset: Dataset, lacks_time: Bools) -> Iterator[Finding]:
    source = dataset.source
    expected = _expected(source)
    for number, places in groups_of(dataset):
        rows = dataset.rows[places]
        for name in modality_names(expected[number]):
            lacking = source.catalog.modalities[rows] & modality_bits([name]) == 0
            yield from warn_of_frames(source, rows[lacking], "missing", f"has no {name}")
        if source.catalog.groups[number].scene:
            what = "has no camera JSON, and so no time"
            yield from warn_of_frames(source, rows[lacks_time[places]], "missing", what)
    if dataset.scenes and if_present(lambda: dataset.rig) is None:
        message = "There is no cams_lidars.json, so nothing was compared with the calibration."
        yield Finding(CALIBRATION, "missing", "warning", message)


def groups_of(dataset: Dataset) -> Iterator[tuple[int, Ints]]:
    """The number of each camera of a scene, or each split, with its frames' places."""
    numbers = dataset.source.catalog.group_numbers(dataset.rows)
    return ((number, np.flatnonzero(numbers == number)) for number in np.unique(numbers).tolist())


def _expected(source: Source) -> list[int]:
    """By group: labelled scenes are alike, and so are drives. A split stands on its own."""
    catalog = source.catalog
    present = np.bitwise_or.reduceat(catalog.modalities, catalog.starts[:-1])
    kinds = np.array(
        [repr(source.is_drive(g.scene)) if g.scene else f"split {g.split}" for g in catalog.groups]
    )
    expected = []
    for group, kind in zip(catalog.groups, kinds, strict=True):
        bits = int(np.bitwise_or.reduce(present[kinds == kind])) | modality_bits(["image"])
        if group.scene in _PUBLISHED_WITHOUT_LIDAR:
            bits &= ~modality_bits(["lidar"])
        expected.append(bits & ~_FOR_SOME_FRAMES_ONLY)
    return expected
