"""Points and boxes as tensors, in `camera/<name>`. A mirrored image mirrors them too."""

from typing import Any

import numpy as np
import torch

from devkit.sample import Sample
from devkit.taxonomy import IGNORE


def lidar_fields(sample: Sample, flip: bool, keep_hidden: bool) -> dict[str, Any]:
    """`points` (N, 4), `points_uv` (N, 2), `points_visible` (N,) and `point_labels` (N,)."""
    cloud, camera = sample.lidar(), sample.camera
    points = np.column_stack([cloud.xyz, cloud.reflectance / 255])
    projection = camera.project(cloud)
    visible = projection.visible if keep_hidden else sample.visible()
    uv = projection.uv.copy()
    if flip:
        points[:, 1] *= -1
        uv[:, 0] = camera.width - 1 - uv[:, 0]
    labelled = "label" in sample.modalities
    labels = (
        sample.point_labels(keep_hidden=keep_hidden) if labelled else np.full(len(cloud), IGNORE)
    )
    return {
        "points": torch.tensor(points, dtype=torch.float32),
        "points_uv": torch.tensor(uv, dtype=torch.float32),
        "points_visible": torch.tensor(visible),
        "point_labels": torch.tensor(labels, dtype=torch.int64),
    }


def box_fields(sample: Sample, flip: bool) -> dict[str, Any]:
    """`boxes` (M, 7) of centre, size and yaw, `boxes_2d` (M, 4) and M `box_categories`."""
    boxes = sample.boxes()
    solid = np.reshape([[*box.center, *box.size, box.yaw] for box in boxes], (-1, 7))
    unseen = np.full(4, np.nan)
    flat = np.reshape([unseen if box.box2d is None else box.box2d for box in boxes], (-1, 4))
    if flip:
        solid[:, [1, 6]] *= -1
        flat[:, [0, 2]] = sample.size[0] - 1 - flat[:, [2, 0]]
    return {
        "boxes": torch.tensor(solid, dtype=torch.float32),
        "boxes_2d": torch.tensor(flat, dtype=torch.float32),
        "box_categories": [box.category for box in boxes],
    }
