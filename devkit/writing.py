"""Writing safely: never into a data set, and a file has its name only once it is whole."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from devkit.errors import Error, RequestError


class WriteError(Error):
    """The output cannot be written, so there is no use in going on."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror or error}") from error


def outside(roots: Iterable[str], out: str | Path) -> Path:
    """The output's absolute path, which must not lie in the data set with these roots."""
    path = Path(out).expanduser().absolute()
    for root in roots:
        # A data set may reach its parts through links, so both spellings of the path count.
        as_typed = Path(os.path.normpath(path)).is_relative_to(os.path.normpath(root))
        if as_typed or path.resolve().is_relative_to(Path(root).resolve()):
            raise RequestError(f"{path} lies inside the data set {root}. Write somewhere else.")
    return path


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary path with the same ending, which becomes `path` if all goes well."""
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
    with atomic(path) as temporary:
        temporary.write_bytes(content)
