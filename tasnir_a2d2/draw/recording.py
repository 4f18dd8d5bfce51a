"""Rerun recordings, which show cameras, lidar, the trajectory and bus signals on one timeline.

This module imports Rerun, so import it only when a recording is written.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np

from devkit.arrays import Array
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE, Taxonomy
from devkit.errors import DataError, MissingError, RequestError, if_present, needs_extra
from devkit.formats.images import encode_jpeg
from devkit.geometry.transform import Transform
from tasnir_a2d2.draw.moments import DriveMoment, Moment, Playback, coloring_of

with needs_extra("viz-headless"):
    import rerun as rr
    from rerun import blueprint

if TYPE_CHECKING:
    from devkit.core.drive import Drive
    from tasnir_a2d2.draw.predicted_moment import PredictedMoment

_Content: TypeAlias = list[rr.AsComponents]
_CAR, _TRACK = "world/vehicle", "world/track"
_PLOTTED = ("vehicle_speed", "steering_wheel_angle", "angular_velocity_omega_z")
_MOMENTS_PER_FLUSH, _CHUNK_BYTES = 20, 8 << 20


@contextmanager
def recording(
    playback: Playback, path: Path, color: str | None
) -> Iterator[Callable[[Moment | DriveMoment], None]]:
    """Open a Rerun recording for the moments of a playback.

    Args:
        playback: The moments, which decide the viewer's layout and the span of the bus signals.
        path: The `.rrd` file to write.
        color: The colouring of the points. A moment that does not allow it takes its default.

    Yields:
        The function that adds one moment to the recording.

    Raises:
        RequestError: The environment variable `RERUN` switches recordings off.
        OSError: The file cannot be written. The yielded function raises it too, after a flush.
    """
    # Rerun keeps some kilobytes of index in memory for each chunk, so chunks are few and large.
    batching = rr.ChunkBatcherConfig(flush_tick=timedelta(hours=1), flush_num_bytes=_CHUNK_BYTES)
    stream = rr.RecordingStream("a2d2", batcher_config=batching)
    if not rr.is_enabled(stream):
        raise RequestError("The environment variable RERUN switches recordings off. Unset it.")
    logger, numbers = _MomentLogger(stream, playback, color), count()
    with _piped_into(path) as (pipe, raise_if_failed):

        def log(moment: Moment | DriveMoment) -> None:
            if (number := next(numbers)) % _MOMENTS_PER_FLUSH == 0:
                stream.flush()  # otherwise a slow disk lets the moments fill the memory
            raise_if_failed()
            logger.log(moment, number)

        try:
            stream.save(pipe, _layout(playback))
            stream.log("world", rr.ViewCoordinates.FLU, static=True)
            if playback.dataset.has("label").any():
                stream.log("/", _classes(playback.dataset.taxonomy), static=True)
            if playback.drive:
                _log_bus_and_gps(stream, playback.drive, *playback.span_us())
            yield log
        finally:
            stream.disconnect()


@contextmanager
def _piped_into(path: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Write a file through a pipe, so that Rerun never sees a failed write.

    After a failed write, Rerun either hangs or continues without reporting it.

    Yields:
        The path of a pipe that a thread copies to `path`, and a function that raises that
        thread's error.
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
    """A logger of moments. It clears what a moment lacks, since Rerun keeps showing old data."""

    def __init__(self, stream: rr.RecordingStream, playback: Playback, color: str | None) -> None:
        self._stream, self._playback, self._color = stream, playback, color
        self._shown: set[str] = set()
        dataset = playback.dataset
        calibrated = if_present(lambda: dataset.rig.cameras) or {}
        self._first_samples = {
            name: dataset.select(camera=name)[0] for name in dataset.cameras if name in calibrated
        }

    def log(self, moment: Moment | DriveMoment, number: int) -> None:
        """Log every readable part of a moment, and then raise the error of a part that failed."""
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
        if errors:  # a damaged file is a failure and missing data is not, so the former goes first
            raise min(errors, key=lambda error: isinstance(error, MissingError))

    def _readers(
        self, moment: Moment | DriveMoment
    ) -> Iterator[tuple[str, Callable[[], _Content]]]:
        """Yield the path of each Rerun entity, and the function that reads its content."""
        if isinstance(moment, DriveMoment):
            yield _CAR, partial(_pose, moment)
        else:
            yield "key", lambda: [rr.TextDocument(moment.title)]
            yield f"{_CAR}/boxes", partial(_box_edges, moment)
            yield f"{_CAR}/boxes/names", partial(_box_names, moment)
        if isinstance(moment, Moment) and moment.task:
            predicted = cast("PredictedMoment", moment)
            yield "errors/image", lambda: [_jpeg(predicted.errors())]
            yield "prediction", partial(_predicted_mask, predicted)
        yield f"{_CAR}/lidar", partial(_cloud, moment, self._color)
        # Log a camera even while it has no image, since the 3D view shows an error otherwise.
        for name, sample in {**self._first_samples, **moment.samples}.items():
            yield f"{_CAR}/{name}", partial(_camera, sample)
        for name, sample in moment.samples.items():
            yield f"{_CAR}/{name}/image", partial(_image, sample)
            yield f"{_CAR}/{name}/label", partial(_label, sample)

    def _show(self, contents: dict[str, _Content]) -> None:
        """Log the content of each entity, and clear those that only the previous moment had."""
        for entity in sorted(self._shown - contents.keys()):
            if entity.endswith("/image"):
                # The viewer plays JPEG images like a video, and ignores a Clear between them.
                self._stream.log(entity, _jpeg(np.zeros((8, 8, 3), np.uint8)))
            self._stream.log(entity, rr.Clear(recursive=False))
        # Without the vehicle's pose, the track would lie in the wrong place around it.
        if (_CAR in contents) != (_CAR in self._shown):
            track = _track(self._playback) if _CAR in contents else rr.Clear(recursive=False)
            self._stream.log(_TRACK, track)
        for entity, content in contents.items():
            self._stream.log(entity, *content)
        self._shown = set(contents)


def _layout(playback: Playback) -> blueprint.Blueprint:
    names = playback.dataset.cameras or ["image"]
    cameras = [blueprint.Spatial2DView(origin=f"{_CAR}/{name}", name=name) for name in names]
    if isinstance(first := playback[0], Moment) and first.task:
        origins = ["errors", *["prediction"] * (first.task == "masks")]
        cameras += [blueprint.Spatial2DView(origin=origin, name=origin) for origin in origins]
    signals = [blueprint.TimeSeriesView(origin=f"bus/{name}", name=name) for name in _PLOTTED]
    key = blueprint.TextDocumentView(origin="key")
    below = blueprint.Horizontal(*signals) if playback.drive else key
    world = blueprint.Spatial3DView(origin=_CAR, contents="/world/**")
    above = blueprint.Horizontal(world, blueprint.Grid(*cameras))
    return blueprint.Blueprint(blueprint.Vertical(above, below, row_shares=[3, 1]))


def _log_bus_and_gps(stream: rr.RecordingStream, drive: "Drive", start: int, end: int) -> None:
    for name, signal in (if_present(lambda: drive.bus) or {}).items():
        # A NaN after the last value before a gap stops the viewer from drawing a line across it.
        gaps = np.diff(signal.timestamps_us, append=np.inf)
        ends = np.flatnonzero(gaps > signal.max_gap_us)
        times = np.insert(signal.timestamps_us, ends + 1, signal.timestamps_us[ends] + 1)
        values = np.insert(signal.values, ends + 1, np.nan)
        shown = (times >= start) & (times <= end)
        column = rr.TimeColumn("time", duration=(times[shown] - drive.start_us) / 1e6)
        stream.send_columns(f"bus/{name}", [column], rr.Scalars.columns(scalars=values[shown]))
    if gps := if_present(drive.gps):
        fixes = np.column_stack([gps.latitude, gps.longitude])
        stream.log("gps", rr.GeoLineStrings(lat_lon=[fixes]), static=True)


def _track(playback: Playback) -> rr.LineStrips3D:
    assert playback.drive
    poses, (start, end) = playback.drive.poses(), playback.span_us()
    shown = (poses.timestamps_us >= start) & (poses.timestamps_us <= end)
    return rr.LineStrips3D([poses.matrices[shown, :3, 3]], colors=[(255, 214, 10)])


def _pose(moment: DriveMoment) -> _Content:
    pose = if_present(lambda: moment.drive.poses().at(moment.time_us))
    return [_transform(pose)] if pose else []


def _cloud(moment: Moment | DriveMoment, color: str | None) -> _Content:
    if not moment.cloud:
        return []
    return [rr.Points3D(moment.cloud.xyz, colors=moment.colors(coloring_of(moment, color)))]


def _box_edges(moment: Moment) -> _Content:
    edges = [(edge, color) for group, color in moment.box_edges for edge in group]
    return [rr.LineStrips3D([e for e, _ in edges], colors=[c for _, c in edges])] if edges else []


def _box_names(moment: Moment) -> _Content:
    if not (named := moment.box_names):
        return []
    names, tops, colors = zip(*named, strict=True)
    return [rr.Points3D(np.array(tops), labels=names, colors=np.array(colors, np.uint8))]


def _predicted_mask(moment: "PredictedMoment") -> _Content:
    return [] if moment.mask is None else [rr.SegmentationImage(moment.mask)]


def _camera(sample: Sample) -> _Content:
    if not (camera := if_present(lambda: sample.undistorted().camera)):
        return []
    # Rerun measures pixels from the corner of the image, not from the centre of the first pixel.
    matrix = camera.matrix + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
    pinhole = rr.Pinhole(image_from_camera=matrix, resolution=camera.size, image_plane_distance=0.6)
    if (rig := if_present(lambda: sample.rig)) is None:  # a folder's lens has no mount
        return [pinhole]
    return [_transform(rig.transform(target="vehicle", source=f"optical/{camera.name}")), pinhole]


def _image(sample: Sample) -> _Content:
    return [_jpeg(_pinhole(sample).image())] if "image" in sample.modalities else []


def _label(sample: Sample) -> _Content:
    if "label" not in sample.modalities:
        return []
    return [rr.SegmentationImage(_pinhole(sample).label(), opacity=0.5)]


def _pinhole(sample: Sample) -> Sample:
    """Undistort a sample that has a calibration, since Rerun has only the pinhole model."""
    return sample.undistorted() if if_present(lambda: sample.camera) else sample


def _classes(taxonomy: Taxonomy) -> rr.AnnotationContext:
    """Give Rerun the name and the colour of each class id."""
    named = zip(taxonomy.names, taxonomy.colors, strict=True)
    classes = [rr.AnnotationInfo(number, name, color) for number, (name, color) in enumerate(named)]
    return rr.AnnotationContext([*classes, rr.AnnotationInfo(IGNORE, "ignored", (0, 0, 0))])


def _jpeg(image: Array) -> rr.EncodedImage:
    return rr.EncodedImage(contents=encode_jpeg(image, 85), media_type="image/jpeg")


def _transform(transform: Transform) -> rr.Transform3D:
    return rr.Transform3D(translation=transform.translation, mat3x3=transform.rotation)
