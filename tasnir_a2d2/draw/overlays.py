"""Colour scales, and overlays of lidar points, labels and boxes on a camera image.

The scales are fixed, so a colour means the same in every frame.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s, UInt16s
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE, Color, Taxonomy
from devkit.errors import MissingError, RequestError, unknown
from devkit.formats.images import as_8_bits
from devkit.geometry.box import Box
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import hidden_points, project_visible
from tasnir_a2d2.draw import canvas

COLORINGS = ("depth", "reflectance", "sensor", "class", "image")
NEAR_M, FAR_M = 2.0, 80.0  # the ends of the depth scale
_LOW_M, _HIGH_M = -1.6, 6.0  # the ends of the height scale
_BROWN_TO_GREEN = -1  # the id of our own colour map, since OpenCV has no diverging one
UNKNOWN: Color = (128, 128, 128)
SENSORS: dict[str, Color] = {
    "front_center": (255, 214, 10),
    "front_left": (48, 209, 88),
    "front_right": (255, 69, 58),
    "rear_left": (64, 200, 255),
    "rear_right": (218, 143, 255),
}
BOX: Color = (255, 255, 255)
BOX_FRONT: Color = (255, 214, 10)
FRONT_EDGES = [1, 5, 9, 10]
"""The indices in `devkit.geometry.box.EDGES` of the edges around a box's front face."""
BoxColors = Color | Sequence[Color] | UInt8s
"""One RGB colour for all boxes, or one for each box."""
Legend = list[tuple[str, Color]]


def by_value(values: Array, low: float, high: float, colormap: int = cv2.COLORMAP_TURBO) -> UInt8s:
    """Map values of any shape from low..high to RGB, with a colour map. NaN becomes grey."""
    steps = np.nan_to_num(((values - low) * (255 / (high - low))).clip(0, 255), nan=256)
    return np.asarray(_lookup_table(colormap).take(steps.astype(np.intp), axis=0))


@cache
def _lookup_table(colormap: int) -> UInt8s:
    """Build the (257, 3) RGB table of a colour map. Its last row is the colour of NaN."""
    if colormap == _BROWN_TO_GREEN:
        stops = [(70, 35, 5), (190, 130, 50), (245, 243, 230), (70, 165, 70), (0, 60, 25)]
        ramp = [np.interp(range(256), np.linspace(0, 255, 5), band) for band in np.transpose(stops)]
        return np.vstack([np.transpose(ramp), UNKNOWN]).astype(np.uint8)
    bgr = cv2.applyColorMap(np.arange(256, dtype=np.uint8), colormap).reshape(256, 3)
    return np.vstack([bgr[:, ::-1], UNKNOWN]).astype(np.uint8)


def by_distance(metres: Array) -> UInt8s:
    """Map distances to RGB, from red at 2 m to blue at 80 m, on a logarithmic scale."""
    shares = np.log(metres.clip(NEAR_M, FAR_M) / NEAR_M) / np.log(FAR_M / NEAR_M)
    return by_value(shares, 1.1, -0.05)  # the darkest ends would vanish on a dark background


def by_vegetation(index: Array, limit: float) -> UInt8s:
    """Map a vegetation index to RGB: brown at -limit, white at 0, green at limit, grey for NaN."""
    return by_value(index, -limit, limit, _BROWN_TO_GREEN)


def by_height(metres: Array) -> UInt8s:
    """Map heights in metres above the vehicle's origin to RGB, from blue (low) to red (high)."""
    return by_value(metres.clip(-1, _HIGH_M - 0.5), _LOW_M, _HIGH_M)


