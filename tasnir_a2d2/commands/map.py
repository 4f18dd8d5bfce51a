"""A drive's trajectory and coloured map."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from devkit.core.dataset import Dataset
from devkit.core.drive import Drive
from devkit.drive import trajectory as pose_files
from devkit.errors import Error, if_present
from devkit.formats.images import encode_png
from devkit.formats.ply import encode_ply
from devkit.mapping.builder import Map, survey
from tasnir_a2d2.draw.birds_eye import map_picture
from tasnir_a2d2.jobs.result_folder import REPORT, as_drive, drive_settings, new_folder, save

_LISTED = 5


@dataclass(frozen=True, eq=False, repr=False)
class MapResult(Map):
    """A drive's registered trajectory and points, and the folder that holds them, if any."""

    folder: Path | None
    notes: tuple[str, ...]

    def __str__(self) -> str:
        poses, where = self.trajectory, f" in {self.folder}" * bool(self.folder)
        seconds = np.ptp(poses.timestamps_us) / 1e6
        summary = (
            f"Mapped {seconds:,.1f} s and {_metres(self):,.1f} m{where}: {len(poses):,} poses and "
            f"{len(self.xyz):,} points, {self.seen.mean():.0%} of them coloured from the cameras."
        )
        return "\n".join([summary, *self.notes])


class DamagedMapError(Error):
    """Some files could not be read. `result` is the map of the others, and it was written."""

    def __init__(self, result: MapResult) -> None:
        causes = "".join(f"\n  {cause}" for cause in result.damaged[:_LISTED])
        super().__init__(f"The map was made without {len(result.damaged)} damaged files:{causes}")
        self.result = result


def map(
    data: Dataset | Drive, out: str | Path | None = None, *, voxel: float = 0.2, color: bool = True
) -> MapResult:
    """Register a drive's sweeps by ICP, starting from its bus, and join them into a map.

    Args:
        data: A drive, or frames of one, such as `ds.select(start=60, end=90)`.
        out: A new folder for the trajectory (TUM and KITTI), `map.ply`, `map.png` and a report.
        voxel: The map keeps one point in each cube of so many metres.
        color: Whether to colour it from the cameras, which takes most of the time.
    """
    drive = as_drive(data)
    with nullcontext() if out is None else new_folder(drive.dataset.roots, out) as folder:
        made = survey(drive, voxel, color)
        result = MapResult(**vars(made), folder=folder, notes=_notes(made))
        if folder:
            settings = {**drive_settings(drive), "voxel": voxel, "color": color}
            save(folder, _files(made, drive), {"settings": settings, **_report(result, drive)})
    if result.damaged:
        raise DamagedMapError(result)
    return result


def _files(made: Map, drive: Drive) -> dict[str, bytes | str]:
    poses = made.trajectory
    return {
        "trajectory.tum": pose_files.tum_text(poses.timestamps_us, poses.matrices),
        "trajectory.kitti": pose_files.kitti_text(poses.matrices),
        "map.ply": encode_ply(made.xyz, made.rgb, [f"{drive.scene}, in the world frame"]),
        "map.png": encode_png(map_picture(made, drive)),
    }


def _report(result: MapResult, drive: Drive) -> dict[str, Any]:
    matched, track = result.residuals[np.isfinite(result.residuals)], if_present(drive.gps)
    return {
        "started_from": drive.poses().method,
        "first_fix": track and track.origin,
        "poses": len(result.trajectory),
        "metres": _metres(result),
        "points": len(result.xyz),
        "colored_points": int(result.seen.sum()),
        "median_residual_m": float(np.median(matched)) if len(matched) else None,
        "unconstrained_us": result.unconstrained(),
        "notes": result.notes,
        "damaged": result.damaged,
    }


def _notes(made: Map) -> tuple[str, ...]:
    if not (stretches := made.unconstrained()):
        return ()
    seconds = (np.array(stretches) - made.trajectory.timestamps_us[0]) / 1e6
    listed = ", ".join(f"{first:.1f} to {last:.1f} s" for first, last in seconds[:_LISTED])
    more = f", and more (see {REPORT})" * (len(stretches) > _LISTED)
    return (
        f"The geometry did not constrain ICP in all directions for {(made.free > 0).sum():,} of "
        f"the poses. In the free ones they keep the bus estimate: {listed}{more} from the start.",
    )


def _metres(made: Map) -> float:
    return float(np.linalg.norm(np.diff(made.trajectory.positions, axis=0), axis=1).sum())
