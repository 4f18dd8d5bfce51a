"""The ground truth of a synthetic folder: its frames, boxes, lidar returns, poses and surfaces.

These are the values that the data files would hold if nothing in them were noisy, repeated,
offset or missing. The module also knows A2D2's names for each frame's files.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Array, Floats, Ints
from devkit.errors import DataError, MissingError, RequestError, reading, unknown
from tasnir_a2d2.synthetic.lidar import Returns, Scanner
from tasnir_a2d2.synthetic.motion import TrueMotion, true_signals
from tasnir_a2d2.synthetic.output import TRUTH_FOLDER, DatasetWriter, Folder, npz_bytes
from tasnir_a2d2.synthetic.raycast import surface_distance
from tasnir_a2d2.synthetic.rig import LIDARS, TrueRig
from tasnir_a2d2.synthetic.scene import SceneGeometry

_FORMAT_VERSION = 1
_RECORD = np.dtype([("time_us", "<i8"), ("xyz", "<f4", 3), ("sensor", "u1"), ("label", "u1")])


@dataclass(frozen=True)
class TrueBox:
    """The true 3D box of an object, in metres in its camera's frame."""

    category: str
    center: Floats  # (3,)
    size: Floats  # length, width, height
    rotation: Floats  # (3, 3)
    corners: Floats  # (8, 3): bottom rear-left, front-left, front-right, rear-right, then the top
    instance: int  # its value in the instance PNG


@dataclass(frozen=True)
class TrueFrame:
    """The ground truth of one synthetic frame, and the names of its files."""

    scene: str
    camera: str
    number: int
    timestamp_us: int
    lidar_ids: tuple[str, ...]  # the sensor's name, by `lidar_id`
    has_json: bool = True
    has_lidar: bool = True
    boxes: tuple[TrueBox, ...] | None = None  # in file order; None without a box file

    @property
    def key(self) -> str:
        """The frame's key in a dataset: `scene/camera/number`."""
        return f"{self.scene}/{self.camera}/{self.number}"

    def name(self, kind: str, suffix: str) -> str:
        """Build A2D2's file name for a kind of file, as in `name("lidar", ".npz")`."""
        stamp, camera = self.scene.replace("_", ""), self.camera.replace("_", "")
        return f"{stamp}_{kind}_{camera}_{self.number:09}{suffix}"

    def path(self, root: str, kind: str, suffix: str) -> str:
        """Build a file's path in the data folder, as in `path("camera_lidar", "lidar", ".npz")`."""
        return f"{root}/{self.scene}/{kind}/cam_{self.camera}/{self.name(kind, suffix)}"

    def as_json(self) -> dict[str, Any]:
        """Return the fields that every A2D2 camera JSON has."""
        ids = {str(index): name for index, name in enumerate(self.lidar_ids)}
        return {"cam_tstamp": self.timestamp_us, "cam_name": self.camera, "lidar_ids": ids}


@dataclass(frozen=True)
class TrueReturns:
    """The valid lidar returns of all files, without duplicates and in order of time."""

    records: Array = field(repr=False)  # memory-mapped
    clock_lag_us: int

    def __len__(self) -> int:
        return len(self.records)

    @property
    def time_us(self) -> Ints:
        """The (N,) times in microseconds on the cameras' clock, which a drive calls `rectime`."""
        return np.asarray(self.records["time_us"])

    @property
    def lidar_timestamp_us(self) -> Ints:
        """The (N,) times in microseconds on the lidars' clock, which files call `timestamp`."""
        return self.time_us - self.clock_lag_us

    @property
    def sensor(self) -> Array:
        """The (N,) name of each return's lidar."""
        return np.asarray(np.array(LIDARS)[self.records["sensor"]])

    @property
    def xyz(self) -> Floats:
        """The (N, 3) positions in the world, in metres and without noise."""
        return np.asarray(self.records["xyz"], np.float64)

    @property
    def label(self) -> Array:
        """The (N,) class ids, in the taxonomy a2d2-38."""
        return np.asarray(self.records["label"])

    def __getitem__(self, which: Array | slice) -> "TrueReturns":
        return TrueReturns(self.records[which], self.clock_lag_us)

    def find(self, sensor: ArrayLike, time_us: ArrayLike) -> Ints:
        """Find the index of each return from its lidar's name and `time_us`, or -1 if unknown."""
        names, which = np.unique(sensor, return_inverse=True)
        ids = np.array([LIDARS.index(name) for name in names], np.int64)[which]
        wanted = np.asarray(time_us, np.int64) * len(LIDARS) + ids
        places = np.searchsorted(self._sort_keys, wanted).clip(max=len(self) - 1)
        return np.where(self._sort_keys[places] == wanted, places, -1)

    @cached_property
    def _sort_keys(self) -> Ints:
        return np.asarray(self.time_us * len(LIDARS) + self.records["sensor"])


