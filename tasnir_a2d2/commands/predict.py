"""The `predict` command, which writes a network's masks and overlays, and can blur classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import cv2
import msgspec
import numpy as np
from typing_extensions import override

from baselines.predicted_masks import CLASSES_FILE, MASKS_FOLDER, SPLIT_FILE
from baselines.selection import choose_split
from devkit.arrays import Array, Bools
from devkit.core.dataset import Dataset, as_dataset, listed
from devkit.core.sample import Sample
from devkit.formats.images import as_8_bits, encode_jpeg, encode_png
from tasnir_a2d2 import baselines, jobs
from tasnir_a2d2.draw.overlays import with_label
from tasnir_a2d2.jobs import Job, JobFrame, Output, Report, RunOptions

if TYPE_CHECKING:
    from baselines.inference.predictor import Run, RunLike
    from baselines.postprocess.stages import StagedRun
    from baselines.recipes import Precision

_BLUR_MARGIN, _MIN_BLUR_CELL = 4, 8  # in pixels


def predict(
    dataset: Dataset,
    out: str | Path,
    *,
    checkpoint: "RunLike",
    split: str | None = None,
    blur: str | Sequence[str] = (),
    overlays: bool = True,
    stages: str | None = None,
    stages_from: str | Path | None = None,
    device: str | None = None,
    precision: "Precision" = "auto",
    trust_model: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Write `masks/KEY.png`, `overlays/KEY.jpg` and, with `blur`, `blurred/KEY.png` for each frame.

    Args:
        dataset: The frames. The masks hold class ids in the pixels of this view.
        out: The output folder. Running the command again resumes the job.
        checkpoint: The network: a run's folder, a model file or a loaded run.
        split: The split to predict. The default is every frame. If the data has no splits,
            those that `train` saved are used.
        blur: One class, or several, to make unrecognisable. The overlays are blurred too.
        overlays: Also write each image with its mask drawn over it.
        stages: The post-processing to apply after the network. It names a row that `benchmark`
            fitted, such as `best`.
        stages_from: A benchmark's folder, whose stages replace those that were saved with the run.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for 16 bits if the hardware supports them.
        trust_model: Allow a plug-in model, whose checkpoint names code that loading runs.
        **options: `limit`, `workers`, `scheduler` and `shard`, as in `convert`. The default is one
            worker, since the network uses every core.

    Returns:
        The numbers of written and skipped frames.

    Raises:
        RequestError: A class or the split is unknown, or the frames are distorted but the network
            was trained on undistorted ones.
        MissingError: No frame has the inputs of the network.
        DataError: The checkpoint is damaged.
        FramesFailedError: Some frames could not be read. All others were written.
    """
    from baselines.postprocess.staged_run import staged_run

    dataset = as_dataset(dataset)
    run = baselines.load_run(
        checkpoint, device=device, precision=precision, trust_model=trust_model
    )
    if split is not None:
        dataset = choose_split(dataset, split, split, run.card.split_for(dataset))[1]
    run.card.geometry.require_undistortion(dataset)
    blurred_ids = tuple(sorted({*map(run.taxonomy.index, listed(blur))}))
    if not options.get("scheduler"):
        options.setdefault("workers", 1)
    job = Prediction(run, staged_run(run, dataset, stages, stages_from), blurred_ids, overlays)
    return jobs.run(job, dataset, out, **options)


@dataclass(frozen=True)
class Prediction(Job):
    """The resumable job of `predict`."""

    format = "predict"

    run: "Run"
    staged: "StagedRun | None"
    blurred_ids: tuple[int, ...]
    overlays: bool

    @property
    @override
    def needs(self) -> tuple[str, ...]:
        return self.run.card.needs

    @property
    @override
    def uses(self) -> tuple[str, ...]:
        return *self.needs, "image", *["nir"] * bool(self.staged)

    @override
    def settings(self) -> dict[str, Any]:
        blur = [self.run.taxonomy.names[index] for index in self.blurred_ids]
        network = {"checkpoint": self.run.digest, "precision": str(self.run.dtype)}
        stages = self.staged and {"row": self.staged.row, "digest": self.staged.digest}
        return {**network, "stages": stages, "blur": blur, "overlays": self.overlays}

    @override
    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        labels = (self.staged or self.run).labels(sample)
        output.write(f"{MASKS_FOLDER}/{sample.key}.png", encode_png(labels))
        if not (self.blurred_ids or self.overlays):
            return
        image = sample.image()
        if self.blurred_ids:
            image = _blur(image, np.isin(labels, self.blurred_ids))
            output.write(f"blurred/{sample.key}.png", encode_png(image))
        if self.overlays:
            overlay = with_label(as_8_bits(image), labels, self.run.taxonomy)
            output.write(f"overlays/{sample.key}.jpg", encode_jpeg(overlay))

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        output.write(f"{MASKS_FOLDER}/{CLASSES_FILE}", msgspec.json.encode(self.run.taxonomy.names))
        if recorded := self.run.card.split_for(dataset):  # for `evaluate --predictions`
            output.write(f"{MASKS_FOLDER}/{SPLIT_FILE}", msgspec.json.encode(recorded))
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
