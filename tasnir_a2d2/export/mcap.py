"""Export to ROS 2 bags. Each scene becomes a folder of MCAP files, joined by `metadata.yaml`."""

import heapq
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from typing_extensions import override

from devkit.arrays import Bools, Ints
from devkit.core.dataset import Dataset
from devkit.core.drive import SWEEP_US, Drive
from devkit.core.sample import Sample
from devkit.drive.times import NO_TIME, nearest
from devkit.errors import DataError, MissingError, RequestError, if_present, needs_extra
from tasnir_a2d2.export import ros_messages
from tasnir_a2d2.export.ros_messages import POSE_STEP_US, STATIC_TOPIC, TYPES, Message
from tasnir_a2d2.export.shared import ESTIMATED_POSES, DriveJob, write_ids
from tasnir_a2d2.jobs import JobFrame, Output, attempt

with needs_extra("ros"):
    from mcap.writer import CompressionType, Writer

_METADATA_VERSION = 5  # that of ROS 2 Humble, which later releases read too
_NO_LIMIT = {"sec": 0, "nsec": 0}
_TRANSIENT_LOCAL = {
    "history": 1,  # keep the last
    "depth": 1,
    "reliability": 1,  # reliable
    "durability": 1,  # transient-local
    "liveliness": 1,  # automatic
    **dict.fromkeys(("deadline", "lifespan", "liveliness_lease_duration"), _NO_LIMIT),
    "avoid_ros_namespace_conventions": False,
}


@dataclass(frozen=True)
class McapExport(DriveJob):
    """The job that writes one bag for each scene, with one MCAP file for each task."""

    format = "mcap"
    uses = "image", "lidar", "bus", "info"
    losses = (
        "Labels, boxes and frames without a time are left out.",
        "The bus is cut to the time of the images.",
        "Points are float32, and already corrected for the vehicle's motion.",
        ESTIMATED_POSES,
    )

    frames_per_file: int = 900
    """The number of frames in an MCAP file, which is the unit of parallel work and resuming."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.frames_per_file) is not int or self.frames_per_file < 1:
            raise RequestError(f"frames_per_file must be 1 or more, not {self.frames_per_file!r}.")

    @property
    @override
    def frames_per_task(self) -> int:  # type: ignore[override]
        return self.frames_per_file

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        # Sort by scene and time. Frames with a damaged time come last, so that they are reported.
        rows = np.union1d(*(dataset.select(has=name).rows for name in ("image", "lidar")))
        frames = super().prepare(dataset.with_rows(rows))
        has_time = frames.readable_timestamps_us() != NO_TIME
        if not has_time.any():
            raise MissingError("No frame has an image or lidar, and a time (its camera JSON).")
        _ = frames.rig  # without a calibration, this fails at once
        timed, untimed = (frames.with_rows(rows[mask]) for mask in (has_time, ~has_time))
        scenes = [timed.select(scene=name) for name in timed.scenes]
        ordered = [
            scene.rows[np.argsort(scene.readable_timestamps_us(), kind="stable")]
            for scene in scenes
        ]
        damaged = np.array([sample.row for sample in untimed if _time_error(sample)], np.int64)
        return frames.with_rows(np.concatenate([*ordered, damaged]))

    @override
    def skip_reasons(self, skipped: Dataset) -> dict[str, Bools]:
        has_data = skipped.has("image", "lidar")
        return {"has no image or lidar": ~has_data, "has no time": has_data}

    @override
    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[JobFrame]:
        timed = _without_damaged(dataset)
        frames, number = [], span.start // self.frames_per_file
        for scene, group in groupby(enumerate(timed[span], span.start), lambda p: p[1].scene):
            places = [place for place, _ in group]
            name = f"{scene}/{scene}_{number:05}.mcap"
            frames += self._write_file(timed, places[0], places[-1] + 1, name, output)
        damaged = dataset[span][len(frames) :]
        return frames + [JobFrame(s.key, failed=_time_error(s)) for s in damaged]

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        bags: dict[str, dict[str, BagSummary]] = {}
        for frame in frames:
            if frame.record:
                scene, name = frame.files[0].split("/")
                bags.setdefault(scene, {})[name] = msgspec.convert(frame.record, BagSummary)
        for scene, files in bags.items():
            output.write(f"{scene}/metadata.yaml", _metadata(files))
        stamps = zip(dataset, dataset.readable_timestamps_us().tolist(), strict=True)
        write_ids(output, frames, [f"{s.camera_name}/{time * 1000}" for s, time in stamps])
        return []

    def _write_file(
        self, dataset: Dataset, start: int, stop: int, name: str, output: Output
    ) -> list[JobFrame]:
        """Write one MCAP file. Its `BagSummary` becomes the record of the first written frame."""
        samples, staged = dataset[start:stop], len(output.staged)
        segment = _BagSegment(samples, self.drive_of(samples[0]), _time_span(dataset, start, stop))
        result = attempt(name, output, partial(_write_segment, segment, name, output))
        keys = samples.keys()
        if not result.written:
            return [JobFrame(key, skipped=result.skipped, failed=result.failed) for key in keys]
        causes = map(segment.failed.get, range(len(keys)))
        frames = [
            JobFrame(k, [] if c else [name], failed=c) for k, c in zip(keys, causes, strict=True)
        ]
        if first := next((frame for frame in frames if frame.written), None):
            first.record = result.record
        else:
            output.discard(keep=staged)
        return frames


def _time_error(sample: Sample) -> str | None:
    """Return the error message if a frame's time is damaged, and None otherwise."""
    try:
        _ = sample.timestamp_us
    except DataError as error:
        return str(error)
    return None


