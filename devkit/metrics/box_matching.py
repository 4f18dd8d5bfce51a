"""The overlap of upright 3D boxes, and KITTI's and nuScenes' ways to match them, in Numba.

A box is a row of x, y and z of its centre, its length, width and height, and its yaw about z.
"""

import math

import numpy as np
from numba import njit

from devkit.arrays import Array, Bools, Floats, Ints
from devkit.compiling import cached

UNMATCHED = -1
_TINY = 1e-12


@cached
@njit  # type: ignore[untyped-decorator]
def overlaps(first: Floats, second: Floats, pairs: Bools) -> Floats:
    """Return the (2, N, M) IoU in 3D and from above, or 0 where the (N, M) `pairs` is False."""
    result, corners = np.zeros((2, len(first), len(second))), np.empty((2, 16, 2))
    for i in range(len(first)):
        a = first[i]
        for j in range(len(second)):
            b = second[j]
            if pairs[i, j]:
                area = _shared_area(a, b, corners)
                top, bottom = a[2] + a[5] / 2, a[2] - a[5] / 2
                height = min(top, b[2] + b[5] / 2) - max(bottom, b[2] - b[5] / 2)
                volume = area * max(height, 0.0)
                union = a[3] * a[4] * a[5] + b[3] * b[4] * b[5] - volume
                result[0, i, j] = volume / max(union, _TINY)
                result[1, i, j] = area / max(a[3] * a[4] + b[3] * b[4] - area, _TINY)
    return result


@cached
@njit  # type: ignore[untyped-decorator]
def _shared_area(a: Floats, b: Floats, corners: Floats) -> float:
    """Cut b's footprint to a's four sides, in a's own axes. `corners` is working memory."""
    dx, dy = b[0] - a[0], b[1] - a[1]
    if 2 * math.sqrt(dx * dx + dy * dy) >= a[3] + a[4] + b[3] + b[4]:
        return 0.0
    cos, sin = math.cos(a[6]), math.sin(a[6])
    x, y = cos * dx + sin * dy, cos * dy - sin * dx
    cos, sin = math.cos(b[6] - a[6]), math.sin(b[6] - a[6])
    for k in range(4):
        along, across = b[3] * (0.5 if k in (0, 3) else -0.5), b[4] * (0.5 if k < 2 else -0.5)
        corners[0, k, 0] = x + cos * along - sin * across
        corners[0, k, 1] = y + sin * along + cos * across
    count = 4
    for side in range(4):
        old, new, kept = corners[side % 2], corners[1 - side % 2], 0
        axis, sign = side // 2, 1 - 2 * (side % 2)
        for k in range(count):
            following = (k + 1) % count
            here = a[3 + axis] / 2 - sign * old[k, axis]
            there = a[3 + axis] / 2 - sign * old[following, axis]
            if here >= 0:
                new[kept, 0], new[kept, 1] = old[k, 0], old[k, 1]
                kept += 1
            if here * there < 0:
                for c in range(2):
                    new[kept, c] = old[k, c] + (old[following, c] - old[k, c]) * here / (
                        here - there
                    )
                kept += 1
        count = kept
    area, polygon = 0.0, corners[0]
    for k in range(count):
        following = (k + 1) % count
        area += polygon[k, 0] * polygon[following, 1] - polygon[following, 0] * polygon[k, 1]
    return abs(area) / 2


@cached
@njit  # type: ignore[untyped-decorator]
def assign_by_overlap(overlap: Floats, count: int) -> Ints:
    """Let each true box in turn take the free one of the first predictions that it overlaps most.

    Args:
        overlap: The (P, T) IoU, with 0 for pairs that may not match.
        count: The number of predictions that take part.

    Returns:
        The (count,) true box of each prediction, or `UNMATCHED`.
    """
    taken_by = np.full(count, UNMATCHED)
    for true in range(overlap.shape[1]):
        best, most = UNMATCHED, 0.0
        for predicted in range(count):
            if overlap[predicted, true] > most and taken_by[predicted] == UNMATCHED:
                best, most = predicted, overlap[predicted, true]
        if best != UNMATCHED:
            taken_by[best] = true
    return taken_by


@cached
@njit  # type: ignore[untyped-decorator]
def match_by_overlap(overlap: Floats, counted: Bools, in_scope: Bools, out: Array) -> None:
    """Find what each prediction adds to KITTI's counts when the threshold falls to its score.

    KITTI matches anew at each threshold, so a later prediction can displace an earlier one.

    Args:
        overlap: The (P, T) IoU by falling score, with 0 for pairs that may not match.
        counted: (T,) whether a true box counts. A match with another is neither hit nor alarm.
        in_scope: (P,) whether a prediction without a match is a false alarm.
        out: (3, P), for the added hits, the added false alarms and the true box that is hit.
    """
    hits = alarms = 0
    was_hit = np.zeros(len(counted), np.bool_)
    for newest in range(len(overlap)):
        out[0, newest], out[1, newest], out[2, newest] = 0, in_scope[newest], UNMATCHED
        can_match = False
        for true in range(len(counted)):
            can_match |= overlap[newest, true] > 0
        if can_match:
            now_hits = now_alarms = 0
            for predicted, true in enumerate(assign_by_overlap(overlap, newest + 1)):
                if true == UNMATCHED:
                    now_alarms += in_scope[predicted]
                elif counted[true]:
                    now_hits += 1
                    if not was_hit[true]:
                        was_hit[true], out[2, newest] = True, true
            out[0, newest], out[1, newest] = now_hits - hits, now_alarms - alarms
        hits, alarms = hits + out[0, newest], alarms + out[1, newest]


@cached
@njit  # type: ignore[untyped-decorator]
def match_by_distance(
    distance: Floats, limit: float, counted: Bools, in_scope: Bools, out: Array
) -> None:
    """Let each prediction in turn take the nearest free true box, as nuScenes does.

    A true box that does not count is taken only if no other is within `limit`. `distance` is
    (P, T), and the other arguments are those of `match_by_overlap`.
    """
    is_free = np.ones(len(counted), np.bool_)
    for predicted in range(len(distance)):
        best, least = UNMATCHED, np.inf
        for true in range(len(counted)):
            metres = distance[predicted, true]
            cost = metres if counted[true] else metres + limit
            if is_free[true] and metres < limit and cost < least:
                best, least = true, cost
        is_hit = best != UNMATCHED and counted[best]
        if best != UNMATCHED:
            is_free[best] = False
        out[0, predicted], out[1, predicted] = is_hit, best == UNMATCHED and in_scope[predicted]
        out[2, predicted] = best if is_hit else UNMATCHED


@cached
@njit  # type: ignore[untyped-decorator]
def hold_a_point(boxes: Floats, rotations: Floats, points: Floats) -> Bools:
    """Find the boxes that contain one of the (P, 3) points. `rotations` is (N, 3, 3)."""
    found = np.zeros(len(boxes), np.bool_)
    for i in range(len(boxes)):
        box, axes = boxes[i], rotations[i]
        for p in range(len(points)):
            x, y, z = points[p, 0] - box[0], points[p, 1] - box[1], points[p, 2] - box[2]
            axis = 0
            while axis < 3 and (
                2 * abs(x * axes[0, axis] + y * axes[1, axis] + z * axes[2, axis]) <= box[3 + axis]
            ):
                axis += 1
            if axis == 3:
                found[i] = True
                break
    return found
