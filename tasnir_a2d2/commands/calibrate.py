"""The commands that calibrate lidar mounts, camera angles and lenses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.calibration import Refinement, intrinsics
from devkit.calibration.cameras import edge_views, refine_cameras
from devkit.calibration.intrinsics import Board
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
from devkit.geometry.camera import Camera, Model
from devkit.geometry.rig import Rig
from devkit.reporting import progress_bar
from devkit.storage.folder import file_at
from tasnir_a2d2.draw.calibration import draw_cameras, draw_lens, draw_lidars
from tasnir_a2d2.jobs.result_folder import as_drive, drive_settings, new_folder, save

_ENDINGS = {".png", ".jpg", ".jpeg", ".tif", ".tiff"}
_FEWEST_CORNERS, _MOST_CORNERS = 3, 100


@dataclass(frozen=True, eq=False)
class CalibrationResult:
    """A refined calibration, and how far each sensor changed. Printing it gives a table."""

    path: Path
    """The new `cams_lidars.json`, for `ta.open(..., calibration=path)` if `rig` has mounts."""
    rig: Rig
    """The refined cameras and mounts."""
    sensors: dict[str, dict[str, Any]]
    """The change and the residuals of each sensor by its frame, with units in the keys."""
    notes: tuple[str, ...]
    """Remarks for the user, such as why a sensor is unchanged."""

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
        """Write the calibration, `before_after.png` and `report.json` into the folder of `path`.

        The calibrate functions have already done this when they return.

        Args:
            base: The calibration that was refined, or None for a new lens.
            picture: The (H, W, 3) RGB image that compares before and after.
            settings: The inputs and options to record in the report.

        Raises:
            RequestError: The folder is not empty.
        """
        files = {"before_after.png": images.encode_png(picture)}
        files[self.path.name] = encode_calibration(self.rig, base).encode()
        report = {"settings": settings, "sensors": self.sensors, "notes": self.notes}
        save(self.path.parent, files, report)


def calibrate_lidars(data: Dataset | Drive, out: str | Path) -> CalibrationResult:
    """Refine the lidars' mounts, by registering them to each other at the longest stop.

    The lidar front_center stays fixed.

    Args:
        data: A drive, or frames of one, in which the vehicle stands for at least half a second.
        out: A new or empty folder for `cams_lidars.json`, a comparison image and a report.

    Returns:
        The new rig. Residuals are median metres from the surfaces that the other lidars see.

    Raises:
        UndeterminedError: There is no stop, or the scene does not constrain a lidar.
        MissingError: The data is not a drive, or lacks the bus, the lidar or the calibration.
        RequestError: `out` is in use or lies inside the data set.
    """
    drive = as_drive(data)
    base = calibration_of(drive.dataset)
    with new_folder(drive.dataset.roots, out) as folder:
        refinement = refine_lidars(cloud := standing_cloud(drive), base.rig)
        stop = {"stop_us": [int(cloud.timestamp_us.min()), int(cloud.timestamp_us.max())]}
        result = _result(refinement, folder)
        result.save(base, draw_lidars(cloud, refinement), drive_settings(drive) | stop)
    return result


def calibrate_cameras(data: Dataset | Drive, out: str | Path) -> CalibrationResult:
    """Refine the cameras' angles, by aligning image edges with the lidar's depth edges.

    The lidars must be calibrated first. The cameras' positions stay fixed.

    Args:
        data: A drive, or frames of one, in which the vehicle moves.
        out: A new or empty folder for `cams_lidars.json`, a comparison image and a report.

    Returns:
        The new rig. Residuals are median degrees from a depth edge to the strongest image edge
        nearby. A camera that cannot be determined is unchanged, and is named in the notes.

    Raises:
        UndeterminedError: The vehicle does not move, or no camera can be determined.
        MissingError: The data is not a drive, or lacks images, lidar, poses or the calibration.
        RequestError: `out` is in use or lies inside the data set.
    """
    drive = as_drive(data)
    base = calibration_of(drive.dataset)
    with new_folder(drive.dataset.roots, out) as folder:
        refinement = refine_cameras(views := edge_views(drive), base.rig)
        settings = drive_settings(drive) | {"images": [view.key for view in views]}
        result = _result(refinement, folder)
        result.save(base, draw_cameras(views, refinement), settings)
    return result


def calibrate_intrinsics(
    pictures: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    board: Board,
    camera: str = "front_center",
    lens: str | None = None,
    calibration: str | Path | None = None,
) -> CalibrationResult:
    """Calibrate one camera's matrix and lens distortion from images of a checkerboard.

    Args:
        pictures: The camera's raw image files, or folders of them.
        out: A new or empty folder for `cams_lidars.json`, a comparison image and a report.
        board: The numbers of inner corners, such as (9, 6) for 10 by 7 squares.
        camera: The name of the camera.
        lens: `telecam` or `fisheye`. The default is the lens type in `calibration`.
        calibration: The `cams_lidars.json` to refine. Without it, the new file has only this lens
            and no mount, so no dataset opens with it.

    Returns:
        The new rig. Residuals are RMS reprojection errors in pixels.

    Raises:
        UndeterminedError: The views are too few or too similar, or no lens of this type fits.
        RequestError: The board, camera or lens is invalid, or `out` is in use.
        MissingError: The folders hold no images.
        DataError: An image is unreadable or has another size.
    """
    given = [pictures] if isinstance(pictures, str | Path) else pictures
    paths = [Path(path).expanduser().absolute() for path in given]
    base = None if calibration is None else read_calibration(file_at(calibration))
    if base and camera not in base.rig.cameras:
        raise RequestError(unknown("camera", camera, base.rig.cameras))
    with new_folder(_data_sets_around(out), out) as folder:
        old = base.rig.cameras[camera] if base else None
        model, (size, found) = _model(lens, old), _detect_boards(_image_files(paths), board, old)
        views = [corners for corners in found.values() if corners is not None]
        new = intrinsics.fit_camera(camera, model, size, board, views)
        new = intrinsics.keep_field_of_view(new, old) if old else new
        # A board does not tell where the camera is mounted, so a new lens gets no mount.
        rig = base.rig if base else Rig({}, {})
        rig = Rig({**rig.cameras, camera: new}, rig.mounts)
        sensors = {new.frame: _lens_report(old, new, board, views)}
        result = CalibrationResult(folder / CALIBRATION_NAME, rig, sensors, _notes(new, found))
        example = images.read(file_at(next(path for path in found if found[path] is not None)))
        settings = {"pictures": [*map(str, found)], "board": board, "camera": camera, "lens": model}
        source = {"calibration": calibration and str(calibration)}
        result.save(base, draw_lens(example, old, new, board, views), {**settings, **source})
    return result


def _result(refinement: Refinement, folder: Path) -> CalibrationResult:
    sensors, unit = {}, refinement.unit
    for frame, residuals in refinement.residuals.items():
        names = "turned_deg", "moved_m", f"before_{unit}", f"after_{unit}"
        values = (*refinement.change(frame), *residuals)
        sensors[frame] = dict(zip(names, map(_finite, values), strict=True))
    notes = tuple(f"{frame} is unchanged: {why}." for frame, why in refinement.refused.items())
    return CalibrationResult(folder / CALIBRATION_NAME, refinement.after, sensors, notes)


def _finite(value: float) -> float | None:
    """Replace NaN and infinity by None, since JSON has neither."""
    return float(value) if np.isfinite(value) else None


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _data_sets_around(out: str | Path) -> list[str]:
    """Find the A2D2 folders that contain `out`, which a second calibration would make ambiguous."""
    parents = Path(out).expanduser().resolve().parents
    calibrated = (folder for folder in parents if (folder / CALIBRATION_NAME).is_file())
    return [str(folder) for folder in calibrated if any(folder.glob("camera_lidar*/"))]


def _model(lens: str | None, old: Camera | None) -> Model:
    if model := lens_model(lens) if lens else old and old.model:
        return model
    raise RequestError("Name the lens (--lens): telecam or fisheye. Or give a calibration.")


def _image_files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        with reading(path):
            inside = sorted(path.iterdir()) if path.is_dir() else None
        visible = (p for p in inside or () if not p.name.startswith("."))
        files += [path] if inside is None else [p for p in visible if p.suffix.lower() in _ENDINGS]
    if not files:
        raise MissingError(f"There is no PNG, JPEG or TIFF image in {', '.join(map(str, paths))}.")
    return files


def _detect_boards(
    files: list[Path], board: Board, old: Camera | None
) -> tuple[images.Size, dict[Path, Floats | None]]:
    """Return the images' common size, and the board's corners in each file, or None."""
    if len(board) != 2 or not _FEWEST_CORNERS <= min(board) <= max(board) <= _MOST_CORNERS:
        limits = f"{_FEWEST_CORNERS} to {_MOST_CORNERS}"
        raise RequestError(f"A board has {limits} inner corners along each side, not {board}.")
    size, found = old.size if old else images.read_size(file_at(files[0])), {}
    with progress_bar("Finding the board", len(files)) as advance:
        for path in files:
            height, width = (image := images.read(file_at(path))).shape[:2]
            if (width, height) != size:
                reference = f"the calibration of {old.name}" if old else files[0]
                sizes = f"{width}x{height}, but {reference} has {size[0]}x{size[1]}"
                raise DataError(path, f"has a size of {sizes}. Use the camera's raw images")
            found[path] = intrinsics.find_corners(image, board)
            advance(1)
    return size, found


def _lens_report(
    old: Camera | None, new: Camera, board: Board, views: list[Floats]
) -> dict[str, Any]:
    """Collect the new intrinsics, and the RMS reprojection error of both lenses."""

    def residual(camera: Camera) -> float | None:
        errors = np.array([intrinsics.reprojected(camera, board, view) - view for view in views])
        squares = np.ma.masked_invalid(np.square(errors).sum(axis=2))
        return _finite(np.sqrt(squares.mean())) if squares.count() else None

    (fx, _, cx), (_, fy, cy), _ = new.matrix.tolist()
    residuals = {"before_px": old and residual(old), "after_px": residual(new)}
    return {"views": len(views), "fx": fx, "fy": fy, "cx": cx, "cy": cy, **residuals}


def _notes(camera: Camera, found: Mapping[Path, Floats | None]) -> tuple[str, ...]:
    notes = []
    if missed := [path.name for path, corners in found.items() if corners is None]:
        notes.append(f"No whole board was found in {', '.join(missed)}.")
    if np.isnan(camera.unproject(np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * camera.size)).any():
        notes.append("The lens does not reach the image's corners: add views there.")
    return tuple(notes)
