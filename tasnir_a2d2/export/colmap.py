"""Export of a drive to a COLMAP model, for Gaussian splatting and NeRF.

The model has posed pinhole images, and coloured lidar points where COLMAP has triangulated ones.
Its binary files are little-endian, and each starts with the number of its entries.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path

import numpy as np
from typing_extensions import override

from devkit.arrays import Array, Bools, Floats
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import MissingError, RequestError, reading
from devkit.formats.images import as_8_bits
from devkit.geometry.camera import Camera
from devkit.geometry.depth import project_visible
from devkit.geometry.rig import CAMERA_FROM_OPTICAL
from devkit.geometry.transform import to_quaternions
from devkit.mapping.voxels import VoxelMap
from tasnir_a2d2.export.shared import ESTIMATED_POSES, DriveJob, image_file, in_key_order, write_ids
from tasnir_a2d2.jobs import JobFrame, Output, attempt

_FRAMES_PER_CLOUD = 6  # a lidar file spans 0.2 s, so the next five repeat most of its returns
_SMALLEST_VOXEL_M = 0.01
_PINHOLE = 1  # COLMAP's number of the model with fx, fy, cx and cy
_COLORED_POINT = np.dtype([("xyz", "<f4", 3), ("rgb", "u1", 3)])
_POINT_3D = np.dtype(
    [("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8"), ("track_length", "<u8")]
)


@dataclass(frozen=True)
class ColmapExport(DriveJob):
    """The job that writes a drive's images, and their cameras, poses and points in `sparse/0`."""

    format = "colmap"
    frames_per_task = _FRAMES_PER_CLOUD
    needs = ("image",)
    uses = "image", "lidar", "bus", "info"
    reach_us = 0
    losses = (
        "Images are undistorted, since the tools that read the model expect pinhole cameras.",
        "The points are thinned lidar returns without tracks. Moving objects leave trails.",
        ESTIMATED_POSES,
    )

    voxel: float = 0.1
    """The edge in metres of the cubes that each keep one point."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.voxel, Real) and _SMALLEST_VOXEL_M <= self.voxel < math.inf):
            raise RequestError(f"voxel must be {_SMALLEST_VOXEL_M} m or more, not {self.voxel!r}.")

    @override
    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        if dataset.has("lidar").any():
            return ()
        return ("The model has no points to start from, because these frames have no lidar.",)

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        if not dataset.drives:
            raise MissingError(
                "A COLMAP model needs the poses of a drive, and the selection has no drive. A2D2's "
                "drives are in camera_lidar."
            )
        if len(dataset.drives) > 1:
            raise RequestError(
                f"A COLMAP model holds one drive, but the selection has {len(dataset.drives)}. "
                "Choose one with --scene."
            )
        usable = in_key_order(super().prepare(dataset.select(scene=dataset.drives)))
        self.drive_of(usable[0]).poses()  # without poses, this fails at once
        return usable.undistorted()

    @override
    def skip_reasons(self, skipped: Dataset) -> dict[str, Bools]:
        in_drive = np.isin(skipped.rows, skipped.select(scene=skipped.drives).rows)
        return {"is not part of a drive": ~in_drive} | super().skip_reasons(skipped)

    @override
    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[JobFrame]:
        frames, last = [], ("", 0)  # the camera and number of the last frame that gave points
        for index, sample in enumerate(dataset[span], span.start):
            camera, number = str(sample.camera_name), sample.frame_number or 0
            is_due = camera != last[0] or number - last[1] >= _FRAMES_PER_CLOUD
            with_points = is_due and "lidar" in sample.modalities
            write = partial(self._write_frame, sample, index, output, with_points)
            frames.append(attempt(sample.key, output, write))
            if with_points and frames[-1].written:
                last = camera, number
        return frames

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        names = [Path(frame.files[0]).name if frame.written else "" for frame in frames]
        write_ids(output, frames, names)
        indices = [index for index, frame in enumerate(frames) if frame.written]
        samples, written = dataset[indices], [frames[index] for index in indices]
        poses = self.drive_of(samples[0]).poses().matrices_at([f.record for f in written])
        cameras, images = [], []
        for camera_id, places in enumerate(samples.groups().values(), 1):
            camera = samples[places[0]].camera
            poses[places] @= samples.rig.transform(target="vehicle", source=camera.frame).matrix
            cameras.append(_encode_camera(camera_id, camera))
            for place, pose in zip(places, _optical_from_world(poses[places]), strict=True):
                index = indices[place]
                head = struct.pack("<I7dI", index + 1, *pose, camera_id)
                images.append(head + names[index].encode() + b"\0" + _count(()))
        clouds = {
            output.root / name: pose
            for frame, pose in zip(written, poses, strict=True)
            for name in frame.files[1:]
        }
        points = _merged(clouds, poses[0, :3, 3].round(), self.voxel)
        output.write("sparse/0/cameras.bin", _count(cameras) + b"".join(cameras))
        output.write("sparse/0/images.bin", _count(images) + b"".join(images))
        output.write("sparse/0/points3D.bin", _count(points) + points.tobytes())
        return []

    def _write_frame(self, sample: Sample, index: int, output: Output, with_points: bool) -> int:
        """Write the image first, then any points, and return the frame's time."""
        time, sample = sample.required_time_us(), sample.cached()
        if not self.drive_of(sample).poses().covers(time):
            raise MissingError(f"{sample.key} has no pose, since the poses do not cover its time.")
        extension, content = image_file(sample)
        output.write(f"images/{sample.camera_name}_{sample.frame_number:09}.{extension}", content)
        if with_points:
            output.write(f"points_by_image/{index + 1:06}.bin", _colored_points(sample).tobytes())
        return time


