"""Calibration of camera angles, by aligning depth edges with image edges.

Depth edges are the returns on the outlines of objects, as a camera sees an accumulated cloud. A
grid search, from coarse to fine, finds the rotation that puts them on the strongest image edges.
The cameras' positions stay fixed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints, UInt8s
from devkit.calibration import Refinement
from devkit.core.drive import Drive
from devkit.core.sample import Sample
from devkit.drive.trajectory import Trajectory
from devkit.errors import MissingError, UndeterminedError
from devkit.formats.images import as_8_bits
from devkit.geometry.camera import Camera
from devkit.geometry.rig import Rig
from devkit.geometry.transform import Transform
from devkit.mapping.odometry import odometry, sweep_times
from devkit.reporting import progress_bar

_CELL, _WIDEST_HOLE_CELLS = np.radians(0.15), 7
_NEAREST_M, _FARTHEST_M = 4.0, 45.0
_BEHIND = 0.8  # the largest ratio of an edge's depth to the depth of its background

_SWEEPS_PER_STRETCH, _MOST_STRETCHES, _IMAGES_PER_STRETCH = 20, 6, 4
_LEAST_METRES, _MAX_WIDTH = 3.0, 960

_STEPS = np.radians([0.4, 0.15, 0.06, 0.025])  # of the search, from coarse to fine
_GRID = np.array(list(product(range(-7, 8), repeat=3)), np.float32)
_FINE_GRID = _GRID[np.abs(_GRID).max(axis=1) <= 4]
_ACROSS = np.arange(-30, 31)  # half steps along an edge's normal
_LARGEST_ANGLE = np.radians(3)  # about each axis
_FAINTEST = 2.0**2  # the squared gradient of the faintest edge, in grey levels per pixel
_LEAST_POINTS, _MOST_POINTS, _LEAST_CONTRAST, _WORST_DISAGREEMENT = 300, 6000, 4.0, 0.3


@dataclass(frozen=True, eq=False)
class EdgeView:
    """An undistorted image, with the depth edges of the cloud accumulated around its time."""

    key: str
    camera: Camera
    """The pinhole camera of the image."""
    image: UInt8s
    xyz: Floats
    """(N, 3) the returns on depth edges, in the camera's frame."""
    normals: Floats
    """(N, 2) unit normals of the edges in the image, pointing away from the object."""


def edge_views(drive: Drive) -> list[EdgeView]:
    """Collect a few views for each camera, from stretches of two seconds across the drive."""
    if not drive.dataset.select(has="image"):
        raise MissingError(f"This needs images, but no selected frame of {drive.scene} has one.")
    stretches, views = _stretches(drive), list[EdgeView]()
    with progress_bar("Finding depth edges", len(stretches)) as advance:
        for times in stretches:
            views.extend(_views(drive, times))
            advance(1)
    return views


def _stretches(drive: Drive) -> list[Ints]:
    """Choose stretches in which the vehicle moves, which fills the gaps between lidar rings."""
    times = sweep_times(drive)
    parts = np.array_split(times, max(1, round(len(times) / _SWEEPS_PER_STRETCH)))
    ends = drive.poses().matrices_at([part[[0, -1]] for part in parts])[..., :3, 3]
    moving = np.flatnonzero(np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1) > _LEAST_METRES)
    if not len(moving):
        raise UndeterminedError(
            f"Depth edges need a vehicle that moves {_LEAST_METRES:.0f} m within two seconds, and "
            f"in these frames of {drive.scene} it does not. Select others with --start and --end."
        )
    return [parts[number] for number in moving[_spread_indices(len(moving), _MOST_STRETCHES)]]


def _views(drive: Drive, times: Ints) -> Iterator[EdgeView]:
    """Map one stretch, and yield some of each camera's images with their depth edges."""
    steps = list(odometry(drive, times))
    for damage in filter(None, (step.damage for step in steps)):
        raise damage
    poses = Trajectory(times, np.array([step.fit.pose for step in steps]))
    clouds = [step.cloud.xyz for step in steps if step.cloud]
    world = np.concatenate([np.empty((0, 3)), *clouds])
    for camera in drive.cameras:
        frames = drive.frames(camera).select(has="image")
        frames = frames[poses.covers(frames.timestamps_us)]
        for sample in frames[_spread_indices(len(frames), _IMAGES_PER_STRETCH)]:
            pose = poses.at(sample.required_time_us()) @ sample.transform_into("vehicle")
            yield _view(sample, pose.inverse().apply(world))


def _view(sample: Sample, xyz: Floats) -> EdgeView:
    whole = sample.as_stored().undistorted()
    width, height = whole.size
    if width > _MAX_WIDTH:
        whole = whole.resized(width=_MAX_WIDTH, height=round(height * _MAX_WIDTH / width))
    camera = whole.camera
    return EdgeView(sample.key, camera, as_8_bits(whole.image()), *_depth_edges(camera, xyz))


def _spread_indices(count: int, most: int) -> Ints:
    """Choose up to `most` indices below `count`, each in the middle of an equal part."""
    shares = min(count, most)
    return ((np.arange(shares) + 0.5) * count / max(shares, 1)).astype(np.int64)


