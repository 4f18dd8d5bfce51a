"""Boxes and the road as KITTI's object benchmark describes them, in optical axes."""

import math

import numpy as np

from devkit.arrays import Floats
from devkit.geometry.box import Box
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import ROAD_Z
from devkit.geometry.transform import Transform
from devkit.images import Size
from tasnir_a2d2.export.kitti_files import OPTICAL_FROM_CAMERA, line

# VanSUV is no Van, since detectors leave KITTI's vans out of training. All others are Misc.
_TYPES = {
    "Car": "Car",
    "VanSUV": "Car",
    "Truck": "Truck",
    "UtilityVehicle": "Truck",
    "Pedestrian": "Pedestrian",
    "Cyclist": "Cyclist",
}
_NO_OBJECT = "DontCare -1 -1 -10 0.00 0.00 0.00 0.00 -1 -1 -1 -1000 -1000 -1000 -10\n"
_OCCLUSION_UNKNOWN = 3
_ROAD_RANGE = 40.0
_ROAD_BANDS = 0.5, 0.3, 0.2, 0.1, 0.1, 0.05, 0.05


def labels(boxes: list[Box], size: Size, a2d2_names: bool) -> str:
    """An empty file would crash OpenPCDet."""
    names = [
        "_".join(box.category.split()) if a2d2_names else _TYPES.get(box.category) for box in boxes
    ]
    rows = [_row(name or "Misc", box, size) for name, box in zip(names, boxes, strict=True)]
    return "".join(rows) or _NO_OBJECT


def _row(name: str, box: Box, size: Size) -> str:
    length, width, height = box.size
    x, y, z = OPTICAL_FROM_CAMERA @ box.center
    rotation_y = math.remainder(-box.yaw - math.pi / 2, math.tau)
    alpha = math.remainder(rotation_y - math.atan2(x, z), math.tau)
    box2d, truncated = _clipped(box.box2d, size)
    occluded = _OCCLUSION_UNKNOWN if box.occlusion is None else min(max(round(box.occlusion), 0), 3)
    numbers = alpha, *box2d, height, width, length, x, y + height / 2, z, rotation_y
    return f"{name} {truncated:.4f} {occluded} {' '.join(f'{n:.6f}' for n in numbers)}\n"


def _clipped(box2d: Floats | None, size: Size) -> tuple[Floats, float]:
    """The part in the image, and the share of the area outside it."""
    if box2d is None:
        return np.zeros(4), 1.0
    clipped = box2d.clip(0, np.tile(size, 2) - 1)
    inside, whole = (float(np.prod(b[2:] - b[:2])) for b in (clipped, box2d))
    return clipped, 1 - inside / whole if whole else 0.0


def road_plane(cloud: PointCloud, vehicle_from_camera: Transform) -> str:
    """Fitted to ever narrower bands of points, starting from where the wheels stand."""
    x, y, z = vehicle_from_camera.apply(cloud.xyz).T
    near = np.hypot(x, y) < _ROAD_RANGE
    terms, heights = np.column_stack([x, y, np.ones_like(x)])[near], z[near] - ROAD_Z
    fit = np.zeros(3)
    for band in _ROAD_BANDS:
        on_road = np.abs(terms @ fit - heights) < band
        a, b = terms[on_road], heights[on_road]
        # The diagonal holds the fit near the start where few points lie on the road.
        fit = np.linalg.solve(a.T @ a + np.diag([100.0, 100.0, 10.0]), a.T @ b)
    plane = np.array([-fit[0], -fit[1], 1, -fit[2] - ROAD_Z]) @ vehicle_from_camera.matrix
    optical = np.append(OPTICAL_FROM_CAMERA @ plane[:3], plane[3]) / np.linalg.norm(plane[:3])
    return f"# Plane\nWidth 4\nHeight 1\n{line(optical)}"
