"""From a selection to a window, a picture, a video or a recording."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar, get_args

from devkit.arrays import UInt8s
from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.core.sample import Sample
from devkit.errors import DataError, MissingError, RequestError, unknown
from devkit.formats.images import encode_png
from devkit.reporting import progress_bar, warn
from devkit.writing import atomic, outside
from tasnir_a2d2.draw import plots, video, window
from tasnir_a2d2.draw import plots as rig
from tasnir_a2d2.draw.moments import STEP_US, DriveMoment, Moment, Playback, surround_page
from tasnir_a2d2.draw.overlays import COLORINGS
from tasnir_a2d2.draw.sheet import sheet
from tasnir_a2d2.jobs import FramesFailedError, Report

T = TypeVar("T")
Show = Literal["sheet", "surround", "mosaic", "panorama", "bus", "rig"]
_OF_DRIVES = ("surround", "mosaic", "panorama")
_SHOWN_BY_ENDING = {
    ".png": get_args(Show),
    ".mp4": ("sheet", *_OF_DRIVES),
    ".rrd": (),
    ".geojson": (),
}
_SHEETS_A_SECOND = 2


def visualize(
    data: Dataset | Sample | str | Path,
    out: str | Path | None = None,
    *,
    show: Show | None = None,
    color: str = "depth",
) -> Path | None:
    """Open a 3D window, or write the file that the ending of `out` asks for.

    Args:
        data: A dataset, a sample, or the path of a PLY cloud for the window.
        out: `.png` draws the first frame with the most to see, `.mp4` and `.rrd` all of the
            selection, and `.geojson` a drive's GPS track.
        show: For a picture or video. By default `surround` for a stretch of one drive, and
            otherwise the `sheet` of a frame. `bus` and `rig` are plots.
        color: Of the points: `depth`, `reflectance`, `sensor`, `class` or `image`.
    """
    _check_request(out, show, color)
    if isinstance(data, str | Path) and Path(data).suffix.lower() == ".ply":
        if out is not None:
            raise RequestError("A PLY cloud opens in the window only. Leave the output out.")
        window.show_ply(Path(data))
        return None
    data = require_frames(as_dataset(data))
    if out is None:
        window.show_timeline(_announced(Playback.in_space(data)), color)
        return None
    path, drawing = outside(data.roots, out), _Drawing(data, show, color)
    with atomic(path) as temporary:
        getattr(drawing, path.suffix[1:].lower())(temporary)
    if drawing.failed:
        raise FramesFailedError(Report(path, drawing.drawn, 0, 0, drawing.failed))
    return path


def _check_request(out: str | Path | None, show: Show | None, color: str) -> None:
    ending = "" if out is None else Path(out).suffix.lower()
    if out is not None and ending not in _SHOWN_BY_ENDING:
        raise RequestError(unknown("output with the ending", ending, _SHOWN_BY_ENDING))
    if show and show not in _SHOWN_BY_ENDING.get(ending, ()):
        raise RequestError(
            unknown(f"{ending or 'window'} view", show, _SHOWN_BY_ENDING.get(ending, ()))
        )
    if color not in COLORINGS:
        raise RequestError(unknown("colouring", color, COLORINGS))


def _announced(timeline: Playback) -> Playback:
    if timeline.drive and (missing := timeline.drive.missing):
        warn(f"{timeline.drive.scene} lacks: {'; '.join(missing)}")
    return timeline


@dataclass
class _Drawing:
    """One method for each ending."""

    dataset: Dataset
    show: Show | None
    color: str
    drawn: int = 0
    failed: dict[str, str] = field(default_factory=dict)

    def png(self, path: Path) -> None:
        if self.show == "rig":
            picture = rig.rig_plot(self.dataset.rig)
        elif self.show == "bus":
            span = Playback.of_drive(self.dataset).span_us()
            picture = plots.bus_plots(self.dataset.drive().dataset[0].drive(), *span)
        else:
            timeline = self._timeline()
            picture = self._picture(timeline[timeline.fullest()])
        path.write_bytes(encode_png(picture))

    def mp4(self, path: Path) -> None:
        timeline = self._timeline()
        rate = 1_000_000 // STEP_US if timeline.drive else _SHEETS_A_SECOND
        video.write_video(self._each(timeline, self._picture), path, rate)

    def rrd(self, path: Path) -> None:
        from tasnir_a2d2.draw.recording import recording

        timeline = self._timeline()
        with recording(timeline, path, self.color) as log:
            list(self._each(timeline, log))

    def geojson(self, path: Path) -> None:
        path.write_text(json.dumps(self.dataset.drive().gps().geojson()))

    def _timeline(self) -> Playback:
        if self.show == "sheet":
            return Playback(self.dataset)
        return _announced((Playback.of_drive if self.show else Playback.of)(self.dataset))

    def _picture(self, moment: Moment | DriveMoment) -> UInt8s:
        if isinstance(moment, Moment):
            return sheet(moment.sample, self.color)
        return surround_page(moment, self.color, self.show or "surround")

    def _each(self, timeline: Playback, draw: Callable[[Moment | DriveMoment], T]) -> Iterator[T]:
        """A damaged frame is left out and reported at the end."""
        lacking, skipped = "", 0
        with progress_bar("drawing", len(timeline)) as advance:
            for moment in map(timeline.__getitem__, range(len(timeline))):
                try:
                    yield draw(moment)
                    self.drawn += 1
                except DataError as error:
                    self.failed[moment.title] = str(error)
                except MissingError as error:
                    lacking, skipped = str(error), skipped + 1
                advance(1)
        if not self.drawn:
            raise MissingError(
                f"Nothing could be drawn. {next(iter(self.failed.values()), lacking)}"
            )
        if skipped:
            warn(f"{skipped} of {len(timeline)} pictures were left out. {lacking}")
