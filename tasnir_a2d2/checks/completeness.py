"""Frames that lack a file which their like have. A partial download does, so it is no error.

Times that run backwards or jump, in the cameras and on the bus.
"""

from collections.abc import Iterator

import numpy as np

from devkit.arrays import Bools, Ints
from devkit.core.catalog import Group, modality_bits, modality_names
from devkit.core.dataset import Dataset
from devkit.drive.bus import RawBus
from devkit.drive.times import NO_TIME
from devkit.errors import DataError, if_present
from tasnir_a2d2.checks.findings import CALIBRATION, Finding, Severity, counted, warn_of_frames

_PUBLISHED_WITHOUT_LIDAR = ("20181016_095036", "20181204_191844")
_FOR_SOME_FRAMES_ONLY = modality_bits(["boxes", "bus"])


def missing_partners(dataset: Dataset, lacks_time: Bools) -> Iterator[Finding]:
    expected = _expected(dataset.whole())
    for group, places in dataset.groups().items():
        frames = dataset[places]
        for name in modality_names(expected[group]):
            yield from warn_of_frames(frames[~frames.has(name)], "missing", f"has no {name}")
        if group.scene:
            what = f"has no {dataset.conventions.time_file}, and so no time"
            yield from warn_of_frames(frames[lacks_time[places]], "missing", what)
    if dataset.scenes and if_present(lambda: dataset.rig) is None:
        message = "There is no cams_lidars.json, so nothing was compared with the calibration."
        yield Finding(CALIBRATION, "missing", "warning", message)


def _expected(whole: Dataset) -> dict[Group, int]:
    """Return the modalities of each group's peers: all drives, all other scenes, or its split."""
    groups, drives, bits = whole.groups(), whole.drives, whole.modality_bits
    peers = {group: group.scene in drives if group.scene else group.split for group in groups}
    present = dict.fromkeys(peers.values(), modality_bits(["image"]))
    for group, places in groups.items():
        present[peers[group]] |= int(np.bitwise_or.reduce(bits[places])) & ~_FOR_SOME_FRAMES_ONLY
    without_lidar = ~modality_bits(["lidar"])
    return {
        group: present[kind] & (without_lidar if group.scene in _PUBLISHED_WITHOUT_LIDAR else -1)
        for group, kind in peers.items()
    }


_CAMERA_GAP = 1.5  # times the usual step, so one dropped frame counts
_BUS_GAP, _SHORTEST_BUS_GAP_US = 10, 1_000_000  # GPS is uneven


def camera_clocks(dataset: Dataset, times: Ints) -> Iterator[Finding]:
    """Labelled frames are picked here and there, and are of use without their times."""
    for places in dataset.groups().values():
        if len(timed := places[times[places] != NO_TIME]) < 2:
            continue
        is_drive = (frames := dataset[timed])[0].in_drive
        yield from _reversals(frames, times[timed], "error" if is_drive else "warning")
        if is_drive:
            yield from _frame_gaps(frames, times[timed])


def _reversals(frames: Dataset, times: Ints, severity: Severity) -> Iterator[Finding]:
    for first in map(int, np.flatnonzero(np.diff(times) <= 0)):
        # It is the first of the two that is wrong if it stands out from all its neighbours.
        others = np.delete(times[max(first - 1, 0) : first + 3], min(first, 1))
        is_ahead = others.max() < times[first] and (np.diff(others) > 0).all()
        wrong, other = (first, first + 1) if is_ahead else (first + 1, first)
        seconds = (times[wrong] - times[other]) / 1e6
        message = f"Its time is out of order: {seconds:+,.3f} s from {frames[other].key}."
        yield Finding(frames[wrong].key, "clock", severity, message)


def _frame_gaps(frames: Dataset, times: Ints) -> Iterator[Finding]:
    steps = np.diff(times)
    # Frames in between that were not selected, or have no time, still took theirs.
    per_frame = steps / np.diff(frames.rows)
    usual = np.quantile(per_frame, 0.5, method="lower")
    for place in np.flatnonzero((per_frame > _CAMERA_GAP * usual) & (usual > 0)):
        message = f"A gap: it comes {steps[place] / 1e6:,.3f} s after {frames[place].key}, "
        message += f"where frames are {usual / 1e6:.3f} s apart."
        yield Finding(frames[place + 1].key, "clock", "warning", message)


def bus_clocks(dataset: Dataset, times: Ints) -> Iterator[Finding]:
    for scene in dataset.select(has="bus").scenes:
        try:
            bus = dataset.raw_bus(scene)
        except DataError as error:
            yield Finding(f"{scene}/bus", "broken", "error", str(error))
            continue
        if scene in dataset.drives:
            yield from _signal_gaps(scene, bus)
        first, last = _span(bus)
        outside = (times != NO_TIME) & ((times < first) | (times > last))
        frames = dataset[outside].select(scene=scene)
        yield from warn_of_frames(frames, "clock", "lies outside the time of the bus")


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
