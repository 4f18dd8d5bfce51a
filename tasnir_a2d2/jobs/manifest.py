"""The record of an output folder: its settings, and which of its tasks are finished.

`manifest.json` is written first, to claim the folder. Each worker appends its finished tasks to its
own journal, which survives a kill. A run merges all journals into the manifest when it starts and
when it ends, so several runs can share one folder.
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

_MANIFEST = "manifest.json"
_LOCK = ".lock"
_VERSION = 1
_IGNORED_FILES = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", WORK_FOLDER, _LOCK}


class Task(msgspec.Struct, omit_defaults=True):
    """The record of some consecutive frames whose files were written together."""

    number: int
    stamp: str
    """A digest of the state of the task's source files."""
    sizes: dict[str, int]
    """The size of each output file in bytes, by its name."""
    frames: list[JobFrame]
    checksums: dict[str, int] = {}
    """The CRC-32 of each file. Release 0.1 recorded none."""
    frames_checksum: int | None = None
    """The CRC-32 of `frames` as JSON, since `Job.finish` builds its files from them."""
    inputs: list[str] | None = None
    """The inputs of each frame, separated by spaces. Release 0.1 did not record them."""
    shared_inputs: dict[str, int] = {}
    """The amounts of other input: `neighbours` counts frames, and `<scene>/bus` counts values."""
    revision: int = 0
    withdrawn: dict[str, str] = {}
    """Error messages by key, if a rerun kept these files because it would have written less."""

    def has_sizes_in(self, root: Path) -> bool:
        """Check that all files of the task exist in the folder `root`, with the recorded sizes."""
        paths = {root / name: size for name, size in self.sizes.items()}
        return all(path.is_file() and path.stat().st_size == size for path, size in paths.items())


class Manifest(msgspec.Struct):
    """The content of `manifest.json`."""

    format: str
    settings: dict[str, Any]
    losses: tuple[str, ...]
    notes: tuple[str, ...] = ()
    version: int = _VERSION
    complete: bool = False
    failed: dict[str, str] = {}
    summaries: list[str] = []
    """The files that `Job.finish` wrote, which belong to no task."""
    tasks: list[Task] = []

    def save(self, root: Path) -> None:
        """Write the manifest atomically into the folder `root`."""
        output = Output(root)
        try:
            output.write(_MANIFEST, msgspec.json.format(msgspec.json.encode(self), indent=1))
            output.commit()
        finally:
            output.discard()

    def earlier_in(self, root: Path) -> "Manifest | None":
        """Read the manifest that an earlier run of the same job left in the folder `root`.

        Returns:
            That manifest, or None if the folder holds no output.

        Raises:
            RequestError: The folder holds other files, or output with other settings.
        """
        if root.exists() and not root.is_dir():
            raise RequestError(f"{root} is a file, but the output is a folder.")
        if not (names := {path.name for path in root.glob("*")} - _IGNORED_FILES):
            return None
        earlier = _read_manifest(root, example=min(names))
        if "keep_hidden" in self.settings:  # release 0.1 lacks it, and its tasks are redone anyway
            earlier.settings.setdefault("keep_hidden", self.settings["keep_hidden"])
        old, new = ({"format": m.format, **m.settings} for m in (earlier, self))
        if old == new:
            return earlier
        if names == {_MANIFEST} and earlier.tasks and not (root / WORK_FOLDER).exists():
            return None  # the earlier run ended without any output
        changed = ", ".join(name for name in old | new if old.get(name) != new.get(name))
        if changed == "selection":
            raise RequestError(
                f"{root} was written from other frames: the selection differs, or the source has "
                "gained or lost files. Nothing in it was changed. Choose a new folder, or run the "
                "same selection on the source as it was."
            )
        raise RequestError(
            f"{root} was written with other settings ({changed}; see its {_MANIFEST}). "
            "Choose a new folder, or delete this one."
        )


def _read_manifest(root: Path, example: str) -> Manifest:
    """Read a folder's manifest. `example` is a file to name in the error if there is none."""
    try:
        manifest = msgspec.json.decode((root / _MANIFEST).read_bytes(), type=Manifest)
    except FileNotFoundError:
        raise RequestError(
            f"{root} holds files that this command did not write, such as {example}. "
            "Choose a new or empty folder."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(
            f"{root / _MANIFEST} is damaged, or this command did not write it ({error}). "
            "Choose a new or empty folder."
        ) from None
    if manifest.version > _VERSION:
        raise RequestError(f"{root} is from a later release of tasnir-a2d2. Upgrade to resume it.")
    return manifest


class Journal:
    """A file with one line for each task that one worker has finished."""

    def __init__(self, root: Path) -> None:
        self._path = root / WORK_FOLDER / f"{uuid.uuid4().hex}.journal"

    def add(self, task: Task) -> None:
        """Append a finished task to the file."""
        with writing(self._path), self._path.open("ab") as journal:
            journal.write(msgspec.json.encode(task) + b"\n")


class Ledger:
    """One run's access to the manifest and journals of a folder that other runs may share.

    Attributes:
        root: The output folder.
        tasks: The finished tasks by number, as last read or recorded.
        summaries: The files that `Job.finish` wrote.
        notes: The job's warnings about the output.
    """

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root, self._manifest = root, manifest
        self.tasks: dict[int, Task] = {}
        self.summaries: list[str] = []
        self.notes: tuple[str, ...] = ()
        self._work = root / WORK_FOLDER
        # This lock shows that the run is alive. The system releases it even after a kill.
        self._running_lock = FileLock(self._work / f"{uuid.uuid4().hex}.running")

    def __enter__(self) -> Self:
        """Claim an empty folder, or resume one that the same job started."""
        with writing(self.root):
            self._manifest.earlier_in(self.root)  # a folder that is refused gets no lock file
        with self.locked(), writing(self.root):
            self.save()
            if self._is_alone():  # a killed run can leave large temporary files
                shutil.rmtree(self._work, ignore_errors=True)
                self._work.mkdir(exist_ok=True)
            self._running_lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._running_lock.release()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other runs, and read which tasks they have finished."""
        lock = FileLock(self.root / _LOCK)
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
        """Add a task that a worker finished, and delete the files that only its old version had."""
        if earlier := self.tasks.get(task.number):
            self.remove(earlier.sizes.keys() - task.sizes.keys())
        self.tasks[task.number] = task

    def save(self, **state: object) -> None:
        """Write the manifest with all known tasks. `state` sets its other fields."""
        tasks = [self.tasks[number] for number in sorted(self.tasks)]
        state |= {"tasks": tasks, "summaries": self.summaries, "notes": self.notes}
        msgspec.structs.replace(self._manifest, **state).save(self.root)

    def leave(self) -> None:
        """End this run, after `save` and inside `locked`. The last run deletes the work files."""
        self._running_lock.release()
        with writing(self.root):
            if self._is_alone():
                shutil.rmtree(self._work, ignore_errors=True)
                with suppress(PermissionError):  # Windows removes it on release instead
                    (self.root / _LOCK).unlink(missing_ok=True)

    def remove(self, names: Iterable[str]) -> None:
        """Delete output files by name, but never a file outside the folder."""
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
        """Check that no other run is working in the folder."""
        try:
            for path in self._work.glob("*.running"):
                with FileLock(path, timeout=0):
                    pass
        except Timeout:
            return False
        return True
