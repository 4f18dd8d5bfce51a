"""The part of a benchmark that fits, tunes and chooses, all on validation frames.

`BenchmarkSplits` selects the frames, and refuses a selection that would make the scores unfair.
`fit_stages` fits the temperatures and the index histograms. It then tunes the fusion and the CRF
for mIoU in a bounded number of trials, and chooses the best row on held-out frames.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any, Self, cast

import numpy as np
import torch

from baselines.benchmark.results import Settings
from baselines.card import Card
from baselines.postprocess.nir_fusion import CELL_SHAPE, NirBands, count_cells
from baselines.postprocess.pipeline import (
    ABLATION_ROWS,
    BEST,
    INDICES,
    NETWORK,
    PAPER_BETA,
    PAPER_ROWS,
    Band,
    Crf,
    Fusion,
    Index,
    Pipeline,
)
from baselines.postprocess.stages import LogitFrame, PipelineRunner, Stages
from baselines.postprocess.temperature import fit_temperature
from baselines.selection import BlockSplit, ClassPresence, choose_split, having, scoring_split
from devkit.arrays import Floats32, Ints
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.splits import EVERY_FRAME, beside
from devkit.errors import RequestError, if_present
from devkit.metrics.masks import Scores, confusion
from devkit.reporting import progress_bar
from devkit.writing import writing

LogitFunction = Callable[[Sample], Floats32]
"""A network, as a function from a sample to its (K, H, W) logits."""
ScorePipelines = Callable[[Sequence[Pipeline]], Sequence[float]]
"""A function that scores several pipelines in one pass over the frames."""

_FITTING_SHARE = 0.6  # of the validation frames; the others are held out to choose the best row
_MIN_LOGIT = -1000.0  # it fits in float16, and its softmax is 0 at any temperature

_GRID: dict[str, tuple[float, ...]] = {  # the values that tuning tries for each setting
    "appearance_weight": (0, 1, 2, 4, 10, 20),
    "theta_beta": (3, 6, 13, 26, 52),
    "theta_alpha": (3, 10, 30, 80),
    "smoothness_weight": (0, 1, 3),
    "theta_gamma": (1, 3),
    "index_gain": (1, 2, 4, 8),
    "weight": (0, 0.25, 0.5, PAPER_BETA, 1, 1.5, 2, 3, 4),
    "prior": (0, 0.25, 0.5, 0.75),
}
_SEARCH_RADII = (2, 1)  # how many values each pass tries on either side of the current one
_FUSION_SETTINGS = ("weight", "prior")
_CRF_SETTINGS = tuple(name for name in _GRID if name not in ("index_gain", *_FUSION_SETTINGS))
_HISTOGRAM_FUSIONS = [Fusion("histogram", index, w) for w in _GRID["weight"] for index in INDICES]
_EVIDENCE_FUSIONS = [Fusion("evidence", i, 1, bright) for bright in (False, True) for i in INDICES]


@dataclass(frozen=True)
class BenchmarkSplits:
    """The test frames that a benchmark scores, and the validation frames that it fits on."""

    split: str
    fit_split: str
    test: Dataset
    validation: Dataset
    skipped: int
    """The number of frames in either split that lack a label, or an input of a network."""
    training_frames: int = 0
    """The number of test frames that the network was trained on, or that also validate."""

    @classmethod
    def choose(
        cls,
        dataset: Dataset,
        split: str,
        fit_split: str | None,
        cards: Sequence[Card],
        limit: int | None,
        allow_training_frames: bool,
    ) -> Self:
        """Select the frames of both splits that have a label and the inputs of all networks."""
        names = str(split), str(fit_split or beside(split, "val"))
        recorded = _common_split(dataset, cards, names)
        test = scoring_split(dataset, names[0], recorded)[1]
        validation = choose_split(dataset, names[1], names[1], recorded)[1]
        shared = sorted(set(test.keys()).intersection(validation.keys()))
        if shared and not (allow_training_frames and split == EVERY_FRAME):
            flag = ", or pass --allow-training-frames" if split == EVERY_FRAME else ""
            raise RequestError(
                f"{len(shared):,} frames, such as {shared[0]}, are both in {split!r}, to score, "
                f"and in {names[1]!r}, to fit on. Choose another --split or --fit-split{flag}."
            )
        needs = tuple(dict.fromkeys(need for card in cards for need in (*card.needs, "label")))
        usable = having(test, needs, names[0]), having(validation, needs, names[1])
        skipped = len(test) + len(validation) - sum(map(len, usable))
        return cls(*names, usable[0][:limit], usable[1][:limit], skipped)

    @property
    def nir_frames(self) -> int:
        """The number of frames whose NIR is used, which is 0 unless both splits have some."""
        counts = [len(frames.select(has="nir")) for frames in (self.test, self.validation)]
        return sum(counts) if all(counts) else 0

    def matched(self, card: Card, allow_other_classes: bool, allow_training_frames: bool) -> Self:
        """Relabel both splits with one network's classes, and check for its training frames."""
        both = [
            _in_network_classes(card, card.matched(frames, allow_other_classes=allow_other_classes))
            for frames in (self.test, self.validation)
        ]
        if not allow_training_frames:
            card.require_unseen(self.test)
            if trained := card.seen(self.validation):
                raise RequestError(
                    f"The checkpoint was trained on frames of {self.fit_split!r}, such as "
                    f"{min(trained)}, so stages fitted there would trust it too much. Choose "
                    "another --fit-split, or pass --allow-training-frames."
                )
        seen = {*card.seen(self.test), *self.validation.keys()}.intersection(self.test.keys())
        return replace(self, test=both[0], validation=both[1], training_frames=len(seen))

    def check_classes(self, score_classes: Sequence[str]) -> None:
        """Warn of scored classes without test pixels, and raise if a split has only one class."""
        ClassPresence.search(self.validation, self.fit_split).require_two(score_classes)
        ClassPresence.search(self.test, self.split).report(score_classes)


