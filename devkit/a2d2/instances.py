"""Instance values, `class << 10 | index`, and how they are derived from a semantic label.

A2D2's sub-colours only keep touching objects apart. One object has one sub-colour, but occluders
cut it into pieces, and objects that do not touch often share a sub-colour. So each pair of
neighbouring pieces is judged by its outlines and by the classes that lie between the two.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from devkit.a2d2.pieces import Neighbours, Pieces, Roles, connected_components
from devkit.arrays import Bools, Floats, Ints, UInt8s, UInt16s
from devkit.errors import MissingError
from devkit.runs import Runs
from devkit.taxonomy import Taxonomy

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


class _Verdict(NamedTuple):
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
    runs = Runs.of(derived)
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
    runs, width = Runs.of(label), label.shape[1]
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


def _side_by_side(pieces: Pieces) -> _Verdict:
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
    return _Verdict(pairs, joined, undecided=(continuity >= _DOUBTFUL) | flanks)


def _one_above_the_other(pieces: Pieces) -> _Verdict:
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
    return _Verdict(pairs, joined, undecided=continuity >= _DOUBTFUL)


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
