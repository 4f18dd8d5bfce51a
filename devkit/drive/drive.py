"""One scene over time."""

from functools import cached_property

import numpy as np

from devkit.arrays import Bools, Floats32, UInt8s
from devkit.catalog import modality_bits
from devkit.drive.dense import interpolated
from devkit.drive.fusion import Fusion
from devkit.drive.motion import Motion
from devkit.drive.recording import Recording
from devkit.drive.timeline import Timeline, counted_times
from devkit.drive.times import as_time, microseconds
from devkit.errors import MissingError, RequestError, if_present, unknown
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import depth_map
from devkit.geometry.transform import Transform
from devkit.geometry.visibility import project_visible
from devkit.images import as_8_bits
from devkit.sample import Sample

SWEEP_US = 100_000
_HALF_A_FILE_US = 125_000


class Drive(Recording):
    """Bus, GPS, poses, cameras matched by time and fused lidar, all on the cameras' clock.

    Making one reads nothing. It uses the frames of `dataset`, and the whole bus.
    """

    def sweep(self, t_us: int, *, quick: bool = False) -> PointCloud:
        """One turn of all lidars, in the vehicle frame at that time.

        It has each valid return from 0.05 s before the time up to 0.05 s after it exactly once, so
        sweeps 0.1 s apart share none and lose none. `quick` reads every fourth file, and misses
        the few returns that only the edge of another file's view caught.
        """
        start = as_time(t_us) - SWEEP_US // 2
        return self._fusion.cloud(start, start + SWEEP_US, start + SWEEP_US // 2, quick)

    def scan(self, lidar: str, t_us: int, *, frame: str | None = None) -> PointCloud:
        """One lidar's part of `sweep`; by default in `lidar/<name>` at that time."""
        rig = self.dataset.rig
        if lidar not in rig.lidars:
            raise unknown("lidar", lidar, rig.lidars)
        cloud = self.sweep(t_us)
        if lidar not in cloud.sensor_names:
            raise MissingError(f"The camera JSONs of {self.scene} do not name the lidar {lidar}.")
        own = cloud[cloud.sensor_id == cloud.sensor_names.index(lidar)]
        return own.transformed(self._from_vehicle(frame or f"lidar/{lidar}", t_us))

    def accumulate(
        self, start_us: int, end_us: int, *, at: int | None = None, quick: bool = False
    ) -> PointCloud:
        """Each return from the start up to the end once, in the vehicle frame at the time `at`.

        That is the middle by default. Moving objects leave trails. See `sweep` for `quick`.
        """
        start, end = as_time(start_us), as_time(end_us)
        if start >= end:
            raise RequestError(f"The start ({start} us) must lie before the end ({end} us).")
        return self._fusion.cloud(
            start, end, (start + end) // 2 if at is None else as_time(at), quick
        )

    def colors(self, cloud: PointCloud, t_us: int) -> tuple[UInt8s, Bools]:
        """(N, 3) RGB from the images at a time, and (N,) which points a camera saw.

        The cloud is in the world, or in any frame of the vehicle at that time. A point takes its
        colour from the camera that looks most straight at it. Hidden points are black.
        """
        time = as_time(t_us)
        cloud = cloud.transformed(self._from_vehicle(cloud.frame, time).inverse())
        rgb, best = np.zeros((len(cloud), 3), np.uint8), np.zeros(len(cloud))
        for sample in self.surround(time).values():
            if "image" in sample.modalities:
                local = cloud.transformed(self._into_camera(sample, time))
                projection = project_visible(sample.camera, local, self.dataset.rig)
                seen = np.flatnonzero(projection.visible)
                straightness = local.xyz[seen, 0] / np.linalg.norm(local.xyz[seen], axis=1)
                better = straightness > best[seen]
                rgb[seen[better]] = as_8_bits(sample.image())[projection.pixels()][better]
                best[seen[better]] = straightness[better]
        return rgb, best > 0

    def visible_points(
        self, sample: Sample, *, seconds: float = 0.0, keep_hidden: bool = False
    ) -> PointCloud:
        """The returns that a sample's pixels show, in `camera/<name>`, without hidden ones.

        They are the sample's own, or with `seconds` all those of so long a time around its image.
        With `keep_hidden`, only the points outside the image are left out.
        """
        if sample.scene != self.scene:
            raise RequestError(f"{sample.key} is no frame of {self.scene}: use sample.drive().")
        if half := microseconds("seconds", seconds) // 2:
            time, half = sample.required_time_us(), max(half, _HALF_A_FILE_US)
            cloud = self.accumulate(time - half, time + half, quick=True)
            cloud = cloud.transformed(self._from_vehicle(sample.camera.frame, time))
        else:
            cloud = sample.lidar()
        return cloud[project_visible(sample.camera, cloud, self.dataset.rig, keep_hidden).visible]

    def depth(
        self,
        sample: Sample,
        *,
        seconds: float = 0.0,
        dense: bool = False,
        keep_hidden: bool = False,
    ) -> Floats32:
        """(H, W) metres along the optical axis from `visible_points`; 0 is none.

        `dense` interpolates between returns that are less than 6 degrees apart.
        """
        cloud = self.visible_points(sample, seconds=seconds, keep_hidden=keep_hidden)
        sparse = depth_map(sample.camera, sample.camera.project(cloud))
        return interpolated(sparse, sample.camera) if dense else sparse

    @cached_property
    def _fusion(self) -> Fusion:
        catalog, files = self.dataset.source.catalog, {}
        for camera, rows in self._rows.items():
            times = counted_times(catalog.ids[rows], self._times[camera])
            has_lidar = catalog.modalities[rows] & modality_bits(["lidar"]) > 0
            files[camera] = Timeline.of(rows[has_lidar], times[has_lidar])
        poses = self.given_poses or if_present(lambda: self._bus_poses().local)
        return Fusion(self.scene, Motion(self.dataset.source, files, poses))

    def _from_vehicle(self, frame: str, t_us: int) -> Transform:
        if frame == "world":
            return self.poses().at(t_us)
        return self.dataset.rig.transform(target=frame, source="vehicle")

    def _into_camera(self, sample: Sample, t_us: int) -> Transform:
        """Into a camera at its image's time, from the vehicle a moment earlier or later."""
        step = self._fusion.motion.steps(np.array([t_us]), sample.required_time_us())[0]
        moved = Transform(np.eye(4) if np.isnan(step).any() else step, "vehicle", "vehicle")
        return self._from_vehicle(sample.camera.frame, t_us) @ moved
