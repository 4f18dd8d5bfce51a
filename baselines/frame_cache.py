"""A cache of decoded frames, which all worker processes of a `DataLoader` share."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from devkit.arrays import Array
from devkit.writing import writing

_POLL_S = 0.001
_HEADER_BYTES = 8


class FrameCache:
    """Keeps numbered frames in a temporary folder, which is deleted with this object.

    Frame n has the file `n % slots`, so any `slots` consecutive frames fit together. Files need no
    shared memory, of which containers have little, and a killed worker leaves no lock behind.

    Args:
        frame_bytes: The size of one frame's arrays.
        max_bytes: The most space to use. At most half of the free space is used.
    """

    def __init__(self, frame_bytes: int, max_bytes: float) -> None:
        free = shutil.disk_usage(tempfile.gettempdir()).free
        self.slots = int(min(max_bytes, free / 2) // frame_bytes)
        self._make_folder()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not self._folder.is_dir():  # this copy outlived the original, or is on another machine
            self._make_folder()

    def fill(self, number: int, arrays: Sequence[Array], decode: Callable[[], None]) -> None:
        """Fill contiguous arrays with a frame: from the cache, or else by calling `decode`."""
        if not self.slots or not self._folder.is_dir():
            decode()
            return
        path = self._folder / str(number % self.slots)
        header = (number + 1).to_bytes(_HEADER_BYTES)
        # A worker that wants a frame which another is decoding waits here, and then reads it.
        with FileLock(f"{path}.lock").acquire(poll_interval=_POLL_S):
            if _read(path, header, arrays):
                return
            decode()
            with writing(path), path.open("wb") as file:
                file.writelines([header, *(array.data for array in arrays)])

    def _make_folder(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="a2d2-clips-"))
        weakref.finalize(self, _remove, self._folder, os.getpid())


def _read(path: Path, header: bytes, arrays: Sequence[Array]) -> bool:
    """Read a file into the arrays, and tell whether it held all of the frame with this header."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        is_frame = file.read(_HEADER_BYTES) == header
        return is_frame and all(file.readinto(array.data) == array.nbytes for array in arrays)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits the finaliser
        shutil.rmtree(folder, ignore_errors=True)
