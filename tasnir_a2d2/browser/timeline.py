"""The timeline of a drive: when its cameras ran, its main signals and its track."""

from typing import Any

import numpy as np

from devkit.arrays import Floats, Ints
from devkit.core.drive import Drive
from devkit.core.sample import Sample
from devkit.drive.bus import Bus
from devkit.drive.ego_motion import WITH_GPS
from devkit.errors import DataError, if_present
from tasnir_a2d2.browser.details import MAIN_SIGNALS
from tasnir_a2d2.draw.sheet import MOSAIC

_POINTS = 1500  # of each curve; about one for each pixel of a wide screen
_USUAL_STEP_US = 33_333


class DriveTimeline:
    """A drive as the page shows it. All times count in seconds from its first image."""

    def __init__(self, drive: Drive) -> None:
        self._drive, self._start_us = drive, drive.start_us
        in_order = dict.fromkeys(
            [*(name for name in MOSAIC if name in drive.cameras), *drive.cameras]
        )
        self._frames = {name: drive.frames(name) for name in in_order}
        self._times = {name: frames.timestamps_us for name, frames in self._frames.items()}
        # A selection such as --every makes the frames of a camera lie further apart.
        gaps = np.concatenate([np.diff(times) for times in self._times.values()])
        self._step_us = max(int(np.median(gaps)), 1) if len(gaps) else _USUAL_STEP_US
        self._length_us = max(drive.end_us - self._start_us, self._step_us)
        self._bus: Bus | None = None
        try:
            self._bus, self._note = if_present(lambda: drive.bus), "no bus signals"
        except DataError as error:
            self._note = str(error)
        self._signals = [signal for signal in MAIN_SIGNALS[:3] if signal[1] in (self._bus or ())]

    def describe(self, selected_rows: Ints | None) -> dict[str, Any]:
        """Describe the whole drive, with the spans of the selected frames if there is a filter."""
        times = self._start_us + np.linspace(0, self._length_us, _POINTS).astype(np.int64)
        curves = zip(self._signals, self._values(times), strict=True)
        return {
            "scene": self._drive.scene,
            "seconds": self._length_us / 1e6,
            "step": self._step_us / 1e6,
            "first": self._first_complete(),
            "cameras": [{"name": n, "spans": self._spans(own)} for n, own in self._times.items()],
            "selected": None if selected_rows is None else self._selected_spans(selected_rows),
            "signals": [{"title": signal[0], "values": values} for signal, values in curves],
            "note": "" if self._signals else self._note,
            **self._track(times),
        }

    def moment(self, seconds: float) -> dict[str, Any]:
        """Give each camera's key and each signal's value at a time."""
        time = self._start_us + round(np.clip(seconds * 1e6, 0, self._length_us))
        samples = self._drive.surround(time, 0.6 * self._step_us / 1e6)
        keys = {name: sample.key for name, sample in samples.items()}
        values = [values[0] for values in self._values(np.array([time]))]
        return {"seconds": seconds, "keys": keys, "values": values}

    def seconds_of(self, sample: Sample) -> float:
        """Return the time of a frame on this timeline."""
        return (sample.required_time_us() - self._start_us) / 1e6

    def _first_complete(self) -> float:
        """Find the first second with the most cameras, which do not all start at the same time."""
        starts = [span[0] for times in self._times.values() for span in self._spans(times)]
        return max(sorted(starts), key=lambda seconds: len(self.moment(seconds)["keys"]))

    def _values(self, times: Ints) -> list[list[float]]:
        bus = self._bus
        return [(bus[name].at(times) * by).tolist() for _, name, by in self._signals] if bus else []

    def _selected_spans(self, rows: Ints) -> list[list[float]]:
        chosen = [self._times[n][np.isin(own.rows, rows)] for n, own in self._frames.items()]
        return self._spans(np.sort(np.concatenate(chosen)))

    def _spans(self, times: Ints) -> list[list[float]]:
        """Join ascending times into the first and last second of each run without a gap."""
        gap_us = max(1.5 * self._step_us, self._length_us / _POINTS)
        runs = np.split(times - self._start_us, np.flatnonzero(np.diff(times) > gap_us) + 1)
        return [(run[[0, -1]] / 1e6).tolist() for run in runs if len(run)]

    def _track(self, times: Ints) -> dict[str, Any]:
        """Give the car's x and y in metres at each time, or None where they are unknown."""
        if self._bus and (poses := if_present(self._drive.poses)):
            known, xy = poses.covers(times), poses.positions[:, :2]
            stamps, is_north_up = poses.timestamps_us, poses.method == WITH_GPS
        elif self._bus and (gps := if_present(self._drive.gps)):
            stamps, xy, is_north_up = gps.timestamps_us, gps.east_north(), True
            known = (times >= stamps[0]) & (times <= stamps[-1])
        else:
            return {"track": []}
        points: Floats = np.column_stack([np.interp(times, stamps, axis) for axis in xy.T]).round(2)
        track = [point if has else None for point, has in zip(points.tolist(), known, strict=True)]
        return {"track": track, "track_title": "north up" if is_north_up else "without GPS"}
