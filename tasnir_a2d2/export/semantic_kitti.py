"""SemanticKITTI's layout: labelled scans for lidar segmentation, and drives for odometry.

SemanticKITTI's point labels. It keeps 0 for unlabelled, so each class id is one higher.

Which frames make a KITTI sequence, and a drive's scan for each.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from devkit.arrays import Ints
from devkit.core.dataset import Dataset
from devkit.core.drive import SWEEP_US, Drive
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.drive.times import NO_TIME
from devkit.errors import MissingError, if_present, reading
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import project_visible
from tasnir_a2d2.export import kitti as kitti_files
from tasnir_a2d2.export.shared import (
    ESTIMATED_POSES,
    DriveJob,
    SplitJob,
    best_instances,
    derivation_notes,
    png_file,
)
from tasnir_a2d2.jobs import JobFrame, Output, attempt

_FRAME_RATE = 30


@dataclass(frozen=True)
class SemanticKitti(DriveJob, SplitJob):
    format = "semantic-kitti"
    frames_per_task = 8  # neighbouring sweeps draw on the same files
    revision = 1

    keep_hidden: bool = False
    """Label the points that are hidden from the camera too, with the class of what hides them."""

    @property
    def needs(self) -> tuple[str, ...]:
        return ("lidar",)

    @property
    def uses(self) -> tuple[str, ...]:
        return "image", "label", "instances", "lidar", "bus", "info"

    @property
    def losses(self) -> tuple[str, ...]:
        return (
            kitti_files.UNDISTORTED,
            kitti_files.BARE_POINTS,
            "Point labels are those of the image's pixels, and instances are not tracked.",
            "A drive keeps the images of one camera, at the lidars' 10 Hz.",
            ESTIMATED_POSES,
        )

    def inputs(self, sample: Sample) -> list[str]:
        """A labelled frame needs the bus only for its time, if it has no JSON."""
        parts = super().inputs(sample)
        return [part for part in parts if part != "bus" or sample.in_drive or "info" not in parts]

    def unrecorded_inputs(self, frame: JobFrame, root: Path) -> Sequence[str] | None:
        if not any(name.endswith(".label") for name in frame.files):
            return None
        return "lidar", "label", "instances", *["image" for n in frame.files if n.endswith(".png")]

    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        return derivation_notes(dataset)

    def prepare(self, dataset: Dataset) -> Dataset:
        return chosen(super().prepare(dataset), self.drive_of).undistorted()

    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[JobFrame]:
        edges, frames = self._edges(dataset), []
        for index in range(span.start, span.stop):
            number = int(edges.searchsorted(index, "right")) - 1
            sequence, place = dataset[edges[number] : edges[number + 1]], index - edges[number]
            write = partial(self._write_scan, sequence, int(place), _folder(number), output)
            frames.append(attempt(dataset[index].key, output, write))
        return frames

    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        splits: dict[str, list[int]] = {"train": [], "valid": [], "test": []}
        for number, (start, stop) in enumerate(pairwise(self._edges(dataset))):
            # Loaders pair lines and scans by position, so a scan that failed gets no line.
            if scans := dataset[[i for i in range(start, stop) if frames[i].written]]:
                self._describe(scans, number, output)
                if "label" in (first := dataset[start]).modalities:
                    split = self.split_of(first)
                    splits.setdefault("valid" if split == "val" else split, []).append(number)
        labels = [output.root / n for frame in frames for n in frame.files if n.endswith(".label")]
        if labels:
            config = _config(dataset.taxonomy, labels, splits)
            output.write("semantic-kitti.yaml", config)
        return []

    def _edges(self, dataset: Dataset) -> Ints:
        """Where each sequence starts, and the last ends. None mixes cameras, scenes or splits."""
        changes = np.asarray(np.diff([*dataset.split_masks(self.scheme).values()]).any(axis=0))
        for positions in list(dataset.groups().values())[1:]:
            changes[positions[0] - 1] = True
        return np.array([0, *np.flatnonzero(changes) + 1, len(dataset)])

    def _write_scan(self, sequence: Dataset, place: int, folder: str, output: Output) -> None:
        sample = sequence[place]
        if sample.in_drive:
            cloud = sweep(self.drive_of(sample), sequence, place)
        else:
            cloud = sample.lidar()
            if "label" in sample.modalities:
                labels = encoded(sample, cloud, self.keep_hidden)
                output.write(f"{folder}/labels/{place:06}.label", labels)
        output.write(f"{folder}/velodyne/{place:06}.bin", kitti_files.scan(cloud))
        if "image" in sample.modalities:
            output.write(f"{folder}/image_2/{place:06}.png", png_file(sample))

    def _describe(self, sequence: Dataset, number: int, output: Output) -> None:
        first, folder, times = sequence[0], _folder(number), sequence.readable_timestamps_us()
        calibration = kitti_files.calibration_text(first.camera, Tr=kitti_files.LIDAR_TO_CAMERA)
        output.write(f"{folder}/calib.txt", calibration)
        seconds = (times - times[0]) / 1e6
        if NO_TIME in times:
            numbers = np.array([sample.frame_number for sample in sequence])
            seconds = (numbers - numbers[0]) / _FRAME_RATE
        output.write(f"{folder}/times.txt", "".join(f"{time:.6f}\n" for time in seconds))
        if first.in_drive and (trajectory := if_present(self.drive_of(first).poses)):
            mount = sequence.rig.transform(target="vehicle", source=f"optical/{first.camera_name}")
            poses = trajectory.matrices_at(times) @ mount.matrix
            text = "".join(kitti_files.line(pose[:3]) for pose in np.linalg.inv(poses[0]) @ poses)
            output.write(f"{folder}/poses.txt", text)
            output.write(f"poses/{number:02}.txt", text)


def _folder(number: int) -> str:
    return f"sequences/{number:02}"


def encoded(sample: Sample, cloud: PointCloud, keep_hidden: bool) -> bytes:
    """The class in the low half of a uint32, and A2D2's instance value in the high."""
    halves = np.zeros((len(cloud), 2), "<u2")
    classes = sample.point_labels(keep_hidden=keep_hidden)
    halves[:, 0] = classes + np.uint8(1)  # ignore wraps round to 0
    stored = sample.as_stored()
    if (instances := best_instances(stored)) is not None:
        projection = project_visible(stored.camera, cloud, sample.rig, keep_hidden)
        halves[projection.visible, 1] = instances[projection.pixels()]
    return halves.tobytes()


