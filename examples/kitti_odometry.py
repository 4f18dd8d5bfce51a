"""Add a data set from outside the package: python kitti_odometry.py SEQUENCE_FOLDER OUT"""

import sys
from functools import cached_property
from pathlib import Path

import numpy as np

import tasnir_a2d2 as ta

OPTICAL_FROM_CAMERA = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
LIDAR_Z = 1.73 - 0.82  # KITTI's lidar is 1.73 m above the road, and the frame `vehicle` 0.82 m


@ta.register
class KittiSequence(ta.FileSource):
    """One sequence of KITTI's odometry benchmark, with its left colour camera and its lidar."""

    @classmethod
    def open(cls, store, request):
        if not store.has("calib.txt"):
            return None  # the next reader is asked
        scene, frames = Path(str(store)).name, {}
        for number in (Path(name).stem for name in dict(store.walk()).get("velodyne/", [])):
            files = {"image": f"image_2/{number}.png", "lidar": f"velodyne/{number}.bin"}
            frames[f"{scene}/left/{number}"] = files
        return cls(store, frames, shared_files=["calib.txt"])

    @cached_property
    def rig(self):
        lines = self.shared_file("calib.txt").read().decode().strip().splitlines()
        calib = {line[:2]: np.array(line[3:].split(), float).reshape(3, 4) for line in lines}
        matrix, optical_from_lidar = calib["P2"][:, :3], np.vstack([calib["Tr"], [0, 0, 0, 1]])
        optical_from_lidar[:3, 3] += np.linalg.solve(matrix, calib["P2"][:, 3])
        lidar = ta.Transform.from_parts(
            np.eye(3), [0, 0, LIDAR_Z], target="vehicle", source="lidar/top"
        )
        lidar_from_camera = np.linalg.inv(optical_from_lidar) @ OPTICAL_FROM_CAMERA
        mount = ta.Transform(lidar.matrix @ lidar_from_camera, "vehicle", "camera/left")
        camera = ta.Camera("left", "pinhole", *self.size(0), matrix, np.zeros(5), matrix)
        return ta.Rig({"left": camera}, {"lidar/top": lidar, "camera/left": mount})

    def lidar(self, row):
        points = np.frombuffer(self.file(row, "lidar").read(), "<f4").reshape(-1, 4)
        xyz, reflectance = points[:, :3].astype(float), np.uint8(np.round(points[:, 3] * 255))
        cloud = ta.PointCloud(xyz, reflectance, sensor_names=("top",), frame="lidar/top")
        return self.rig.transform(target="camera/left", source="lidar/top").apply(cloud)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    dataset, out = ta.open(sys.argv[1]), Path(sys.argv[2])
    print(ta.project(dataset, out / "depth", kind="depth"))
    print(ta.visualize(dataset, out / "sheet.png"))
    print(ta.convert(dataset, out / "pack", to="hdf5"))
