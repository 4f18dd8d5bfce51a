"""Lidar returns in a named frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from devkit.arrays import Array, Floats, Ints, UInt8s
from devkit.errors import DataError, RequestError
from devkit.geometry.transform import Transform, require_frame

COLUMNS = ("xyz", "reflectance", "timestamp_us", "lidar_clock_us", "sensor_id")
_DESCRIPTIONS = {
    "reflectance": "reflectance",
    "timestamp_us": "times on the cameras' clock ('timestamp', or 'rectime' in a drive)",
    "lidar_clock_us": "times on the lidars' clock ('timestamp')",
    "sensor_id": "sensors ('lidar_id')",
}


@dataclass(frozen=True, eq=False, repr=False)
class PointCloud:
    """Lidar returns in a named frame.

    If the file lacks reflectance or times, using that attribute raises a `DataError` that names the
    file. If it lacks the sensors, each point's `sensor` is `unknown`. `missing` lists both cases.
    """

    xyz: Floats
    """(N, 3) metres in `frame`."""
    reflectance: UInt8s
    """(N,) 0..255."""
    timestamp_us: Ints
    """(N,) when each return was measured, on the clock of the cameras and the bus."""
    lidar_clock_us: Ints
    """(N,) the same on the lidars' own clock. With the sensor, it identifies a return."""
    sensor_id: UInt8s
    """(N,) index into `sensor_names`. Its order differs between files: compare names."""
    sensor_names: tuple[str, ...]
    frame: str
    missing: Mapping[str, str] = field(default_factory=dict)
    """The attributes that were given as None, each with a file that lacks them."""

    def __post_init__(self) -> None:
        missing = {name: file for name, file in self.missing.items() if vars(self)[name] is None}
        vars(self)["missing"] = missing
        for name in missing:
            del vars(self)[name]  # so that `__getattr__` sees its use
        if "sensor_id" in self.missing:
            vars(self).update(sensor_id=np.zeros(len(self), np.uint8), sensor_names=("unknown",))

    if not TYPE_CHECKING:  # a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in vars(self).get("missing", ()):
                self.require(name)
            raise AttributeError(f"'PointCloud' object has no attribute {name!r}")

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
