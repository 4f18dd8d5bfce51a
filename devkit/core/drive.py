"""One scene as a recording over time. The package `devkit.drive` has its algorithms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Bools, Floats, Floats32, Ints, UInt8s
from devkit.core.catalog import modality_bits
from devkit.core.sample import Sample
from devkit.core.source import Source
from devkit.drive.bus import Bus
from devkit.drive.ego_motion import Poses, estimate_poses
from devkit.drive.gps import Track
from devkit.drive.sweeps import RelativeMotion, SweepBuilder
from devkit.drive.times import (
    Timeline,
    as_horizons,
    as_time,
    as_times,
    counted_times,
    microseconds,
)
from devkit.drive.trajectory import Trajectory
from devkit.errors import DataError, MissingError, RequestError, if_present, unknown
from devkit.formats.images import as_8_bits
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import depth_map, interpolated, project_visible
from devkit.geometry.transform import Transform
from devkit.lru import LruCache

if TYPE_CHECKING:
    from devkit.core.dataset import Dataset

SWEEP_US = 100_000
_HALF_A_FILE_US = 125_000
_REPORTED_GAP_US = 100_000
_MAIN_SIGNALS = "vehicle_speed", "angular_velocity_omega_z", "steering_wheel_angle"
# Each `sample.drive()` makes a new object, so what is costly is kept with the source, by scene.
_buses = WeakKeyDictionary[Source, LruCache[str, Bus]]()
_poses = WeakKeyDictionary[Source, LruCache[str, Poses]]()


@dataclass(frozen=True, eq=False, repr=False)
class Drive:
    """One scene over time: its bus, GPS, poses, cameras and lidar, all on the cameras' clock.

    Get one from `Dataset.drive` or `Sample.drive`, which read nothing. A drive uses the selected
    frames, and the whole bus. Every method that reads a file raises `DataError` if it is damaged.
    """

    dataset: "Dataset"
    """The frames of one scene. Every sample that the drive gives has their view."""
    given_poses: Trajectory | None = None
    """The trajectory that `with_poses` set, if any."""

    def __post_init__(self) -> None:
        if not self.dataset:
            raise MissingError("The selection holds no frame of this scene.")
        rows = self.dataset.rows  # a scene's rows lie together, so the outermost two tell
        if len(self.dataset[np.array([rows.argmin(), rows.argmax()])].scenes) != 1:
            raise RequestError("A drive is one scene: use ds.drive(scene).")

    def __repr__(self) -> str:
        return f"<Drive {self.scene}: {len(self.dataset):,} frames of {', '.join(self.cameras)}>"

    def __reduce__(self) -> tuple[type[Self], tuple["Dataset", Trajectory | None]]:
        return type(self), (self.dataset, self.given_poses)

    @cached_property
    def scene(self) -> str:
        """The name of the scene."""
        return str(self.dataset[0].scene)

    @property
    def cameras(self) -> tuple[str, ...]:
        """The names of the cameras that have a frame, sorted."""
        return self.dataset.cameras

    @property
    def start_us(self) -> int:
        """The time of the earliest image, in microseconds."""
        return min(int(timeline.times[0]) for timeline in self._timed())

    @property
    def end_us(self) -> int:
        """The time of the latest image, in microseconds."""
        return max(int(timeline.times[-1]) for timeline in self._timed())

    @property
    def bus(self) -> Bus:
        """The vehicle's signals. It raises `MissingError` if the scene has no bus file."""
        cache = _buses.setdefault(self.dataset.source, LruCache())
        return cache.get(self.scene, lambda: Bus(self.dataset.raw_bus(self.scene).signals))

    @property
    def missing(self) -> tuple[str, ...]:
        """Phrases that name what the drive lacks, such as cameras, files or bus signals."""
        return *_missing_frames(self), *_missing_motion(self)

    def frames(self, camera: str) -> "Dataset":
        """List one camera's frames in order of time.

        Args:
            camera: One of `cameras`.

        Returns:
            The camera's frames, without those that have no time.

        Raises:
            RequestError: The drive has no such camera.
        """
        if camera not in self._timelines:
            raise RequestError(unknown(f"camera in {self.scene} named", camera, self.cameras))
        return self.dataset.with_rows(self._timelines[camera].rows.copy())

    def surround(self, t_us: int, tolerance: float = 0.02) -> dict[str, Sample]:
        """Find each camera's frame that is closest to a time.

        Args:
            t_us: The time in microseconds, on the cameras' clock.
            tolerance: The largest time difference in seconds. A2D2's frames are 0.033 s apart, so
                by default a camera is found whenever it was running.

        Returns:
            The samples by camera name. A camera without a frame that close is left out.

        Raises:
            MissingError: No frame has a time.
        """
        time, tolerance_us = as_time(t_us), microseconds("tolerance", tolerance)
        self._timed()
        rows = {name: t.nearest(time, tolerance_us) for name, t in self._timelines.items()}
        found = {name: row for name, row in rows.items() if row is not None}
        return dict(zip(found, self.dataset.with_rows(np.array([*found.values()])), strict=True))

    def gps(self) -> Track:
        """Read the GPS fixes from the bus.

        Returns:
            The valid fixes in order of time.

        Raises:
            MissingError: The bus is absent, or has no fix.
        """
        return Track.of(self.bus, self.scene)

    def poses(self) -> Trajectory:
        """Estimate the vehicle's poses on a plane, from speed, yaw rate and GPS.

        Returns:
            `world_from_vehicle` over time, or the trajectory that `with_poses` set.

        Raises:
            MissingError: The bus is absent, or lacks the speed or the yaw rate.
        """
        return self.given_poses or self._bus_poses().world

    def with_poses(self, poses: Trajectory | str | Path) -> Self:
        """Use another trajectory, such as that of `ta.map`.

        Args:
            poses: `world_from_vehicle` on the cameras' clock, or the path of a TUM file.

        Returns:
            The same drive, whose sweeps and `world` frame use these poses.

        Raises:
            RequestError: The poses do not overlap the drive in time.
        """
        given = poses if isinstance(poses, Trajectory) else Trajectory.read_tum(poses)
        first, last = given.timestamps_us[[0, -1]]
        if last < self.start_us - 1e6 or first > self.end_us + 1e6:
            raise RequestError(
                f"The poses ({given.method}) run from {first} to {last} us, but {self.scene} runs "
                f"from {self.start_us} to {self.end_us} us. They must be on the cameras' clock."
            )
        return replace(self, given_poses=given)

    def relative_poses(self, t_us: ArrayLike, *, to: ArrayLike) -> Floats:
        """Compute the vehicle's motion between times, also where `poses` cannot place it.

        Args:
            t_us: One time or an array of times, in microseconds.
            to: The reference time, or an array of them that broadcasts to `t_us`.

        Returns:
            (..., 4, 4) transforms from the vehicle frame at each time into the vehicle frame at
            `to`. They are NaN outside the recording and across a gap.

        Raises:
            MissingError: The bus is absent, or lacks the speed or the yaw rate.
        """
        poses = self.given_poses or self._bus_poses().local
        return poses.relative(as_times(t_us), to=as_times(to))

    def future_path(self, t_us: ArrayLike, horizons: Iterable[float]) -> Floats:
        """Find where the vehicle will be, as seen from where it is.

        Args:
            t_us: One time or an array of times, in microseconds.
            horizons: F times ahead, in seconds.

        Returns:
            (..., F, 3) x (forward) and y (left) in metres and yaw in radians, in the vehicle frame
            at each time. They are NaN beyond the recording and across a gap.

        Raises:
            RequestError: A horizon is not above 0, or exceeds an hour.
            MissingError: The bus is absent, or lacks the speed or the yaw rate.
        """
        present = as_times(t_us)[..., None]
        ahead = np.round(np.multiply(as_horizons(horizons), 1e6)).astype(np.int64)
        poses = self.relative_poses(present + ahead, to=present)
        yaw = np.arctan2(poses[..., 1, 0], poses[..., 0, 0])
        return np.stack([poses[..., 0, 3], poses[..., 1, 3], yaw], axis=-1)

    def sweep(self, t_us: int, *, quick: bool = False) -> PointCloud:
        """Join the points of one rotation of all lidars, and compensate the vehicle's motion.

        The sweep has each valid return from 0.05 s before the time up to 0.05 s after it exactly
        once, so sweeps that are 0.1 s apart share no return and lose none.

        Args:
            t_us: The time in microseconds, on the cameras' clock.
            quick: Read only every fourth file. This misses the few returns that lie at the edge of
                a skipped file's field of view.

        Returns:
            The points, in metres in the `vehicle` frame at that time.

        Raises:
            MissingError: There is no lidar at that time, or the vehicle's motion is unknown.
        """
        start = as_time(t_us) - SWEEP_US // 2
        return self._sweeps.cloud(start, start + SWEEP_US, start + SWEEP_US // 2, quick)

    def scan(self, lidar: str, t_us: int, *, frame: str | None = None) -> PointCloud:
        """Get one lidar's part of a `sweep`.

        Args:
            lidar: One of `rig.lidars`.
            t_us: The time in microseconds, on the cameras' clock.
            frame: A coordinate frame of the rig, or `world`. The default is `lidar/<name>`.

        Returns:
            The points, in metres in that frame at that time.

        Raises:
            RequestError: The lidar or the frame is unknown.
            MissingError: There is no sweep, or the files do not say which lidar a point is from.
        """
        rig = self.dataset.rig
        if lidar not in rig.lidars:
            raise RequestError(unknown("lidar", lidar, rig.lidars))
        cloud = self.sweep(t_us)
        if lidar not in cloud.sensor_names:
            file = self.dataset.conventions.time_file
            raise MissingError(f"The {file}s of {self.scene} do not name the lidar {lidar}.")
        own = cloud[cloud.sensor_id == cloud.sensor_names.index(lidar)]
        return own.transformed(self._from_vehicle(frame or f"lidar/{lidar}", t_us))

    def accumulate(
        self, start_us: int, end_us: int, *, at: int | None = None, quick: bool = False
    ) -> PointCloud:
        """Join all lidar returns of a time span, each once. Moving objects leave trails.

        Args:
            start_us: The first time, in microseconds.
            end_us: The end of the span, which is not included.
            at: The time to which the vehicle's motion is compensated. The default is the middle.
            quick: Read only every fourth file, as in `sweep`.

        Returns:
            The points, in metres in the `vehicle` frame at the time `at`.

        Raises:
            RequestError: The start does not lie before the end.
            MissingError: There is no lidar in that span, or the vehicle's motion is unknown.
        """
        start, end = as_time(start_us), as_time(end_us)
        if start >= end:
            raise RequestError(f"The start ({start} us) must lie before the end ({end} us).")
        return self._sweeps.cloud(
            start, end, (start + end) // 2 if at is None else as_time(at), quick
        )

    def colors(self, cloud: PointCloud, t_us: int) -> tuple[UInt8s, Bools]:
        """Colour each point from the camera whose optical axis it lies closest to.

        Args:
            cloud: N points in `world`, or in any frame of the rig at that time.
            t_us: The time in microseconds, on the cameras' clock.

        Returns:
            (N, 3) uint8 RGB, and an (N,) mask of the points that a camera saw. The rest are black.

        Raises:
            MissingError: The calibration is absent or, for `world`, the pose is unknown.
        """
        time = as_time(t_us)
        cloud = cloud.transformed(self._from_vehicle(cloud.frame, time).inverse())
        rgb, best = np.zeros((len(cloud), 3), np.uint8), np.zeros(len(cloud))
        for sample in self.surround(time).values():
            if "image" in sample.modalities:
                local = cloud.transformed(self._into_camera(sample, time))
                projection = project_visible(sample.camera, local, self.dataset.rig)
                seen = np.flatnonzero(projection.visible)
                straightness = local.xyz[seen, 0] / np.linalg.norm(local.xyz[seen], axis=1)
                better = straightness > best[seen]
                rgb[seen[better]] = as_8_bits(sample.image())[projection.pixels()][better]
                best[seen[better]] = straightness[better]
        return rgb, best > 0

    def visible_points(
        self, sample: Sample, *, seconds: float = 0.0, keep_hidden: bool = False
    ) -> PointCloud:
        """Find the lidar points that a sample's pixels show.

        Args:
            sample: A frame of this drive.
            seconds: The length of a time span around the image, whose returns are accumulated. With
                0, only the sample's own points are used.
            keep_hidden: Keep the points that nearer objects hide from the camera.

        Returns:
            The points that lie in the image, in metres in `camera/<name>`.

        Raises:
            RequestError: The sample belongs to another scene.
            MissingError: The lidar, the calibration or the vehicle's motion is absent.
        """
        if sample.scene != self.scene:
            raise RequestError(f"{sample.key} is not a frame of {self.scene}: use sample.drive().")
        if half := microseconds("seconds", seconds) // 2:
            time, half = sample.required_time_us(), max(half, _HALF_A_FILE_US)
            cloud = self.accumulate(time - half, time + half, quick=True)
            cloud = cloud.transformed(self._from_vehicle(sample.camera.frame, time))
        else:
            cloud = sample.lidar()
        return cloud[project_visible(sample.camera, cloud, self.dataset.rig, keep_hidden).visible]

    def depth(
        self,
        sample: Sample,
        *,
        seconds: float = 0.0,
        dense: bool = False,
        keep_hidden: bool = False,
    ) -> Floats32:
        """Project `visible_points` into a depth map.

        Args:
            sample: A frame of this drive.
            seconds: The length of a time span around the image, whose returns are accumulated.
            dense: Interpolate between returns that are less than 6 degrees apart.
            keep_hidden: Project the hidden points too.

        Returns:
            (H, W) metres along the optical axis, and 0 where there is no return.

        Raises:
            RequestError: The sample belongs to another scene.
            MissingError: The lidar, the calibration or the vehicle's motion is absent.
        """
        cloud = self.visible_points(sample, seconds=seconds, keep_hidden=keep_hidden)
        sparse = depth_map(sample.camera, sample.camera.project(cloud))
        return interpolated(sparse, sample.camera) if dense else sparse

    def _bus_poses(self) -> Poses:
        estimate = partial(estimate_poses, self.bus, self.scene)
        return _poses.setdefault(self.dataset.source, LruCache()).get(self.scene, estimate)

    @cached_property
    def _rows(self) -> dict[str, Ints]:
        """The catalog rows of each camera, in order of frame number."""
        catalog, rows = self.dataset.source.catalog, np.sort(self.dataset.rows)
        rows = rows[np.diff(rows, prepend=-1) > 0]
        parts = np.split(rows, rows.searchsorted(catalog.starts))
        return {str(catalog.group(part[0]).camera): part for part in parts if len(part)}

    @cached_property
    def _times(self) -> dict[str, Ints]:
        read = partial(self.dataset.source.timestamps_us, lenient=True)  # one file costs one frame
        return {name: read(rows) for name, rows in self._rows.items()}

    @cached_property
    def _timelines(self) -> dict[str, Timeline]:
        return {name: Timeline.of(rows, self._times[name]) for name, rows in self._rows.items()}

    def _timed(self) -> list[Timeline]:
        if not (timelines := [timeline for timeline in self._timelines.values() if timeline]):
            file = self.dataset.conventions.time_file
            raise MissingError(f"No frame of {self.scene} has a time: its {file}s are absent.")
        return timelines

    @cached_property
    def _sweeps(self) -> SweepBuilder:
        catalog, files = self.dataset.source.catalog, {}
        for camera, rows in self._rows.items():
            times = counted_times(catalog.ids[rows], self._times[camera])
            has_lidar = catalog.modalities[rows] & modality_bits(["lidar"]) > 0
            files[camera] = Timeline.of(rows[has_lidar], times[has_lidar])
        poses = self.given_poses or if_present(lambda: self._bus_poses().local)
        return SweepBuilder(self.scene, RelativeMotion(self.dataset.source, files, poses))

    def _from_vehicle(self, frame: str, t_us: int) -> Transform:
        if frame == "world":
            return self.poses().at(t_us)
        return self.dataset.rig.transform(target=frame, source="vehicle")

    def _into_camera(self, sample: Sample, t_us: int) -> Transform:
        """Return the transform into a camera at its image's time, from the vehicle at `t_us`."""
        step = self._sweeps.motion.steps(np.array([t_us]), sample.required_time_us())[0]
        moved = Transform(np.eye(4) if np.isnan(step).any() else step, "vehicle", "vehicle")
        return self._from_vehicle(sample.camera.frame, t_us) @ moved


def _missing_frames(drive: Drive) -> Iterator[str]:
    if absent := [
        camera for camera in drive.dataset.conventions.cameras if camera not in drive.cameras
    ]:
        yield f"the cameras {', '.join(absent)}"
    for camera in drive.cameras:
        frames, times = drive.dataset.select(camera=camera), drive.frames(camera).timestamps_us
        counts = {name: len(frames.select(has=name)) for name in ("image", "lidar")}
        for name, count in {**counts, "a readable JSON": len(times)}.items():
            if count < len(frames):
                yield f"{name} for {len(frames) - count:,} of {len(frames):,} frames of {camera}"
        if len(times) and drive.dataset.source.is_drive(drive.scene):
            yield from _missing_ends(camera, times, drive)


def _missing_motion(drive: Drive) -> Iterator[str]:
    if if_present(lambda: drive.dataset.rig) is None:
        yield "the calibration"
    try:
        bus = drive.bus
    except (MissingError, DataError) as error:
        yield "bus signals" + f" ({error})" * isinstance(error, DataError)
        return
    yield from (f"the bus signal {name}" for name in _MAIN_SIGNALS if not bus.get(name))
    if if_present(drive.gps) is None:
        yield "GPS"
    times = np.concatenate([drive.frames(camera).timestamps_us for camera in drive.cameras])
    if (poses := if_present(drive.poses)) and (count := np.count_nonzero(~poses.covers(times))):
        yield f"poses for {count:,} of {len(times):,} frames"


def _missing_ends(camera: str, times: Ints, drive: Drive) -> Iterator[str]:
    for end, span_us in ("first", times[0] - drive.start_us), ("last", drive.end_us - times[-1]):
        if span_us > _REPORTED_GAP_US:
            yield f"{camera} for the {end} {span_us / 1e6:.1f} s"
