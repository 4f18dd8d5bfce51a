"""A network followed by its fitted stages, as `evaluate` and `predict` use it."""

from pathlib import Path

from baselines.inference.predictor import Run
from baselines.postprocess.stages import StagedRun as StagedRun
from devkit.core.dataset import Dataset


def staged_run(
    run: Run, dataset: Dataset, row: str | None, folder: str | Path | None
) -> StagedRun | None:
    """Load the post-processing that `stages` and `stages_from` name. The default row is `best`."""
    if row is None and folder is None:
        return None
    staged = StagedRun(run, row or "best", folder)
    staged.require_inputs(dataset)
    return staged
