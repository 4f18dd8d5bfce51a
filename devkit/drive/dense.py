"""Dense depth from sparse depth."""

import cv2
import numpy as np

from devkit.arrays import Array, Floats32
from devkit.geometry.camera import Camera

_WIDEST_GAP = np.radians(6)


def interpolated(depth: Floats32, camera: Camera) -> Floats32:
    """Fills the triangles between returns with planes. Gaps wider than 6 degrees stay 0."""
    corners = _triangles(depth)
    rays = camera.unproject(corners.reshape(-1, 2)).reshape(-1, 3, 3)
    rays /= np.linalg.norm(rays, axis=2, keepdims=True)
    small = (rays * np.roll(rays, 1, axis=1)).sum(axis=2).min(axis=1) > np.cos(_WIDEST_GAP)
    homogeneous = np.dstack([corners, np.ones(corners.shape[:2])])
    kept = small & (np.abs(np.linalg.det(homogeneous)) > 0.5)
    corners, owner = corners[kept], np.full(depth.shape, -1, np.int32)
    for number, triangle in enumerate(corners):
        cv2.fillConvexPoly(owner, triangle, (number,))
    # On a plane, it is the inverse of depth that is linear in the pixels.
    inverse = 1 / depth[corners[..., 1], corners[..., 0]].astype(np.float64)
    planes = np.linalg.solve(homogeneous[kept], inverse[..., None])[..., 0]
    rows, columns = np.nonzero((owner >= 0) & (depth == 0))
    which = owner[rows, columns]
    values = planes[which, 0] * columns + planes[which, 1] * rows + planes[which, 2]
    dense = depth.copy()
    dense[rows, columns] = 1 / values.clip(inverse.min(axis=1)[which], inverse.max(axis=1)[which])
    return dense


def _triangles(depth: Floats32) -> Array:
    """(N, 3, 2) the Delaunay triangles of the pixels that have a depth."""
    height, width = depth.shape
    mesh = cv2.Subdiv2D((0, 0, width, height))
    # In bands, since each insertion walks from the last one.
    rows, columns = np.nonzero(depth)
    order = np.lexsort([np.where(rows // 16 % 2, -columns, columns), rows // 16])
    if len(order):
        mesh.insert(np.column_stack([columns, rows])[order].astype(np.float32).tolist())
    corners = np.array(mesh.getTriangleList(), np.int32).reshape(-1, 3, 2)
    return corners[((corners >= 0) & (corners < (width, height))).all(axis=(1, 2))]
