"""Overview pages: the sheet of one frame, and the surround view of a drive at one time."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from devkit.core.sample import Sample
from devkit.errors import MissingError, if_present
from devkit.formats.images import as_8_bits, as_rgb
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.depth import hidden_points
from devkit.geometry.rig import ROAD_Z, Rig
from tasnir_a2d2.draw import canvas, overlays
from tasnir_a2d2.draw.birds_eye import birds_eye

if TYPE_CHECKING:
    from tasnir_a2d2.draw.moments import DriveMoment

_DEPTH_SCALE = f"depth, {overlays.NEAR_M:g} m (red) to {overlays.FAR_M:g} m (blue)"
MOSAIC = ("front_left", "front_center", "front_right", "side_left", "rear_center", "side_right")
_TILE_WIDTH = 640
_WIDTH = 3 * _TILE_WIDTH + 2 * canvas.GAP  # of the surround page and its panorama
_TOP, _BOTTOM = np.radians(23), np.radians(-26)  # the elevations of the panorama's edges
_HEIGHT = round(_WIDTH * (_TOP - _BOTTOM) / (2 * np.pi))
_EYE = np.array([0.65, 0, 0.94])  # the panorama's viewpoint, in the middle of the cameras
_STITCH_M = 15.0  # the cameras are apart, so their images match at one distance only
_FEATHER = 0.08  # the share of an image's size over which it fades out
_Tiles = Mapping[str, tuple[Sample, UInt8s]]  # each camera's resized sample and its image


def sheet(sample: Sample, color: str = "depth", panel_width: int = 960) -> UInt8s:
    """Draw everything that a frame has on one page.

    The panels show the image, the NIR image with NDVI and EVI, the label with its legend, the
    lidar points and boxes on the image, and a bird's-eye view.

    Args:
        sample: The frame.
        color: The colouring of the points: `depth`, `reflectance`, `sensor`, `class` or `image`.
        panel_width: The longer side of each panel, in pixels.

    Returns:
        The page, as (H, W, 3) uint8 RGB.

    Raises:
        MissingError: The frame has nothing to draw, or lacks what the colouring needs.
        RequestError: The colouring is unknown.
    """
    has = set(sample.modalities)
    if not has & {"image", "nir", "label", "instances", "lidar", "boxes"}:
        raise MissingError(f"{sample.key} has nothing to draw.")
    sample = sample.cached()
    small = overlays.fitted(sample, panel_width)
    image, label = overlays.image_or_blank(small), small.label() if "label" in has else None
    panels = [*_pixel_panels(small, image, label)]
    # Without a calibration, show only the images. If there are none, let the error be raised.
    is_calibrated = if_present(lambda: sample.camera) is not None
    if has & {"lidar", "boxes"} and (is_calibrated or not panels):
        panels += _geometry_panels(small, image, color)
    columns = 3 if len(panels) > 4 else 2
    body = canvas.grid([canvas.titled(panel, title) for title, panel in panels], columns)
    parts = [canvas.heading(sample.key, body.shape[1]), body]
    if label is not None:
        parts.append(canvas.legend(overlays.class_legend(label, sample.taxonomy), body.shape[1]))
    return canvas.page(parts)


def _pixel_panels(
    sample: Sample, image: UInt8s, label: UInt8s | None
) -> Iterator[tuple[str, UInt8s]]:
    """Yield the title and image of each panel that needs no calibration."""
    has = set(sample.modalities)
    if "image" in has:
        yield "VIS" if "nir" in has else "image", image
    if "nir" in has:
        yield "NIR", as_rgb(as_8_bits(sample.nir()))
    if {"image", "nir"} <= has:
        yield "NDVI, -1 (brown) to 1 (green)", overlays.by_vegetation(sample.ndvi(), 1)
        # Nearly all of the EVI lies within a third of 0, though it can reach 2.
        yield "EVI, -1/3 (brown) to 1/3 (green)", overlays.by_vegetation(sample.evi(), 1 / 3)
    if label is not None:
        blended = overlays.with_label(image, label, sample.taxonomy, 0.65 if "image" in has else 1)
        yield f"labels ({sample.taxonomy.name})", blended
    elif "instances" in has:
        yield "instances", overlays.with_instances(image, sample.instances())


def _geometry_panels(sample: Sample, image: UInt8s, color: str) -> Iterator[tuple[str, UInt8s]]:
    """Yield the title and image of the lidar and box overlay, and of the bird's-eye view."""
    has, titles = set(sample.modalities), []
    cloud = sample.lidar() if "lidar" in has else None
    if cloud is not None:
        image = overlays.with_lidar(image, sample, cloud, color)
        titles.append(f"lidar by {_DEPTH_SCALE if color == 'depth' else color}")
    if "boxes" in has:
        image = overlays.with_boxes(image, sample.camera, boxes := sample.boxes())
        titles.append(f"{len(boxes)} box{'es' * (len(boxes) != 1)}")
    yield "; ".join(titles), image
    by = "" if cloud is None else ", by class" if "label" in has else ", by height"
    yield f"from above{by}", from_above(sample, sample.size, cloud)


