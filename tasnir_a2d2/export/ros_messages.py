"""ROS 2 messages for images, lidar, bus signals, GPS and poses, built without ROS.

Times and spans are in microseconds. Each function that yields messages does so in order of time.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from devkit.arrays import Floats, Ints
from devkit.core.sample import Sample
from devkit.drive.bus import Bus
from devkit.drive.gps import Track
from devkit.drive.trajectory import Trajectory
from devkit.errors import needs_extra
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.geometry.transform import to_quaternions
from tasnir_a2d2.export.shared import image_file

with needs_extra("ros"):
    from rosbags.typesys import Stores, get_typestore

TYPES = get_typestore(Stores.ROS2_HUMBLE)
STATIC_TOPIC = "/tf_static"
POSE_STEP_US = 20_000
_BASE = "base_link"  # the name of the vehicle frame in ROS
# ROS and Foxglove each know the fisheye model only under their own name, so each gets a topic.
_FISHEYE_MODELS = {"camera_info": "equidistant", "camera_info_foxglove": "kannala_brandt"}

# No field is named t, time or timestamp: SLAM systems would correct the motion a second time.
_FLOATS = "x", "y", "z", "intensity", "time_offset"
_POINT = np.dtype([*((name, "<f4") for name in _FLOATS), ("lidar", "u1")], align=True)
_DATATYPES = {"f": 7, "u": 2}
_UNKNOWN_LIDAR = 255

_ANGULAR_VELOCITIES = [f"angular_velocity_omega_{axis}" for axis in "xyz"]
_ACCELERATIONS = [f"acceleration_{axis}" for axis in "xyz"]
_UNKNOWN_3X3, _UNKNOWN_6X6 = np.zeros(9), np.zeros(36)
_NOT_MEASURED = np.array([-1.0, *[0] * 8])
_HAS_FIX, _GPS = 0, 1


class Message(NamedTuple):
    """A ROS message with its time and topic."""

    time_us: int
    topic: str
    content: Any


def make(kind: str, *fields: object, **named: object) -> Any:
    """Build a ROS message of a type such as `std_msgs/Float64` from its fields."""
    build: Any = TYPES.types[kind.replace("/", "/msg/")]
    return build(*fields, **named)


def header(time_us: int, frame: str) -> Any:
    """Build the `std_msgs/Header` for a time and a coordinate frame."""
    seconds, micros = divmod(time_us, 1_000_000)
    return make("std_msgs/Header", make("builtin_interfaces/Time", seconds, micros * 1000), frame)


def static_transforms(rig: Rig, time_us: int) -> Message:
    """Build the `/tf_static` message with the pose of every sensor on the vehicle."""
    frames = [frame for frame in rig.frames if frame != "vehicle"]
    matrices = {frame: rig.transform(target="vehicle", source=frame).matrix for frame in frames}
    return Message(time_us, STATIC_TOPIC, _transforms(time_us, _BASE, matrices))


def camera_messages(sample: Sample, time_us: int) -> list[Message]:
    """Build the `CameraInfo` and `CompressedImage` messages of a sample."""
    camera, (extension, content) = sample.camera, image_file(sample)
    head, topic = header(time_us, f"optical/{camera.name}"), f"/camera/{camera.name}"
    kind, data = extension.replace("jpg", "jpeg"), np.frombuffer(content, np.uint8)
    compressed = make("sensor_msgs/CompressedImage", head, kind, data)
    models = _FISHEYE_MODELS if camera.model == "fisheye" else {"camera_info": "plumb_bob"}
    return [
        *(
            Message(time_us, f"{topic}/{n}", _camera_info(camera, m, head))
            for n, m in models.items()
        ),
        Message(time_us, f"{topic}/image/compressed", compressed),
    ]


def point_cloud(cloud: PointCloud, time_us: int, rig: Rig) -> Message:
    """Build a `PointCloud2` from a cloud in `vehicle`. Lidars are numbered alphabetically."""
    cloud.require("reflectance", "timestamp_us", purpose="a bag's point cloud")
    numbers = {name: number for number, name in enumerate(sorted(rig.lidars))}
    lidars = np.array([numbers.get(name, _UNKNOWN_LIDAR) for name in cloud.sensor_names], np.uint8)
    offsets = (cloud.timestamp_us - time_us) / 1e6
    columns = *cloud.xyz.T, cloud.reflectance, offsets, lidars[cloud.sensor_id]
    table, fields = np.zeros(len(cloud), _POINT), list[Any]()
    for name, column in zip((*_FLOATS, "lidar"), columns, strict=True):
        table[name] = column
        datatype = _DATATYPES[_POINT[name].kind]
        fields.append(make("sensor_msgs/PointField", name, 4 * len(fields), datatype, 1))
    content = make(
        "sensor_msgs/PointCloud2",
        header(time_us, _BASE),
        height=1,
        width=len(table),
        fields=fields,
        is_bigendian=False,
        point_step=table.itemsize,
        row_step=table.nbytes,
        data=table.view(np.uint8),
        is_dense=True,
    )
    return Message(time_us, "/lidar/points", content)


def bus_signal(bus: Bus, name: str, span: range) -> Iterator[Message]:
    """Yield a `Float64` message for each value of one bus signal in a time span."""
    topic = "/bus/" + re.sub(r"\W+", "_", name, flags=re.ASCII)
    times, values = bus[name].timestamps_us, bus[name].values
    during = _during(times, span)
    for time, value in zip(times[during], values[during], strict=True):
        yield Message(int(time), topic, make("std_msgs/Float64", value))


def imu(bus: Bus, span: range) -> Iterator[Message]:
    """Yield an `Imu` message at each time of the yaw rate at which all six values are known."""
    if not all(name in bus for name in _ANGULAR_VELOCITIES + _ACCELERATIONS):
        return
    times = bus[_ANGULAR_VELOCITIES[2]].timestamps_us
    times = times[_during(times, span)]
    rows = np.column_stack([bus[name].at(times) for name in _ANGULAR_VELOCITIES + _ACCELERATIONS])
    known, identity = ~np.isnan(rows).any(axis=1), _quaternion(np.eye(3))
    for time, row in zip(times[known].tolist(), rows[known], strict=True):
        motion = _vector(row[:3]), _UNKNOWN_3X3, _vector(row[3:]), _UNKNOWN_3X3
        content = make("sensor_msgs/Imu", header(time, _BASE), identity, _NOT_MEASURED, *motion)
        yield Message(time, "/imu", content)


def gps_fixes(track: Track, span: range) -> Iterator[Message]:
    """Yield a `NavSatFix` message, without altitude, for each GPS position in a time span."""
    status = make("sensor_msgs/NavSatStatus", _HAS_FIX, _GPS)
    for place in range(len(track))[_during(track.timestamps_us, span)]:
        time = int(track.timestamps_us[place])
        where = track.latitude[place], track.longitude[place], np.nan
        fix = make("sensor_msgs/NavSatFix", header(time, _BASE), status, *where, _UNKNOWN_3X3, 0)
        yield Message(time, "/gps/fix", fix)


def odometry(poses: Trajectory, times: Ints) -> Iterator[Message]:
    """Yield `/tf` and `/odom` at these times. Velocities are central differences of the poses."""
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
        pose = make("geometry_msgs/Pose", position, _quaternion(matrix))
        twist = make("geometry_msgs/Twist", _vector(linear[place]), _vector(angular[place]))
        state = (
            make("geometry_msgs/PoseWithCovariance", pose, _UNKNOWN_6X6),
            make("geometry_msgs/TwistWithCovariance", twist, _UNKNOWN_6X6),
        )
        yield Message(time, "/tf", _transforms(time, "world", {_BASE: matrix}))
        yield Message(
            time, "/odom", make("nav_msgs/Odometry", header(time, "world"), _BASE, *state)
        )


def _vector(xyz: Floats) -> Any:
    return make("geometry_msgs/Vector3", *xyz)


def _quaternion(matrix: Floats) -> Any:
    return make("geometry_msgs/Quaternion", *to_quaternions(matrix[None, :3, :3])[0])


def _transforms(time_us: int, parent: str, parent_from: dict[str, Floats]) -> Any:
    stamped = [
        make(
            "geometry_msgs/TransformStamped",
            header(time_us, parent),
            child,
            make("geometry_msgs/Transform", _vector(matrix[:3, 3]), _quaternion(matrix)),
        )
        for child, matrix in parent_from.items()
    ]
    return make("tf2_msgs/TFMessage", stamped)


def _camera_info(camera: Camera, model: str, head: Any) -> Any:
    return make(
        "sensor_msgs/CameraInfo",
        head,
        height=camera.height,
        width=camera.width,
        distortion_model=model,
        d=camera.distortion,
        k=camera.matrix.ravel(),
        r=np.eye(3).ravel(),
        p=np.column_stack([camera.undistorted_matrix, np.zeros(3)]).ravel(),
        binning_x=0,
        binning_y=0,
        roi=make("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False),
    )


def _during(times: Ints, span: range) -> slice:
    """Return the slice of sorted times that lie in a span."""
    return slice(*times.searchsorted([span.start, span.stop]))
