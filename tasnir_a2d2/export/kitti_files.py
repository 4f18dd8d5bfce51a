"""The files that KITTI's object and odometry layouts share. The lidar frame is the camera's."""

import numpy as np
from numpy.typing import ArrayLike

from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import CAMERA_FROM_OPTICAL

OPTICAL_FROM_CAMERA = CAMERA_FROM_OPTICAL.T
LIDAR_TO_CAMERA = np.column_stack([OPTICAL_FROM_CAMERA, np.zeros(3)])
UNDISTORTED = "Images are undistorted, since the format knows only pinhole cameras."
BARE_POINTS = "Points lose their time and sensor, and are float32."


def scan(cloud: PointCloud) -> bytes:
    cloud.require("reflectance", purpose="KITTI's scan format")
    return np.column_stack([cloud.xyz, cloud.reflectance / 255]).astype("<f4").tobytes()


def calibration(camera: Camera, **transforms: ArrayLike) -> str:
    """Some readers go by line number, so the order counts. All four cameras are the one."""
    projection = np.column_stack([camera.matrix, np.zeros(3)])
    matrices = {f"P{number}": projection for number in range(4)} | transforms
    return "".join(f"{name}: {line(matrix)}" for name, matrix in matrices.items())


def line(numbers: ArrayLike) -> str:
    return " ".join(f"{number:.12e}" for number in np.ravel(numbers)) + "\n"
