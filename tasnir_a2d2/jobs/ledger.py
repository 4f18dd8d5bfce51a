"""Which tasks are done, as all the runs that share an output folder know it.

`manifest.json` claims the folder from the start. Each worker adds its finished tasks to a journal
of its own, which survives a kill. A run moves all journals into the manifest as it comes and goes.
"""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec
from filelock import FileLock, Timeout

from devkit.writing import writing
from tasnir_a2d2.jobs.manifest import LOCK, Manifest, Task
from tasnir_a2d2.jobs.output import WORK_FOLDER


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
