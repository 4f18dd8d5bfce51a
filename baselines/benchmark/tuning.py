"""Tune the fusion's weight and the CRF by mIoU, with a bounded number of trials."""

from collections.abc import Callable, Iterable, Sequence

from baselines.stages.pipeline import INDICES, PAPER_BETA, Band, Crf, Fusion, Method, Pipeline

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
}
_FUSION_ONLY = ("index_gain", "weight")
_REACHES = (2, 1)  # rungs tried on either side of a setting, in each sweep


def tuned_rows(judge: Judge, with_nir: bool) -> dict[str, Pipeline]:
    search = _Search(judge)
    crf_alone = {"lts+tuned-crf": search.climb(Pipeline(crf=_gentle_crf("vis")))}
    if not with_nir:
        return crf_alone
    evidence = search.best_fusion("evidence")
    guided = Pipeline(fusion=evidence, crf=_gentle_crf("vis", evidence.index))
    return {
        "lts+tuned-histogram": Pipeline(fusion=search.best_fusion("histogram")),
        **crf_alone,
        "lts+evidence": Pipeline(fusion=evidence),
        "lts+evidence+tuned-crf": search.climb(guided),
    }


def most_trials(with_nir: bool) -> int:
    """How many pipelines `tuned_rows` may try."""
    tries = {n: sum(min(2 * r, len(rungs) - 1) for r in _REACHES) for n, rungs in _LADDERS.items()}
    crf_alone = 2 + sum(count for name, count in tries.items() if name not in _FUSION_ONLY)
    fusions = 2 * len(INDICES) * len(_LADDERS["weight"])
    return crf_alone + with_nir * (fusions + 2 + sum(tries.values()))


def _gentle_crf(*guide: Band) -> Crf:
    return Crf(guide, appearance_weight=2, smoothness_weight=1)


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

    def best_fusion(self, method: Method) -> Fusion:
        fusions = [Fusion(method, index, w) for w in _LADDERS["weight"] for index in INDICES]
        by_pipeline = {Pipeline(fusion=fusion): fusion for fusion in fusions}
        return by_pipeline[self.best(by_pipeline)]

    def climb(self, start: Pipeline) -> Pipeline:
        """One setting at a time. A CRF that only harms ends with both its weights at zero."""
        current = start
        for reach in _REACHES:
            for name, ladder in _LADDERS.items():
                if start.fusion or name not in _FUSION_ONLY:
                    rung = ladder.index(current.setting(name))
                    near = ladder[max(rung - reach, 0) : rung + reach + 1]
                    current = self.best([current, *(current.with_setting(name, v) for v in near)])
        idle = current.with_setting("appearance_weight", 0).with_setting("smoothness_weight", 0)
        return self.best([idle, current])
