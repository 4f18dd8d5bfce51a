"""The lidar NPZ files, in the labelled frames' spelling and in the drives'."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from devkit.arrays import Array, Floats
from devkit.errors import DataError, reading
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import COLUMNS, PointCloud
from devkit.limits import MAX_POINTS
from devkit.npz import Npz
from devkit.storage import File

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
