"""Images of a calibration, with the state before it on the left and after it on the right."""

from collections.abc import Sequence

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from devkit.calibration import Refinement
from devkit.calibration.cameras import EdgeView
from devkit.calibration.intrinsics import Board, reprojected
from devkit.calibration.nir.pyramid import Pyramid, scaling
from devkit.calibration.nir.registration import ImagePair, NirFit
from devkit.formats.images import Size, as_8_bits, as_rgb
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.homography import overlap
from devkit.geometry.rig import ROAD_Z, Rig
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.birds_eye import GroundView
from tasnir_a2d2.draw.overlays import SENSORS, dots, point_colors

_WIDTH, _REACH, _MAGNIFIED = 900, 25.0, 20
_EDGE, _CORNER, _ERROR = (255, 0, 255), (48, 209, 88), (255, 69, 58)
_MARK, _ENLARGED_SIZE = (255, 214, 10), ((_WIDTH - 2 * canvas.GAP) // 3, 200)


def draw_lidars(cloud: PointCloud, refinement: Refinement) -> UInt8s:
    """Draw the walls from above and the road from the side and behind, coloured by lidar."""
    cloud = cloud[np.random.default_rng(0).permutation(len(cloud))[:400_000]]
    colors, columns = point_colors(cloud, "sensor"), []
    for title, rig in ("before", refinement.before), ("after", refinement.after):
        x, y, z = _remounted(cloud, refinement.before, rig).T
        height = z - ROAD_Z
        walls, up = (height > 1) & (height < 4), 5 * height - 3
        panels = [
            _plot(x, y, colors, walls, 700, f"{title}: walls from above"),
            _plot(x, up, colors, np.abs(y) < 1.5, 220, "from the side, heights magnified 5 times"),
            _plot(-y, up, colors, np.abs(x) < 1.5, 220, "from behind, heights magnified 5 times"),
        ]
        columns.append(canvas.stacked(panels))
    legend = canvas.legend(list(SENSORS.items()), 2 * _WIDTH)
    return canvas.page([canvas.side_by_side(columns), legend])


def draw_cameras(views: Sequence[EdgeView], refinement: Refinement) -> UInt8s:
    """Draw the depth edges onto the image that has the most of them, for each camera."""
    tiles, richest = [], sorted(views, key=lambda view: len(view.xyz))
    for frame, view in sorted({view.camera.frame: view for view in richest}.items()):
        image, scale = canvas.to_width(view.image, _WIDTH), _WIDTH / view.camera.width
        after = "unchanged" if frame in refinement.refused else "after"
        for title, rig in ("before", refinement.before), (after, refinement.after):
            step = rig.mounts[frame].inverse() @ refinement.before.mounts[frame]
            uv, tile = view.camera.project(step.apply(view.xyz)).uv, image.copy()
            dots(tile, (uv + 0.5) * scale - 0.5, _EDGE, 1)
            tiles.append(canvas.titled(tile, f"{view.camera.name}: {title}"))
    return canvas.page([canvas.grid(tiles, 2), canvas.legend([("depth edges", _EDGE)], _WIDTH)])


def draw_lens(
    example: Array, old: Camera | None, new: Camera, board: Board, views: Sequence[Floats]
) -> UInt8s:
    """Draw one image undistorted by each lens, above the reprojection errors of all views."""
    example, columns = as_rgb(as_8_bits(example)), []
    for title, camera in ("before", old), ("after", new):
        shown = Warp(Window(*new.size), camera).bilinear(example)
        what = f"{title}: {'undistorted' if camera else 'raw'}"
        panels = [canvas.titled(canvas.to_width(shown, _WIDTH), what)]
        columns.append(canvas.stacked(panels + ([_errors(camera, board, views)] if camera else [])))
    entries = [("corners", _CORNER), (f"their errors, {_MAGNIFIED} times as long", _ERROR)]
    return canvas.page([canvas.side_by_side(columns), canvas.legend(entries, _WIDTH)])


def draw_registration(key: str, pair: ImagePair, before: Floats, fit: NirFit) -> UInt8s:
    """Draw both images over each other in two colours, above enlarged places of each image."""
    scale = _WIDTH / max(pair.vis.size)
    width, height = (max(1, round(length * scale)) for length in pair.vis.size)
    whole, zoom = scaling(scale), 3 * scale
    vis = _evened(pair.vis, whole, (width, height))
    centers = _places_to_enlarge(fit.matches[key].vis * scale, vis) / scale
    half = np.divide(_ENLARGED_SIZE, 2 * zoom)
    frames = centers[:, None] + half * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])
    crops = [np.array([[zoom, 0, -u], [0, zoom, -v], [0, 0, 1]]) for u, v in frames[:, 0] * zoom]
    columns = []
    for title, vis_from_nir in ("before", before), ("after", fit.vis_from_nir):
        nir = _evened(pair.nir, whole @ vis_from_nir, (width, height))
        overlay = np.dstack([vis, nir, vis])
        outside = ~overlap(whole @ vis_from_nir, pair.nir.size, (width, height))
        overlay[outside] = vis[outside, None] // 3
        canvas.lines(overlay, frames * scale, _MARK)
        enlarged = [_enlarged(pair.vis, crop, "visible") for crop in crops]
        enlarged += [_enlarged(pair.nir, crop @ vis_from_nir, "NIR") for crop in crops]
        panels = [canvas.titled(overlay, title), canvas.grid(enlarged, len(crops))]
        columns.append(canvas.stacked(panels))
    body = canvas.side_by_side(columns)
    entries = [("brighter in visible", _EDGE), ("brighter in NIR", _CORNER), ("enlarged", _MARK)]
    heading = canvas.heading(
        f"{key}: each cross should mark the same spot in both images", 2 * _WIDTH
    )
    return canvas.page([heading, body, canvas.legend(entries, _WIDTH)])


