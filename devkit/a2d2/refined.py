"""Refined calibrations: writing one, and moving what was stored under the original."""

import copy
import json
from typing import Any

import numpy as np

from devkit.a2d2.calibration import FORMAT_VERSION, Calibration
from devkit.errors import MissingError
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform


def encode_calibration(rig: Rig, base: Calibration | None) -> str:
    """`cams_lidars.json` for a rig: the `base` file with what changed, and its first original."""
    content = copy.deepcopy(base.content) if base else {"cameras": {}, "lidars": {}}
    if base:
        sensors = {group: base.content[group] for group in ("cameras", "lidars")}
        content.setdefault("original", {"version": FORMAT_VERSION, **sensors})
    for frame, mount in rig.mounts.items():
        group, name = frame.split("/", 1)
        if not base or mount != base.rig.mounts[frame]:
            x_axis, y_axis, _, origin = mount.matrix[:3].T.tolist()
            view = {"origin": origin, "x-axis": x_axis, "y-axis": y_axis}
            content[f"{group}s"].setdefault(name, {})["view"] = view
    for name, camera in rig.cameras.items():
        if not base or camera != base.rig.cameras[name]:
            content["cameras"].setdefault(name, {}).update(_lens_entry(camera))
    return json.dumps(content, indent=2) + "\n"


def moves_lidars(calibration: Calibration) -> bool:
    new, old = calibration.rig, calibration.original
    return any(new.mounts[f"lidar/{name}"] != old.mounts[f"lidar/{name}"] for name in new.lidars)


def moved_cloud(calibration: Calibration, cloud: PointCloud, file: object) -> PointCloud:
    """A stored cloud as it would be, had it been made with the refined views."""
    if not moves_lidars(calibration):
        return cloud.transformed(_correction(calibration, cloud.frame, "vehicle"))
    cloud.require("sensor_id", purpose="a calibration with refined lidars")
    xyz = np.empty_like(cloud.xyz)
    for number in np.flatnonzero(np.bincount(cloud.sensor_id)):
        if (name := cloud.sensor_names[number]) not in calibration.rig.lidars:
            raise MissingError(
                f"{file}: the calibration has refined lidars, but no camera JSON tells which of "
                f"them made the returns of {name}. Add the JSON, or use the original calibration."
            )
        own = np.flatnonzero(cloud.sensor_id == number)
        xyz[own] = _correction(calibration, cloud.frame, f"lidar/{name}").apply(cloud.xyz[own])
    return cloud.replaced(xyz=xyz)


def moved_boxes(calibration: Calibration, boxes: list[Box]) -> list[Box]:
    """Boxes keep their place in the vehicle frame."""
    return [box.transformed(_correction(calibration, box.frame, "vehicle")) for box in boxes]


def _correction(calibration: Calibration, camera: str, fixed_in: str) -> Transform:
    """Out of the camera by the original views, and back into it by the refined ones."""
    out = calibration.original.transform(target=fixed_in, source=camera)
    return calibration.rig.transform(target=camera, source=fixed_in) @ out


def _lens_entry(camera: Camera) -> dict[str, Any]:
    return {
        "Lens": camera.model.title(),
        "CamMatrix": camera.undistorted_matrix.tolist(),
        "CamMatrixOriginal": camera.matrix.tolist(),
        "Distortion": [camera.distortion.tolist()],
        "Resolution": list(camera.size),
    }
