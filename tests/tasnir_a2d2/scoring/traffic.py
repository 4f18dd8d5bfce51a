"""Frames with random boxes that all count, and imperfect predictions for each task."""

import csv
import json
import shutil

import cv2
import numpy as np

import tasnir_a2d2 as ta
from tests.support import path_of

SCENES = "20180807_145028", "20180810_142822", "20181107_133258"
FRAME = "camera/front_center"
SIZES = {"Car": (4.4, 1.8, 1.5), "Pedestrian": (0.8, 0.7, 1.7), "Truck": (9, 2.5, 3.2)}


def write_frame(folder, key, boxes, with_points=None):
    """Writes boxes as A2D2 does, and a lidar point in the middle of each of `with_points`."""
    entries = {
        f"box_{number}": {
            "class": box.category,
            "center": box.center.tolist(),
            "size": box.size.tolist(),
            "axis": [0, 0, -1],
            "rot_angle": -box.yaw,
        }
        for number, box in enumerate(boxes)
    }
    label, lidar = folder / path_of(key, "label3D", ".json"), folder / path_of(key, "lidar", ".npz")
    for path in label, lidar:
        path.parent.mkdir(parents=True, exist_ok=True)
    label.write_text(json.dumps(entries))
    points = [box.center for box in (boxes if with_points is None else with_points)]
    np.savez(lidar, points=np.array([*points, (2, 0, -30)], float))


def write_traffic(calibrated, folder, frames=36):
    shutil.copy(calibrated / "cams_lidars.json", folder)
    rng = np.random.default_rng(0)
    for number in range(frames):
        boxes = [random_box(rng) for _ in range(0 if number == 4 else rng.integers(1, 9))]
        # A box on top of another makes predictions compete for both.
        boxes += [shifted(boxes[0], rng, 0.03, None)] if number % 3 == 0 else []
        write_frame(folder, f"{SCENES[number % 3]}/front_center/{number}", boxes)
    return folder


def random_box(rng, category=None, score=None):
    category = category or rng.choice([*SIZES], p=[0.6, 0.3, 0.1])
    metres, bearing = rng.uniform(12, 70), rng.uniform(-0.3, 0.3)
    center = metres * np.cos(bearing), metres * np.sin(bearing), rng.normal(-0.3, 0.1)
    size = rng.uniform(0.9, 1.1, 3) * SIZES[category]
    return ta.Box.from_yaw(str(category), center, size, rng.uniform(-3.1, 3.1), FRAME, score)


def shifted(box, rng, noise, score):
    center, size = box.center + rng.normal(0, noise, 3), box.size * rng.normal(1, 0.03, 3)
    return ta.Box.from_yaw(box.category, center, size, box.yaw + rng.normal(0, 0.05), FRAME, score)


def imperfect_boxes(frames, seed=1):
    """With misses, duplicates, tied scores, an empty frame and a class that has no true box."""
    rng, predictions = np.random.default_rng(seed), {}
    for number, sample in enumerate(frames):
        boxes = [
            shifted(box, rng, rng.choice([0.03, 0.1, 0.7]), rng.integers(3, 11) / 10)
            for box in sample.stored_boxes()
            for _ in range(rng.choice([0, 1, 1, 1, 2]))
        ]
        boxes += [random_box(rng, score=rng.integers(1, 8) / 10) for _ in range(3)]
        boxes += [ta.Box.from_yaw("Bus", (30, 0, 0), (12, 2.5, 3), 0, FRAME, 0.9)]
        predictions[sample.key] = (
            [] if number == 7 else [boxes[i] for i in rng.permutation(len(boxes))]
        )
    return predictions


def imperfect_ids(truth, classes, seed):
    rng = np.random.default_rng(seed)
    wrong = (rng.random(truth.shape) < 0.2) | (truth == ta.IGNORE)
    return np.where(wrong, rng.integers(0, classes, truth.shape), truth).astype(np.uint8)


def imperfect_depth(sample):
    rng, sparse = np.random.default_rng(sample.frame_number), sample.depth()
    dense = cv2.dilate(sparse, np.ones((3, 3), np.uint8))
    return np.where(dense > 0, dense, 30) * rng.lognormal(0.05, 0.2, dense.shape).astype(np.float32)


def imperfect_objects(sample, seed=0):
    """Shifted copies of the stored instances, with duplicates, tied scores and wrong classes."""
    rng, instances = np.random.default_rng([seed, sample.frame_number]), sample.instances()
    detections = []
    for value in np.unique(instances)[1:].tolist():
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            mask = np.roll(instances == value, rng.integers(-1, 2, 2), (0, 1))
            category = (value >> 10) - 1 if rng.random() < 0.9 else int(rng.integers(7))
            left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
            box = left, top, left + width, top + height
            detections.append(ta.Detection(category, rng.integers(2, 11) / 10, box, mask))
    return detections


def ids_of(export):
    with (export / "ids.csv").open() as file:
        return list(csv.DictReader(file))
