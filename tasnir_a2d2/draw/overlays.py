"""Points, labels and boxes on a sample's image.

Colours for points. Scales are fixed, so a colour means the same in every frame.
"""

from collections.abc import Iterable
from functools import cache

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE, Color, Taxonomy
from devkit.errors import MissingError, RequestError, unknown
from devkit.formats.images import as_8_bits
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import hidden_points, project_visible
from tasnir_a2d2.draw import canvas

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
        raise RequestError(unknown("colouring", by, COLORINGS))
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
    projection = project_visible(sample.camera, cloud, sample.rig, keep_hidden)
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


BOX: Color = (255, 255, 255)
BOX_FRONT: Color = (255, 214, 10)
FRONT_EDGES = [1, 5, 9, 10]
"""Those of `EDGES` around the face that a box heads towards."""


def backdrop(sample: Sample) -> UInt8s:
    """The image in 8 bits, or a blank one if the frame has none."""
    return as_8_bits(sample.image()) if "image" in sample.modalities else canvas.blank(*sample.size)


def lidar_overlay(
    sample: Sample,
    color: str = "depth",
    cloud: PointCloud | None = None,
    *,
    keep_hidden: bool = False,
) -> UInt8s:
    """Draw the points that the camera sees on the sample's image.

    Args:
        color: `depth`, `reflectance`, `sensor`, `class` or `image`.
        cloud: Other points than the sample's own, in `camera/<name>`.
        keep_hidden: Draw the hidden points too.
    """
    cloud = sample.lidar() if cloud is None else cloud
    return with_lidar(backdrop(sample), sample, cloud, color, keep_hidden)


def with_lidar(
    picture: UInt8s, sample: Sample, cloud: PointCloud, color: str, keep_hidden: bool = False
) -> UInt8s:
    """Draw a cloud on a picture that has the sample's pixels."""
    colors = point_colors(cloud, color, sample, keep_hidden=True)
    shown = slice(None) if keep_hidden else ~hidden_points(cloud, sample.rig)
    return with_points(picture, sample.camera, cloud[shown], colors[shown])


def with_points(picture: UInt8s, camera: Camera, cloud: PointCloud, colors: UInt8s) -> UInt8s:
    """Nearer points cover farther ones."""
    projection = camera.project(cloud)
    shown = np.flatnonzero(projection.visible)
    shown = shown[np.argsort(-projection.depth[shown], kind="stable")]
    spacing = np.sqrt(camera.width * camera.height / max(len(shown), 1))
    result = picture.copy()
    dots(result, projection.uv[shown], colors[shown], min(camera.width / 600, spacing / 4))
    return result


def dots(picture: UInt8s, uv: Floats, colors: UInt8s | Color, radius: float) -> None:
    """Draw discs in place, all at once; later ones cover earlier ones."""
    reach = int(radius)
    dv, du = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    disc = du * du + dv * dv <= radius * radius
    centres = np.floor(uv + 0.5).astype(np.intp)
    columns, rows = centres[:, :1] + du[disc], centres[:, 1:] + dv[disc]
    height, width = picture.shape[:2]
    inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    # With a pixel as one 3-byte item, NumPy assigns several times as fast.
    pixels = picture.view("V3").reshape(-1, copy=False)
    paint = np.ascontiguousarray(colors, np.uint8).view("V3")
    pixels[(rows * width + columns)[inside]] = np.broadcast_to(paint, inside.shape)[inside]


def with_label(picture: UInt8s, label: UInt8s, taxonomy: Taxonomy, opacity: float = 0.6) -> UInt8s:
    """The picture under the colours of its (H, W) class ids."""
    colors = cv2.applyColorMap(label, taxonomy.palette[:, None])
    return np.asarray(cv2.addWeighted(picture, 1 - opacity, colors, opacity, 0), np.uint8)


def with_boxes(picture: UInt8s, camera: Camera, boxes: Iterable[Box]) -> UInt8s:
    """Each box, with the face that it heads towards in yellow and, if there is room, its name."""
    result, width = picture.copy(), max(1, round(camera.width / 1100))
    outlines = [(box, box.outline(camera)) for box in sorted(boxes, key=lambda b: b.center[0])]
    for _, outline in reversed(outlines):
        canvas.lines(result, outline, BOX, width)
        canvas.lines(result, outline[FRONT_EDGES], BOX_FRONT, width)
    taken = np.zeros(picture.shape[:2], bool)
    for box, outline in outlines:
        uv = outline.reshape(-1, 2)
        if len(seen := uv[((uv >= 0) & (uv < camera.size)).all(axis=1)]):
            left, top = np.maximum(seen.min(axis=0) - (0, 19), 0).astype(int)
            room = taken[top : top + 18, left : left + 8 * len(box.category) + 8]
            if not room.any():
                room[:] = True
                canvas.write(result, box.category, left, top, 13, plate=canvas.BACKGROUND)
    return result
