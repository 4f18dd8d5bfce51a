"""A network followed by one row of its fitted stages."""

import hashlib
from os import PathLike
from typing import Any

from baselines.inference.loading import Run
from baselines.stages.storing import load_stages, stages_file
from devkit.arrays import UInt8s
from devkit.dataset import Dataset
from devkit.errors import MissingError, RequestError
from devkit.sample import Sample


class StagedRun:
    """Goes to other processes by its paths."""

    def __init__(self, run: Run, row: str, folder: str | PathLike[str] | None) -> None:
        file = stages_file(run, folder)
        self._run, self.row, self._folder = run, row, file.parent
        self._stages = load_stages(run, folder)
        self._pipeline = self._stages.pipeline(row)
        self.digest = hashlib.sha256(file.read_bytes()).hexdigest()[:16]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._run, self.row, self._folder)

    def labels(self, sample: Sample) -> UInt8s:
        return self._stages.labels(sample, self._run.logits(sample), self.row)

    def require_inputs(self, dataset: Dataset) -> None:
        """Some frames may lack NIR, as in a benchmark, but not all."""
        if self._pipeline.uses_nir and not dataset.select(has="nir"):
            others = [name for name, row in self._stages.rows.items() if not row.uses_nir]
            raise MissingError(
                f"The stages {self.row!r} need NIR, which none of these frames has. "
                f"These do without: {', '.join(others)}."
            )

    def seen(self, dataset: Dataset) -> list[str]:
        """The keys of the frames in `dataset` that the stages were fitted on."""
        return sorted(set(self._stages.frames).intersection(dataset.keys()))

    def require_unseen(self, dataset: Dataset) -> None:
        if seen := self.seen(dataset):
            raise RequestError(
                f"The stages were fitted on {len(seen):,} of these frames, such as {seen[0]}. "
                "Score another --split, or pass --allow-training-frames."
            )
