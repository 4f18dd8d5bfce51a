"""Occlusion of lidar points, and sparse and dense depth maps.

A lidar is mounted away from the camera, so it sees some points behind the edges of nearer objects.
How far it sees behind an edge is the parallax: its distance from the camera's ray, times the
difference of the two inverse ranges. A point counts as hidden if a nearer point lies next to it in
the camera's view, and the parallax between the two is large enough to bridge their gap.
"""

from typing import NamedTuple

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats32, Ints
from devkit.geometry.camera import Camera, Projection
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import Rig

_CELL = np.float32(np.radians(0.15))  # the angle that one cell of the range image covers
_UNKNOWN_BASELINE_M = 0.6  # the distance of A2D2's corner lidars from its front camera's axis
_USUAL_FILL = 0.1, 0.22  # the share of cells with a point after one and two turns of five lidars
_RING_GAP_CELLS = 15

_WIDEST_GAP = np.radians(6)  # between the returns that a dense depth map interpolates


class _Neighbourhood(NamedTuple):
    """The cells that are searched for a nearer point, and what it takes to hide a point."""

    beside: float
    below: int
    above: int
    range_ratio: float
    """The point must be this many times as far away, which a slanted surface alone rarely gives."""
    parallax_cells: float


# The windows are narrow and tall. Returns are dense along a ring but rings lie far apart, and
# most things stand upright, so a return well above or below a point tells more than one beside it.
_NEIGHBOURHOODS = (
    _Neighbourhood(beside=1, below=1, above=2, range_ratio=1.1, parallax_cells=0.47),
    _Neighbourhood(beside=1, below=3, above=4, range_ratio=1.16, parallax_cells=1.57),
    _Neighbourhood(beside=0.3, below=7, above=7, range_ratio=1.28, parallax_cells=3.9),
)


def project_visible(
    camera: Camera, cloud: PointCloud, rig: Rig, keep_hidden: bool = False
) -> Projection:
    """Project a cloud in the camera's frame, and mark its hidden points as not visible."""
    projection = camera.project(cloud)
    if not keep_hidden:
        projection.visible[hidden_points(cloud, rig)] = False
    return projection


def hidden_points(cloud: PointCloud, rig: Rig) -> Bools:
    """Find the points that a nearer surface hides from a camera.

    Args:
        cloud: The points, in the frame `camera/<name>` of that camera.
        rig: The calibration, which tells where each point's lidar is mounted.

    Returns:
        An (N,) mask. Points behind the camera are not marked, and hide nothing.
    """
    hidden = np.zeros(len(cloud), bool)
    if not (ahead := np.flatnonzero(cloud.xyz[:, 0] > 1e-3)).size:
        return hidden
    xyz = np.ascontiguousarray(cloud.xyz.take(ahead, axis=0).T, np.float32)
    inverse_range = 1 / np.sqrt((xyz * xyz).sum(axis=0))
    rays = xyz * inverse_range
    baseline = _baselines(rays, _lidar_positions(cloud, rig).take(cloud.sensor_id[ahead], axis=1))

    nearest, cells = _range_image(rays, inverse_range)
    # A thinned cloud has wider gaps along its rings, and an accumulated one smaller gaps between.
    fill = _fill(nearest)
    wider, lower = np.clip(_USUAL_FILL[0] / fill, 1, 8), min(_USUAL_FILL[1] / fill, 1)
    covered = np.zeros(len(ahead), bool)
    for beside, below, above, range_ratio, parallax_cells in _NEIGHBOURHOODS:
        side, below, above = round(beside * wider), round(below * lower), round(above * lower)
        window = np.ones((below + above + 1, 2 * side + 1), np.uint8)
        neighbour = cv2.dilate(nearest, window, anchor=(side, below)).take(cells)
        parallax = baseline * (neighbour - inverse_range)
        covered |= (neighbour > range_ratio * inverse_range) & (parallax > parallax_cells * _CELL)
    hidden[ahead] = covered
    return hidden


def _lidar_positions(cloud: PointCloud, rig: Rig) -> Floats32:
    """Return the (3, S) positions of the cloud's sensors in its frame, with NaN where unknown."""
    positions = np.full((3, len(cloud.sensor_names)), np.nan, np.float32)
    camera = rig.mounts[cloud.frame].matrix
    for number, name in enumerate(cloud.sensor_names):
        if lidar := rig.mounts.get(f"lidar/{name}"):
            positions[:, number] = (lidar.matrix[:3, 3] - camera[:3, 3]) @ camera[:3, :3]
    return positions