def _config(taxonomy: Taxonomy, files: Iterable[Path], splits: Mapping[str, list[int]]) -> str:
    """The YAML that loaders read. Its colours are BGR."""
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
    # YAML would take 1e-05 for text.
    sections["content"] = {i: f"{counts[i] / max(counts.sum(), 1):.12f}" for i in ids}
    texts = [_section(name, entries.items()) for name, entries in sections.items()]
    split = _section("split", ((json.dumps(name), numbers) for name, numbers in splits.items()))
    return "".join([f"name: {json.dumps(taxonomy.name)}\n", *texts, split])


def _section(name: str, entries: Iterable[tuple[object, object]]) -> str:
    return f"{name}:\n" + "".join(f"  {key}: {value}\n" for key, value in entries)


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
    return dataset.with_rows(np.concatenate([part.rows for part in parts]))


def _alike(frames: Dataset) -> Dataset:
    """Loaders pair a sequence's files by position, so either all frames have a kind, or none."""
    for modality in "label", "image":
        frames = frames.select(has=modality) or frames
    return frames


def _one_a_sweep(frames: Dataset, drive: Drive) -> Dataset:
    times, poses = frames.readable_timestamps_us(), if_present(drive.poses)
    usable = (times != NO_TIME) & (poses.covers(times) if poses else True)
    places: list[int] = []
    for place in np.flatnonzero(usable).tolist():
        if not places or times[place] - times[places[-1]] >= _SHORTEST_STEP_US:
            places.append(place)
    return frames[places]


def sweep(drive: Drive, sequence: Dataset, place: int) -> PointCloud:
    """In the camera's frame. It ends where the next begins, so no return repeats or is lost."""
    around = [max(place - 1, 0), place, min(place + 1, len(sequence) - 1)]
    before, time, after = sequence[around].readable_timestamps_us().tolist()
    back, ahead = (
        step if 0 < step <= _LONGEST_STEP_US else SWEEP_US for step in (time - before, after - time)
    )
    cloud = drive.accumulate((2 * time - back) // 2, (2 * time + ahead) // 2, at=time)
    camera = sequence[place].camera.frame
    return cloud.transformed(sequence.rig.transform(target=camera, source="vehicle"))
