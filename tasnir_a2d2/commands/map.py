"""`ta.map`, which estimates a drive's trajectory and builds a coloured map."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from devkit.core.dataset import Dataset
from devkit.core.drive import Drive
from devkit.drive.trajectory import encode_kitti, encode_tum
from devkit.errors import Error, if_present
from devkit.formats.images import encode_png
from devkit.formats.ply import encode_ply
from devkit.mapping.builder import Map, build_map
from tasnir_a2d2.draw.birds_eye import map_image
from tasnir_a2d2.jobs.result_folder import REPORT, as_drive, drive_settings, new_folder, save

_LISTED = 5  # the number of files or stretches that a message names


@dataclass(frozen=True, eq=False, repr=False)
class MapResult(Map):
    """The trajectory and the map that `ta.map` made. Printing it gives a summary."""

    folder: Path | None
    """The folder that holds the files, or None if none were written."""
    notes: tuple[str, ...]
    """Remarks for the user, such as where ICP was not constrained."""

    def __str__(self) -> str:
        poses, where = self.trajectory, f" in {self.folder}" * bool(self.folder)
        seconds = np.ptp(poses.timestamps_us) / 1e6
        summary = (
            f"Mapped {seconds:,.1f} s and {_metres(self):,.1f} m{where}: {len(poses):,} poses and "
            f"{len(self.xyz):,} points, {self.seen.mean():.0%} of them coloured from the cameras."
        )
        return "\n".join([summary, *self.notes])


class DamagedMapError(Error):
    """Some files could not be read, and the map was made and written without them.

    Attributes:
        result: The map of the readable files.
    """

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
        out: A new or empty folder for the trajectory (TUM and KITTI), `map.ply`, `map.png` and a
            report. With None, nothing is written.
        voxel: The side in metres of the voxels, each of which keeps one point. It is 0.02 to 10.
        color: Whether to colour the points from the cameras, which takes most of the time.

    Returns:
        The poses `world_from_vehicle` at 10 Hz, and the points in the world frame.

    Raises:
        RequestError: `voxel` is out of range, or `out` is in use or lies inside the data set.
        MissingError: The data is not a drive or lacks lidar or poses, or the `mapping` extra is
            absent.
        DamagedMapError: Some files could not be read. The error holds the map of the others.
    """
    drive = as_drive(data)
    with nullcontext() if out is None else new_folder(drive.dataset.roots, out) as folder:
        made = build_map(drive, voxel, color)
        result = MapResult(**vars(made), folder=folder, notes=(*_notes(made),))
        if folder:
            _save(folder, result, drive, {**drive_settings(drive), "voxel": voxel, "color": color})
    if result.damaged:
        raise DamagedMapError(result)
    return result


def _save(folder: Path, result: MapResult, drive: Drive, settings: dict[str, Any]) -> None:
    xyz, frame = result.xyz, "the world frame"
    if result.offset.any():
        xyz, frame = xyz - result.offset, f"{frame} minus {result.offset.tolist()}"
    files = {
        "trajectory.tum": encode_tum(result.trajectory),
        "trajectory.kitti": encode_kitti(result.trajectory),
        "map.ply": encode_ply(xyz, result.rgb, [f"{drive.scene}, in {frame}"]),
        "map.png": encode_png(map_image(result, drive)),
    }
    matched, track = result.residuals[np.isfinite(result.residuals)], if_present(drive.gps)
    report = {
        "settings": settings,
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
    save(folder, files, report)


def _notes(made: Map) -> Iterator[str]:
    if stretches := made.unconstrained():
        seconds = (np.array(stretches) - made.trajectory.timestamps_us[0]) / 1e6
        listed = ", ".join(f"{first:.1f} to {last:.1f} s" for first, last in seconds[:_LISTED])
        more = f", and more (see {REPORT})" * (len(stretches) > _LISTED)
        yield (
            f"ICP did not constrain all directions for {(made.free > 0).sum():,} of the poses. In "
            f"the free directions they keep the bus estimate: {listed}{more} from the start."
        )
    if made.offset.any():
        yield f"map.ply holds float32, so its points are relative to {made.offset.tolist()}."


def _metres(made: Map) -> float:
    return float(np.linalg.norm(np.diff(made.trajectory.positions, axis=0), axis=1).sum())
