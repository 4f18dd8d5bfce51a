"""Export to the SemanticKITTI layout, for lidar segmentation and odometry.

A labelled scene gives labelled scans, and a drive gives 10 Hz sweeps with poses. The format
reserves 0 for unlabelled points, so each class id is one higher than in the taxonomy.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from typing_extensions import override

from devkit.arrays import Bools, Ints
from devkit.core.dataset import Dataset
from devkit.core.drive import SWEEP_US, Drive
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.drive.times import NO_TIME
from devkit.errors import MissingError, if_present, reading
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import project_visible
from tasnir_a2d2.export import kitti
from tasnir_a2d2.export.shared import (
    ESTIMATED_POSES,
    DriveJob,
    SplitJob,
    derivation_notes,
    object_instances,
    png_file,
    write_ids,
)
from tasnir_a2d2.jobs import JobFrame, Output, attempt

_FRAME_RATE_HZ = 30
_FIRST_WITHOUT_POSES = 11  # as in KITTI. Readers expect a file of poses for each lower number
_SHORTEST_STEP_US, _LONGEST_STEP_US = 90_000, 150_000


@dataclass(frozen=True)
class SemanticKittiExport(DriveJob, SplitJob):
    """The job that writes sequences of scans with their labels, images, times and poses."""

    format = "semantic-kitti"
    training_lists = ("train",)
    frames_per_task = 8  # neighbouring sweeps read the same files
    revision = 1
    needs = ("lidar",)
    uses = "image", "label", "instances", "lidar", "bus", "info"
    losses = (
        *kitti.SHARED_LOSSES,
        "Point labels are those of the image's pixels, and instances are not tracked.",
        "A drive keeps the images of one camera, at the lidars' 10 Hz.",
        ESTIMATED_POSES,
    )

    keep_hidden: bool = False
    """Whether to give points that are hidden from the camera the class of what hides them."""

    @override
    def inputs(self, sample: Sample) -> list[str]:
        # A labelled frame needs the bus only for its time, if it has no camera JSON.
        parts = super().inputs(sample)
        return [part for part in parts if part != "bus" or sample.in_drive or "info" not in parts]

    @override
    def unrecorded_inputs(self, frame: JobFrame, root: Path) -> Sequence[str] | None:
        if not any(name.endswith(".label") for name in frame.files):
            return None
        return "lidar", "label", "instances", *["image" for n in frame.files if n.endswith(".png")]

    @override
    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        labelled = dataset.select(has="label")
        return (*super().notes(labelled), *derivation_notes(labelled)) if labelled else ()

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        return _select_frames(super().prepare(dataset), self.drive_of).undistorted()

    @override
    def skip_reasons(self, skipped: Dataset) -> dict[str, Bools]:
        in_drive = np.isin(skipped.rows, skipped.select(scene=skipped.drives).rows)
        return super().skip_reasons(skipped) | {
            "is not among the frames chosen for a drive's 10 Hz sweeps": in_drive,
            "has no label": ~skipped.has("label"),
            "has no image": ~skipped.has("image"),
        }

    @override
    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[JobFrame]:
        bounds, frames = self._sequence_bounds(dataset), []
        for index in range(span.start, span.stop):
            number = int(bounds.searchsorted(index, "right")) - 1
            sequence, place = dataset[bounds[number] : bounds[number + 1]], index - bounds[number]
            folder = _folder(self._sequence_number(dataset, bounds, number))
            write = partial(self._write_scan, sequence, int(place), folder, output)
            frames.append(attempt(dataset[index].key, output, write))
        return frames

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        splits: dict[str, list[int]] = {"train": [], "valid": [], "test": []}
        bounds, ids, lists = self._sequence_bounds(dataset), list[str](), list[str]()
        for position, (start, stop) in enumerate(pairwise(bounds)):
            number, split = self._sequence_number(dataset, bounds, position), ""
            if "label" in (first := dataset[start]).modalities:
                split = "valid" if (name := self.split_of(first)) == "val" else name
            ids += [f"{number:02}/{place:06}" for place in range(stop - start)]
            lists += [split] * (stop - start)
            # Loaders pair lines and scans by position, so a scan that failed gets no line.
            if scans := dataset[[i for i in range(start, stop) if frames[i].written]]:
                self._write_sequence_files(scans, number, output)
                if split:
                    splits.setdefault(split, []).append(number)
        write_ids(output, frames, ids, lists)
        labels = [output.root / n for frame in frames for n in frame.files if n.endswith(".label")]
        if labels:
            config = _config(dataset.taxonomy, labels, splits)
            output.write("semantic-kitti.yaml", config)
        return []

    def _sequence_bounds(self, dataset: Dataset) -> Ints:
        """Find the positions that divide the frames by scene, camera and split, with both ends."""
        changes = np.asarray(np.diff([*dataset.split_masks(self.scheme).values()]).any(axis=0))
        for positions in list(dataset.groups().values())[1:]:
            changes[positions[0] - 1] = True
        return np.array([0, *np.flatnonzero(changes) + 1, len(dataset)])

    def _sequence_number(self, dataset: Dataset, bounds: Ints, position: int) -> int:
        """Number a sequence by its position. A drive without poses comes after all others."""
        first = dataset[bounds[position]]
        if first.in_drive and if_present(self.drive_of(first).poses) is None:
            return max(_FIRST_WITHOUT_POSES, len(bounds) - 1) + position
        return position

    def _write_scan(self, sequence: Dataset, place: int, folder: str, output: Output) -> None:
        sample = sequence[place]
        if sample.in_drive:
            cloud = _sweep(self.drive_of(sample), sequence, place)
        else:
            cloud = sample.lidar()
            if "label" in sample.modalities:
                labels = _encode_labels(sample, cloud, self.keep_hidden)
                output.write(f"{folder}/labels/{place:06}.label", labels)
        output.write(f"{folder}/velodyne/{place:06}.bin", kitti.encode_scan(cloud))
        if "image" in sample.modalities:
            output.write(f"{folder}/image_2/{place:06}.png", png_file(sample))

    def _write_sequence_files(self, sequence: Dataset, number: int, output: Output) -> None:
        """Write the calibration, the times and, for a drive, the poses of a sequence."""
        first, folder, times = sequence[0], _folder(number), sequence.readable_timestamps_us()
        calibration = kitti.calibration_text(first.camera, Tr=kitti.LIDAR_TO_CAMERA)
        output.write(f"{folder}/calib.txt", calibration)
        seconds = (times - times[0]) / 1e6
        if NO_TIME in times:
            numbers = np.array([sample.frame_number for sample in sequence])
            seconds = (numbers - numbers[0]) / _FRAME_RATE_HZ
        output.write(f"{folder}/times.txt", "".join(f"{time:.6f}\n" for time in seconds))
        if first.in_drive and (trajectory := if_present(self.drive_of(first).poses)):
            mount = sequence.rig.transform(target="vehicle", source=f"optical/{first.camera_name}")
            poses = trajectory.matrices_at(times) @ mount.matrix
            text = "".join(kitti.number_line(pose[:3]) for pose in np.linalg.inv(poses[0]) @ poses)
            output.write(f"{folder}/poses.txt", text)
            output.write(f"poses/{number:02}.txt", text)


def _folder(number: int) -> str:
    return f"sequences/{number:02}"


def _select_frames(dataset: Dataset, drive_of: Callable[[Sample], Drive]) -> Dataset:
    """Select all cameras of each labelled scene, and one camera at 10 Hz of each drive."""
    parts = []
    for name in dataset.scenes:
        scene = dataset.select(scene=name)
        if scene.drives:
            camera = "front_center" if "front_center" in scene.cameras else scene.cameras[0]
            parts.append(
                _one_per_sweep(
                    _with_same_modalities(scene.select(camera=camera)), drive_of(scene[0])
                )
            )
        else:
            parts.extend(
                _with_same_modalities(scene.select(camera=camera)) for camera in scene.cameras
            )
    if not any(parts):
        raise MissingError("No frame of the drive has a time (its camera JSON) and a pose.")
    return dataset.with_rows(np.concatenate([part.rows for part in parts]))


def _with_same_modalities(frames: Dataset) -> Dataset:
    """Keep the frames with a label and image, if any have them. Loaders pair files by position."""
    for modality in "label", "image":
        frames = frames.select(has=modality) or frames
    return frames


def _one_per_sweep(frames: Dataset, drive: Drive) -> Dataset:
    """Thin out a drive's frames to about 10 Hz, keeping only those with a time and a pose."""
    times, poses = frames.readable_timestamps_us(), if_present(drive.poses)
    usable = (times != NO_TIME) & (poses.covers(times) if poses else True)
    places: list[int] = []
    for place in np.flatnonzero(usable).tolist():
        if not places or times[place] - times[places[-1]] >= _SHORTEST_STEP_US:
            places.append(place)
    return frames[places]


