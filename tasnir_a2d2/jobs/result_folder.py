"""The output folder of `map` and `calibrate`, whose files appear only once all are written."""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from devkit.core.dataset import as_dataset, require_frames
from devkit.core.drive import Drive
from devkit.datasets.pack.format import RigEntry
from devkit.errors import MissingError, RequestError
from devkit.writing import exclusive, require_outside, writing
from tasnir_a2d2.jobs.plan import digest

REPORT, _VERSION = "report.json", 1
_CHOOSE_ANOTHER = "Choose a new or empty folder."


def as_drive(data: object) -> Drive:
    """Return the drive that a command's argument names, or raise if it is not a recording."""
    drive = data if isinstance(data, Drive) else require_frames(as_dataset(data)).drive()
    if not drive.dataset.drives:
        raise MissingError(f"{drive.scene} is a set of single frames. This needs a drive.")
    return drive


@contextmanager
def new_folder(roots: Iterable[str], out: str | Path) -> Iterator[Path]:
    """Lock a new or empty folder outside `roots`, so that a conflict shows before the work."""
    with exclusive(folder := require_outside(roots, out)):
        with writing(folder):
            if any(folder.glob("[!.]*")):  # a killed run leaves only hidden files
                raise RequestError(f"{folder} exists already. {_CHOOSE_ANOTHER}")
        yield folder.resolve()


def save(folder: Path, files: Mapping[str, bytes], report: Mapping[str, Any]) -> None:
    """Write files and `report.json` into a hidden folder, and then move them into `folder`."""
    text = json.dumps({"version": _VERSION, **report}, indent=1) + "\n"
    files, staging = {**files, REPORT: text.encode()}, folder / f".{uuid.uuid4().hex}"
    try:
        with writing(folder):
            staging.mkdir()
            for name, content in files.items():
                (staging / name).write_bytes(content)
            if any(folder.glob("[!.]*")):
                raise RequestError(f"{folder} was written to meanwhile. {_CHOOSE_ANOTHER}")
            for name in files:
                (staging / name).rename(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def drive_settings(drive: Drive) -> dict[str, Any]:
    """Describe a drive's source, selection and calibration, for a report."""
    return {
        "sources": drive.dataset.roots,
        "scene": drive.scene,
        "cameras": drive.cameras,
        "start_us": drive.start_us,
        "end_us": drive.end_us,
        "frames": len(drive.dataset),
        "stored": drive.dataset.stored_override,
        "calibration": digest(RigEntry.of(drive.dataset.rig)),
    }
