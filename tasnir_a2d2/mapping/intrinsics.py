"""Calibrating a lens from a folder of checkerboard pictures."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from devkit import images, progress
from devkit.a2d2.calibration import Calibration, lens_model, read_calibration
from devkit.a2d2.index import CALIBRATION_NAME
from devkit.arrays import Floats
from devkit.errors import DataError, MissingError, RequestError, reading, unknown
from devkit.geometry.camera import Camera
from devkit.geometry.lens import Model
from devkit.geometry.rig import Rig
from devkit.mapping.checkerboards import fit_camera, keeping_field, reprojected
from devkit.mapping.corners import Board, find_corners
from devkit.storage.folder import file_at
from tasnir_a2d2.mapping.calibration import CalibrationResult, finite
from tasnir_a2d2.mapping.comparisons import lens_picture
from tasnir_a2d2.mapping.results import new_folder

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
        raise unknown("camera", camera, base.rig.cameras)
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
    with progress.bar("Finding the board", len(files)) as advance:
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
