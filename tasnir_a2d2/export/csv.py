"""Export to a CSV table for end-to-end steering, with one row of bus signals for each frame."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
from typing_extensions import override

from devkit.arrays import Floats
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.drive.bus import Bus
from devkit.errors import RequestError
from tasnir_a2d2.export.shared import escape_formula
from tasnir_a2d2.jobs import Job, JobFrame, Output, attempt

_FILE = "steering.csv"
_CONTROLS = (
    "steering_wheel_angle",
    "vehicle_speed",
    "angular_velocity_omega_z",
    "accelerator_pedal",
    "brake_pressure",
)
_MAX_HORIZON_S, _ROWS_AT_ONCE = 3600, 4096
_SignalColumn = tuple[str, float]  # a signal, and how many seconds ahead


@dataclass(frozen=True)
class SteeringExport(Job):
    """The job that writes `steering.csv`. Its tasks only read times, and `finish` writes it."""

    format = "csv"
    frames_per_task = 4096
    needs = ("bus",)
    uses = "bus", "info"
    losses = ("Only the bus is written, at the images' times.",)

    horizons: tuple[float, ...] = ()
    """Times ahead in seconds. Each adds columns for the steering, speed, yaw rate and pedals."""

    def __post_init__(self) -> None:
        given = np.array(self.horizons, object).ravel().tolist()
        if not all(isinstance(h, Real) and 1e-6 <= float(h) <= _MAX_HORIZON_S for h in given):
            raise RequestError(
                f"Horizons are seconds above 0 and up to {_MAX_HORIZON_S}, not {self.horizons!r}."
            )
        object.__setattr__(self, "horizons", tuple(sorted({round(float(h), 6) for h in given})))

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> int:
        return sample.required_time_us()

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        buses: dict[str, Bus] = {}

        def load(scene: str) -> None:
            buses[scene] = dataset.drive(scene).bus

        outcomes = [attempt(f"{s}/bus", output, partial(load, s)) for s in dataset.scenes]
        names = sorted({name for bus in buses.values() for name in bus})
        columns = [(name, 0.0) for name in names]
        columns += [(name, h) for h in self.horizons for name in _CONTROLS if name in names]
        with output.file(_FILE) as path, path.open("w", newline="", encoding="utf-8") as stream:
            table = csv.writer(stream)
            table.writerow(
                ["key", "scene", "camera", "frame", "timestamp_us", *map(_column_name, columns)]
            )
            for scene, bus in buses.items():
                own = [f for f in frames if f.written and f.key.startswith(f"{scene}/")]
                for first in range(0, len(own), _ROWS_AT_ONCE):
                    table.writerows(_rows(own[first : first + _ROWS_AT_ONCE], bus, columns))
        return outcomes


def _rows(
    frames: Sequence[JobFrame], bus: Bus, columns: Sequence[_SignalColumn]
) -> Iterator[list[object]]:
    """Yield the table row of each frame, with an empty cell where a signal is unknown."""
    times = np.array([frame.record for frame in frames])
    values: Floats = np.full((len(frames), len(columns)), np.nan)
    for place, (name, horizon) in enumerate(columns):
        if name in bus:
            values[:, place] = bus[name].at(times + round(horizon * 1e6))
    for frame, row, known in zip(frames, values.tolist(), np.isfinite(values), strict=True):
        cells = (f"{value:.12g}" if k else "" for value, k in zip(row, known, strict=True))
        yield [*map(escape_formula, [frame.key, *frame.key.split("/")]), frame.record, *cells]


def _column_name(column: _SignalColumn) -> str:
    name, horizon = column
    return escape_formula(f"{name}_in_{horizon:.10g}s" if horizon else name)