def _depth_edges(camera: Camera, xyz: Floats) -> tuple[Floats, Floats]:
    """Find the points on depth edges and their 2D normals, in a pinhole camera's frame."""
    xyz = xyz[xyz[:, 0] > 1]
    projection, cell = camera.project(xyz), camera.matrix[0, 0] * _CELL
    xyz, uv = xyz[projection.visible], projection.uv[projection.visible]
    columns, rows = ((uv + 0.5) / cell).astype(np.intp).T
    inverse_depth = (1 / xyz[:, 0]).astype(np.float32)
    sparse = np.zeros((int(camera.height / cell) + 1, int(camera.width / cell) + 1), np.float32)
    np.maximum.at(sparse.ravel(), rows * sparse.shape[1] + columns, inverse_depth)
    # Closing fills the holes between returns, and keeps an outline at its outermost returns.
    dense = cv2.morphologyEx(sparse, cv2.MORPH_CLOSE, _disc(_WIDEST_HOLE_CELLS))
    front = (inverse_depth == sparse[rows, columns]) & (inverse_depth > 0.97 * dense[rows, columns])
    on_outline = cv2.erode(dense, _disc(3))[rows, columns] < _BEHIND * inverse_depth
    kept = np.flatnonzero(front & on_outline & (xyz[:, 0] > _NEAREST_M) & (xyz[:, 0] < _FARTHEST_M))
    normals, clarity = _edge_normals(dense, rows[kept], columns[kept])
    clear = (clarity > 0.7) & _open_beyond(dense, rows[kept], columns[kept], normals)
    return xyz[kept[clear]], normals[clear]


def _open_beyond(dense: Array, rows: Array, columns: Array, normals: Floats) -> Bools:
    """Reject false edges at gaps between lidar rings, beyond which the same surface continues."""
    nearest = cv2.dilate(dense, _disc(_WIDEST_HOLE_CELLS))
    cells = np.column_stack([columns, rows]) + np.array([6, 12, 18])[:, None, None] * normals
    right, down = cells.round().clip(0, np.array(dense.shape[::-1]) - 1).astype(np.intp).T
    return np.asarray(nearest[down, right].max(axis=1) < _BEHIND * dense[rows, columns])


def _edge_normals(dense: Array, rows: Array, columns: Array) -> tuple[Floats, Floats]:
    """Return unit normals towards the background, and their clarity (1 at a straight edge)."""
    down, right = np.mgrid[-4:5, -4:5].reshape(2, -1)
    around = np.pad(dense, 4, mode="edge")[rows[:, None] + down + 4, columns[:, None] + right + 4]
    behind = around < _BEHIND * dense[rows, columns][:, None]
    pulls = np.column_stack([right, down]) * np.exp(-(right**2 + down**2) / 10)[:, None]
    directions = behind @ pulls
    lengths = np.linalg.norm(directions, axis=1)
    return directions / np.maximum(lengths, 1e-9)[:, None], lengths / pulls[right > 0, 0].sum()


def _disc(width: int) -> Array:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width, width))


def refine_cameras(views: Sequence[EdgeView], rig: Rig) -> Refinement:
    """Refine the camera angles. Residuals are median degrees from a depth edge to an image edge."""
    mounts, residuals, refused = dict(rig.mounts), {}, {}
    for frame in sorted({view.camera.frame for view in views}):
        own = [view for view in views if view.camera.frame == frame and len(view.xyz)]
        try:
            rotation = _checked_rotation(own)
        except UndeterminedError as error:
            refused[frame] = str(error)
            continue
        mounts[frame] @= Transform.from_parts(rotation.T, np.zeros(3), target=frame, source=frame)
        residuals[frame] = _residual(own, np.eye(3)), _residual(own, rotation)
    if not residuals:
        reasons = "".join(f"\n  {frame}: {reason}" for frame, reason in refused.items())
        raise UndeterminedError(
            "No camera's angles can be determined. Select a longer stretch, by day, past poles, "
            f"parked cars and buildings.{reasons}"
        )
    return Refinement(rig, replace(rig, mounts=mounts), residuals, "deg", refused)


def _checked_rotation(views: Sequence[EdgeView]) -> Floats:
    """Find the rotation from the camera's present frame into its true one, if it is certain."""
    if len(views) < 2 or sum(len(view.xyz) for view in views) < _LEAST_POINTS:
        raise UndeterminedError("its images show too few depth edges")
    rotation, contrast = _search(views)
    # Past the first grid, the finer steps walk towards the answer and may stop short of it.
    if contrast < _LEAST_CONTRAST or np.abs(cv2.Rodrigues(rotation)[0]).max() > _LARGEST_ANGLE:
        raise UndeterminedError("no angle within 3 degrees stands out as fitting the depth edges")
    middle = len(views) // 2
    early, late = _search(views[:middle])[0], _search(views[middle:])[0]
    apart = np.degrees(np.linalg.norm(cv2.Rodrigues(early.T @ late)[0]))
    if apart > _WORST_DISAGREEMENT:
        raise UndeterminedError(f"its earlier and later edges disagree by {apart:.2f} degrees")
    # A search can end in a local optimum. A second one, on a grid around that, leaves it.
    return _search([replace(view, xyz=view.xyz @ rotation.T) for view in views])[0] @ rotation


