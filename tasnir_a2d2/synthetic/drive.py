"""A drive round the corner, as A2D2's `camera_lidar` root holds one.

Writing a drive's frames, whose lidar files overlap in time and in view.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from devkit.arrays import Array, Floats
from devkit.errors import RequestError, unknown
from devkit.writing import atomic
from tasnir_a2d2.synthetic.lidar import Returns, Scanner, in_view, merged, selected
from tasnir_a2d2.synthetic.motion import BusErrors, TrueMotion, drive_bus, route
from tasnir_a2d2.synthetic.output import (
    DatasetWriter,
    Folder,
    json_bytes,
    npz_bytes,
    png_bytes,
    require_range,
    start,
)
from tasnir_a2d2.synthetic.render import in_threads, render
from tasnir_a2d2.synthetic.rig import CAMERAS, LIDARS, Misalignment, nominal_rig, view
from tasnir_a2d2.synthetic.truth import (
    TrueFrame,
    Truth,
    bus_path,
    recording_start_us,
    return_records,
    returns_file,
    save_truth,
)
from tasnir_a2d2.synthetic.worlds import town

ROOT = "camera_lidar"
CLOCK_LAG_US = 37_000_000
_BEFORE_US, _AFTER_US = 124_000, 77_000  # a lidar file's span around its image
_CHUNK_US = 50_000


@dataclass(frozen=True)
class Recorder:
    output: DatasetWriter
    scanner: Scanner
    rays: Mapping[str, Floats]
    compress: bool

    def record(self, frames: list[TrueFrame]) -> Iterator[bytes]:
        """Write the frames, and yield their true returns. Only a sliding window is in memory."""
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
        return return_records(self.scanner, selected(returns, kept))

    def _write_frame(self, window: Mapping[int, Returns], frame: TrueFrame) -> None:
        pose = self.scanner.motion.world_from_vehicle(frame.timestamp_us)
        fields = merged([self._fields(window[chunk], frame, pose) for chunk in _chunks(frame)])
        arrays = {"pcloud_points": np.ascontiguousarray(fields.pop("points").T)}
        arrays |= {f"pcloud_attr.{name}": values for name, values in fields.items()}
        self.output.write(
            frame.path(ROOT, "lidar", ".npz"), npz_bytes(arrays, compress=self.compress)
        )
        if frame.has_json:
            self.output.write(frame.path(ROOT, "camera", ".json"), self._camera_json(frame))
        if frame.camera in self.rays:
            mount = self.scanner.true_rig.cameras[frame.camera].vehicle_from_camera
            image, _ = render(
                self.scanner.scene, pose @ mount, self.rays[frame.camera], antialias=False
            )
            self.output.write(frame.path(ROOT, "camera", ".png"), png_bytes(image))

    def _fields(self, returns: Returns, frame: TrueFrame, pose: Floats) -> dict[str, Array]:
        camera = self.scanner.written_rig.cameras[frame.camera]
        kept, fields = in_view(returns, camera, pose, _span(frame), frame.lidar_ids)
        returns["written"][kept] = True
        return fields | {
            "timestamp": fields["timestamp"] - CLOCK_LAG_US,
            "rectime": fields["timestamp"],
            "valid": returns["valid"][kept],
            "boundary": np.zeros(len(kept), np.int64),
        }

    def _camera_json(self, frame: TrueFrame) -> bytes:
        extra = {
            "image_zoom": 1.0,
            "image_png": frame.name("camera", ".png"),
            "pcld_npz": frame.name("lidar", ".npz"),
            "pcld_view": view(self.scanner.written_rig.cameras[frame.camera].vehicle_from_camera),
        }
        return json_bytes(frame.as_json() | extra)


def _span(frame: TrueFrame) -> tuple[int, int]:
    return frame.timestamp_us - _BEFORE_US, frame.timestamp_us + _AFTER_US


def _chunks(frame: TrueFrame) -> range:
    first, end = _span(frame)
    return range(first // _CHUNK_US, end // _CHUNK_US + 1)


DRIVE_SCENE = "20180810_150607"
_PERIOD_US = 1e6 / 30
# The first frame's number, its delay as a share of the longest, and the shutter's offset in us.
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
    """Write a drive round a corner: to the left if `seed` is even, else to the right.

    The middle of the corner comes after half of the time in motion, and at most 20 s of it.
    `folder` must be new, empty or synthetic; an earlier drive in it is replaced.

    Args:
        scale: of the images, against 1920x1208. Without `images` all other files are written.
        lidar_density: 1 gives about A2D2's point counts, and 0.6 GB of files a second.
        every: keep each n-th frame only. Up to 6, the files still cover all of the time.
        compress: deflate the lidar files as the real ones are, which is slow.
        stationary: the car stands for so many of the first `seconds`, well before the corner.
        range_noise: a standard deviation in metres.
        gps_noise: likewise.
        gyro_bias: rad/s on the yaw rate.
        speed_error: 0.01 makes the wheels read 1% too fast.
        lidar_errors: by name, how far a sensor is from its written calibration.
        camera_errors: likewise.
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
    bus = drive_bus(
        motion, BusErrors(gyro_bias, speed_error, gps_noise), np.random.default_rng(seed)
    )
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
    output = start(folder, "drive", scanner.written_rig.as_json())
    output.write(bus_path(ROOT, DRIVE_SCENE), msgspec.json.encode(bus))
    recorder = Recorder(output, scanner, rays, compress)
    with atomic(output.claim(returns_file(output.part))) as path, path.open("wb") as stream:
        stream.writelines(recorder.record(frames))
    return save_truth(output, scanner, frames, CLOCK_LAG_US)


def drive_frames(cameras: Sequence[str], seconds: float, every: int, seed: int) -> list[TrueFrame]:
    """In order of time."""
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
            number, has_json = (
                first_number + tick - first_tick,
                (camera, position) not in _WITHOUT_JSON,
            )
            frames.append(TrueFrame(DRIVE_SCENE, camera, number, time, LIDARS, has_json))
    return sorted(frames, key=lambda frame: frame.timestamp_us)


def _motion(seconds: float, stationary: float, seed: int) -> TrueMotion:
    """With a margin, since the bus starts before the images and outlasts them."""

    def after(delay: float) -> int:
        return recording_start_us(DRIVE_SCENE) + round(delay * 1e6)

    turn = stationary + min((seconds - stationary) / 2, 20)  # so the town grows one way only
    if stationary:  # leave room to pull away, and stand clear of the crossing
        turn = max(turn, stationary + 5)
    sets_off = after(stationary) if stationary else None
    return route(
        after(-2),
        after(seconds + 1.5),
        turn_us=after(turn),
        left=seed % 2 == 0,
        sets_off_us=sets_off,
    )
