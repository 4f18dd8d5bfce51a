"""Points, labels and boxes on a sample's image."""

from collections.abc import Iterable

import cv2
import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.visibility import hidden_points
from devkit.images import as_8_bits
from devkit.sample import Sample
from devkit.taxonomy import Color, Taxonomy
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.colors import point_colors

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
    shown = slice(None) if keep_hidden else ~hidden_points(cloud, sample.source.rig)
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
