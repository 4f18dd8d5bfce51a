"""Which frames make a KITTI sequence, and a drive's scan for each."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from devkit.dataset import Dataset
from devkit.drive import Drive
from devkit.drive.drive import SWEEP_US
from devkit.errors import MissingError, if_present
from devkit.geometry.cloud import PointCloud
from devkit.sample import Sample
from devkit.source import NO_TIME
from tasnir_a2d2.export.driving import times_of

_SHORTEST_STEP_US, _LONGEST_STEP_US = 90_000, 150_000


def chosen(dataset: Dataset, drive_of: Callable[[Sample], Drive]) -> Dataset:
    """All cameras of a labelled scene; of a drive, one camera's frame for each sweep."""
    parts = []
    for name in dataset.scenes:
        scene = dataset.select(scene=name)
        if scene.drives:
            camera = "front_center" if "front_center" in scene.cameras else scene.cameras[0]
            parts.append(_one_a_sweep(_alike(scene.select(camera=camera)), drive_of(scene[0])))
        else:
            parts.extend(_alike(scene.select(camera=camera)) for camera in scene.cameras)
    if not any(parts):
        raise MissingError("No frame of the drive has a time (its camera JSON) and a pose.")
    return replace(dataset, rows=np.concatenate([part.rows for part in parts]))


def _alike(frames: Dataset) -> Dataset:
    """Loaders pair a sequence's files by position, so either all frames have a kind, or none."""
    for modality in "label", "image":
        frames = frames.select(has=modality) or frames
    return frames


def _one_a_sweep(frames: Dataset, drive: Drive) -> Dataset:
    times, poses = times_of(frames), if_present(drive.poses)
    usable = (times != NO_TIME) & (poses.covers(times) if poses else True)
    places: list[int] = []
    for place in np.flatnonzero(usable).tolist():
        if not places or times[place] - times[places[-1]] >= _SHORTEST_STEP_US:
            places.append(place)
    return frames[places]


def sweep(drive: Drive, sequence: Dataset, place: int) -> PointCloud:
    """In the camera's frame. It ends where the next begins, so no return repeats or is lost."""
    around = [max(place - 1, 0), place, min(place + 1, len(sequence) - 1)]
    before, time, after = times_of(sequence[around]).tolist()
    back, ahead = (
        step if 0 < step <= _LONGEST_STEP_US else SWEEP_US for step in (time - before, after - time)
    )
    cloud = drive.accumulate((2 * time - back) // 2, (2 * time + ahead) // 2, at=time)
    camera = sequence[place].camera.frame
    return cloud.transformed(sequence.rig.transform(target=camera, source="vehicle"))
