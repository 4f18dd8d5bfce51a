"""The frames that a benchmark fits on and scores, and what would make it unfair.

Frames whose logits wait on disk, so that the network sees each image once.

Tune the fusion's weight and the CRF by mIoU, with a bounded number of trials.

Everything that is fitted or chosen, all of it on validation frames.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any, Self

import numpy as np
import torch

from baselines.benchmark.results import Settings
from baselines.card import Card
from baselines.postprocess.nir_fusion import LEVELS, SHADES, Bands, ScoredFrame, count_cells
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
from baselines.postprocess.stages import Refiner, Stages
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


@dataclass(frozen=True)
class Splits:
    split: str
    fit_split: str
    test: Dataset
    validation: Dataset
    skipped: int
    training_frames: int = 0
    """Test frames that the network was trained on, or that are validation frames too."""

    @classmethod
    def choose(
        cls,
        dataset: Dataset,
        split: str,
        fit_split: str | None,
        cards: Sequence[Card],
        limit: int | None,
        allow_training_frames: bool = False,
    ) -> Self:
        """The same frames for every network: those that all of them can read."""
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
    def with_nir(self) -> bool:
        return all(frames.select(has="nir") for frames in (self.test, self.validation))

    def matched(self, card: Card, allow_other_classes: bool, allow_training_frames: bool) -> Self:
        """With one network's classes."""
        both = [
            _with_classes(card, card.matched(frames, allow_other_classes=allow_other_classes))
            for frames in (self.test, self.validation)
        ]
        if not allow_training_frames:
            card.require_unseen(self.test)
            self._require_unseen_validation(card)
        seen = {*card.seen(self.test), *self.validation.keys()}.intersection(self.test.keys())
        return replace(self, test=both[0], validation=both[1], training_frames=len(seen))

    def check_classes(self, score_classes: Sequence[str]) -> None:
        """Warn of scored classes without test pixels, and stop if a split has only one class."""
        ClassPresence.search(self.validation, self.fit_split).require_two(score_classes)
        ClassPresence.search(self.test, self.split).report(score_classes)

    def _require_unseen_validation(self, card: Card) -> None:
        if seen := card.seen(self.validation):
            raise RequestError(
                f"The checkpoint was trained on frames of {self.fit_split!r}, such as {min(seen)}, "
                "so stages fitted there would trust it too much. Choose another --fit-split, or "
                "pass --allow-training-frames."
            )


def _common_split(
    dataset: Dataset, cards: Sequence[Card], names: Sequence[str]
) -> BlockSplit | None:
    """The split that the runs recorded for this data. Where they differ, none is the right one."""
    recorded = {split for card in cards if (split := card.split_for(dataset))}
    if len(recorded) > 1 and any(name in split.blocks for split in recorded for name in names):
        raise RequestError(
            "These runs recorded different splits of the data, since they were given different "
            "frames. Benchmark each alone, or train them on the same frames."
        )
    return next(iter(recorded), None)


def _with_classes(card: Card, frames: Dataset) -> Dataset:
    """By name. A class that the network lacks has no probability, so its pixels are ignored."""
    if frames.taxonomy.names == card.taxonomy.names:
        return frames
    by_name = {frames.taxonomy.name: {"*": "ignore"}}
    return frames.relabeled(replace(card.taxonomy, mapping=by_name))


_LOWEST = -1000.0  # float16 holds it, and the softmax makes nothing of it at any temperature


