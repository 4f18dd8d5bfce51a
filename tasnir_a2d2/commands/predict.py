"""The `predict` command, which writes a network's masks and overlays, and can blur classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

import cv2
import msgspec
import numpy as np
from typing_extensions import override

from baselines.inference.predictor import (
    NetworkOptions,
    Run,
    RunLike,
    load_run,
    pop_network_options,
)
from baselines.prediction_files import CLASSES_FILE, MASKS_FOLDER, SPLIT_FILE
from baselines.read_ahead import ReadAhead
from baselines.selection import choose_split
from devkit.arrays import Array, Bools
from devkit.core.dataset import Dataset, as_dataset, listed
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.datasets.media import frame_rate, is_media, is_video, open_media
from devkit.errors import RequestError, needs_extra
from devkit.formats import images
from devkit.storage.folder import file_at
from tasnir_a2d2 import jobs
from tasnir_a2d2.draw.canvas import write_video
from tasnir_a2d2.draw.overlays import with_label
from tasnir_a2d2.jobs import Job, JobFrame, Output, Report, RunOptions
from tasnir_a2d2.jobs.job import attempt

if TYPE_CHECKING:
    from baselines.postprocess.external_model import ExternalModel, LogitSource
    from baselines.postprocess.staged_run import StagedRun

_BLUR_MARGIN, _MIN_BLUR_CELL = 4, 8  # in pixels
_OVERLAY_VIDEO = "overlays.mp4"


class PredictOptions(RunOptions, NetworkOptions):
    """The keywords of a job, and those of `load_run`."""


def predict(
    dataset: Dataset | Sample | str | Path,
    out: str | Path,
    *,
    checkpoint: RunLike | None = None,
    logits: "LogitSource | None" = None,
    nir: str | Path | None = None,
    split: str | None = None,
    blur: str | Sequence[str] = (),
    overlays: bool = True,
    stages: str | None = None,
    stages_from: str | Path | None = None,
    **options: Unpack[PredictOptions],
) -> Report:
    """Write `masks/KEY.png`, `overlays/KEY.jpg` and, with `blur`, `blurred/KEY.png` for each frame.

    The overlays of a video are also joined into `overlays.mp4`.

    Args:
        dataset: The frames, or the path of a single image or video. The masks hold class ids in
            the pixels of this view.
        out: The output folder. Running the command again resumes the job.
        checkpoint: The network: a run's folder, a checkpoint, an ONNX file or a loaded run.
        logits: Any other model, as `benchmark` takes it. It needs `stages_from`.
        nir: The aligned NIR of a single image or video, as a file of the same kind.
        split: The split to predict. The default is every frame. If the data has no splits,
            those that `train` saved are used.
        blur: One class, or several, to make unrecognisable. The overlays are blurred too.
        overlays: Also write each image with its mask drawn over it.
        stages: The post-processing to apply after the network. It names a row that `benchmark`
            fitted, such as `best`.
        stages_from: A benchmark's folder, whose stages replace those that were saved with the run.
        **options: The keywords of `load_run`, such as `device`, `window` and `flip`. Also `limit`,
            `workers`, `scheduler` and `shard`, as in `convert`. The default is one worker, since
            the network uses every core.

    Returns:
        The numbers of written and skipped frames.

    Raises:
        RequestError: Not exactly one of `checkpoint` and `logits` is given, a class or the split is
            unknown, or the frames are distorted but the network was trained on undistorted ones.
        MissingError: No frame has the inputs of the network, or the stages are absent.
        DataError: The checkpoint is damaged.
        FramesFailedError: Some frames could not be read. All others were written.
    """
    from baselines.postprocess.external_model import external_model
    from baselines.postprocess.staged_run import staged_run
    from baselines.postprocess.stages import load_stages

    frames, loading = _frames(dataset, nir), pop_network_options(options)
    model: Run | ExternalModel
    if checkpoint is not None and logits is None:
        model = load_run(checkpoint, **loading)
        if split is not None:
            frames = choose_split(frames, split, split, model.card.split_for(frames))[1]
        model.card.geometry.require_undistortion(frames)
        taxonomy = model.taxonomy
    elif logits is not None and stages_from is not None and checkpoint is None and not loading:
        frames = frames if split is None else choose_split(frames, split, split)[1]
        taxonomy = load_stages(stages_from).taxonomy
        usable = frames.select(has="image")[: options.get("limit")]
        model = external_model(logits, usable, len(taxonomy))
    else:
        raise RequestError(
            "Give either --checkpoint, or --logits with --stages-from. "
            "Options of the network need the first."
        )
    if overlays and is_video(frames.roots[0]):
        with needs_extra("viz-headless"):  # it fails now, and not after the last frame
            import av  # noqa: F401
    blurred_ids = tuple(sorted({*map(taxonomy.index, listed(blur))}))
    if not options.get("scheduler"):
        options.setdefault("workers", 1)
    staged = staged_run(model, frames, stages, stages_from)
    in_order = options.get("workers") == 1 and not options.get("shard")
    job = Prediction(model, staged, taxonomy, blurred_ids, overlays, in_order)
    run_options: Any = options
    return jobs.run(job, frames, out, **run_options)


def _frames(data: Dataset | Sample | str | Path, nir: str | Path | None) -> Dataset:
    """Open a single image or video if its path is given, and add its NIR file."""
    if isinstance(data, str | Path) and is_media(data):
        return open_media(data, nir)
    frames = as_dataset(data)
    if nir is None:
        return frames
    if len(frames.roots) > 1 or not is_media(frames.roots[0]):
        raise RequestError("--nir is for a single image or video. A data set brings its own NIR.")
    return open_media(frames.roots[0], nir).with_rows(frames.rows).with_view(frames.view)


@dataclass(frozen=True)
class Prediction(Job):
    """The resumable job of `predict`."""

    format = "predict"

    model: "Run | ExternalModel"
    staged: "StagedRun | None"
    taxonomy: Taxonomy
    blurred_ids: tuple[int, ...]
    overlays: bool
    in_order: bool
    """Whether one process writes all frames, so that it knows which to read ahead."""

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return self.model.card.needs if isinstance(self.model, Run) else ("image",)

    @property
    @override
    def uses(self) -> tuple[str, ...]:
        return *self.needs, "image", *["nir"] * bool(self.staged)

    @override
    def settings(self) -> dict[str, Any]:
        blur, model = [self.taxonomy.names[index] for index in self.blurred_ids], self.model
        network = model.settings if isinstance(model, Run) else {"logits": model.digest}
        stages = self.staged and {"row": self.staged.row, "digest": self.staged.digest}
        return {**network, "stages": stages, "blur": blur, "overlays": self.overlays}

    @cached_property
    def _reader(self) -> ReadAhead:
        return ReadAhead.for_model(self.model if self.in_order else None, self.uses)

    @override
    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[JobFrame]:
        samples = ((at, self._reader.sample(dataset, at)) for at in range(len(dataset))[span])
        return [
            attempt(s.key, output, partial(self.write_frame, s, at, output)) for at, s in samples
        ]

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        labels = cast(Run, self.staged or self.model).labels(sample)
        output.write(f"{MASKS_FOLDER}/{sample.key}.png", images.encode_png(labels))
        if not (self.blurred_ids or self.overlays):
            return
        image = sample.image()
        if self.blurred_ids:
            image = _blur(image, np.isin(labels, self.blurred_ids))
            output.write(f"blurred/{sample.key}.png", images.encode_png(image))
        if self.overlays:
            overlay = with_label(images.as_8_bits(image), labels, self.taxonomy)
            output.write(f"overlays/{sample.key}.jpg", images.encode_jpeg(overlay))

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        output.write(f"{MASKS_FOLDER}/{CLASSES_FILE}", msgspec.json.encode(self.taxonomy.names))
        if isinstance(self.model, Run) and (recorded := self.model.card.split_for(dataset)):
            output.write(f"{MASKS_FOLDER}/{SPLIT_FILE}", msgspec.json.encode(recorded))
        if self.overlays and is_video(video := dataset.roots[0]):
            files = (output.root / f"overlays/{each.key}.jpg" for each in frames if each.written)
            step = np.median(np.diff(dataset.rows)) if len(dataset) > 1 else 1  # from --every
            rate = max(1, round(frame_rate(video) / max(step, 1)))
            with output.file(_OVERLAY_VIDEO) as path:
                write_video((images.read(file_at(file)) for file in files), path, rate)
        return []


def _blur(image: Array, where: Bools) -> Array:
    """Average the masked pixels of an image, and a margin around them, over coarse cells."""
    if not where.any():
        return image
    mask = cv2.dilate(where.astype(np.uint8), np.ones((2 * _BLUR_MARGIN + 1,) * 2, np.uint8))
    # A cell is half as wide as the thickest region, so that near faces are hidden as well.
    cell = max(_MIN_BLUR_CELL, float(cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_C, 3).max()))
    size = mask.shape[::-1]
    cells = [max(1, round(side / cell)) for side in size]
    coarse = cv2.resize(image, cells, interpolation=cv2.INTER_AREA)
    return np.where(mask[..., None], cv2.resize(coarse, size), image)
