"""Depth maps from projected points."""

import numpy as np

from devkit.arrays import Floats32
from devkit.geometry.camera import Camera, Projection


def depth_map(camera: Camera, projection: Projection) -> Floats32:
    """(H, W) metres along the optical axis. The nearest return in a pixel wins; 0 is none."""
    rows, columns = projection.pixels()
    flat, depths = rows * camera.width + columns, projection.depth[projection.visible]
    depth = np.zeros(camera.height * camera.width, np.float32)
    depth[flat] = np.inf
    np.minimum.at(depth, flat, depths.astype(np.float32))
    return depth.reshape(camera.height, camera.width)
