"""What the synthetic files would say if nothing were noisy, repeated, offset or missing.

What is known of each image, and A2D2's names for its files.

The identity, true position and class of the lidar returns that were written.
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


@dataclass(frozen=True)
class TrueBox:
    """A 3D box in its camera's frame."""

    category: str
    center: Floats  # (3,)
    size: Floats  # length, width, height
    rotation: Floats  # (3, 3)
    corners: Floats  # (8, 3): bottom rear-left, front-left, front-right, rear-right, then the top
    instance: int  # its value in the instance PNG


@dataclass(frozen=True)
class TrueFrame:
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
        return f"{self.scene}/{self.camera}/{self.number}"

    def name(self, kind: str, suffix: str) -> str:
        stamp, camera = self.scene.replace("_", ""), self.camera.replace("_", "")
        return f"{stamp}_{kind}_{camera}_{self.number:09}{suffix}"

    def path(self, root: str, kind: str, suffix: str) -> str:
        """Such as `path("camera_lidar", "lidar", ".npz")`, relative to the data's folder."""
        return f"{root}/{self.scene}/{kind}/cam_{self.camera}/{self.name(kind, suffix)}"

    def as_json(self) -> dict[str, Any]:
        ids = {str(index): name for index, name in enumerate(self.lidar_ids)}
        return {"cam_tstamp": self.timestamp_us, "cam_name": self.camera, "lidar_ids": ids}


def bus_path(root: str, scene: str) -> str:
    return f"{root}/{scene}/bus/{scene.replace('_', '')}_bus_signals.json"


def recording_start_us(scene: str) -> int:
    """Some minutes after what the name says, since real names are no reliable times either."""
    named = datetime.strptime(scene, "%Y%m%d_%H%M%S").replace(tzinfo=timezone(timedelta(hours=2)))
    return int(named.timestamp()) * 1_000_000 + 45_721_033


_RECORD = np.dtype([("time_us", "<i8"), ("xyz", "<f4", 3), ("sensor", "u1"), ("label", "u1")])


@dataclass(frozen=True)
class TrueReturns:
    """Each valid return that is in some file, once, in order of time."""

    records: Array = field(repr=False)  # mapped from disk
    clock_lag_us: int

    def __len__(self) -> int:
        return len(self.records)

    @property
    def time_us(self) -> Ints:
        """On the cameras' clock: a drive's `rectime`."""
        return np.asarray(self.records["time_us"])

    @property
    def lidar_timestamp_us(self) -> Ints:
        """On the lidars' clock: the files' `timestamp`."""
        return self.time_us - self.clock_lag_us

    @property
    def sensor(self) -> Array:
        """The lidars' names."""
        return np.asarray(np.array(LIDARS)[self.records["sensor"]])

    @property
    def xyz(self) -> Floats:
        """(N, 3) in the world, without noise."""
        return np.asarray(self.records["xyz"], np.float64)

    @property
    def label(self) -> Array:
        """Ids of the taxonomy a2d2-38."""
        return np.asarray(self.records["label"])

    def __getitem__(self, which: Array | slice) -> "TrueReturns":
        return TrueReturns(self.records[which], self.clock_lag_us)

    def find(self, sensor: ArrayLike, time_us: ArrayLike) -> Ints:
        """Indices of returns, by lidar name and time on the cameras' clock; -1 for none such."""
        names, which = np.unique(sensor, return_inverse=True)
        ids = np.array([LIDARS.index(name) for name in names], np.int64)[which]
        wanted = np.asarray(time_us, np.int64) * len(LIDARS) + ids
        places = np.searchsorted(self._identities, wanted).clip(max=len(self) - 1)
        return np.where(self._identities[places] == wanted, places, -1)

    @cached_property
    def _identities(self) -> Ints:
        return np.asarray(self.time_us * len(LIDARS) + self.records["sensor"])


def returns_file(part: str) -> str:
    return f"{TRUTH_FOLDER}/{part}-returns.bin"


def return_records(scanner: Scanner, returns: Returns) -> bytes:
    """For the returns file, which takes them in order of time."""
    records = np.empty(len(returns["sensor"]), _RECORD)
    records["time_us"], records["sensor"] = returns["time_us"], returns["sensor"]
    records["xyz"] = returns["world"].T
    records["label"] = scanner.labels[returns["solid"]]
    return records[np.argsort(returns["time_us"] * len(LIDARS) + returns["sensor"])].tobytes()


