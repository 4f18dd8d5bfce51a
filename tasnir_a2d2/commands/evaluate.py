"""Score a network, or another tool's masks, against the labels.

The `stages` and `stages_from` options of `evaluate` and `predict`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from baselines.predicted_masks import MaskFolder
from baselines.selection import ClassPresence, having, scoring_split, training_frames_note
from devkit.arrays import UInt8s
from devkit.core.dataset import Dataset, as_dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import IGNORE, Taxonomy
from devkit.errors import RequestError
from devkit.metrics.masks import ScoreClasses, Scores, scored_classes, summed_confusion
from devkit.reporting import progress_bar, warn
from tasnir_a2d2 import baselines

if TYPE_CHECKING:
    from baselines.inference.predictor import Run, RunLike
    from baselines.postprocess.stages import StagedRun
    from baselines.recipes import Precision


Pairs = Iterator[tuple[UInt8s, UInt8s]]
"""Each frame's label and prediction."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation(Scores):
    """Scores, and what was scored."""

    split: str
    frames: int
    skipped: int
    """Frames of the split that lack a label, or an input of the network."""
    scored: str
    """The checkpoint or the folder of masks."""
    training_frames: int = 0
    """Scored frames that are not held out from the network's training or its stages' fitting."""

    def as_dict(self) -> dict[str, Any]:
        fields = "scored", "split", "frames", "skipped", "training_frames"
        what = {name: getattr(self, name) for name in fields}
        classes = {"taxonomy": self.taxonomy.name, "classes": self.taxonomy.names}
        return {**super().as_dict(), **what, **classes, "confusion": self.matrix.tolist()}

    def __str__(self) -> str:
        rows = {**self.iou, "mIoU": self.miou, "pixel accuracy": self.pixel_accuracy}
        width = max(map(len, rows))
        lines = [f"{n:<{width}}  {'absent' if v is None else f'{v:6.2f}'}" for n, v in rows.items()]
        skipped = f" ({self.skipped:,} skipped)" if self.skipped else ""
        title = f"IoU in percent on {self.frames:,} frames of {self.split}{skipped}"
        title += training_frames_note(self.training_frames)
        return "\n".join([title, "", *lines[:-2], "", *lines[-2:]])


def evaluate(
    dataset: Dataset,
    checkpoint: "RunLike | None" = None,
    *,
    predictions: str | Path | None = None,
    split: str | None = None,
    score_classes: ScoreClasses = None,
    stages: str | None = None,
    stages_from: str | Path | None = None,
    limit: int | None = None,
    allow_other_classes: bool = False,
    allow_training_frames: bool = False,
    device: str | None = None,
    precision: "Precision" = "auto",
    trust_model: bool = False,
    workers: int | None = None,
) -> Evaluation:
    """Per-class IoU and mIoU from one confusion matrix over all frames, at label resolution.

    Args:
        checkpoint: A run's folder or model file. See `baselines.load_run` for how it is loaded.
        predictions: Instead, a folder of id masks, one PNG for each frame.
        split: By default `test`, unless `dataset` is one split already. `all` takes every frame.
            For data without splits, they are those that `train` recorded with the run.
        score_classes: Those to average: names, or `tas-nir-9`. All others still count as errors.
        stages: A row that `benchmark` fitted, such as `best`, to apply after the network.
        stages_from: A benchmark's folder, for its stages instead of those saved with the run.
        allow_other_classes: Score a network with other classes than the data's, by their names.
        allow_training_frames: Score frames that the network or its stages were fitted on.
        workers: Processes that read ahead for a network without stages; by default none on a CPU.
    """
    dataset = as_dataset(dataset)
    if checkpoint is not None and predictions is None:
        run = baselines.load_run(
            checkpoint, device=device, precision=precision, trust_model=trust_model
        )
        split, chosen = scoring_split(dataset, split, run.card.split_for(dataset))
        usable = having(chosen, ("label", *run.card.needs), split)
        frames = run.card.matched(usable[:limit], allow_other_classes=allow_other_classes)
        staged = staged_run(run, frames, stages, stages_from)
        if not allow_training_frames:
            run.card.require_unseen(frames)
            if staged:
                staged.require_unseen(frames)
        seen = {*run.card.seen(frames), *(staged.seen(frames) if staged else ())}
        pairs = _pairs(frames, staged.labels) if staged else run.pairs(frames, workers)
        pairs = _by_name(pairs, run.taxonomy, frames.taxonomy)
        scored = f"{run.file} with the stages {staged.row}" if staged else str(run.file)
    elif predictions is not None and not (checkpoint or stages or stages_from):
        masks = MaskFolder(predictions)
        split, chosen = scoring_split(dataset, split, masks.block_split)
        usable = having(chosen, ("label",), split)
        frames = usable[:limit]
        seen = set(masks.block_split.train if masks.block_split else ()).intersection(frames.keys())
        pairs, scored = _pairs(frames, masks.reader(frames).labels), str(masks.root)
    else:
        raise RequestError("Give either --checkpoint or --predictions; --stages needs the first.")
    names = scored_classes(frames.taxonomy, score_classes)
    with progress_bar("evaluate", len(frames)) as advance:
        matrix = summed_confusion(pairs, len(frames.taxonomy), advance)
    ClassPresence(frames.taxonomy, matrix.sum(1) > 0, f"the selected labels of {split}").report(
        names
    )
    if predictions is not None and (missed := matrix[:, -1].sum()):
        warn(
            f"The masks give no class to {missed:,} of {matrix.sum():,} labelled pixels: they are "
            "255, black or transparent there. These pixels count as misses."
        )
    return Evaluation(
        matrix,
        frames.taxonomy,
        names,
        split=split,
        frames=len(frames),
        skipped=len(chosen) - len(usable),
        scored=scored,
        training_frames=len(seen),
    )


def _pairs(frames: Dataset, labeller: Callable[[Sample], UInt8s]) -> Pairs:
    return ((sample.label(), labeller(sample)) for sample in frames)


def _by_name(pairs: Pairs, source: Taxonomy, target: Taxonomy) -> Pairs:
    """Ids of `target`, where a class that it lacks is a miss."""
    if source.names == target.names:
        return pairs
    table = np.full(256, IGNORE, np.uint8)
    table[: len(source)] = [target.index(n) if n in target.names else IGNORE for n in source.names]
    return ((label, table[predicted]) for label, predicted in pairs)


def staged_run(
    run: "Run", dataset: Dataset, row: str | None, folder: str | Path | None
) -> "StagedRun | None":
    """None if neither was given. A folder alone means its best row."""
    if row is None and folder is None:
        return None
    from baselines.postprocess.stages import StagedRun

    staged = StagedRun(run, row or "best", folder)
    staged.require_inputs(dataset)
    return staged