def _colored_points(sample: Sample) -> Array:
    """Give the points that the camera sees, in `camera/<name>`, the colour of their pixel."""
    cloud = sample.lidar()
    projection = project_visible(sample.camera, cloud, sample.rig)
    points = np.empty(np.count_nonzero(projection.visible), _COLORED_POINT)
    points["xyz"] = cloud.xyz[projection.visible]
    points["rgb"] = as_8_bits(sample.image())[projection.pixels()]
    return points


def _merged(clouds: dict[Path, Floats], origin: Floats, voxel: float) -> Array:
    """Join the clouds into COLMAP's points, keeping in each voxel the one seen from closest.

    Args:
        clouds: The (4, 4) `world_from_camera` of each file of coloured points.
        origin: (3,) a place near the clouds. The map is float32, too coarse for UTM coordinates.
        voxel: The edge of a voxel, in metres.

    Returns:
        (N,) records of `points3D.bin`, in `world`.
    """
    voxels = VoxelMap(voxel)
    for path, pose in clouds.items():
        with reading(path, "points; delete it and run again"):
            cloud = np.fromfile(path, _COLORED_POINT)
        xyz = cloud["xyz"] @ pose[:3, :3].T + (pose[:3, 3] - origin)
        voxels.add(xyz, cloud["rgb"], np.ones(len(xyz), bool), np.linalg.norm(cloud["xyz"], axis=1))
    points = np.zeros(len(kept := voxels.points()), _POINT_3D)
    points["id"] = np.arange(1, len(kept) + 1)
    points["xyz"], points["rgb"] = kept["xyz"] + origin, kept["rgb"]
    return points


def _optical_from_world(world_from_camera: Floats) -> Floats:
    """Invert (N, 4, 4) poses into COLMAP's (N, 7) rows: w, x, y and z, then the translation."""
    rotations = (world_from_camera[:, :3, :3] @ CAMERA_FROM_OPTICAL).swapaxes(1, 2)
    translations = -(rotations @ world_from_camera[:, :3, 3:])[..., 0]
    return np.column_stack([np.roll(to_quaternions(rotations), 1, axis=1), translations])


def _encode_camera(camera_id: int, camera: Camera) -> bytes:
    """Encode a pinhole camera. In COLMAP, the centre of the first pixel is (0.5, 0.5)."""
    (fx, _, cx), (_, fy, cy), _ = camera.matrix
    return struct.pack("<Ii2Q4d", camera_id, _PINHOLE, *camera.size, fx, fy, cx + 0.5, cy + 0.5)


def _count(entries: Sequence[object] | Array) -> bytes:
    return struct.pack("<Q", len(entries))
