"""Scores boxes with nuscenes-devkit. The argument is a JSON file of truth and predictions."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from nuscenes.eval.common.data_classes import EvalBoxes
from nuscenes.eval.common.utils import center_distance
from nuscenes.eval.detection.algo import accumulate, calc_ap, calc_tp
from nuscenes.eval.detection.data_classes import DetectionBox


def as_boxes(frames):
    boxes = EvalBoxes()
    for key, rows in frames.items():
        boxes.add_boxes(key, [as_box(key, *row) for row in rows])
    return boxes


def as_box(key, name, x, y, z, length, width, height, yaw, score):
    turn = np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
    box = DetectionBox(key, (x, y, z), (width, length, height), turn, detection_score=float(score))
    box.detection_name = name  # the constructor takes only nuScenes' own classes
    return box


truth, predicted = map(as_boxes, json.loads(Path(sys.argv[1]).read_text()))
start, result = time.perf_counter(), {}
for name in sorted({box.detection_name for box in truth.all}):
    curves = {m: accumulate(truth, predicted, name, center_distance, m) for m in (0.5, 1, 2, 4)}
    result[name] = {
        "ap_center": 100 * np.mean([calc_ap(curve, 0.1, 0.1) for curve in curves.values()]),
        "translation_error": calc_tp(curves[2], 0.1, "trans_err"),
        "size_error": calc_tp(curves[2], 0.1, "scale_err"),
        "heading_error": calc_tp(curves[2], 0.1, "orient_err"),
    }
print(json.dumps({"by_class": result, "seconds": time.perf_counter() - start}))