def _places_to_enlarge(points: Floats, grey: UInt8s) -> Floats:
    """Choose the point with the most contrast around it in the left, middle and right third."""
    contrast = cv2.blur(
        cv2.morphologyEx(cv2.blur(grey, (5, 5)), cv2.MORPH_GRADIENT, np.ones((7, 7))), (15, 15)
    )
    u, v = points.clip(0, np.subtract(grey.shape[::-1], 1)).astype(int).T
    is_inner = (np.abs(points - points.mean(axis=0)) < 0.38 * np.ptp(points, axis=0)).all(axis=1)
    scores = contrast[v, u] * is_inner
    return points[[third[scores[third].argmax()] for third in np.array_split(u.argsort(), 3)]]


def _evened(image: Pyramid, target_from_image: Floats, size: Size) -> UInt8s:
    """Warp an image and even out its brightness, which differs between the bands."""
    scale = np.sqrt(np.abs(np.linalg.det(target_from_image / target_from_image[2, 2])))
    grey = image.resampled(target_from_image, size, scale).astype(np.float32)
    detail = grey - cv2.blur(grey, (size[0] // 8 + 1,) * 2)
    spread = np.sqrt(cv2.blur(detail * detail, (size[0] // 4 + 1,) * 2).clip(min=0)) + 6
    evened = (120 + 55 * detail / spread).clip(0, 255)
    return np.asarray(evened * overlap(target_from_image, image.size, size), np.uint8)


def _enlarged(image: Pyramid, crop_from_image: Floats, title: str) -> UInt8s:
    grey = image.resampled(crop_from_image, _ENLARGED_SIZE, 1.0)
    cv2.normalize(grey, grey, 0, 255, cv2.NORM_MINMAX)
    tile = as_rgb(grey * overlap(crop_from_image, image.size, _ENLARGED_SIZE))
    arms = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])[:, None] * np.array([[8], [40]])
    canvas.lines(tile, np.divide(_ENLARGED_SIZE, 2) + arms, _MARK)
    return canvas.titled(tile, title)


def _remounted(cloud: PointCloud, before: Rig, after: Rig) -> Floats:
    """Move each lidar's returns from its old mount to its new one."""
    xyz = cloud.xyz.copy()
    for name in before.lidars:
        own, frame = cloud.sensor_id == cloud.sensor_names.index(name), f"lidar/{name}"
        xyz[own] = (after.mounts[frame] @ before.mounts[frame].inverse()).apply(xyz[own])
    return xyz


def _plot(
    right: Floats, up: Floats, colors: UInt8s, shown: Array, height: int, title: str
) -> UInt8s:
    ground = GroundView(_WIDTH, height, (0, 0), _WIDTH / 2 / _REACH)
    image = canvas.blank(_WIDTH, height)
    dots(image, ground.pixels(np.column_stack([right, up])[shown]), colors[shown], 0)
    return canvas.titled(image, title)


def _errors(camera: Camera, board: Board, views: Sequence[Floats]) -> UInt8s:
    scale, corners = _WIDTH / camera.width, np.concatenate(views)
    errors = np.concatenate([reprojected(camera, board, view) for view in views]) - corners
    image = canvas.blank(_WIDTH, round(camera.height * scale))
    canvas.lines(image, np.stack([corners, corners + _MAGNIFIED * errors], 1) * scale, _ERROR)
    dots(image, corners * scale, _CORNER, 1)
    return image
