"""One pass over a tar's headers."""

import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from devkit import progress
from devkit.errors import DataError, reading
from devkit.storage.names import is_hidden

Spans = dict[str, tuple[int, int]]
"""By path, where a file's content starts in the tar, and its size."""

_MOST_LINK_STEPS = 8
_MOST_PADDING = 4 << 20
_MEGABYTE = 1_000_000
_FIRST_FILES = 50


def scan(path: Path, size: int) -> tuple[Spans, str | None, list[str]]:
    """List a tar's whole, visible files. Of two with the same name, the later wins.

    Returns:
        The files, a message if the tar is cut off, and the links that lead to no file.
    """
    spans: Spans = {}
    links: dict[str, str | None] = {}
    with reading(path, "a tar"), path.open("rb") as stream, _opened(stream, path) as archive:
        end, name = 0, ""
        for member in _members(archive, stream, path.name, size):
            name, end = _normal(member.name), archive.offset
            spans.pop(name, None)
            links.pop(name, None)
            if member.islnk() and (target := _normal(member.linkname)) in spans:
                spans[name] = spans[target]
            elif member.isreg() and not member.issparse():
                if member.offset_data + member.size <= size:
                    spans[name] = member.offset_data, member.size
            elif not member.isdir():
                links[name] = _target(name, member)
        stream.seek(min(end, size))
        if len(rest := stream.read(_MOST_PADDING)) == _MOST_PADDING:
            spans.pop(name, None)  # a download that reserved its space may have stopped inside it
        lost_links = _follow(links, spans)
    visible = {name: span for name, span in spans.items() if _is_visible(name)}
    return visible, _bad_end(rest, min(end, size)), lost_links


def is_unpacked(path: Path) -> bool:
    """Whether the tar's first files lie beside it, or in a folder that is named after it."""
    with suppress(tarfile.TarError, OSError), tarfile.open(path, "r:") as archive:
        names = (_normal(member.name) for member in archive if member.isfile())
        first = list(islice(filter(_is_visible, names), _FIRST_FILES))
        folders = path.parent, path.with_suffix("")
        return bool(first) and any(all((f / name).is_file() for name in first) for f in folders)
    return False


def _opened(stream: BinaryIO, path: Path) -> tarfile.TarFile:
    try:
        return tarfile.TarFile(fileobj=stream, encoding="utf-8")
    except tarfile.ReadError as error:
        raise DataError(path, f"is no tar, or cut off at its start ({error})") from error


def _members(
    archive: tarfile.TarFile, stream: BinaryIO, name: str, size: int
) -> Iterator[tarfile.TarInfo]:
    title, done = f"Indexing {name} once, in MB", 0
    with progress.bar(title, size // _MEGABYTE) as advance, suppress(tarfile.ReadError):
        # It stops at a bad header, which `_bad_end` tells.
        while member := archive.next() or _first_of_next_tar(archive, stream):
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            yield member
            if steps := member.offset // _MEGABYTE - done:
                advance(steps)
                done += steps
        advance(size // _MEGABYTE - done)


def _first_of_next_tar(archive: tarfile.TarFile, stream: BinaryIO) -> tarfile.TarInfo | None:
    """Go on after the closing zeros, since tars that were joined with `cat` follow each other."""
    stream.seek(archive.offset)
    rest = stream.read(_MOST_PADDING)
    blocks = (len(rest) - len(rest.lstrip(b"\0"))) // tarfile.BLOCKSIZE
    if blocks < 2 or blocks * tarfile.BLOCKSIZE == len(rest):
        return None
    archive.offset += blocks * tarfile.BLOCKSIZE
    return archive.next()


def _bad_end(rest: bytes, end: int) -> str | None:
    """`rest` follows the last member. A whole tar has some zeros there, and nothing else."""
    if tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING and not rest.strip(b"\0"):
        return None
    cause = "is cut off" if len(rest) < _MOST_PADDING else "is cut off or damaged"
    return (
        f"{cause} at byte {end:,}. The whole files before that are read; "
        "finish its download, or download it again, to get the rest"
    )


def _target(name: str, member: tarfile.TarInfo) -> str | None:
    if member.issym() and not member.linkname.startswith("/"):
        return posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
    return _normal(member.linkname) if member.islnk() else None


def _follow(links: dict[str, str | None], spans: Spans) -> list[str]:
    """Give each link the span of its file, and return the links that have none."""
    for _ in range(_MOST_LINK_STEPS):
        spans.update({name: spans[target] for name, target in links.items() if target in spans})
    return [name for name in links if name not in spans and _is_visible(name)]


def _normal(name: str) -> str:
    """Without `./`, `../` or `/` in front."""
    return posixpath.normpath("/" + name.lstrip("/"))[1:]


def _is_visible(name: str) -> bool:
    return not any(map(is_hidden, name.split("/")))
