"""A folder in a public S3 bucket."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import islice
from multiprocessing.pool import ThreadPool
from typing import BinaryIO, NamedTuple, Self

from devkit import progress
from devkit.errors import RequestError
from devkit.storage import ranges
from devkit.storage.names import is_hidden
from devkit.storage.s3 import MIRROR, PAGE, Client, Entry
from devkit.storage.store import File, Store

Extent = Callable[[str], int | None]
"""For a folder, how many of its first names to list. None is all."""

_THREADS = 8
_BUFFER = 64 << 10


class Listing(NamedTuple):
    folder: str
    entries: list[Entry]
    children: list[str]


@dataclass(frozen=True)
class Bucket(Store):
    is_remote = True

    client: Client
    prefix: str
    """Empty, or ending in a slash."""
    extent: Extent | None = field(default=None, compare=False)

    @classmethod
    def at(cls, url: str) -> Self:
        # One slash is enough, since that is what pathlib leaves of two.
        if not (match := re.fullmatch(r"(?i:s3):/+([\w.-]+)/*(.*?)/*", url, re.ASCII)):
            raise RequestError(f"{url} is not of the form s3://bucket/folder.")
        name, folder = match.groups()
        if folder.lower().endswith(".tar"):
            raise RequestError(
                f"{url}: a tar cannot be indexed over the network. Download it, or open the same "
                f"files one by one at s3://{MIRROR}."
            )
        return cls(Client.of(name), folder and f"{folder}/")

    def __reduce__(self) -> tuple[object, ...]:
        return Bucket, (self.client, self.prefix, self.extent)

    def __str__(self) -> str:
        return self.client.url(self.prefix)

    def require_files(self) -> None:
        if not any(next(self.client.pages(self.prefix, 1))):
            raise RequestError(f"{self} does not exist, or is no folder.")

    def listings(self) -> Iterator[Listing]:
        """Level by level, so that unwanted folders cost nothing and the others load in parallel."""
        level = [""]
        with ThreadPool(_THREADS) as pool:  # unlike an executor's, its threads hold up no exit
            while level:
                below: list[str] = []
                with progress.bar("Listing folders", len(level), shown=len(level) > 32) as advance:
                    for listing in pool.imap(self._listing, level):
                        below += (f"{listing.folder}{child}/" for child in listing.children)
                        advance(1)
                        yield listing
                level = [folder for folder in below if self._most(folder) != 0]

    def walk(self) -> Iterator[tuple[str, list[str]]]:
        return ((each.folder, [entry.name for entry in each.entries]) for each in self.listings())

    def has(self, path: str) -> bool:
        # A HEAD could not tell a missing file from a forbidden one.
        entries, _ = next(self.client.pages(self.prefix + path, 1))
        return any(entry.name == "" for entry in entries)

    def open(self, path: str) -> BinaryIO:
        key, size, etag = self._head(self.prefix + path)
        return ranges.stream(size, partial(self.client.get, key, etag), _BUFFER)

    def state(self, path: str) -> tuple[int, str]:
        return self._head(self.prefix + path)[1:]

    def above(self, name: str) -> File | None:
        starts = [0, *(slash.end() for slash in re.finditer("/", self.prefix))][:-1]
        parents = (Bucket(self.client, self.prefix[:end]) for end in reversed(starts))
        return next((File(parent, name) for parent in parents if parent.has(name)), None)

    @cached_property
    def _head(self) -> Callable[[str], Entry]:
        return lru_cache(1024)(self.client.head)

    def _most(self, folder: str) -> int | None:
        return self.extent(folder) if self.extent else None

    def _listing(self, folder: str) -> Listing:
        listing, most = Listing(folder, [], []), self._most(folder)
        pages = self.client.pages(self.prefix + folder, most or PAGE)
        for entries, children in islice(pages, 1 if most else None):
            listing.entries.extend(entry for entry in entries if not is_hidden(entry.name))
            listing.children.extend(child for child in children if not is_hidden(child))
        return listing
