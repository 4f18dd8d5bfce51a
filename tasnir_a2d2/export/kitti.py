"""Export to KITTI's object layout, for OpenPCDet and MMDetection3D.

KITTI's lidar frame is our `camera/<name>`, and its boxes and road planes are in optical axes. The
public functions encode the files that the SemanticKITTI layout has too.
"""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import override

from devkit.arrays import Floats
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.datasets.a2d2.index import CATEGORIES
from devkit.formats.images import Size
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import CAMERA_FROM_OPTICAL, ROAD_Z
from devkit.geometry.transform import Transform
from tasnir_a2d2.export.shared import SplitJob, png_file, write_ids
from tasnir_a2d2.jobs import JobFrame, Output

_OPTICAL_FROM_CAMERA = CAMERA_FROM_OPTICAL.T
LIDAR_TO_CAMERA = np.column_stack([_OPTICAL_FROM_CAMERA, np.zeros(3)])
SHARED_LOSSES = (
    "Images are undistorted, since the format knows only pinhole cameras.",
    "Points lose their time and sensor, and are float32.",
)

# VanSUV becomes Car, since detectors do not train on KITTI's Van.
KITTI_TYPES = dict.fromkeys(CATEGORIES, "Misc") | {
    "Car": "Car",
    "VanSUV": "Car",
    "Truck": "Truck",
    "UtilityVehicle": "Truck",
    "Pedestrian": "Pedestrian",
    "Cyclist": "Cyclist",
}
_TYPE_BY_LOWER_CASE = {name.lower(): kind for name, kind in KITTI_TYPES.items()}
_NO_OBJECT = "DontCare -1 -1 -10 0.00 0.00 0.00 0.00 -1 -1 -1 -1000 -1000 -1000 -10\n"
_OCCLUSION_UNKNOWN = 3
_ROAD_RANGE_M = 40.0
_ROAD_TOLERANCES_M = 0.5, 0.3, 0.2, 0.1, 0.1, 0.05, 0.05


@dataclass(frozen=True)
class KittiExport(SplitJob):
    """The job that writes each frame's image, scan, calibration, boxes and road plane."""

    format = "kitti"
    training_lists = "train", "val"
    needs = "image", "lidar"
    uses = "image", "lidar", "boxes"

    a2d2_names: bool = False
    """Whether to keep A2D2's 14 box classes instead of KITTI's types."""

    @property
    @override
    def losses(self) -> tuple[str, ...]:
        merged = [] if self.a2d2_names else ["Box classes are merged into KITTI's types."]
        return *SHARED_LOSSES, "Boxes keep only their yaw.", *merged

    @override
    def unrecorded_inputs(self, frame: JobFrame, root: Path) -> Sequence[str]:
        return self.uses if any("label_2" in name for name in frame.files) else self.needs

    @override
    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        lists = set(self.lists_of(dataset))
        if "val" not in lists or lists & {"test", "test_labelled"}:
            return super().notes(dataset)
        return *super().notes(dataset), (
            "No frame is in the test split. ImageSets/test.txt repeats one frame of val, because "
            "MMDetection3D fails on an empty list. Do not report a score on it."
        )

    @override
    def lists_of(self, dataset: Dataset) -> list[str]:
        splits = ["test_labelled" if s == "test" else s for s in super().lists_of(dataset)]
        return [s if has else "test" for s, has in zip(splits, dataset.has("boxes"), strict=True)]

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        return super().prepare(dataset).undistorted()

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        camera, cloud = sample.camera, sample.lidar()
        mount = sample.rig.transform(target="vehicle", source=camera.frame)
        calibration = calibration_text(
            camera,
            R0_rect=np.eye(3),
            Tr_velo_to_cam=LIDAR_TO_CAMERA,
            Tr_imu_to_velo=mount.inverse().matrix[:3],
        )
        folder, name = "training" if "boxes" in sample.modalities else "testing", f"{index:06}"
        if folder == "training":
            rows = _label_text(sample.boxes(), camera.size, self.a2d2_names)
            output.write(f"training/label_2/{name}.txt", rows)
            output.write(f"training/planes/{name}.txt", _road_plane(cloud, mount))
        output.write(f"{folder}/calib/{name}.txt", calibration)
        output.write(f"{folder}/velodyne/{name}.bin", encode_scan(cloud))
        output.write(f"{folder}/image_2/{name}.png", png_file(sample))

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        ids, names = [f"{index:06}" for index in range(len(frames))], self.lists_of(dataset)
        lists: dict[str, list[str]] = {"train": [], "val": [], "test": []}
        for frame_id, name, frame in zip(ids, names, frames, strict=True):
            if frame.written:
                lists.setdefault(name, []).append(frame_id)
        # The tools predict only on test.txt, and look for its frames in testing/.
        repeated = lists.get("test_labelled") or ([] if lists["test"] else lists["val"][:1])
        for frame_id in repeated:
            for file in (
                f"calib/{frame_id}.txt",
                f"velodyne/{frame_id}.bin",
                f"image_2/{frame_id}.png",
            ):
                with output.file(f"testing/{file}") as path:
                    shutil.copyfile(output.root / "training" / file, path)
        lists["test"] = sorted(lists["test"] + repeated)
        for name, members in lists.items():
            output.write(f"ImageSets/{name}.txt", "".join(f"{member}\n" for member in members))
        write_ids(output, frames, ids, names)
        return []