@dataclass(frozen=True)
class Truth:
    """The ground truth of the labelled frames, or of the drive, in a synthetic folder.

    The world has x east, y north and z up, in metres. Its origin is on the road, in the middle of
    the crossing.

    Attributes:
        folder: The folder that holds the data.
        frames: Each frame's time, lidar names and 3D boxes, by key and in key order.
        rig: The true poses and lenses of the sensors.
        written_rig: The sensors as `cams_lidars.json` describes them.
        returns: The true time, position, sensor and class of each valid lidar return.
        motion: The car's true position, heading and speed over time.
        geometry: The solids of the scene, in the world frame.
    """

    folder: Path
    frames: Mapping[str, TrueFrame] = field(repr=False)
    rig: TrueRig = field(repr=False)
    written_rig: TrueRig = field(repr=False)
    returns: TrueReturns
    motion: TrueMotion = field(repr=False)
    geometry: SceneGeometry = field(repr=False)

    def world_from_vehicle(self, t_us: ArrayLike) -> Floats:
        """Compute the car's true pose, which is known within a second of every image.

        Args:
            t_us: One time or N times, in microseconds on the cameras' clock.

        Returns:
            The (4, 4) or (N, 4, 4) transform from the vehicle frame to the world, in metres.

        Raises:
            RequestError: A time is too far from every image.
        """
        return self.motion.world_from_vehicle(t_us)

    def world_from_camera(self, key: str) -> Floats:
        """Compute the true pose of a frame's camera, at the time of its image.

        Args:
            key: The frame's key, `scene/camera/number`.

        Returns:
            The (4, 4) transform from `camera/<name>` (x forward, z up) to the world, in metres.

        Raises:
            KeyError: There is no such frame.
        """
        frame = self.frames[key]
        mount = self.rig.cameras[frame.camera].vehicle_from_camera
        return self.world_from_vehicle(frame.timestamp_us) @ mount

    def bus(self, t_us: ArrayLike) -> dict[str, Floats]:
        """Compute the vehicle's signals without noise or sensor errors.

        Args:
            t_us: Times of any shape, in microseconds on the cameras' clock.

        Returns:
            Each signal's values in the shape of `t_us`, signed and in SI units. The accelerator
            pedal goes from 0 to 1, and latitude and longitude are in degrees.

        Raises:
            RequestError: A time is too far from every image.
        """
        return true_signals(self.motion, t_us)

    def surface_distance(self, xyz: Floats) -> Floats:
        """Measure how far points are from the nearest surface of the scene.

        Args:
            xyz: (N, 3) points in the world, in metres.

        Returns:
            (N,) distances in metres. A point inside solids gets its greatest depth in one of
            them, and a point that is not finite gets NaN.
        """
        return surface_distance(self.geometry, xyz)


@dataclass(frozen=True)
class _TruthIndex:
    frames: list[TrueFrame]
    rig: TrueRig
    written_rig: TrueRig
    clock_lag_us: int


def bus_path(root: str, scene: str) -> str:
    """Build the path of a scene's bus file, relative to the data folder."""
    return f"{root}/{scene}/bus/{scene.replace('_', '')}_bus_signals.json"


