"""A model followed by one row of its fitted stages, as `evaluate` and `predict` use it."""

from os import PathLike
from pathlib import Path
from typing import Any

from baselines.checkpoint import file_digest
from baselines.inference.predictor import Run
from baselines.postprocess.external_model import ExternalModel
from baselines.postprocess.pipeline import BEST
from baselines.postprocess.stages import find_stages, load_stages
from devkit.arrays import UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import MissingError, RequestError


class StagedRun:
    """A model with one row of its stages."""

    def __init__(
        self, model: Run | ExternalModel, row: str, folder: str | PathLike[str] | None
    ) -> None:
        run = model if isinstance(model, Run) else None
        file = find_stages(run, folder)
        self._model, self.row, self._folder = model, row, file.parent
        self._stages = load_stages(run or file.parent, file.parent)
        self._pipeline = self._stages.pipeline(row)
        self.digest = file_digest(file)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process receives only the paths, and loads the files itself.
        return type(self), (self._model, self.row, self._folder)

    def labels(self, sample: Sample) -> UInt8s:
        """Predict the (H, W) class ids of a sample."""
        return self._stages.labels(sample, self._model.logits(sample), self.row)

    def require_inputs(self, dataset: Dataset) -> None:
        """Raise `MissingError` if the row needs NIR and no frame has it. Some may lack it."""
        if self._pipeline.uses_nir and not dataset.select(has="nir"):
            others = [name for name, row in self._stages.rows.items() if not row.uses_nir]
            raise MissingError(
                f"The stages {self.row!r} need NIR, which none of these frames has. "
                f"These rows need no NIR: {', '.join(others)}."
            )

    def seen(self, dataset: Dataset) -> list[str]:
        """List the keys of the frames in `dataset` that the stages were fitted on."""
        return sorted(set(self._stages.frames).intersection(dataset.keys()))

    def require_unseen(self, dataset: Dataset) -> None:
        """Raise `RequestError` if the stages were fitted on any frame of `dataset`."""
        if seen := self.seen(dataset):
            raise RequestError(
                f"The stages were fitted on {len(seen):,} of these frames, such as {seen[0]}. "
                "Score another --split, or pass --allow-training-frames."
            )


def staged_run(
    model: Run | ExternalModel, dataset: Dataset, row: str | None, folder: str | Path | None
) -> StagedRun | None:
    """Load the post-processing that `stages` and `stages_from` name. The default row is `best`."""
    if row is None and folder is None:
        return None
    staged = StagedRun(model, row or BEST, folder)
    staged.require_inputs(dataset)
    return staged