def _search(views: Sequence[EdgeView]) -> tuple[Floats, float]:
    """Find the best rotation, and by how many standard deviations it beats the median score."""
    rotation, margin, contrasts = np.eye(3), 0.0, []
    for step in _STEPS:
        profiles = _Profiles.of(views, rotation, step, margin)
        scores = profiles.scores(grid := _GRID if step == _STEPS[0] else _FINE_GRID)
        best = grid[scores.argmax()]
        rotation = cv2.Rodrigues(best * step)[0] @ rotation
        # The outermost returns lie a little inside an object, which is not a rotation.
        margin += profiles.best_margin(best) * step
        contrasts.append(float((scores.max() - np.median(scores)) / (scores.std() + 1e-9)))
    return rotation, contrasts[0]


def _residual(views: Sequence[EdgeView], rotation: Floats) -> float:
    """Compute the median angle in degrees from a depth edge to the strongest image edge nearby."""
    step = _STEPS[1]
    strengths = _Profiles.of(views, rotation, step, 0).strengths
    clear = strengths[strengths.max(axis=1) >= np.median(strengths.max(axis=1))]
    return float(np.degrees(np.median(np.abs(_ACROSS[clear.argmax(axis=1)])) * step / 2))


@dataclass(frozen=True, eq=False)
class _Profiles:
    """The image's edge strength across each depth edge, along which a small rotation slides it."""

    strengths: Array
    """(N, len(_ACROSS)) the edge strength at each half step."""
    slopes: Array
    """(N, 3) how many half steps an edge moves for one step of rotation about each axis."""

    @classmethod
    def of(
        cls, views: Sequence[EdgeView], rotation: Floats, step: float, margin: float
    ) -> "_Profiles":
        every = sum(len(view.xyz) for view in views) // _MOST_POINTS + 1
        parts = [
            _profiles(view, slice(None, None, every), rotation, step, margin) for view in views
        ]
        return cls(*(np.concatenate(part).astype(np.float32) for part in zip(*parts, strict=True)))

    def scores(self, rotations: Array) -> Floats:
        chunks = np.array_split(rotations, len(rotations) // 100)
        return np.concatenate([self._sums(chunk @ self.slopes.T) for chunk in chunks])

    def best_margin(self, rotation: Array) -> float:
        margins = np.arange(-4, 5, dtype=np.float32)
        return float(margins[self._sums(self.slopes @ rotation + margins[:, None]).argmax()] / 2)

    def _sums(self, offsets: Array) -> Floats:
        rows = np.broadcast_to(np.arange(len(self.slopes), dtype=np.float32), offsets.shape)
        found = cv2.remap(self.strengths, offsets - _ACROSS[0].item(), rows, cv2.INTER_LINEAR)
        return np.asarray(found.sum(axis=1), np.float64)


def _profiles(
    view: EdgeView, which: slice, rotation: Floats, step: float, margin: float
) -> tuple[Array, Floats]:
    """Sample the strengths and slopes of `_Profiles` in one view."""
    camera, focal = view.camera, view.camera.matrix[0, 0]
    xyz, normals = view.xyz[which] @ rotation.T, view.normals[which]
    uv = camera.project(xyz).uv
    nudged = [camera.project(xyz + 1e-5 * np.cross(axis, xyz)).uv for axis in np.eye(3)]
    slopes = np.einsum("kni,ni->nk", np.array(nudged) - uv, normals) * 2 / (1e-5 * focal)
    across = (_ACROSS * step / 2 + margin) * focal
    probes = (uv[:, None] + across[:, None] * normals[:, None]).astype(np.float32)
    field = cv2.remap(_edge_field(view.image, 0.6 * step * focal), probes, None, cv2.INTER_CUBIC)
    nu, nv = normals.T[..., None]
    return field[..., 0] * (nu * nu - nv * nv) + field[..., 1] * 2 * nu * nv, slopes


def _edge_field(image: Array, blur: float) -> Array:
    """Compute the image's edges, each relative to the contrast of its surroundings.

    That keeps foliage and road markings from outweighing the outlines of objects.

    Returns:
        (H, W, 2) vectors at twice the angle of the edge's normal, so either side may be brighter.
    """
    smooth = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.7)
    du, dv = (cv2.Sobel(smooth, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    uu, vv, uv = (np.einsum("ijc,ijc->ij", a, b) / 3 for a, b in ((du, du), (dv, dv), (du, dv)))
    weight = 1 / (4 * cv2.GaussianBlur(uu + vv, (0, 0), 2) + _FAINTEST)
    pairs = cv2.merge([(uu - vv) * weight, 2 * uv * weight])
    return np.asarray(cv2.GaussianBlur(pairs, (0, 0), blur))
