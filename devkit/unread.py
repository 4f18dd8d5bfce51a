"""Accounting for files: each one is read, is known to be no data, or is reported as unread."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

_NO_DATA = re.compile(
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
    example: str
    """The path of one of them."""
    reason: str
    """A phrase that follows a count of files, such as `without an image`."""
    remedy: str
    """A full sentence."""

    @classmethod
    def of(cls, root: object, paths: Sequence[str], reason: str, remedy: str) -> list[Self]:
        """Describe some paths under a root. The list is empty if there are no paths."""
        return [cls(len(paths), f"{root}/{min(paths)}", reason, remedy)] if paths else []

    def __str__(self) -> str:
        files = f"{self.count:,} file{'s' * (self.count != 1)}"
        return f"Not read: {files} {self.reason}, such as {self.example}. {self.remedy}"


def merged(unread: Iterable[Unread]) -> tuple[Unread, ...]:
    """Add up the entries of each reason. The first one gives the example and the remedy."""
    by_reason: dict[str, list[Unread]] = defaultdict(list)
    for files in unread:
        by_reason[files.reason].append(files)
    groups = by_reason.values()
    return tuple(replace(group[0], count=sum(files.count for files in group)) for group in groups)


def is_no_data(path: str) -> bool:
    """Whether a file is a document, a script, a system's own file or synthetic ground truth."""
    return bool(_NO_DATA.fullmatch(path.rpartition("/")[2])) or "/synthetic-truth/" in f"/{path}"