def _common_split(
    dataset: Dataset, cards: Sequence[Card], names: Sequence[str]
) -> BlockSplit | None:
    """Return the split that the runs recorded for this data, and raise if they disagree."""
    recorded = {split for card in cards if (split := card.split_for(dataset))}
    if len(recorded) > 1 and any(name in split.blocks for split in recorded for name in names):
        raise RequestError(
            "These runs recorded different splits of the data, since they were given different "
            "frames. Benchmark each alone, or train them on the same frames."
        )
    return next(iter(recorded), None)


def _in_network_classes(card: Card, frames: Dataset) -> Dataset:
    """Match the classes to a network's by name, and ignore the pixels of those that it lacks."""
    if frames.taxonomy.names == card.taxonomy.names:
        return frames
    by_name = {frames.taxonomy.name: {"*": "ignore"}}
    return frames.relabeled(replace(card.taxonomy, mapping=by_name))


@dataclass(frozen=True, eq=False)
class StageFit:
    """The fitted stages, and the scores of their rows on the validation frames."""

    stages: Stages
    best: str
    """The name of the chosen row, which the row `best` repeats."""
    miou: dict[str, float]
    """The mIoU of each row on all validation frames."""
    held_out_miou: dict[str, float | None]
    """The mIoU of each row on the frames that were not used for tuning, or None without any."""
    held_out_frames: int