def from_above(sample: Sample, size: tuple[int, int], cloud: PointCloud | None = None) -> UInt8s:
    """Draw a frame's boxes and lidar from above. `cloud` is its `lidar()`, if that was read."""
    has, colors = set(sample.modalities), None
    if "lidar" in has:
        cloud = sample.lidar() if cloud is None else cloud
        colors = overlays.point_colors(cloud, "class", sample) if "label" in has else None
        cloud = sample.transform_into("vehicle").apply(cloud)
    return birds_eye(cloud, sample.boxes("vehicle") if "boxes" in has else [], colors, size=size)


def surround_page(moment: "DriveMoment", color: str = "depth", show: str = "surround") -> UInt8s:
    """Draw all cameras of a drive at one time on one page.

    Args:
        moment: The drive and the time.
        color: One of the moment's `colorings`, for the lidar points.
        show: `mosaic`, `panorama`, or `surround` for both of them and a bird's-eye view.

    Returns:
        The page, as (H, W, 3) uint8 RGB.
    """
    tiles = {n: tile for n, s in moment.samples.items() if (tile := if_present(partial(_tile, s)))}
    rig = if_present(lambda: moment.drive.dataset.rig)
    cloud = moment.cloud if rig else None
    colors = moment.colors(color) if cloud else None
    parts = [canvas.heading(_caption(moment), _WIDTH)]
    if show in ("surround", "mosaic"):  # a mosaic alone also shows the lidar points
        parts.append(_mosaic(tiles, cloud if show == "mosaic" else None, colors))
    if show == "panorama" or (show == "surround" and rig):
        panorama = _panorama(tiles, moment.drive.dataset.rig, cloud, colors)
        title = f"panorama; lidar by {color}" if cloud else "panorama"
        parts.append(canvas.titled(panorama, title))
    if show == "surround" and cloud:
        title = f"one sweep from above, by height: {len(cloud):,} points"
        parts.append(canvas.titled(birds_eye(cloud, size=(_WIDTH, 520), range_m=70), title))
    return canvas.page(parts)


def _caption(moment: "DriveMoment") -> str:
    signals = if_present(lambda: moment.drive.bus.at(moment.time_us)) or {}
    speed, steering = (signals.get(n, np.nan) for n in ("vehicle_speed", "steering_wheel_angle"))
    facts = [f"{speed * 3.6:.0f} km/h"] * bool(np.isfinite(speed))
    facts += [f"steering wheel {np.degrees(steering):+.0f} deg"] * bool(np.isfinite(steering))
    return "     ".join([moment.title, *facts])


def _tile(sample: Sample) -> tuple[Sample, UInt8s]:
    width, height = sample.size
    small = sample.resized(width=_TILE_WIDTH, height=max(1, round(height * _TILE_WIDTH / width)))
    return small, overlays.image_or_blank(small)


