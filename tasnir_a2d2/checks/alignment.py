"""Whether an outline lies on a picture's edges.

Weak edges alone prove nothing, since the picture may be dark or blurred. A misalignment needs
evidence: a place where the outline fits far better, or clear edges that have nothing to do with it.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from devkit.arrays import Array, Floats
from devkit.geometry.camera import Camera
from tasnir_a2d2.checks.edges import Edges
from tasnir_a2d2.checks.outlines import Outline, character
from tasnir_a2d2.checks.search import placements
from tasnir_a2d2.checks.suspects import lens_suspects

_FEWEST_POINTS, _MANY_CELLS = 60, 40
_TOLERANCE = 1.5  # shrunk pixels; outlines drawn by people are about this far off
_LEAST_MOVED, _LEAST_OFFSET = 0.2, 2.5  # a share of the points, and stored pixels
# In standard errors, as `_certainty` counts them:
_CHANCE, _BETTER, _FITS, _OBVIOUS = 2.0, 4.0, 5.0, 7.0


@dataclass(frozen=True)
class Verdict:
    state: Literal["aligned", "misaligned", "undecided"]
    offset: float | None = None
    """Stored pixels to where the outline fits, at the median, if such a place was found."""
    cause: str | None = None


def judge(edges: Edges, outline: Outline, lens: Camera | None = None) -> Verdict:
    """With the `lens`, the search includes what undistorting only one of the two would do."""
    if len(outline) < _FEWEST_POINTS:
        return Verdict("undecided")
    cells = _cells(outline.points, edges, across=16)
    here = edges.agreement(outline.points, outline.directions)
    regions = _cells(outline.points, edges, across=6)
    if _certainty(here, cells) >= _OBVIOUS and _fits_everywhere(here, regions):
        return Verdict("aligned")
    return _judge_by_search(edges, outline, lens, here, cells)


def _judge_by_search(
    edges: Edges, outline: Outline, lens: Camera | None, here: Floats, cells: Array
) -> Verdict:
    certainty = _certainty(here, cells)
    cause, points, there = _best_placement(edges, outline, lens)
    look, unrelated = character(edges), certainty < _CHANCE
    # Along streaks, an outline that is in place fits elsewhere too.
    credible = _certainty(there, cells) >= _FITS and (unrelated or look != "streaked")
    if credible and (offset := _proven_offset(edges, outline, points)):
        return Verdict("misaligned", offset, cause)
    if unrelated and look == "clear" and len(np.unique(cells)) >= _MANY_CELLS:
        return Verdict("misaligned")
    fits = certainty >= _BETTER and here.mean() >= there.mean() / 2
    return Verdict("aligned" if fits else "undecided")


def _best_placement(
    edges: Edges, outline: Outline, lens: Camera | None
) -> tuple[str | None, Floats, Floats]:
    """Its cause if that is known, its points, and their agreement."""
    suspects = lens_suspects(lens, outline.points, edges.step) if lens else {}
    tried = [
        (cause, points, edges.agreement(points, outline.directions))
        for cause, points in placements(edges, outline, suspects)
    ]
    # A free warp always fits a little better than the exact one, which explains more.
    return max(tried, key=lambda each: float(each[2].mean()) * (1.3 if each[0] else 1))


def _proven_offset(edges: Edges, outline: Outline, points: Floats) -> float | None:
    """How far the points moved in stored pixels, if that is far and they fit much better for it."""
    shifts = points - outline.points
    # A point that slides along its edge, or out of the picture, says nothing either way.
    moved = np.abs((shifts * outline.normals).sum(axis=1)) > _TOLERANCE
    moved &= ((points >= 0) & (points <= edges.size - 1)).all(axis=1)
    if moved.mean() < _LEAST_MOVED:
        return None
    start, shifts, directions = outline.points[moved], shifts[moved], outline.directions[moved]
    there, cells = edges.agreement(start + shifts, directions), _cells(start, edges, across=16)
    # Motion blur makes two edges of one, so the opposite shift is a rival too.
    for rival in (edges.agreement(place, directions) for place in (start, start - shifts)):
        if _certainty(there - rival, cells) < _BETTER or rival.mean() > there.mean() / 3:
            return None
    offset = float(np.median(np.linalg.norm(shifts, axis=1))) * edges.step
    return offset if offset >= _LEAST_OFFSET else None


def _fits_everywhere(agreement: Floats, regions: Array) -> bool:
    """A zoom or a lens leaves one part in place, so a good average is not enough."""
    counts = np.bincount(regions)
    means = np.bincount(regions, agreement) / np.maximum(counts, 1)
    return bool(counts[means > max(0.04, agreement.mean() / 3)].sum() > 0.85 * len(regions))


def _certainty(values: Floats, cells: Array) -> float:
    """Standard errors by which the mean is above 0. Neighbours are alike, so a cell counts once."""
    counts = np.bincount(cells)
    return t_statistic(np.bincount(cells, values)[counts > 0] / np.sqrt(counts[counts > 0]))


def t_statistic(sums: Floats) -> float:
    """The mean of some cells' scores in standard errors, or 0 if there are too few to tell."""
    return float(sums.mean() / (sums.std() + 0.01) * len(sums) ** 0.5) if len(sums) >= 8 else 0.0


def _cells(points: Floats, edges: Edges, across: int) -> Array:
    columns, rows = (points.clip(min=0) * across / edges.size.max()).astype(np.intp).T
    return np.asarray(rows * (across + 1) + columns)
