"""Rerun recordings: cameras, cloud, track and signals on one timeline."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from devkit.errors import if_present, needs_extra
from devkit.geometry.box import EDGES
from devkit.geometry.transform import Transform
from devkit.images import encode_jpeg
from devkit.sample import Sample
from tasnir_a2d2.draw.moments import DriveMoment, Moment, Timeline

with needs_extra("viz"):
    import rerun as rr
    import rerun.blueprint as layout

if TYPE_CHECKING:
    from devkit.drive import Drive

_CAR = "world/vehicle"
_PLOTTED = ("vehicle_speed", "steering_wheel_angle", "angular_velocity_omega_z")


@contextmanager
def recording(
    timeline: Timeline, path: Path, color: str
) -> Iterator[Callable[[Moment | DriveMoment], None]]:
    """Yields the function that adds a moment."""
    stream, frame_numbers = rr.RecordingStream("a2d2"), count()

    def log(moment: Moment | DriveMoment) -> None:
        if isinstance(moment, DriveMoment):
            _log_time_and_pose(stream, moment)
        else:
            stream.set_time("frame", sequence=next(frame_numbers))
            stream.log("key", rr.TextDocument(moment.title))
        _log_moment(stream, moment, color, timeline.dataset.cameras)

    stream.save(path, _layout(timeline))
    try:
        stream.log("world", rr.ViewCoordinates.FLU, static=True)
        if timeline.drive:
            _log_whole_drive(stream, timeline.drive, *timeline.span_us())
        yield log
    finally:
        stream.disconnect()


def _layout(timeline: Timeline) -> layout.Blueprint:
    names = timeline.dataset.cameras or ["image"]
    cameras = [layout.Spatial2DView(origin=f"{_CAR}/{name}", name=name) for name in names]
    signals = [layout.TimeSeriesView(origin=f"bus/{name}", name=name) for name in _PLOTTED]
    below = layout.Horizontal(*signals) if timeline.drive else layout.TextDocumentView(origin="key")
    above = layout.Horizontal(
        layout.Spatial3DView(origin=_CAR, contents="/world/**"), layout.Grid(*cameras)
    )
    return layout.Blueprint(layout.Vertical(above, below, row_shares=[3, 1]))


def _log_whole_drive(stream: rr.RecordingStream, drive: "Drive", start: int, end: int) -> None:
    for name, signal in (if_present(lambda: drive.bus) or {}).items():
        shown = (signal.timestamps_us >= start) & (signal.timestamps_us <= end)
        times = rr.TimeColumn("time", duration=(signal.timestamps_us[shown] - drive.start_us) / 1e6)
        stream.send_columns(
            f"bus/{name}", [times], rr.Scalars.columns(scalars=signal.values[shown])
        )
    if poses := if_present(drive.poses):
        shown = (poses.timestamps_us >= start) & (poses.timestamps_us <= end)
        track = rr.LineStrips3D([poses.matrices[shown, :3, 3]], colors=[(255, 214, 10)])
        stream.log("world/track", track, static=True)
    if gps := if_present(drive.gps):
        fixes = np.column_stack([gps.latitude, gps.longitude])
        stream.log("gps", rr.GeoLineStrings(lat_lon=[fixes]), static=True)


def _log_time_and_pose(stream: rr.RecordingStream, moment: DriveMoment) -> None:
    stream.set_time("time", duration=(moment.time_us - moment.drive.start_us) / 1e6)
    if pose := if_present(lambda: moment.drive.poses().at(moment.time_us)):
        stream.log(_CAR, _placed(pose))


def _log_moment(
    stream: rr.RecordingStream, moment: Moment | DriveMoment, color: str, cameras: Iterable[str]
) -> None:
    points = rr.Clear(recursive=False)
    if cloud := moment.cloud:
        by = color if color in moment.colorings else "depth"
        points = rr.Points3D(cloud.xyz, colors=moment.colors(by))  # type: ignore[assignment]
    stream.log(f"{_CAR}/lidar", points)
    if isinstance(moment, Moment):
        edges = [box.corners[edge] for box in moment.boxes for edge in EDGES]
        names = [box.category for box in moment.boxes]
        tops = np.reshape([box.corners[4:].mean(axis=0) for box in moment.boxes], (-1, 3))
        stream.log(f"{_CAR}/boxes", rr.LineStrips3D(edges))
        stream.log(f"{_CAR}/boxes/names", rr.Points3D(tops, labels=names))
    for name in set(cameras) - moment.samples.keys():  # absent, rather than a stale picture
        stream.log(f"{_CAR}/{name}/image", rr.Clear(recursive=False))
    for name, sample in moment.samples.items():
        _log_camera(stream, f"{_CAR}/{name}", sample)


def _log_camera(stream: rr.RecordingStream, entity: str, sample: Sample) -> None:
    if if_present(lambda: sample.camera):
        sample = sample.undistorted()  # Rerun knows only pinholes
        camera = sample.camera
        matrix = camera.matrix + np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])  # from the corner
        pinhole = rr.Pinhole(
            image_from_camera=matrix, resolution=camera.size, image_plane_distance=0.6
        )
        mount = sample.source.rig.transform(target="vehicle", source=f"optical/{camera.name}")
        stream.log(entity, _placed(mount), pinhole)
    if "image" in sample.modalities:
        jpeg = encode_jpeg(sample.image(), 85)
        stream.log(f"{entity}/image", rr.EncodedImage(contents=jpeg, media_type="image/jpeg"))


def _placed(transform: Transform) -> rr.Transform3D:
    return rr.Transform3D(translation=transform.translation, mat3x3=transform.rotation)
