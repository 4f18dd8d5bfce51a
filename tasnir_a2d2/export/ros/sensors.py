"""Cameras, lidars and their mounts as ROS messages."""

from typing import Any

import numpy as np

from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.sample import Sample
from tasnir_a2d2.export.ros.messages import BASE, Message, header, make, transforms
from tasnir_a2d2.export.shared import image_file

STATIC_TOPIC = "/tf_static"
# No field is named t, time or timestamp: SLAM systems would correct the motion a second time.
_FLOATS = "x", "y", "z", "intensity", "time_offset"
_POINT = np.dtype([*((name, "<f4") for name in _FLOATS), ("lidar", "u1")], align=True)
_DATATYPES = {"f": 7, "u": 2}
_UNKNOWN_LIDAR = 255


def mounts(rig: Rig, time_us: int) -> Message:
    frames = [frame for frame in rig.frames if frame != "vehicle"]
    matrices = {frame: rig.transform(target="vehicle", source=frame).matrix for frame in frames}
    return Message(time_us, STATIC_TOPIC, transforms(time_us, BASE, matrices))


def image(sample: Sample, time_us: int) -> list[Message]:
    camera, (ending, content) = sample.camera, image_file(sample)
    head, topic = header(time_us, f"optical/{camera.name}"), f"/camera/{camera.name}"
    kind, data = ending.replace("jpg", "jpeg"), np.frombuffer(content, np.uint8)
    compressed = make("sensor_msgs/CompressedImage", head, kind, data)
    return [
        Message(time_us, f"{topic}/camera_info", _camera_info(camera, head)),
        Message(time_us, f"{topic}/image/compressed", compressed),
    ]


def points(cloud: PointCloud, time_us: int, rig: Rig) -> Message:
    """A cloud in the vehicle frame. `lidar` counts the sensors' names in alphabetical order."""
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
        header(time_us, BASE),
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


def _camera_info(camera: Camera, head: Any) -> Any:
    return make(
        "sensor_msgs/CameraInfo",
        head,
        height=camera.height,
        width=camera.width,
        distortion_model="equidistant" if camera.model == "fisheye" else "plumb_bob",
        d=camera.distortion,
        k=camera.matrix.ravel(),
        r=np.eye(3).ravel(),
        p=np.column_stack([camera.undistorted_matrix, np.zeros(3)]).ravel(),
        binning_x=0,
        binning_y=0,
        roi=make("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False),
    )
