"""Whether an outline lies on a picture's edges.

Weak edges alone prove nothing, since the picture may be dark or blurred. A misalignment needs
evidence: a place where the outline fits far better, or clear edges that have nothing to do with it.

Edges and their directions, in a picture that is shrunk to a few hundred pixels.

A direction is a complex number at twice the angle of the edge's normal. So it is the same
whichever side is brighter, and two directions agree by the real part of `a * conj(b)`.

Where a picture should have edges, going by its label or by another picture.

Looks for the place where an outline fits a picture's edges best.

The misalignments that A2D2's lenses are known to cause.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from devkit.arrays import Array, Bools, Floats, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.errors import if_present
from devkit.geometry.camera import Camera

_LONGEST_SIDE = 700
_FAINTEST = 12.0**2  # Sobel's answer to a step of three grey levels
_SURROUNDINGS = (15, 15)


@dataclass(frozen=True, eq=False)
class Edges:
    field: Array
    """(H, W) directions, up to about 1 long where an edge stands out from its surroundings."""
    step: int
    """Stored pixels for each shrunk one."""

    @classmethod
    def of(cls, picture: Array) -> "Edges":
        small, step = picture, 1
        while max(small.shape[:2]) > _LONGEST_SIDE and min(small.shape[:2]) > 1:
            height, width = small.shape[0] // 2, small.shape[1] // 2
            even = small[: 2 * height, : 2 * width]  # exact halving is OpenCV's fast case
            small, step = cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA), 2 * step
        # 16-bit files often use only 10 or 12 of their bits.
        gain = 1.0 if small.dtype == np.uint8 else 255 / max(int(small.max()), 255)
        return cls(_directions(small, gain), step)

    @property
    def size(self) -> Floats:
        return np.array(self.field.shape[::-1], np.float64)

    def agreement(self, points: Floats, directions: Array) -> Floats:
        """How well edges at (N, ..., 2) points run as their (N,) directions say; 0 by chance."""
        table = points.reshape(len(points), -1, 2).astype(np.float32)
        pairs = cv2.remap(as_pairs(self.field), table, None, cv2.INTER_LINEAR)
        found = pairs.view(np.complex64)[..., 0] * directions.conj()[:, None]
        return np.asarray(found.real.reshape(points.shape[:-1]))


def as_pairs(field: Array) -> Array:
    """Complex values as two channels, for OpenCV."""
    return field.view(np.float32).reshape(*field.shape, 2)


def _directions(picture: Array, gain: float) -> Array:
    """The structure tensor, summed over the colours and measured against its surroundings."""
    along_u = cv2.Sobel(picture, cv2.CV_32F, 1, 0, scale=gain)
    along_v = cv2.Sobel(picture, cv2.CV_32F, 0, 1, scale=gain)
    uu, vv, uv = map(_grey, (along_u * along_u, along_v * along_v, along_u * along_v))
    energy = uu + vv
    weight = 1 / (energy + 2 * cv2.blur(energy, _SURROUNDINGS) + _FAINTEST)
    pairs = cv2.merge([(uu - vv) * weight, 2 * uv * weight])
    # Stripes would agree with a border wherever it is put.
    pairs -= cv2.blur(pairs, _SURROUNDINGS)
    return np.asarray(pairs.view(np.complex64)[..., 0])


def _grey(values: Array) -> Array:
    return values if values.ndim == 2 else cv2.transform(values, np.full((1, 3), 1 / 3))


_MOST_POINTS = 1500
_RIM = 4
_OFFSETS = (np.arange(-2, 3) + 1j * np.arange(-2, 3)[:, None]).ravel()
_PATCH_GRADIENT = (_OFFSETS * np.exp(-(np.abs(_OFFSETS) ** 2) / 4)).astype(np.complex64)


@dataclass(frozen=True, eq=False)
class Outline:
    points: Floats
    """(N, 2) u and v in shrunk pixels."""
    directions: Array
    """(N,) of length 1."""

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def normals(self) -> Floats:
        normals = np.sqrt(self.directions)
        return np.column_stack([normals.real, normals.imag])


def label_borders(label: UInt8s, step: int) -> Outline:
    """Points on the borders between classes. The rim of what is ignored need not be an edge."""
    small = np.ascontiguousarray(label[step // 2 :: step, step // 2 :: step])
    if min(small.shape) <= 2 * _RIM:
        return Outline(np.empty((0, 2)), np.empty(0, np.complex64))
    inner = small[_RIM:-_RIM, _RIM:-_RIM]
    right = inner != small[_RIM:-_RIM, _RIM + 1 : 1 - _RIM]
    below = inner != small[_RIM + 1 : 1 - _RIM, _RIM:-_RIM]
    found = np.flatnonzero(right | below)
    v, u = np.divmod(found[:: len(found) // _MOST_POINTS + 1], inner.shape[1])
    patches = sliding_window_view(small, (5, 5))[v + _RIM - 2, u + _RIM - 2].reshape(-1, 25)
    normals = (patches == patches[:, 12:13]) @ _PATCH_GRADIENT
    kept = (np.abs(normals) > 1) & (patches != IGNORE).all(axis=1)
    between = np.column_stack([right[v, u], below[v, u]]) / 2
    points = np.column_stack([u, v]) + _RIM + between + (step > 1) * 0.5 / step
    return Outline(points[kept], (normals[kept] / np.abs(normals[kept])) ** 2)


def strongest_edges(edges: Edges, mask: Bools) -> Outline:
    """The clearest edge of each small cell, away from the rim of `mask`."""
    height, width = edges.field.shape
    inside = cv2.resize(mask.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST)
    inside = cv2.erode(inside, np.ones((2 * _RIM + 1,) * 2, np.uint8), borderValue=(0,))
    strength = np.abs(edges.field) * inside
    side = max(2, round((height * width / _MOST_POINTS) ** 0.5))
    cells = sliding_window_view(np.pad(strength, (0, side)), (side, side))[::side, ::side]
    flat = cells.reshape(*cells.shape[:2], -1)
    rows, columns = np.nonzero(flat.max(axis=2) > 0.4)
    down, right = np.divmod(flat[rows, columns].argmax(axis=1), side)
    v, u = rows * side + down, columns * side + right
    return Outline(np.column_stack([u, v]).astype(np.float64), edges.field[v, u] / strength[v, u])


def character(edges: Edges) -> Literal["clear", "streaked", "vague"]:
    """Motion leaves edges of one direction, blur leaves few, and noise makes only short ones."""
    own = strongest_edges(edges, np.ones(edges.field.shape, bool))
    if abs(own.directions.sum()) > 0.4 * len(own):
        return "streaked"
    if len(own) < _MOST_POINTS / 2:
        return "vague"
    further_along = own.points + own.normals[:, ::-1] * (-4, 4)
    return "clear" if edges.agreement(further_along, own.directions).mean() > 0.06 else "vague"


_COARSE_SIDE = 160
_REACH = 16  # coarse pixels, so a tenth of the picture
_COARSE_POINTS = 300
_ZOOMS = 1.025 ** np.arange(-4, 5)
_TURNS = np.radians([-4.5, -3, -1.5, 0, 1.5, 3, 4.5])
_REFINED = 3
_ACROSS = np.arange(-3, 3.1, 0.5)


def placements(
    edges: Edges, outline: Outline, suspects: Mapping[str, Floats]
) -> Iterator[tuple[str | None, Floats]]:
    """Promising (N, 2) positions of the outline's points, each with the name of its suspect."""
    for name, points in suspects.items():
        yield name, points
    for points in [outline.points, *_best_similarities(edges, outline)]:
        yield None, _refined(edges, outline, points)


