"""The record of the files that opening a folder, tar, bucket or pack leaves unread.

Every file is read, is known not to be data, is listed in an ignore file, or is reported as unread.
"""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from devkit.errors import MAX_SETTINGS_BYTES, reading
from devkit.storage import Folder, Store
from devkit.storage.folder import file_at
from devkit.storage.store import NameSequence, join_name
from devkit.storage.tar import Tar

_IGNORE_FILE, _IGNORE_VARIABLE = ".a2d2ignore", "A2D2_IGNORE"
_DIGITS_AS_ZERO = str.maketrans("123456789", "0" * 9)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|checksums|(md5|sha\d+)sums|requirements)"
    r"([-_. ].*)?(?<!\.png)(?<!\.jpg)(?<!\.jpeg)(?<!\.tif)(?<!\.tiff)"
    r"|.*\.(md|rst|pdf|html?|bib|py|pyc|ipynb|sh|bat|m|log|md5|sha\d+|url|truth)"
    r"|thumbs\.db|desktop\.ini|makefile|synthetic(-demo)?\.txt|.*:zone\.identifier",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Unread:
    """Files, or parts of files, that opening a data set left out for one reason."""

    count: int
    """The number of files."""
    example: str
    """The full path of one of the files."""
    reason: str
    """A phrase that follows a count of files, such as `without an image`."""
    remedy: str
    """A full sentence that tells the user what to do."""

    @classmethod
    def of(cls, root: object, paths: Sequence[str], reason: str, remedy: str) -> list[Self]:
        """Describe some paths under a root. The list is empty if there are no paths."""
        return [cls(len(paths), f"{root}/{min(paths)}", reason, remedy)] if paths else []

    def __str__(self) -> str:
        files = f"{self.count:,} file{'s' * (self.count != 1)}"
        return f"Not read: {files} {self.reason}, such as {self.example}. {self.remedy}"


def merge_unread(unread: Iterable[Unread]) -> tuple[Unread, ...]:
    """Merge the entries that have the same reason. The first one gives the example and remedy."""
    by_reason: dict[str, list[Unread]] = defaultdict(list)
    for files in unread:
        by_reason[files.reason].append(files)
    groups = by_reason.values()
    return tuple(replace(group[0], count=sum(files.count for files in group)) for group in groups)


def is_not_data(path: str) -> bool:
    """Check whether a file is a document, a script, a system file or synthetic ground truth."""
    return bool(_NOT_DATA.fullmatch(path.rpartition("/")[2])) or "/synthetic-truth/" in f"/{path}"


class Cause(NamedTuple):
    """A rule that explains unread files by their names, with the texts for their `Unread`."""

    names: re.Pattern[str]
    """The cause applies to a file if this pattern occurs in its name."""
    reason: str
    remedy: str


ANY_NAME = re.compile("")
ARCHIVE = Cause(
    re.compile(r"\.(tar|tgz|gz|bz2|xz|zst|zip|7z|rar)$", re.IGNORECASE),
    "in an archive format",
    "Unpack archives, or name a plain tar as a source too.",
)


