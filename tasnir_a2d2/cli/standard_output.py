"""Standard output that reports a full disk, as any other output file does."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from devkit.writing import WriteError


@contextmanager
def checked_standard_output() -> Iterator[None]:
    """Raise `WriteError` if standard output is a file that cannot take all that is printed."""
    original = sys.__stdout__
    if original is None or original is not sys.stdout or original.isatty():
        yield
        return
    original.flush()
    # The buffer retries a partial write. Under PYTHONUNBUFFERED, Python would drop its rest.
    buffer = io.BufferedWriter(_Descriptor(original.fileno(), "w", closefd=False))
    stream = io.TextIOWrapper(buffer, original.encoding, original.errors, line_buffering=True)
    with redirect_stdout(stream):
        yield


class _Descriptor(io.FileIO):
    _has_failed = False

    def write(self, content: Any) -> int:
        if self._has_failed:  # the buffer tries again when it is closed
            return len(content)
        try:
            return super().write(content)
        except OSError as error:
            self._has_failed = True
            if isinstance(error, BrokenPipeError):  # as after `| head`; click then exits quietly
                raise
            raise WriteError(f"Standard output cannot be written: {error.strerror}") from error
