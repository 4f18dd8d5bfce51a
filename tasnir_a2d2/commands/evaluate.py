"""The `evaluate` command, which scores a network or another tool's masks against the labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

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
"""The true and the predicted class ids of each frame."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation(Scores):
    """The scores that `evaluate` returns, with a description of what was scored."""

    split: str
    """The name of the scored split."""
    frames: int
    """The number of scored frames."""
    skipped: int
    """The number of the split's frames that lack a label or an input of the network."""
    scored: str
    """The path of the checkpoint, or of the folder of masks."""
    missing: tuple[str, ...] = ("label",)
    """The modalities that the skipped frames lack."""
    training_frames: int = 0
    """The number of scored frames that the network or its stages were fitted on."""

    def as_dict(self) -> dict[str, Any]:
        """Convert the result to plain values, as `a2d2 evaluate --json` prints them.

        Returns:
            A dict with `miou`, `iou`, `pixel_accuracy`, `scored`, `split`, `frames`, `skipped`,
            `training_frames`, `taxonomy`, `classes` and the (K, K + 1) `confusion` matrix.
        """
        fields = "scored", "split", "frames", "skipped", "training_frames"
        what = {name: getattr(self, name) for name in fields}
        classes = {"taxonomy": self.taxonomy.name, "classes": self.taxonomy.names}
        return {**super().as_dict(), **what, **classes, "confusion": self.matrix.tolist()}

    @override
    def _title(self) -> str:
        reason = f"skipped for a missing {' or '.join(self.missing)}"
        skipped = f" ({self.skipped:,} {reason})" if self.skipped else ""
        title = f"IoU in percent on {self.frames:,} frames of {self.split}{skipped}"
        return title + training_frames_note(self.training_frames)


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
    """Compute the IoU of each class and the mIoU, from one confusion matrix over all frames.

    Args:
        dataset: The labelled frames. They are scored at the resolution of their labels.
        checkpoint: The network to score: a run's folder, a model file or a loaded run.
        predictions: A folder with one PNG mask for each frame, to score instead of a network.
        split: The split to score. The default is `test`, unless `dataset` already lies in one
            split. `all` takes every frame. If the data has no splits, those that `train` saved
            are used.
        score_classes: The classes to average, as names or as `tas-nir-9`. Confusions with the other
            classes still count as errors.
        stages: The post-processing to apply after the network. It names a row that `benchmark`
            fitted, such as `best`.
        stages_from: A benchmark's folder, whose stages replace those that were saved with the run.
        limit: The largest number of frames to score.
        allow_other_classes: Score a network whose classes differ from the data's, matched by name.
        allow_training_frames: Score frames that the network or its stages were fitted on.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for 16 bits if the hardware supports them.
        trust_model: Allow a plug-in model, whose checkpoint names code that loading runs.
        workers: The number of processes that read ahead for a network without stages. By default
            only a GPU has any.

    Returns:
        The scores in percent, and the confusion matrix.

    Raises:
        RequestError: Not exactly one of `checkpoint` and `predictions` is given, the split is
            unknown, the classes differ, or the frames include training frames.
        MissingError: No frame can be scored, a frame has no mask, or the labels show one class.
        DataError: A frame, a mask or the checkpoint is damaged.
    """
    dataset = as_dataset(dataset)
    if checkpoint is not None and predictions is None:
        run = baselines.load_run(
            checkpoint, device=device, precision=precision, trust_model=trust_model
        )
        split, chosen = scoring_split(dataset, split, run.card.split_for(dataset))
        usable = having(chosen, needs := ("label", *run.card.needs), split)
        frames = run.card.matched(usable[:limit], allow_other_classes=allow_other_classes)
        staged = staged_run(run, frames, stages, stages_from)
        if not allow_training_frames:
            run.card.require_unseen(frames)
            if staged:
                staged.require_unseen(frames)
        seen = {*run.card.seen(frames), *(staged.seen(frames) if staged else ())}
        pairs = _pairs(frames, staged.labels) if staged else run.pairs(frames, workers)
        pairs = _match_classes(pairs, run.taxonomy, frames.taxonomy)
        scored = f"{run.file} with the stages {staged.row}" if staged else str(run.file)
    elif predictions is not None and not (checkpoint or stages or stages_from):
        masks = MaskFolder(predictions)
        split, chosen = scoring_split(dataset, split, masks.block_split)
        usable = having(chosen, needs := ("label",), split)
        frames = usable[:limit]
        seen = set(masks.block_split.train if masks.block_split else ()).intersection(frames.keys())
        pairs, scored = _pairs(frames, masks.reader(frames)), str(masks.root)
    else:
        raise RequestError("Give either --checkpoint or --predictions; --stages needs the first.")
    names = scored_classes(frames.taxonomy, score_classes)
    with progress_bar("evaluate", len(frames)) as advance:
        matrix = summed_confusion(pairs, len(frames.taxonomy), advance)
    ClassPresence.of_scores(Scores(matrix, frames.taxonomy), split).report(names)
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
        missing=tuple(need for need in needs if not chosen.has(need).all()),
        scored=scored,
        training_frames=len(seen),
    )


def _pairs(frames: Dataset, predict: Callable[[Sample], UInt8s]) -> Pairs:
    return ((sample.label(), predict(sample)) for sample in frames)


def _match_classes(pairs: Pairs, source: Taxonomy, target: Taxonomy) -> Pairs:
    """Convert predictions from the ids of `source` to those of `target`, or 255, by class name."""
    if source.names == target.names:
        return pairs
    table = np.full(256, IGNORE, np.uint8)
    table[: len(source)] = [target.index(n) if n in target.names else IGNORE for n in source.names]
    return ((label, table[predicted]) for label, predicted in pairs)


def staged_run(
    run: "Run", dataset: Dataset, row: str | None, folder: str | Path | None
) -> "StagedRun | None":
    """Load the post-processing that `stages` and `stages_from` name. The default row is `best`."""
    if row is None and folder is None:
        return None
    from baselines.postprocess.stages import StagedRun

    staged = StagedRun(run, row or "best", folder)
    staged.require_inputs(dataset)
    return staged
