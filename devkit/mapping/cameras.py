"""Camera angles, from the agreement of depth edges with image edges. Positions stay fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import cv2
import numpy as np

from devkit.arrays import Array, Floats
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform
from devkit.mapping.refinement import Refinement, UndeterminedError
from devkit.mapping.views import EdgeView

_STEPS = np.radians([0.4, 0.15, 0.06, 0.025])  # of the search, from coarse to fine
_GRID = np.array(list(product(range(-7, 8), repeat=3)), np.float32)
_FINE_GRID = _GRID[np.abs(_GRID).max(axis=1) <= 4]
_ACROSS = np.arange(-30, 31)  # half steps along an edge's normal
_WIDEST_TURN = np.radians(3)  # about each axis
_FAINTEST = 2.0**2  # grey levels a pixel
_LEAST_POINTS, _MOST_POINTS, _LEAST_CONTRAST, _WORST_DISAGREEMENT = 300, 6000, 4.0, 0.3


def refine_cameras(views: Sequence[EdgeView], rig: Rig) -> Refinement:
    """Residuals are the median degrees from a depth edge to the best image edge beside it."""
    mounts, residuals, refused = dict(rig.mounts), {}, {}
    for frame in sorted({view.camera.frame for view in views}):
        own = [view for view in views if view.camera.frame == frame and len(view.edges.xyz)]
        try:
            turn = _checked_turn(own)
        except UndeterminedError as error:
            refused[frame] = str(error)
            continue
        mounts[frame] @= Transform.from_parts(turn.T, np.zeros(3), target=frame, source=frame)
        residuals[frame] = _residual(own, np.eye(3)), _residual(own, turn)
    if not residuals:
        reasons = "".join(f"\n  {frame}: {reason}" for frame, reason in refused.items())
        raise UndeterminedError(
            "No camera's angles can be determined. Select a longer stretch, by day, past poles, "
            f"parked cars and buildings.{reasons}"
        )
    return Refinement(rig, replace(rig, mounts=mounts), residuals, "deg", refused)


def _checked_turn(views: Sequence[EdgeView]) -> Floats:
    """The rotation that takes points from the camera's present frame into its true one."""
    if len(views) < 2 or sum(len(view.edges.xyz) for view in views) < _LEAST_POINTS:
        raise UndeterminedError("its images show too few depth edges")
    turn, contrast = _search(views)
    # Past the first grid, the finer steps walk towards the answer and may stop short of it.
    if contrast < _LEAST_CONTRAST or np.abs(cv2.Rodrigues(turn)[0]).max() > _WIDEST_TURN:
        raise UndeterminedError("no angle within 3 degrees stands out as fitting the depth edges")
    early, late = (
        _search(half)[0] for half in (views[: len(views) // 2], views[len(views) // 2 :])
    )
    apart = np.degrees(np.linalg.norm(cv2.Rodrigues(early.T @ late)[0]))
    if apart > _WORST_DISAGREEMENT:
        raise UndeterminedError(f"its earlier and later edges disagree by {apart:.2f} degrees")
    return turn


def _search(views: Sequence[EdgeView]) -> tuple[Floats, float]:
    """The best rotation, and by how many standard deviations it beats the others."""
    turn, margin, contrasts = np.eye(3), 0.0, []
    for step in _STEPS:
        profiles = _Profiles.of(views, turn, step, margin)
        scores = profiles.scores(grid := _GRID if step == _STEPS[0] else _FINE_GRID)
        best = grid[scores.argmax()]
        turn = cv2.Rodrigues(best * step)[0] @ turn
        # The outermost returns lie a little inside a thing, which must not count as a turn.
        margin += profiles.best_margin(best) * step
        contrasts.append(float((scores.max() - np.median(scores)) / (scores.std() + 1e-9)))
    return turn, contrasts[0]


def _residual(views: Sequence[EdgeView], turn: Floats) -> float:
    step = _STEPS[1]
    strengths = _Profiles.of(views, turn, step, 0).strengths
    clear = strengths[strengths.max(axis=1) >= np.median(strengths.max(axis=1))]
    return float(np.degrees(np.median(np.abs(_ACROSS[clear.argmax(axis=1)])) * step / 2))


@dataclass(frozen=True, eq=False)
class _Profiles:
    """The image across each depth edge. A small turn only slides an edge along its profile."""

    strengths: Array
    """(N, len(_ACROSS))."""
    slopes: Array
    """(N, 3) half steps along the profile for each step about an axis."""

    @classmethod
    def of(cls, views: Sequence[EdgeView], turn: Floats, step: float, margin: float) -> "_Profiles":
        every = sum(len(view.edges.xyz) for view in views) // _MOST_POINTS + 1
        parts = [_profiles(view, slice(None, None, every), turn, step, margin) for view in views]
        return cls(*(np.concatenate(part).astype(np.float32) for part in zip(*parts, strict=True)))

    def scores(self, turns: Array) -> Floats:
        chunks = np.array_split(turns, len(turns) // 100)
        return np.concatenate([self._sums(chunk @ self.slopes.T) for chunk in chunks])

    def best_margin(self, turn: Array) -> float:
        margins = np.arange(-4, 5, dtype=np.float32)
        return float(margins[self._sums(self.slopes @ turn + margins[:, None]).argmax()] / 2)

    def _sums(self, offsets: Array) -> Floats:
        rows = np.broadcast_to(np.arange(len(self.slopes), dtype=np.float32), offsets.shape)
        found = cv2.remap(self.strengths, offsets - _ACROSS[0].item(), rows, cv2.INTER_LINEAR)
        return np.asarray(found.sum(axis=1), np.float64)


def _profiles(
    view: EdgeView, which: slice, turn: Floats, step: float, margin: float
) -> tuple[Array, Floats]:
    camera, focal = view.camera, view.camera.matrix[0, 0]
    xyz, normals = view.edges.xyz[which] @ turn.T, view.edges.normals[which]
    uv = camera.project(xyz).uv
    nudged = [camera.project(xyz + 1e-5 * np.cross(axis, xyz)).uv for axis in np.eye(3)]
    slopes = np.einsum("kni,ni->nk", np.array(nudged) - uv, normals) * 2 / (1e-5 * focal)
    across = (_ACROSS * step / 2 + margin) * focal
    probes = (uv[:, None] + across[:, None] * normals[:, None]).astype(np.float32)
    field = cv2.remap(_edge_field(view.image, 0.6 * step * focal), probes, None, cv2.INTER_CUBIC)
    nu, nv = normals.T[..., None]
    return field[..., 0] * (nu * nu - nv * nv) + field[..., 1] * 2 * nu * nv, slopes


def _edge_field(image: Array, blur: float) -> Array:
    """(H, W, 2) edges at twice their normal's angle, so that either side may be the brighter.

    Each is measured against its surroundings, so that foliage and markings do not outvote rims.
    """
    smooth = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.7)
    du, dv = (cv2.Sobel(smooth, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    uu, vv, uv = (np.einsum("ijc,ijc->ij", a, b) / 3 for a, b in ((du, du), (dv, dv), (du, dv)))
    weight = 1 / (4 * cv2.GaussianBlur(uu + vv, (0, 0), 2) + _FAINTEST)
    pairs = cv2.merge([(uu - vv) * weight, 2 * uv * weight])
    return np.asarray(cv2.GaussianBlur(pairs, (0, 0), blur))