def fit_stages(
    network: LogitFunction, frames: Dataset, settings: Settings, with_nir: bool
) -> StageFit:
    """Fit and tune the stages on some validation frames, and choose the best row on the others."""
    count = min(settings.fit_frames, round(_FITTING_SHARE * len(frames)))
    fits = np.isin(np.arange(len(frames)), (np.arange(count) + 0.5) * len(frames) // count)
    with TemporaryFile() as file:
        cache = _LogitCache(file)
        for frame in logit_frames(network, frames[fits], "network"):
            cache.append(frame)
        counts = _index_counts(frames) if with_nir else {}
        temperature = fit_temperature(cache)
        stages = Stages(temperature, counts, tuple(frames.keys()), {}, settings.crf_backend)
        stages = replace(stages, rows=_all_rows(stages, cache, frames, settings))
        fitted = _confusions(stages, list(stages.rows.values()), cache)
    unseen = logit_frames(network, frames[~fits], "choose")
    held_out = _confusions(stages, list(stages.rows.values()), unseen)
    overall, held_out_miou = {}, {}
    for row, seen, other in zip(stages.rows, fitted, held_out, strict=True):
        overall[row] = Scores(seen + other, frames.taxonomy, settings.score_classes).miou
        held_out_miou[row] = _miou(other, frames, settings)
    best = choose_best(overall, held_out_miou)
    stages = replace(stages, rows={**stages.rows, BEST: stages.rows[best]})
    return StageFit(stages, best, overall, held_out_miou, len(frames) - count)


def choose_best(overall: dict[str, float], held_out: dict[str, float | None]) -> str:
    """Choose the best row on held-out frames, of those that are no worse than `network` overall."""
    eligible = [row for row in overall if overall[row] >= overall[NETWORK]]
    return max(eligible, key=lambda row: (held_out[row] or 0, overall[row]))


def logit_frames(network: LogitFunction, dataset: Dataset, title: str) -> Iterable[LogitFrame]:
    """Run the network on each frame, under a progress bar with this title."""
    with progress_bar(title, len(dataset)) as advance:
        for sample in dataset:
            yield LogitFrame(sample, network(sample))
            advance(1)


class _LogitCache(Sequence[LogitFrame]):
    """Frames whose logits are kept in a temporary file, so that the network runs once for each.

    It stores each logit minus its pixel's highest one in 16 bits, which keeps the best class.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: list[tuple[Sample, int]] = []

    def append(self, frame: LogitFrame) -> None:
        gaps = torch.from_numpy(frame.logits - frame.logits.max(0)).clamp_(min=_MIN_LOGIT).half()
        with writing(Path(gettempdir())):
            self._entries.append((frame.sample, self._file.seek(0, 2)))
            np.save(self._file, gaps.numpy())

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, position: Any) -> Any:
        sample, offset = self._entries[position]
        self._file.seek(offset)
        return LogitFrame(sample, torch.from_numpy(np.load(self._file)).float().numpy())


def _index_counts(frames: Dataset) -> dict[Index, Ints]:
    """Count the histogram cells of each vegetation index over the frames that have NIR."""
    classes = len(frames.taxonomy)
    counts = {index: np.zeros((classes, *CELL_SHAPE), np.int64) for index in INDICES}
    for sample in frames.select(has="nir"):
        label = sample.label()
        for index, cells in NirBands.of(sample).cells.items():
            counts[index] += count_cells(cells, label, classes)
    return counts


def _all_rows(
    stages: Stages, cache: _LogitCache, frames: Dataset, settings: Settings
) -> dict[str, Pipeline]:
    """Collect the fixed and the tuned rows. Without NIR, leave out those that need it."""
    with_nir = bool(stages.counts)
    with progress_bar("tune", max_trials(with_nir)) as advance:

        def score(pipelines: Sequence[Pipeline]) -> list[float]:
            matrices = _confusions(stages, pipelines, cache)
            advance(len(pipelines))
            return [_miou(matrix, frames, settings) or 0 for matrix in matrices]

        rows = {**PAPER_ROWS, **ABLATION_ROWS, **tuned_rows(score, with_nir)}
    return {name: row for name, row in rows.items() if with_nir or not row.uses_nir}


def _confusions(
    stages: Stages, pipelines: Sequence[Pipeline], frames: Iterable[LogitFrame]
) -> Ints:
    """Compute each pipeline's confusion matrix. No frame is scored with its own index counts."""
    classes, fuses = stages.classes, any(pipeline.fusion for pipeline in pipelines)
    matrices = np.zeros((len(pipelines), classes, classes + 1), np.int64)
    for frame in frames:
        runner = PipelineRunner(stages.without(frame) if fuses else stages, frame)
        matrices += [confusion(frame.label, runner.labels(p), classes) for p in pipelines]
    return matrices


def _miou(matrix: Ints, frames: Dataset, settings: Settings) -> float | None:
    return if_present(lambda: Scores(matrix, frames.taxonomy, settings.score_classes).miou)


def tuned_rows(score: ScorePipelines, with_nir: bool) -> dict[str, Pipeline]:
    """Tune the fusion and the CRF for the highest `score`, and return the pipelines by row name."""
    search = _PipelineSearch(score)
    crf_alone = {"lts+tuned-crf": search.with_crf(Pipeline(), ("vis",), _CRF_SETTINGS)}
    if not with_nir:
        return crf_alone
    start = search.best(Pipeline(fusion=fusion) for fusion in _EVIDENCE_FUSIONS)
    evidence = search.tune(start, _FUSION_SETTINGS)
    guide: tuple[Band, ...] = "vis", cast(Fusion, evidence.fusion).index
    return {
        "lts+tuned-histogram": search.best(Pipeline(fusion=f) for f in _HISTOGRAM_FUSIONS),
        **crf_alone,
        "lts+evidence": evidence,
        "lts+evidence+tuned-crf": search.with_crf(evidence, guide, [*_GRID]),
    }


def max_trials(with_nir: bool) -> int:
    """Compute the highest number of pipelines that `tuned_rows` can try."""

    def trials(names: Iterable[str]) -> int:
        return sum(min(2 * r, len(_GRID[name]) - 1) for name in names for r in _SEARCH_RADII)

    fusions = len(_HISTOGRAM_FUSIONS) + len(_EVIDENCE_FUSIONS) + trials(_FUSION_SETTINGS)
    # Each CRF search also tries its starting point, and the CRF that is switched off.
    return 2 + trials(_CRF_SETTINGS) + with_nir * (fusions + 2 + trials(_GRID))


class _PipelineSearch:
    """A coordinate search over the settings of a pipeline, which scores no pipeline twice."""

    def __init__(self, score: ScorePipelines) -> None:
        self._score = score
        self._scores: dict[Pipeline, float] = {}

    def best(self, pipelines: Iterable[Pipeline]) -> Pipeline:
        """Return the pipeline with the highest score, or the first one if several are equal."""
        candidates = list(dict.fromkeys(pipelines))
        if untried := [pipeline for pipeline in candidates if pipeline not in self._scores]:
            self._scores.update(zip(untried, self._score(untried), strict=True))
        return max(candidates, key=self._scores.__getitem__)

    def tune(self, current: Pipeline, names: Sequence[str]) -> Pipeline:
        """Improve the named settings of a pipeline, one at a time."""
        for radius, name in product(_SEARCH_RADII, names):
            position = _GRID[name].index(current.setting(name))
            near = _GRID[name][max(position - radius, 0) : position + radius + 1]
            current = self.best([current, *(current.with_setting(name, v) for v in near)])
        return current

    def with_crf(self, plain: Pipeline, guide: tuple[Band, ...], names: Sequence[str]) -> Pipeline:
        """Add a CRF and tune it, starting weak. If it only does harm, both its weights become 0."""
        crfs = (Crf(guide, appearance_weight=2 * w, smoothness_weight=w) for w in (0, 1))
        off, weak = (Pipeline(fusion=plain.fusion, crf=crf) for crf in crfs)
        return self.best([off, self.tune(weak, names)])