class Account:
    """The record of unread files for one location that the user named, and for the tars in it.

    Args:
        store: The location that this account covers.
        named: All the locations that are opened together, including `store`.
    """

    def __init__(self, store: Store, named: Sequence[Store]) -> None:
        self.store, self.number = store, named.index(store)
        self._unknown_runs: dict[Store, list[NameSequence | str]] = {store: []}
        self._damage: dict[str, str] = {}
        self._unread: list[Unread] = []
        paths = [f"{other.path if isinstance(other, Tar) else other}/" for other in named]
        own = paths[self.number]
        self._inner_sources = tuple(path for path in paths if path.startswith(own) and path != own)
        self._ignore = _IgnoreList(store)

    def runs(self, store: Store) -> list[NameSequence | str]:
        """List the files of the location, or of a tar in it, without the ignored ones."""
        runs = list(self._ignore.kept(store))  # this raises first if the tar is unreadable
        self._unknown_runs.setdefault(store, [])
        return runs

    def paths(self) -> list[str]:
        """List the paths of the location's files in ascending order, without the ignored ones."""
        paths = [folder + name for folder, names in self.store.walk() for name in names]
        kept = [path for path in paths if not self._ignore.matches(f"{self.store}/{path}")]
        self._ignore.count += len(paths) - len(kept)
        return sorted(kept)

    def is_named(self, path: object) -> bool:
        """Check whether a full path is, or lies in, another location that has its own account."""
        return f"{path}/".startswith(self._inner_sources)

    def add_unknown(self, store: Store, run: NameSequence | str) -> None:
        """Record files from `runs` that the reader does not know."""
        self._unknown_runs[store].append(run)

    def add(self, unread: Unread) -> None:
        """Record files that the reader leaves out for a reason of its own."""
        self._unread.append(self._with_hint(unread))

    def add_damage(self, file: str, cause: str) -> None:
        """Record a damaged file that hides frames."""
        self._damage[file] = cause

    def damage(self) -> dict[str, str]:
        """Return the damaged files that hide frames, each with its cause."""
        return self._damage | {f: c for s in self._unknown_runs for f, c in s.damage.items()}

    def notes(self) -> list[str]:
        """Return a note with the number of ignored files, if there are any."""
        count = self._ignore.count
        return [f"Files in {self.store} that an ignore file lists: {count:,}."] if count else []

    def unread(self, *causes: Cause) -> list[Unread]:
        """Describe all unread files. An unknown file gets the first cause that fits its name."""
        found = list(self._unread)
        for store in self._unknown_runs:
            found += [
                *self.faults(store),
                *map(self._with_hint, merge_unread(self._unknown(store, causes))),
            ]
        return found

    def faults(self, store: Store) -> list[Unread]:
        """Describe what no reader can get from a store: broken links, and a tar's missing end."""
        found = [
            Unread(1, file, "to the end", f"It {cause}.") for file, cause in store.damage.items()
        ]
        if links := [path for path in store.broken_links if not self._ignore.matches(path)]:
            reason = "behind a link that cannot be followed"
            remedy = "Unpack the tar." if isinstance(store, Tar) else "Repair or delete such links."
            found.append(self._with_hint(Unread(len(links), links[0], reason, remedy)))
        return found

    def _unknown(self, store: Store, causes: Sequence[Cause]) -> Iterator[Unread]:
        root, links = str(store), set(store.broken_links)
        # An export has many files whose paths differ only in digits, so one stands for them all.
        alike: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for run in self._unknown_runs[store]:
            path, count = _first_path(run), 1 if isinstance(run, str) else len(run.numbers)
            if (full := f"{root}/{path}") not in links and not self.is_named(full):
                alike[path.translate(_DIGITS_AS_ZERO)].append((path, count))
        for _, files in sorted(alike.items()):
            path, count = min(files)[0], sum(count for _, count in files)
            fitting = (cause for cause in causes if cause.names.search(path.rpartition("/")[2]))
            if not is_not_data(path) and (cause := next(fitting, None)):
                yield Unread(count, f"{root}/{path}", cause.reason, cause.remedy)

    def _with_hint(self, unread: Unread) -> Unread:
        hint = f"To ignore files, list them in {self._ignore.where}."
        return replace(unread, remedy=f"{unread.remedy} {hint}")


class _IgnoreList:
    """The patterns of `.a2d2ignore`, in a folder or beside a tar, and of `A2D2_IGNORE`."""

    def __init__(self, store: Store) -> None:
        folder = Folder(store.path.parent) if isinstance(store, Tar) else store
        # Patterns start inside a tar that was named, so that `*.tar` does not empty it.
        self._base, self.count = str(store.path if isinstance(store, Tar) else store), 0
        self.where = f"a file that the variable {_IGNORE_VARIABLE} names"
        files = [file_at(path)] if (path := os.environ.get(_IGNORE_VARIABLE)) else []
        if isinstance(folder, Folder):
            files += [file_at(folder.root / _IGNORE_FILE)] * folder.has(_IGNORE_FILE)
            if os.access(folder.root, os.W_OK):
                self.where = f"{folder}/{_IGNORE_FILE}"
        lines: list[str] = []
        for file in files:
            with reading(file, "a list of files to ignore, in UTF-8"):
                lines += file.read(MAX_SETTINGS_BYTES).decode("utf-8-sig").splitlines()
        top = re.compile(rf"^(\.|{re.escape(self._base)})[/\\]")
        self._patterns = [
            top.sub("/", line).replace("\\", "/").rstrip("/")
            for line in map(str.strip, lines)
            if line and not line.startswith("#")
        ]
        self._exact = _compile_patterns(self._patterns)
        self._any_digits = _compile_patterns(
            re.sub("[0-9]", "?", pattern) for pattern in self._patterns
        )

    def matches(self, path: str) -> bool:
        """Check whether a pattern matches the file with this full path."""
        return bool(self._patterns and self._exact.match(f"{path.removeprefix(self._base)}/"))

    def kept(self, store: Store) -> Iterator[NameSequence | str]:
        """List a store's files without the ignored ones, and add those to `count`."""
        root = str(store).removeprefix(self._base)
        for run in store.runs():
            # A run's names differ only in digits, so its first one rules out most patterns.
            if not (self._patterns and self._any_digits.match(f"{root}/{_first_path(run)}/")):
                yield run
                continue
            paths = [run] if isinstance(run, str) else run.paths()
            keep = [not self._exact.match(f"{root}/{path}/") for path in paths]
            self.count += keep.count(False)
            if any(keep):
                yield run if isinstance(run, str) else replace(run, numbers=run.numbers[keep])


def _compile_patterns(patterns: Iterable[str]) -> re.Pattern[str]:
    """Combine patterns that match whole names in `/path/`. A leading slash anchors a pattern."""
    wrapped = (f"{p}/*" if p.startswith("/") else f"*/{p}/*" for p in patterns if p)
    choices = [fnmatch.translate(pattern.replace("[", "[[]")) for pattern in wrapped]
    return re.compile("|".join(choices) or "(?!)", re.IGNORECASE)


def _first_path(run: NameSequence | str) -> str:
    return run if isinstance(run, str) else join_name(run.head, int(run.numbers.min()), run.suffix)
