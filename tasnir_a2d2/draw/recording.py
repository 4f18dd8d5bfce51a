"""Rerun recordings: cameras, cloud, track and signals on one timeline."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from devkit.arrays import Array
from devkit.core.sample import Sample
from devkit.errors import DataError, MissingError, RequestError, if_present, needs_extra
from devkit.formats.images import encode_jpeg
from devkit.geometry.box import EDGES
from devkit.geometry.transform import Transform
from tasnir_a2d2.draw.moments import DriveMoment, Moment, Playback

with needs_extra("viz-headless"):
    import rerun as rr
    import rerun.blueprint as layout

if TYPE_CHECKING:
    from devkit.core.drive import Drive

_Content: TypeAlias = list[rr.AsComponents]
_CAR, _TRACK = "world/vehicle", "world/track"
_PLOTTED = ("vehicle_speed", "steering_wheel_angle", "angular_velocity_omega_z")
_MOMENTS_PER_FLUSH, _CHUNK_BYTES = 20, 8 << 20


@contextmanager
def recording(
    timeline: Playback, path: Path, color: str
) -> Iterator[Callable[[Moment | DriveMoment], None]]:
    """Write a recording, and yield the function that adds a moment to it.

    Raises:
        OSError: The file cannot be written. That function raises it too, at the next flush.
    """
    # Rerun keeps some kilobytes of index in memory for each chunk, so chunks are few and large.
    batching = rr.ChunkBatcherConfig(flush_tick=timedelta(hours=1), flush_num_bytes=_CHUNK_BYTES)
    stream = rr.RecordingStream("a2d2", batcher_config=batching)
    if not rr.is_enabled(stream):
        raise RequestError("The environment variable RERUN switches recordings off. Unset it.")
    logger, numbers = _MomentLogger(stream, timeline, color), count()
    with _piped_into(path) as (pipe, raise_if_failed):

        def log(moment: Moment | DriveMoment) -> None:
            if (number := next(numbers)) % _MOMENTS_PER_FLUSH == 0:
                stream.flush()  # so that moments do not pile up in memory before a slow disk
            raise_if_failed()
            logger.log(moment, number)

        try:
            stream.save(pipe, _layout(timeline))
            stream.log("world", rr.ViewCoordinates.FLU, static=True)
            if timeline.drive:
                _log_bus_and_gps(stream, timeline.drive, *timeline.span_us())
            yield log
        finally:
            stream.disconnect()


@contextmanager
def _piped_into(path: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield a pipe that a thread copies to `path`, and a function that raises the thread's error.

    After a failed write, Rerun either hangs or goes on as if all was well. So it must not see one.
    """
    if os.name == "nt":  # Windows has no /dev/fd
        yield path, lambda: None
        return
    read_end, write_end = os.pipe()
    errors: list[OSError] = []

    def copy() -> None:
        with os.fdopen(read_end, "rb", buffering=0) as pipe:
            try:
                with path.open("wb") as file:
                    shutil.copyfileobj(pipe, file)
            except OSError as error:
                errors.append(error)
                with Path(os.devnull).open("wb") as nowhere:
                    shutil.copyfileobj(pipe, nowhere)

    def raise_if_failed() -> None:
        if errors:
            raise errors[0]

    thread = Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield Path(f"/dev/fd/{write_end}"), raise_if_failed
    finally:
        os.close(write_end)
        thread.join()
    raise_if_failed()


class _MomentLogger:
    """Logs moments. Rerun shows an entity until it is replaced, so this hides what one lacks."""

    def __init__(self, stream: rr.RecordingStream, timeline: Playback, color: str) -> None:
        self._stream, self._timeline, self._color = stream, timeline, color
        self._shown: set[str] = set()
        dataset = timeline.dataset
        calibrated = if_present(lambda: dataset.rig.cameras) or {}
        self._first_samples = {
            name: dataset.select(camera=name)[0] for name in dataset.cameras if name in calibrated
        }

    def log(self, moment: Moment | DriveMoment, number: int) -> None:
        """Log all that can be read of a moment, and then raise the error of what cannot."""
        contents: dict[str, _Content] = {}
        errors: list[DataError | MissingError] = []
        for entity, read in self._readers(moment):
            try:
                contents[entity] = read()
            except (DataError, MissingError) as error:
                errors.append(error)
        if isinstance(moment, DriveMoment):
            self._stream.set_time("time", duration=(moment.time_us - moment.drive.start_us) / 1e6)
        else:
            self._stream.set_time("frame", sequence=number)
        self._show({entity: content for entity, content in contents.items() if content})
        if errors:  # only a damaged file is reported to the user, so it goes first
            raise min(errors, key=lambda error: isinstance(error, MissingError))

    def _readers(
        self, moment: Moment | DriveMoment
    ) -> Iterator[tuple[str, Callable[[], _Content]]]:
        if isinstance(moment, DriveMoment):
            yield _CAR, partial(_pose, moment)
        else:
            yield "key", lambda: [rr.TextDocument(moment.title)]
            yield f"{_CAR}/boxes", partial(_box_edges, moment)
            yield f"{_CAR}/boxes/names", partial(_box_names, moment)
        yield f"{_CAR}/lidar", partial(_cloud, moment, self._color)
        # A camera stays on the vehicle while it has no image, or the 3D view shows an error.
        for name, sample in {**self._first_samples, **moment.samples}.items():
            yield f"{_CAR}/{name}", partial(_camera, sample)
        for name, sample in moment.samples.items():
            yield f"{_CAR}/{name}/image", partial(_image, sample)

    def _show(self, contents: dict[str, _Content]) -> None:
        for entity in sorted(self._shown - contents.keys()):
            if entity.endswith("/image"):
                # The viewer plays JPEG images like a video, and ignores a Clear between them.
                self._stream.log(entity, _jpeg(np.zeros((8, 8, 3), np.uint8)))
            self._stream.log(entity, rr.Clear(recursive=False))
        # Without the vehicle's pose, the track would lie in the wrong place around it.
        if (_CAR in contents) != (_CAR in self._shown):
            track = _track(self._timeline) if _CAR in contents else rr.Clear(recursive=False)
            self._stream.log(_TRACK, track)
        for entity, content in contents.items():
            self._stream.log(entity, *content)
        self._shown = set(contents)


