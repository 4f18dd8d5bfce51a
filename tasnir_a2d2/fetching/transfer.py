"""Fetching many files at once."""

import shutil
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from multiprocessing.pool import ThreadPool

from devkit.errors import DataError, Error
from devkit.storage.bucket import Bucket
from devkit.storage.s3 import UnreachableError
from devkit.writing import WriteError, writing
from tasnir_a2d2.fetching.file import fetch
from tasnir_a2d2.fetching.plan import Download, readable
from tasnir_a2d2.progress import progress_bar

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
