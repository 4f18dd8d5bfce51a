"""Calibrations, before on the left and after on the right."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from devkit.arrays import Array, Floats, UInt8s
from devkit.calibration import Refinement
from devkit.calibration.intrinsics import Board, reprojected
from devkit.formats.images import as_8_bits, as_rgb
from devkit.geometry.camera import Camera
from devkit.geometry.cloud import PointCloud
from devkit.geometry.rig import ROAD_Z, Rig
from devkit.geometry.warp import Warp
from devkit.geometry.window import Window
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.birds_eye import Ground
from tasnir_a2d2.draw.overlays import SENSORS, dots, point_colors

if TYPE_CHECKING:  # a lens is calibrated without the mapping extra
    from devkit.calibration.cameras import EdgeView

_WIDTH, _REACH, _MAGNIFIED = 900, 25.0, 20
_EDGE, _CORNER, _ERROR = (255, 0, 255), (48, 209, 88), (255, 69, 58)


def lidars_picture(cloud: PointCloud, refinement: Refinement) -> UInt8s:
    """Walls from above, and the road from the side and from behind, coloured by lidar."""
    cloud = cloud[np.random.default_rng(0).permutation(len(cloud))[:400_000]]
    colors, columns = point_colors(cloud, "sensor"), []
    for title, rig in ("before", refinement.before), ("after", refinement.after):
        x, y, z = _remounted(cloud, refinement.before, rig).T
        height = z - ROAD_Z
        panels = [
            _plot(x, y, colors, (height > 1) & (height < 4), 700, f"{title}: walls from above"),
            _plot(
                x, 5 * height - 3, colors, np.abs(y) < 1.5, 220, "from the side, 5 times as high"
            ),
            _plot(-y, 5 * height - 3, colors, np.abs(x) < 1.5, 220, "from behind, likewise"),
        ]
        columns.append(canvas.stacked(panels))
    legend = canvas.legend(list(SENSORS.items()), 2 * _WIDTH)
    return canvas.page([canvas.side_by_side(columns), legend])


def cameras_picture(views: Sequence["EdgeView"], refinement: Refinement) -> UInt8s:
    """For each camera, the image with the most depth edges, and those on it."""
    tiles, richest = [], sorted(views, key=lambda view: len(view.edges.xyz))
    for frame, view in sorted({view.camera.frame: view for view in richest}.items()):
        image, scale = canvas.to_width(view.image, _WIDTH), _WIDTH / view.camera.width
        after = "left as it was" if frame in refinement.refused else "after"
        for title, rig in ("before", refinement.before), (after, refinement.after):
            step = rig.mounts[frame].inverse() @ refinement.before.mounts[frame]
            uv, tile = view.camera.project(step.apply(view.edges.xyz)).uv, image.copy()
            dots(tile, (uv + 0.5) * scale - 0.5, _EDGE, 1)
            tiles.append(canvas.titled(tile, f"{view.camera.name}: {title}"))
    return canvas.page([canvas.grid(tiles, 2), canvas.legend([("depth edges", _EDGE)], _WIDTH)])


def lens_picture(
    example: Array, old: Camera | None, new: Camera, board: Board, views: Sequence[Floats]
) -> UInt8s:
    """One picture as each lens undistorts it, and below it the errors at all views' corners."""
    example, columns = as_rgb(as_8_bits(example)), []
    for title, camera in ("before", old), ("after", new):
        shown = Warp(Window(*new.size), camera).bilinear(example)
        what = f"{title}: {'undistorted' if camera else 'raw'}"
        panels = [canvas.titled(canvas.to_width(shown, _WIDTH), what)]
        columns.append(canvas.stacked(panels + ([_errors(camera, board, views)] if camera else [])))
    entries = [("corners", _CORNER), (f"their errors, {_MAGNIFIED} times as long", _ERROR)]
    return canvas.page([canvas.side_by_side(columns), canvas.legend(entries, _WIDTH)])


def _remounted(cloud: PointCloud, before: Rig, after: Rig) -> Floats:
    xyz = cloud.xyz.copy()
    for name in before.lidars:
        own, frame = cloud.sensor_id == cloud.sensor_names.index(name), f"lidar/{name}"
        xyz[own] = (after.mounts[frame] @ before.mounts[frame].inverse()).apply(xyz[own])
    return xyz


def _plot(
    right: Floats, up: Floats, colors: UInt8s, shown: Array, height: int, title: str
) -> UInt8s:
    ground, picture = (
        Ground(_WIDTH, height, (0, 0), _WIDTH / 2 / _REACH),
        canvas.blank(_WIDTH, height),
    )
    dots(picture, ground.pixels(np.column_stack([right, up])[shown]), colors[shown], 0)
    return canvas.titled(picture, title)


def _errors(camera: Camera, board: Board, views: Sequence[Floats]) -> UInt8s:
    scale, corners = _WIDTH / camera.width, np.concatenate(views)
    errors = np.concatenate([reprojected(camera, board, view) for view in views]) - corners
    picture = canvas.blank(_WIDTH, round(camera.height * scale))
    canvas.lines(picture, np.stack([corners, corners + _MAGNIFIED * errors], 1) * scale, _ERROR)
    dots(picture, corners * scale, _CORNER, 1)
    return picture
