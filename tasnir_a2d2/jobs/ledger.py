"""What an output folder holds, and with which settings it was made.

`manifest.json` claims the folder from the start. Finished tasks go into a journal, which survives
a kill, and move into the manifest at the end.
"""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from devkit.errors import RequestError
from devkit.writing import writing
from tasnir_a2d2.jobs.job import Frame
from tasnir_a2d2.jobs.output import WORK_FOLDER, Output

MANIFEST = "manifest.json"
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", WORK_FOLDER}


class Task(msgspec.Struct):
    number: int
    stamp: str
    """A digest of the state of its source files."""
    sizes: dict[str, int]
    frames: list[Frame]


class Manifest(msgspec.Struct):
    format: str
    settings: dict[str, Any]
    losses: tuple[str, ...]
    complete: bool = False
    failed: dict[str, str] = {}
    tasks: list[Task] = []


class Ledger:
    def __init__(self, root: Path, manifest: Manifest) -> None:
        """Claim an empty folder, or take up one that the same job began."""
        self.root, self._manifest = root, manifest
        self._work = root / WORK_FOLDER
        self._journal = self._work / f"{uuid.uuid4().hex}.journal"
        with writing(root):
            earlier = self._earlier_manifest()
            self._work.mkdir(parents=True, exist_ok=True)
            self.tasks = {task.number: task for task in (earlier.tasks if earlier else [])}
            self.read_journals()
        self._save(tasks=list(self.tasks.values()))

    def read_journals(self) -> None:
        for journal in sorted(self._work.glob("*.journal"), key=lambda p: p.stat().st_mtime_ns):
            for line in journal.read_bytes().splitlines():
                with suppress(msgspec.DecodeError):  # a kill can cut the last line short
                    task = msgspec.json.decode(line, type=Task)
                    self.tasks[task.number] = task

    def is_whole(self, task: Task) -> bool:
        paths = {self.root / name: size for name, size in task.sizes.items()}
        return all(path.is_file() and path.stat().st_size == size for path, size in paths.items())

    def record(self, task: Task) -> None:
        with writing(self._journal):
            if earlier := self.tasks.get(task.number):
                for name in earlier.sizes.keys() - task.sizes.keys():
                    if (self.root / name).resolve().is_relative_to(self.root.resolve()):
                        (self.root / name).unlink(missing_ok=True)
            with self._journal.open("ab") as journal:
                journal.write(msgspec.json.encode(task) + b"\n")
        self.tasks[task.number] = task

    def close(self, failed: dict[str, str]) -> None:
        tasks = [self.tasks[number] for number in sorted(self.tasks)]
        self._save(complete=not failed, failed=failed, tasks=tasks)
        shutil.rmtree(self._work, ignore_errors=True)

    def _save(self, **state: object) -> None:
        manifest = msgspec.structs.replace(self._manifest, **state)
        output = Output(self.root)
        output.write(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest), indent=1))
        output.commit()

    def _earlier_manifest(self) -> Manifest | None:
        if self.root.exists() and not self.root.is_dir():
            raise RequestError(f"{self.root} is a file, but the output is a folder.")
        names = {path.name for path in self.root.glob("*")} - _CLUTTER
        if not names:
            shutil.rmtree(self._work, ignore_errors=True)
            return None
        try:
            earlier = msgspec.json.decode((self.root / MANIFEST).read_bytes(), type=Manifest)
        except (FileNotFoundError, msgspec.DecodeError):
            raise RequestError(
                f"{self.root} holds files that this command did not write, such as {min(names)}. "
                "Choose a new or empty folder."
            ) from None
        old, new = ({"format": m.format, **m.settings} for m in (earlier, self._manifest))
        if old == new:
            return earlier
        if names == {MANIFEST} and earlier.tasks:  # it ended with nothing to show
            shutil.rmtree(self._work, ignore_errors=True)
            return None
        changed = ", ".join(name for name in old | new if old.get(name) != new.get(name))
        raise RequestError(
            f"{self.root} was written with other settings ({changed}; see its {MANIFEST}). "
            "Choose a new folder, or delete this one."
        )
