"""All the messages of a stretch of one scene."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter

import numpy as np

from devkit.arrays import Ints
from devkit.dataset import Dataset
from devkit.drive import Drive
from devkit.drive.drive import SWEEP_US
from devkit.drive.times import nearest
from devkit.errors import DataError, RequestError, if_present
from tasnir_a2d2.export.driving import in_drive, times_of
from tasnir_a2d2.export.ros import sensors, vehicle
from tasnir_a2d2.export.ros.messages import Message


@dataclass(frozen=True)
class Stretch:
    frames: Dataset
    """In order of time."""
    drive: Drive
    span: range
    """Microseconds. The next stretch starts where this one stops."""
    failed: dict[int, str] = field(default_factory=dict)
    """Fills as the messages are read: the cause, by place in `frames`."""

    def messages(self) -> Iterator[Message]:
        """In order of time, and each made only when its turn nears."""
        streams = [self._frames(), *self._bus()]
        if in_drive(self.frames[0]):
            streams.append(self._sweeps())
            if poses := if_present(self.drive.poses):
                streams.append(vehicle.odometry(poses, self._ticks(vehicle.POSE_STEP_US)))
        yield sensors.mounts(self.frames.rig, self.span.start)
        yield from heapq.merge(*streams, key=attrgetter("time_us"))

    @cached_property
    def _times(self) -> Ints:
        return times_of(self.frames)

    def _ticks(self, step_us: int) -> Ints:
        """Counted from the start of the drive, so that all stretches keep one beat."""
        first = self.span.start + (self.drive.start_us - self.span.start) % step_us
        return np.arange(first, self.span.stop, step_us)

    def _bus(self) -> list[Iterator[Message]]:
        if (bus := if_present(lambda: self.drive.bus)) is None:
            return []
        streams = [vehicle.imu(bus, self.span), *(vehicle.signal(bus, n, self.span) for n in bus)]
        track = if_present(self.drive.gps)
        return [*streams, vehicle.fixes(track, self.span)] if track else streams

    def _frames(self) -> Iterator[Message]:
        for place in range(len(self.frames)):
            yield from self._unless_damaged(place, partial(self._frame, place))

    def _frame(self, place: int) -> list[Message]:
        sample, time = self.frames[place], int(self._times[place])
        messages = sensors.image(sample, time) if "image" in sample.modalities else []
        if "lidar" in sample.modalities and not in_drive(sample):
            messages.append(sensors.points(sample.lidar("vehicle"), time, self.frames.rig))
        return messages

    def _sweeps(self) -> Iterator[Message]:
        ticks = self._ticks(SWEEP_US)
        for time, place in zip(ticks.tolist(), nearest(self._times, ticks).tolist(), strict=True):
            yield from self._unless_damaged(place, partial(self._sweep, time))

    def _sweep(self, time_us: int) -> list[Message]:
        cloud = if_present(lambda: self.drive.sweep(time_us))
        return [sensors.points(cloud, time_us, self.frames.rig)] if cloud else []

    def _unless_damaged(self, place: int, read: Callable[[], list[Message]]) -> list[Message]:
        try:
            return read()
        except (DataError, RequestError) as error:
            self.failed.setdefault(place, str(error))
            return []
