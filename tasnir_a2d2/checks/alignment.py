"""The check that a label or a NIR image is aligned with the colour image.

An outline is a set of points where the image should have edges: the borders of the label's classes,
or the strongest edges of NIR. Weak image edges there prove nothing, since the image may be dark or
blurred. A misalignment needs evidence: another placement in which the outline fits far better, or
clear image edges that are unrelated to the outline. A warp beyond the range of the search may stay
undecided. A pack of small crops can be reported for an offset that lies only within the crop.

All work is done in "shrunk" pixels, of an image that was halved until it is at most 700 px long.
`devkit.calibration.edges` explains how a complex number stands for the direction of an edge.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from devkit.arrays import Array, Bools, Floats, UInt8s
from devkit.calibration.edges import edge_directions
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE
from devkit.errors import if_present
from devkit.geometry.camera import Camera

_LONGEST_SIDE = 700  # an image is halved until it is no longer than this

# Outlines
_MAX_POINTS = 1500
_MARGIN = 4  # shrunk pixels at the border that give no points
_OFFSETS = (np.arange(-2, 3) + 1j * np.arange(-2, 3)[:, None]).ravel()
_PATCH_GRADIENT = (_OFFSETS * np.exp(-(np.abs(_OFFSETS) ** 2) / 4)).astype(np.complex64)

# The search for a better placement
_COARSE_SIDE = 160
_COARSE_POINTS = 300
_MAX_SHIFT = 16  # coarse pixels, which is a tenth of the image
_ZOOMS = 1.025 ** np.arange(-4, 5)
_ROTATIONS = np.radians([-4.5, -3, -1.5, 0, 1.5, 3, 4.5])
_CANDIDATES = 3  # the best coarse placements, which are refined
_NORMAL_OFFSETS = np.arange(-3, 3.1, 0.5)
_TIMES = ("once", "twice", *(f"{count} times" for count in range(3, 9)))
_OUTSIDE = -1e5  # the coordinate of a point that the lens model cannot project

# The verdict
_MIN_POINTS, _MANY_CELLS = 60, 40
_TOLERANCE = 1.5  # shrunk pixels; outlines drawn by people are about this far off
_MIN_MOVED, _MIN_OFFSET = 0.2, 2.5  # a share of the points, and stored pixels
_CHANCE, _BETTER, _FITS, _OBVIOUS = 2.0, 4.0, 5.0, 7.0  # standard errors, as in `_significance`


@dataclass(frozen=True, eq=False)
class Edges:
    """The edges of a shrunk image, as a field of directions."""

    field: Array
    """The (H, W) directions. Their length is near 1 at an edge that stands out clearly."""
    step: int
    """The number of stored pixels along the side of one shrunk pixel."""

    @classmethod
    def of(cls, image: Array) -> "Edges":
        """Shrink an RGB or grey image of 8 or 16 bits, and find its edges."""
        small, step = image, 1
        while max(small.shape[:2]) > _LONGEST_SIDE and min(small.shape[:2]) > 1:
            height, width = small.shape[0] // 2, small.shape[1] // 2
            even = small[: 2 * height, : 2 * width]  # exact halving is OpenCV's fast case
            small, step = cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA), 2 * step
        # 16-bit files often use only 10 or 12 of their bits.
        gain = 1.0 if small.dtype == np.uint8 else 255 / max(int(small.max()), 255)
        return cls(edge_directions(small, gain), step)

    @property
    def size(self) -> Floats:
        """The width and height in shrunk pixels."""
        return np.array(self.field.shape[::-1], np.float64)

    def agreement(self, points: Floats, directions: Array) -> Floats:
        """Score how well the edges at (N, ..., 2) points match (N,) directions. Chance gives 0."""
        table = points.reshape(len(points), -1, 2).astype(np.float32)
        pairs = cv2.remap(as_pairs(self.field), table, None, cv2.INTER_LINEAR)
        found = pairs.view(np.complex64)[..., 0] * directions.conj()[:, None]
        return np.asarray(found.real.reshape(points.shape[:-1]))


def as_pairs(field: Array) -> Array:
    """View a complex (H, W) field as two real channels, which OpenCV accepts."""
    return field.view(np.float32).reshape(*field.shape, 2)


@dataclass(frozen=True, eq=False)
class Outline:
    """The points at which an image should have edges, and the direction of each edge."""

    points: Floats
    """The (N, 2) u and v, in shrunk pixels."""
    directions: Array
    """The (N,) complex directions, of length 1."""

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def normals(self) -> Floats:
        """The (N, 2) unit vectors across the edges."""
        normals = np.sqrt(self.directions)
        return np.column_stack([normals.real, normals.imag])


def label_borders(label: UInt8s, step: int) -> Outline:
    """Sample the borders between a label's classes, but not those of ignored regions."""
    small = np.ascontiguousarray(label[step // 2 :: step, step // 2 :: step])
    if min(small.shape) <= 2 * _MARGIN:
        return Outline(np.empty((0, 2)), np.empty(0, np.complex64))
    inner = small[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    right = inner != small[_MARGIN:-_MARGIN, _MARGIN + 1 : 1 - _MARGIN]
    below = inner != small[_MARGIN + 1 : 1 - _MARGIN, _MARGIN:-_MARGIN]
    found = np.flatnonzero(right | below)
    v, u = np.divmod(found[:: len(found) // _MAX_POINTS + 1], inner.shape[1])
    patches = sliding_window_view(small, (5, 5))[v + _MARGIN - 2, u + _MARGIN - 2].reshape(-1, 25)
    normals = (patches == patches[:, 12:13]) @ _PATCH_GRADIENT
    kept = (np.abs(normals) > 1) & (patches != IGNORE).all(axis=1)
    between = np.column_stack([right[v, u], below[v, u]]) / 2
    points = np.column_stack([u, v]) + _MARGIN + between + (step > 1) * 0.5 / step
    return Outline(points[kept], (normals[kept] / np.abs(normals[kept])) ** 2)


def strongest_edges(edges: Edges, mask: Bools) -> Outline:
    """Pick the strongest edge in each cell of a fine grid, away from the border of `mask`."""
    height, width = edges.field.shape
    inside = cv2.resize(mask.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST)
    inside = cv2.erode(inside, np.ones((2 * _MARGIN + 1,) * 2, np.uint8), borderValue=(0,))
    strength = np.abs(edges.field) * inside
    side = max(2, round((height * width / _MAX_POINTS) ** 0.5))
    cells = sliding_window_view(np.pad(strength, (0, side)), (side, side))[::side, ::side]
    flat = cells.reshape(*cells.shape[:2], -1)
    rows, columns = np.nonzero(flat.max(axis=2) > 0.4)
    down, right = np.divmod(flat[rows, columns].argmax(axis=1), side)
    v, u = rows * side + down, columns * side + right
    return Outline(np.column_stack([u, v]).astype(np.float64), edges.field[v, u] / strength[v, u])


def raw_camera(sample: Sample) -> Camera | None:
    """Return the sample's camera with the raw lens distortion, or None without a calibration."""
    if (camera := if_present(lambda: sample.camera)) is None:
        return None
    if (rig := if_present(lambda: sample.rig)) is None:  # a folder of images states only its lens
        return camera
    raw = rig.cameras[camera.name]
    window = camera.undistorted_matrix @ np.linalg.inv(raw.undistorted_matrix)
    return replace(camera, model=raw.model, matrix=window @ raw.matrix, distortion=raw.distortion)


@dataclass(frozen=True)
class AlignmentResult:
    """The verdict on whether an outline lies on an image's edges."""

    state: Literal["aligned", "misaligned", "undecided"]
    offset: float | None = None
    """The median distance in stored pixels to where the outline fits, if that place was found."""
    cause: str | None = None
    """The undistortion error that explains the offset, if there is one."""


def judge_alignment(edges: Edges, outline: Outline, lens: Camera | None = None) -> AlignmentResult:
    """Decide whether an outline lies on the edges. With a `lens`, also try undistortion errors."""
    if len(outline) < _MIN_POINTS:
        return AlignmentResult("undecided")
    cells = _cells(outline.points, edges, across=16)
    here = edges.agreement(outline.points, outline.directions)
    regions = _cells(outline.points, edges, across=6)
    significance = _significance(here, cells)
    if significance >= _OBVIOUS and _fits_everywhere(here, regions):
        return AlignmentResult("aligned")
    cause, points, there = _best_placement(edges, outline, lens)
    quality, unrelated = _edge_quality(edges), significance < _CHANCE
    # Along streaks, an outline that is in place fits elsewhere too.
    credible = _significance(there, cells) >= _FITS and (unrelated or quality != "streaked")
    if credible and (offset := _proven_offset(edges, outline, points)):
        return AlignmentResult("misaligned", offset, cause)
    if unrelated and quality == "clear" and len(np.unique(cells)) >= _MANY_CELLS:
        return AlignmentResult("misaligned")
    fits = significance >= _BETTER and here.mean() >= there.mean() / 2
    return AlignmentResult("aligned" if fits else "undecided")


def _edge_quality(edges: Edges) -> Literal["clear", "streaked", "vague"]:
    """Classify an image's edges as clear, streaked by motion, or vague from blur or noise."""
    own = strongest_edges(edges, np.ones(edges.field.shape, bool))
    if abs(own.directions.sum()) > 0.4 * len(own):
        return "streaked"
    if len(own) < _MAX_POINTS / 2:
        return "vague"
    further_along = own.points + own.normals[:, ::-1] * (-4, 4)
    return "clear" if edges.agreement(further_along, own.directions).mean() > 0.06 else "vague"


def _proven_offset(edges: Edges, outline: Outline, points: Floats) -> float | None:
    """Return the median shift in stored pixels, if it is large and improves the fit a lot."""
    shifts = points - outline.points
    # A point that slides along its edge, or out of the image, gives no evidence.
    moved = np.abs((shifts * outline.normals).sum(axis=1)) > _TOLERANCE
    moved &= ((points >= 0) & (points <= edges.size - 1)).all(axis=1)
    if moved.mean() < _MIN_MOVED:
        return None
    start, shifts, directions = outline.points[moved], shifts[moved], outline.directions[moved]
    there, cells = edges.agreement(start + shifts, directions), _cells(start, edges, across=16)
    # Motion blur doubles each edge, so the opposite shift must fit worse too.
    for alternative in (edges.agreement(place, directions) for place in (start, start - shifts)):
        if (
            _significance(there - alternative, cells) < _BETTER
            or alternative.mean() > there.mean() / 3
        ):
            return None
    offset = float(np.median(np.linalg.norm(shifts, axis=1))) * edges.step
    return offset if offset >= _MIN_OFFSET else None


def _fits_everywhere(agreement: Floats, regions: Array) -> bool:
    """Test the fit in each region, since a zoom or a lens error leaves one region in place."""
    counts = np.bincount(regions)
    means = np.bincount(regions, agreement) / np.maximum(counts, 1)
    return bool(counts[means > max(0.04, agreement.mean() / 3)].sum() > 0.85 * len(regions))


def _significance(values: Floats, cells: Array) -> float:
    """Compute the t statistic of the values' mean. Neighbours correlate, so a cell counts once."""
    counts = np.bincount(cells)
    return t_statistic(np.bincount(cells, values)[counts > 0] / np.sqrt(counts[counts > 0]))


def t_statistic(sums: Floats) -> float:
    """Compute the mean of the cells' scores in standard errors, or 0 for fewer than 8 cells."""
    return float(sums.mean() / (sums.std() + 0.01) * len(sums) ** 0.5) if len(sums) >= 8 else 0.0


def _cells(points: Floats, edges: Edges, across: int) -> Array:
    columns, rows = (points.clip(min=0) * across / edges.size.max()).astype(np.intp).T
    return np.asarray(rows * (across + 1) + columns)


def _best_placement(
    edges: Edges, outline: Outline, lens: Camera | None
) -> tuple[str | None, Floats, Floats]:
    """Find where an outline fits best, as the cause if known, the points and their agreement."""
    known = _undistortion_errors(lens, outline.points, edges.step) if lens else {}
    starts = outline.points, *_best_similarities(edges, outline)
    placements = [*known.items(), *((None, _refined(edges, outline, start)) for start in starts)]
    tried = [(cause, at, edges.agreement(at, outline.directions)) for cause, at in placements]
    # A free warp always fits a little better, so a known cause gets a bonus.
    return max(tried, key=lambda each: float(each[2].mean()) * (1.3 if each[0] else 1))


def _undistortion_errors(camera: Camera, points: Floats, step: int) -> dict[str, Floats]:
    """Predict where the image shows a label's points if only one of the two was undistorted.

    Returns:
        The (N, 2) points for each cause. Like `points`, they are in pixels of `step` stored ones.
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


def _best_similarities(edges: Edges, outline: Outline) -> list[Floats]:
    """Try all shifts, zooms and rotations on a coarse image, and return the best placements."""
    shrink = max(1.0, edges.size.max() / _COARSE_SIDE)
    blurred = cv2.GaussianBlur(as_pairs(edges.field), (0, 0), shrink / 2)
    size = np.ceil(edges.size / shrink).astype(int)
    coarse = cv2.resize(blurred, size.tolist())
    margin, side = 2 * _MAX_SHIFT, 2 * _MAX_SHIFT + 1
    padded = np.pad(coarse, [(margin, margin), (margin, margin), (0, 0)])
    windows = sliding_window_view(padded, (side, side, 2))[:, :, 0]
    few = slice(None, None, len(outline) // _COARSE_POINTS + 1)
    directions = outline.directions[few].astype(np.complex64)
    found = []
    for points in _zoomed_and_rotated(outline.points, edges.size / 2):
        cells = (points[few] + 0.5) * size / edges.size
        u, v = np.clip(cells + _MAX_SHIFT, 0, size + margin - 1).astype(int).T
        seen = windows[v, u].reshape(len(u), -1).view(np.complex64)
        scores = (directions.conj() @ seen).real
        down, right = divmod(int(scores.argmax()), side)
        shift = (np.array([right, down]) - _MAX_SHIFT) * edges.size / size
        found.append((float(scores.max()), points + shift))
    return [points for _, points in sorted(found, key=lambda pair: -pair[0])[:_CANDIDATES]]


def _zoomed_and_rotated(points: Floats, center: Floats) -> Iterator[Floats]:
    for zoom, angle in product(_ZOOMS, _ROTATIONS):
        cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)
        yield (points - center) @ np.array([[cos, sin], [-sin, cos]]) + center


def _refined(edges: Edges, outline: Outline, points: Floats) -> Floats:
    """Pull each point towards the nearest matching edge, as far as one smooth warp allows."""
    basis = _smooth_motions((outline.points - edges.size / 2) / (edges.size.max() / 2))
    across = np.einsum("nik,ni->nk", basis, outline.normals)
    for sigma in 3.0, 3.0, 2.0, 1.5, 1.0:
        probes = points[:, None] + _NORMAL_OFFSETS[:, None] * outline.normals[:, None]
        nearness = np.exp(-((_NORMAL_OFFSETS / sigma) ** 2) / 2)
        scores = edges.agreement(probes, outline.directions) * nearness
        weighted = across.T * scores.max(axis=1).clip(min=0) ** 2
        normal = weighted @ across + 0.05 * np.eye(across.shape[1])
        offsets = _NORMAL_OFFSETS[scores.argmax(axis=1)]
        points = points + basis @ np.linalg.solve(normal, weighted @ offsets)
    return points


def _smooth_motions(points: Floats) -> Floats:
    """Compute the (N, 2, 9) motion of points in -1..1 under affine, perspective, radial warps."""
    x, y = points.T
    one, zero, r2 = np.ones_like(x), np.zeros_like(x), x * x + y * y
    along_u = [one, x, y, zero, zero, zero, x * x, x * y, x * r2]
    along_v = [zero, zero, zero, one, x, y, x * y, y * y, y * r2]
    return np.array([along_u, along_v]).transpose(2, 0, 1)
