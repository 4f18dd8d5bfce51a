"""The peer: what a careful user writes with OpenCV and NumPy, tables and maps made only once."""

import json
import os
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np


class Script:
    def __init__(self, folder: Path) -> None:
        self.stems = sorted(str(p)[:-4] for p in folder.glob("*/camera/*/*.png"))
        camera = json.loads((folder / "cams_lidars.json").read_text())["cameras"]["front_center"]
        keys = "CamMatrixOriginal", "Distortion", "CamMatrix"
        self.raw, self.distortion, self.pinhole = (np.array(camera[key]) for key in keys)

    @cached_property
    def table(self) -> np.ndarray:
        data = Path(os.environ["A2D2_TEST_DATA"])
        classes = (data / "a2d2/camera_lidar_semantic/class_list.json").read_text()
        table = np.full(1 << 24, 255, np.uint8)
        for number, color in enumerate(json.loads(classes)):
            table[int(color[1:], 16)] = number
        return table

    @cached_property
    def maps(self) -> tuple[np.ndarray, np.ndarray]:
        lens = self.raw, self.distortion, None, self.pinhole
        return cv2.initUndistortRectifyMap(*lens, (1920, 1208), cv2.CV_16SC2)

    def path(self, index: int, kind: str, suffix: str) -> str:
        stem = self.stems[index].replace("/camera/", f"/{kind}/")
        return stem.replace("_camera_", f"_{kind}_") + suffix

    def image(self, index: int) -> np.ndarray:
        return cv2.imread(self.path(index, "camera", ".png"))

    def label(self, index: int) -> np.ndarray:
        bgra = cv2.cvtColor(cv2.imread(self.path(index, "label", ".png")), cv2.COLOR_BGR2BGRA)
        return self.table.take(bgra.view(np.uint32)[..., 0] & 0xFFFFFF)

    def lidar(self, index: int) -> list[np.ndarray]:
        with np.load(self.path(index, "lidar", ".npz")) as npz:
            return [npz[key] for key in ("points", "reflectance", "timestamp", "lidar_id")]

    def frame(self, index: int) -> tuple[object, ...]:
        return self.image(index), self.label(index), self.lidar(index)

    def undistorted(self, index: int) -> tuple[object, ...]:
        image = cv2.remap(self.image(index), *self.maps, cv2.INTER_LINEAR)
        label = cv2.remap(self.label(index), self.maps[0], None, cv2.INTER_NEAREST)
        return image, label, self.lidar(index)

    def half_size(self, index: int) -> tuple[object, ...]:
        image, label, lidar = self.undistorted(index)
        image = cv2.resize(image, (960, 604), interpolation=cv2.INTER_AREA)
        return image, cv2.resize(label, (960, 604), interpolation=cv2.INTER_NEAREST_EXACT), lidar

    def project(self, xyz: np.ndarray) -> np.ndarray:
        optical = np.column_stack([-xyz[:, 1], -xyz[:, 2], xyz[:, 0]])
        return cv2.projectPoints(optical, np.zeros(3), np.zeros(3), self.raw, self.distortion)[0]

    def pixels(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows, columns and points of those inside the image, far ones first."""
        xyz = np.load(self.path(index, "lidar", ".npz"))["points"]
        xyz = xyz[np.argsort(-xyz[:, 0])]
        columns, rows = np.rint(self.project(xyz)[:, 0]).astype(int).T
        inside = (columns >= 0) & (columns < 1920) & (rows >= 0) & (rows < 1208)
        return rows[inside], columns[inside], xyz[inside]

    def point_labels(self, index: int) -> np.ndarray:
        rows, columns, _ = self.pixels(index)
        return self.label(index)[rows, columns]

    def depth(self, index: int) -> np.ndarray:
        rows, columns, xyz = self.pixels(index)
        depth = np.zeros((1208, 1920), np.float32)
        depth[rows, columns] = xyz[:, 0]
        return depth

    def overlay(self, index: int) -> np.ndarray:
        image, (rows, columns, xyz) = self.image(index), self.pixels(index)
        shades = (255 - xyz[:, 0] * 3).clip(0, 255).astype(np.uint8)
        colors = cv2.applyColorMap(shades, cv2.COLORMAP_TURBO).reshape(-1, 3).tolist()
        for row, column, color in zip(rows.tolist(), columns.tolist(), colors, strict=True):
            cv2.circle(image, (column, row), 3, color, -1)
        return image

    def instances(self, index: int) -> np.ndarray:
        label, instances, count = self.label(index), np.zeros((1208, 1920), np.uint16), 0
        for number in np.flatnonzero(np.bincount(label.ravel())[:17]):
            found, regions = cv2.connectedComponents((mask := label == number).view(np.uint8))
            instances[mask] = regions[mask] + count
            count += found - 1
        return instances

    def boxes(self, index: int) -> list[object]:
        """With their outline in raw pixels, as ours have."""
        entries = json.loads(Path(self.path(index, "label3D", ".json")).read_text()).values()
        edges = [(i, i // 4 * 4 + (i + 1) % 4) for i in range(8)] + [(i, i + 4) for i in range(4)]
        along, boxes = np.linspace(0, 1, 33)[:, None, None], []
        for entry in entries:
            start, end = np.array(entry["3d_points"])[np.transpose(edges)]
            uv = self.project((start + (end - start) * along).reshape(-1, 3))[:, 0]
            rotation = cv2.Rodrigues(np.array(entry["axis"]) * entry["rot_angle"])[0]
            boxes.append((entry, rotation, uv.min(axis=0), uv.max(axis=0)))
        return boxes
