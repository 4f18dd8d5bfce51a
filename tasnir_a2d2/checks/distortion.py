"""The check of whether a drive's images are raw or undistorted, which `stored` must get right.

It tests two hypotheses. Lidar edges are projected with the lens distortion and without it, and each
projection is scored by the image edges that it meets. Both may first correct a small error of the
extrinsic calibration and of the time, so that such an error favours neither.

A lidar edge is a place where a laser leaves an object, or meets another reflectance. One file is
too sparse for a depth image, since its rings are 2 degrees apart. Along a ring, returns are only
0.2 degrees apart, so the edges are found there. That needs no poses and no motion.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Self

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints
from devkit.core.dataset import Dataset
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from tasnir_a2d2.checks.alignment import Edges, as_pairs, t_statistic
from tasnir_a2d2.checks.findings import Finding, Measured, StoredImages, counted, drive_cameras

_FRAMES_PER_CAMERA = 32

# Lidar edges
_LASERS = 16
_TIME_ROUNDING_US = 1  # the lasers of a VLP-16 fire 2.3 us apart
_SAME_SURFACE, _BEHIND = 0.05, 1.15  # relative to a return's range
_MIN_RATIO, _REFLECTANCE_NOISE = 1.6, 6

# Scores
_CORRECTION_AXES = (
    np.radians([-0.5, 0, 0.5]),  # roll
    np.radians(np.linspace(-0.9, 0.9, 7)),  # pitch
    np.radians(np.linspace(-1, 1, 11)),  # yaw
    np.linspace(-0.3, 0.3, 5),  # metres of travel between the lidar's time and the image's
)
_CORRECTIONS = np.array(list(product(*_CORRECTION_AXES)), np.float32)
_COLUMNS, _ROWS = 16, 10  # the grid of cells over the image
_MAX_EDGES = 600
_BORDER = 0.03  # a share of the width; rings end at the border of the view, which is not an edge
_MIN_SEPARATION, _SHARP, _SURROUNDINGS = 2.0, 1.0, 5.0  # shrunk pixels
_UNIT = 1e-4  # scores are integers, so that their sum does not depend on the frames' order
# A hypothesis needs this score, and this lead over the other one, in standard errors.
_IMAGE_THRESHOLDS, _HALF_THRESHOLDS = (6.0, 4.0), (4.0, 2.0)


def lidar_edges(cloud: PointCloud) -> tuple[Floats, Floats]:
    """Find the depth and reflectance edges along the rings of a cloud in a camera's frame.

    Returns:
        (N, 3) points on the edges, and (N, 3) steps from one return of the ring to the next, both
        in metres.
    """
    edges = [np.empty((0, 2, 3))]
    for sensor in np.unique(cloud.sensor_id):
        own = np.flatnonzero(cloud.sensor_id == sensor)
        if len(own) > 2 * _LASERS:
            edges.append(_edges_of_sensor(cloud[own[np.argsort(cloud.lidar_clock_us[own])]]))
    points, steps = np.concatenate(edges).transpose(1, 0, 2)
    return points, steps


def _edges_of_sensor(cloud: PointCloud) -> Floats:
    """Find the (N, 2, 3) edge points and steps in one lidar's returns, which are sorted by time."""
    times, period = cloud.lidar_clock_us, _firing_period_us(cloud)
    # These are five consecutive returns of the same laser. For an absent one, -1 picks NaN.
    ring = np.array([_returns_at(times, times + round(n * period)) for n in range(-2, 3)])
    xyz = np.vstack([cloud.xyz, np.full(3, np.nan)])
    ranges = np.linalg.norm(xyz, axis=1)[ring]
    reflectance = (cloud.reflectance + np.float32(_REFLECTANCE_NOISE))[ring]
    joined = np.abs(np.diff(ranges, axis=0)) < _SAME_SURFACE * ranges[2]
    # It takes two returns to end an object, because single ones are often lost.
    passes = ~(ranges < _BEHIND * ranges[2])
    changes = joined[1:].all(axis=0) & _is_step(reflectance[1:3], reflectance[3:])
    forwards = changes | (joined[1] & passes[3:].all(axis=0))
    backwards = joined[2] & passes[:2].all(axis=0)
    last = np.concatenate([cloud.xyz[forwards], cloud.xyz[backwards]])
    steps = last - xyz[np.concatenate([ring[1, forwards], ring[3, backwards]])]
    return np.stack([last + steps / 2, steps], axis=1)


