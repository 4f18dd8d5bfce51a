"""Measures whether a camera's images are raw or undistorted, from lidar and image edges.

Lidar edges are projected with the lens distortion and without it, and each reading is scored by
the image edges that they meet. Both readings may correct a small error of the extrinsic
calibration and of the time, so that such an error favours neither.
"""

from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from tasnir_a2d2.checks.alignment import t_statistic
from tasnir_a2d2.checks.edges import Edges, as_pairs
from tasnir_a2d2.checks.findings import Measured
from tasnir_a2d2.checks.lidar_edges import lidar_edges

_CORRECTIONS = np.array(
    list(
        product(
            np.radians([-0.5, 0, 0.5]),  # roll
            np.radians(np.linspace(-0.9, 0.9, 7)),  # pitch
            np.radians(np.linspace(-1, 1, 11)),  # yaw
            np.linspace(-0.3, 0.3, 5),  # metres of travel between the lidar's time and the image's
        )
    ),
    np.float32,
)
_COLUMNS, _ROWS = 16, 10  # of the grid of cells
_MOST_EDGES = 600
_BORDER = 0.03  # of the width: rings end where the file's view does, which is no edge
_LEAST_APART, _SHARP, _SURROUNDINGS = 2.0, 1.0, 5.0  # shrunk pixels
_UNIT = 1e-4  # scores are whole numbers, so that their sum does not depend on the frames' order
# In standard errors: the least score of a reading, and its least lead over the other.
_LEAST_OF_THE_IMAGE, _LEAST_OF_A_HALF = (6.0, 4.0), (4.0, 2.0)


@dataclass(frozen=True, eq=False)
class Evidence:
    """How well the lidar edges of one camera's frames lie on image edges. Frames add up.

    It is kept by cell of the image, and a cell counts as one observation. So neither the edges of
    one object nor the frames of a standing car count many times.
    """

    scores: Array
    """(2, cells, corrections) summed over the edges, for the raw and the undistorted reading."""
    edges: Ints
    """(cells,) how many there are."""
    frames: int = 1

    @classmethod
    def of(cls, image: Edges, cloud: PointCloud, raw: Camera, forward: Floats) -> "Evidence":
        """Measure one frame.

        Args:
            image: The edges of the stored image.
            cloud: The frame's returns, in the camera's frame.
            raw: The camera with its lens distortion, at the image's size.
            forward: (3,) the vehicle's x axis, in the camera's frame.
        """
        cameras, (points, steps) = (raw, raw.undistorted()), lidar_edges(cloud)
        pixels = np.array([_pixels(camera, points, image) for camera in cameras])
        kept = np.flatnonzero(_tell_readings_apart(pixels, image))
        kept = kept[:: len(kept) // _MOST_EDGES + 1]
        cells = _cells(cameras[1], points[kept]) == np.arange(_COLUMNS * _ROWS)[:, None]
        scores = np.zeros((2, len(cells), len(_CORRECTIONS)), np.float32)
        if len(kept):
            for reading, camera in enumerate(cameras):
                scores[reading] = cells @ _scores(image, camera, points[kept], steps[kept], forward)
        return cls(np.rint(scores / _UNIT).astype(np.int32), cells.sum(axis=1))

    def __add__(self, other: "Evidence") -> "Evidence":
        frames = self.frames + other.frames
        return Evidence(self.scores + other.scores, self.edges + other.edges, frames)

    def verdict(self) -> Measured:
        """The reading that fits, and fits clearly better than the other."""
        cells = np.flatnonzero(self.edges)
        scores = self.scores[:, cells] * _UNIT / np.sqrt(self.edges[cells])[:, None]
        raw, undistorted = (each[:, each.sum(axis=0).argmax()] for each in scores)
        is_left = cells % _COLUMNS < _COLUMNS // 2
        if _wins(raw, undistorted, is_left):
            return "raw"
        return "undistorted" if _wins(undistorted, raw, is_left) else "undecided"


def _wins(scores: Floats, rival: Floats, is_left: Bools) -> bool:
    """A large yaw error looks like the other reading in one half of the image, but not in both."""

    def wins_in(cells: Bools | slice, score: float, lead: float) -> bool:
        own = scores[cells]
        return t_statistic(own) >= score and t_statistic(own - rival[cells]) >= lead

    halves = (wins_in(half, *_LEAST_OF_A_HALF) for half in (is_left, ~is_left))
    return wins_in(slice(None), *_LEAST_OF_THE_IMAGE) and all(halves)


def _tell_readings_apart(pixels: Floats, image: Edges) -> Bools:
    """Which of (2, N, 2) pixels lie in the image under both readings, and in different places."""
    border = _BORDER * image.size[0]
    inside = ((pixels > border) & (pixels < image.size - 1 - border)).all(axis=(0, 2))
    return np.asarray(inside & (np.linalg.norm(pixels[0] - pixels[1], axis=1) > _LEAST_APART))


def _cells(camera: Camera, points: Floats) -> Ints:
    """The grid is centred on the optical axis, which a crop may have moved from the middle."""
    u, v = camera.project(points).uv.T
    columns = (u - camera.matrix[0, 2]) / camera.width * _COLUMNS + _COLUMNS // 2
    rows = v / camera.height * _ROWS
    return np.asarray(rows.astype(int) * _COLUMNS + columns.clip(0, _COLUMNS - 1).astype(int))


def _scores(image: Edges, camera: Camera, points: Floats, steps: Floats, forward: Floats) -> Array:
    """(N, corrections) strength of the image edge at each corrected point; 0 by chance."""
    pixels = _pixels(camera, points, image)

    def slope(movement: Floats) -> Floats:
        return (_pixels(camera, points + 1e-4 * movement, image) - pixels) / 1e-4

    movements = [*(np.cross(axis, points) for axis in np.eye(3)), forward]
    slopes = np.stack(list(map(slope, movements)), axis=1).astype(np.float32)
    corrected = pixels[:, None].astype(np.float32) + _CORRECTIONS @ slopes
    found = cv2.remap(_against_surroundings(image), corrected, None, cv2.INTER_LINEAR)
    # A ring does not tell an edge's direction, but it is likelier to cross one than to follow it.
    twice = 2 * np.arctan2(*slope(steps).T[::-1])
    weights = np.column_stack([np.ones_like(twice), np.cos(twice) / 2, np.sin(twice) / 2])
    return np.asarray((found @ weights[..., None].astype(np.float32))[..., 0])


def _against_surroundings(image: Edges) -> Array:
    """(H, W, 3) strength and direction of edges. A reading gains nothing from a busy region."""
    field = np.dstack([np.abs(image.field), as_pairs(image.field)])
    sharp, wide = (cv2.GaussianBlur(field, (0, 0), sigma) for sigma in (_SHARP, _SURROUNDINGS))
    return np.asarray(sharp - wide)


def _pixels(camera: Camera, points: Floats, image: Edges) -> Floats:
    return (camera.project(points).uv + 0.5) / image.step - 0.5
