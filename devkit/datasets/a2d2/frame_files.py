"""The JSON beside each camera image.

The lidar NPZ files, in the labelled frames' spelling and in the drives'.

The `label3D` files.

A2D2's files say some things twice. Reading uses one version; this compares the other with it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import cv2
import msgspec
import numpy as np

from devkit.arrays import Array, Floats
from devkit.core.source import Discrepancy
from devkit.errors import MAX_JSON_BYTES, MAX_POINTS, DataError, corrected, reading
from devkit.formats.npz import Npz
from devkit.formats.text import Finite, Vector, parse_json
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import COLUMNS, PointCloud
from devkit.storage import File


class FrameInfo(msgspec.Struct):
    cam_tstamp: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    cam_name: str | None = None
    lidar_ids: dict[int, str] = {}
    pcld_view: object = None
    """Only drives have it."""


def read_frame_info(file: File, camera: str) -> FrameInfo:
    with reading(file, "a camera JSON"):
        info = parse_json(file.read(MAX_JSON_BYTES), FrameInfo)
    if info.cam_name and info.cam_name.lower() != camera:
        raise DataError(file, f"is named after {camera}, but describes {info.cam_name}")
    return info


_LIDARS = 5


class NpzFields:
    """The arrays of an NPZ by their plain names, inflated only when asked for."""

    def __init__(self, file: File) -> None:
        self._file, self._npz = file, Npz(file, most_values=3 * MAX_POINTS)
        self._members = {
            n.removeprefix("pcloud_").removeprefix("attr."): n for n in self._npz.names
        }

    def has(self, *names: str) -> bool:
        return all(name in self._members for name in names)

    @property
    def has_two_clocks(self) -> bool:
        """Whether it is a drive's file, whose `timestamp` is not on the cameras' clock."""
        return self.has("rectime") or self.has("valid") or "pcloud_points" in self._npz.names

    def read(self, name: str) -> Array:
        if name not in self._members:
            raise DataError(self._file, f"lacks the key {name!r}; it has {[*self._members]}")
        return self._npz.read(self._members[name])

    def column(self, name: str, count: int) -> Array:
        if count == 0 and not self.has(name):
            return np.empty(0)
        if (values := self.read(name)).size != count:
            raise ValueError(f"it has {count} points, but {values.size} values of {name!r}")
        return values.reshape(count)


def read_cloud(
    file: File, camera_name: str, names: Mapping[int, str], camera: Callable[[], Camera]
) -> PointCloud:
    """The valid returns. `names` are the frame's `lidar_ids`."""
    with reading(file, "a lidar NPZ"):
        fields = NpzFields(file)
        xyz = _points(fields, camera)
        valid = fields.column("valid", len(xyz)) != 0 if fields.has("valid") else None
        keep = slice(None) if valid is None or valid.all() else np.flatnonzero(valid)

        def whole(name: str, dtype: type, limit: int) -> Array | None:
            if len(xyz) and not fields.has(name):
                return None
            values = fields.column(name, len(xyz))[keep]
            if len(values) and dtype is np.int64 and values.itemsize < 8:
                raise ValueError(
                    f"{name!r} was saved as {values.dtype}, which cannot hold microseconds since "
                    "1970. Save the original times as int64, or leave the key out"
                )
            if len(values) and not 0 <= values.min() <= values.max() <= limit:
                raise ValueError(f"{name!r} has values outside 0..{limit}")
            whole_numbers: Array = values.astype(dtype)
            if values.dtype.kind == "f" and (whole_numbers != values).any():
                raise ValueError(f"{name!r} has values that are not whole numbers")
            return whole_numbers

        lidar_clock = whole("timestamp", np.int64, 1 << 62)
        if fields.has_two_clocks:
            times = whole("rectime", np.int64, 1 << 62)
        else:
            times = None if lidar_clock is None else lidar_clock.copy()
        sensor_id = whole("lidar_id", np.uint8, 255)
        reflectance = whole("reflectance", np.uint8, 255)
        points = xyz.copy() if isinstance(keep, slice) else xyz.take(keep, axis=0)
        if not np.isfinite(points := points.astype(np.float64, copy=False)).all():
            raise ValueError("some points are NaN or infinite")
    count = _LIDARS if sensor_id is None else max(_LIDARS, int(sensor_id.max(initial=0)) + 1)
    sensors = tuple(names.get(number, f"unknown_{number}") for number in range(count))
    arrays: tuple[Any, ...] = points, reflectance, times, lidar_clock, sensor_id
    columns = dict(zip(COLUMNS, arrays, strict=True))
    missing = {name: str(file) for name, values in columns.items() if values is None}
    frame = f"camera/{camera_name}"
    return PointCloud(**columns, sensor_names=sensors, frame=frame, missing=missing)


def _points(fields: NpzFields, camera: Callable[[], Camera]) -> Floats:
    if not fields.has("points") and fields.has("row", "col", "depth"):
        uv = np.column_stack([fields.read("col"), fields.read("row")])
        return camera().undistorted().unproject(uv, fields.read("depth"))
    xyz = fields.read("points")
    if xyz.size and xyz.shape[1:] != (3,):
        raise ValueError(f"'points' has the shape {xyz.shape}, not (N, 3)")
    return xyz.reshape(-1, 3)


