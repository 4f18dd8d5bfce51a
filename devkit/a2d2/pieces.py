"""The connected regions of a label ("pieces"), and what lies between neighbouring ones.

Everything is computed on runs of equal pixels, so the cost follows the length of the outlines.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Ints, UInt8s
from devkit.runs import Runs
from devkit.taxonomy import IGNORE


@dataclass(frozen=True)
class Roles:
    """What each label id can be in a scene, as tables of 256 entries."""

    instance_class: UInt8s
    """The instance class, or 0 for an id that is no object."""
    is_background: Bools
    """Never in front of an object, like the road."""
    is_ambiguous: Bools
    """Either in front of an object or behind it, like vegetation."""


@dataclass(frozen=True)
class Neighbours:
    """Pairs of pieces of one sub-colour that follow each other on a line (a row or a column).

    Each field has one entry for each pair.
    """

    smaller: Ints
    larger: Ints
    gap: Ints
    """The fewest pixels between the two on any line."""
    lines: Ints
    """The number of lines on which they follow each other."""
    hidden_lines: Ints
    """The number of those lines on which all that lies between them can be an occluder."""
    across_own_class: Bools
    """Whether most of what lies between them is other objects of their class."""
    across_ambiguous: Bools
    """Whether most of what lies between them may as well be behind them."""
    between: Ints
    """A piece that alone fills their gap on some line, or -1."""

    @property
    def both(self) -> Ints:
        """(2, N) the smaller and the larger piece of each pair."""
        return np.stack([self.smaller, self.larger])


class Pieces:
    """The 8-connected regions of each object sub-colour. Attributes have one entry a piece.

    `right` and `bottom` lie just outside the piece.
    """

    def __init__(self, label: UInt8s, roles: Roles) -> None:
        self._label = label
        self._rows = rows = _Lines(label, roles)
        self._of_run = of_run = connected_components(len(rows.ids), *rows.touching())
        self.count = count = int(of_run.max()) + 1
        self.area = _sums(of_run, rows.end - rows.start, count)
        self.instance_class = _maxima(of_run, roles.instance_class[rows.ids], count)
        self.left = _minima(of_run, rows.start, count)
        self.right = _maxima(of_run, rows.end, count)
        self.top = _minima(of_run, rows.line, count)
        self.bottom = _maxima(of_run, rows.line + 1, count)
        self.width, self.height = self.right - self.left, self.bottom - self.top

    def row_neighbours(self) -> Neighbours:
        """The pairs that lie side by side."""
        return self._rows.neighbours(self._of_run, self.area)

    def column_neighbours(self) -> Neighbours:
        """The pairs that lie one above the other."""
        rows, left = self._rows, int(self.left.min())
        transposed = np.asarray(cv2.transpose(self._label[:, left : self.right.max()]), np.uint8)
        columns = _Lines(transposed, rows.roles)
        first_pixels = rows.key(columns.ids, columns.start, columns.line + left)
        in_rows = np.searchsorted(rows.key(rows.ids, rows.line, rows.start), first_pixels, "right")
        return columns.neighbours(self._of_run[in_rows - 1], self.area)

    def joint_size(self, pairs: Neighbours) -> tuple[Ints, Ints]:
        """The width and height of the box around both pieces of each pair."""
        both = pairs.both
        width = self.right[both].max(axis=0) - self.left[both].min(axis=0)
        return width, self.bottom[both].max(axis=0) - self.top[both].min(axis=0)

    def painted(self, values: Array) -> Array:
        """An image with the value of each piece in its pixels, and 0 elsewhere."""
        return self._rows.painted(values[self._of_run])


class _Lines:
    """The runs of object pixels in an image's rows, sorted by label id, row and column."""

    def __init__(self, label: UInt8s, roles: Roles) -> None:
        self.roles = roles
        # The added column belongs to no object, so no object's run goes on in the next row.
        padded = cv2.copyMakeBorder(label, 0, 0, 0, 1, cv2.BORDER_CONSTANT, value=(IGNORE,))
        self._shape = padded.shape
        self._runs = runs = Runs.of(padded)
        self._all_ids = ids = runs.values(padded)
        of_objects = np.flatnonzero(roles.instance_class[ids])
        self._index = index = of_objects[np.argsort(ids[of_objects], kind="stable")]
        self.ids = ids[index]
        self.line, self.start = np.divmod(runs.starts[index], padded.shape[1])
        self.end = self.start + runs.lengths[index]

    def key(self, ids: Array, line: Array, position: Array) -> Ints:
        """Numbers that sort pixels in the order of the runs."""
        height, width = self._shape
        return np.asarray((ids.astype(np.int64) * (height + 1) + line) * width + position)

    def touching(self) -> tuple[Ints, Ints]:
        """The pairs of runs of one label id that touch, diagonally too."""
        starts, ends = (self.key(self.ids, self.line, edge) for edge in (self.start, self.end))
        first = np.searchsorted(ends, starts + self._shape[1])
        counts = np.searchsorted(starts, ends + self._shape[1], "right") - first
        upper = np.repeat(np.arange(len(starts)), counts)
        return upper, np.arange(len(upper)) + (first + counts - np.cumsum(counts))[upper]

    def neighbours(self, piece: Ints, area: Ints) -> Neighbours:
        """Summarise the gaps between successive runs, given the `piece` of each run."""
        same_line = (self.ids[1:] == self.ids[:-1]) & (self.line[1:] == self.line[:-1])
        before = np.flatnonzero(same_line & (piece[1:] != piece[:-1]))
        low, high = np.sort([piece[before], piece[before + 1]], axis=0)
        pairs, pair = np.unique(low * len(area) + high, return_inverse=True)
        low, high = np.divmod(pairs, len(area))
        gaps = self.start[before + 1] - self.end[before]
        count, roles = len(pairs), self.roles
        gap = _minima(pair, gaps, count)
        # A trunk is equally thick on every line. Where the gap widens, vegetation is behind.
        as_narrow = gaps <= 1.25 * gap[pair] + 2
        hidden = self._pixels_after(before, roles.is_background) == 0
        ambiguous = self._pixels_after(before, roles.is_ambiguous)
        hidden &= as_narrow | (ambiguous == 0)
        own, classes = np.zeros_like(gaps), roles.instance_class[self.ids[before]]
        for kind in np.unique(classes):
            which = classes == kind
            own[which] = self._pixels_after(before[which], roles.instance_class == kind)
        of_all_runs = self._spread(piece + 1) - 1
        first, last = self._index[before] + 1, self._index[before + 1] - 1
        filling = np.where(first == last, of_all_runs[first], -1)
        swap = area[high] < area[low]
        return Neighbours(
            smaller=np.where(swap, high, low),
            larger=np.where(swap, low, high),
            gap=gap,
            lines=np.bincount(pair, minlength=count),
            hidden_lines=_sums(pair, hidden, count),
            across_own_class=_sums(pair, 2 * own - gaps, count) >= 0,
            across_ambiguous=_sums(pair, 2 * ambiguous - gaps, count) >= 0,
            between=_maxima(pair, filling, count),
        )

    def painted(self, values: Array) -> Array:
        return self._runs.painted(self._spread(values), self._shape)[:, :-1]

    def _spread(self, values: Array) -> Array:
        """Turn a value for each object's run into one for each of all runs, with 0 for the rest."""
        of_all_runs = np.zeros(len(self._all_ids), values.dtype)
        of_all_runs[self._index] = values
        return of_all_runs

    def _pixels_after(self, runs: Ints, counted: Bools) -> Ints:
        """The pixels of the `counted` label ids between each of these runs and the next."""
        total = np.cumsum(self._runs.lengths * counted[self._all_ids])
        return np.asarray(total[self._index[runs + 1] - 1] - total[self._index[runs]])


def connected_components(count: int, first: Ints, second: Ints) -> Ints:
    """Number the components of a graph of `count` nodes, whose edges join `first` to `second`."""
    root = np.arange(count)
    while len(first):
        np.minimum.at(root, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(higher := root[root], root):
            root = higher
        apart = root[first] != root[second]
        first, second = root[first[apart]], root[second[apart]]
    return np.asarray(np.cumsum(root == np.arange(count))[root] - 1)


def _sums(group: Ints, values: Array, count: int) -> Ints:
    return np.bincount(group, values, count).astype(np.int64)


def _maxima(group: Ints, values: Array, count: int) -> Ints:
    maxima = np.full(count, np.iinfo(np.int64).min)
    np.maximum.at(maxima, group, values.astype(np.int64, copy=False))
    return maxima


def _minima(group: Ints, values: Ints, count: int) -> Ints:
    return -_maxima(group, -values, count)
