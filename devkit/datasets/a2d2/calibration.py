"""`cams_lidars.json`.

Refined calibrations: writing one, and moving what was stored under the original.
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

FORMAT_VERSION = 1
_MODELS: dict[str, Model] = {"telecam": "telecam", "wide-angle": "telecam", "fisheye": "fisheye"}
_Side = Annotated[int, msgspec.Meta(gt=0, le=MAX_SIDE)]


class SensorView(msgspec.Struct):
    origin: Vector
    x_axis: Vector = msgspec.field(name="x-axis")
    y_axis: Vector = msgspec.field(name="y-axis")


class _LidarSettings(msgspec.Struct):
    view: SensorView


class _CameraSettings(msgspec.Struct):
    lens: str = msgspec.field(name="Lens")
    raw_matrix: tuple[Vector, Vector, Vector] = msgspec.field(name="CamMatrixOriginal")
    undistorted_matrix: tuple[Vector, Vector, Vector] = msgspec.field(name="CamMatrix")
    distortion: list[Finite | list[Finite]] = msgspec.field(name="Distortion")
    resolution: tuple[_Side, _Side] = msgspec.field(name="Resolution")
    view: SensorView | None = None
    """A lens that was calibrated alone has none."""


class _Sensors(msgspec.Struct):
    cameras: dict[str, object]
    lidars: dict[str, object]


class _Original(_Sensors):
    version: int


@dataclass(frozen=True)
class Calibration:
    rig: Rig
    original: Rig
    """What the stored points and boxes were made with. A refined file embeds it."""
    content: dict[str, Any] = field(compare=False, repr=False)

    @property
    def is_refined(self) -> bool:
        return self.original is not self.rig


def read_calibration(file: File) -> Calibration:
    with reading(file, "a calibration"):
        content = parse_json(file.read(MAX_JSON_BYTES), dict[str, Any])
        rig = _rig(file, msgspec.convert(content, _Sensors))
        if "original" not in content:
            return Calibration(rig, rig, content)
        embedded = msgspec.convert(content["original"], _Original, strict=False)
        if embedded.version > FORMAT_VERSION:
            raise DataError(file, "is from a later release of tasnir-a2d2. Upgrade to read it")
        if (original := _rig(file, embedded)).frames != rig.frames:
            raise ValueError("its sensors are not the same as those under 'original'")
    return Calibration(rig, original, content)


def read_rig(file: File) -> Rig:
    return read_calibration(file).rig


def _rig(file: File, content: _Sensors) -> Rig:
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
            cameras[name] = _camera(name, camera)
            mounts[f"camera/{name}"] = mount(camera.view, f"camera/{name}")
    for name, entry in sorted(content.lidars.items()):
        with reading(file, f"a calibration, at the lidar {name}"):
            view = msgspec.convert(entry, _LidarSettings, strict=False).view
            mounts[f"lidar/{name}"] = mount(view, f"lidar/{name}")
    return Rig(cameras, mounts)


def mount(view: SensorView, frame: str) -> Transform:
    """`vehicle_from_sensor`. Axes that were rounded are made exactly orthonormal again."""
    x, y = np.array(view.x_axis), np.array(view.y_axis)
    if not np.allclose([x @ x, y @ y, x @ y], [1, 1, 0], atol=0.02):
        raise ValueError("its x-axis and y-axis must be unit vectors at a right angle")
    x /= np.linalg.norm(x)
    y -= (x @ y) * x
    y /= np.linalg.norm(y)
    rotation = np.column_stack([x, y, np.cross(x, y)])
    return Transform.from_parts(rotation, view.origin, target="vehicle", source=frame)


def lens_model(name: str) -> Model | None:
    return _MODELS.get(name.strip().lower())


def _camera(name: str, entry: _CameraSettings) -> Camera:
    if (model := lens_model(entry.lens)) is None:
        raise ValueError(f"its Lens is {entry.lens!r}, not Telecam or Fisheye")
    given, count = np.ravel(np.array(entry.distortion)), 5 if model == "telecam" else 4
    if len(given) < 4 or given[count:].any():
        raise ValueError(f"a {entry.lens} has {count} Distortion values, not {len(given)}")
    distortion = np.append(given, 0)[:count]
    raw = _intrinsics(entry.raw_matrix, "CamMatrixOriginal")
    undistorted = _intrinsics(entry.undistorted_matrix, "CamMatrix")
    return Camera(name, model, *entry.resolution, raw, distortion, undistorted)


def _intrinsics(rows: tuple[Vector, Vector, Vector], key: str) -> Floats:
    (fx, skew, _), (below, fy, _), last = rows
    if not (fx > 0 and fy > 0 and skew == below == 0 and last == (0, 0, 1)):
        raise ValueError(f"its {key} is not [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx, fy > 0")
    return np.array(rows)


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