def point_colors(
    cloud: PointCloud, by: str, sample: Sample | None = None, keep_hidden: bool = False
) -> UInt8s:
    """Choose a colour for each point of a cloud.

    Args:
        cloud: N points. If a sample is given, they are in its `camera/<name>` frame.
        by: One of `COLORINGS`.
        sample: The frame whose points these are. `class` and `image` need it.
        keep_hidden: Give a hidden point the class or image colour of its pixel instead of grey.

    Returns:
        (N, 3) uint8 RGB.

    Raises:
        RequestError: The colouring is unknown.
        MissingError: The colouring needs a sample, or a modality that the sample lacks.
    """
    if by == "depth":
        return by_distance(cloud.xyz[:, 0] if sample else np.linalg.norm(cloud.xyz, axis=1))
    if by == "reflectance":
        return _by_reflectance(cloud.reflectance)
    if by == "sensor":
        return _sensor_colors(cloud)[cloud.sensor_id]
    if by not in COLORINGS:
        raise RequestError(unknown("colouring", by, COLORINGS))
    if sample is None:
        raise MissingError(f"Colouring by {by} needs a sample.")
    if by == "class":
        return class_colors(sample.point_labels(keep_hidden=keep_hidden), sample.taxonomy)
    return _by_image(cloud, sample, keep_hidden)


def _by_reflectance(values: Array) -> UInt8s:
    # Diffuse surfaces reach 100, and only retroreflectors exceed it.
    return by_value(np.sqrt(values, dtype=np.float32), -1, 11, cv2.COLORMAP_PLASMA)


def _sensor_colors(cloud: PointCloud) -> UInt8s:
    others = list(SENSORS.values())
    colors = [SENSORS.get(n, others[i % len(others)]) for i, n in enumerate(cloud.sensor_names)]
    return np.array(colors, np.uint8)


def class_colors(ids: UInt8s, taxonomy: Taxonomy) -> UInt8s:
    """Look up the colours of points' class ids. A point without a class is grey."""
    palette = taxonomy.palette
    palette[IGNORE] = UNKNOWN
    return palette[ids]


def _by_image(cloud: PointCloud, sample: Sample, keep_hidden: bool) -> UInt8s:
    projection = project_visible(sample.camera, cloud, sample.rig, keep_hidden)
    colors = np.full((len(cloud), 3), UNKNOWN, np.uint8)
    colors[projection.visible] = as_8_bits(sample.image())[projection.pixels()]
    return colors


def point_legend(cloud: PointCloud, by: str, sample: Sample | None = None) -> Legend:
    """List what the colours of `point_colors` mean."""
    if by == "class" and sample:
        return class_legend(sample.point_labels(), sample.taxonomy, ("no class", UNKNOWN))
    if by == "depth":
        metres = np.array([NEAR_M, 5, 10, 20, 40, FAR_M])
        names, colors = [f"{value:g} m" for value in metres], by_distance(metres)
    elif by == "reflectance":
        values = np.array([0, 10, 25, 50, 100])
        names, colors = list(map(str, values)), _by_reflectance(values)
    elif by == "sensor":
        names, colors = list(cloud.sensor_names), _sensor_colors(cloud)
    else:
        return [("not seen by a camera", UNKNOWN)]
    return [(name, (r, g, b)) for name, (r, g, b) in zip(names, colors.tolist(), strict=True)]


def class_legend(
    ids: UInt8s, taxonomy: Taxonomy, ignored: tuple[str, Color] = ("ignored", (0, 0, 0))
) -> Legend:
    """List the classes among some ids with their colours, with the most frequent first."""
    counts = np.bincount(ids.ravel(), minlength=256)
    present = [i for i in np.argsort(-counts, kind="stable") if counts[i] and i != IGNORE]
    entries = [(taxonomy.names[i], taxonomy.colors[i]) for i in present]
    return entries + [ignored] * bool(counts[IGNORE])


def fitted(sample: Sample, side: int) -> Sample:
    """Resize a sample so that its longer side has this many pixels."""
    width, height = (max(1, round(length * side / max(sample.size))) for length in sample.size)
    return sample.resized(width=width, height=height)


def image_or_blank(sample: Sample) -> UInt8s:
    """Read a sample's image as 8-bit RGB, or make a blank image if the frame has none."""
    return as_8_bits(sample.image()) if "image" in sample.modalities else canvas.blank(*sample.size)


