"""What the three calibration jobs share: the file that they start from, and their results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from devkit.a2d2.calibration import Calibration
from devkit.a2d2.index import CALIBRATION_NAME
from devkit.a2d2.refined import encode_calibration
from devkit.a2d2.source import A2D2Source
from devkit.arrays import UInt8s
from devkit.drive import Drive
from devkit.errors import RequestError
from devkit.geometry.rig import Rig
from devkit.images import encode_png
from devkit.mapping.refinement import Refinement
from tasnir_a2d2.mapping.results import save


@dataclass(frozen=True, eq=False)
class CalibrationResult:
    """A refined calibration, and how far each sensor changed."""

    path: Path
    """The new `cams_lidars.json`, for `ta.open(..., calibration=path)` if `rig` has mounts."""
    rig: Rig
    sensors: dict[str, dict[str, Any]]
    """By frame, the change and the residuals before and after, with units in their names."""
    notes: tuple[str, ...]

    def __str__(self) -> str:
        rows = (
            f"{frame:<20} " + "  ".join(f"{name} {_shown(value)}" for name, value in row.items())
            for frame, row in self.sensors.items()
        )
        use = (
            f"Use it with --calibration {self.path}"
            if self.rig.mounts
            else f"{self.path} has the lens alone. For use with A2D2, run this again with "
            "--calibration, which says where the camera is."
        )
        return "\n".join([*rows, *self.notes, use])

    def save(self, base: Calibration | None, picture: UInt8s, settings: dict[str, Any]) -> None:
        files: dict[str, bytes | str] = {
            "before_after.png": encode_png(picture),
            self.path.name: encode_calibration(self.rig, base),
        }
        report = {"settings": settings, "sensors": self.sensors, "notes": self.notes}
        save(self.path.parent, files, report)


def calibration_of(drive: Drive) -> Calibration:
    if not isinstance(source := drive.dataset.source, A2D2Source):
        raise RequestError(
            "A calibration is refined on A2D2's own files, since a pack cannot take another. "
            "Open those, and pack them again with --calibration."
        )
    return source.calibration


def result_of(refinement: Refinement, folder: Path) -> CalibrationResult:
    sensors, unit = {}, refinement.unit
    for frame, residuals in refinement.residuals.items():
        names = "turned_deg", "moved_m", f"before_{unit}", f"after_{unit}"
        values = (*refinement.change(frame), *residuals)
        sensors[frame] = dict(zip(names, map(finite, values), strict=True))
    notes = tuple(f"{frame} is left as it was: {why}." for frame, why in refinement.refused.items())
    return CalibrationResult(folder / CALIBRATION_NAME, refinement.after, sensors, notes)


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if np.isfinite(value) else None


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
