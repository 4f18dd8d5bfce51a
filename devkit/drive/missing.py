"""What a drive lacks, in words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from devkit.a2d2.index import CAMERAS
from devkit.arrays import Ints
from devkit.errors import DataError, MissingError, if_present

if TYPE_CHECKING:
    from devkit.drive.recording import Recording

_LONG_US = 100_000
_MAIN_SIGNALS = "vehicle_speed", "angular_velocity_omega_z", "steering_wheel_angle"


def missing_frames(drive: "Recording") -> Iterator[str]:
    if absent := [camera for camera in CAMERAS if camera not in drive.cameras]:
        yield f"the cameras {', '.join(absent)}"
    for camera in drive.cameras:
        frames, times = drive.dataset.select(camera=camera), drive.frames(camera).timestamps_us
        counts = {name: len(frames.select(has=name)) for name in ("image", "lidar")}
        for name, count in {**counts, "a readable JSON": len(times)}.items():
            if count < len(frames):
                yield f"{name} for {len(frames) - count:,} of {len(frames):,} frames of {camera}"
        if len(times) and drive.dataset.source.is_drive(drive.scene):
            yield from _missing_ends(camera, times, drive)


def missing_motion(drive: "Recording") -> Iterator[str]:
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


def _missing_ends(camera: str, times: Ints, drive: "Recording") -> Iterator[str]:
    for end, span_us in ("first", times[0] - drive.start_us), ("last", drive.end_us - times[-1]):
        if span_us > _LONG_US:
            yield f"{camera} for the {end} {span_us / 1e6:.1f} s"
