"""What the synthetic files would say if nothing were noisy, repeated, offset or missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Floats
from devkit.errors import DataError, MissingError, reading, unknown
from tasnir_a2d2.synthetic.bus import true_signals
from tasnir_a2d2.synthetic.distance import surface_distance
from tasnir_a2d2.synthetic.frames import TrueFrame
from tasnir_a2d2.synthetic.lidar import Scanner
from tasnir_a2d2.synthetic.motion import Motion
from tasnir_a2d2.synthetic.output import TRUTH_FOLDER, Folder, Output, npz_bytes
from tasnir_a2d2.synthetic.returns import TrueReturns, load_returns, returns_file
from tasnir_a2d2.synthetic.rig import TrueRig
from tasnir_a2d2.synthetic.scene import Geometry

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
    motion: Motion = field(repr=False)
    geometry: Geometry = field(repr=False)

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
    output: Output, scanner: Scanner, frames: Sequence[TrueFrame], clock_lag_us: int = 0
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
        raise unknown("ground truth for", part, parts)
    return _load(root, part or parts[0])


def _load(root: Path, part: str) -> Truth:
    path = root / TRUTH_FOLDER / f"{part}.truth"
    with reading(path, "ground truth"), np.load(path) as arrays:
        if arrays["version"] > FORMAT_VERSION:
            raise DataError(path, "is from a later release of tasnir-a2d2. Upgrade to read it")
        facts = msgspec.json.decode(arrays["facts"].tobytes(), type=_Facts, dec_hook=_as_array)
        motion, geometry = Motion(arrays["states"]), Geometry(*map(arrays.get, Geometry._fields))
    frames = {frame.key: frame for frame in facts.frames}
    true_returns = load_returns(root / returns_file(part), facts.clock_lag_us)
    return Truth(root, frames, facts.rig, facts.written_rig, true_returns, motion, geometry)


def _as_array(_: type, values: Any) -> Floats:
    return np.array(values, np.float64)
