"""SemanticKITTI's layout: labelled scans for lidar segmentation, and drives for odometry."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from devkit.arrays import Ints
from devkit.dataset import Dataset
from devkit.errors import if_present
from devkit.sample import Sample
from devkit.source import NO_TIME
from tasnir_a2d2.export import kitti_files, semantic_labels, sequences
from tasnir_a2d2.export.driving import ESTIMATED_POSES, DriveJob, in_drive, times_of
from tasnir_a2d2.export.masks import derivation_notes
from tasnir_a2d2.export.shared import SplitJob, png_file
from tasnir_a2d2.jobs import Frame, Output, attempt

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
        return [part for part in parts if part != "bus" or in_drive(sample) or "info" not in parts]

    def unrecorded_inputs(self, frame: Frame, root: Path) -> Sequence[str] | None:
        if not any(name.endswith(".label") for name in frame.files):
            return None
        return "lidar", "label", "instances", *["image" for n in frame.files if n.endswith(".png")]

    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        return derivation_notes(dataset)

    def prepare(self, dataset: Dataset) -> Dataset:
        return sequences.chosen(super().prepare(dataset), self.drive_of).undistorted()

    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[Frame]:
        edges, frames = self._edges(dataset), []
        for index in range(span.start, span.stop):
            number = int(edges.searchsorted(index, "right")) - 1
            sequence, place = dataset[edges[number] : edges[number + 1]], index - edges[number]
            write = partial(self._write_scan, sequence, int(place), _folder(number), output)
            frames.append(attempt(dataset[index].key, output, write))
        return frames

    def finish(self, dataset: Dataset, frames: Sequence[Frame], output: Output) -> list[Frame]:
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
            config = semantic_labels.config(dataset.taxonomy, labels, splits)
            output.write("semantic-kitti.yaml", config)
        return []

    def _edges(self, dataset: Dataset) -> Ints:
        """Where each sequence starts, and the last ends. None mixes cameras, scenes or splits."""
        masks = self.split_masks(dataset.source).values()
        traits = [dataset.source.catalog.group_numbers(dataset.rows)]
        changes = np.diff([*traits, *(mask[dataset.rows] for mask in masks)]).any(axis=0)
        return np.array([0, *np.flatnonzero(changes) + 1, len(dataset)])

    def _write_scan(self, sequence: Dataset, place: int, folder: str, output: Output) -> None:
        sample = sequence[place]
        if in_drive(sample):
            cloud = sequences.sweep(self.drive_of(sample), sequence, place)
        else:
            cloud = sample.lidar()
            if "label" in sample.modalities:
                labels = semantic_labels.encoded(sample, cloud, self.keep_hidden)
                output.write(f"{folder}/labels/{place:06}.label", labels)
        output.write(f"{folder}/velodyne/{place:06}.bin", kitti_files.scan(cloud))
        if "image" in sample.modalities:
            output.write(f"{folder}/image_2/{place:06}.png", png_file(sample))

    def _describe(self, sequence: Dataset, number: int, output: Output) -> None:
        first, folder, times = sequence[0], _folder(number), times_of(sequence)
        calibration = kitti_files.calibration(first.camera, Tr=kitti_files.LIDAR_TO_CAMERA)
        output.write(f"{folder}/calib.txt", calibration)
        seconds = (times - times[0]) / 1e6
        if NO_TIME in times:
            numbers = sequence.source.catalog.ids[sequence.rows].astype(np.int64)
            seconds = (numbers - numbers[0]) / _FRAME_RATE
        output.write(f"{folder}/times.txt", "".join(f"{time:.6f}\n" for time in seconds))
        if in_drive(first) and (trajectory := if_present(self.drive_of(first).poses)):
            mount = sequence.rig.transform(target="vehicle", source=f"optical/{first.camera_name}")
            poses = trajectory.matrices_at(times) @ mount.matrix
            text = "".join(kitti_files.line(pose[:3]) for pose in np.linalg.inv(poses[0]) @ poses)
            output.write(f"{folder}/poses.txt", text)
            output.write(f"poses/{number:02}.txt", text)


def _folder(number: int) -> str:
    return f"sequences/{number:02}"
