"""A first homography between a visible and a NIR image, from SIFT keypoints.

Leaves are darker than the sky in visible light, and brighter in NIR. So the descriptors are changed
to ignore which side of an edge is brighter. Even then most matches are wrong, too many for RANSAC
alone. But each match implies a zoom, a rotation and a shift, and only the right ones agree on them.
"""

from typing import NamedTuple

import cv2
import numpy as np

from devkit.arrays import Array, Floats
from devkit.calibration.nir.pyramid import Pyramid, scaling

_SEEDS, _MATCHES = 200, 800  # the most distinctive matches are tried, and more of them vote
_MIN_VOTES, _VOTES_FOR_PERSPECTIVE = 5, 25
_TOLERANCE = 3.0  # pixels of the resized image


class _Keypoints(NamedTuple):
    positions: Array
    """(N,) u + iv, in the resized image."""
    axes: Array
    """(N,) complex numbers with the size and the angle of each keypoint."""
    descriptors: Array
    """(N, 16, 4): the gradients of 4x4 cells, in 4 directions without a sign."""
    resized_from_image: Floats


def keypoint_homography(vis: Pyramid, nir: Pyramid, side: int, mirrored: bool) -> Floats | None:
    """Estimate `vis_from_nir` to a few pixels. The result may be wrong, so it must be verified.

    Args:
        vis: The visible image.
        nir: The NIR image.
        side: The images are resized to the area of a square with this side, in pixels.
        mirrored: Whether the NIR image is taken to be mirrored, as behind a beam splitter.

    Returns:
        The (3, 3) homography, or None if too few matches agree.
    """
    ours, theirs = _detect(vis, side, False), _detect(nir, side, mirrored)
    if min(len(ours.positions), len(theirs.positions)) < _MIN_VOTES:
        return None
    target, source, turns = _match(ours, theirs)
    reach = turns[:_SEEDS, None] * (source - source[:_SEEDS, None])
    misses = np.abs(target - target[:_SEEDS, None] - reach)
    # The allowance grows with the distance from the seed, which leaves room for perspective.
    votes = (misses < _TOLERANCE + 0.2 * np.abs(reach)) & (np.abs(reach) > _TOLERANCE)
    votes &= np.abs(turns / turns[:_SEEDS, None] - 1) < 0.4
    chosen = votes[votes.sum(axis=1).argmax()]
    if chosen.sum() < _MIN_VOTES:
        return None
    points = [np.column_stack([z.real, z.imag])[chosen] for z in (source, target)]
    if chosen.sum() >= _VOTES_FOR_PERSPECTIVE:
        found = cv2.findHomography(points[0], points[1], cv2.RANSAC, _TOLERANCE)[0]
    else:
        found = cv2.estimateAffine2D(points[0], points[1], ransacReprojThreshold=_TOLERANCE)[0]
    if found is None:
        return None
    square = np.vstack([found, [0, 0, 1]])[:3]
    return np.asarray(np.linalg.inv(ours.resized_from_image) @ square @ theirs.resized_from_image)


def _detect(image: Pyramid, side: int, mirrored: bool) -> _Keypoints:
    scale = min(side / np.sqrt(np.prod(image.size)), 2.0)
    width, height = (max(1, round(length * scale)) for length in image.size)
    resize = scaling(scale)
    if mirrored:
        resize[0] = -scale, 0, width - 1
    grey = cv2.createCLAHE(3.0, (4, 4)).apply(image.resampled(resize, (width, height), scale))
    sift = cv2.SIFT.create(nfeatures=4 * side, contrastThreshold=0.02)
    found, descriptors = sift.detectAndCompute(grey, None)
    u, v, size, angle = np.reshape([(*p.pt, p.size, p.angle) for p in found], (-1, 4)).T
    cells = np.reshape(descriptors if found else [], (-1, 16, 2, 4)).sum(axis=2)
    cells = np.sqrt(cells / cells.sum(axis=(1, 2), keepdims=True).clip(min=1))  # as in RootSIFT
    return _Keypoints(u + 1j * v, size * np.exp(1j * np.radians(angle)), cells, resize)


def _match(vis: _Keypoints, nir: _Keypoints) -> tuple[Array, Array, Array]:
    """Return both positions of each match and its zoom and rotation, the most distinctive first."""
    # Reversed contrast turns a keypoint by half a circle, which reverses the order of its cells.
    both_ways = np.concatenate([vis.descriptors, vis.descriptors[:, ::-1]]).reshape(-1, 64)
    similarity = nir.descriptors.reshape(-1, 64) @ both_ways.T
    rows, nearest = np.arange(len(similarity)), similarity.argmax(axis=1)
    best, count = similarity[rows, nearest], len(vis.positions)
    # Keypoints at the same place are no rivals. SIFT gives one for each strong direction.
    places = vis.positions.astype(np.complex64)
    similarity[np.tile(np.abs(places - places[nearest % count, None]) < _TOLERANCE, 2)] = 0
    order = np.argsort((1 - best) / (1.001 - similarity.max(axis=1)))
    # Many keypoints may choose the same partner, and would then all vote for a tiny zoom.
    firsts = np.unique(places[nearest[order] % count], return_index=True)[1]
    order = order[np.sort(firsts)[:_MATCHES]]
    axes = np.concatenate([vis.axes, -vis.axes])[nearest[order]]
    return vis.positions[nearest[order] % count], nir.positions[order], axes / nir.axes[order]