def _sweep(drive: Drive, sequence: Dataset, place: int) -> PointCloud:
    """Gather a frame's sweep in `camera/<name>`. It ends exactly where the next sweep begins."""
    around = [max(place - 1, 0), place, min(place + 1, len(sequence) - 1)]
    before, time, after = sequence[around].readable_timestamps_us().tolist()
    back, ahead = (
        step if 0 < step <= _LONGEST_STEP_US else SWEEP_US for step in (time - before, after - time)
    )
    cloud = drive.accumulate((2 * time - back) // 2, (2 * time + ahead) // 2, at=time)
    camera = sequence[place].camera.frame
    return cloud.transformed(sequence.rig.transform(target=camera, source="vehicle"))


def _encode_labels(sample: Sample, cloud: PointCloud, keep_hidden: bool) -> bytes:
    """Encode a uint32 for each point: the class in the low 16 bits, the instance in the high."""
    halves = np.zeros((len(cloud), 2), "<u2")
    classes = sample.point_labels(keep_hidden=keep_hidden)
    halves[:, 0] = classes + np.uint8(1)  # 255 (ignore) overflows to 0
    stored = sample.as_stored()
    if (instances := object_instances(stored)) is not None:
        projection = project_visible(stored.camera, cloud, sample.rig, keep_hidden)
        halves[projection.visible, 1] = instances[projection.pixels()]
    return halves.tobytes()


def _config(taxonomy: Taxonomy, files: Iterable[Path], splits: Mapping[str, list[int]]) -> str:
    """Format `semantic-kitti.yaml`, with the classes, their BGR colours and shares, and splits."""
    ids = range(len(taxonomy) + 1)
    counts = np.zeros(256)
    for path in files:
        with reading(path):
            counts += np.bincount(np.fromfile(path, np.uint8)[::4], minlength=256)
    tables: dict[str, Iterable[object]] = {
        "labels": ["unlabeled", *taxonomy.names],
        "color_map": [(0, 0, 0), *(color[::-1] for color in taxonomy.colors)],
        "learning_map": ids,
        "learning_map_inv": ids,
        "learning_ignore": [class_id == 0 for class_id in ids],
    }
    sections = {name: dict(enumerate(map(json.dumps, values))) for name, values in tables.items()}
    # The format is fixed-point, since YAML would read 1e-05 as text.
    sections["content"] = {i: f"{counts[i] / max(counts.sum(), 1):.12f}" for i in ids}
    texts = [_section(name, entries.items()) for name, entries in sections.items()]
    split = _section("split", ((json.dumps(name), numbers) for name, numbers in splits.items()))
    return "".join([f"name: {json.dumps(taxonomy.name)}\n", *texts, split])


def _section(name: str, entries: Iterable[tuple[object, object]]) -> str:
    return f"{name}:\n" + "".join(f"  {key}: {value}\n" for key, value in entries)
