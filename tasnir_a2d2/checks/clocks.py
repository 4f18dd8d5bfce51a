"""Times that run backwards or jump, in the cameras and on the bus."""

from collections.abc import Iterator

import numpy as np

from devkit.arrays import Ints
from devkit.catalog import Catalog
from devkit.dataset import Dataset
from devkit.errors import DataError
from devkit.source import NO_TIME, RawBus
from tasnir_a2d2.checks.findings import Finding, Severity, counted, warn_of_frames
from tasnir_a2d2.checks.partners import groups_of

_CAMERA_GAP = 1.5  # times the usual step, so one dropped frame counts
_BUS_GAP, _SHORTEST_BUS_GAP_US = 10, 1_000_000  # GPS is uneven


def camera_clocks(dataset: Dataset, times: Ints) -> Iterator[Finding]:
    """Labelled frames are picked here and there, and are of use without their times."""
    catalog = dataset.source.catalog
    for number, places in groups_of(dataset):
        if len(timed := places[times[places] != NO_TIME]) < 2:
            continue
        is_drive = dataset.source.is_drive(str(catalog.groups[number].scene))
        rows = dataset.rows[timed]
        yield from _reversals(catalog, rows, times[timed], "error" if is_drive else "warning")
        if is_drive:
            yield from _frame_gaps(catalog, rows, times[timed])


def _reversals(catalog: Catalog, rows: Ints, times: Ints, severity: Severity) -> Iterator[Finding]:
    for first in map(int, np.flatnonzero(np.diff(times) <= 0)):
        # It is the first of the two that is wrong if it stands out from all its neighbours.
        others = np.delete(times[max(first - 1, 0) : first + 3], min(first, 1))
        is_ahead = others.max() < times[first] and (np.diff(others) > 0).all()
        wrong, other = (first, first + 1) if is_ahead else (first + 1, first)
        seconds = (times[wrong] - times[other]) / 1e6
        message = f"Its time is out of order: {seconds:+,.3f} s from {catalog.key(rows[other])}."
        yield Finding(catalog.key(rows[wrong]), "clock", severity, message)


def _frame_gaps(catalog: Catalog, rows: Ints, times: Ints) -> Iterator[Finding]:
    steps = np.diff(times)
    # Frames in between that were not selected, or have no time, still took theirs.
    per_frame = steps / np.diff(rows)
    usual = np.quantile(per_frame, 0.5, method="lower")
    for place in np.flatnonzero((per_frame > _CAMERA_GAP * usual) & (usual > 0)):
        message = f"A gap: it comes {steps[place] / 1e6:,.3f} s after {catalog.key(rows[place])}, "
        message += f"where frames are {usual / 1e6:.3f} s apart."
        yield Finding(catalog.key(rows[place + 1]), "clock", "warning", message)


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
