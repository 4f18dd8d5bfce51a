"""Turns a path or URL that the user gives into a store or a file."""

import re
import shlex
from os import PathLike, fspath
from pathlib import Path

from devkit.errors import RequestError, reading
from devkit.storage.folder import Folder, file_at
from devkit.storage.store import File, Store
from devkit.storage.tar import Tar

Location = str | PathLike[str]

_UNPACK_COMMANDS = {
    b"\x1f\x8b": "tar -xzf",
    b"BZh": "tar -xjf",
    b"\xfd7zXZ\0": "tar -xJf",
    b"\x28\xb5\x2f\xfd": "tar --zstd -xf",
    b"PK\x03\x04": "unzip",
    b"7z\xbc\xaf": "7z x",
}
_TAR_MAGIC = slice(257, 262)


def is_url(location: Location) -> bool:
    """Check whether a location is an `s3://` URL."""
    return fspath(location).lower().startswith("s3:/")


def store_at(location: Location) -> Store:
    """Open a folder, tar or `s3://` URL as a store, or raise a `RequestError` that says why not."""
    if is_url(location):
        from devkit.storage.s3 import Bucket

        bucket = Bucket.at(fspath(location))
        bucket.require_files()
        return bucket
    if re.match(r"[A-Za-z]{2,5}://", fspath(location)):
        raise RequestError(f"{fspath(location)}: only s3://bucket/folder URLs can be opened.")
    path = Path(location).expanduser().absolute()
    with reading(path):
        is_folder, is_file = path.is_dir(), path.is_file()
    if not (is_folder or is_file):
        if path.exists():
            raise RequestError(f"{path} is not a regular file.")
        cause = "is a link that cannot be followed" if path.is_symlink() else "does not exist"
        raise RequestError(f"{path} {cause}.")
    return Folder(path) if is_folder else _tar_at(path)


def file_in(location: Location, name: str) -> File:
    """Return the file at a location or, if that is a folder, the file called `name` in it."""
    if not is_url(location):
        is_folder = Path(location).expanduser().is_dir()
        return file_at(Path(location) / name if is_folder else location)
    url = fspath(location)
    folder, _, name = url.rpartition("/") if url.endswith(Path(name).suffix) else (url, "", name)
    return File(store_at(folder), name)


def _tar_at(path: Path) -> Tar:
    with reading(path), path.open("rb") as stream:
        head = stream.read(_TAR_MAGIC.stop)
    if head[_TAR_MAGIC] != b"ustar":
        for command in (text for magic, text in _UNPACK_COMMANDS.items() if head.startswith(magic)):
            raise RequestError(
                f"{path} is compressed, so it cannot be read in place. "
                f"Unpack it: {command} {shlex.quote(str(path))}"
            )
        if path.suffix.lower() != ".tar":
            raise RequestError(f"{path} is a file, but not a tar. Give the folder that holds it.")
    return Tar.at(path)
