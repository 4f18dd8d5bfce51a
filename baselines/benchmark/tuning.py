"""Tune the fusion's weight and the CRF by mIoU, with a bounded number of trials."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

from baselines.stages.pipeline import INDICES, PAPER_BETA, Band, Crf, Fusion, Pipeline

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
