"""Images of a calibration, with the state before it on the left and after it on the right."""

from collections.abc import Sequence

import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from devkit.calibration import Refinement
from devkit.calibration.cameras import EdgeView
from devkit.calibration.intrinsics import Board, reprojected
from devkit.formats.images import as_8_bits, as_rgb
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import ROAD_Z, Rig
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.birds_eye import GroundView
from tasnir_a2d2.draw.overlays import SENSORS, dots, point_colors

_WIDTH, _REACH, _MAGNIFIED = 900, 25.0, 20
_EDGE, _CORNER, _ERROR = (255, 0, 255), (48, 209, 88), (255, 69, 58)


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
