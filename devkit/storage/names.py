"""File names in columns. A million names are a few hundred runs of numbers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from devkit.arrays import Array

SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
_DIGITS = 9
_POWERS = 10 ** np.arange(_DIGITS - 1, -1, -1, dtype=np.int32)
_NUMBERED = re.compile(rf"(.*)_([0-9]{{{_DIGITS}}})(?![0-9])([^_]*)", re.DOTALL)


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


def split(path: str) -> tuple[str, int, str] | None:
    """The inverse of `joined`."""
    match = _NUMBERED.fullmatch(path)
    return (match[1], int(match[2]), match[3]) if match else None


def is_hidden(name: str) -> bool:
    """Such as the `._` twins that macOS makes."""
    return name[:1] in ("", ".") or name in SYSTEM_FOLDERS


def runs_in(folder: str, names: list[str]) -> Iterator[Run | str]:
    """Every name once: in a run if it is numbered, and else as its path."""
    for _, group in groupby(sorted(names, key=len), key=len):
        run = _as_one_run(folder, alike := list(group))
        yield from [run] if run else _one_by_one(folder, alike)


def _as_one_run(folder: str, names: list[str]) -> Run | None:
    """In A2D2's folders, equally long names are one run. That takes no Python step a name."""
    if not ((parts := split(names[0])) and (text := "".join(names)).isascii()):
        return None
    head, _, suffix = parts
    first = np.frombuffer(joined(head, 0, suffix).encode(), np.uint8)
    excess = np.frombuffer(text.encode(), np.uint8).reshape(len(names), -1) - first
    digits = excess[:, len(head) + 1 : len(head) + 1 + _DIGITS].copy()
    if digits.max() > 9 or np.count_nonzero(excess) > np.count_nonzero(digits):
        return None
    return Run(folder + head, suffix, digits @ _POWERS)


def _one_by_one(folder: str, names: list[str]) -> Iterator[Run | str]:
    patterns = defaultdict(list)
    for name in names:
        if parts := split(name):
            patterns[parts[0], parts[2]].append(parts[1])
        else:
            yield folder + name
    for (head, suffix), numbers in patterns.items():
        yield Run(folder + head, suffix, np.array(numbers, np.int32))
