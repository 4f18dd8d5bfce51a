"""Instance values, `class << 10 | index`, and how they are derived from a semantic label.

A2D2's sub-colours only keep touching objects apart. One object has one sub-colour, but occluders
cut it into pieces, and objects that do not touch often share a sub-colour. So each pair of
neighbouring pieces is judged by its outlines and by the classes that lie between the two.

The connected regions of a label ("pieces"), and what lies between neighbouring ones.

Everything is computed on runs of equal pixels, so the cost follows the length of the outlines.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints, RunLengths, UInt8s, UInt16s
from devkit.core.taxonomy import IGNORE, Taxonomy
from devkit.errors import MissingError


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
        self._runs = runs = RunLengths.of(padded)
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


INDEX_BITS = 10
INSTANCE_CLASSES = {
    "Car": 1,
    "Pedestrian": 2,
    "Truck": 3,
    "Small vehicles": 4,
    "Utility vehicle": 5,
    "Bicycle": 6,
    "Tractor": 7,
}
_LAST_INDEX = (1 << INDEX_BITS) - 1
# The smallest object in a label of full size. Cityscapes ignores objects below the same area.
_MIN_PIXELS, _FULL_SIZE = 100, 1920 * 1208
_MIN_PIXELS_IN_VIEW = 16
_BACKGROUND = {
    "Buildings",
    "Curbstone",
    "Dashed line",
    "Drivable cobblestone",
    "Non-drivable street",
    "Painted driv. instr.",
    "Parking area",
    "RD normal street",
    "RD restricted area",
    "Sidewalk",
    "Sky",
    "Slow drive area",
    "Solid line",
    "Speed bumper",
    "Zebra crossing",
}
_AMBIGUOUS = {"Nature object"}
_UPRIGHT = INSTANCE_CLASSES["Pedestrian"], INSTANCE_CLASSES["Bicycle"]
# The shares of `_continuity` from which a pair is one object, and from which it may be one.
_CONTINUOUS, _DOUBTFUL = 0.8, 0.65


class _PairDecisions(NamedTuple):
    """What is known of each pair of neighbours. A pair that is neither is two objects."""

    pairs: Neighbours
    joined: Bools
    undecided: Bools


def derive_instances(label: UInt8s, taxonomy: Taxonomy) -> UInt16s:
    """Derive instances from a label, joining the pieces that an occluder separates.

    Args:
        label: (H, W) class ids of a whole frame.
        taxonomy: The label's classes, which must be `a2d2-55`.

    Returns:
        (H, W) `class << 10 | index` in each pixel of an instance class, and 0 elsewhere. Objects
        count from 1 in each class, the largest first. Index 0 is the class's crowd region. It has
        the pieces that may or may not belong to a larger object, whatever is smaller than 100
        pixels at 1920x1208 (the limit scales with the label's area), and the objects past the
        1,023rd.

    Raises:
        MissingError: The taxonomy has no sub-colours.
    """
    if not has_sub_colors(taxonomy):
        raise MissingError(f"Instances come from A2D2's sub-colours, which {taxonomy.name} lacks.")
    roles, instances = _roles(taxonomy), np.zeros(label.shape, np.uint16)
    if band := _rows_with_objects(label, roles):
        pieces = Pieces(label[band], roles)
        instances[band] = pieces.painted(_values(pieces, _MIN_PIXELS * label.size / _FULL_SIZE))
    return instances


def has_sub_colors(taxonomy: Taxonomy) -> bool:
    """Whether instances can be derived from labels with these classes."""
    return taxonomy.name == "a2d2-55"


def is_crowd(derived: int) -> bool:
    """Whether a derived value is a crowd region. In a stored file, index 0 is an object."""
    return derived != 0 and derived & _LAST_INDEX == 0


def without_crowds(derived: UInt16s) -> UInt16s:
    """Set the crowd regions of derived instances to 0."""
    return np.asarray(derived * (derived & _LAST_INDEX != 0))


def remnants_as_crowd(derived: UInt16s) -> UInt16s:
    """Move the objects of which a view leaves under 16 pixels into their class's crowd region."""
    runs = RunLengths.of(derived)
    values = runs.values(derived)
    is_remnant = np.bincount(values, runs.lengths)[values] < _MIN_PIXELS_IN_VIEW
    if not is_remnant.any():
        return derived
    return runs.painted(values - (values & _LAST_INDEX) * is_remnant, derived.shape)


@cache
def _roles(taxonomy: Taxonomy) -> Roles:
    names = [name.rstrip(" 1234") for name in taxonomy.names] + [""] * (256 - len(taxonomy))
    return Roles(
        instance_class=np.array([INSTANCE_CLASSES.get(name, 0) for name in names], np.uint8),
        is_background=np.array([name in _BACKGROUND for name in names]),
        is_ambiguous=np.array([name in _AMBIGUOUS for name in names]),
    )


def _rows_with_objects(label: UInt8s, roles: Roles) -> slice | None:
    runs, width = RunLengths.of(label), label.shape[1]
    if not len(found := np.flatnonzero(roles.instance_class[runs.values(label)])):
        return None
    last_pixel = runs.starts[found[-1]] + runs.lengths[found[-1]] - 1
    return slice(runs.starts[found[0]] // width, last_pixel // width + 1)


def _values(pieces: Pieces, min_area: float) -> UInt16s:
    """The instance value of each piece."""
    verdicts = _side_by_side(pieces), _one_above_the_other(pieces)
    joined = np.hstack([verdict.pairs.both[:, verdict.joined] for verdict in verdicts])
    undecided = np.hstack([verdict.pairs.both[:, verdict.undecided] for verdict in verdicts])
    group = connected_components(pieces.count, *joined)
    area = np.bincount(group, pieces.area)
    is_object = area >= min_area
    # Of an undecided pair, the larger group is most of an object either way. The smaller one is
    # in doubt, unless the pair involves only a minor piece of it.
    first, second = undecided[:, group[undecided[0]] != group[undecided[1]]]
    piece = np.where(area[group[first]] <= area[group[second]], first, second)
    is_object[group[piece[2 * pieces.area[piece] > area[group[piece]]]]] = False
    classes = np.zeros(len(area), np.uint16)
    classes[group] = pieces.instance_class
    values = classes << INDEX_BITS
    for kind in np.unique(classes):
        objects = np.flatnonzero(is_object & (classes == kind))
        largest = objects[np.argsort(-area[objects], kind="stable")[:_LAST_INDEX]]
        values[largest] += np.arange(1, len(largest) + 1, dtype=np.uint16)
    return np.asarray(values[group])


def _side_by_side(pieces: Pieces) -> _PairDecisions:
    pairs = pieces.row_neighbours()
    width, height = pieces.joint_size(pairs)
    continuity = _continuity(pieces, pairs, pieces.height)
    # Two people would be wider than this, so one piece is an arm or a leg.
    is_limb = np.isin(pieces.instance_class[pairs.smaller], _UPRIGHT) & (width < 0.4 * height)
    # An object that meets the ground lower in the image is nearer. What shows on both of its
    # sides may be one object or two.
    flanks = pairs.across_own_class & (pairs.between >= 0) & (width < 3 * height)
    flanks &= pieces.bottom[pairs.between] > pieces.bottom[pairs.both].max(axis=0)
    flanks &= pairs.hidden_lines >= _CONTINUOUS * pieces.height[pairs.smaller]
    joined = (continuity >= _CONTINUOUS) | is_limb
    return _PairDecisions(pairs, joined, undecided=(continuity >= _DOUBTFUL) | flanks)


def _one_above_the_other(pieces: Pieces) -> _PairDecisions:
    pairs = pieces.column_neighbours()
    smaller, larger = pairs.both
    width, height = pieces.joint_size(pairs)
    continuity = _continuity(pieces, pairs, pieces.width)
    is_limb = np.isin(pieces.instance_class[smaller], _UPRIGHT) & (width < 0.7 * height)
    is_limb &= pairs.gap < height / 2
    # Objects on the ground share rows near the horizon. Close pieces that share hardly any are
    # the top and the bottom of one, even if only a neighbour's mirror lies between them.
    shared_rows = pieces.height[smaller] + pieces.height[larger] - height
    is_stacked = shared_rows <= 0.3 * pieces.height[smaller]
    is_stacked &= 2 * pairs.hidden_lines > pairs.lines
    is_stacked &= pairs.gap <= 0.5 * np.sqrt(pieces.area[smaller] + pieces.area[larger])
    # A small piece above a large one may be a distant object.
    is_distant = pieces.top[smaller] <= pieces.top[larger]
    is_distant &= pieces.area[smaller] <= 0.1 * pieces.area[larger]
    joined = ((continuity >= _CONTINUOUS) | is_stacked) & ~is_distant | is_limb
    return _PairDecisions(pairs, joined, undecided=continuity >= _DOUBTFUL)


def _continuity(pieces: Pieces, pairs: Neighbours, extent: Ints) -> Floats:
    """The share of the shorter piece's lines on which only an occluder separates each pair.

    It is near 1 where an occluder cuts one object. Two objects round off towards each other or
    stand on different rows, so that the background shows between them.

    It is 0 across a wide gap, and across objects of the same class, because the sub-colours
    alternate along a row of parked cars.
    """
    size = np.sqrt(pieces.area[pairs.both].sum(axis=0))
    widest = np.maximum(size, 1.75 * pairs.hidden_lines)
    # Vegetation counts as an occluder only in the shape of a trunk.
    widest = np.where(pairs.across_ambiguous, 0.9 * pairs.hidden_lines, widest)
    share = pairs.hidden_lines / extent[pairs.both].min(axis=0)
    return np.where((pairs.gap <= widest) & ~pairs.across_own_class, share, 0)
