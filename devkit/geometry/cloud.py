"""Lidar returns in a named frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from devkit.arrays import Array, Floats, Ints, UInt8s
from devkit.errors import RequestError
from devkit.geometry.transform import Transform, require_frame

COLUMNS = ("xyz", "reflectance", "timestamp_us", "lidar_clock_us", "sensor_id")


@dataclass(frozen=True, eq=False, repr=False)
class PointCloud:
    """Lidar returns in a named frame."""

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

    def __len__(self) -> int:
        return len(self.xyz)

    def __repr__(self) -> str:
        return f"<PointCloud of {len(self):,} points in {self.frame}>"

    def __getitem__(self, which: Array | slice) -> "PointCloud":
        """The points that a mask, an index array or a slice picks."""
        return replace(self, **{name: getattr(self, name)[which] for name in COLUMNS})

    @property
    def sensor(self) -> NDArray[np.str_]:
        """(N,) names such as `front_left`; `unknown_<id>` where the frame's JSON is absent."""
        return np.array(self.sensor_names, np.str_)[self.sensor_id]

    def transformed(self, transform: Transform) -> "PointCloud":
        require_frame(self.frame, transform.source)
        return replace(self, xyz=transform.apply(self.xyz), frame=transform.target)

    @staticmethod
    def concatenate(clouds: Sequence["PointCloud"]) -> "PointCloud":
        """Join clouds of one frame, matching their sensors by name."""
        if not clouds:
            raise RequestError("There are no clouds to join.")
        for cloud in clouds:
            require_frame(cloud.frame, clouds[0].frame)
        names = tuple(sorted({name for cloud in clouds for name in cloud.sensor_names}))
        parts = [cloud._renumbered(names) for cloud in clouds]
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS}
        return replace(parts[0], **joined)  # type: ignore[arg-type]

    def _renumbered(self, names: tuple[str, ...]) -> "PointCloud":
        if names == self.sensor_names:
            return self
        ids = np.array([names.index(name) for name in self.sensor_names], np.uint8)
        return replace(self, sensor_id=ids[self.sensor_id], sensor_names=names)
