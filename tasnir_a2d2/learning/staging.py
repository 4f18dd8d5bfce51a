"""The `stages` and `stages_from` options of `evaluate` and `predict`."""

from pathlib import Path
from typing import TYPE_CHECKING

from devkit.dataset import Dataset

if TYPE_CHECKING:
    from baselines.inference.loading import Run
    from baselines.stages.staged_run import StagedRun


def staged_run(
    run: "Run", dataset: Dataset, row: str | None, folder: str | Path | None
) -> "StagedRun | None":
    """None if neither was given. A folder alone means its best row."""
    if row is None and folder is None:
        return None
    from baselines.stages.staged_run import StagedRun

    staged = StagedRun(run, row or "best", folder)
    staged.require_inputs(dataset)
    return staged