def _layout(timeline: Playback) -> layout.Blueprint:
    names = timeline.dataset.cameras or ["image"]
    cameras = [layout.Spatial2DView(origin=f"{_CAR}/{name}", name=name) for name in names]
    signals = [layout.TimeSeriesView(origin=f"bus/{name}", name=name) for name in _PLOTTED]
    below = layout.Horizontal(*signals) if timeline.drive else layout.TextDocumentView(origin="key")
    above = layout.Horizontal(
        layout.Spatial3DView(origin=_CAR, contents="/world/**"), layout.Grid(*cameras)
    )
    return layout.Blueprint(layout.Vertical(above, below, row_shares=[3, 1]))


def _log_bus_and_gps(stream: rr.RecordingStream, drive: "Drive", start: int, end: int) -> None:
    for name, signal in (if_present(lambda: drive.bus) or {}).items():
        # A NaN ends the last value before a gap, where the signal is unknown.
        pauses = np.diff(signal.timestamps_us, append=np.inf)
        ends = np.flatnonzero(pauses > signal.max_gap_us)
        times = np.insert(signal.timestamps_us, ends + 1, signal.timestamps_us[ends] + 1)
        values = np.insert(signal.values, ends + 1, np.nan)
        shown = (times >= start) & (times <= end)
        column = rr.TimeColumn("time", duration=(times[shown] - drive.start_us) / 1e6)
        stream.send_columns(f"bus/{name}", [column], rr.Scalars.columns(scalars=values[shown]))
    if gps := if_present(drive.gps):
        fixes = np.column_stack([gps.latitude, gps.longitude])
        stream.log("gps", rr.GeoLineStrings(lat_lon=[fixes]), static=True)


def _track(timeline: Playback) -> rr.LineStrips3D:
    assert timeline.drive
    poses, (start, end) = timeline.drive.poses(), timeline.span_us()
    shown = (poses.timestamps_us >= start) & (poses.timestamps_us <= end)
    return rr.LineStrips3D([poses.matrices[shown, :3, 3]], colors=[(255, 214, 10)])


def _pose(moment: DriveMoment) -> _Content:
    pose = if_present(lambda: moment.drive.poses().at(moment.time_us))
    return [_placed(pose)] if pose else []


def _cloud(moment: Moment | DriveMoment, color: str) -> _Content:
    if not moment.cloud:
        return []
    by = color if color in moment.colorings else "depth"
    return [rr.Points3D(moment.cloud.xyz, colors=moment.colors(by))]


def _box_edges(moment: Moment) -> _Content:
    edges = [box.corners[edge] for box in moment.boxes for edge in EDGES]
    return [rr.LineStrips3D(edges)] if edges else []


def _box_names(moment: Moment) -> _Content:
    tops = np.array([box.corners[4:].mean(axis=0) for box in moment.boxes])
    return [rr.Points3D(tops, labels=[box.category for box in moment.boxes])] if len(tops) else []


def _camera(sample: Sample) -> _Content:
    if not (camera := if_present(lambda: sample.undistorted().camera)):
        return []
    matrix = camera.matrix + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])  # from the corner
    pinhole = rr.Pinhole(image_from_camera=matrix, resolution=camera.size, image_plane_distance=0.6)
    mount = sample.rig.transform(target="vehicle", source=f"optical/{camera.name}")
    return [_placed(mount), pinhole]


def _image(sample: Sample) -> _Content:
    if "image" not in sample.modalities:
        return []
    if if_present(lambda: sample.camera):
        sample = sample.undistorted()  # Rerun knows only pinholes
    return [_jpeg(sample.image())]


def _jpeg(image: Array) -> rr.EncodedImage:
    return rr.EncodedImage(contents=encode_jpeg(image, 85), media_type="image/jpeg")


def _placed(transform: Transform) -> rr.Transform3D:
    return rr.Transform3D(translation=transform.translation, mat3x3=transform.rotation)