def _firing_period_us(cloud: PointCloud) -> float:
    """Estimate the time between a laser's firings, from the nearest of each return's successors."""
    first = np.arange(0, len(cloud) - _LASERS, 7)
    later = first[:, None] + np.arange(1, _LASERS + 1)
    distances = np.linalg.norm(cloud.xyz[later] - cloud.xyz[first, None], axis=2)
    nearest = first + 1 + distances.argmin(axis=1)
    return float(np.median(cloud.lidar_clock_us[nearest] - cloud.lidar_clock_us[first]))


def _returns_at(times: Ints, wanted: Ints) -> Ints:
    """Find the index of the return at each wanted time, or -1 where there is none."""
    positions = times.searchsorted(wanted - _TIME_ROUNDING_US).clip(max=len(times) - 1)
    return np.where(np.abs(times[positions] - wanted) <= _TIME_ROUNDING_US, positions, -1)


def _is_step(before: Array, after: Array) -> Array:
    """Test whether all values on one side are clearly above all values on the other."""
    falls = before.min(axis=0) > _MIN_RATIO * after.max(axis=0)
    return np.asarray(falls | (after.min(axis=0) > _MIN_RATIO * before.max(axis=0)))


@dataclass(frozen=True, eq=False)
class DistortionEvidence:
    """The scores of both hypotheses for one camera. The evidence of several frames adds up.

    Scores are summed in a grid of cells over the image, and each cell counts as one observation. So
    neither the edges of one object nor the frames of a standing car count many times.
    """

    scores: Array
    """The (2, cells, corrections) sums over the edges, first for raw and then for undistorted."""
    edges: Ints
    """The (cells,) number of lidar edges in each cell."""
    frames: int = 1

    @classmethod
    def of(cls, image: Edges, cloud: PointCloud, raw: Camera, forward: Floats) -> Self:
        """Score both hypotheses on one frame.

        Args:
            image: The edges of the stored image.
            cloud: The frame's returns, in the camera's frame.
            raw: The camera with its lens distortion, at the image's size.
            forward: (3,) the vehicle's x axis, in the camera's frame.

        Returns:
            The evidence of this frame.
        """
        cameras, (points, steps) = (raw, raw.undistorted()), lidar_edges(cloud)
        pixels = np.array([_pixels(camera, points, image) for camera in cameras])
        kept = np.flatnonzero(_informative(pixels, image))
        kept = kept[:: len(kept) // _MAX_EDGES + 1]
        cells = _cells(cameras[1], points[kept]) == np.arange(_COLUMNS * _ROWS)[:, None]
        scores = np.zeros((2, len(cells), len(_CORRECTIONS)), np.float32)
        if len(kept):
            for out, camera in zip(scores, cameras, strict=True):
                out[:] = cells @ _scores(image, camera, points[kept], steps[kept], forward)
        return cls(np.rint(scores / _UNIT).astype(np.int32), cells.sum(axis=1))

    def __add__(self, other: Self) -> Self:
        frames = self.frames + other.frames
        return type(self)(self.scores + other.scores, self.edges + other.edges, frames)

    def verdict(self) -> Measured:
        """Name the hypothesis that fits clearly better than the other, or return `undecided`."""
        cells = np.flatnonzero(self.edges)
        scores = self.scores[:, cells] * _UNIT / np.sqrt(self.edges[cells])[:, None]
        raw, undistorted = (each[:, each.sum(axis=0).argmax()] for each in scores)
        is_left = cells % _COLUMNS < _COLUMNS // 2
        if _wins(raw, undistorted, is_left):
            return "raw"
        return "undistorted" if _wins(undistorted, raw, is_left) else "undecided"


def _wins(scores: Floats, other: Floats, is_left: Bools) -> bool:
    """Test whether a hypothesis beats the other in the whole image, and in each half."""

    def wins_in(cells: Bools | slice, score: float, lead: float) -> bool:
        own = scores[cells]
        return t_statistic(own) >= score and t_statistic(own - other[cells]) >= lead

    # A large yaw error looks like the other hypothesis in one half of the image, but not in both.
    halves = (wins_in(half, *_HALF_THRESHOLDS) for half in (is_left, ~is_left))
    return wins_in(slice(None), *_IMAGE_THRESHOLDS) and all(halves)


def _informative(pixels: Floats, image: Edges) -> Bools:
    """Mask the points whose (2, N, 2) projections both lie in the image, in different places."""
    border = _BORDER * image.size[0]
    inside = ((pixels > border) & (pixels < image.size - 1 - border)).all(axis=(0, 2))
    return np.asarray(inside & (np.linalg.norm(pixels[0] - pixels[1], axis=1) > _MIN_SEPARATION))


def _cells(camera: Camera, points: Floats) -> Ints:
    """Find each point's grid cell. The grid is centred on the optical axis, which a crop moves."""
    u, v = camera.project(points).uv.T
    columns = (u - camera.matrix[0, 2]) / camera.width * _COLUMNS + _COLUMNS // 2
    rows = v / camera.height * _ROWS
    return np.asarray(rows.astype(int) * _COLUMNS + columns.clip(0, _COLUMNS - 1).astype(int))


def _scores(image: Edges, camera: Camera, points: Floats, steps: Floats, forward: Floats) -> Array:
    """Compute the (N, corrections) edge strength at each corrected point. Chance gives 0."""
    pixels = _pixels(camera, points, image)

    def slope(movement: Floats) -> Floats:
        return (_pixels(camera, points + 1e-4 * movement, image) - pixels) / 1e-4

    movements = [*(np.cross(axis, points) for axis in np.eye(3)), forward]
    slopes = np.stack(list(map(slope, movements)), axis=1).astype(np.float32)
    corrected = pixels[:, None].astype(np.float32) + _CORRECTIONS @ slopes
    found = cv2.remap(_edge_contrast(image), corrected, None, cv2.INTER_LINEAR)
    # An edge's direction is unknown, but a ring is more likely to cross it than to follow it.
    twice = 2 * np.arctan2(*slope(steps).T[::-1])
    weights = np.column_stack([np.ones_like(twice), np.cos(twice) / 2, np.sin(twice) / 2])
    return np.asarray((found @ weights[..., None].astype(np.float32))[..., 0])


def _edge_contrast(image: Edges) -> Array:
    """Compute the (H, W, 3) edge strength and direction, minus those of the surroundings."""
    # Without the subtraction, a hypothesis would gain from any richly textured region.
    field = np.dstack([np.abs(image.field), as_pairs(image.field)])
    sharp, wide = (cv2.GaussianBlur(field, (0, 0), sigma) for sigma in (_SHARP, _SURROUNDINGS))
    return np.asarray(sharp - wide)


def _pixels(camera: Camera, points: Floats, image: Edges) -> Floats:
    return (camera.project(points).uv + 0.5) / image.step - 0.5


def rows_to_measure(dataset: Dataset) -> frozenset[int]:
    """Choose a bounded number of frames of each drive's camera, spread evenly over the dataset."""
    rows: list[int] = []
    for _, frames, _ in drive_cameras(dataset):
        usable = frames.select(has=("image", "lidar")).rows
        positions = np.linspace(0, len(usable) - 1, min(len(usable), _FRAMES_PER_CAMERA))
        rows += usable[positions.round().astype(int)].tolist()
    return frozenset(rows)


def stored_images(
    dataset: Dataset, evidence: Mapping[str, DistortionEvidence]
) -> dict[str, StoredImages]:
    """Give the verdict for each camera of each drive, by `<scene>/<camera>` as in `evidence`."""
    return {
        key: StoredImages(read_as, found.verdict(), found.frames)
        if (found := evidence.get(key))
        else StoredImages(read_as, "undecided", 0)
        for key, _, read_as in drive_cameras(dataset)
    }


def stored_findings(dataset: Dataset, stored: Mapping[str, StoredImages]) -> Iterator[Finding]:
    """Report each camera whose raw images are read as undistorted, or the reverse."""
    for key, frames, _ in drive_cameras(dataset):
        if not (images := stored[key]).is_misread:
            continue
        message = (
            f"The images are read as {images.read_as}, but the lidar edges of "
            f"{counted(images.frames, 'frame')} show that they are {images.measured}. "
        )
        if frames[0].is_packed:
            message += "A pack keeps the setting that it was made with. Convert its source again "
            message += f"with --stored {images.measured}, into a new folder."
        else:
            message += f"Use {images.correction}."
            if images.measured == "undistorted":
                message += " Or leave the option out, which also keeps labelled frames raw."
        if any(other.measured == images.read_as for other in stored.values()):
            message += f" Other cameras' images are {images.read_as}, so select this one alone."
        yield Finding(key, "stored", "error", message)
