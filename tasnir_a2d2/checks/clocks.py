"""Times that run backwards or jump, in the cameras and on the bus."""

from collections.abc import Iterator

import numpy as np

from devkit.arrays import Ints
from devkit.dataset import Dataset
from devkit.errors import DataError
from devkit.source import NO_TIME, RawBus
from tasnir_a2d2.checks.findings import Finding, counted, warn_of_frames
from tasnir_a2d2.checks.partners import groups_of

_CAMERA_GAP = 1.5  # times the usual step, so one dropped frame counts
_BUS_GAP, _SHORTEST_BUS_GAP_US = 10, 1_000_000  # GPS is uneven


def camera_clocks(dataset: Dataset, times: Ints) -> Iterator[Finding]:
    """Labelled frames are picked here and there, so only drives can have gaps."""
    source = dataset.source
    for number, places in groups_of(dataset):
        timed = np.flatnonzero(times[places] != NO_TIME)
        if len(timed) < 2:
            continue
        rows, steps = dataset.rows[places[timed]], np.diff(times[places[timed]])
        keys = source.catalog.key
        for place in np.flatnonzero(steps <= 0):
            message = f"Its time is not later than that of {keys(rows[place])}"
            message += f" ({steps[place] / 1e6:+,.3f} s)."
            yield Finding(keys(rows[place + 1]), "clock", "error", message)
        if not source.is_drive(str(source.catalog.groups[number].scene)):
            continue
        # Frames in between that were not selected, or have no time, still took theirs.
        per_frame = steps / np.diff(rows)
        usual = np.quantile(per_frame, 0.5, method="lower")
        for place in np.flatnonzero((per_frame > _CAMERA_GAP * usual) & (usual > 0)):
            message = f"A gap: it comes {steps[place] / 1e6:,.3f} s after {keys(rows[place])}, "
            message += f"where frames are {usual / 1e6:.3f} s apart."
            yield Finding(keys(rows[place + 1]), "clock", "warning", message)


def bus_clocks(dataset: Dataset, times: Ints) -> Iterator[Finding]:
    source = dataset.source
    for scene in dataset.select(has="bus").scenes:
        try:
            bus = source.bus(scene)
        except DataError as error:
            yield Finding(f"{scene}/bus", "broken", "error", str(error))
            continue
        if source.is_drive(scene):
            yield from _signal_gaps(scene, bus)
        first, last = _span(bus)
        outside = (times != NO_TIME) & ((times < first) | (times > last))
        rows = np.intersect1d(dataset.rows[outside], source.catalog.rows_of(scene))
        yield from warn_of_frames(source, rows, "clock", "lies outside the time of the bus")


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
