"""The readers of a frame's camera JSON, lidar NPZ and `label3D` file.

These files hold some values twice, such as a point and its pixel position. The `read_` functions
use one of the two, and the `audit_` functions compare the other with it for `a2d2 check`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypeVar

import cv2
import msgspec
import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.core.source import Discrepancy
from devkit.datasets.a2d2.index import CATEGORIES
from devkit.errors import MAX_JSON_BYTES, MAX_POINTS, DataError, corrected, reading
from devkit.formats.npz import Npz
from devkit.formats.text import Finite, Vector, parse_json
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import COLUMNS, PointCloud
from devkit.storage import File

T = TypeVar("T")
_Rectangle = tuple[Finite, Finite, Finite, Finite]
_LIDAR_COUNT = 5
_MAX_TIME = 1 << 62
_PIXEL_TOLERANCE, _METRE_TOLERANCE = 1.0, 0.02
# It is not known what `2d_bbox` holds for a box that reaches behind the camera.
_MIN_CORNER_DEPTH = 1.0


class FrameInfo(msgspec.Struct):
    """The metadata in the JSON file beside a camera image."""

    cam_tstamp: Annotated[int, msgspec.Meta(ge=0, lt=_MAX_TIME)]
    """The time of the image in microseconds."""
    cam_name: str | None = None
    lidar_ids: dict[int, str] = {}
    """The name of the lidar for each `lidar_id`, which changes from scene to scene."""
    pcld_view: object = None
    """Only the frames of drives have this key."""


def read_frame_info(file: File, camera: str) -> FrameInfo:
    """Read a camera JSON, and check that it describes the camera with this name."""
    with reading(file, "a camera JSON"):
        info = parse_json(file.read(MAX_JSON_BYTES), FrameInfo)
    if info.cam_name and info.cam_name.lower() != camera:
        raise DataError(file, f"is named after {camera}, but describes {info.cam_name}")
    return info


class _LidarFile:
    """The arrays of a lidar NPZ, by their names without the prefixes that drives use."""

    def __init__(self, file: File) -> None:
        self._file, self._npz = file, Npz(file, max_values=3 * MAX_POINTS)
        self._members = {
            n.removeprefix("pcloud_").removeprefix("attr."): n for n in self._npz.names
        }

    def has(self, *names: str) -> bool:
        return all(name in self._members for name in names)

    @property
    def has_two_clocks(self) -> bool:
        """Whether this is a drive's file, whose `timestamp` is not on the cameras' clock."""
        return self.has("rectime") or self.has("valid") or "pcloud_points" in self._npz.names

    def read(self, name: str) -> Array:
        if name not in self._members:
            raise DataError(self._file, f"lacks the key {name!r}; it has {[*self._members]}")
        return self._npz.read(self._members[name])

    def column(self, name: str, count: int) -> Array:
        """Read an array that must have one value for each of `count` points."""
        if count == 0 and not self.has(name):
            return np.empty(0)
        if (values := self.read(name)).size != count:
            raise ValueError(f"it has {count} points, but {values.size} values of {name!r}")
        return values.reshape(count)

    def integers(self, name: str, dtype: type, count: int, keep: slice | Ints) -> Array | None:
        """Read the `keep` rows of a column as uint8 or int64, or return None if it is absent."""
        if count and not self.has(name):
            return None
        values, limit = self.column(name, count)[keep], _MAX_TIME if dtype is np.int64 else 255
        if len(values) and dtype is np.int64 and values.itemsize < 8:
            raise ValueError(
                f"{name!r} was saved as {values.dtype}, which cannot hold microseconds since "
                "1970. Save the original times as int64, or leave the key out"
            )
        if len(values) and not 0 <= values.min() <= values.max() <= limit:
            raise ValueError(f"{name!r} has values outside 0..{limit}")
        converted: Array = values.astype(dtype)
        if values.dtype.kind == "f" and (converted != values).any():
            raise ValueError(f"{name!r} has values that are not whole numbers")
        return converted


def read_cloud(
    file: File, camera_name: str, names: Mapping[int, str], camera: Callable[[], Camera]
) -> PointCloud:
    """Read the valid points of a lidar NPZ, from a labelled scene or from a drive.

    Args:
        file: The NPZ file.
        camera_name: The name of the frame's camera.
        names: The name of the lidar for each `lidar_id`, from the camera JSON.
        camera: A function that returns the camera. It is called only if the file lacks `points`.

    Returns:
        The points, in metres in `camera/<name>`.

    Raises:
        DataError: The file is damaged, or its arrays have wrong shapes or values.
    """
    with reading(file, "a lidar NPZ"):
        fields = _LidarFile(file)
        xyz = _read_points(fields, camera)
        valid = fields.column("valid", len(xyz)) != 0 if fields.has("valid") else None
        keep = slice(None) if valid is None or valid.all() else np.flatnonzero(valid)
        integers = partial(fields.integers, count=len(xyz), keep=keep)
        times = lidar_clock = integers("timestamp", np.int64)
        if fields.has_two_clocks:
            times = integers("rectime", np.int64)
        elif times is not None:
            times = times.copy()
        sensor_id, reflectance = integers("lidar_id", np.uint8), integers("reflectance", np.uint8)
        points = xyz.copy() if isinstance(keep, slice) else xyz.take(keep, axis=0)
    if not np.isfinite(points := points.astype(np.float64, copy=False)).all():
        raise DataError(file, "has points that are NaN or infinite")
    highest_id = 0 if sensor_id is None else int(sensor_id.max(initial=0))
    sensors = tuple(names.get(n, f"unknown_{n}") for n in range(max(_LIDAR_COUNT, highest_id + 1)))
    arrays: tuple[Any, ...] = points, reflectance, times, lidar_clock, sensor_id
    columns = dict(zip(COLUMNS, arrays, strict=True))
    missing = {name: str(file) for name, values in columns.items() if values is None}
    frame = f"camera/{camera_name}"
    return PointCloud(**columns, sensor_names=sensors, frame=frame, missing=missing)


def _read_points(fields: _LidarFile, camera: Callable[[], Camera]) -> Floats:
    """Read the (N, 3) points, or compute them from `row`, `col` and `depth` if needed."""
    if not fields.has("points") and fields.has("row", "col", "depth"):
        uv = np.column_stack([fields.read("col"), fields.read("row")])
        return camera().undistorted().unproject(uv, fields.read("depth"))
    xyz = fields.read("points")
    if xyz.size and xyz.shape[1:] != (3,):
        raise ValueError(f"'points' has the shape {xyz.shape}, not (N, 3)")
    return xyz.reshape(-1, 3)


def audit_cloud(file: File, cloud: PointCloud, camera: Camera) -> Iterator[Discrepancy]:
    """Compare the stored `row` and `col` with the points as the undistorted camera sees them."""
    with reading(file, "a lidar NPZ"):
        fields = _LidarFile(file)
        if not fields.has("row", "col"):
            return
        valid = fields.read("valid").ravel() != 0 if fields.has("valid") else slice(None)
        count = len(cloud) if isinstance(valid, slice) else len(valid)
        stored = np.column_stack([fields.column(name, count) for name in ("col", "row")])[valid]
    errors = np.abs(camera.project(cloud).uv - stored).max(axis=1)
    if len(wrong := errors[~(errors <= _PIXEL_TOLERANCE)]):
        typical = np.median(np.where(np.isnan(wrong), np.inf, wrong))
        where = f"{typical:,.1f} px from" if np.isfinite(typical) else "nowhere near"
        yield Discrepancy(
            "calibration",
            f"{file}: {len(wrong):,} of {len(cloud):,} points project {where} their stored row "
            "and col. Either the calibration belongs to other data, or the points were changed",
        )


class _BoxEntry(msgspec.Struct):
    """The fields that define a box in a `label3D` file."""

    center: Vector
    size: Vector
    axis: Vector
    rot_angle: Finite
    category: str = msgspec.field(name="class")
    occlusion: Finite | None = None
    truncation: Finite | None = None


class _RedundantBoxFields(msgspec.Struct):
    """The fields of a box that follow from its centre, size and rotation."""

    corners: list[Vector] | None = msgspec.field(name="3d_points", default=None)
    rectangle: _Rectangle | None = msgspec.field(name="2d_bbox", default=None)


def read_boxes(file: File, frame: str) -> list[Box]:
    """Read the 3D boxes of a `label3D` file, which are in the coordinate frame `frame`."""
    with reading(file, "3D boxes"):
        return [_parse_box(name, entry, frame) for name, entry in _box_entries(file, _BoxEntry)]


def _box_entries(file: File, kind: type[T]) -> list[tuple[str, T]]:
    """Read the named entries of a `label3D` file, sorted so that box_10 follows box_9."""
    # A frame without boxes may hold an empty list.
    layout: Any = dict[str, kind] | tuple[()]  # type: ignore[valid-type]
    entries: dict[str, T] = parse_json(file.read(MAX_JSON_BYTES), layout) or {}
    return sorted(entries.items(), key=lambda item: (len(item[0]), item[0]))


def _parse_box(name: str, entry: _BoxEntry, frame: str) -> Box:
    axis, length = np.array(entry.axis), np.linalg.norm(entry.axis)
    if length == 0 and entry.rot_angle != 0:
        raise ValueError(f"{name} has a rotation axis of length zero")
    if min(entry.size) < 0:
        raise ValueError(f"{name} has a negative size")
    # The axis often points down, so the angle alone is not the yaw.
    rotation = np.array(cv2.Rodrigues(axis / (length or 1) * entry.rot_angle)[0], np.float64)
    center, size = np.array(entry.center), np.array(entry.size)
    category = corrected("box class", entry.category, CATEGORIES)
    return Box(category, center, size, rotation, frame, None, entry.occlusion, entry.truncation)


def audit_boxes(file: File, boxes: Sequence[Box], camera: Camera | None) -> Iterator[Discrepancy]:
    """Compare the stored `3d_points` and `2d_bbox` with each box's centre, size and rotation."""
    with reading(file, "3D boxes"):
        for (name, entry), box in zip(_box_entries(file, _RedundantBoxFields), boxes, strict=True):
            if cause := _disagreement(entry, box, camera):
                yield Discrepancy("box", f"{file}: {name} ({box.category}) {cause}")