def load_returns(path: Path, clock_lag_us: int) -> TrueReturns:
    with reading(path, "lidar returns"):
        records = np.memmap(path, _RECORD, "r") if path.stat().st_size else np.empty(0, _RECORD)
    return TrueReturns(records, clock_lag_us)


FORMAT_VERSION = 1


@dataclass(frozen=True)
class Truth:
    """The truth about the labelled frames, or the drive, of a synthetic folder.

    The world has x east, y north and z up, from the road in the middle of the crossing.
    """

    folder: Path
    frames: Mapping[str, TrueFrame] = field(repr=False)  # by key, in key order
    rig: TrueRig = field(repr=False)  # as the sensors really sit
    written_rig: TrueRig = field(repr=False)  # as cams_lidars.json has them
    returns: TrueReturns
    motion: TrueMotion = field(repr=False)
    geometry: SceneGeometry = field(repr=False)

    def world_from_vehicle(self, t_us: ArrayLike) -> Floats:
        """(4, 4) for one time, (N, 4, 4) for N. Known for a second or more around every image."""
        return self.motion.world_from_vehicle(t_us)

    def world_from_camera(self, key: str) -> Floats:
        """(4, 4) at the time of a frame."""
        frame = self.frames[key]
        mount = self.rig.cameras[frame.camera].vehicle_from_camera
        return self.world_from_vehicle(frame.timestamp_us) @ mount

    def bus(self, t_us: ArrayLike) -> dict[str, Floats]:
        """Signed signals in SI units, each in the shape of `t_us`. GPS is in degrees."""
        return true_signals(self.motion, t_us)

    def surface_distance(self, xyz: Floats) -> Floats:
        """(N,) metres from (N, 3) world points to the nearest surface."""
        return surface_distance(self.geometry, xyz)


@dataclass(frozen=True)
class _Facts:
    frames: list[TrueFrame]
    rig: TrueRig
    written_rig: TrueRig
    clock_lag_us: int


def save_truth(
    output: DatasetWriter, scanner: Scanner, frames: Sequence[TrueFrame], clock_lag_us: int = 0
) -> Truth:
    """Written last, so that a folder with its truth is complete."""
    ordered = sorted(frames, key=lambda frame: (frame.scene, frame.camera, frame.number))
    facts = _Facts(ordered, scanner.true_rig, scanner.written_rig, clock_lag_us)
    arrays = {
        "version": np.array(FORMAT_VERSION),
        "facts": np.frombuffer(msgspec.json.encode(facts, enc_hook=np.ndarray.tolist), np.uint8),
        "states": scanner.motion.states,
        **scanner.scene.geometry._asdict(),
    }
    output.write(f"{TRUTH_FOLDER}/{output.part}.truth", npz_bytes(arrays, compress=False))
    return _load(output.folder, output.part)


def load_truth(folder: Folder, part: Literal["drive", "labelled"] | None = None) -> Truth:
    """The truth that a writer left in `folder`. Of two parts, the default is the drive."""
    root = Path(folder).expanduser()
    parts = sorted(path.stem for path in (root / TRUTH_FOLDER).glob("*.truth"))
    if not parts:
        raise MissingError(f"{root} has no ground truth. write_labelled and write_drive leave one.")
    if part and part not in parts:
        raise RequestError(unknown("ground truth for", part, parts))
    return _load(root, part or parts[0])


def _load(root: Path, part: str) -> Truth:
    path = root / TRUTH_FOLDER / f"{part}.truth"
    with reading(path, "ground truth"), np.load(path) as arrays:
        if arrays["version"] > FORMAT_VERSION:
            raise DataError(path, "is from a later release of tasnir-a2d2. Upgrade to read it")
        facts = msgspec.json.decode(arrays["facts"].tobytes(), type=_Facts, dec_hook=_as_array)
        motion, geometry = (
            TrueMotion(arrays["states"]),
            SceneGeometry(*map(arrays.get, SceneGeometry._fields)),
        )
    frames = {frame.key: frame for frame in facts.frames}
    true_returns = load_returns(root / returns_file(part), facts.clock_lag_us)
    return Truth(root, frames, facts.rig, facts.written_rig, true_returns, motion, geometry)


def _as_array(_: type, values: Any) -> Floats:
    return np.array(values, np.float64)