CATEGORIES = (
    "Animal", "Bicycle", "Bus", "Car", "CaravanTransporter", "Cyclist", "EmergencyVehicle",
    "MotorBiker", "Motorcycle", "Pedestrian", "Trailer", "Truck", "UtilityVehicle", "VanSUV",
)  # fmt: skip


class _BoxEntry(msgspec.Struct):
    center: Vector
    size: Vector
    axis: Vector
    rot_angle: Finite
    category: str = msgspec.field(name="class")
    occlusion: Finite | None = None
    truncation: Finite | None = None


_FILE: Any = dict[str, _BoxEntry] | tuple[()]  # a frame without boxes may hold an empty list


def read_boxes(file: File, frame: str) -> list[Box]:
    with reading(file, "3D boxes"):
        content = file.read(MAX_JSON_BYTES)
        entries: dict[str, _BoxEntry] = parse_json(content, _FILE) or {}
        return [_box(name, entries[name], frame) for name in box_order(entries)]


def box_order(names: Iterable[str]) -> list[str]:
    """box_10 follows box_9, in whichever order the file has them."""
    return sorted(names, key=lambda name: (len(name), name))


def _box(name: str, entry: _BoxEntry, frame: str) -> Box:
    axis, length = np.array(entry.axis), np.linalg.norm(entry.axis)
    if length == 0 and entry.rot_angle != 0:
        raise ValueError(f"{name} turns about an axis of no length")
    if min(entry.size) < 0:
        raise ValueError(f"{name} has a negative size")
    # The axis often points down, so the angle alone is not the yaw.
    rotation = np.array(cv2.Rodrigues(axis / (length or 1) * entry.rot_angle)[0], np.float64)
    center, size = np.array(entry.center), np.array(entry.size)
    category = corrected("box class", entry.category, CATEGORIES)
    return Box(category, center, size, rotation, frame, None, entry.occlusion, entry.truncation)


_PIXELS, _METRES = 1.0, 0.02
_NEAREST_CORNER = 1.0  # what 2d_bbox holds for a box that reaches past the camera is not known


class _Repeats(msgspec.Struct):
    corners: list[Vector] | None = msgspec.field(name="3d_points", default=None)
    rectangle: tuple[Finite, Finite, Finite, Finite] | None = msgspec.field(
        name="2d_bbox", default=None
    )


_BOX_FILE: Any = dict[str, _Repeats] | tuple[()]


def audit_cloud(file: File, cloud: PointCloud, camera: Camera | None) -> Iterator[Discrepancy]:
    """The stored `row` and `col` against the points, projected by the undistorted `camera`."""
    if camera is None or not len(cloud):
        return
    with reading(file, "a lidar NPZ"):
        fields = NpzFields(file)
        if not fields.has("row", "col"):
            return
        valid = fields.read("valid").ravel() != 0 if fields.has("valid") else slice(None)
        count = len(cloud) if isinstance(valid, slice) else len(valid)
        stored = np.column_stack([fields.column(name, count) for name in ("col", "row")])[valid]
    errors = np.abs(camera.project(cloud).uv - stored).max(axis=1)
    if len(wrong := errors[~(errors <= _PIXELS)]):
        typical = np.median(np.where(np.isnan(wrong), np.inf, wrong))
        where = f"{typical:,.1f} px from" if np.isfinite(typical) else "nowhere near"
        yield Discrepancy(
            "calibration",
            f"{file}: {len(wrong):,} of {len(cloud):,} points project {where} their stored row "
            "and col. The calibration is not this recording's, or the points were changed",
        )


def audit_boxes(file: File, boxes: Sequence[Box], camera: Camera | None) -> Iterator[Discrepancy]:
    """The stored `3d_points` and `2d_bbox` against centre, size and rotation."""
    with reading(file, "3D boxes"):
        entries: dict[str, _Repeats] = parse_json(file.read(MAX_JSON_BYTES), _BOX_FILE) or {}
        for name, box in zip(box_order(entries), boxes, strict=True):
            if cause := _disagreement(entries[name], box, camera):
                yield Discrepancy("box", f"{file}: {name} ({box.category}) {cause}")


def _disagreement(stored: _Repeats, box: Box, camera: Camera | None) -> str | None:
    corners = box.corners
    if stored.corners is not None:
        if len(stored.corners) != len(corners):
            return f"has {len(stored.corners)} 3d_points, not 8"
        if (metres := _distance(np.array(stored.corners), corners)) > _METRES:
            return f"has 3d_points {metres:.2f} m from where its center, size and angle put them"
    if stored.rectangle and camera and corners[:, 0].min() >= _NEAREST_CORNER:
        uv = camera.project(corners).uv
        # Only the part inside the image counts, so a clipped rectangle agrees too.
        projected = np.clip([uv.min(axis=0), uv.max(axis=0)], 0, camera.size)
        given = np.clip(np.reshape(stored.rectangle, (2, 2)), 0, camera.size)
        # Sizes are rounded to centimetres, which is many pixels for a near box.
        allowed = _PIXELS + _METRES * camera.matrix[0, 0] / corners[:, 0].min()
        if (pixels := np.abs(projected - given).max()) > allowed:
            return f"has a 2d_bbox {pixels:,.1f} px from its projected corners"
    return None


def _distance(first: Floats, second: Floats) -> float:
    """How far a corner can be from the other set's nearest. Their order does not matter."""
    distances = np.linalg.norm(first[:, None] - second, axis=2)
    return float(max(distances.min(axis=0).max(), distances.min(axis=1).max()))