def _best_similarities(edges: Edges, outline: Outline) -> list[Floats]:
    """Every shift of every zoom and turn, tried on a coarser picture with a few of the points."""
    shrink = max(1.0, edges.size.max() / _COARSE_SIDE)
    blurred = cv2.GaussianBlur(as_pairs(edges.field), (0, 0), shrink / 2)
    size = np.ceil(edges.size / shrink).astype(int)
    coarse = cv2.resize(blurred, size.tolist())
    margin, side = 2 * _REACH, 2 * _REACH + 1
    padded = np.pad(coarse, [(margin, margin), (margin, margin), (0, 0)])
    windows = sliding_window_view(padded, (side, side, 2))[:, :, 0]
    few = slice(None, None, len(outline) // _COARSE_POINTS + 1)
    directions = outline.directions[few].astype(np.complex64)
    found = []
    for points in _zoomed_and_turned(outline.points, edges.size / 2):
        cells = (points[few] + 0.5) * size / edges.size
        u, v = np.clip(cells + _REACH, 0, size + margin - 1).astype(int).T
        seen = windows[v, u].reshape(len(u), -1).view(np.complex64)
        scores = (directions.conj() @ seen).real
        down, right = divmod(int(scores.argmax()), side)
        shift = (np.array([right, down]) - _REACH) * edges.size / size
        found.append((float(scores.max()), points + shift))
    return [points for _, points in sorted(found, key=lambda pair: -pair[0])[:_REFINED]]


def _zoomed_and_turned(points: Floats, center: Floats) -> Iterator[Floats]:
    for zoom, turn in product(_ZOOMS, _TURNS):
        cos, sin = zoom * np.cos(turn), zoom * np.sin(turn)
        yield (points - center) @ np.array([[cos, sin], [-sin, cos]]) + center


def _refined(edges: Edges, outline: Outline, points: Floats) -> Floats:
    """Pull each point to the nearest fitting edge, as far as one smooth warp allows."""
    basis = _smooth_motions((outline.points - edges.size / 2) / (edges.size.max() / 2))
    across = np.einsum("nik,ni->nk", basis, outline.normals)
    for leeway in 3.0, 3.0, 2.0, 1.5, 1.0:
        probes = points[:, None] + _ACROSS[:, None] * outline.normals[:, None]
        scores = edges.agreement(probes, outline.directions) * np.exp(
            -((_ACROSS / leeway) ** 2) / 2
        )
        weighted = across.T * scores.max(axis=1).clip(min=0) ** 2
        normal = weighted @ across + 0.05 * np.eye(across.shape[1])
        points = points + basis @ np.linalg.solve(normal, weighted @ _ACROSS[scores.argmax(axis=1)])
    return points


def _smooth_motions(points: Floats) -> Floats:
    """(N, 2, 9): how points in -1..1 move under affine, perspective and radial changes."""
    x, y = points.T
    one, zero, r2 = np.ones_like(x), np.zeros_like(x), x * x + y * y
    along_u = [one, x, y, zero, zero, zero, x * x, x * y, x * r2]
    along_v = [zero, zero, zero, one, x, y, x * y, y * y, y * r2]
    return np.array([along_u, along_v]).transpose(2, 0, 1)


_TIMES = ("once", "twice", *(f"{count} times" for count in range(3, 9)))
_OUTSIDE = -1e5


def raw_camera(sample: Sample) -> Camera | None:
    """The lens at the sample's crop and size, even if the sample is free of its distortion."""
    if (camera := if_present(lambda: sample.camera)) is None:
        return None
    raw = sample.rig.cameras[camera.name]
    window = camera.undistorted_matrix @ np.linalg.inv(raw.undistorted_matrix)
    return replace(camera, model=raw.model, matrix=window @ raw.matrix, distortion=raw.distortion)


def lens_suspects(camera: Camera, points: Floats, step: int) -> dict[str, Floats]:
    """Where the image shows a label's (N, 2) points if only one of the two was undistorted.

    Points count in pixels of `step` stored ones. Those that the lens loses are put outside.
    """
    pinhole, pixels = camera.undistorted(), (points + 0.5) * step - 0.5
    found = {"only the label was undistorted": camera.project(pinhole.unproject(pixels)).uv}
    for times in _TIMES:
        pixels = np.nan_to_num(pinhole.project(camera.unproject(pixels)).uv, nan=_OUTSIDE)
        found[f"the image was undistorted {times} and the label was not"] = pixels
    return {
        cause: (np.nan_to_num(uv, nan=_OUTSIDE).clip(_OUTSIDE, -_OUTSIDE) + 0.5) / step - 0.5
        for cause, uv in found.items()
    }


_FEWEST_POINTS, _MANY_CELLS = 60, 40
_TOLERANCE = 1.5  # shrunk pixels; outlines drawn by people are about this far off
_LEAST_MOVED, _LEAST_OFFSET = 0.2, 2.5  # a share of the points, and stored pixels
# In standard errors, as `_certainty` counts them:
_CHANCE, _BETTER, _FITS, _OBVIOUS = 2.0, 4.0, 5.0, 7.0


@dataclass(frozen=True)
class AlignmentResult:
    state: Literal["aligned", "misaligned", "undecided"]
    offset: float | None = None
    """Stored pixels to where the outline fits, at the median, if such a place was found."""
    cause: str | None = None


def judge(edges: Edges, outline: Outline, lens: Camera | None = None) -> AlignmentResult:
    """With the `lens`, the search includes what undistorting only one of the two would do."""
    if len(outline) < _FEWEST_POINTS:
        return AlignmentResult("undecided")
    cells = _cells(outline.points, edges, across=16)
    here = edges.agreement(outline.points, outline.directions)
    regions = _cells(outline.points, edges, across=6)
    if _certainty(here, cells) >= _OBVIOUS and _fits_everywhere(here, regions):
        return AlignmentResult("aligned")
    return _judge_by_search(edges, outline, lens, here, cells)


def _judge_by_search(
    edges: Edges, outline: Outline, lens: Camera | None, here: Floats, cells: Array
) -> AlignmentResult:
    certainty = _certainty(here, cells)
    cause, points, there = _best_placement(edges, outline, lens)
    look, unrelated = character(edges), certainty < _CHANCE
    # Along streaks, an outline that is in place fits elsewhere too.
    credible = _certainty(there, cells) >= _FITS and (unrelated or look != "streaked")
    if credible and (offset := _proven_offset(edges, outline, points)):
        return AlignmentResult("misaligned", offset, cause)
    if unrelated and look == "clear" and len(np.unique(cells)) >= _MANY_CELLS:
        return AlignmentResult("misaligned")
    fits = certainty >= _BETTER and here.mean() >= there.mean() / 2
    return AlignmentResult("aligned" if fits else "undecided")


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
