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
    """The record of a span of frames, whose files were written together."""

    number: int
    stamp: str
    """A digest of the state of its source files."""
    sizes: dict[str, int]
    frames: list[Frame]
    checksums: dict[str, int] = {}
    """The CRC-32 of each file. Release 0.1 recorded none."""
    frames_checksum: int | None = None
    """The CRC-32 of `frames` as JSON, since the files about the whole are made from them."""
    inputs: list[str] | None = None
    """For each frame, the parts of the source that it was written from. Release 0.1 has None."""
    shared_inputs: dict[str, int] = {}
    """How much it drew on besides: `neighbours` in frames, and each `<scene>/bus` in values."""
    revision: int = 0
    withdrawn: dict[str, str] = {}
    """The causes by key, if a rerun would have written less and so left these files alone."""

    def has_sizes_in(self, root: Path) -> bool:
        paths = {root / name: size for name, size in self.sizes.items()}
        return all(path.is_file() and path.stat().st_size == size for path, size in paths.items())


class Manifest(msgspec.Struct):
    format: str
    settings: dict[str, Any]
    losses: tuple[str, ...]
    notes: tuple[str, ...] = ()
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
        if "keep_hidden" in self.settings:  # release 0.1 lacks it, and its tasks are redone anyway
            earlier.settings.setdefault("keep_hidden", self.settings["keep_hidden"])
        old, new = ({"format": m.format, **m.settings} for m in (earlier, self))
        if old == new:
            return earlier
        if names == {MANIFEST} and earlier.tasks and not (root / WORK_FOLDER).exists():
            return None  # it ended with nothing to show
        changed = ", ".join(name for name in old | new if old.get(name) != new.get(name))
        if changed == "selection":
            raise RequestError(
                f"{root} was written from other frames: the selection differs, or the source has "
                "gained or lost files. Nothing in it was changed. Choose a new folder, or run the "
                "same selection on the source as it was."
            )
        raise RequestError(
            f"{root} was written with other settings ({changed}; see its {MANIFEST}). "
            "Choose a new folder, or delete this one."
        )


def _read(root: Path, example: str) -> Manifest:
    try:
        manifest = msgspec.json.decode((root / MANIFEST).read_bytes(), type=Manifest)
    except FileNotFoundError:
        raise RequestError(
            f"{root} holds files that this command did not write, such as {example}. "
            "Choose a new or empty folder."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(
            f"{root / MANIFEST} is damaged, or this command did not write it ({error}). "
            "Choose a new or empty folder."
        ) from None
    if manifest.version > VERSION:
        raise RequestError(f"{root} is from a later release of tasnir-a2d2. Upgrade to resume it.")
    return manifest
