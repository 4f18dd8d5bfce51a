"""What a calibration gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np

from devkit.geometry.rig import Rig


@dataclass(frozen=True, eq=False)
class Refinement:
    before: Rig
    after: Rig
    residuals: Mapping[str, tuple[float, float]]
    """By a sensor's frame, before and after."""
    unit: str
    refused: Mapping[str, str] = field(default_factory=dict)
    """By frame, why a sensor was left as it was."""

    def change(self, frame: str) -> tuple[float, float]:
        """By how many degrees a sensor turned, and by how many metres it moved."""
        step = self.before.mounts[frame].inverse() @ self.after.mounts[frame]
        angle = np.linalg.norm(cv2.Rodrigues(step.rotation)[0])
        return float(np.degrees(angle)), float(np.linalg.norm(step.translation))