def _without_damaged(dataset: Dataset) -> Dataset:
    """Drop the frames with a damaged time, which `prepare` puts at the end."""
    count = len(dataset)
    while count and _time_error(dataset[count - 1]):
        count -= 1
    return dataset[:count]


def _time_span(dataset: Dataset, start: int, stop: int) -> range:
    """Return a file's span: up to the next file's first image, or half a sweep past the scene."""
    scene, last = dataset[start].scene, len(dataset) - 1
    begin, end, following = (
        dataset[[start, stop - 1, min(stop, last)]].readable_timestamps_us().tolist()
    )
    opens = start == 0 or dataset[start - 1].scene != scene
    closes = stop > last or dataset[stop].scene != scene
    return range(begin - opens * SWEEP_US // 2, end + SWEEP_US // 2 if closes else following)


@dataclass(frozen=True)
class _BagSegment:
    """The part of a scene that goes into one MCAP file."""

    frames: Dataset
    """The frames, in order of time."""
    drive: Drive
    span: range
    """The time span in microseconds. The next segment starts where this one stops."""
    failed: dict[int, str] = field(default_factory=dict)
    """The error messages by position in `frames`. It fills while `messages` is read."""

    def messages(self) -> Iterator[Message]:
        """Yield all messages in order of time, reading each only shortly before it is due."""
        streams = [self._frames(), *self._bus()]
        if self.frames[0].in_drive:
            streams.append(self._sweeps())
            if poses := if_present(self.drive.poses):
                streams.append(ros_messages.odometry(poses, self._ticks(POSE_STEP_US)))
        yield ros_messages.static_transforms(self.frames.rig, self.span.start)
        yield from heapq.merge(*streams, key=attrgetter("time_us"))

    @cached_property
    def _times(self) -> Ints:
        return self.frames.readable_timestamps_us()

    def _ticks(self, step_us: int) -> Ints:
        """Return evenly spaced times in the span, on one grid for all segments of the drive."""
        first = self.span.start + (self.drive.start_us - self.span.start) % step_us
        return np.arange(first, self.span.stop, step_us)

    def _bus(self) -> list[Iterator[Message]]:
        if (bus := if_present(lambda: self.drive.bus)) is None:
            return []
        streams = [
            ros_messages.imu(bus, self.span),
            *(ros_messages.bus_signal(bus, n, self.span) for n in bus),
        ]
        track = if_present(self.drive.gps)
        return [*streams, ros_messages.gps_fixes(track, self.span)] if track else streams

    def _frames(self) -> Iterator[Message]:
        for place in range(len(self.frames)):
            yield from self._unless_damaged(place, partial(self._frame, place))

    def _frame(self, place: int) -> list[Message]:
        sample, time = self.frames[place], int(self._times[place])
        messages = (
            ros_messages.camera_messages(sample, time) if "image" in sample.modalities else []
        )
        if "lidar" in sample.modalities and not sample.in_drive:
            messages.append(
                ros_messages.point_cloud(sample.lidar("vehicle"), time, self.frames.rig)
            )
        return messages

    def _sweeps(self) -> Iterator[Message]:
        ticks = self._ticks(SWEEP_US)
        for time, place in zip(ticks.tolist(), nearest(self._times, ticks).tolist(), strict=True):
            yield from self._unless_damaged(place, partial(self._sweep, time))

    def _sweep(self, time_us: int) -> list[Message]:
        cloud = if_present(lambda: self.drive.sweep(time_us))
        return [ros_messages.point_cloud(cloud, time_us, self.frames.rig)] if cloud else []

    def _unless_damaged(self, place: int, read: Callable[[], list[Message]]) -> list[Message]:
        try:
            return read()
        except (DataError, RequestError) as error:
            self.failed.setdefault(place, str(error))
            return []


class BagSummary(msgspec.Struct):
    """The time span and the topics of one MCAP file."""

    start_ns: int = 0
    end_ns: int = 0
    types: dict[str, str] = {}
    """The message type of each topic."""
    counts: dict[str, int] = {}
    """The number of messages of each topic."""


def _write_segment(segment: _BagSegment, name: str, output: Output) -> BagSummary:
    with output.file(name) as path:
        return write_file(path, segment.messages())


def write_file(path: Path, messages: Iterable[Message]) -> BagSummary:
    """Write messages to an MCAP file. It is not compressed, since its images already are."""
    contents, schemas, channels = BagSummary(), dict[str, int](), dict[str, int]()
    with path.open("wb") as file:
        writer = Writer(file, compression=CompressionType.NONE)
        writer.start(profile="ros2", library="tasnir-a2d2")
        for time_us, topic, content in messages:
            time, kind = time_us * 1000, content.__msgtype__
            if kind not in schemas:
                definition = TYPES.generate_msgdef(kind, ros_version=2)[0].encode()
                schemas[kind] = writer.register_schema(kind, "ros2msg", definition)
            if topic not in channels:
                channels[topic] = writer.register_channel(topic, "cdr", schemas[kind], _qos(topic))
                contents.types[topic], contents.counts[topic] = kind, 0
            data: Any = TYPES.serialize_cdr(content, kind)
            writer.add_message(channels[topic], time, data, time, contents.counts[topic])
            contents.counts[topic] += 1
            contents.start_ns, contents.end_ns = contents.start_ns or time, time
        writer.finish()  # type: ignore[no-untyped-call]
    return contents


def _metadata(files: Mapping[str, BagSummary]) -> str:
    """Format `metadata.yaml` for files in order of time. It is JSON, which is valid YAML."""
    parts = list(files.values())
    types = {topic: kind for part in parts for topic, kind in part.types.items()}
    counts = sum((Counter(part.counts) for part in parts), Counter[str]())
    described = {t: {"name": t, "type": k, "serialization_format": "cdr"} for t, k in types.items()}
    information = {
        "version": _METADATA_VERSION,
        "storage_identifier": "mcap",
        **_extent(BagSummary(parts[0].start_ns, parts[-1].end_ns, types, counts)),
        "topics_with_message_count": [
            {"topic_metadata": described[topic] | _qos(topic), "message_count": counts[topic]}
            for topic in sorted(types)
        ],
        "compression_format": "",
        "compression_mode": "",
        "relative_file_paths": list(files),
        "files": [{"path": name, **_extent(part)} for name, part in files.items()],
    }
    return json.dumps({"rosbag2_bagfile_information": information}, indent=2) + "\n"


def _extent(contents: BagSummary) -> dict[str, object]:
    return {
        "starting_time": {"nanoseconds_since_epoch": contents.start_ns},
        "duration": {"nanoseconds": contents.end_ns - contents.start_ns},
        "message_count": sum(contents.counts.values()),
    }


def _qos(topic: str) -> dict[str, str]:
    """Return a topic's quality of service. Nodes that start late must still get `/tf_static`."""
    return {"offered_qos_profiles": json.dumps([_TRANSIENT_LOCAL]) if topic == STATIC_TOPIC else ""}
