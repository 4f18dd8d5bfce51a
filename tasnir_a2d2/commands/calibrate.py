"""What the three calibration jobs share: the file that they start from, and their results.

Refining where the lidars and cameras sit, from a drive.

Calibrating a lens from a folder of checkerboard pictures.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.calibration import Refinement
from devkit.calibration.cameras import edge_views, refine_cameras
from devkit.calibration.intrinsics import (
    Board,
    find_corners,
    fit_camera,
    keeping_field,
    reprojected,
)
from devkit.calibration.lidars import refine_lidars, standing_cloud
from devkit.core.dataset import Dataset
from devkit.core.drive import Drive
from devkit.datasets.a2d2.calibration import (
    Calibration,
    encode_calibration,
    lens_model,
    read_calibration,
)
from devkit.datasets.a2d2.index import CALIBRATION_NAME
from devkit.datasets.a2d2.source import calibration_of
from devkit.errors import DataError, MissingError, RequestError, reading, unknown
from devkit.formats import images
from devkit.formats.images import encode_png
from devkit.geometry.camera import Camera, Model
from devkit.geometry.rig import Rig
from devkit.reporting import progress_bar
from devkit.storage.folder import file_at
from tasnir_a2d2.draw.calibration import cameras_picture, lens_picture, lidars_picture
from tasnir_a2d2.jobs.result_folder import as_drive, drive_settings, new_folder, save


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


def calibrate_lidars(data: Dataset | Drive, out: str | Path) -> CalibrationResult:
    """Register the lidars to each other at the longest stop in the data. front_center is fixed.

    `out` is a new folder for `cams_lidars.json`, a picture and a report.
    """
    drive = as_drive(data)
    base = calibration_of(drive.dataset)
    with new_folder(drive.dataset.roots, out) as folder:
        refinement = refine_lidars(cloud := standing_cloud(drive), base.rig)
        stop = {"stop_us": [int(cloud.timestamp_us.min()), int(cloud.timestamp_us.max())]}
        result = result_of(refinement, folder)
        result.save(base, lidars_picture(cloud, refinement), drive_settings(drive) | stop)
    return result


def calibrate_cameras(data: Dataset | Drive, out: str | Path) -> CalibrationResult:
    """Turn each camera until its image's edges meet the depth edges of the accumulated cloud.

    The vehicle must move, and the lidars be calibrated. `out` is as in `calibrate_lidars`.
    """
    drive = as_drive(data)
    base = calibration_of(drive.dataset)
    with new_folder(drive.dataset.roots, out) as folder:
        refinement = refine_cameras(views := edge_views(drive), base.rig)
        images = {"images": [view.key for view in views]}
        result = result_of(refinement, folder)
        result.save(base, cameras_picture(views, refinement), drive_settings(drive) | images)
    return result


_ENDINGS = {".png", ".jpg", ".jpeg", ".tif", ".tiff"}
_FEWEST_CORNERS, _MOST_CORNERS = 3, 100


def calibrate_intrinsics(
    pictures: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    board: Board,
    camera: str = "front_center",
    lens: str | None = None,
    calibration: str | Path | None = None,
) -> CalibrationResult:
    """K, d and M of one camera, from its raw pictures of a checkerboard.

    Args:
        pictures: Files, or folders of them.
        out: A new folder for `cams_lidars.json`, a picture and a report.
        board: The counts of inner corners, such as (9, 6) for 10 by 7 squares.
        lens: `telecam` or `fisheye`; by default what the calibration says.
        calibration: The `cams_lidars.json` to refine. Without it, the new file has this lens
            alone and no position, so no dataset opens with it.
    """
    given = [pictures] if isinstance(pictures, str | Path) else pictures
    paths = [Path(path).expanduser().absolute() for path in given]
    base = _base(calibration, camera)
    with new_folder(_data_sets_around(out), out) as folder:
        old = base.rig.cameras[camera] if base else None
        model, (size, found) = _model(lens, old), _detected(_files(paths), board, old)
        views = [corners for corners in found.values() if corners is not None]
        new = fit_camera(camera, model, size, board, views)
        new = keeping_field(new, old) if old else new
        sensors = {new.frame: _figures(old, new, board, views)}
        notes = _notes(new, found)
        result = CalibrationResult(folder / CALIBRATION_NAME, _rig(new, base), sensors, notes)
        example = images.read(file_at(next(path for path in found if found[path] is not None)))
        settings = {"pictures": [*map(str, found)], "board": board, "camera": camera, "lens": model}
        source = {"calibration": calibration and str(calibration)}
        result.save(base, lens_picture(example, old, new, board, views), {**settings, **source})
    return result


def _data_sets_around(out: str | Path) -> list[str]:
    """No dataset is open here, yet a second calibration inside one would stop it from opening."""
    folders = Path(out).expanduser().resolve().parents
    return [
        str(folder)
        for folder in folders
        if (folder / CALIBRATION_NAME).is_file() and any(folder.glob("camera_lidar*/"))
    ]


def _base(path: str | Path | None, camera: str) -> Calibration | None:
    base = None if path is None else read_calibration(file_at(path))
    if base and camera not in base.rig.cameras:
        raise RequestError(unknown("camera", camera, base.rig.cameras))
    return base


def _model(lens: str | None, old: Camera | None) -> Model:
    if model := lens_model(lens) if lens else old and old.model:
        return model
    raise RequestError("Name the lens (--lens): telecam or fisheye. A calibration names it too.")


def _files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        with reading(path):
            inside = sorted(path.iterdir()) if path.is_dir() else None
        visible = (p for p in inside or () if not p.name.startswith("."))
        files += [path] if inside is None else [p for p in visible if p.suffix.lower() in _ENDINGS]
    if not files:
        raise MissingError(
            f"There is no PNG, JPEG or TIFF picture in {', '.join(map(str, paths))}."
        )
    return files


def _detected(
    files: list[Path], board: Board, old: Camera | None
) -> tuple[images.Size, dict[Path, Floats | None]]:
    if len(board) != 2 or not _FEWEST_CORNERS <= min(board) <= max(board) <= _MOST_CORNERS:
        limits = f"{_FEWEST_CORNERS} to {_MOST_CORNERS}"
        raise RequestError(f"A board has {limits} inner corners along each side, not {board}.")
    size, found = old.size if old else images.read_size(file_at(files[0])), {}
    with progress_bar("Finding the board", len(files)) as advance:
        for path in files:
            height, width = (picture := images.read(file_at(path))).shape[:2]
            if (width, height) != size:
                witness = f"the calibration of {old.name}" if old else files[0]
                sizes = f"{width}x{height}, but {witness} has {size[0]}x{size[1]}"
                raise DataError(path, f"has a size of {sizes}. Use the camera's raw pictures")
            found[path] = find_corners(picture, board)
            advance(1)
    return size, found


def _rig(camera: Camera, base: Calibration | None) -> Rig:
    if base:
        return Rig({**base.rig.cameras, camera.name: camera}, base.rig.mounts)
    return Rig({camera.name: camera}, {})  # a board does not tell where the camera is mounted


def _figures(old: Camera | None, new: Camera, board: Board, views: list[Floats]) -> dict[str, Any]:
    def residual(camera: Camera) -> float | None:
        errors = np.array([reprojected(camera, board, corners) - corners for corners in views])
        squares = np.ma.masked_invalid(np.square(errors).sum(axis=2))
        return finite(np.sqrt(squares.mean())) if squares.count() else None

    (fx, _, cx), (_, fy, cy), _ = new.matrix.tolist()
    residuals = {"before_px": old and residual(old), "after_px": residual(new)}
    return {"views": len(views), "fx": fx, "fy": fy, "cx": cx, "cy": cy, **residuals}


def _notes(camera: Camera, found: Mapping[Path, Floats | None]) -> tuple[str, ...]:
    missed = [path.name for path, corners in found.items() if corners is None]
    rim = camera.unproject(np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * camera.size)
    notes = {
        f"No whole board is in {', '.join(missed)}.": missed,
        "The lens does not reach the picture's corners: add views there.": np.isnan(rim).any(),
    }
    return tuple(note for note, applies in notes.items() if applies)
