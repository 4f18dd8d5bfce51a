"""`download` fetches a part of A2D2 from Audi's bucket, which holds each file separately.

Several threads fetch the files. Each file grows under a hidden name, and gets its own name only
when it is complete and verified, so a download can be stopped and resumed at any moment.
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
from tasnir_a2d2.fetching import Download, DownloadSelection, format_size, md5_of, sample_files

_CHUNK_BYTES = 4 << 20  # a dropped connection loses at most this; an A2D2 image fits in one
_UNSAFE = re.compile(r"(^|/)[. ]*(/|$)|[\\:\0]")  # names that can leave a folder, also on Windows
_MAX_LISTED = 20
_MAX_UNANSWERED = 16  # after this many files in a row, the connection counts as down
_MEGABYTE = 1_000_000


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
    """Download frames in A2D2's own layout, with the calibration and the licence.

    The same call resumes a download that was stopped.

    Args:
        out: The folder to download into. Several downloads into one folder add up.
        subset: `labelled`, `boxes` or `drives`. The default is `labelled`, unless scenes are named.
        scene: One or more scenes, such as `20180810_150607`. The default is all of the subset.
        camera: One or more cameras, such as `front_center`. The default is all.
        modality: One or more of `image`, `label`, `instances`, `lidar`, `boxes` and `bus`. The
            default is all. A frame is selected if it has any of them.
        split: A split, such as `val`, `xmuda/test` or `FILE.toml/NAME`.
        limit: The largest number of frames. The first ones in key order are taken.
        sample: Fetch about 100 MB of labelled frames and of a drive, instead of a selection.
        dry_run: Only list the files, and write nothing.
        overwrite: Replace local files that differ from the bucket's. Otherwise they are kept, and
            reported as failed.
        workers: The number of files that are fetched at the same time.
        source: The `s3://` URL of another bucket, or of a folder in one, with Audi's layout. A
            private bucket needs the `s3` extra and AWS credentials.
        announce: A function that receives the plan before any file is fetched.

    Returns:
        The selected files and their size.

    Raises:
        RequestError: An argument is invalid, or names an unknown scene, camera or split.
        MissingError: No frame matches the selection.
        DataError: The bucket cannot be reached or listed.
        Error: Some files failed, or `out` cannot be written or has too little space.
    """
    selection = DownloadSelection(
        subset, listed(scene), listed(camera), listed(modality), split, limit
    )
    if sample and selection != DownloadSelection():
        raise RequestError(
            "The sample is a fixed selection, so leave out the other selection options."
        )
    if workers < 1:
        raise RequestError(f"workers must be at least 1, not {workers}.")
    folder, bucket = Path(out).expanduser().absolute(), Bucket.at(source)
    if is_url(out) or folder.is_file():
        raise RequestError(f"{out} is not a folder on this machine. Name one to download into.")
    bucket.require_files()
    planned = Download.of(folder, sample_files(bucket) if sample else selection.files_in(bucket))
    announce(planned)
    if not dry_run:
        _fetch_all(bucket, planned, workers, overwrite)
    return planned


def _fetch_all(bucket: Bucket, download: Download, workers: int, overwrite: bool) -> None:
    """Fetch the files of a plan in parallel. A file that fails does not stop the others."""
    _require_space(download)
    with progress_bar("Downloading (MB)", download.total_bytes // _MEGABYTE) as advance:
        queue = _DownloadQueue(bucket, download, overwrite, advance)
        with ThreadPool(workers) as pool:  # an executor would make Ctrl-C wait for stalled requests
            try:
                list(pool.imap_unordered(lambda _: queue.work(), range(workers)))
            finally:
                queue.stopped = True
    if failed := sorted(queue.failed):
        lines = [f"  {cause}" for cause in failed[:_MAX_LISTED]] + ["  ..."] * (
            len(failed) > _MAX_LISTED
        )
        title = f"{len(failed):,} of {len(download.files):,} files failed:"
        raise Error("\n".join([title, *lines, "The same command fetches what is missing."]))


class _DownloadQueue:
    """The files that still wait, and the progress and failures that the threads share."""

    def __init__(
        self, bucket: Bucket, download: Download, overwrite: bool, advance: Callable[[int], None]
    ) -> None:
        self.failed: list[str] = []
        self.stopped = False
        self._bucket, self._out, self._overwrite = bucket, download.out, overwrite
        self._waiting, self._advance, self._lock = iter(download.files), advance, threading.Lock()
        self._bytes = self._unanswered = 0

    def work(self) -> None:
        """Fetch waiting files until none is left. Each thread calls this once."""
        for entry in self._waiting:
            try:
                _fetch_file(self._bucket, entry, self._out, self._overwrite, self._count)
                self._unanswered = 0
            except DataError as error:
                self.failed.append(str(error))
                self._unanswered += isinstance(error, UnreachableError)
                if self._unanswered >= _MAX_UNANSWERED:
                    raise Error(f"{error}, and run the same command again to resume.") from error

    def _count(self, size: int) -> None:
        if self.stopped:  # Ctrl-C or another worker's error stops this one within one chunk
            raise CancelledError
        with self._lock:
            self._advance((self._bytes + size) // _MEGABYTE - self._bytes // _MEGABYTE)
            self._bytes += size


def _require_space(download: Download) -> None:
    with writing(download.out):
        download.out.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(download.out).free
    if download.missing_bytes > free:
        raise WriteError(
            f"{download.out} has {format_size(free)} free, but the download needs "
            f"{format_size(download.missing_bytes)}. Select less, or choose another disk."
        )


def _fetch_file(
    bucket: Bucket, entry: ObjectInfo, out: Path, overwrite: bool, advance: Callable[[int], None]
) -> None:
    """Fetch and verify one file, unless it is already in `out`. `advance` counts its bytes."""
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
        for count in (advance, lambda size: None):  # twice, in case the first part was damaged
            try:
                _fetch_rest(unfinished, bucket, entry, count)
                if _matches(unfinished, entry):
                    _is_there(target, entry, overwrite)  # raises if another file appeared meanwhile
                    unfinished.replace(target)
                    return
                unfinished.unlink()
            except FileNotFoundError:  # another download into this folder was quicker
                if not _matches(target, entry):
                    raise
                return
    raise DataError(remote, "was fetched twice, but its MD5 differs from the one in the listing")


def _is_there(target: Path, entry: ObjectInfo, overwrite: bool) -> bool:
    """Check whether the right file exists. A different one raises, unless it may be replaced."""
    with reading(target):
        if not (target.exists() or target.is_symlink()):
            return False
        if target.is_file() and _matches(target, entry):
            return True
    if not overwrite:
        raise DataError(target, "differs from the source and is kept. Replace it with --overwrite")
    return False


def _fetch_rest(
    path: Path, bucket: Bucket, entry: ObjectInfo, advance: Callable[[int], None]
) -> None:
    """Fetch the missing end of a partial file."""
    path.touch()
    # Not in append mode: two downloads of one file must write each byte to the same place.
    with path.open("r+b") as stream:
        advance(stream.seek(0, os.SEEK_END))
        for start in range(stream.tell(), entry.size, _CHUNK_BYTES):
            stop = min(start + _CHUNK_BYTES, entry.size)
            stream.write(bucket.client.get(bucket.prefix + entry.name, entry.etag, start, stop))
            advance(stop - start)


def _matches(path: Path, entry: ObjectInfo) -> bool:
    """Check a local file against the size and, if there is one, the MD5 in the listing."""
    if path.stat().st_size != entry.size:
        return False
    if (expected := md5_of(entry)) is None:
        return True
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == expected
