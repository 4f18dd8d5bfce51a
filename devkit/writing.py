"""Safe output: never inside a data set, by one command at a time, and with atomic writes."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from devkit.errors import Error, RequestError

LOCK_FILE = ".running"
"""The file that `exclusive` locks. A killed process leaves it behind, which does no harm."""


class WriteError(Error):
    """The output cannot be written, so the command must stop."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror or error}") from error


def require_outside(roots: Iterable[str], out: str | Path) -> Path:
    """Return the absolute path of `out`, or raise a `RequestError` if it lies in one of `roots`."""
    path = Path(out).expanduser().absolute()
    resolved = Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links
    for root in roots:
        # A data set may reach its parts through links, so both spellings of the path count.
        as_typed = Path(os.path.normpath(path)).is_relative_to(os.path.normpath(root))
        if as_typed or resolved.is_relative_to(os.path.realpath(root)):
            raise RequestError(f"{path} lies inside the data set {root}. Write somewhere else.")
    return path


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Create an output folder, and keep other commands out of it until the block ends.

    The system releases the lock of a killed process. A folder that was created here and is still
    empty at the end is removed.

    Raises:
        RequestError: Another command holds the folder, or it is a file.
        WriteError: The folder cannot be written.
    """
    from filelock import FileLock, Timeout  # slow to import, and reading data does not need it

    lock = FileLock(folder / LOCK_FILE, timeout=0)
    with writing(folder):
        if folder.is_file():
            raise RequestError(f"{folder} is a file, but the output is a folder.")
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise RequestError(
                f"{folder} is in use by another a2d2 command that is still running. "
                "Wait for it, stop it, or choose another folder."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes the file on release instead
            (folder / LOCK_FILE).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` on success."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_file(path: Path, content: bytes | memoryview) -> None:
    """Write a file atomically, and create its folder if necessary."""
    with atomic(path) as temporary:
        temporary.write_bytes(content)
