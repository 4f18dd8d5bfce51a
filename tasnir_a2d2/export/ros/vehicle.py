"""The bus, GPS and poses as ROS messages. Each stream is in order of time."""

import re
from collections.abc import Iterator

import numpy as np

from devkit.arrays import Ints
from devkit.drive.bus import Bus
from devkit.drive.gps import Track
from devkit.drive.rotations import to_quaternions
from devkit.drive.trajectory import Trajectory
from tasnir_a2d2.export.ros.messages import (
    BASE,
    Message,
    header,
    make,
    quaternion,
    transforms,
    vector,
)

POSE_STEP_US = 20_000
_TURN_RATES = [f"angular_velocity_omega_{axis}" for axis in "xyz"]
_ACCELERATIONS = [f"acceleration_{axis}" for axis in "xyz"]
_UNKNOWN_3X3, _UNKNOWN_6X6 = np.zeros(9), np.zeros(36)
_NOT_MEASURED = np.array([-1.0, *[0] * 8])
_HAS_FIX, _GPS = 0, 1


def signal(bus: Bus, name: str, span: range) -> Iterator[Message]:
    topic = "/bus/" + re.sub(r"\W+", "_", name, flags=re.ASCII)
    times, values = bus[name].timestamps_us, bus[name].values
    during = _during(times, span)
    for time, value in zip(times[during], values[during], strict=True):
        yield Message(int(time), topic, make("std_msgs/Float64", value))


def imu(bus: Bus, span: range) -> Iterator[Message]:
    """At the times of the yaw rate, where all six values are known."""
    if not all(name in bus for name in _TURN_RATES + _ACCELERATIONS):
        return
    times = bus[_TURN_RATES[2]].timestamps_us
    times = times[_during(times, span)]
    rows = np.column_stack([bus[name].at(times) for name in _TURN_RATES + _ACCELERATIONS])
    known, unturned = ~np.isnan(rows).any(axis=1), quaternion(np.eye(3))
    for time, row in zip(times[known].tolist(), rows[known], strict=True):
        motion = vector(row[:3]), _UNKNOWN_3X3, vector(row[3:]), _UNKNOWN_3X3
        content = make("sensor_msgs/Imu", header(time, BASE), unturned, _NOT_MEASURED, *motion)
        yield Message(time, "/imu", content)


def fixes(track: Track, span: range) -> Iterator[Message]:
    status = make("sensor_msgs/NavSatStatus", _HAS_FIX, _GPS)
    for place in range(len(track))[_during(track.timestamps_us, span)]:
        time = int(track.timestamps_us[place])
        where = track.latitude[place], track.longitude[place], np.nan
        fix = make("sensor_msgs/NavSatFix", header(time, BASE), status, *where, _UNKNOWN_3X3, 0)
        yield Message(time, "/gps/fix", fix)


def odometry(poses: Trajectory, times: Ints) -> Iterator[Message]:
    """Velocities are the poses' own, over the step around each time."""
    times = times[poses.covers(times)]
    sides = times - POSE_STEP_US // 2, times + POSE_STEP_US // 2
    before, after = (np.where(poses.covers(side), side, times) for side in sides)
    steps = np.linalg.inv(poses.matrices_at(before)) @ poses.matrices_at(after)
    per_second = 1e6 / np.maximum(after - before, 1)[:, None]
    linear = steps[:, :3, 3] * per_second
    angular = 2 * to_quaternions(steps[:, :3, :3])[:, :3] * per_second
    for place, (time, matrix) in enumerate(
        zip(times.tolist(), poses.matrices_at(times), strict=True)
    ):
        position = make("geometry_msgs/Point", *matrix[:3, 3])
        pose = make("geometry_msgs/Pose", position, quaternion(matrix))
        twist = make("geometry_msgs/Twist", vector(linear[place]), vector(angular[place]))
        state = (
            make("geometry_msgs/PoseWithCovariance", pose, _UNKNOWN_6X6),
            make("geometry_msgs/TwistWithCovariance", twist, _UNKNOWN_6X6),
        )
        yield Message(time, "/tf", transforms(time, "world", {BASE: matrix}))
        yield Message(time, "/odom", make("nav_msgs/Odometry", header(time, "world"), BASE, *state))


def _during(times: Ints, span: range) -> slice:
    return slice(*times.searchsorted([span.start, span.stop]))
