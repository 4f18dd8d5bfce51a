"""Fetching one file. It gets its name only once it is whole and verified."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from devkit.errors import DataError, reading
from devkit.storage.bucket import Bucket
from devkit.storage.s3 import Entry
from devkit.writing import writing
from tasnir_a2d2.fetching.plan import md5_of

PIECE = 4 << 20  # what a dropped connection can cost; an A2D2 image fits in one
_UNSAFE = re.compile(r"(^|/)[. ]*(/|$)|[\\:\0]")  # also what Windows takes for a way out


def fetch(
    bucket: Bucket, entry: Entry, out: Path, overwrite: bool, advance: Callable[[int], None]
) -> None:
    remote = f"{bucket}/{entry.name}"
    if _UNSAFE.search(entry.name):
        raise DataError(remote, f"has a name that could lead outside {out}, and is left out")
    if _is_there(target := out / entry.name, entry, overwrite):
        advance(entry.size)
        return
    version = hashlib.sha256(repr(entry).encode()).hexdigest()[:16]
    unfinished = target.with_name(f".{version}.part")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        for count in (advance, lambda size: None):  # once more, in case what was there is damaged
            try:
                _complete(unfinished, bucket, entry, count)
                if _matches(unfinished, entry):
                    _is_there(target, entry, overwrite)  # raises if another file appeared meanwhile
                    unfinished.replace(target)
                    return
                unfinished.unlink()
            except FileNotFoundError:  # another download into this folder was quicker
                if not _matches(target, entry):
                    raise
                return
    raise DataError(remote, "arrived twice with another MD5 than the source lists")


def _is_there(target: Path, entry: Entry, overwrite: bool) -> bool:
    with reading(target):
        if not (target.exists() or target.is_symlink()):
            return False
        if target.is_file() and _matches(target, entry):
            return True
    if not overwrite:
        raise DataError(target, "differs from the source and is kept. Replace it with --overwrite")
    return False


def _complete(path: Path, bucket: Bucket, entry: Entry, advance: Callable[[int], None]) -> None:
    """Never in append mode: two downloads of one file must write each byte to the same place."""
    path.touch()
    with path.open("r+b") as stream:
        advance(stream.seek(0, os.SEEK_END))
        for start in range(stream.tell(), entry.size, PIECE):
            stop = min(start + PIECE, entry.size)
            stream.write(bucket.client.get(bucket.prefix + entry.name, entry.etag, start, stop))
            advance(stop - start)


def _matches(path: Path, entry: Entry) -> bool:
    if path.stat().st_size != entry.size:
        return False
    if (expected := md5_of(entry)) is None:
        return True
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == expected
