"""A drive at one time: the six cameras, their panorama, and the sweep from above."""

from collections.abc import Mapping
from functools import lru_cache, partial

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from devkit.errors import if_present
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import ROAD_Z, Rig
from devkit.geometry.visibility import hidden_points
from devkit.sample import Sample
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.birds_eye import birds_eye
from tasnir_a2d2.draw.moments import DriveMoment
from tasnir_a2d2.draw.overlays import backdrop, dots, with_points

_MOSAIC = ("front_left", "front_center", "front_right", "side_left", "rear_center", "side_right")
_TILE_WIDTH = 640
_WIDTH = 3 * _TILE_WIDTH + 2 * canvas.GAP
_TOP, _BOTTOM = np.radians(23), np.radians(-26)
_HEIGHT = round(_WIDTH * (_TOP - _BOTTOM) / (2 * np.pi))
_EYE = np.array([0.65, 0, 0.94])  # amid the cameras
_STITCH_M = 15.0  # the cameras sit apart, so seams close at one distance only
_FEATHER = 0.08
Tiles = Mapping[str, tuple[Sample, UInt8s]]


def surround_page(moment: DriveMoment, color: str = "depth", show: str = "surround") -> UInt8s:
    """`show` is `mosaic`, `panorama`, or `surround` for both and the view from above."""
    tiles = {n: tile for n, s in moment.samples.items() if (tile := if_present(partial(_tile, s)))}
    rig = if_present(lambda: moment.drive.dataset.rig)
    cloud = moment.cloud if rig else None
    colors = moment.colors(color) if cloud else None
    parts = [canvas.heading(_caption(moment), _WIDTH)]
    if show in ("surround", "mosaic"):  # alone, it also carries the lidar
        parts.append(_mosaic(tiles, cloud if show == "mosaic" else None, colors))
    if show == "panorama" or (show == "surround" and rig):
        panorama = _panorama(tiles, moment.drive.dataset.rig, cloud, colors)
        parts.append(
            canvas.titled(panorama, f"panorama; lidar by {color}" if cloud else "panorama")
        )
    if show == "surround" and cloud:
        above = birds_eye(cloud, size=(_WIDTH, 520), range_m=70)
        parts.append(
            canvas.titled(above, f"one sweep from above, by height: {len(cloud):,} points")
        )
    return canvas.page(parts)


def _caption(moment: DriveMoment) -> str:
    signals = if_present(lambda: moment.drive.bus.at(moment.time_us)) or {}
    speed, steering = (signals.get(n, np.nan) for n in ("vehicle_speed", "steering_wheel_angle"))
    facts = [f"{speed * 3.6:.0f} km/h"] * bool(np.isfinite(speed))
    facts += [f"steering wheel {np.degrees(steering):+.0f} deg"] * bool(np.isfinite(steering))
    return "     ".join([moment.title, *facts])


def _tile(sample: Sample) -> tuple[Sample, UInt8s]:
    width, height = sample.size
    small = sample.resized(width=_TILE_WIDTH, height=max(1, round(height * _TILE_WIDTH / width)))
    return small, backdrop(small)


def _mosaic(tiles: Tiles, cloud: PointCloud | None, colors: UInt8s | None) -> UInt8s:
    height = max((picture.shape[0] for _, picture in tiles.values()), default=403)
    panels = []
    for name in _MOSAIC:
        if name not in tiles:
            panels.append(canvas.titled(canvas.blank(_TILE_WIDTH, height), f"{name}: no frame"))
            continue
        sample, picture = tiles[name]
        if cloud and colors is not None:
            seen = sample.transform_into("vehicle").inverse().apply(cloud)
            shown = ~hidden_points(seen, sample.source.rig)
            picture = with_points(picture, sample.camera, seen[shown], colors[shown])
        panels.append(canvas.titled(picture, name))
    return canvas.grid(panels, 3)


def _panorama(tiles: Tiles, rig: Rig, cloud: PointCloud | None, colors: UInt8s | None) -> UInt8s:
    """All around, with straight ahead in the middle."""
    total = np.full((_HEIGHT, _WIDTH, 3), canvas.PANEL, np.float32) * 1e-4
    weights = np.full((_HEIGHT, _WIDTH, 1), 1e-4, np.float32)
    for sample, picture in tiles.values():
        if "image" in sample.modalities:
            mount = rig.transform(target=sample.camera.frame, source="vehicle").matrix.tobytes()
            uv, weight = _stitching(sample.camera, mount)
            total += (
                cv2.remap(picture, uv, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE) * weight
            )
            weights += weight
    panorama = (total / weights).astype(np.uint8)
    if cloud and colors is not None:
        panorama = np.asarray(
            cv2.convertScaleAbs(panorama, alpha=0.7), np.uint8
        )  # under the points
        order = np.argsort(-np.linalg.norm(cloud.xyz - _EYE, axis=1), kind="stable")
        dots(panorama, _panorama_pixels(cloud.xyz[order] - _EYE), colors[order], 0)
    return panorama


def _panorama_pixels(rays: Floats) -> Floats:
    x, y, z = rays.T
    across = 0.5 - np.arctan2(y, x) / (2 * np.pi)
    down = (_TOP - np.arctan2(z, np.hypot(x, y))) / (_TOP - _BOTTOM)
    return np.column_stack([across * _WIDTH - 0.5, down * _HEIGHT - 0.5])


@lru_cache(maxsize=6)
def _stitching(camera: Camera, camera_from_vehicle: bytes) -> tuple[Array, Array]:
    """Where each pixel of the panorama lies in a camera's image, and how much that counts."""
    down, across = (np.mgrid[:_HEIGHT, :_WIDTH] + 0.5) / np.reshape([_HEIGHT, _WIDTH], (2, 1, 1))
    azimuth, elevation = (0.5 - across) * 2 * np.pi, _TOP - down * (_TOP - _BOTTOM)
    rays = np.dstack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)])
    # Below the horizon, what a ray meets first is most likely the road.
    reach = np.minimum(_STITCH_M, (_EYE[2] - ROAD_Z) / np.maximum(-rays[..., 2:], 1e-6))
    matrix = np.frombuffer(camera_from_vehicle).reshape(4, 4)
    uv = camera.project((_EYE + rays * reach) @ matrix[:3, :3].T + matrix[:3, 3]).uv
    uv = np.nan_to_num(uv, nan=-1).reshape(_HEIGHT, _WIDTH, 2).astype(np.float32)
    margin = np.minimum(uv / camera.size, 1 - uv / camera.size).min(axis=2, keepdims=True)
    # The sharpest camera prevails, and each fades towards its edges.
    weight = (margin / _FEATHER).clip(0, 1) ** 2 * (margin + 0.5) ** 8 * camera.matrix[0, 0] ** 4
    return uv, (weight / camera.width**4 * 1e3).astype(np.float32)
