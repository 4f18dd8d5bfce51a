"""The checks across frames: missing files, and timestamps that run backwards or have gaps.

A missing file is only a warning, because partial downloads are common.
"""

from collections.abc import Iterator

import numpy as np

from devkit.arrays import Bools, Ints
from devkit.core.catalog import Group, modality_bits, modality_names
from devkit.core.dataset import Dataset
from devkit.drive.bus import RawBus
from devkit.drive.times import NO_TIME
from devkit.errors import DataError, if_present
from tasnir_a2d2.checks.findings import CALIBRATION, Finding, Severity, counted, frame_warnings

_OPTIONAL_MODALITIES = modality_bits(["boxes", "bus"])  # complete data has them for some frames

# A gap is a step that is this many times the usual one.
_CAMERA_GAP = 1.5  # so that one dropped frame counts
_BUS_GAP, _SHORTEST_BUS_GAP_US = 10, 1_000_000  # GPS arrives at uneven intervals


def missing_modalities(dataset: Dataset, lacks_time: Bools) -> Iterator[Finding]:
    """Find what is missing: times, the calibration, and modalities that similar frames have."""
    expected = _expected_modalities(dataset.whole())
    for group, positions in dataset.groups().items():
        frames = dataset[positions]
        for name in modality_names(expected[group]):
            yield from frame_warnings(frames[~frames.has(name)], "missing", f"has no {name}")
        if group.scene:
            what = f"has no {dataset.conventions.time_file}, and so no time"
            yield from frame_warnings(frames[lacks_time[positions]], "missing", what)
    if dataset.scenes and if_present(lambda: dataset.rig) is None:
        message = "The data has no calibration, so the checks that need one were skipped."
        yield Finding(CALIBRATION, "missing", "warning", message)


def _expected_modalities(whole: Dataset) -> dict[Group, int]:
    """Return, for each group, the modalities that any comparable frame has."""
    groups, drives, bits = whole.groups(), whole.drives, whole.modality_bits
    peers = {group: group.scene in drives if group.scene else group.split for group in groups}
    present = dict.fromkeys(peers.values(), modality_bits(["image"]))
    for group, positions in groups.items():
        present[peers[group]] |= int(np.bitwise_or.reduce(bits[positions])) & ~_OPTIONAL_MODALITIES
    without_lidar, exempt = ~modality_bits(["lidar"]), whole.conventions.scenes_without_lidar
    return {
        group: present[kind] & (without_lidar if group.scene in exempt else -1)
        for group, kind in peers.items()
    }


def camera_time_findings(dataset: Dataset, times: Ints) -> Iterator[Finding]:
    """Find camera times that are out of order and, in drives, gaps between frames."""
    for positions in dataset.groups().values():
        if len(timed := positions[times[positions] != NO_TIME]) < 2:
            continue
        is_drive = (frames := dataset[timed])[0].in_drive
        # Frames outside a drive stand alone, so they are still useful with a wrong time.
        yield from _out_of_order(frames, times[timed], "error" if is_drive else "warning")
        if is_drive:
            yield from _frame_gaps(frames, times[timed])


def _out_of_order(frames: Dataset, times: Ints, severity: Severity) -> Iterator[Finding]:
    for first in map(int, np.flatnonzero(np.diff(times) <= 0)):
        # The first of the two frames is the wrong one if it is later than all its neighbours.
        others = np.delete(times[max(first - 1, 0) : first + 3], min(first, 1))
        is_ahead = others.max() < times[first] and (np.diff(others) > 0).all()
        wrong, other = (first, first + 1) if is_ahead else (first + 1, first)
        seconds = (times[wrong] - times[other]) / 1e6
        message = f"Its time is out of order: {seconds:+,.3f} s from {frames[other].key}."
        yield Finding(frames[wrong].key, "clock", severity, message)


def _frame_gaps(frames: Dataset, times: Ints) -> Iterator[Finding]:
    steps = np.diff(times)
    # A step may span frames that were not selected, or that have no time.
    per_frame = steps / np.diff(frames.rows)
    usual = np.quantile(per_frame, 0.5, method="lower")
    for position in np.flatnonzero((per_frame > _CAMERA_GAP * usual) & (usual > 0)):
        message = f"It comes {steps[position] / 1e6:,.3f} s after {frames[position].key}, "
        message += f"although frames are usually {usual / 1e6:.3f} s apart."
        yield Finding(frames[position + 1].key, "clock", "warning", message)


def bus_time_findings(dataset: Dataset, times: Ints) -> Iterator[Finding]:
    """Find broken bus files, gaps in a drive's signals, and frames that the bus does not cover."""
    drives = dataset.drives
    for scene in dataset.select(has="bus").scenes:
        try:
            bus = dataset.raw_bus(scene)
        except DataError as error:
            yield Finding(f"{scene}/bus", "broken", "error", str(error))
            continue
        if scene in drives:
            yield from _signal_gaps(scene, bus)
        first, last = _span(bus)
        outside = (times != NO_TIME) & ((times < first) | (times > last))
        frames = dataset[outside].select(scene=scene)
        yield from frame_warnings(frames, "clock", "lies outside the time span of the bus")


def _signal_gaps(scene: str, bus: RawBus) -> Iterator[Finding]:
    for name, signal in bus.signals.items():
        if len(steps := np.diff(signal.timestamps_us)) == 0:
            continue
        if len(gaps := steps[steps > max(_BUS_GAP * np.median(steps), _SHORTEST_BUS_GAP_US)]):
            start = signal.timestamps_us[steps.argmax()]
            message = f"{name} has {counted(len(gaps), 'gap')}. "
            message += f"The longest lasts {gaps.max() / 1e6:,.1f} s and starts at {start} us."
            yield Finding(f"{scene}/bus", "clock", "warning", message)


def _span(bus: RawBus) -> tuple[int, int]:
    recorded = [s.timestamps_us for s in bus.signals.values() if len(s.timestamps_us)]
    first = min((int(times.min()) for times in recorded), default=0)
    return first, max((int(times.max()) for times in recorded), default=0)
