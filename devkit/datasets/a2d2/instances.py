"""Instance values, `class << 10 | index`, and how they are derived from a semantic label.

A2D2's sub-colours (`Car 1` to `Car 4`) only keep touching objects apart. One object has one
sub-colour, but occluders cut it into several connected regions, called pieces here. Objects that
do not touch often share a sub-colour. So each pair of neighbouring pieces is judged by its outlines
and by the classes that lie between the two.

All steps work on runs of equal pixels, so the cost grows with the length of the outlines.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints, RunLengths, UInt8s, UInt16s
from devkit.core.taxonomy import IGNORE, Taxonomy
from devkit.errors import MissingError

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
# The area of the smallest object in a full-size label. Cityscapes uses the same limit.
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
_UPRIGHT_CLASSES = INSTANCE_CLASSES["Pedestrian"], INSTANCE_CLASSES["Bicycle"]
# From these values of `_continuity` on, a pair of pieces is one object, or may be one.
_JOIN_CONTINUITY, _UNDECIDED_CONTINUITY = 0.8, 0.65


def derive_instances(label: UInt8s, taxonomy: Taxonomy) -> UInt16s:
    """Derive instances from a label, joining the pieces that an occluder separates.

    Args:
        label: (H, W) class ids of a whole frame.
        taxonomy: The label's classes, which must be `a2d2-55`.

    Returns:
        (H, W) `class << 10 | index` in each pixel of an instance class, and 0 elsewhere. Objects
        count from 1 in each class, the largest first. Index 0 is the class's crowd region. It holds
        the pieces that may or may not belong to a larger object, objects under 100 pixels at
        1920x1208 (the limit scales with the label's area), and any objects after the first 1,023.

    Raises:
        MissingError: The taxonomy has no sub-colours.
    """
    if not has_sub_colors(taxonomy):
        raise MissingError(f"Instances come from A2D2's sub-colours, which {taxonomy.name} lacks.")
    roles, instances = _roles(taxonomy), np.zeros(label.shape, np.uint16)
    if band := _rows_with_objects(label, roles):
        pieces = Pieces(label[band], roles)
        min_area = _MIN_PIXELS * label.size / _FULL_SIZE
        instances[band] = pieces.painted(_instance_values(pieces, min_area))
    return instances


def has_sub_colors(taxonomy: Taxonomy) -> bool:
    """Return whether instances can be derived from labels with this taxonomy."""
    return taxonomy.name == "a2d2-55"


def is_crowd(derived: int) -> bool:
    """Return whether a derived instance value is a crowd region. Stored instances have none."""
    return derived != 0 and derived & _LAST_INDEX == 0


def without_crowds(derived: UInt16s) -> UInt16s:
    """Return (H, W) derived instances with their crowd regions set to 0."""
    return np.asarray(derived * (derived & _LAST_INDEX != 0))


def remnants_as_crowd(derived: UInt16s) -> UInt16s:
    """Mark derived objects as crowd if a crop or resize has left them under 16 pixels."""
    runs = RunLengths.of(derived)
    values = runs.values(derived)
    is_remnant = np.bincount(values, runs.lengths)[values] < _MIN_PIXELS_IN_VIEW
    if not is_remnant.any():
        return derived
    return runs.painted(values - (values & _LAST_INDEX) * is_remnant, derived.shape)


@dataclass(frozen=True)
class Roles:
    """The role of each label id in occlusions, as lookup tables of 256 entries."""

    instance_class: UInt8s
    """The instance class, or 0 for a class without instances."""
    is_background: Bools
    """Whether the class never hides an object, like the road."""
    is_ambiguous: Bools
    """Whether the class can be in front of an object or behind it, like vegetation."""


@cache
def _roles(taxonomy: Taxonomy) -> Roles:
    names = [name.rstrip(" 1234") for name in taxonomy.names] + [""] * (256 - len(taxonomy))
    return Roles(
        instance_class=np.array([INSTANCE_CLASSES.get(name, 0) for name in names], np.uint8),
        is_background=np.array([name in _BACKGROUND for name in names]),
        is_ambiguous=np.array([name in _AMBIGUOUS for name in names]),
    )


def _rows_with_objects(label: UInt8s, roles: Roles) -> slice | None:
    """Return the range of image rows that contain objects, or None if there are no objects."""
    runs, width = RunLengths.of(label), label.shape[1]
    if not len(found := np.flatnonzero(roles.instance_class[runs.values(label)])):
        return None
    last_pixel = runs.starts[found[-1]] + runs.lengths[found[-1]] - 1
    return slice(runs.starts[found[0]] // width, last_pixel // width + 1)


@dataclass(frozen=True)
class _PiecePairs:
    """Pairs of pieces of one sub-colour that follow each other on a line (a row or a column).

    Each field has one entry for each pair.
    """

    smaller: Ints
    larger: Ints
    gap: Ints
    """The smallest number of pixels between the two pieces on any line."""
    lines: Ints
    """The number of lines on which they follow each other."""
    hidden_lines: Ints
    """The number of those lines on which every pixel between them can belong to an occluder."""
    across_own_class: Bools
    """Whether most pixels between them belong to other objects of their class."""
    across_ambiguous: Bools
    """Whether most pixels between them have a class that could also be behind them."""
    between: Ints
    """A piece that alone fills their gap on some line, or -1."""

    @property
    def both(self) -> Ints:
        """The (2, N) indices of the smaller and the larger piece of each pair."""
        return np.stack([self.smaller, self.larger])


class Pieces:
    """The 8-connected regions of each object sub-colour in a label.

    Each array attribute has one entry for each piece. `right` and `bottom` are exclusive.
    """

    def __init__(self, label: UInt8s, roles: Roles) -> None:
        self._label = label
        self._rows = rows = _ObjectRuns(label, roles)
        self._of_run = of_run = _connected_components(len(rows.ids), *rows.touching())
        self.count = count = int(of_run.max()) + 1
        self.area = _sums(of_run, rows.end - rows.start, count)
        self.instance_class = _maxima(of_run, roles.instance_class[rows.ids], count)
        self.is_upright = np.isin(self.instance_class, _UPRIGHT_CLASSES)
        self.left = _minima(of_run, rows.start, count)
        self.right = _maxima(of_run, rows.end, count)
        self.top = _minima(of_run, rows.line, count)
        self.bottom = _maxima(of_run, rows.line + 1, count)
        self.width, self.height = self.right - self.left, self.bottom - self.top

    def row_neighbours(self) -> _PiecePairs:
        """Find the pairs of pieces that lie side by side."""
        return self._rows.neighbours(self._of_run, self.area)

    def column_neighbours(self) -> _PiecePairs:
        """Find the pairs of pieces that lie one above the other."""
        rows, left = self._rows, int(self.left.min())
        transposed = np.asarray(cv2.transpose(self._label[:, left : self.right.max()]), np.uint8)
        columns = _ObjectRuns(transposed, rows.roles)
        first_pixels = rows.key(columns.ids, columns.start, columns.line + left)
        in_rows = np.searchsorted(rows.key(rows.ids, rows.line, rows.start), first_pixels, "right")
        return columns.neighbours(self._of_run[in_rows - 1], self.area)

    def joint_size(self, pairs: _PiecePairs) -> tuple[Ints, Ints]:
        """Return the width and height in pixels of the box around both pieces of each pair."""
        both = pairs.both
        width = self.right[both].max(axis=0) - self.left[both].min(axis=0)
        return width, self.bottom[both].max(axis=0) - self.top[both].min(axis=0)

    def painted(self, values: Array) -> Array:
        """Return an image with the given value of each piece in its pixels, and 0 elsewhere."""
        return self._rows.painted(values[self._of_run])


class _ObjectRuns:
    """The runs of object pixels in an image's rows, sorted by label id, row and column."""

    def __init__(self, label: UInt8s, roles: Roles) -> None:
        self.roles = roles
        # The added column belongs to no object, so no object's run continues in the next row.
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
        """Return an integer for each pixel that sorts it by label id, line and position."""
        height, width = self._shape
        return np.asarray((ids.astype(np.int64) * (height + 1) + line) * width + position)

    def touching(self) -> tuple[Ints, Ints]:
        """Find the pairs of runs of one label id that touch, including diagonally."""
        starts, ends = (self.key(self.ids, self.line, edge) for edge in (self.start, self.end))
        first = np.searchsorted(ends, starts + self._shape[1])
        counts = np.searchsorted(starts, ends + self._shape[1], "right") - first
        upper = np.repeat(np.arange(len(starts)), counts)
        return upper, np.arange(len(upper)) + (first + counts - np.cumsum(counts))[upper]

    def neighbours(self, piece: Ints, area: Ints) -> _PiecePairs:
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
        hidden = self._count_in_gaps(before, roles.is_background) == 0
        ambiguous = self._count_in_gaps(before, roles.is_ambiguous)
        hidden &= as_narrow | (ambiguous == 0)
        own, classes = np.zeros_like(gaps), roles.instance_class[self.ids[before]]
        for kind in np.unique(classes):
            which = classes == kind
            own[which] = self._count_in_gaps(before[which], roles.instance_class == kind)
        of_all_runs = self._for_all_runs(piece + 1) - 1
        first, last = self._index[before] + 1, self._index[before + 1] - 1
        filling = np.where(first == last, of_all_runs[first], -1)
        swap = area[high] < area[low]
        return _PiecePairs(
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
        """Return an image with the given value of each run in its pixels, and 0 elsewhere."""
        return self._runs.painted(self._for_all_runs(values), self._shape)[:, :-1]

    def _for_all_runs(self, values: Array) -> Array:
        """Extend values for the runs of objects to all runs of the image, with 0 for the rest."""
        of_all_runs = np.zeros(len(self._all_ids), values.dtype)
        of_all_runs[self._index] = values
        return of_all_runs

    def _count_in_gaps(self, runs: Ints, counted: Bools) -> Ints:
        """Count the pixels of the `counted` label ids between each of these runs and the next."""
        total = np.cumsum(self._runs.lengths * counted[self._all_ids])
        return np.asarray(total[self._index[runs + 1] - 1] - total[self._index[runs]])


class _PairDecisions(NamedTuple):
    """Which pairs of pieces are one object, and which may be. Any other pair is two objects."""

    pairs: _PiecePairs
    joined: Bools
    undecided: Bools


def _instance_values(pieces: Pieces, min_area: float) -> UInt16s:
    """Group the pieces into objects, and return the instance value of each piece."""
    decisions = _decide_row_pairs(pieces), _decide_column_pairs(pieces)
    joined = np.hstack([each.pairs.both[:, each.joined] for each in decisions])
    undecided = np.hstack([each.pairs.both[:, each.undecided] for each in decisions])
    group = _connected_components(pieces.count, *joined)
    area = np.bincount(group, pieces.area)
    is_object = area >= min_area
    # The larger group of an undecided pair is most of an object in either case. The smaller group
    # becomes crowd, unless only a minor piece of it belongs to the pair.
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


def _decide_row_pairs(pieces: Pieces) -> _PairDecisions:
    """Decide which pieces that lie side by side belong to one object."""
    pairs = pieces.row_neighbours()
    width, height = pieces.joint_size(pairs)
    continuity = _continuity(pieces, pairs, pieces.height)
    # Two people would be wider than this, so one piece is an arm or a leg.
    is_limb = pieces.is_upright[pairs.smaller] & (width < 0.4 * height)
    # An object that meets the ground lower in the image is nearer. The pieces that are visible on
    # its two sides may be one object or two.
    on_both_sides = pairs.across_own_class & (pairs.between >= 0) & (width < 3 * height)
    on_both_sides &= pieces.bottom[pairs.between] > pieces.bottom[pairs.both].max(axis=0)
    on_both_sides &= pairs.hidden_lines >= _JOIN_CONTINUITY * pieces.height[pairs.smaller]
    joined = (continuity >= _JOIN_CONTINUITY) | is_limb
    return _PairDecisions(pairs, joined, (continuity >= _UNDECIDED_CONTINUITY) | on_both_sides)


def _decide_column_pairs(pieces: Pieces) -> _PairDecisions:
    """Decide which pieces that lie one above the other belong to one object."""
    pairs = pieces.column_neighbours()
    smaller, larger = pairs.both
    width, height = pieces.joint_size(pairs)
    continuity = _continuity(pieces, pairs, pieces.width)
    is_limb = pieces.is_upright[smaller] & (width < 0.7 * height)
    is_limb &= pairs.gap < height / 2
    # Objects on the ground share rows near the horizon. So close pieces that share few rows are
    # the top and bottom of one object, even if only another car's mirror lies between them.
    shared_rows = pieces.height[smaller] + pieces.height[larger] - height
    is_stacked = shared_rows <= 0.3 * pieces.height[smaller]
    is_stacked &= 2 * pairs.hidden_lines > pairs.lines
    is_stacked &= pairs.gap <= 0.5 * np.sqrt(pieces.area[smaller] + pieces.area[larger])
    # A small piece above a large one may be a distant object.
    is_distant = pieces.top[smaller] <= pieces.top[larger]
    is_distant &= pieces.area[smaller] <= 0.1 * pieces.area[larger]
    joined = ((continuity >= _JOIN_CONTINUITY) | is_stacked) & ~is_distant | is_limb
    return _PairDecisions(pairs, joined, continuity >= _UNDECIDED_CONTINUITY)


def _continuity(pieces: Pieces, pairs: _PiecePairs, extent: Ints) -> Floats:
    """Measure how well the outline of one piece continues in the other, for each pair.

    Returns:
        The fraction of the shorter piece's lines on which only an occluder separates the two. It
        is near 1 where an occluder cuts one object. It is lower for two objects, because their
        round outlines or different heights let the background show between them. It is 0 across a
        wide gap, and across objects of the same class, because the sub-colours alternate along a
        row of parked cars.
    """
    size = np.sqrt(pieces.area[pairs.both].sum(axis=0))
    widest = np.maximum(size, 1.75 * pairs.hidden_lines)
    # Vegetation counts as an occluder only in the shape of a trunk.
    widest = np.where(pairs.across_ambiguous, 0.9 * pairs.hidden_lines, widest)
    share = pairs.hidden_lines / extent[pairs.both].min(axis=0)
    return np.where((pairs.gap <= widest) & ~pairs.across_own_class, share, 0)


def _connected_components(count: int, first: Ints, second: Ints) -> Ints:
    """Label the components of a graph of `count` nodes, whose edges join `first` to `second`."""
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
