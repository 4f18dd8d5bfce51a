"""Lidar point clouds in a named coordinate frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from devkit.arrays import Array, Floats, Ints, UInt8s
from devkit.errors import DataError, MissingError, RequestError
from devkit.geometry.transform import Transform, require_frame

T = TypeVar("T")
NO_FILE = "The point cloud"
"""The entry of `PointCloud.missing` for an attribute that the data set does not have at all."""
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

    Using reflectance or times that the cloud lacks raises a `MissingError`, or a `DataError` if its
    file should have them. Without sensors, each `sensor` is `unknown`. `missing` lists both cases.
    The constructor raises `RequestError` for an array of a wrong shape.
    """

    xyz: Floats
    """(N, 3) positions in `frame`, in metres."""
    reflectance: _Column[UInt8s] = _Column()
    """(N,) reflectance values in 0..255."""
    timestamp_us: _Column[Ints] = _Column()
    """(N,) the time of each return in microseconds, on the clock of the cameras and the bus."""
    lidar_clock_us: _Column[Ints] = _Column()
    """(N,) the times on the lidars' own clock, or `timestamp_us` if they have no such clock."""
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
        values["xyz"] = xyz = np.asanyarray(self.xyz)
        if xyz.shape[1:] != (3,):
            raise RequestError(f"PointCloud.xyz has the shape {xyz.shape}, but must be (N, 3).")
        for name in COLUMNS[1:]:
            if values[name] is not None and (shape := np.shape(values[name])) != (len(xyz),):
                raise RequestError(f"PointCloud.{name} has the shape {shape}, not ({len(xyz)},).")
        if values["lidar_clock_us"] is None and "lidar_clock_us" not in self.missing:
            values["lidar_clock_us"] = values["timestamp_us"]
        has_one_sensor = len(self.sensor_names) == 1 and "sensor_id" not in self.missing
        if values["sensor_id"] is None and has_one_sensor:
            values["sensor_id"] = np.zeros(len(self), np.uint8)
        absent = [name for name in COLUMNS if values[name] is None]
        values["missing"] = {name: self.missing.get(name, NO_FILE) for name in absent}
        if "sensor_id" in absent:
            values.update(sensor_id=np.zeros(len(self), np.uint8), sensor_names=("unknown",))

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"<PointCloud of {len(self):,} points in {self.frame}>"

    def __getitem__(self, which: int | Array | slice) -> "PointCloud":
        """Select points by an index, a mask, an index array or a slice."""
        which = np.array([which]) if isinstance(which, int | np.integer) else which
        return self.replaced(**{name: values[which] for name, values in self.columns().items()})

    @property
    def sensor(self) -> NDArray[np.str_]:
        """(N,) the name of each point's lidar, or `unknown_<id>` if the frame's JSON is absent."""
        return np.array(self.sensor_names, np.str_)[self.sensor_id]

    def columns(self) -> dict[str, Array]:
        """Collect the per-point arrays that the cloud has.

        Returns:
            The arrays by attribute name, without those that are `missing`.
        """
        return {name: getattr(self, name) for name in COLUMNS if name not in self.missing}

    def require(self, *names: str, purpose: str = "this call") -> None:
        """Check that the cloud has some of its optional attributes.

        Args:
            *names: Attribute names, such as `timestamp_us`.
            purpose: What needs them, for the error message.

        Raises:
            DataError: A file lacks one of the attributes.
            MissingError: The data set does not have one of them at all.
        """
        for name in filter(self.missing.__contains__, names):
            if self.missing[name] == NO_FILE:
                raise MissingError(f"The data set's points have no {name}, which {purpose} needs.")
            cause = f"has no {_DESCRIPTIONS[name]}, which {purpose} needs. Use the original file"
            raise DataError(self.missing[name], cause)

    def replaced(self, **changes: Any) -> "PointCloud":
        """Copy the cloud with changes. Unlike `dataclasses.replace`, it allows missing attributes.

        Args:
            **changes: New values by attribute name.

        Returns:
            A cloud that shares its other arrays with this one.
        """
        values: dict[str, Any] = vars(self) | dict.fromkeys(self.missing) | changes
        return PointCloud(**values)

    def transformed(self, transform: Transform) -> "PointCloud":
        """Move the points into another coordinate frame.

        Args:
            transform: A transform whose source is the cloud's frame.

        Returns:
            The cloud in the transform's target frame.

        Raises:
            RequestError: The transform starts from another frame.
        """
        require_frame(self.frame, transform.source)
        return self.replaced(xyz=transform.apply(self.xyz), frame=transform.target)

    @staticmethod
    def concatenate(clouds: Sequence["PointCloud"]) -> "PointCloud":
        """Join clouds, and match their sensors by name.

        Args:
            clouds: One or more clouds in the same coordinate frame.

        Returns:
            All points, in order. An attribute that one cloud lacks is missing from the result.

        Raises:
            RequestError: There are no clouds, or their frames differ.
        """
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
