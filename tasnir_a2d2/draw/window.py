"""The interactive 3D window. This is the only module that imports Open3D."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import Color
from devkit.errors import DataError, Error, MissingError, RequestError, needs_extra
from devkit.geometry.box import EDGES
from devkit.geometry.rig import ROAD_Z
from devkit.reporting import status, warn
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.birds_eye import EGO
from tasnir_a2d2.draw.moments import DriveMoment, Moment, Playback
from tasnir_a2d2.draw.overlays import BOX, BOX_FRONT, FRONT_EDGES

_RIGHT_ARROW, _LEFT_ARROW = 262, 263
_FRUSTUM: Color = (64, 200, 255)
_FRUSTUM_M = 1.2
_KEY_HELP = "N or right arrow: next   P or left arrow: previous   C: colouring   Q: quit"
_NO_DISPLAY = "A window needs a display with OpenGL. Draw a file instead: -o x.png"


def show_playback(playback: Playback, color: str) -> None:
    """Show the moments of a playback in a 3D window, and return when the user closes it."""
    viewer = _Viewer(playback, color)
    first = viewer.geometries()  # so that bad data fails before a window opens
    window = _open_window()
    _add_geometries(window, first)
    _look_at(window, eye=(-14, 0, 10), target=(12, 0, 0))
    actions = {
        (ord("N"), _RIGHT_ARROW): lambda: viewer.step(1),
        (ord("P"), _LEFT_ARROW): lambda: viewer.step(-1),
        (ord("C"),): viewer.next_coloring,
    }
    for keys, action in actions.items():
        for key in keys:
            window.register_key_callback(key, _redrawing(viewer, action))
    status(_KEY_HELP)
    window.run()
    window.destroy_window()


def show_ply(path: Path) -> None:
    """Show the point cloud of a PLY file in a 3D window, and return when the user closes it."""
    if not path.is_file():
        raise RequestError(f"{path} does not exist.")
    cloud = _open3d().io.read_point_cloud(str(path))
    if not cloud.has_points():
        raise DataError(path, "holds no points, or is not a PLY file")
    window = _open_window()
    window.add_geometry(cloud)
    center, span = cloud.get_center(), np.ptp(np.asarray(cloud.points), axis=0).max()
    _look_at(window, eye=center + span * np.array([-0.5, -0.2, 0.45]), target=center)
    window.run()
    window.destroy_window()


class _Viewer:
    """The state of the window: the current moment and the colouring of its points."""

    def __init__(self, playback: Playback, color: str) -> None:
        self._playback, self._color = playback, color
        self._index = playback.most_complete() if playback.drive else 0
        self._moment = playback[self._index]

    def step(self, by: int) -> None:
        self._index = (self._index + by) % len(self._playback)
        self._moment = self._playback[self._index]

    def next_coloring(self) -> None:
        choices = self._moment.colorings
        self._color = choices[(choices.index(self._coloring()) + 1) % len(choices)]

    def geometries(self) -> list[Any]:
        moment = self._moment
        status(f"{moment.title}, by {self._coloring()}")
        if not moment.cloud:
            return [_lines(moment)]
        return [_points(moment.cloud.xyz, moment.colors(self._coloring())), _lines(moment)]

    def _coloring(self) -> str:
        return self._color if self._color in self._moment.colorings else "depth"


def _redrawing(viewer: _Viewer, action: Callable[[], None]) -> Callable[[Any], bool]:
    """Make a key callback that runs `action` and then redraws the window."""

    def callback(window: Any) -> bool:
        action()
        window.clear_geometries()
        try:
            _add_geometries(window, viewer.geometries(), keep_view=True)
        except Error as error:  # one bad frame should not close the window
            warn(f"Error: {error}")
        return True

    return callback


def _open3d() -> Any:
    # Without a display, installing Open3D would not help, and many clusters cannot install it.
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & {*os.environ}:
        raise MissingError(_NO_DISPLAY)
    with needs_extra("viz"):
        import open3d
    return open3d


def _open_window() -> Any:
    window = _open3d().visualization.VisualizerWithKeyCallback()
    if not window.create_window("a2d2", 1280, 800):
        raise MissingError(_NO_DISPLAY)
    options = window.get_render_option()
    options.background_color, options.point_size = np.array(canvas.BACKGROUND) / 255, 2.5
    return window


def _add_geometries(window: Any, geometries: list[Any], keep_view: bool = False) -> None:
    for geometry in geometries:
        window.add_geometry(geometry, reset_bounding_box=not keep_view)


def _look_at(window: Any, eye: Any, target: Any) -> None:
    """Place the window's camera at `eye` and point it at `target`, with z up."""
    forward = np.subtract(target, eye) / np.linalg.norm(np.subtract(target, eye))
    right = np.cross(forward, (0, 0, 1)) / np.hypot(*forward[:2])
    rotation = np.array([right, np.cross(forward, right), forward])
    control = window.get_view_control()
    camera = control.convert_to_pinhole_camera_parameters()
    camera.extrinsic = np.vstack([np.column_stack([rotation, -rotation @ eye]), (0, 0, 0, 1)])
    control.convert_from_pinhole_camera_parameters(camera, allow_arbitrary=True)
    control.set_constant_z_near(0.2)
    control.set_constant_z_far(5000)


def _points(xyz: Floats, colors: UInt8s) -> Any:
    open3d = _open3d()
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(xyz))
    cloud.colors = open3d.utility.Vector3dVector(colors / 255)
    return cloud


def _lines(moment: Moment | DriveMoment) -> Any:
    """Build one Open3D line set with the car's outline, the camera frustums and the boxes."""
    car = np.column_stack([EGO, np.full(len(EGO), ROAD_Z)])
    parts: list[tuple[Floats, Color]] = [(np.stack([car[:-1], car[1:]], axis=1), canvas.INK)]
    parts += [(_frustum(sample), _FRUSTUM) for sample in moment.samples.values()]
    for box in moment.boxes:
        parts.append((box.corners[np.delete(EDGES, FRONT_EDGES, axis=0)], BOX))
        parts.append((box.corners[EDGES[FRONT_EDGES]], BOX_FRONT))
    ends = np.concatenate([segments for segments, _ in parts]).reshape(-1, 3)
    colors = np.concatenate([np.tile(color, (len(segments), 1)) for segments, color in parts])
    open3d = _open3d()
    pairs = open3d.utility.Vector2iVector(np.arange(len(ends)).reshape(-1, 2))
    lines = open3d.geometry.LineSet(open3d.utility.Vector3dVector(ends), pairs)
    lines.colors = open3d.utility.Vector3dVector(colors / 255)
    return lines


def _frustum(sample: Sample) -> Floats:
    """Compute the (8, 2, 3) line segments of a camera's frustum, in the vehicle frame."""
    camera = sample.camera
    rays = camera.unproject(np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * camera.size - 0.5)
    corners = rays / np.linalg.norm(rays, axis=1, keepdims=True) * _FRUSTUM_M
    starts = np.vstack([np.zeros((4, 3)), np.roll(corners, 1, axis=0)])
    return sample.transform_into("vehicle").apply(np.stack([starts, np.tile(corners, (2, 1))], 1))
