"""The parts that ROS messages are made of."""

from typing import Any, NamedTuple

from devkit.arrays import Floats
from devkit.drive.rotations import to_quaternions
from devkit.errors import needs_extra

with needs_extra("ros"):
    from rosbags.typesys import Stores, get_typestore

TYPES = get_typestore(Stores.ROS2_HUMBLE)
BASE = "base_link"
"""ROS's name for the vehicle frame."""


class Message(NamedTuple):
    time_us: int
    topic: str
    content: Any


def make(kind: str, *fields: object, **named: object) -> Any:
    """A message of a type such as `std_msgs/Float64`."""
    build: Any = TYPES.types[kind.replace("/", "/msg/")]
    return build(*fields, **named)


def header(time_us: int, frame: str) -> Any:
    seconds, micros = divmod(time_us, 1_000_000)
    return make("std_msgs/Header", make("builtin_interfaces/Time", seconds, micros * 1000), frame)


def vector(xyz: Floats) -> Any:
    return make("geometry_msgs/Vector3", *xyz)


def quaternion(matrix: Floats) -> Any:
    return make("geometry_msgs/Quaternion", *to_quaternions(matrix[None, :3, :3])[0])


def transforms(time_us: int, parent: str, parent_from: dict[str, Floats]) -> Any:
    stamped = [
        make(
            "geometry_msgs/TransformStamped",
            header(time_us, parent),
            child,
            make("geometry_msgs/Transform", vector(matrix[:3, 3]), quaternion(matrix)),
        )
        for child, matrix in parent_from.items()
    ]
    return make("tf2_msgs/TFMessage", stamped)
