"""The sensor rig: the cameras and lidars, and where they are mounted on the vehicle."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from devkit.errors import RequestError, unknown
from devkit.geometry.camera import Camera
from devkit.geometry.transform import Transform

CAMERA_FROM_OPTICAL = np.array([[0.0, 0.0, 1.0], [-1.0, 0.0, 0.0], [0.0, -1.0, 0.0]])
ROAD_Z = -0.82  # the height of the road in the vehicle frame, in metres


@dataclass(frozen=True, repr=False)
class Rig:
    """The calibration of all cameras and lidars, with the transforms between their frames."""

    cameras: Mapping[str, Camera]
    """The cameras of the raw images by name. A dataset's view does not change them."""
    mounts: Mapping[str, Transform]
    """The transform `vehicle_from_sensor` of each frame `camera/<name>` and `lidar/<name>`."""

    def __repr__(self) -> str:
        return f"<Rig of {len(self.cameras)} cameras and {len(self.lidars)} lidars>"

    @property
    def lidars(self) -> tuple[str, ...]:
        """The names of the lidars."""
        return tuple(f.removeprefix("lidar/") for f in self.mounts if f.startswith("lidar/"))

    @property
    def frames(self) -> tuple[str, ...]:
        """The names of all coordinate frames: `vehicle`, each sensor's, and `optical/<name>`."""
        mounted = (name for name in self.cameras if f"camera/{name}" in self.mounts)
        return "vehicle", *self.mounts, *(f"optical/{name}" for name in mounted)

    def transform(self, *, target: str, source: str) -> Transform:
        """Find the transform between two of the rig's `frames`.

        Args:
            target: The frame that points are moved into.
            source: The frame that points are given in.

        Returns:
            The transform `target_from_source`.

        Raises:
            RequestError: A frame is unknown.
        """
        return self._vehicle_from(target).inverse() @ self._vehicle_from(source)

    def _vehicle_from(self, frame: str) -> Transform:
        if frame == "world":
            raise RequestError("The world frame needs a time: see ds.drive(scene).poses().at(t).")
        if frame not in self.frames:
            raise RequestError(unknown("frame", frame, self.frames))
        if frame == "vehicle":
            return Transform(np.eye(4), frame, frame)
        if frame in self.mounts:
            return self.mounts[frame]
        camera = frame.replace("optical/", "camera/", 1)
        axes = Transform.from_parts(CAMERA_FROM_OPTICAL, np.zeros(3), target=camera, source=frame)
        return self.mounts[camera] @ axes
