"""The errors that bad data or a bad request raises, and the size limits on input."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from typing import TypeVar

T = TypeVar("T")

# The limits are far above real data. They keep a damaged file from exhausting memory.
MAX_PIXELS = 64_000_000  # A2D2: 2.3 million
MAX_SIDE = 32_000  # OpenCV's remap tables are 16-bit
MAX_POINTS = 5_000_000  # A2D2: under 100,000 a file
MAX_FILE_BYTES = 512 << 20  # an A2D2 image: 3 MB
MAX_JSON_BYTES = 16 << 20  # the calibration: 11 kB
MAX_BUS_BYTES = 2 << 30  # a drive: up to 185 MB
MAX_SETTINGS_BYTES = 1 << 20  # a taxonomy, recipe, class list or dataset.toml: 3 kB
MAX_SPLIT_BYTES = 32 << 20  # the keys of all of A2D2's frames: 18 MB
MAX_TRAJECTORY_BYTES = 128 << 20  # an hour at 200 Hz: 80 MB
MAX_RESULTS_BYTES = 2 << 30  # 100 masks for each labelled frame of A2D2: 1.5 GB
MAX_WEIGHTS_BYTES = 2 << 30  # ResNet-101: 180 MB


class Error(Exception):
    """Base class of every error that bad data or a bad request raises."""


class RequestError(Error, ValueError):
    """An argument is invalid, whatever the files hold."""


class MissingError(Error):
    """The data lacks something that the call needs."""


class UnknownKeyError(MissingError, KeyError):
    """No sample or signal has this name."""

    __str__ = Error.__str__  # KeyError would print the message in quotes


class UndeterminedError(MissingError):
    """The data is readable, but does not determine the calibration that was asked for."""


class DataError(Error):
    """A file is unreadable or invalid.

    Attributes:
        file: The path or URL of the file.
        cause: What is wrong with it.
    """

    def __init__(self, file: object, cause: str) -> None:
        super().__init__(str(file), cause)
        self.file = str(file)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


class UnknownClassError(DataError):
    """A label holds a colour or an id that no class has."""


def unknown(what: str, name: object, choices: Iterable[object]) -> str:
    """Write the message for a name that is not among `choices`, which it lists."""
    listed = [str(choice) for choice in choices]
    shown = ", ".join(listed[:60]) + (", ..." if len(listed) > 60 else "")
    return f"There is no {what} {name!r}. Available: {shown or 'none'}."


def corrected(what: str, name: str, choices: Collection[str]) -> str:
    """Return the choice that equals a typed name apart from case, or raise `RequestError`."""
    if name in choices:
        return name
    typed = name.lower()
    for choice in choices:
        if choice.lower() == typed:
            return choice
    if not choices:
        raise RequestError(unknown(what, name, choices))
    nearest = max(choices, key=lambda c: SequenceMatcher(None, typed[:100], c.lower()).ratio())
    raise RequestError(f"There is no {what} {name!r}. The nearest is {nearest!r}.")


def if_present(read: Callable[[], T]) -> T | None:
    """Call `read`, and return None if the data lacks what it needs. Damaged data still raises."""
    try:
        return read()
    except MissingError:
        return None


@contextmanager
def reading(file: object, expected: str = "") -> Iterator[None]:
    """Turn any exception in the block into a `DataError` that names `file`.

    Decoders raise many kinds of exception on damaged input, so all are caught.

    Args:
        file: The file that is read.
        expected: What it should be, such as `an image`.

    Raises:
        DataError: The block failed.
        MissingError: The block raised this, which passes through.
        MemoryError: The block raised this, which passes through.
    """
    try:
        yield
    except (DataError, MissingError, MemoryError):
        raise
    except OSError as error:
        raise DataError(file, _describe(error.strerror or str(error), expected)) from error
    except Exception as error:
        raise DataError(file, _describe(str(error) or type(error).__name__, expected)) from error


def _describe(cause: str, expected: str) -> str:
    return f"cannot be read as {expected}: {cause}" if expected else cause


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of an optional dependency into the line that installs it."""
    try:
        yield
    except ImportError as error:
        raise MissingError(
            f"This needs the '{extra}' extra ({error}). "
            f"In a clone of tasnir-a2d2, run: pip install '.[{extra}]'"
        ) from error


def require_within(file: object, count: int, limit: int, unit: str) -> None:
    """Raise a `DataError` if a file holds more than `limit` of some unit."""
    if count > limit:
        raise DataError(file, f"holds {count:,} {unit}; the limit is {limit:,}")
