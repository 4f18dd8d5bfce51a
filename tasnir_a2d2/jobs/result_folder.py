"""A job's folder of results, whose files appear only once all of them are written."""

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
from devkit.writing import exclusive, outside, writing
from tasnir_a2d2.jobs.plan import digest

REPORT, VERSION = "report.json", 1


def as_drive(data: object) -> Drive:
    """What a job's function was given."""
    drive = data if isinstance(data, Drive) else require_frames(as_dataset(data)).drive()
    if not drive.dataset.drives:
        raise MissingError(f"{drive.scene} is a set of single frames. This needs a drive.")
    return drive


@contextmanager
def new_folder(roots: Iterable[str], out: str | Path) -> Iterator[Path]:
    """Hold a new or empty folder from before the work, so that none is wasted."""
    with exclusive(folder := outside(roots, out)):
        with writing(folder):
            if any(folder.glob("[!.]*")):  # a killed run leaves only hidden files
                raise RequestError(f"{folder} exists already. Choose a new or empty folder.")
        yield folder.resolve()


def save(folder: Path, files: Mapping[str, bytes | str], report: Mapping[str, Any]) -> None:
    files = {**files, REPORT: json.dumps({"version": VERSION, **report}, indent=1) + "\n"}
    staging = folder / f".{uuid.uuid4().hex}"
    try:
        with writing(folder):
            staging.mkdir()
            for name, content in files.items():
                (staging / name).write_bytes(
                    content.encode() if isinstance(content, str) else content
                )
            _move_in(staging, folder, files)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def drive_settings(drive: Drive) -> dict[str, Any]:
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


def _move_in(staging: Path, folder: Path, names: Iterable[str]) -> None:
    if any(folder.glob("[!.]*")):
        raise RequestError(f"{folder} was written to meanwhile. Choose a new or empty folder.")
    for name in names:
        (staging / name).rename(folder / name)
