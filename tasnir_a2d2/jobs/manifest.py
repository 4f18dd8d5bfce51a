"""`manifest.json`: what an output folder holds, and with which settings it was made."""

from pathlib import Path
from typing import Any

import msgspec

from devkit.errors import RequestError
from tasnir_a2d2.jobs.job import Frame
from tasnir_a2d2.jobs.output import WORK_FOLDER, Output

MANIFEST = "manifest.json"
LOCK = ".lock"
VERSION = 1
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", WORK_FOLDER, LOCK}


class Task(msgspec.Struct, omit_defaults=True):
    number: int
    stamp: str
    """A digest of the state of its source files."""
    sizes: dict[str, int]
    frames: list[Frame]
    withdrawn: dict[str, str] = {}
    """By key, the failures for which it left an earlier run's files, rather than lose a frame."""


class Manifest(msgspec.Struct):
    format: str
    settings: dict[str, Any]
    losses: tuple[str, ...]
    version: int = VERSION
    complete: bool = False
    failed: dict[str, str] = {}
    summaries: list[str] = []
    """The files that describe the whole, and belong to no task."""
    tasks: list[Task] = []

    def save(self, root: Path) -> None:
        output = Output(root)
        try:
            output.write(MANIFEST, msgspec.json.format(msgspec.json.encode(self), indent=1))
            output.commit()
        finally:
            output.discard()

    def earlier_in(self, root: Path) -> "Manifest | None":
        """What the same job left there, or None if the folder is free. Any other is refused."""
        if root.exists() and not root.is_dir():
            raise RequestError(f"{root} is a file, but the output is a folder.")
        if not (names := {path.name for path in root.glob("*")} - _CLUTTER):
            return None
        earlier = _read(root, example=min(names))
        old, new = ({"format": m.format, **m.settings} for m in (earlier, self))
        if old == new:
            return earlier
        if names == {MANIFEST} and earlier.tasks and not (root / WORK_FOLDER).exists():
            return None  # it ended with nothing to show
        changed = ", ".join(name for name in old | new if old.get(name) != new.get(name))
        raise RequestError(
            f"{root} was written with other settings ({changed}; see its {MANIFEST}). "
            "Choose a new folder, or delete this one."
        )


def _read(root: Path, example: str) -> Manifest:
    try:
        manifest = msgspec.json.decode((root / MANIFEST).read_bytes(), type=Manifest)
    except (FileNotFoundError, msgspec.DecodeError):
        raise RequestError(
            f"{root} holds files that this command did not write, such as {example}. "
            "Choose a new or empty folder."
        ) from None
    if manifest.version > VERSION:
        raise RequestError(f"{root} is from a later release of tasnir-a2d2. Upgrade to resume it.")
    return manifest
