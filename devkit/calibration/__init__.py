"""Calibration of lidar mounts, camera angles and lenses."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np

from devkit.geometry.rig import Rig


@dataclass(frozen=True, eq=False)
class Refinement:
    """A rig before and after its mounts were refined."""

    before: Rig
    after: Rig
    residuals: Mapping[str, tuple[float, float]]
    """The residual before and after, in `unit`, by the sensor's coordinate frame."""
    unit: str
    refused: Mapping[str, str] = field(default_factory=dict)
    """The reason why a sensor was left unchanged, by its coordinate frame."""

    def change(self, frame: str) -> tuple[float, float]:
        """Return by how many degrees a sensor was rotated, and by how many metres it moved."""
        step = self.before.mounts[frame].inverse() @ self.after.mounts[frame]
        angle = np.linalg.norm(cv2.Rodrigues(step.rotation)[0])
        return float(np.degrees(angle)), float(np.linalg.norm(step.translation))
