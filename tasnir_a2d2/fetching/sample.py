"""A first taste of A2D2: complete frames of each split, and the start of a drive."""

from collections.abc import Iterator

import numpy as np

from devkit.a2d2.scope import Scope, scenes_in
from devkit.arrays import Bools
from devkit.catalog import modality_bits
from devkit.dataset import Dataset
from devkit.errors import MissingError
from devkit.storage.bucket import Bucket
from devkit.storage.s3 import Entry
from tasnir_a2d2.fetching.plan import Wanted, readable, size_of
from tasnir_a2d2.fetching.survey import DRIVE_ROOTS, LABELLED_ROOTS, Survey, within

SPLIT_BYTES, DRIVE_BYTES, BUS_BYTES = 20_000_000, 30_000_000, 40_000_000
_CAMERA = "front_center"
_DRIVE_NAMES = 400


def sample_files(bucket: Bucket) -> Wanted:
    wanted = Wanted()
    buses: dict[str, list[Entry]] = {}
    for survey, frames in (*_labelled(bucket), *_drive(bucket)):
        wanted.frames += len(frames)
        wanted.add(survey.essentials())
        wanted.add(entry for row in frames.rows.tolist() for entry in survey.files(row))
        buses.update({scene: survey.bus(scene) for scene in frames.scenes})
    if not wanted.frames:
        raise MissingError(f"{bucket} has no frames of A2D2's {_CAMERA} camera.")
    _add_buses(wanted, buses)
    return wanted


def _labelled(bucket: Bucket) -> Iterator[tuple[Survey, Dataset]]:
    """From one scene of each split, since each scene brings its bus file. Far apart in time."""
    if survey := Survey.of(bucket, LABELLED_ROOTS, Scope(cameras=[_CAMERA])):
        for split in _of_camera(survey).splits().values():
            frames = _most_complete(survey, split)
            frames = frames.select(scene=frames.scenes[0])
            count = _fitting(survey, frames, SPLIT_BYTES)
            yield survey, frames[np.arange(count) * len(frames) // count]


def _drive(bucket: Bucket) -> Iterator[tuple[Survey, Dataset]]:
    scope = Scope(scenes_in(within(bucket, DRIVE_ROOTS))[:1], [_CAMERA])

    def start(folder: str) -> int | None:
        return _DRIVE_NAMES if folder.endswith(f"cam_{_CAMERA}/") else scope(folder)

    if (survey := Survey.of(bucket, DRIVE_ROOTS, start)) and (frames := _of_camera(survey)):
        frames = _most_complete(survey, frames)
        yield survey, frames[: _fitting(survey, frames, DRIVE_BYTES)]


def _of_camera(survey: Survey) -> Dataset:
    return survey.frames.select(camera={_CAMERA}.intersection(survey.frames.cameras))


def _most_complete(survey: Survey, frames: Dataset) -> Dataset:
    has_bus = frames.source.catalog.modalities[frames.rows] & modality_bits(["bus"]) != 0
    counts = (survey.index.locations[frames.rows] >= 0).sum(axis=1) + has_bus
    is_best: Bools = counts == counts.max()
    return frames[is_best]


def _fitting(survey: Survey, frames: Dataset, budget: int) -> int:
    each = max(size_of(survey.files(int(frames.rows[0]))), 1)
    return min(len(frames), max(1, round(budget / each)))


def _add_buses(wanted: Wanted, buses: dict[str, list[Entry]]) -> None:
    """Smallest first. A drive's bus file alone is larger than the whole sample."""
    room = BUS_BYTES
    for size, scene in sorted((size_of(files), scene) for scene, files in buses.items()):
        if (room := room - size) >= 0:
            wanted.add(buses[scene])
        else:
            wanted.notes.append(
                f"The bus signals of {scene} ({readable(size)}) are left out. "
                f"Add them with --scene {scene} --modality bus."
            )