def _baselines(rays: Floats32, lidars: Floats32) -> Floats32:
    """Return each lidar's distance from the camera's ray to its point. Both inputs are (3, N)."""
    squared = (lidars * lidars).sum(axis=0) - (lidars * rays).sum(axis=0) ** 2
    return np.where(np.isnan(squared), np.float32(_UNKNOWN_BASELINE_M), np.sqrt(np.abs(squared)))


def _range_image(rays: Floats32, inverse_range: Floats32) -> tuple[Floats32, Array]:
    """Return the largest inverse range by elevation and azimuth, and each point's flat index."""
    x, y, z = rays
    angles = np.arcsin(z.clip(-1, 1)), np.arctan2(y, x)
    rows, columns = (np.floor(angle / _CELL).astype(np.intp) for angle in angles)
    rows, columns = rows - rows.min(), columns - columns.min()
    image = np.zeros((rows.max() + 1, columns.max() + 1), np.float32)
    cells = rows * image.shape[1] + columns
    np.maximum.at(image.reshape(-1), cells, inverse_range)
    return image, cells


def _fill(image: Floats32) -> float:
    """Return the share of cells that hold a point, in the part of the view that lidars cover."""
    filled = (image > 0).view(np.uint8)
    scanned = cv2.dilate(filled, np.ones((_RING_GAP_CELLS, _RING_GAP_CELLS), np.uint8))
    return cv2.countNonZero(filled) / cv2.countNonZero(scanned)


def nearest_returns(camera: Camera, projection: Projection) -> tuple[Ints, Floats32]:
    """Return the flat index of each pixel that has a visible return, and the least depth in it."""
    rows, columns = projection.pixels()
    flat = rows * camera.width + columns
    order = flat.argsort()
    firsts = np.flatnonzero(np.diff(flat := flat[order], prepend=-1))
    depths = projection.depth[projection.visible][order].astype(np.float32)
    return flat[firsts], np.minimum.reduceat(depths, firsts)


def depth_map(camera: Camera, projection: Projection) -> Floats32:
    """Build an (H, W) map of the nearest return's depth in metres, with 0 where there is none."""
    pixels, depths = nearest_returns(camera, projection)
    depth = np.zeros(camera.height * camera.width, np.float32)
    depth[pixels] = depths
    return depth.reshape(camera.height, camera.width)


def interpolated(depth: Floats32, camera: Camera) -> Floats32:
    """Fill a sparse depth map with planar triangles between returns under 6 degrees apart."""
    corners = _triangles(depth)
    rays = camera.unproject(corners.reshape(-1, 2)).reshape(-1, 3, 3)
    rays /= np.linalg.norm(rays, axis=2, keepdims=True)
    small = (rays * np.roll(rays, 1, axis=1)).sum(axis=2).min(axis=1) > np.cos(_WIDEST_GAP)
    homogeneous = np.dstack([corners, np.ones(corners.shape[:2])])
    kept = small & (np.abs(np.linalg.det(homogeneous)) > 0.5)
    corners, owner = corners[kept], np.full(depth.shape, -1, np.int32)
    for number, triangle in enumerate(corners):
        cv2.fillConvexPoly(owner, triangle, (number,))
    # On a plane, inverse depth is a linear function of the pixel coordinates.
    inverse = 1 / depth[corners[..., 1], corners[..., 0]].astype(np.float64)
    planes = np.linalg.solve(homogeneous[kept], inverse[..., None])[..., 0]
    rows, columns = np.nonzero((owner >= 0) & (depth == 0))
    which = owner[rows, columns]
    values = planes[which, 0] * columns + planes[which, 1] * rows + planes[which, 2]
    dense = depth.copy()
    dense[rows, columns] = 1 / values.clip(inverse.min(axis=1)[which], inverse.max(axis=1)[which])
    return dense


def _triangles(depth: Floats32) -> Array:
    """Return the (N, 3, 2) Delaunay triangles of the pixels that have a depth."""
    height, width = depth.shape
    mesh = cv2.Subdiv2D((0, 0, width, height))
    # Each insertion searches from the previous point, so a zigzag through bands of rows is fast.
    rows, columns = np.nonzero(depth)
    order = np.lexsort([np.where(rows // 16 % 2, -columns, columns), rows // 16])
    if len(order):
        mesh.insert(np.column_stack([columns, rows])[order].astype(np.float32).tolist())
    corners = np.array(mesh.getTriangleList(), np.int32).reshape(-1, 3, 2)
    return corners[((corners >= 0) & (corners < (width, height))).all(axis=(1, 2))]
