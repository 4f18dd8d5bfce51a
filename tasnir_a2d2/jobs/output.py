"""The files that a task writes."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from devkit.errors import RequestError
from devkit.writing import writing

WORK_FOLDER = ".unfinished"


class Output:
    """The files of one task. They appear together, when it commits."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.staged: dict[str, Path] = {}

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """A temporary path for the file that `name` gives, relative to the output folder."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise RequestError(f"{name} would lie outside {self.root}.")
        self.staged[name] = self.root / WORK_FOLDER / f"{uuid.uuid4().hex}.part"
        with writing(self.root / name):
            yield self.staged[name]

    def write(self, name: str, content: bytes | str) -> None:
        with self.file(name) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def discard(self, keep: int = 0) -> None:
        """Drop all staged files but the first `keep`."""
        for name in list(self.staged)[keep:]:
            self.staged.pop(name).unlink(missing_ok=True)

    def commit(self) -> None:
        """Give the files their names."""
        for name in list(self.staged):
            with writing(path := self.root / name):
                path.parent.mkdir(parents=True, exist_ok=True)
                self.staged[name].replace(path)
            del self.staged[name]
