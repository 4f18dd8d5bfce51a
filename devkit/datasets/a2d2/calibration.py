"""Reading and writing `cams_lidars.json`, the calibration of A2D2's cameras and lidars.

A2D2 stores points and boxes in the camera frames of the published calibration. A refined file
therefore embeds that calibration under the key `original`, so that they can be corrected.
"""

import copy
import json
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np

from devkit.arrays import Floats
from devkit.errors import (
    MAX_JSON_BYTES,
    MAX_PIXELS,
    MAX_SIDE,
    DataError,
    MissingError,
    reading,
    require_within,
)
from devkit.formats.text import Finite, Vector, parse_json
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera, Model
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform
from devkit.storage import File

_FORMAT_VERSION = 1
_MODELS: dict[str, Model] = {"telecam": "telecam", "wide-angle": "telecam", "fisheye": "fisheye"}
_Side = Annotated[int, msgspec.Meta(gt=0, le=MAX_SIDE)]


class _SensorView(msgspec.Struct):
    """A sensor's mounting pose in the vehicle frame, which A2D2 calls its view."""

    origin: Vector
    x_axis: Vector = msgspec.field(name="x-axis")
    y_axis: Vector = msgspec.field(name="y-axis")


class _LidarSettings(msgspec.Struct):
    """The entry of one lidar."""

    view: _SensorView


class _CameraSettings(msgspec.Struct):
    """The entry of one camera."""

    lens: str = msgspec.field(name="Lens")
    raw_matrix: tuple[Vector, Vector, Vector] = msgspec.field(name="CamMatrixOriginal")
    undistorted_matrix: tuple[Vector, Vector, Vector] = msgspec.field(name="CamMatrix")
    distortion: list[Finite | list[Finite]] = msgspec.field(name="Distortion")
    resolution: tuple[_Side, _Side] = msgspec.field(name="Resolution")
    view: _SensorView | None = None
    """The mounting pose. A file from `a2d2 calibrate intrinsics` may lack it."""


class _Sensors(msgspec.Struct):
    """The entries by sensor name. Each is converted alone, so that an error names its sensor."""

    cameras: dict[str, object]
    lidars: dict[str, object]


class _OriginalSensors(_Sensors):
    """The original calibration that a refined file embeds."""

    version: int


@dataclass(frozen=True)
class Calibration:
    """The content of a calibration file, either as published or refined."""

    rig: Rig
    original: Rig
    """The rig that the stored points and boxes were made with. A refined file embeds it."""
    content: dict[str, Any] = field(compare=False, repr=False)
    """The whole JSON object, so that a refined file can keep the keys that are not read."""

    @property
    def is_refined(self) -> bool:
        """Whether the file embeds an original calibration that it refines."""
        return self.original is not self.rig

    @property
    def moves_lidars(self) -> bool:
        """Whether the refinement changed the mounting pose of any lidar."""
        frames = (f"lidar/{name}" for name in self.rig.lidars)
        return any(self.rig.mounts[frame] != self.original.mounts[frame] for frame in frames)

    def correct_cloud(self, cloud: PointCloud, file: File) -> PointCloud:
        """Move the points of a lidar file to where the refined mounting poses put them."""
        if not self.moves_lidars:
            return cloud.transformed(self._correction(cloud.frame, "vehicle"))
        cloud.require("sensor_id", purpose="a calibration with refined lidars")
        xyz = np.empty_like(cloud.xyz)
        for number in np.flatnonzero(np.bincount(cloud.sensor_id)):
            if (name := cloud.sensor_names[number]) not in self.rig.lidars:
                raise MissingError(
                    f"{file}: the calibration has refined lidars, but no camera JSON tells which "
                    f"of them measured the points of {name}. Add the JSON, or use the original "
                    "calibration."
                )
            own = np.flatnonzero(cloud.sensor_id == number)
            xyz[own] = self._correction(cloud.frame, f"lidar/{name}").apply(cloud.xyz[own])
        return cloud.replaced(xyz=xyz)

    def correct_boxes(self, boxes: list[Box]) -> list[Box]:
        """Move stored boxes into the refined camera frame, so that they stay fixed in `vehicle`."""
        return [box.transformed(self._correction(box.frame, "vehicle")) for box in boxes]

    def _correction(self, camera: str, fixed_in: str) -> Transform:
        """Return the transform from the original into the refined camera frame, via `fixed_in`."""
        out = self.original.transform(target=fixed_in, source=camera)
        return self.rig.transform(target=camera, source=fixed_in) @ out


