"""The errors that bad data or a bad request raises."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from typing import TypeVar

T = TypeVar("T")


class Error(Exception):
    """Base of every error that bad data or a bad request raises."""


class RequestError(Error, ValueError):
    """The call itself is wrong, whatever the files hold."""


class MissingError(Error):
    """The data lacks something that the call needs."""


class UnknownKeyError(MissingError, KeyError):
    """No sample or signal has this name."""

    __str__ = Error.__str__  # KeyError would print the message in quotes


class DataError(Error):
    """A file is unreadable, or holds what it should not."""

    def __init__(self, file: object, cause: str) -> None:
        super().__init__(str(file), cause)
        self.file = str(file)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


class UnknownClassError(DataError):
    """A label holds a colour or an id that no class has."""


def unknown(what: str, name: object, choices: Iterable[object]) -> RequestError:
    """The error for a name that is not among `choices`, which it lists."""
    listed = [str(choice) for choice in choices]
    shown = ", ".join(listed[:60]) + (", ..." if len(listed) > 60 else "")
    return RequestError(f"There is no {what} {name!r}. Available: {shown or 'none'}.")


def corrected(what: str, name: str, choices: Collection[str]) -> str:
    """Return the choice that differs from a typed name at most in letter case.

    Raises:
        RequestError: There is none. The message names the nearest choice.
    """
    if name in choices:
        return name
    typed = name.lower()
    for choice in choices:
        if choice.lower() == typed:
            return choice
    nearest = max(choices, key=lambda c: SequenceMatcher(None, typed[:100], c.lower()).ratio())
    raise RequestError(f"There is no {what} {name!r}. The nearest is {nearest!r}.")


def if_present(read: Callable[[], T]) -> T | None:
    """What `read` gives, or None if the data lacks it. Damaged data still raises."""
    try:
        return read()
    except MissingError:
        return None


@contextmanager
def reading(file: object, expected: str = "") -> Iterator[None]:
    """Blame `file` for whatever goes wrong while it is read and parsed.

    Decoders raise all sorts of exceptions on damaged input, so none is singled out.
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
