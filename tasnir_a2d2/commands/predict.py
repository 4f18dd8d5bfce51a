"""Write a network's masks and overlays, and blur what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import cv2
import msgspec
import numpy as np

from baselines.predicted_masks import CLASSES_FILE, MASKS_FOLDER, SPLIT_FILE
from baselines.selection import choose_split
from devkit.arrays import Array, Bools
from devkit.core.dataset import Dataset, as_dataset
from devkit.core.sample import Sample
from devkit.formats.images import as_8_bits, encode_jpeg, encode_png
from tasnir_a2d2 import baselines, jobs
from tasnir_a2d2.commands.evaluate import staged_run
from tasnir_a2d2.draw.overlays import with_label
from tasnir_a2d2.jobs import Job, JobFrame, Output, Report, RunOptions

if TYPE_CHECKING:
    from baselines.inference.predictor import Run, RunLike
    from baselines.postprocess.stages import StagedRun
    from baselines.recipes import Precision

_BLUR_MARGIN = 4
_FINEST_BLUR = 8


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
    """Write `masks/KEY.png`, `overlays/KEY.jpg` and, with `blur`, `blurred/KEY.png`.

    Args:
        checkpoint: A run's folder or model file. See `baselines.load_run` for how it is loaded.
        split: By default every frame. For data without splits, one that the run recorded.
        blur: The classes to make unrecognisable, in the overlays too.
        stages: A row that `benchmark` fitted, such as `best`, to apply after the network.
        stages_from: A benchmark's folder, for its stages instead of those saved with the run.
        options: As in `convert`, but with one worker by default, which uses every core.
    """
    dataset = as_dataset(dataset)
    run = baselines.load_run(
        checkpoint, device=device, precision=precision, trust_model=trust_model
    )
    if split is not None:
        dataset = choose_split(dataset, split, split, run.card.split_for(dataset))[1]
    run.card.geometry.require_lens(dataset)
    blurred = tuple(sorted({*map(run.taxonomy.index, [blur] if isinstance(blur, str) else blur)}))
    if not options.get("scheduler"):
        options.setdefault("workers", 1)
    job = Prediction(run, staged_run(run, dataset, stages, stages_from), blurred, overlays)
    return jobs.run(job, dataset, out, **options)


@dataclass(frozen=True)
class Prediction(Job):
    format = "predict"

    run: "Run"
    staged: "StagedRun | None"
    blurred_ids: tuple[int, ...]
    overlays: bool

    @property
    def needs(self) -> tuple[str, ...]:
        return self.run.card.needs

    @property
    def uses(self) -> tuple[str, ...]:
        return *self.needs, "image", *["nir"] * bool(self.staged)

    def settings(self) -> dict[str, Any]:
        blur = [self.run.taxonomy.names[index] for index in self.blurred_ids]
        network = {"checkpoint": self.run.digest, "precision": str(self.run.dtype)}
        stages = self.staged and {"row": self.staged.row, "digest": self.staged.digest}
        return {**network, "stages": stages, "blur": blur, "overlays": self.overlays}

    def write_frame(self, sample: Sample, index: int, output: Output) -> None:
        labels = (self.staged or self.run).labels(sample)
        output.write(f"{MASKS_FOLDER}/{sample.key}.png", encode_png(labels))
        if not (self.blurred_ids or self.overlays):
            return
        image = sample.image()
        if self.blurred_ids:
            image = blurred(image, np.isin(labels, self.blurred_ids))
            output.write(f"blurred/{sample.key}.png", encode_png(image))
        if self.overlays:
            overlay = with_label(as_8_bits(image), labels, self.run.taxonomy)
            output.write(f"overlays/{sample.key}.jpg", encode_jpeg(overlay))

    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        output.write(f"{MASKS_FOLDER}/{CLASSES_FILE}", msgspec.json.encode(self.run.taxonomy.names))
        if recorded := self.run.card.split_for(dataset):  # for `evaluate --predictions`
            output.write(f"{MASKS_FOLDER}/{SPLIT_FILE}", msgspec.json.encode(recorded))
        return []


def blurred(image: Array, where: Bools) -> Array:
    """The image with these pixels, and a margin around them, averaged over coarse cells.

    A cell is half as wide as the thickest region, so that a near face keeps no more than a far one.
    """
    if not where.any():
        return image
    mask = cv2.dilate(where.astype(np.uint8), np.ones((2 * _BLUR_MARGIN + 1,) * 2, np.uint8))
    cell = max(_FINEST_BLUR, float(cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_C, 3).max()))
    size = mask.shape[::-1]
    cells = [max(1, round(side / cell)) for side in size]
    coarse = cv2.resize(image, cells, interpolation=cv2.INTER_AREA)
    return np.where(mask[..., None], cv2.resize(coarse, size), image)
