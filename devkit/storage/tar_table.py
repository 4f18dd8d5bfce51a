"""Where each file lies in a tar, in the form that is cached."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Self

import numpy as np

from devkit import cache
from devkit.arrays import Ints
from devkit.storage.names import Run, runs_in, split
from devkit.storage.tar_scan import Spans, scan

_LAYOUT = 3


@dataclass(frozen=True, eq=False)
class Table:
    top: str
    """The folder that holds everything else, if there is one. Paths start inside it."""
    numbered: dict[tuple[str, str], tuple[int, int]]
    """By head and suffix, the first and the end row of a run."""
    numbers: Ints
    """Ascending within a run."""
    spans: Ints
    """(N, 2) start and size."""
    others: Spans
    cut: str | None
    """A message, if the tar is cut off."""
    lost_links: list[str]

    @classmethod
    def of(cls, spans: Spans, cut: str | None, lost_links: list[str]) -> Self:
        tops = {name.partition("/")[0] for name in spans}
        top = f"{tops.pop()}/" if len(tops) == 1 and tops.isdisjoint(spans) else ""
        numbered, others, rows = {}, {}, 0
        numbers, columns = [np.empty(0, np.int64)], [np.empty((0, 2), np.int64)]
        for folder, names in by_folder(name.removeprefix(top) for name in sorted(spans)):
            for run in runs_in(folder, names):
                if isinstance(run, str):
                    others[run] = spans[top + run]
                    continue
                numbered[run.head, run.suffix] = rows, (rows := rows + len(run.numbers))
                numbers.append(run.numbers)
                columns.append(np.array([spans[top + path] for path in run.paths()]))
        arrays = np.concatenate(numbers), np.concatenate(columns)
        return cls(top, numbered, *arrays, others, cut, lost_links)

    def runs(self) -> Iterator[Run | str]:
        for (head, suffix), (start, stop) in self.numbered.items():
            yield Run(head, suffix, self.numbers[start:stop].astype(np.int32))
        yield from self.others

    def find(self, path: str) -> tuple[int, int] | None:
        if path in self.others:
            return self.others[path]
        head, number, suffix = split(path) or ("", -1, "")
        first, end = self.numbered.get((head, suffix), (0, 0))
        row = first + int(self.numbers[first:end].searchsorted(number))
        if row == end or self.numbers.item(row) != number:
            return None
        return self.spans.item(row, 0), self.spans.item(row, 1)


def table_of(path: Path, size: int, changed_ns: int) -> Table:
    file = cache.cache_path("tars", str(path.resolve()), size, changed_ns, _LAYOUT)
    if cached := cache.load(file):
        return _loaded(cached)
    table = Table.of(*scan(path, size))
    cache.store(file, _saved(table))
    return table


def by_folder(paths: Iterable[str]) -> list[tuple[str, list[str]]]:
    folders = defaultdict(list)
    for path in paths:
        folder, slash, name = path.rpartition("/")
        folders[folder + slash].append(name)
    return sorted(folders.items(), key=lambda item: item[0].split("/"))


def _saved(table: Table) -> bytes:
    runs = list(table.numbered.items())
    text = json.dumps([table.top, runs, table.others, table.cut, table.lost_links])
    content = BytesIO()
    np.savez(content, text=np.bytes_(text), numbers=table.numbers, spans=table.spans)
    return content.getvalue()


def _loaded(content: memoryview) -> Table:
    with np.load(BytesIO(content)) as arrays:
        top, runs, others, *faults = json.loads(arrays["text"].item())
        numbered = {tuple(pattern): tuple(rows) for pattern, rows in runs}
        return Table(top, numbered, arrays["numbers"], arrays["spans"], others, *faults)
