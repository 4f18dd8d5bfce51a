"""`check` and `stats` as plain scripts. The alignment test tries ten fixed alternatives."""

import json
from pathlib import Path

import cv2
import numpy as np

from benchmarks import careful


class Script(careful.Script):
    def check(self) -> list[bool]:
        return [self.images_agree(n) and self.geometry_agrees(n) for n in range(len(self.stems))]

    def images_agree(self, number: int) -> bool:
        label, image = self.label(number), cv2.imread(self.path(number, "camera", ".png"))
        grey = cv2.pyrDown(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))
        edges = cv2.magnitude(*(cv2.Sobel(grey, cv2.CV_32F, *way) for way in [(1, 0), (0, 1)]))
        half = label[::2, ::2]
        v, u = np.nonzero((half[:-1, :-1] != half[1:, :-1]) | (half[:-1, :-1] != half[:-1, 1:]))
        borders = 2 * np.column_stack([u, v])[::4, None].astype(np.float32)
        alternatives = [
            borders + np.float32([x, y]) for x in (-16, 0, 16) for y in (-16, 0, 16) if x or y
        ]
        alternatives.append(cv2.undistortPoints(borders, self.raw, self.distortion, P=self.pinhole))
        alternatives.append(
            cv2.undistortPoints(alternatives[-1], self.raw, self.distortion, P=self.pinhole)
        )
        own, *others = (cv2.remap(edges, p / 2, None, 1).mean() for p in [borders, *alternatives])
        cv2.imread(self.path(number, "instance", ".png"), cv2.IMREAD_UNCHANGED)
        return bool(label.max() < 255 and own > max(others))

    def geometry_agrees(self, number: int) -> bool:
        with np.load(self.path(number, "lidar", ".npz")) as npz:
            names = "points", "col", "row", "reflectance", "timestamp", "lidar_id"
            xyz, col, row, *_ = (npz[name] for name in names)
        uv = self.pinhole[:2, 2] - self.pinhole.diagonal()[:2] * xyz[:, 1:] / xyz[:, :1]
        agrees = bool(np.abs(uv - np.column_stack([col, row])).max() < 1)
        for box in json.loads(Path(self.path(number, "label3D", ".json")).read_text()).values():
            rotation = cv2.Rodrigues(np.multiply(box["axis"], box["rot_angle"]))[0]
            local = (np.array(box["3d_points"]) - box["center"]) @ rotation
            agrees &= np.allclose(2 * np.abs(local), box["size"], atol=0.02)
        return agrees

    def stats(self) -> tuple[np.ndarray, int, list[float]]:
        pixels, instances, distances = np.zeros(256), 0, []
        for number in range(len(self.stems)):
            label = self.label(number)
            pixels += cv2.calcHist([label], [0], None, [256], [0, 256]).ravel()
            ids = cv2.imread(self.path(number, "instance", ".png"), cv2.IMREAD_UNCHANGED)
            instances += np.count_nonzero(cv2.calcHist([ids], [0], None, [8192], [0, 8192])[1:])
            boxes = json.loads(Path(self.path(number, "label3D", ".json")).read_text()).values()
            distances += [np.hypot(*box["center"][:2]) for box in boxes]
        return pixels, instances, distances
