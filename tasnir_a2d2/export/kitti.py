"""KITTI's object layout, for OpenPCDet and MMDetection3D."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from devkit.dataset import Dataset
from devkit.sample import Sample
from tasnir_a2d2.export import kitti_files
from tasnir_a2d2.export.kitti_labels import labels, road_plane
from tasnir_a2d2.export.shared import SplitJob, as_text, png_file
from tasnir_a2d2.jobs import Frame, Output


@dataclass(frozen=True)
class Kitti(SplitJob):
    format = "kitti"

    a2d2_names: bool = False
    """Keep A2D2's 14 box classes instead of KITTI's types."""

    @property
    def needs(self) -> tuple[str, ...]:
        return "image", "lidar"

    @property
    def uses(self) -> tuple[str, ...]:
        return "image", "lidar", "boxes"

    @property
    def losses(self) -> tuple[str, ...]:
        merged = [] if self.a2d2_names else ["Box classes are merged into KITTI's types."]
        upright = "Boxes keep only their yaw."
        return kitti_files.UNDISTORTED, kitti_files.BARE_POINTS, upright, *merged

    def unrecorded_inputs(self, frame: Frame, root: Path) -> Sequence[str]:
        return self.uses if any("label_2" in name for name in frame.files) else self.needs

    def prepare(self, dataset: Dataset) -> Dataset:
        return super().prepare(dataset).undistorted()

    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        camera, cloud = sample.camera, sample.lidar()
        mount = sample.source.rig.transform(target="vehicle", source=camera.frame)
        calibration = kitti_files.calibration(
            camera,
            R0_rect=np.eye(3),
            Tr_velo_to_cam=kitti_files.LIDAR_TO_CAMERA,
            Tr_imu_to_velo=mount.inverse().matrix[:3],
        )
        folder, name = "training" if "boxes" in sample.modalities else "testing", f"{index:06}"
        if folder == "training":
            rows = labels(sample.boxes(), camera.size, self.a2d2_names)
            output.write(f"training/label_2/{name}.txt", rows)
            output.write(f"training/planes/{name}.txt", road_plane(cloud, mount))
        output.write(f"{folder}/calib/{name}.txt", calibration)
        output.write(f"{folder}/velodyne/{name}.bin", kitti_files.scan(cloud))
        output.write(f"{folder}/image_2/{name}.png", png_file(sample))

    def finish(self, dataset: Dataset, frames: Sequence[Frame], output: Output) -> list[Frame]:
        lists: dict[str, list[str]] = {"train": [], "val": [], "test": []}
        table = [["id", "list", "key"]]
        for index, (sample, frame) in enumerate(zip(dataset, frames, strict=True)):
            if frame.written:
                lists.setdefault(name := self._list_of(sample), []).append(f"{index:06}\n")
                table.append([f"{index:06}", as_text(name), as_text(frame.key)])
        for name, ids in lists.items():
            output.write(f"ImageSets/{name}.txt", "".join(ids))
        with output.file("ids.csv") as path, path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(table)
        return []

    def _list_of(self, sample: Sample) -> str:
        """Readers look for the frames of `test` in `testing/`, which has no labels."""
        if "boxes" not in sample.modalities:
            return "test"
        return "test_labelled" if (split := self.split_of(sample)) == "test" else split
