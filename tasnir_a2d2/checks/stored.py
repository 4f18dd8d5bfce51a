"""Compares how each drive's images are stored with how they are read, which `stored` sets."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from devkit.a2d2.source import Stored
from devkit.combined import Combined
from devkit.dataset import Dataset
from devkit.errors import DataError, MissingError, RequestError
from devkit.pack.reader import PackSource
from devkit.sample import Sample
from tasnir_a2d2.checks.distortion import Evidence
from tasnir_a2d2.checks.findings import Finding, StoredImages, counted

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
        if _is_packed(frames[0]):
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
        if images and images.is_misread and read_as == images.read_as and not _is_packed(frames[0]):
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
                is_pinhole = dataset.source.camera(frames[0].row).model == "pinhole"
                yield camera_key(frames[0]), frames, "undistorted" if is_pinhole else "raw"


def _is_packed(sample: Sample) -> bool:
    source = sample.source
    if isinstance(source, Combined):
        source = source.parts[source.origins[sample.row, 0]]
    return isinstance(source, PackSource)
