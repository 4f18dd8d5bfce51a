"""What the 3D window shows: points, lines, names and the side panel. This needs no display."""

import textwrap
from dataclasses import dataclass, field

import numpy as np

from devkit.arrays import Floats, UInt8s
from devkit.core.sample import Sample
from devkit.core.taxonomy import Color
from devkit.errors import if_present
from devkit.geometry.rig import ROAD_Z
from tasnir_a2d2.draw import canvas, overlays
from tasnir_a2d2.draw.birds_eye import EGO
from tasnir_a2d2.draw.moments import DriveMoment, Moment, Playback, coloring_of

PANEL_SIZE = 440, 800
_INNER, _IMAGE_HEIGHT = PANEL_SIZE[0] - 2 * canvas.GAP, 267
_FRUSTUM: Color = (64, 200, 255)
_FRUSTUM_M = 1.2


@dataclass(frozen=True, eq=False)
class WindowContent:
    """The geometry of the window, in metres with z up, and the image of its side panel."""

    panel: UInt8s | None = None
    points: tuple[Floats, UInt8s] | None = None
    """(N, 3) positions and their RGB colours."""
    lines: list[tuple[Floats, Color]] = field(default_factory=list)
    """Groups of (N, 2, 3) line segments, each with its colour."""
    names: list[tuple[str, Floats, Color]] = field(default_factory=list)
    """Texts, each with its position and colour."""


class Viewer:
    """The state of the window, which its keys change."""

    def __init__(self, playback: Playback, color: str | None) -> None:
        self._playback, self._color = playback, color
        self._index = playback.most_complete() if playback.drive else 0
        self._moment = playback[self._index]
        self._cameras = sorted(playback.dataset.cameras, key=lambda name: name != "front_center")
        self.is_playing, self._shows_names = False, True

    def step(self, by: int) -> None:
        """Go forward or back. After the last moment comes the first."""
        self._index = (self._index + by) % len(self._playback)
        self._moment = self._playback[self._index]

    def next_coloring(self) -> None:
        """Colour the points in the next way that the moment allows."""
        choices = self._moment.colorings
        self._color = choices[(choices.index(self._coloring()) + 1) % len(choices)]

    def next_camera(self) -> None:
        """Show the next camera of a drive."""
        self._cameras = self._cameras[1:] + self._cameras[:1]

    def toggle_names(self) -> None:
        """Hide or show the names of the boxes."""
        self._shows_names = not self._shows_names

    def toggle_playing(self) -> None:
        """Start or stop playing."""
        self.is_playing = not self.is_playing

    def content(self) -> WindowContent:
        """Read and draw the current moment. Damaged or missing files raise their errors."""
        moment, by = self._moment, self._coloring()
        points = (moment.cloud.xyz, moment.colors(by)) if moment.cloud else None
        car = np.column_stack([EGO, np.full(len(EGO), ROAD_Z)])
        lines: list[tuple[Floats, Color]] = [(np.stack([car[:-1], car[1:]], axis=1), canvas.INK)]
        lines += [(_frustum(sample), _FRUSTUM) for sample in moment.samples.values()]
        names = []
        if isinstance(moment, Moment):
            lines, names = lines + moment.box_edges, moment.box_names
        legend = moment.legend(by)
        parts = [self._camera_image(), _text(f"colouring: {by}" if points else "no lidar points")]
        panel = self._panel([*parts, canvas.legend(legend, _INNER)])
        return WindowContent(panel, points, lines, names if self._shows_names else [])

    def error_content(self, error: Exception) -> WindowContent:
        """Draw an error in place of the current moment."""
        lines = textwrap.wrap(str(error), _INNER // 8)
        return WindowContent(self._panel([_text(line, (255, 120, 110)) for line in lines]))

    def _coloring(self) -> str:
        return coloring_of(self._moment, self._color)

    def _camera_image(self) -> UInt8s:
        moment = self._moment
        name = self._cameras[0] if isinstance(moment, DriveMoment) else next(iter(moment.samples))
        if name not in moment.samples:
            return canvas.titled(canvas.blank(_INNER, _IMAGE_HEIGHT), f"{name}: no frame")
        small = overlays.fitted(moment.samples[name], _INNER)
        image = overlays.image_or_blank(small)
        if isinstance(moment, Moment):
            image = moment.annotated(image, small, self._coloring())
        title = name if "image" in small.modalities else f"{name}: no image"
        return canvas.titled(canvas.letterboxed(image, _INNER, _IMAGE_HEIGHT), title)

    def _panel(self, parts: list[UInt8s]) -> UInt8s:
        """Put the moment's title above these parts, and the keys below them."""
        title = canvas.heading(canvas.shortened(self._moment.title, _INNER, 19), _INNER)
        place = f"{self._index + 1:,} of {len(self._playback):,}"
        top = canvas.stacked([title, _text(place + ", playing" * self.is_playing), *parts])
        keys = self._keys()
        body = canvas.blank(_INNER, PANEL_SIZE[1] - 3 * canvas.GAP - len(keys), canvas.BACKGROUND)
        body[: len(top)] = top[: len(body)]
        return canvas.page([body, keys])

    def _keys(self) -> UInt8s:
        keys = {
            "N, right arrow": "next",
            "P, left arrow": "previous",
            "space": "pause" if self.is_playing else "play",
            "C": "change the colouring",
            **({"V": "change the camera"} if self._playback.drive else {"B": "box names"}),
            "R": "reset the view",
            "Q": "quit",
        }
        image = canvas.blank(_INNER, 19 * len(keys) + 2 * canvas.GAP)
        for row, (key, action) in enumerate(keys.items()):
            canvas.write(image, key, canvas.GAP, canvas.GAP + 19 * row, 14)
            canvas.write(image, action, 130, canvas.GAP + 19 * row, 14, canvas.FAINT)
        return image


def _text(text: str, color: Color = canvas.FAINT) -> UInt8s:
    image = canvas.blank(_INNER, 19, canvas.BACKGROUND)
    canvas.write(image, text, 2, 0, 15, color)
    return image


def _frustum(sample: Sample) -> Floats:
    """Compute the (8, 2, 3) line segments of a camera's frustum, in the vehicle frame."""
    if (camera := if_present(lambda: sample.camera)) is None:
        return np.empty((0, 2, 3))
    rays = camera.unproject(np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * camera.size - 0.5)
    corners = rays / np.linalg.norm(rays, axis=1, keepdims=True) * _FRUSTUM_M
    starts = np.vstack([np.zeros((4, 3)), np.roll(corners, 1, axis=0)])
    return sample.transform_into("vehicle").apply(np.stack([starts, np.tile(corners, (2, 1))], 1))