def recording_start_us(scene: str) -> int:
    """Compute a scene's start time. As in A2D2, it differs from the time in the scene's name."""
    named = datetime.strptime(scene, "%Y%m%d_%H%M%S").replace(tzinfo=timezone(timedelta(hours=2)))
    return int(named.timestamp()) * 1_000_000 + 45_721_033


def returns_file(part: str) -> str:
    """Build the path of the file with a part's true returns, relative to the data folder."""
    return f"{TRUTH_FOLDER}/{part}-returns.bin"


def return_records(scanner: Scanner, returns: Returns) -> bytes:
    """Encode simulated returns as the records of the returns file, sorted by time."""
    records = np.empty(len(returns["sensor"]), _RECORD)
    records["time_us"], records["sensor"] = returns["time_us"], returns["sensor"]
    records["xyz"] = returns["world"].T
    records["label"] = scanner.labels[returns["solid"]]
    return records[np.argsort(returns["time_us"] * len(LIDARS) + returns["sensor"])].tobytes()


def save_truth(
    output: DatasetWriter, scanner: Scanner, frames: Sequence[TrueFrame], clock_lag_us: int = 0
) -> Truth:
    """Write a part's ground truth and load it again. Call it last: it marks the part complete."""
    ordered = sorted(frames, key=lambda frame: (frame.scene, frame.camera, frame.number))
    stored = _TruthIndex(ordered, scanner.true_rig, scanner.written_rig, clock_lag_us)
    arrays = {
        "version": np.array(_FORMAT_VERSION),
        "facts": np.frombuffer(msgspec.json.encode(stored, enc_hook=np.ndarray.tolist), np.uint8),
        "states": scanner.motion.states,
        **scanner.scene.geometry._asdict(),
    }
    output.write(f"{TRUTH_FOLDER}/{output.part}.truth", npz_bytes(arrays, compress=False))
    return _load(output.folder, output.part)


def load_truth(folder: Folder, part: Literal["drive", "labelled"] | None = None) -> Truth:
    """Load the ground truth that `write_drive` or `write_labelled` wrote.

    Args:
        folder: The synthetic folder.
        part: `drive` or `labelled`. If the folder has both, the default is `drive`.

    Returns:
        The ground truth of that part.

    Raises:
        MissingError: The folder has no ground truth.
        RequestError: The folder does not have this part.
        DataError: The ground truth is damaged, or a later release wrote it.
    """
    root = Path(folder).expanduser()
    parts = sorted(path.stem for path in (root / TRUTH_FOLDER).glob("*.truth"))
    if not parts:
        raise MissingError(f"{root} has no ground truth. write_labelled and write_drive write it.")
    if part and part not in parts:
        raise RequestError(unknown("ground truth for", part, parts))
    return _load(root, part or parts[0])


def _load(root: Path, part: str) -> Truth:
    path = root / TRUTH_FOLDER / f"{part}.truth"
    with reading(path, "ground truth"), np.load(path) as arrays:
        if arrays["version"] > _FORMAT_VERSION:
            raise DataError(path, "is from a later release of tasnir-a2d2. Upgrade to read it")
        stored = msgspec.json.decode(
            arrays["facts"].tobytes(), type=_TruthIndex, dec_hook=_as_array
        )
        motion = TrueMotion(arrays["states"])
        geometry = SceneGeometry(*map(arrays.get, SceneGeometry._fields))
    path = root / returns_file(part)
    with reading(path, "lidar returns"):
        records = np.memmap(path, _RECORD, "r") if path.stat().st_size else np.empty(0, _RECORD)
    frames = {frame.key: frame for frame in stored.frames}
    returns = TrueReturns(records, stored.clock_lag_us)
    return Truth(root, frames, stored.rig, stored.written_rig, returns, motion, geometry)


def _as_array(_: type, values: Any) -> Floats:
    return np.array(values, np.float64)
