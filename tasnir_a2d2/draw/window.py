"""The interactive 3D window. This is the only module that imports Open3D."""

import ctypes
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from ctypes.util import find_library
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from devkit.arrays import Floats, UInt8s
from devkit.core.taxonomy import Color
from devkit.errors import DataError, Error, MissingError, RequestError, needs_extra
from devkit.reporting import warn
from tasnir_a2d2.draw import canvas
from tasnir_a2d2.draw.moments import Playback
from tasnir_a2d2.draw.overlays import by_value
from tasnir_a2d2.draw.window_content import PANEL_SIZE, Viewer, WindowContent

_WIDTH, _FIELD_OF_VIEW_DEG, _NEAR_M, _FAR_M = 1360, 60, 0.2, 5000
# The renderer drops a frame while it is busy with earlier ones, and would then show old content.
_REDRAW_DELAYS_S = 0.3, 1, 3, 10
_NO_DISPLAY = "A window needs a display. Draw a file instead: -o x.png"
_NO_VULKAN = (
    "A window needs a Vulkan driver. On Debian or Ubuntu, install libvulkan1 and "
    "mesa-vulkan-drivers. Or draw a file instead: -o x.png"
)


def show_playback(playback: Playback, color: str | None) -> None:
    """Show the moments of a playback in a 3D window, and return when the user closes it."""
    viewer = Viewer(playback, color)
    first = viewer.content()  # so that bad data fails before a window opens
    actions: dict[str, Callable[[], None]] = {
        **dict.fromkeys(["N", "RIGHT"], partial(viewer.step, 1)),
        **dict.fromkeys(["P", "LEFT"], partial(viewer.step, -1)),
        "SPACE": viewer.toggle_playing,
        "C": viewer.next_coloring,
        "V": viewer.next_camera,
        "B": viewer.toggle_names,
    }
    next_step = 0.0
    with closing(_ViewerWindow(first, eye=(-14, 0, 10), target=(12, 0, 0))) as window:
        for keys in window.run():
            due = [actions[key] for key in keys if key in actions]
            if not due and viewer.is_playing and time.monotonic() >= next_step:
                due, next_step = [actions["N"]], time.monotonic() + 1 / playback.rate
            for action in due:
                action()
            if due:
                window.show(_content_or_error(viewer))


def _content_or_error(viewer: Viewer) -> WindowContent:
    try:
        return viewer.content()
    except Error as error:  # one bad frame should not close the window
        warn(f"Error: {error}")
        return viewer.error_content(error)


def show_ply(path: Path) -> None:
    """Show the point cloud of a PLY file in a 3D window, and return when the user closes it."""
    if not path.is_file():
        raise RequestError(f"{path} does not exist.")
    cloud = _open3d().io.read_point_cloud(str(path)).remove_non_finite_points()
    if not cloud.has_points():
        raise DataError(path, "holds no points, or is not a PLY file")
    xyz, colors = np.asarray(cloud.points), np.rint(np.asarray(cloud.colors) * 255).astype(np.uint8)
    center, span = xyz.mean(axis=0), max(np.ptp(xyz, axis=0).max(), 1)
    if not len(colors):
        colors = by_value(xyz[:, 2], xyz[:, 2].min() - 1, xyz[:, 2].max() + 1)
    # A GPU computes in float32, which is too coarse for map coordinates far from the origin.
    content = WindowContent(points=(xyz - center, colors))
    eye = span * np.array([-0.5, -0.2, 0.45])
    with closing(_ViewerWindow(content, eye, (0, 0, 0), path.name)) as window:
        for _ in window.run():
            pass