def read_calibration(file: File) -> Calibration:
    """Read a `cams_lidars.json`, or raise `DataError` if it is invalid."""
    with reading(file, "a calibration"):
        content = parse_json(file.read(MAX_JSON_BYTES), dict[str, Any])
        rig = _parse_rig(file, msgspec.convert(content, _Sensors))
        if "original" not in content:
            return Calibration(rig, rig, content)
        embedded = msgspec.convert(content["original"], _OriginalSensors, strict=False)
        if embedded.version > _FORMAT_VERSION:
            raise DataError(file, "is from a later release of tasnir-a2d2. Upgrade to read it")
        if (original := _parse_rig(file, embedded)).frames != rig.frames:
            raise ValueError("its sensors are not the same as those under 'original'")
    return Calibration(rig, original, content)


def lens_model(name: str) -> Model | None:
    """Return the camera model for a `Lens` value such as `Fisheye`, or None if it is unknown."""
    return _MODELS.get(name.strip().lower())


def _parse_rig(file: File, content: _Sensors) -> Rig:
    cameras, mounts = {}, {}
    for name, entry in sorted(content.cameras.items()):
        with reading(file, f"a calibration, at the camera {name}"):
            camera = msgspec.convert(entry, _CameraSettings, strict=False)
            if camera.view is None:
                raise ValueError(
                    "it has no view, which says where it is on the vehicle. Give `a2d2 calibrate "
                    "intrinsics` the data's own cams_lidars.json as --calibration, or add the view"
                )
            require_within(file, camera.resolution[0] * camera.resolution[1], MAX_PIXELS, "pixels")
            cameras[name] = _parse_camera(name, camera)
            mounts[f"camera/{name}"] = _parse_mount(camera.view, f"camera/{name}")
    for name, entry in sorted(content.lidars.items()):
        with reading(file, f"a calibration, at the lidar {name}"):
            view = msgspec.convert(entry, _LidarSettings, strict=False).view
            mounts[f"lidar/{name}"] = _parse_mount(view, f"lidar/{name}")
    return Rig(cameras, mounts)


def _parse_mount(view: _SensorView, frame: str) -> Transform:
    """Return `vehicle_from_sensor`, with the file's rounded axes made exactly orthonormal."""
    x, y = np.array(view.x_axis), np.array(view.y_axis)
    if not np.allclose([x @ x, y @ y, x @ y], [1, 1, 0], atol=0.02):
        raise ValueError("its x-axis and y-axis must be unit vectors at a right angle")
    x /= np.linalg.norm(x)
    y -= (x @ y) * x
    y /= np.linalg.norm(y)
    rotation = np.column_stack([x, y, np.cross(x, y)])
    return Transform.from_parts(rotation, view.origin, target="vehicle", source=frame)


def _parse_camera(name: str, entry: _CameraSettings) -> Camera:
    if (model := lens_model(entry.lens)) is None:
        raise ValueError(f"its Lens is {entry.lens!r}, not Telecam or Fisheye")
    given, count = np.ravel(np.array(entry.distortion)), 5 if model == "telecam" else 4
    if len(given) < 4 or given[count:].any():
        raise ValueError(f"a {entry.lens} has {count} Distortion values, not {len(given)}")
    distortion = np.append(given, 0)[:count]
    raw = _parse_intrinsics(entry.raw_matrix, "CamMatrixOriginal")
    undistorted = _parse_intrinsics(entry.undistorted_matrix, "CamMatrix")
    return Camera(name, model, *entry.resolution, raw, distortion, undistorted)


def _parse_intrinsics(rows: tuple[Vector, Vector, Vector], key: str) -> Floats:
    (fx, skew, _), (below, fy, _), last = rows
    if not (fx > 0 and fy > 0 and skew == below == 0 and last == (0, 0, 1)):
        raise ValueError(f"its {key} is not [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx, fy > 0")
    return np.array(rows)


def encode_calibration(rig: Rig, base: Calibration | None) -> str:
    """Format a rig as the text of a `cams_lidars.json`.

    Args:
        rig: The cameras and mounting poses to write.
        base: The calibration that the rig refines, if there is one.

    Returns:
        The JSON of `base` with the changed entries replaced. The key `original` holds the
        calibration from before the first refinement.
    """
    content = copy.deepcopy(base.content) if base else {"cameras": {}, "lidars": {}}
    if base:
        sensors = {group: base.content[group] for group in ("cameras", "lidars")}
        content.setdefault("original", {"version": _FORMAT_VERSION, **sensors})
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


def _lens_entry(camera: Camera) -> dict[str, Any]:
    return {
        "Lens": camera.model.title(),
        "CamMatrix": camera.undistorted_matrix.tolist(),
        "CamMatrixOriginal": camera.matrix.tolist(),
        "Distortion": [camera.distortion.tolist()],
        "Resolution": list(camera.size),
    }
