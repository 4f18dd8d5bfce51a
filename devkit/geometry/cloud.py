"""Lidar returns in a named frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from devkit.arrays import Array, Floats, Ints, UInt8s
from devkit.errors import DataError, RequestError
from devkit.geometry.transform import Transform, require_frame

T = TypeVar("T")
COLUMNS = ("xyz", "reflectance", "timestamp_us", "lidar_clock_us", "sensor_id")
_DESCRIPTIONS = {
    "reflectance": "reflectance",
    "timestamp_us": "times on the cameras' clock ('timestamp', or 'rectime' in a drive)",
    "lidar_clock_us": "times on the lidars' clock ('timestamp')",
    "sensor_id": "sensors ('lidar_id')",
}


class _Column(Generic[T]):
    """An optional attribute of `PointCloud`, which raises a clear error if it was not given."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, cloud: "PointCloud | None", owner: type) -> T:
        if cloud is None:  # the dataclass asks for the default
            return cast(T, None)
        if (values := vars(cloud)[self._name]) is None:
            cloud.require(self._name)
        return cast(T, values)

    def __set__(self, cloud: "PointCloud", values: T | None) -> None:
        vars(cloud)[self._name] = values


@dataclass(frozen=True, eq=False, repr=False)
class PointCloud:
    """Lidar returns in a named coordinate frame. Only `xyz` and `frame` are required.

    Using reflectance or times that the cloud lacks raises a `DataError`, which names the file if
    there is one. Without sensors, each point's `sensor` is `unknown`. `missing` lists both cases.
    """

    xyz: Floats
    """(N, 3) metres in `frame`."""
    reflectance: _Column[UInt8s] = _Column()
    """(N,) values in 0..255."""
    timestamp_us: _Column[Ints] = _Column()
    """(N,) the time of each return in microseconds, on the clock of the cameras and the bus."""
    lidar_clock_us: _Column[Ints] = _Column()
    """(N,) the same on the lidars' own clock, if they have one, and otherwise `timestamp_us`."""
    sensor_id: _Column[UInt8s] = _Column()
    """(N,) indices into `sensor_names`. Their order differs between files, so compare names."""
    sensor_names: tuple[str, ...] = ()
    """The lidars' names, as in the rig's `lidar/<name>`. A single name needs no `sensor_id`."""
    frame: str = ""
    """The coordinate frame, such as `vehicle` or `camera/front_center`."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """The attributes that were not given, each with the file that lacks them."""

    def __post_init__(self) -> None:
        if not self.frame:
            raise RequestError("A point cloud needs its coordinate frame, such as frame='vehicle'.")
        values = vars(self)
        if values["lidar_clock_us"] is None and "lidar_clock_us" not in self.missing:
            values["lidar_clock_us"] = values["timestamp_us"]
        has_one_sensor = len(self.sensor_names) == 1 and "sensor_id" not in self.missing
        if values["sensor_id"] is None and has_one_sensor:
            values["sensor_id"] = np.zeros(len(self), np.uint8)
        absent = [name for name in COLUMNS if values[name] is None]
        values["missing"] = {name: self.missing.get(name, "The point cloud") for name in absent}
        if "sensor_id" in absent:
            values.update(sensor_id=np.zeros(len(self), np.uint8), sensor_names=("unknown",))

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"<PointCloud of {len(self):,} points in {self.frame}>"

    def __getitem__(self, which: Array | slice) -> "PointCloud":
        """The points that a mask, an index array or a slice picks."""
        return self.replaced(**{name: values[which] for name, values in self.columns().items()})

    @property
    def sensor(self) -> NDArray[np.str_]:
        """(N,) names such as `front_left`; `unknown_<id>` where the frame's JSON is absent."""
        return np.array(self.sensor_names, np.str_)[self.sensor_id]

    def columns(self) -> dict[str, Array]:
        """Return the arrays that have stored values, by their attribute names."""
        return {name: getattr(self, name) for name in COLUMNS if name not in self.missing}

    def require(self, *names: str, purpose: str = "this") -> None:
        """Raise a `DataError` if one of these attributes is `missing`."""
        for name in filter(self.missing.__contains__, names):
            cause = f"has no {_DESCRIPTIONS[name]}, which {purpose} needs. Use the original file"
            raise DataError(self.missing[name], cause)

    def replaced(self, **changes: Any) -> "PointCloud":
        """Return a changed copy. Unlike `dataclasses.replace`, this reads no missing attribute."""
        values: dict[str, Any] = vars(self) | dict.fromkeys(self.missing) | changes
        return PointCloud(**values)

    def transformed(self, transform: Transform) -> "PointCloud":
        require_frame(self.frame, transform.source)
        return self.replaced(xyz=transform.apply(self.xyz), frame=transform.target)

    @staticmethod
    def concatenate(clouds: Sequence["PointCloud"]) -> "PointCloud":
        """Join clouds of one frame, matching their sensors by name. What one lacks, all lack."""
        if not clouds:
            raise RequestError("There are no clouds to join.")
        for cloud in clouds:
            require_frame(cloud.frame, clouds[0].frame)
        names = tuple(sorted({name for cloud in clouds for name in cloud.sensor_names}))
        clouds = [*filter(len, clouds)] or clouds
        missing = {name: file for cloud in clouds for name, file in cloud.missing.items()}
        parts = [cloud._renumbered(names) for cloud in clouds]
        joined = {
            name: None if name in missing else np.concatenate([getattr(p, name) for p in parts])
            for name in COLUMNS
        }
        return parts[0].replaced(**joined, missing=missing)

    def _renumbered(self, names: tuple[str, ...]) -> "PointCloud":
        if names == self.sensor_names:
            return self
        ids = np.array([names.index(name) for name in self.sensor_names], np.uint8)
        return self.replaced(sensor_id=ids[self.sensor_id], sensor_names=names)