class Spill(Sequence[ScoredFrame]):
    """Stores each logit's gap to its pixel's highest in 16 bits, which keeps the best class."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: list[tuple[Sample, int]] = []

    def append(self, frame: ScoredFrame) -> None:
        gaps = torch.from_numpy(frame.logits - frame.logits.max(0)).clamp_(min=_LOWEST).half()
        with writing(Path(gettempdir())):
            self._entries.append((frame.sample, self._file.seek(0, 2)))
            np.save(self._file, gaps.numpy())

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, place: Any) -> Any:
        sample, offset = self._entries[place]
        self._file.seek(offset)
        return ScoredFrame(sample, torch.from_numpy(np.load(self._file)).float().numpy())


Judge = Callable[[Sequence[Pipeline]], Sequence[float]]
"""Scores pipelines, in one pass over the frames."""

_LADDERS: dict[str, tuple[float, ...]] = {
    "appearance_weight": (0, 1, 2, 4, 10, 20),
    "theta_beta": (3, 6, 13, 26, 52),
    "theta_alpha": (3, 10, 30, 80),
    "smoothness_weight": (0, 1, 3),
    "theta_gamma": (1, 3),
    "index_gain": (1, 2, 4, 8),
    "weight": (0, 0.25, 0.5, PAPER_BETA, 1, 1.5, 2, 3, 4),
    "prior": (0, 0.25, 0.5, 0.75),
}
_OF_FUSION = ("weight", "prior")
_OF_CRF = tuple(name for name in _LADDERS if name not in ("index_gain", *_OF_FUSION))
_REACHES = (2, 1)  # rungs tried on either side of a setting, in each sweep

_HISTOGRAMS = [Fusion("histogram", index, w) for w in _LADDERS["weight"] for index in INDICES]
_EVIDENCES = [Fusion("evidence", index, 1, bright) for bright in (False, True) for index in INDICES]


def tuned_rows(judge: Judge, with_nir: bool) -> dict[str, Pipeline]:
    search = _Search(judge)
    crf_alone = {"lts+tuned-crf": search.with_crf(Pipeline(), ("vis",), _OF_CRF)}
    if not with_nir:
        return crf_alone
    start = search.best_fusion(_EVIDENCES)
    evidence = search.climb(Pipeline(fusion=start), _OF_FUSION)
    return {
        "lts+tuned-histogram": Pipeline(fusion=search.best_fusion(_HISTOGRAMS)),
        **crf_alone,
        "lts+evidence": evidence,
        "lts+evidence+tuned-crf": search.with_crf(evidence, ("vis", start.index), [*_LADDERS]),
    }


def most_trials(with_nir: bool) -> int:
    """How many pipelines `tuned_rows` may try."""

    def climb(names: Iterable[str]) -> int:
        return sum(min(2 * r, len(_LADDERS[name]) - 1) for name in names for r in _REACHES)

    fusions = len(_HISTOGRAMS) + len(_EVIDENCES) + climb(_OF_FUSION)
    return 2 + climb(_OF_CRF) + with_nir * (fusions + 2 + climb(_LADDERS))


class _Search:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._scores: dict[Pipeline, float] = {}

    def best(self, pipelines: Iterable[Pipeline]) -> Pipeline:
        """The first of equals."""
        candidates = list(dict.fromkeys(pipelines))
        if untried := [pipeline for pipeline in candidates if pipeline not in self._scores]:
            self._scores.update(zip(untried, self._judge(untried), strict=True))
        return max(candidates, key=self._scores.__getitem__)

    def best_fusion(self, fusions: Iterable[Fusion]) -> Fusion:
        by_pipeline = {Pipeline(fusion=fusion): fusion for fusion in fusions}
        return by_pipeline[self.best(by_pipeline)]

    def climb(self, current: Pipeline, names: Sequence[str]) -> Pipeline:
        """One setting at a time."""
        for reach, name in product(_REACHES, names):
            rung = _LADDERS[name].index(current.setting(name))
            near = _LADDERS[name][max(rung - reach, 0) : rung + reach + 1]
            current = self.best([current, *(current.with_setting(name, v) for v in near)])
        return current

    def with_crf(self, plain: Pipeline, guide: tuple[Band, ...], names: Sequence[str]) -> Pipeline:
        """It starts gentle. One that only harms ends with both its weights at zero."""
        idle, gentle = (
            Pipeline(
                fusion=plain.fusion, crf=Crf(guide, appearance_weight=2 * w, smoothness_weight=w)
            )
            for w in (0, 1)
        )
        return self.best([idle, self.climb(gentle, names)])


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


def frames_of(network: Network, dataset: Dataset, title: str) -> Iterable[ScoredFrame]:
    with progress_bar(title, len(dataset)) as advance:
        for sample in dataset:
            yield ScoredFrame(sample, network(sample))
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
    with progress_bar("tune", most_trials(with_nir)) as advance:

        def judge(pipelines: Sequence[Pipeline]) -> list[float]:
            matrices = _confusions(stages, pipelines, spill)
            advance(len(pipelines))
            return [_miou(matrix, frames, settings) or 0 for matrix in matrices]

        rows = {**PAPER_ROWS, **ABLATION_ROWS, **tuned_rows(judge, with_nir)}
    return {name: row for name, row in rows.items() if with_nir or not row.uses_nir}


def _confusions(
    stages: Stages, pipelines: Sequence[Pipeline], frames: Iterable[ScoredFrame]
) -> Ints:
    """One matrix for each pipeline. No frame is scored with its own index counts."""
    classes, fuses = stages.classes, any(pipeline.fusion for pipeline in pipelines)
    matrices = np.zeros((len(pipelines), classes, classes + 1), np.int64)
    for frame in frames:
        refiner = Refiner(stages.without(frame) if fuses else stages, frame)
        matrices += [confusion(frame.label, refiner.labels(p), classes) for p in pipelines]
    return matrices


def _miou(matrix: Ints, frames: Dataset, settings: Settings) -> float | None:
    return if_present(lambda: Scores(matrix, frames.taxonomy, settings.score_classes).miou)
