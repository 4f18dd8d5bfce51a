"""Measures whether a camera's images are raw or undistorted, from lidar and image edges.

Lidar edges are projected with the lens distortion and without it, and each reading is scored by
the image edges that they meet. Both readings may correct a small error of the extrinsic
calibration and of the time, so that such an error favours neither.

Edges in one lidar file: where a laser leaves an object, or meets another reflectance.

One file is far too sparse for a depth image, since its rings are 2 degrees apart. Along a ring,
returns are only 0.2 degrees apart, so edges are found there. That needs no poses and no motion.

Compares how each drive's images are stored with how they are read, which `stored` sets.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from devkit.arrays import Array, Bools, Floats, Ints
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.source import Stored
from devkit.errors import DataError, MissingError, RequestError
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from tasnir_a2d2.checks.alignment import Edges, as_pairs, t_statistic
from tasnir_a2d2.checks.findings import Finding, Measured, StoredImages, counted

_LASERS = 16
_TIME_ROUNDING_US = 1  # the lasers of a VLP-16 fire 2.3 us apart
_SAME_SURFACE, _BEHIND = 0.05, 1.15  # relative to a return's range
_LEAST_RATIO, _REFLECTANCE_NOISE = 1.6, 6


def lidar_edges(cloud: PointCloud) -> tuple[Floats, Floats]:
    """Find the depth and reflectance edges along the rings of a cloud in a camera's frame.

    Returns:
        (N, 3) points on the edges, and (N, 3) steps from one return of the ring to the next.
    """
    edges = [np.empty((0, 2, 3))]
    for sensor in np.unique(cloud.sensor_id):
        own = np.flatnonzero(cloud.sensor_id == sensor)
        if len(own) > 2 * _LASERS:
            edges.append(_edges_of_sensor(cloud[own[np.argsort(cloud.lidar_clock_us[own])]]))
    points, steps = np.concatenate(edges).transpose(1, 0, 2)
    return points, steps


def _edges_of_sensor(cloud: PointCloud) -> Floats:
    """(N, 2, 3) points and steps, for one lidar's returns in order of time."""
    times, period = cloud.lidar_clock_us, _firing_period_us(cloud)
    # Five consecutive returns of each return's laser. The index -1 picks NaN for an absent one.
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
    """Of the returns that follow one, the nearest is usually the same laser's next."""
    first = np.arange(0, len(cloud) - _LASERS, 7)
    later = first[:, None] + np.arange(1, _LASERS + 1)
    distances = np.linalg.norm(cloud.xyz[later] - cloud.xyz[first, None], axis=2)
    nearest = first + 1 + distances.argmin(axis=1)
    return float(np.median(cloud.lidar_clock_us[nearest] - cloud.lidar_clock_us[first]))


def _returns_at(times: Ints, wanted: Ints) -> Ints:
    """The index of the return at each wanted time, or -1."""
    places = times.searchsorted(wanted - _TIME_ROUNDING_US).clip(max=len(times) - 1)
    return np.where(np.abs(times[places] - wanted) <= _TIME_ROUNDING_US, places, -1)


def _is_step(before: Array, after: Array) -> Array:
    """Whether all values on one side are clearly above all on the other."""
    falls = before.min(axis=0) > _LEAST_RATIO * after.max(axis=0)
    return np.asarray(falls | (after.min(axis=0) > _LEAST_RATIO * before.max(axis=0)))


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


_FRAMES_PER_CAMERA = 32


def rows_to_measure(dataset: Dataset) -> frozenset[int]:
    """Choose a bounded number of frames of each drive's camera, spread evenly over the dataset."""
    rows: list[int] = []
    for _, frames, _ in _drive_cameras(dataset):
        usable = frames.select(has=("image", "lidar")).rows
        places = np.linspace(0, len(usable) - 1, min(len(usable), _FRAMES_PER_CAMERA))
        rows += usable[places.round().astype(int)].tolist()
    return frozenset(rows)


def camera_key(sample: Sample) -> str:
    return f"{sample.scene}/{sample.camera_name}"


def stored_images(dataset: Dataset, evidence: Mapping[str, Evidence]) -> dict[str, StoredImages]:
    """Judge each drive's camera. Both mappings are by `<scene>/<camera>`."""
    return {
        key: StoredImages(read_as, found.verdict(), found.frames)
        if (found := evidence.get(key))
        else StoredImages(read_as, "undecided", 0)
        for key, _, read_as in _drive_cameras(dataset)
    }


def stored_findings(dataset: Dataset, stored: Mapping[str, StoredImages]) -> Iterator[Finding]:
    """Report each camera whose images are not what they are read as."""
    for key, frames, _ in _drive_cameras(dataset):
        if not (images := stored[key]).is_misread:
            continue
        message = (
            f"The images are read as {images.read_as}, but the lidar edges of "
            f"{counted(images.frames, 'frame')} show that they are {images.measured}. "
        )
        if frames[0].is_packed:
            message += "A pack keeps the reading that it was made with. Convert its source again "
            message += f"with --stored {images.measured}, into a new folder."
        else:
            message += f"Use {_option(images)}."
            if images.measured == "undistorted":
                message += " Leaving the option out does the same, and keeps labelled frames raw."
        if any(other.measured == images.read_as for other in stored.values()):
            message += f" Other cameras' images are {images.read_as}, so select this one alone."
        yield Finding(key, "stored", "error", message)


def require_right_reading(dataset: Dataset, stored: Mapping[str, StoredImages]) -> None:
    """Raise a `RequestError` if `dataset` repeats a reading that a check found to be wrong."""
    for key, frames, read_as in _drive_cameras(dataset):
        images = stored.get(key)
        # A pack may have been undistorted since, so a report of its source says nothing about it.
        if images and images.is_misread and read_as == images.read_as and not frames[0].is_packed:
            raise RequestError(
                f"The check found that the images of {key} are {images.measured}, but they are "
                f"still read as {read_as}. Leaving frames out does not help: use {_option(images)}."
            )


def _option(images: StoredImages) -> str:
    return f'--stored {images.measured} (stored="{images.measured}" in Python)'


def _drive_cameras(dataset: Dataset) -> Iterator[tuple[str, Dataset, Stored]]:
    """Each calibrated camera of a drive that has images: its key, its frames and its reading."""
    for scene in dataset.drives:
        drive = dataset.select(scene=scene, has="image")
        for frames in (drive.select(camera=name) for name in drive.cameras):
            with suppress(DataError, MissingError):  # other findings say so
                is_pinhole = frames[0].as_stored().camera.model == "pinhole"
                yield camera_key(frames[0]), frames, "undistorted" if is_pinhole else "raw"