class _ViewerWindow:
    """An Open3D window with a 3D view and a side panel. It handles the keys R and Q itself."""

    def __init__(
        self, content: WindowContent, eye: ArrayLike, target: ArrayLike, title: str = "a2d2"
    ) -> None:
        open3d = _open3d()
        self._gui, self._rendering = open3d.visualization.gui, open3d.visualization.rendering
        self._image = open3d.geometry.Image
        self._gui.Application.instance.initialize()
        self._window = self._gui.Application.instance.create_window(title, _WIDTH, PANEL_SIZE[1])
        self._view = self._gui.SceneWidget()
        self._view.scene = scene = self._rendering.Open3DScene(self._window.renderer)
        scene.set_background([*np.divide(canvas.BACKGROUND, 255) ** (1 / 2.2), 1])  # takes sRGB
        scene.view.set_post_processing(False)  # tone mapping would change the legend's colours
        self._window.add_child(self._view)
        self._panel = None if content.panel is None else self._add_panel(content.panel)
        self._eye, self._target = np.asarray(eye, np.float32), np.asarray(target, np.float32)
        self._labels: list[Any] = []
        self._pressed: list[str] = []
        self._redraws: list[float] = []
        self._is_open = True
        self._window.set_on_layout(lambda _: self._lay_out())
        self._window.set_on_key(self._on_key)
        self._window.set_on_close(self._on_close)
        self.show(content)
        self._reset_view()

    def run(self) -> Iterator[list[str]]:
        """Run the window until it is closed, and yield the names of the keys after each tick."""
        while self._gui.Application.instance.run_one_tick() and self._is_open:
            if self._redraws and self._redraws[0] <= (now := time.monotonic()):
                self._redraws = [later for later in self._redraws if later > now]
                self._redraw()
            keys, self._pressed = self._pressed, []
            if "R" in keys:
                self._reset_view()
            if {"Q", "ESCAPE"} & {*keys}:
                return
            yield keys

    def close(self) -> None:
        """Close the window. If it stayed open after an error, the process could not end."""
        if self._is_open:
            self._window.close()
        self._gui.Application.instance.run_one_tick()

    def show(self, content: WindowContent) -> None:
        """Replace what the window shows, and keep the viewpoint."""
        scene = self._view.scene
        scene.clear_geometry()
        if content.points:
            scene.add_geometry(
                "points", _points(*content.points), self._material("defaultUnlit"), False
            )
        if content.lines:
            scene.add_geometry("lines", _lines(content.lines), self._material("unlitLine"))
        while self._labels:
            self._view.remove_3d_label(self._labels.pop())
        for text, position, color in content.names:
            self._labels.append(self._view.add_3d_label(position.astype(np.float32), text))
            self._labels[-1].color = self._gui.Color(*np.divide(color, 255))
        if self._panel is not None:
            self._panel.update_image(self._image(content.panel))
        self._project()
        self._redraw()
        self._redraws = [time.monotonic() + delay for delay in _REDRAW_DELAYS_S]

    def _add_panel(self, image: UInt8s) -> Any:
        panel = self._gui.ImageWidget(self._image(image))
        panel.ui_image.scaling = self._gui.UIImage.Scaling.ASPECT
        self._window.add_child(panel)
        return panel

    def _material(self, shader: str) -> Any:
        material = self._rendering.MaterialRecord()
        material.shader, scaling = shader, self._window.scaling
        material.point_size, material.line_width = 2.5 * scaling, 2 * scaling
        return material

    def _lay_out(self) -> None:
        area, side = self._window.content_rect, 0
        if self._panel is not None:
            side = min(area.height * PANEL_SIZE[0] // PANEL_SIZE[1], area.width // 2)
            self._panel.frame = self._gui.Rect(area.get_right() - side, area.y, side, area.height)
        self._view.frame = self._gui.Rect(area.x, area.y, area.width - side, area.height)
        self._project()

    def _project(self) -> None:
        camera, frame = self._view.scene.camera, self._view.frame
        aspect = max(frame.width, 1) / max(frame.height, 1)
        vertical = self._rendering.Camera.FovType.Vertical
        camera.set_projection(_FIELD_OF_VIEW_DEG, aspect, _NEAR_M, _FAR_M, vertical)

    def _reset_view(self) -> None:
        self._view.setup_camera(_FIELD_OF_VIEW_DEG, self._view.scene.bounding_box, self._target)
        self._view.look_at(self._target, self._eye, np.array([0, 0, 1], np.float32))
        self._project()
        self._redraw()

    def _redraw(self) -> None:
        self._view.force_redraw()
        self._window.post_redraw()

    def _on_key(self, event: Any) -> bool:
        if event.type == self._gui.KeyEvent.Type.DOWN:
            names = self._gui.KeyName.__members__
            self._pressed += [name for name, key in names.items() if int(key) == event.key]
        return False

    def _on_close(self) -> bool:
        self._is_open = False
        return True


def _open3d() -> Any:
    # Without a display, installing Open3D would not help, and many clusters cannot install it.
    if sys.platform == "linux" and not _has_x_display():
        raise MissingError(_NO_DISPLAY)
    with needs_extra("viz"):
        import open3d
    if sys.platform == "linux" and not open3d.__version__.startswith("0.19") and not _has_vulkan():
        raise MissingError(_NO_VULKAN)
    return open3d


def _has_vulkan() -> bool:
    """Try to start Vulkan. Open3D draws with it from version 0.20, and aborts without a driver."""
    if not (name := find_library("vulkan")):
        return False
    vulkan, instance = ctypes.CDLL(name), ctypes.c_void_p()
    request = (ctypes.c_uint32 * 16)(1)  # a VkInstanceCreateInfo that gives only its type
    if works := vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) == 0:
        vulkan.vkDestroyInstance(instance, None)
    return bool(works)


def _has_x_display() -> bool:
    """Try the display, which is often stale in tmux. Open3D would abort or hang on that."""
    if not (name := find_library("X11")):
        return False
    x11 = ctypes.CDLL(name)
    x11.XOpenDisplay.restype = ctypes.c_void_p
    if display := x11.XOpenDisplay(None):
        x11.XCloseDisplay(ctypes.c_void_p(display))
    return bool(display)


def _points(xyz: Floats, colors: UInt8s) -> Any:
    import open3d

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(xyz))
    cloud.colors = open3d.utility.Vector3dVector(colors / 255)
    return cloud


def _lines(groups: list[tuple[Floats, Color]]) -> Any:
    ends = np.concatenate([segments for segments, _ in groups]).reshape(-1, 3)
    colors = np.concatenate([np.tile(color, (len(segments), 1)) for segments, color in groups])
    import open3d

    pairs = open3d.utility.Vector2iVector(np.arange(len(ends)).reshape(-1, 2))
    lines = open3d.geometry.LineSet(open3d.utility.Vector3dVector(ends), pairs)
    lines.colors = open3d.utility.Vector3dVector(colors / 255)
    return lines
