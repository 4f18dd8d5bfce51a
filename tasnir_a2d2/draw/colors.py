"""Colours for points. Scales are fixed, so a colour means the same in every frame."""

from functools import cache

import cv2
import numpy as np

from devkit.arrays import Array, UInt8s
from devkit.errors import MissingError, unknown
from devkit.geometry.cloud import PointCloud
from devkit.geometry.visibility import project_visible
from devkit.images import as_8_bits
from devkit.sample import Sample
from devkit.taxonomy import IGNORE, Color

UNKNOWN: Color = (128, 128, 128)
NEAR_M, FAR_M = 2.0, 80.0
LOW_M, HIGH_M = -1.6, 6.0
SENSORS: dict[str, Color] = {
    "front_center": (255, 214, 10),
    "front_left": (48, 209, 88),
    "front_right": (255, 69, 58),
    "rear_left": (64, 200, 255),
    "rear_right": (218, 143, 255),
}
_BROWN_TO_GREEN = -1  # beside OpenCV's colour maps, which have none that diverges
COLORINGS = ("depth", "reflectance", "sensor", "class", "image")


def on_scale(values: Array, low: float, high: float, colormap: int = cv2.COLORMAP_TURBO) -> UInt8s:
    """RGB for values of any shape; grey for NaN."""
    steps = np.nan_to_num(((values - low) * (255 / (high - low))).clip(0, 255), nan=256)
    return np.asarray(_table(colormap).take(steps.astype(np.intp), axis=0))


def by_distance(metres: Array) -> UInt8s:
    """From red at 2 m to blue at 80 m, on a logarithmic scale."""
    span = np.log(FAR_M / NEAR_M)  # the scale's darkest ends would vanish on a dark ground
    shares = np.log(metres.clip(NEAR_M, FAR_M) / NEAR_M) / span
    return on_scale(shares, 1.1, -0.05)


def by_vegetation(index: Array, limit: float) -> UInt8s:
    """From brown at minus the limit, through white, to green at the limit; grey for NaN."""
    return on_scale(index, -limit, limit, _BROWN_TO_GREEN)


def by_height(metres: Array) -> UInt8s:
    """For heights above the vehicle's origin."""
    return on_scale(metres.clip(-1, HIGH_M - 0.5), LOW_M, HIGH_M)


def point_colors(
    cloud: PointCloud, by: str, sample: Sample | None = None, keep_hidden: bool = False
) -> UInt8s:
    """Return (N, 3) RGB. With a sample, the cloud is in its camera's frame.

    A hidden point has no class and no image colour, so it is grey unless `keep_hidden` is set.
    """
    if by == "depth":
        return by_distance(cloud.xyz[:, 0] if sample else np.linalg.norm(cloud.xyz, axis=1))
    if by == "reflectance":  # diffuse surfaces reach 100; only retroreflectors go beyond
        return on_scale(np.sqrt(cloud.reflectance, dtype=np.float32), -1, 11, cv2.COLORMAP_PLASMA)
    if by == "sensor":
        spare = list(SENSORS.values())
        colors = [SENSORS.get(n, spare[i % len(spare)]) for i, n in enumerate(cloud.sensor_names)]
        return np.array(colors, np.uint8)[cloud.sensor_id]
    if by not in COLORINGS:
        raise unknown("colouring", by, COLORINGS)
    if sample is None:
        raise MissingError(f"Colouring by {by} needs a sample.")
    if by == "class":
        return _by_class(sample, keep_hidden)
    return _by_image(cloud, sample, keep_hidden)


def _by_class(sample: Sample, keep_hidden: bool) -> UInt8s:
    palette = sample.taxonomy.palette
    palette[IGNORE] = UNKNOWN
    return palette[sample.point_labels(keep_hidden=keep_hidden)]


def _by_image(cloud: PointCloud, sample: Sample, keep_hidden: bool) -> UInt8s:
    projection = project_visible(sample.camera, cloud, sample.source.rig, keep_hidden)
    colors = np.full((len(cloud), 3), UNKNOWN, np.uint8)
    colors[projection.visible] = as_8_bits(sample.image())[projection.pixels()]
    return colors


@cache
def _table(colormap: int) -> UInt8s:
    if colormap == _BROWN_TO_GREEN:
        stops = [(70, 35, 5), (190, 130, 50), (245, 243, 230), (70, 165, 70), (0, 60, 25)]
        ramp = [
            np.interp(range(256), np.linspace(0, 255, 5), band) for band in zip(*stops, strict=True)
        ]
        return np.vstack([np.transpose(ramp), UNKNOWN]).astype(np.uint8)
    bgr = cv2.applyColorMap(np.arange(256, dtype=np.uint8), colormap).reshape(256, 3)
    return np.vstack([bgr[:, ::-1], UNKNOWN]).astype(np.uint8)
