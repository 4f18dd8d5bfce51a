"""A synthetic drive round a corner, written in the layout of A2D2's `camera_lidar` folder.

As in A2D2, the lidar files of neighbouring frames and cameras overlap, the cameras start at
different times, and a few frames have no camera JSON.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from devkit.arrays import Array, Floats
from devkit.errors import RequestError, unknown
from devkit.writing import atomic
from tasnir_a2d2.synthetic.lidar import Returns, Scanner, file_fields, merge_returns, take_returns
from tasnir_a2d2.synthetic.motion import BusErrors, TrueMotion, drive_bus, route
from tasnir_a2d2.synthetic.output import (
    DatasetWriter,
    Folder,
    json_bytes,
    npz_bytes,
    png_bytes,
    require_range,
)
from tasnir_a2d2.synthetic.raycast import in_threads, render
from tasnir_a2d2.synthetic.rig import CAMERAS, LIDARS, Misalignment, nominal_rig, view_json
from tasnir_a2d2.synthetic.town import town
from tasnir_a2d2.synthetic.truth import (
    TrueFrame,
    Truth,
    bus_path,
    recording_start_us,
    return_records,
    returns_file,
    save_truth,
)

_ROOT = "camera_lidar"
_CLOCK_LAG_US = 37_000_000  # how far the lidars' clock is behind the cameras'
_BEFORE_US, _AFTER_US = 124_000, 77_000  # the time that a lidar file covers around its image
_CHUNK_US = 50_000  # the lidars are simulated in chunks of this length
DRIVE_SCENE = "20180810_150607"
_PERIOD_US = 1e6 / 30
# Each camera's first frame number, its late start as a fraction of the latest, and its shutter
# offset in microseconds.
_STARTS = {
    "front_center": (60, 0.0, 0),
    "front_left": (83, 0.3, 2_100),
    "front_right": (61, 0.0, 4_300),
    "side_left": (12, 0.6, 1_200),
    "side_right": (74, 0.3, 5_600),
    "rear_center": (95, 1.0, 3_400),
}
_WITHOUT_JSON = {("front_center", 7), ("side_left", 3)}  # by position in the camera's frames


def write_drive(
    folder: Folder,
    *,
    seconds: float = 1.5,
    scale: float = 0.25,
    seed: int = 0,
    cameras: Sequence[str] = CAMERAS,
    images: bool = True,
    lidar_density: float = 1.0,
    every: int = 1,
    compress: bool = False,
    stationary: float = 0.0,
    range_noise: float = 0.0,
    gyro_bias: float = 0.0,
    speed_error: float = 0.0,
    gps_noise: float = 0.0,
    lidar_errors: Mapping[str, Misalignment] | None = None,
    camera_errors: Mapping[str, Misalignment] | None = None,
) -> Truth:
    """Write a drive through the synthetic town, with images, lidar files and a bus file.

    The car reaches the middle of a corner after half of its time in motion, and after 20 s of
    motion at the latest.

    Args:
        folder: A new, empty or synthetic folder. A drive from an earlier call is replaced.
        seconds: The length of the drive. The cameras take 30 frames per second.
        scale: The size of the images, as a fraction of 1920x1208.
        seed: The seed of the town and the noise. The car turns left if it is even, else right.
        cameras: The names of the cameras to write frames for. The default is all six.
        images: False leaves out the PNG files, and writes all other files.
        lidar_density: The fraction of A2D2's number of points. 1 writes 0.6 GB for each second.
        every: Keep only every n-th frame. Up to 6, the lidar files still cover all of the time.
        compress: Compress the lidar files as A2D2 does, which is slow.
        stationary: How many of the first `seconds` the car stands still, well before the corner.
        range_noise: The standard deviation of the lidar ranges, in metres.
        gyro_bias: The bias of the yaw rate, in rad/s.
        speed_error: The relative error of the wheel speed. 0.01 makes it read 1% too fast.
        gps_noise: The standard deviation of the GPS position along each axis, in metres.
        lidar_errors: By lidar name, how far the true pose is from the written calibration.
        camera_errors: By camera name, how far the true pose is from the written calibration.

    Returns:
        The drive's ground truth.

    Raises:
        RequestError: An argument is out of range, a sensor's name is unknown, or the folder holds
            other data or synthetic data of another scale.
        DataError: The folder cannot be written.
    """
    require_range("seconds", seconds, 0.01, 1200)
    require_range("lidar_density", lidar_density, 0.001, 1)
    require_range("every", every, 1, 1e6)
    require_range("stationary", stationary, 0, seconds)
    require_range("range_noise", range_noise, 0, 10)
    require_range("gps_noise", gps_noise, 0, 1000)
    require_range("seed", seed, 0, 2**63)
    written = nominal_rig(scale)
    true = written.misaligned(lidar_errors or {}, camera_errors or {})
    frames, motion = drive_frames(cameras, seconds, every, seed), _motion(seconds, stationary, seed)
    scene = town(seed, motion.states["x"] + 1j * motion.states["y"])
    scanner = Scanner(scene, motion, true, written, seed, lidar_density, range_noise, 0.01)
    bus_errors = BusErrors(gyro_bias, speed_error, gps_noise)
    bus = drive_bus(motion, bus_errors, np.random.default_rng(seed))
    rays = {name: true.cameras[name].rays(raw=False) for name in cameras if images}
    return record_drive(folder, scanner, frames, bus, rays, compress)


def record_drive(
    folder: Folder,
    scanner: Scanner,
    frames: list[TrueFrame],
    bus: Mapping[str, object],
    rays: Mapping[str, Floats],
    compress: bool,
) -> Truth:
    """Write the files of a drive through any scene. Only the cameras in `rays` get images."""
    output = DatasetWriter.start(folder, "drive", scanner.written_rig.as_json())
    output.write(bus_path(_ROOT, DRIVE_SCENE), msgspec.json.encode(bus))
    recorder = _DriveRecorder(output, scanner, rays, compress)
    with atomic(output.reserve(returns_file(output.part))) as path, path.open("wb") as stream:
        stream.writelines(recorder.record(frames))
    return save_truth(output, scanner, frames, _CLOCK_LAG_US)


def drive_frames(cameras: Sequence[str], seconds: float, every: int, seed: int) -> list[TrueFrame]:
    """List the frames that the cameras take during a drive, in order of time."""
    if not cameras or isinstance(cameras, str):
        raise RequestError(f"cameras must be a list of one or more of {', '.join(CAMERAS)}.")
    frames, ticks = [], max(1, round(seconds * 30))
    for camera in set(cameras):
        if camera not in _STARTS:
            raise RequestError(unknown("camera", camera, CAMERAS))
        first_number, delay, offset = _STARTS[camera]
        first_tick = int(delay * min(33, ticks * 0.2))
        jitter = np.random.default_rng([seed, offset]).integers(40, size=ticks)
        for position, tick in enumerate(range(first_tick + -first_tick % every, ticks, every)):
            time = recording_start_us(DRIVE_SCENE) + int(tick * _PERIOD_US + offset + jitter[tick])
            number = first_number + tick - first_tick
            has_json = (camera, position) not in _WITHOUT_JSON
            frames.append(TrueFrame(DRIVE_SCENE, camera, number, time, LIDARS, has_json))
    return sorted(frames, key=lambda frame: frame.timestamp_us)


def _motion(seconds: float, stationary: float, seed: int) -> TrueMotion:
    """Plan the route, with a margin at both ends because the bus covers more than the images."""

    def after(delay: float) -> int:
        return recording_start_us(DRIVE_SCENE) + round(delay * 1e6)

    turn = stationary + min((seconds - stationary) / 2, 20)  # so only one street gets longer
    if stationary:  # the car stands well before the crossing, with room to accelerate
        turn = max(turn, stationary + 5)
    start_moving = after(stationary) if stationary else None
    first, last, left = after(-2), after(seconds + 1.5), seed % 2 == 0
    return route(first, last, turn_us=after(turn), left=left, start_moving_us=start_moving)


@dataclass(frozen=True)
class _DriveRecorder:
    """A writer of a drive's frames. It simulates each return once, and keeps few in memory."""

    output: DatasetWriter
    scanner: Scanner
    rays: Mapping[str, Floats]
    compress: bool

    def record(self, frames: list[TrueFrame]) -> Iterator[bytes]:
        """Write the frames, and yield the records of their true returns in order of time."""
        window: dict[int, Returns] = {}
        batches: dict[int, list[TrueFrame]] = {}
        for frame in frames:
            batches.setdefault(_chunks(frame).start // 2, []).append(frame)
        for batch in batches.values():
            needed = range(_chunks(batch[0]).start, _chunks(batch[-1]).stop)
            for chunk in sorted(window.keys() - needed):
                yield self._records(window.pop(chunk))
            missing = [chunk for chunk in needed if chunk not in window]
            window.update(zip(missing, in_threads(self._scan, missing), strict=True))
            in_threads(partial(self._write_frame, window), batch)
        yield from map(self._records, window.values())

    def _scan(self, chunk: int) -> Returns:
        returns = self.scanner.scan(chunk * _CHUNK_US, (chunk + 1) * _CHUNK_US)
        return returns | {"written": np.zeros_like(returns["valid"])}

    def _records(self, returns: Returns) -> bytes:
        kept = np.flatnonzero(returns["valid"] & returns["written"])
        return return_records(self.scanner, take_returns(returns, kept))

    def _write_frame(self, window: Mapping[int, Returns], frame: TrueFrame) -> None:
        pose = self.scanner.motion.world_from_vehicle(frame.timestamp_us)
        fields = merge_returns([self._fields(window[n], frame, pose) for n in _chunks(frame)])
        arrays = {"pcloud_points": np.ascontiguousarray(fields.pop("points").T)}
        arrays |= {f"pcloud_attr.{name}": values for name, values in fields.items()}
        content = npz_bytes(arrays, compress=self.compress)
        self.output.write(frame.path(_ROOT, "lidar", ".npz"), content)
        if frame.has_json:
            self.output.write(frame.path(_ROOT, "camera", ".json"), self._camera_json(frame))
        if (rays := self.rays.get(frame.camera)) is not None:
            mount = self.scanner.true_rig.cameras[frame.camera].vehicle_from_camera
            image, _ = render(self.scanner.scene, pose @ mount, rays, antialias=False)
            self.output.write(frame.path(_ROOT, "camera", ".png"), png_bytes(image))

    def _fields(self, returns: Returns, frame: TrueFrame, pose: Floats) -> dict[str, Array]:
        camera = self.scanner.written_rig.cameras[frame.camera]
        kept, fields = file_fields(returns, camera, pose, _span(frame), frame.lidar_ids)
        returns["written"][kept] = True
        return fields | {
            "timestamp": fields["timestamp"] - _CLOCK_LAG_US,
            "rectime": fields["timestamp"],
            "valid": returns["valid"][kept],
            "boundary": np.zeros(len(kept), np.int64),
        }

    def _camera_json(self, frame: TrueFrame) -> bytes:
        mount = self.scanner.written_rig.cameras[frame.camera].vehicle_from_camera
        extra = {
            "image_zoom": 1.0,
            "image_png": frame.name("camera", ".png"),
            "pcld_npz": frame.name("lidar", ".npz"),
            "pcld_view": view_json(mount),
        }
        return json_bytes(frame.as_json() | extra)


def _span(frame: TrueFrame) -> tuple[int, int]:
    return frame.timestamp_us - _BEFORE_US, frame.timestamp_us + _AFTER_US


def _chunks(frame: TrueFrame) -> range:
    first, end = _span(frame)
    return range(first // _CHUNK_US, end // _CHUNK_US + 1)
