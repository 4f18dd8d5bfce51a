"""Export to a CSV table for end-to-end steering, with one row of bus signals for each frame."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from typing_extensions import override

from devkit.arrays import Floats
from devkit.core.dataset import Dataset
from devkit.core.drive import Drive
from devkit.core.sample import Sample
from devkit.drive.bus import CONTROLS
from devkit.drive.times import as_horizons
from devkit.errors import if_present
from tasnir_a2d2.export.shared import escape_formula, write_ids
from tasnir_a2d2.jobs import Job, JobFrame, Output, attempt

_FILE = "steering.csv"
_POSITION = "x", "y", "yaw"
_ROWS_AT_ONCE = 4096
_SignalColumn = tuple[str, float]  # a signal, and how many seconds ahead


@dataclass(frozen=True)
class SteeringExport(Job):
    """The job that writes `steering.csv`. Its tasks only read times, and `finish` writes it."""

    format = "csv"
    frames_per_task = 4096
    needs = ("bus",)
    uses = "bus", "info"
    losses = ("Only the bus and the path that it gives are written, at the images' times.",)

    horizons: tuple[float, ...] = ()
    """Times ahead in seconds. Each adds the steering, speed, yaw rate, pedals and position."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "horizons", tuple(sorted(set(as_horizons(self.horizons)))))

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> int:
        return sample.required_time_us()

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        drives: dict[str, Drive] = {}
        names: set[str] = set()

        def load(scene: str) -> None:
            names.update((drive := dataset.drive(scene)).bus)
            drives[scene] = drive

        outcomes = [attempt(f"{s}/bus", output, partial(load, s)) for s in dataset.scenes]
        columns = [(name, 0.0) for name in sorted(names)]
        columns += [(name, h) for h in self.horizons for name in CONTROLS if name in names]
        positions = [(name, h) for h in self.horizons for name in _POSITION]
        header = map(_column_name, columns + positions)
        with output.file(_FILE) as path, path.open("w", newline="", encoding="utf-8") as stream:
            table = csv.writer(stream)
            table.writerow(["key", "scene", "camera", "frame", "timestamp_us", *header])
            for scene, drive in drives.items():
                own = [f for f in frames if f.written and f.key.startswith(f"{scene}/")]
                for first in range(0, len(own), _ROWS_AT_ONCE):
                    part = own[first : first + _ROWS_AT_ONCE]
                    table.writerows(_rows(part, drive, columns, self.horizons))
        write_ids(output, frames, [frame.key for frame in frames])
        return outcomes


def _rows(
    frames: Sequence[JobFrame],
    drive: Drive,
    columns: Sequence[_SignalColumn],
    horizons: Sequence[float],
) -> Iterator[list[object]]:
    """Yield the table row of each frame, with an empty cell where a value is unknown."""
    times, bus = np.array([frame.record for frame in frames]), drive.bus
    values: Floats = np.full((len(frames), len(columns) + len(_POSITION) * len(horizons)), np.nan)
    if horizons and (path := if_present(partial(drive.future_path, times, horizons))) is not None:
        values[:, len(columns) :] = path.reshape(len(frames), -1).round(6)
    for place, (name, horizon) in enumerate(columns):
        if name in bus:
            values[:, place] = bus[name].at(times + round(horizon * 1e6))
    for frame, row, known in zip(frames, values.tolist(), np.isfinite(values), strict=True):
        cells = (f"{value:.12g}" if k else "" for value, k in zip(row, known, strict=True))
        yield [*map(escape_formula, [frame.key, *frame.key.split("/")]), frame.record, *cells]


def _column_name(column: _SignalColumn) -> str:
    name, horizon = column
    return escape_formula(f"{name}_in_{horizon:.10g}s" if horizon else name)