def encode_scan(cloud: PointCloud) -> bytes:
    """Encode a cloud as a KITTI scan: float32 rows of x, y, z and reflectance in 0..1."""
    cloud.require("reflectance", purpose="KITTI's scan format")
    return np.column_stack([cloud.xyz, cloud.reflectance / 255]).astype("<f4").tobytes()


def calibration_text(camera: Camera, **transforms: ArrayLike) -> str:
    """Format a calibration file: the camera as P0 to P3, then `transforms` in the given order."""
    projection = np.column_stack([camera.matrix, np.zeros(3)])
    matrices = {f"P{number}": projection for number in range(4)} | transforms
    # Some readers find a matrix by its line number, so the order matters.
    return "".join(f"{name}: {number_line(matrix)}" for name, matrix in matrices.items())


def number_line(numbers: ArrayLike) -> str:
    """Format the elements of an array as one line of a KITTI text file."""
    return " ".join(f"{number:.12e}" for number in np.ravel(numbers)) + "\n"


def _label_text(boxes: list[Box], size: Size, a2d2_names: bool) -> str:
    """Format a label file. Without boxes it has a DontCare row, or OpenPCDet would crash."""
    names = ["_".join(box.category.split()) for box in boxes]
    if not a2d2_names:  # a class that A2D2 lacks keeps its name
        names = [_TYPE_BY_LOWER_CASE.get(name.lower(), name) for name in names]
    rows = [_label_row(name, box, size) for name, box in zip(names, boxes, strict=True)]
    return "".join(rows) or _NO_OBJECT


def _label_row(name: str, box: Box, size: Size) -> str:
    length, width, height = box.size
    x, y, z = _OPTICAL_FROM_CAMERA @ box.center
    rotation_y = math.remainder(-box.yaw - math.pi / 2, math.tau)
    alpha = math.remainder(rotation_y - math.atan2(x, z), math.tau)
    box2d, truncated = _clipped(box.box2d, size)
    occluded = _OCCLUSION_UNKNOWN if box.occlusion is None else min(max(round(box.occlusion), 0), 3)
    numbers = alpha, *box2d, height, width, length, x, y + height / 2, z, rotation_y
    return f"{name} {truncated:.4f} {occluded} {' '.join(f'{n:.6f}' for n in numbers)}\n"


def _clipped(box2d: Floats | None, size: Size) -> tuple[Floats, float]:
    """Return the part of a 2D box inside the image, and the share of its area that is outside."""
    if box2d is None:
        return np.zeros(4), 1.0
    clipped = box2d.clip(0, np.tile(size, 2) - 1)
    inside, whole = (float(np.prod(b[2:] - b[:2])) for b in (clipped, box2d))
    return clipped, 1 - inside / whole if whole else 0.0


def _road_plane(cloud: PointCloud, vehicle_from_camera: Transform) -> str:
    """Fit the road plane to ever closer points, starting under the wheels, and format its file."""
    x, y, z = vehicle_from_camera.apply(cloud.xyz).T
    near = np.hypot(x, y) < _ROAD_RANGE_M
    terms, heights = np.column_stack([x, y, np.ones_like(x)])[near], z[near] - ROAD_Z
    fit = np.zeros(3)
    for tolerance in _ROAD_TOLERANCES_M:
        on_road = np.abs(terms @ fit - heights) < tolerance
        a, b = terms[on_road], heights[on_road]
        # The diagonal regularises the fit, for frames with few points on the road.
        fit = np.linalg.solve(a.T @ a + np.diag([100.0, 100.0, 10.0]), a.T @ b)
    plane = np.array([-fit[0], -fit[1], 1, -fit[2] - ROAD_Z]) @ vehicle_from_camera.matrix
    optical = np.append(_OPTICAL_FROM_CAMERA @ plane[:3], plane[3]) / np.linalg.norm(plane[:3])
    return f"# Plane\nWidth 4\nHeight 1\n{number_line(optical)}"