def lidar_overlay(
    sample: Sample,
    color: str = "depth",
    cloud: PointCloud | None = None,
    *,
    keep_hidden: bool = False,
) -> UInt8s:
    """Draw the lidar points that the camera sees on a sample's image.

    Args:
        sample: The frame. If it has no image, the points are drawn on a dark background.
        color: What the colours show: `depth`, `reflectance`, `sensor`, `class` or `image`.
        cloud: Points in `camera/<name>`, in metres, to draw instead of the sample's own. The
            colouring `class` works only with the sample's own points.
        keep_hidden: Draw the points that nearer objects hide from the camera too.

    Returns:
        (H, W, 3) uint8 RGB, in the sample's pixels.

    Raises:
        MissingError: The frame lacks the lidar, the calibration, or what the colouring needs.
        RequestError: The colouring is unknown, or is `class` for other points.
    """
    if cloud is None:
        cloud = sample.lidar()
    elif color == "class" and not np.array_equal(cloud.xyz, sample.lidar().xyz):
        raise RequestError("Only the sample's own points have a class. Choose another colouring.")
    return with_lidar(image_or_blank(sample), sample, cloud, color, keep_hidden)


def with_lidar(
    image: UInt8s, sample: Sample, cloud: PointCloud, color: str, keep_hidden: bool = False
) -> UInt8s:
    """Draw a cloud in `camera/<name>` on a copy of an image that has the sample's pixels."""
    colors = point_colors(cloud, color, sample, keep_hidden=True)
    shown = slice(None) if keep_hidden else ~hidden_points(cloud, sample.rig)
    return with_points(image, sample.camera, cloud[shown], colors[shown])


def with_points(picture: UInt8s, camera: Camera, cloud: PointCloud, colors: UInt8s) -> UInt8s:
    """Draw points on a copy of an image. Nearer points cover farther ones.

    Args:
        picture: (H, W, 3) uint8 RGB, in the camera's pixels.
        camera: The camera that projects the points.
        cloud: N points in the camera's frame, in metres. Hidden points are not removed.
        colors: (N, 3) uint8 RGB, with one row for each point.

    Returns:
        The new (H, W, 3) uint8 RGB image.

    Raises:
        RequestError: The cloud is not in the camera's coordinate frame.
    """
    projection = camera.project(cloud)
    shown = np.flatnonzero(projection.visible)
    shown = shown[np.argsort(-projection.depth[shown], kind="stable")]
    spacing = np.sqrt(camera.width * camera.height / max(len(shown), 1))
    result = picture.copy()
    dots(result, projection.uv[shown], colors[shown], min(camera.width / 600, spacing / 4))
    return result


def dots(image: UInt8s, uv: Floats, colors: UInt8s | Color, radius: float) -> None:
    """Draw discs at (N, 2) pixel coordinates in place. Later discs cover earlier ones."""
    extent = int(radius)
    dv, du = np.mgrid[-extent : extent + 1, -extent : extent + 1].reshape(2, -1)
    disc = du * du + dv * dv <= radius * radius
    centres = np.floor(uv + 0.5).astype(np.intp)
    columns, rows = centres[:, :1] + du[disc], centres[:, 1:] + dv[disc]
    height, width = image.shape[:2]
    inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    # NumPy assigns several times faster if each pixel is one item of 3 bytes.
    pixels = image.view("V3").reshape(-1, copy=False)
    paint = np.ascontiguousarray(colors, np.uint8).view("V3")
    pixels[(rows * width + columns)[inside]] = np.broadcast_to(paint, inside.shape)[inside]


def with_label(picture: UInt8s, label: UInt8s, taxonomy: Taxonomy, opacity: float = 0.6) -> UInt8s:
    """Blend the class colours of a semantic label over an image.

    Args:
        picture: (H, W, 3) uint8 RGB.
        label: (H, W) uint8 class ids, with 255 for ignore, which is drawn in black.
        taxonomy: The taxonomy of the ids, which gives the colours.
        opacity: The weight of the class colours, from 0 to 1.

    Returns:
        The new (H, W, 3) uint8 RGB image.
    """
    colors = cv2.applyColorMap(label, taxonomy.palette[:, None])
    return np.asarray(cv2.addWeighted(picture, 1 - opacity, colors, opacity, 0), np.uint8)