def _mosaic(tiles: _Tiles, cloud: PointCloud | None, colors: UInt8s | None) -> UInt8s:
    height = max((image.shape[0] for _, image in tiles.values()), default=403)
    panels = []
    for name in MOSAIC:
        if name not in tiles:
            panels.append(canvas.titled(canvas.blank(_TILE_WIDTH, height), f"{name}: no frame"))
            continue
        sample, image = tiles[name]
        if cloud and colors is not None:
            seen = sample.transform_into("vehicle").inverse().apply(cloud)
            shown = ~hidden_points(seen, sample.rig)
            image = overlays.with_points(image, sample.camera, seen[shown], colors[shown])
        panels.append(canvas.titled(image, name))
    return canvas.grid(panels, 3)


def _panorama(tiles: _Tiles, rig: Rig, cloud: PointCloud | None, colors: UInt8s | None) -> UInt8s:
    """Stitch the cameras into a 360° image, with the driving direction in the middle."""
    total = np.full((_HEIGHT, _WIDTH, 3), canvas.PANEL, np.float32) * 1e-4
    weights = np.full((_HEIGHT, _WIDTH, 1), 1e-4, np.float32)
    for sample, image in tiles.values():
        if "image" in sample.modalities:
            mount = rig.transform(target=sample.camera.frame, source="vehicle").matrix.tobytes()
            uv, weight = _stitching_maps(sample.camera, mount)
            warped = cv2.remap(image, uv, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
            total += warped * weight
            weights += weight
    panorama = (total / weights).astype(np.uint8)
    if cloud and colors is not None:
        # The points are easier to see on a darker image.
        panorama = np.asarray(cv2.convertScaleAbs(panorama, alpha=0.7), np.uint8)
        order = np.argsort(-np.linalg.norm(cloud.xyz - _EYE, axis=1), kind="stable")
        overlays.dots(panorama, _panorama_pixels(cloud.xyz[order] - _EYE), colors[order], 0)
    return panorama


def _panorama_pixels(rays: Floats) -> Floats:
    """Convert (N, 3) directions in the vehicle frame to (N, 2) pixels of the panorama."""
    x, y, z = rays.T
    across = 0.5 - np.arctan2(y, x) / (2 * np.pi)
    down = (_TOP - np.arctan2(z, np.hypot(x, y))) / (_TOP - _BOTTOM)
    return np.column_stack([across * _WIDTH - 0.5, down * _HEIGHT - 0.5])


@lru_cache(maxsize=6)
def _stitching_maps(camera: Camera, camera_from_vehicle: bytes) -> tuple[Array, Array]:
    """Compute each panorama pixel's position in a camera's image, and its blending weight."""
    down, across = (np.mgrid[:_HEIGHT, :_WIDTH] + 0.5) / np.reshape([_HEIGHT, _WIDTH], (2, 1, 1))
    azimuth, elevation = (0.5 - across) * 2 * np.pi, _TOP - down * (_TOP - _BOTTOM)
    rays = np.dstack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)])
    # Below the horizon, a ray most likely hits the road first.
    distance = np.minimum(_STITCH_M, (_EYE[2] - ROAD_Z) / np.maximum(-rays[..., 2:], 1e-6))
    matrix = np.frombuffer(camera_from_vehicle).reshape(4, 4)
    uv = camera.project((_EYE + rays * distance) @ matrix[:3, :3].T + matrix[:3, 3]).uv
    uv = np.nan_to_num(uv, nan=-1).reshape(_HEIGHT, _WIDTH, 2).astype(np.float32)
    margin = np.minimum(uv / camera.size, 1 - uv / camera.size).min(axis=2, keepdims=True)
    # The camera with the longest focal length gets the most weight. Each fades towards its edges.
    weight = (margin / _FEATHER).clip(0, 1) ** 2 * (margin + 0.5) ** 8 * camera.matrix[0, 0] ** 4
    return uv, (weight / camera.width**4 * 1e3).astype(np.float32)
