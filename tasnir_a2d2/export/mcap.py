"""ROS 2 bags in MCAP: a folder for each scene, split into files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import msgspec
import numpy as np

from devkit.dataset import Dataset
from devkit.drive.drive import SWEEP_US
from devkit.errors import DataError, MissingError, RequestError
from devkit.sample import Sample
from devkit.source import NO_TIME
from tasnir_a2d2.export.driving import ESTIMATED_POSES, DriveJob, times_of
from tasnir_a2d2.export.ros import bag
from tasnir_a2d2.export.ros.stretch import Stretch
from tasnir_a2d2.jobs import Frame, Output, attempt


@dataclass(frozen=True)
class Bag(DriveJob):
    format = "mcap"

    frames_per_file: int = 900
    """Files are written side by side, and a run that was stopped keeps those that are whole."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.frames_per_file) is not int or self.frames_per_file < 1:
            raise RequestError(f"frames_per_file is 1 or more, not {self.frames_per_file!r}.")

    @property
    def frames_per_task(self) -> int:  # type: ignore[override]
        return self.frames_per_file

    @property
    def uses(self) -> tuple[str, ...]:
        return "image", "lidar", "bus", "info"

    @property
    def losses(self) -> tuple[str, ...]:
        return (
            "Labels, boxes and frames without a time are left out.",
            "The bus is cut to the time of the images.",
            "Points are float32, and already corrected for the vehicle's motion.",
            ESTIMATED_POSES,
        )

    def prepare(self, dataset: Dataset) -> Dataset:
        """By scene, and then by time. Frames whose time is damaged come last, to be reported."""
        rows = np.union1d(*(dataset.select(has=name).rows for name in ("image", "lidar")))
        frames = super().prepare(replace(dataset, rows=rows))
        has_time = times_of(frames) != NO_TIME
        if not has_time.any():
            raise MissingError("No frame has an image or lidar, and a time (its camera JSON).")
        _ = frames.rig
        timed, untimed = (replace(frames, rows=rows[mask]) for mask in (has_time, ~has_time))
        scenes = [timed.select(scene=name) for name in timed.scenes]
        ordered = [scene.rows[np.argsort(times_of(scene), kind="stable")] for scene in scenes]
        damaged = np.array([sample.row for sample in untimed if _damage(sample)], np.int64)
        return replace(frames, rows=np.concatenate([*ordered, damaged]))

    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[Frame]:
        timed = _without_damaged(dataset)
        frames, number = [], span.start // self.frames_per_file
        for scene, group in groupby(enumerate(timed[span], span.start), lambda p: p[1].scene):
            places = [place for place, _ in group]
            name = f"{scene}/{scene}_{number:05}.mcap"
            frames += self._write_file(timed, places[0], places[-1] + 1, name, output)
        return frames + [Frame(s.key, failed=_damage(s)) for s in dataset[span][len(frames) :]]

    def finish(self, dataset: Dataset, frames: Sequence[Frame], output: Output) -> list[Frame]:
        bags: dict[str, dict[str, bag.Contents]] = {}
        for frame in frames:
            if frame.record:
                scene, name = frame.files[0].split("/")
                bags.setdefault(scene, {})[name] = msgspec.convert(frame.record, bag.Contents)
        for scene, files in bags.items():
            output.write(f"{scene}/metadata.yaml", bag.metadata(files))
        return []

    def _write_file(
        self, dataset: Dataset, start: int, stop: int, name: str, output: Output
    ) -> list[Frame]:
        """The first frame that is written has the file's contents as its record."""
        samples, staged = dataset[start:stop], len(output.staged)
        stretch = Stretch(samples, self.drive_of(samples[0]), _time_span(dataset, start, stop))
        whole = attempt(name, output, partial(_write, stretch, name, output))
        keys = samples.keys()
        if not whole.written:
            return [Frame(key, skipped=whole.skipped, failed=whole.failed) for key in keys]
        causes = map(stretch.failed.get, range(len(keys)))
        frames = [
            Frame(k, [] if c else [name], failed=c) for k, c in zip(keys, causes, strict=True)
        ]
        if first := next((frame for frame in frames if frame.written), None):
            first.record = whole.record
        else:
            output.discard(keep=staged)
        return frames


def _damage(sample: Sample) -> str | None:
    try:
        _ = sample.timestamp_us
    except DataError as error:
        return str(error)
    return None


def _without_damaged(dataset: Dataset) -> Dataset:
    count = len(dataset)
    while count and _damage(dataset[count - 1]):
        count -= 1
    return dataset[:count]


def _write(stretch: Stretch, name: str, output: Output) -> bag.Contents:
    with output.file(name) as path:
        return bag.write_file(path, stretch.messages())


def _time_span(dataset: Dataset, start: int, stop: int) -> range:
    """Up to the next file's first image, and half a sweep beyond the ends of the scene."""
    scene, last = dataset[start].scene, len(dataset) - 1
    begin, end, following = times_of(dataset[[start, stop - 1, min(stop, last)]]).tolist()
    opens = start == 0 or dataset[start - 1].scene != scene
    closes = stop > last or dataset[stop].scene != scene
    return range(begin - opens * SWEEP_US // 2, end + SWEEP_US // 2 if closes else following)
