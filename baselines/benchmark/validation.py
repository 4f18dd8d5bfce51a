"""Everything that is fitted or chosen, all of it on validation frames."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from tempfile import TemporaryFile

import numpy as np

from baselines.benchmark.results import Settings
from baselines.benchmark.spill import Spill
from baselines.benchmark.tuning import most_trials, tuned_rows
from baselines.metrics import Scores, confusion
from baselines.stages.bands import Bands
from baselines.stages.fitted import Refiner, Stages
from baselines.stages.frame import Frame
from baselines.stages.fusion import LEVELS, SHADES, count_cells
from baselines.stages.pipeline import (
    ABLATION_ROWS,
    BEST,
    INDICES,
    NETWORK,
    PAPER_ROWS,
    Index,
    Pipeline,
)
from baselines.stages.temperature_fit import fit_temperature
from devkit.arrays import Floats32, Ints
from devkit.dataset import Dataset
from devkit.errors import if_present
from devkit.progress import bar
from devkit.sample import Sample

Network = Callable[[Sample], Floats32]
"""Gives (K, H, W) logits."""

_FITTING_SHARE = 0.6


@dataclass(frozen=True, eq=False)
class Validated:
    stages: Stages
    best: str
    """The row that `best` repeats."""
    miou: dict[str, float]
    """Of each row, over all validation frames."""
    held_out_miou: dict[str, float | None]
    held_out_frames: int


def validate(network: Network, frames: Dataset, settings: Settings, with_nir: bool) -> Validated:
    """Fit on some of the frames, and let the others choose the best row."""
    count = min(settings.fit_frames, round(_FITTING_SHARE * len(frames)))
    fits = np.isin(np.arange(len(frames)), (np.arange(count) + 0.5) * len(frames) // count)
    with TemporaryFile() as file:
        spill = Spill(file)
        for frame in frames_of(network, frames[fits], "network"):
            spill.append(frame)
        counts = _index_counts(frames) if with_nir else {}
        stages = Stages(
            fit_temperature(spill), counts, tuple(frames.keys()), {}, settings.crf_backend
        )
        stages = replace(stages, rows=_rows(stages, spill, frames, settings))
        fitted = _confusions(stages, list(stages.rows.values()), spill)
    unseen = frames_of(network, frames[~fits], "choose")
    held_out = _confusions(stages, list(stages.rows.values()), unseen)
    overall, fair = {}, {}
    for row, seen, other in zip(stages.rows, fitted, held_out, strict=True):
        overall[row] = Scores(seen + other, frames.taxonomy, settings.score_classes).miou
        fair[row] = _miou(other, frames, settings)
    best = choose_best(overall, fair)
    stages = replace(stages, rows={**stages.rows, BEST: stages.rows[best]})
    return Validated(stages, best, overall, fair, len(frames) - count)


def choose_best(overall: dict[str, float], held_out: dict[str, float | None]) -> str:
    """The best on held-out frames, of those that are no worse than the network on all frames."""
    harmless = [row for row in overall if overall[row] >= overall[NETWORK]]
    return max(harmless, key=lambda row: (held_out[row] or 0, overall[row]))


def frames_of(network: Network, dataset: Dataset, title: str) -> Iterable[Frame]:
    with bar(title, len(dataset)) as advance:
        for sample in dataset:
            yield Frame(sample, network(sample))
            advance(1)


def _index_counts(frames: Dataset) -> dict[Index, Ints]:
    classes = len(frames.taxonomy)
    counts = {index: np.zeros((classes, SHADES, LEVELS), np.int64) for index in INDICES}
    for sample in frames.select(has="nir"):
        label = sample.label()
        for index, cells in Bands.of(sample).cells.items():
            counts[index] += count_cells(cells, label, classes)
    return counts


def _rows(stages: Stages, spill: Spill, frames: Dataset, settings: Settings) -> dict[str, Pipeline]:
    with_nir = bool(stages.counts)
    with bar("tune", most_trials(with_nir)) as advance:

        def judge(pipelines: Sequence[Pipeline]) -> list[float]:
            matrices = _confusions(stages, pipelines, spill)
            advance(len(pipelines))
            return [_miou(matrix, frames, settings) or 0 for matrix in matrices]

        rows = {**PAPER_ROWS, **ABLATION_ROWS, **tuned_rows(judge, with_nir)}
    return {name: row for name, row in rows.items() if with_nir or not row.uses_nir}


def _confusions(stages: Stages, pipelines: Sequence[Pipeline], frames: Iterable[Frame]) -> Ints:
    """One matrix for each pipeline. No frame is scored with its own index counts."""
    classes, fuses = stages.classes, any(pipeline.fusion for pipeline in pipelines)
    matrices = np.zeros((len(pipelines), classes, classes + 1), np.int64)
    for frame in frames:
        refiner = Refiner(stages.without(frame) if fuses else stages, frame)
        matrices += [confusion(frame.label, refiner.labels(p), classes) for p in pipelines]
    return matrices


def _miou(matrix: Ints, frames: Dataset, settings: Settings) -> float | None:
    return if_present(lambda: Scores(matrix, frames.taxonomy, settings.score_classes).miou)