def _disagreement(stored: _RedundantBoxFields, box: Box, camera: Camera | None) -> str | None:
    """Describe how the redundant fields contradict a box, or return None if they agree."""
    corners = box.corners
    if stored.corners is not None:
        if len(stored.corners) != len(corners):
            return f"has {len(stored.corners)} 3d_points, not 8"
        if (metres := _hausdorff_distance(np.array(stored.corners), corners)) > _METRE_TOLERANCE:
            return f"has 3d_points {metres:.2f} m from where its center, size and angle put them"
    if stored.rectangle and camera and corners[:, 0].min() >= _MIN_CORNER_DEPTH:
        uv = camera.project(corners).uv
        # Only the part inside the image counts, so a clipped rectangle agrees too.
        projected = np.clip([uv.min(axis=0), uv.max(axis=0)], 0, camera.size)
        given = np.clip(np.reshape(stored.rectangle, (2, 2)), 0, camera.size)
        # Sizes are rounded to centimetres, which is many pixels for a near box.
        allowed = _PIXEL_TOLERANCE + _METRE_TOLERANCE * camera.matrix[0, 0] / corners[:, 0].min()
        if (pixels := np.abs(projected - given).max()) > allowed:
            return f"has a 2d_bbox {pixels:,.1f} px from its projected corners"
    return None


def _hausdorff_distance(first: Floats, second: Floats) -> float:
    """Return the largest distance from a point of either set to the nearest of the other."""
    distances = np.linalg.norm(first[:, None] - second, axis=2)
    return float(max(distances.min(axis=0).max(), distances.min(axis=1).max()))
