"""`manifest.json`: what an output folder holds, and with which settings it was made.

Which tasks are done, as all the runs that share an output folder know it.

`manifest.json` claims the folder from the start. Each worker adds its finished tasks to a journal
of its own, which survives a kill. A run moves all journals into the manifest as it comes and goes.
"""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import msgspec
from filelock import FileLock, Timeout

from devkit.errors import RequestError
from devkit.writing import writing
from tasnir_a2d2.jobs.job import WORK_FOLDER, JobFrame, Output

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
    frames: list[JobFrame]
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


class Journal:
    """The tasks that one worker has finished, a line for each."""

    def __init__(self, root: Path) -> None:
        self._path = root / WORK_FOLDER / f"{uuid.uuid4().hex}.journal"

    def add(self, task: Task) -> None:
        with writing(self._path), self._path.open("ab") as journal:
            journal.write(msgspec.json.encode(task) + b"\n")


class Ledger:
    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root, self._manifest = root, manifest
        self.tasks: dict[int, Task] = {}
        self.summaries: list[str] = []
        self.notes: tuple[str, ...] = ()
        self._work = root / WORK_FOLDER
        # Held while this run lives; the system frees it even after a kill.
        self._presence = FileLock(self._work / f"{uuid.uuid4().hex}.running")

    def __enter__(self) -> Self:
        """Claim an empty folder, or take up one that the same job began."""
        with writing(self.root):
            self._manifest.earlier_in(self.root)  # a folder that is refused gets no lock file
        with self.up_to_date(), writing(self.root):
            self.save()
            if self._is_alone():  # a killed run can leave large parts
                shutil.rmtree(self._work, ignore_errors=True)
                self._work.mkdir(exist_ok=True)
            self._presence.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._presence.release()

    @contextmanager
    def up_to_date(self) -> Iterator[None]:
        """Keep other runs waiting, and learn what they have done."""
        lock = FileLock(self.root / LOCK)
        with writing(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        try:
            with writing(self.root):
                self._read()
            yield
        finally:
            lock.release()

    def record(self, task: Task) -> None:
        """Take note of a task that is in a journal, and remove the files that it no longer has."""
        if earlier := self.tasks.get(task.number):
            self.remove(earlier.sizes.keys() - task.sizes.keys())
        self.tasks[task.number] = task

    def save(self, **state: object) -> None:
        tasks = [self.tasks[number] for number in sorted(self.tasks)]
        state |= {"tasks": tasks, "summaries": self.summaries, "notes": self.notes}
        msgspec.structs.replace(self._manifest, **state).save(self.root)

    def leave(self) -> None:
        """After `save`, and within `up_to_date`. The last run to go tidies up."""
        self._presence.release()
        with writing(self.root):
            if self._is_alone():
                shutil.rmtree(self._work, ignore_errors=True)
                with suppress(PermissionError):  # Windows removes it on release instead
                    (self.root / LOCK).unlink(missing_ok=True)

    def remove(self, names: Iterable[str]) -> None:
        for path in (self.root / name for name in names):
            if path.resolve().is_relative_to(self.root.resolve()):
                with writing(path):
                    path.unlink(missing_ok=True)

    def _read(self) -> None:
        if (earlier := self._manifest.earlier_in(self.root)) is None:
            shutil.rmtree(self._work, ignore_errors=True)
        self._work.mkdir(exist_ok=True)
        self.summaries = earlier.summaries if earlier else []
        self.notes = earlier.notes if earlier else ()
        self.tasks = {task.number: task for task in (earlier.tasks if earlier else [])}
        for journal in sorted(self._work.glob("*.journal"), key=lambda p: p.stat().st_mtime_ns):
            for line in journal.read_bytes().splitlines():
                with suppress(msgspec.DecodeError):  # a kill can cut the last line short
                    task = msgspec.json.decode(line, type=Task)
                    self.tasks[task.number] = task

    def _is_alone(self) -> bool:
        try:
            for path in self._work.glob("*.running"):
                with FileLock(path, timeout=0):
                    pass
        except Timeout:
            return False
        return True
