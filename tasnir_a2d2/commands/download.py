"""Downloading a part of A2D2 from Audi's per-file mirror.

Fetching one file. It gets its name only once it is whole and verified.

Fetching many files at once.
"""

import hashlib
import os
import re
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from multiprocessing.pool import ThreadPool
from os import PathLike
from pathlib import Path

from devkit.core.dataset import Names, listed
from devkit.errors import DataError, Error, RequestError, reading
from devkit.reporting import progress_bar
from devkit.storage.locations import is_url
from devkit.storage.s3 import MIRROR, Bucket, ObjectInfo, UnreachableError
from devkit.writing import WriteError, writing
from tasnir_a2d2.fetching import Choice, Download, chosen_files, md5_of, readable, sample_files


def download(
    out: str | PathLike[str],
    *,
    subset: str | None = None,
    scene: Names | None = None,
    camera: Names | None = None,
    modality: Names | None = None,
    split: str | None = None,
    limit: int | None = None,
    sample: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    workers: int = 8,
    source: str = f"s3://{MIRROR}",
    announce: Callable[[Download], object] = lambda download: None,
) -> Download:
    """Fetch frames in A2D2's own layout, with the calibration and licence. The same call resumes.

    Args:
        subset: `labelled`, `boxes` or `drives`. It is `labelled` unless scenes are named.
        modality: Of image, label, instances, lidar, boxes and bus; all by default.
        limit: At most this many frames, in key order.
        sample: Instead of a selection, about 100 MB of labelled frames and of a drive.
        overwrite: Replace files that differ from the mirror's. Otherwise they are kept, and fail.
        source: Another bucket, or a folder in one, that is laid out like Audi's.
        announce: Is told the files and their size, before any is fetched.
    """
    choice = Choice(subset, listed(scene), listed(camera), listed(modality), split, limit)
    if sample and choice != Choice():
        raise RequestError("The sample is a selection of its own; leave out the others.")
    if workers < 1:
        raise RequestError(f"workers must be at least 1, not {workers}.")
    folder, bucket = Path(out).expanduser().absolute(), Bucket.at(source)
    if is_url(out) or folder.is_file():
        raise RequestError(f"{out} is no folder on this machine; name one to download into.")
    bucket.require_files()
    planned = Download.of(folder, sample_files(bucket) if sample else chosen_files(bucket, choice))
    announce(planned)
    if not dry_run:
        fetch_all(bucket, planned, workers, overwrite)
    return planned


PIECE = 4 << 20  # what a dropped connection can cost; an A2D2 image fits in one
_UNSAFE = re.compile(r"(^|/)[. ]*(/|$)|[\\:\0]")  # also what Windows takes for a way out


def fetch(
    bucket: Bucket, entry: ObjectInfo, out: Path, overwrite: bool, advance: Callable[[int], None]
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


def _is_there(target: Path, entry: ObjectInfo, overwrite: bool) -> bool:
    with reading(target):
        if not (target.exists() or target.is_symlink()):
            return False
        if target.is_file() and _matches(target, entry):
            return True
    if not overwrite:
        raise DataError(target, "differs from the source and is kept. Replace it with --overwrite")
    return False


def _complete(
    path: Path, bucket: Bucket, entry: ObjectInfo, advance: Callable[[int], None]
) -> None:
    """Never in append mode: two downloads of one file must write each byte to the same place."""
    path.touch()
    with path.open("r+b") as stream:
        advance(stream.seek(0, os.SEEK_END))
        for start in range(stream.tell(), entry.size, PIECE):
            stop = min(start + PIECE, entry.size)
            stream.write(bucket.client.get(bucket.prefix + entry.name, entry.etag, start, stop))
            advance(stop - start)


def _matches(path: Path, entry: ObjectInfo) -> bool:
    if path.stat().st_size != entry.size:
        return False
    if (expected := md5_of(entry)) is None:
        return True
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == expected


_LISTED = 20
_MOST_UNANSWERED = 16  # files in a row, after which the connection counts as down
_MEGABYTE = 1_000_000


def fetch_all(bucket: Bucket, download: Download, workers: int, overwrite: bool) -> None:
    """A file that fails does not stop the others."""
    _require_room(download)
    with progress_bar("Downloading, in MB", download.total_bytes // _MEGABYTE) as advance:
        queue = _Queue(bucket, download, overwrite, advance)
        with ThreadPool(workers) as pool:  # an executor would make Ctrl-C wait for stalled requests
            try:
                list(pool.imap_unordered(lambda _: queue.work(), range(workers)))
            finally:
                queue.stopped = True
    if failed := sorted(queue.failed):
        lines = [f"  {cause}" for cause in failed[:_LISTED]] + ["  ..."] * (len(failed) > _LISTED)
        title = f"{len(failed):,} of {len(download.files):,} files failed:"
        raise Error("\n".join([title, *lines, "The same command fetches what is missing."]))


class _Queue:
    def __init__(
        self, bucket: Bucket, download: Download, overwrite: bool, advance: Callable[[int], None]
    ) -> None:
        self.failed: list[str] = []
        self.stopped = False
        self._bucket, self._out, self._overwrite = bucket, download.out, overwrite
        self._waiting, self._advance, self._lock = iter(download.files), advance, threading.Lock()
        self._bytes = self._unanswered = 0

    def work(self) -> None:
        for entry in self._waiting:
            try:
                fetch(self._bucket, entry, self._out, self._overwrite, self._count)
                self._unanswered = 0
            except DataError as error:
                self.failed.append(str(error))
                self._unanswered += isinstance(error, UnreachableError)
                if self._unanswered >= _MOST_UNANSWERED:
                    raise Error(f"{error}, and run the same command again to resume.") from error

    def _count(self, size: int) -> None:
        if self.stopped:  # by Ctrl-C or another worker's error, so within one piece
            raise CancelledError
        with self._lock:
            self._advance((self._bytes + size) // _MEGABYTE - self._bytes // _MEGABYTE)
            self._bytes += size


def _require_room(download: Download) -> None:
    with writing(download.out):
        download.out.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(download.out).free
    if download.missing_bytes > free:
        raise WriteError(
            f"{download.out} has {readable(free)} free, but {readable(download.missing_bytes)} "
            "are to be fetched. Select less, or choose another disk."
        )
