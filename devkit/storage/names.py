"""File names in columns. A million names are a few hundred runs of numbers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np

from devkit.arrays import Array, Bools

SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
_DIGITS = 9


@dataclass(frozen=True, eq=False)
class Run:
    """Files whose paths differ only in a number: `{head}_{9 digits}{suffix}`."""

    head: str
    suffix: str
    numbers: Array

    def paths(self) -> list[str]:
        return [joined(self.head, number, self.suffix) for number in self.numbers.tolist()]


def joined(head: str, number: int, suffix: str) -> str:
    return f"{head}_{number:0{_DIGITS}d}{suffix}"


def split(path: str) -> tuple[str, int, str]:
    """The inverse of `joined`, for the path of a run's file. Other paths raise ValueError."""
    head, _, tail = path.rpartition("_")
    parts = head, int(tail[:_DIGITS]), tail[_DIGITS:]
    if joined(*parts) != path:
        raise ValueError(path)
    return parts


def is_hidden(name: str) -> bool:
    """Such as the `._` twins that macOS makes."""
    return name[:1] in ("", ".") or name in SYSTEM_FOLDERS


def runs_in(folder: str, names: list[str]) -> Iterator[Run | str]:
    """Every name once: in a run if it is numbered, and else as its path."""
    patterns = defaultdict(list)
    for name in names:  # the only work that is done for each name
        head, mark, tail = name.rpartition("_")
        patterns[head, tail[_DIGITS:] if mark else None].append(tail)
    for (head, suffix), tails in patterns.items():
        if suffix and suffix[0] == ".":
            numbers, is_number = _numbers(tails)
            if len(numbers):
                yield Run(folder + head, suffix, numbers)
            tails = [] if is_number.all() else list(compress(tails, ~is_number))
        start = folder if suffix is None else f"{folder}{head}_"
        yield from (start + tail for tail in tails)


def _numbers(tails: list[str]) -> tuple[Array, Bools]:
    """The numbers in equally long tails such as `000000250.png`, and which tails have one."""
    text = np.frombuffer("".join(tails).encode("ascii", "replace"), np.uint8)
    digits = text.reshape(len(tails), -1)[:, :_DIGITS] - np.uint8(ord("0"))
    powers = 10 ** np.arange(_DIGITS - 1, -1, -1, dtype=np.int32)
    is_number = np.asarray((digits < 10).all(axis=1))
    return (digits @ powers)[is_number], is_number
