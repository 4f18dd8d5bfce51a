"""`ta.visualize`, which shows frames in a 3D window or writes an image, a video or a recording."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar, Unpack, get_args

from devkit.arrays import UInt8s
from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.core.sample import Sample
from devkit.errors import DataError, MissingError, RequestError, unknown
from devkit.formats.images import encode_png
from devkit.reporting import progress_bar, warn
from devkit.writing import atomic, require_outside
from tasnir_a2d2.draw import canvas, plots, window
from tasnir_a2d2.draw.contact_sheet import contact_sheet
from tasnir_a2d2.draw.moments import DriveMoment, Moment, Playback
from tasnir_a2d2.draw.overlays import COLORINGS
from tasnir_a2d2.draw.sheet import surround_page
from tasnir_a2d2.jobs import FramesFailedError, Report

if TYPE_CHECKING:
    from tasnir_a2d2.scoring.predictions import PredictionsLike, TaskOptions

T = TypeVar("T")
Show = Literal["sheet", "grid", "surround", "mosaic", "panorama", "bus", "rig"]
_SHOWS = {".png": get_args(Show), ".mp4": ("sheet", "surround", "mosaic", "panorama")}
"""The values of `show` that each type of file allows. The other outputs allow none."""


def visualize(
    data: Dataset | Sample | str | Path,
    out: str | Path | None = None,
    *,
    show: Show | None = None,
    color: str | None = None,
    predictions: "PredictionsLike | None" = None,
    task: str | None = None,
    export: str | Path | None = None,
    **options: "Unpack[TaskOptions]",
) -> Path | None:
    """Show data in a 3D window, or write it to a file whose extension chooses the format.

    Args:
        data: A dataset, a sample, or the path of a PLY file, which opens in the window only.
        out: The file to write, or None for the window. `.png` draws the first of the most complete
            frames. `.mp4` (a video) and `.rrd` (a Rerun recording) draw all selected frames.
            `.geojson` holds a drive's GPS track.
        show: What an image or a video shows. The default is `surround` for several frames of one
            drive, and otherwise the `sheet` of each frame. `mosaic` and `panorama` are parts of
            `surround`. For `.png` only, `grid` is a contact sheet of up to 96 evenly spaced
            frames, and `bus` and `rig` are plots.
        color: The colouring of the points: `depth`, `reflectance`, `sensor`, `class` or `image`.
            The default is `depth`, or one that shows the predictions. With `class`, the `grid`
            shows the labels.
        predictions: What `evaluate` takes: a folder, a file, a mapping from keys or a function.
            The frames that have one are shown with their hits, misses and false alarms or their
            errors, in the `sheet`, the `grid`, the window or the recording.
        task: The task of the predictions, unless their files show it.
        export: The folder of the export that the predictions were made for.
        **options: The settings of the task, such as `min_score`, as in `evaluate`.

    Returns:
        The path of the file, or None after the window is closed.

    Raises:
        RequestError: The extension, `show` or `color` is unknown, or they do not fit together.
        MissingError: Nothing can be drawn, or an extra or a display is missing.
        DataError: A file that the output needs is damaged, or the output cannot be written.
        FramesFailedError: A video, grid or recording was written, but without some damaged frames.
    """
    _check_request(out, show, color)
    if predictions is None and (task or export or options):
        name = "task" if task else "export" if export else next(iter(options))
        raise RequestError(f"{name} is an option for predictions, but none were given.")
    if isinstance(data, str | Path) and Path(data).suffix.lower() == ".ply":
        if out is not None or predictions is not None:
            raise RequestError(
                "A PLY cloud opens in the window only, with no output or predictions."
            )
        window.show_ply(Path(data))
        return None
    data = require_frames(as_dataset(data))
    moment_of: Callable[[Sample], Moment] = Moment
    if predictions is not None:
        if show not in (None, "sheet", "grid") or str(out).lower().endswith(".geojson"):
            raise RequestError("Predictions are shown in a sheet, a grid, the window or Rerun.")
        # Scoring takes a while to import.
        from tasnir_a2d2.draw.predicted_moment import PredictedMoment
        from tasnir_a2d2.scoring.predictions import open_predictions

        opened = open_predictions(data, predictions, task, export, only_predicted=True, **options)
        data, show = opened.frames, show or "sheet"
        moment_of = partial(PredictedMoment, predicted=opened)
    if out is None:
        window.show_playback(_warn_if_incomplete(Playback.of_3d_frames(data, moment_of)), color)
        return None
    path, drawing = require_outside(data.roots, out), _Drawing(data, show, color, moment_of)
    with atomic(path) as temporary:
        _WRITERS[path.suffix.lower()](drawing, temporary)
    if drawing.failed:
        raise FramesFailedError(Report(path, drawing.drawn, 0, 0, drawing.failed))
    return path


def _check_request(out: str | Path | None, show: Show | None, color: str | None) -> None:
    suffix = "" if out is None else Path(out).suffix.lower()
    if out is not None and suffix not in _WRITERS:
        raise RequestError(unknown("output with the extension", suffix, _WRITERS))
    if show and show not in (allowed := _SHOWS.get(suffix, ())):
        raise RequestError(unknown(f"{suffix or 'window'} view", show, allowed))
    if color not in (None, *COLORINGS):
        raise RequestError(unknown("colouring", color, COLORINGS))


def _warn_if_incomplete(playback: Playback) -> Playback:
    """Warn about the sensors that a drive lacks, and return the playback unchanged."""
    if playback.drive and (missing := playback.drive.missing):
        warn(f"{playback.drive.scene} lacks: {'; '.join(missing)}")
    return playback


@dataclass
class _Drawing:
    """A request to draw a dataset into a file, with a count of the drawn and the failed moments."""

    dataset: Dataset
    show: Show | None
    color: str | None
    moment_of: Callable[[Sample], Moment]
    drawn: int = 0
    failed: dict[str, str] = field(default_factory=dict)

    def write_png(self, path: Path) -> None:
        if self.show == "rig":
            image = plots.rig_plot(self.dataset.rig)
        elif self.show == "grid":
            image, self.drawn, self.failed = contact_sheet(self._playback(), self.color == "class")
        elif self.show == "bus":
            span = Playback.of_drive(self.dataset).span_us()
            image = plots.bus_plots(self.dataset.drive().dataset[0].drive(), *span)
        else:
            playback = self._playback()
            image = self._page(playback[playback.most_complete()])
        path.write_bytes(encode_png(image))

    def write_mp4(self, path: Path) -> None:
        playback = self._playback()
        canvas.write_video(self._draw_each(playback, self._page), path, playback.rate)

    def write_rrd(self, path: Path) -> None:
        from tasnir_a2d2.draw.recording import recording

        playback = self._playback()
        with recording(playback, path, self.color) as log:
            list(self._draw_each(playback, log))

    def write_geojson(self, path: Path) -> None:
        path.write_text(json.dumps(self.dataset.drive().gps().geojson()))

    def _playback(self) -> Playback:
        if self.show in ("sheet", "grid"):
            return Playback(self.dataset, moment_of=self.moment_of)
        return _warn_if_incomplete((Playback.of_drive if self.show else Playback.of)(self.dataset))

    def _page(self, moment: Moment | DriveMoment) -> UInt8s:
        if isinstance(moment, Moment):
            return moment.page(self.color or "depth")
        return surround_page(moment, self.color or "depth", self.show or "surround")

    def _draw_each(
        self, playback: Playback, draw: Callable[[Moment | DriveMoment], T]
    ) -> Iterator[T]:
        """Yield the result of `draw` for each moment. Damaged moments are noted in `failed`."""
        skip_reason, skipped = "", 0
        with progress_bar("drawing", len(playback)) as advance:
            for moment in map(playback.__getitem__, range(len(playback))):
                try:
                    yield draw(moment)
                    self.drawn += 1
                except DataError as error:
                    self.failed[moment.title] = str(error)
                except MissingError as error:
                    skip_reason, skipped = str(error), skipped + 1
                advance(1)
        if not self.drawn:
            reason = next(iter(self.failed.values()), skip_reason)
            raise MissingError(f"Nothing could be drawn. {reason}")
        if skipped:
            warn(f"{skipped} of {len(playback)} images were left out. {skip_reason}")


_WRITERS = {
    ".png": _Drawing.write_png,
    ".mp4": _Drawing.write_mp4,
    ".rrd": _Drawing.write_rrd,
    ".geojson": _Drawing.write_geojson,
}