def with_instances(picture: UInt8s, instances: UInt16s, opacity: float = 1) -> UInt8s:
    """Blend a colour for each instance id over a copy of an image. The id 0 is left clear."""
    blended = cv2.addWeighted(picture, 1 - opacity, _id_colors().take(instances, 0), opacity, 0)
    return np.asarray(cv2.copyTo(blended, (instances > 0).view(np.uint8), picture.copy()), np.uint8)


@cache
def _id_colors() -> UInt8s:
    return by_value(np.arange(1 << 16) * 0.618034 % 1, 0, 1)  # the golden ratio spreads the ids


def edge_colors(colors: BoxColors | None, count: int) -> list[tuple[Color, Color]]:
    """List the colour of each box and that of its front face, by default white and yellow."""
    if colors is None:
        return [(BOX, BOX_FRONT)] * count
    rgb = np.asarray(colors)
    fits = rgb.shape in ((3,), (count, 3)) or rgb.size == count == 0
    if not fits or (rgb.size and (rgb.dtype.kind not in "iu" or rgb.min() < 0 or rgb.max() > 255)):
        raise RequestError(
            f"Give one colour, or one for each of the {count} boxes, as red, green and blue "
            f"integers from 0 to 255, not {colors!r:.60}."
        )
    rows = np.broadcast_to(rgb.reshape(-1, 3), (count, 3)).tolist()
    return [((r, g, b), (r, g, b)) for r, g, b in rows]


def box_name(box: Box) -> str:
    """Return a box's category, followed by its score if it is a prediction."""
    return box.category if box.score is None else f"{box.category} {box.score:.2f}"


def with_boxes(
    picture: UInt8s,
    camera: Camera,
    boxes: Iterable[Box],
    colors: BoxColors | None = None,
    *,
    names: bool = True,
) -> UInt8s:
    """Draw 3D boxes on a copy of an image.

    Args:
        picture: (H, W, 3) uint8 RGB, in the camera's pixels.
        camera: The camera that projects the boxes.
        boxes: Boxes in the camera's frame, as `Sample.boxes()` returns them.
        colors: One RGB colour for all boxes, or one for each. The front face then has thicker
            lines, and later boxes cover earlier ones. By default a box is white, and its front
            face is yellow.
        names: Write each box's category and score above it, unless the text would cover that of a
            nearer box.

    Returns:
        The new (H, W, 3) uint8 RGB image.

    Raises:
        RequestError: A box is not in the camera's coordinate frame, or the colours do not fit.
    """
    result, width, boxes = picture.copy(), max(1, round(camera.width / 1100)), list(boxes)
    colored = zip(boxes, edge_colors(colors, len(boxes)), strict=True)
    given = [(box, box.outline(camera), pair) for box, pair in colored]
    outlines = sorted(given, key=lambda item: item[0].center[0])
    for _, outline, (color, front) in outlines[::-1] if colors is None else given:
        canvas.lines(result, outline, color, width)
        canvas.lines(result, outline[FRONT_EDGES], front, width + (front == color))
    taken = np.zeros(picture.shape[:2], bool)
    for box, outline, (color, _) in outlines if names else ():
        uv, name = outline.reshape(-1, 2), box_name(box)
        if len(seen := uv[((uv >= 0) & (uv < camera.size)).all(axis=1)]):
            left, top = np.maximum(seen.min(axis=0) - (0, 19), 0).astype(int)
            text_area = taken[top : top + 18, left : left + 8 * len(name) + 8]
            if not text_area.any():
                text_area[:] = True
                ink = canvas.INK if colors is None else color
                canvas.write(result, name, left, top, 13, ink, canvas.BACKGROUND)
    return result
