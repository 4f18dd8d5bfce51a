"""The search for the settings of the tuned rows, in a bounded number of trials."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple, cast

from msgspec import structs

from baselines.postprocess.pipeline import (
    INDICES,
    PAPER_BETA,
    Band,
    Crf,
    Fusion,
    NirInput,
    Pipeline,
)

ScorePipelines = Callable[[Sequence[Pipeline]], Sequence[float]]
"""A function that scores several pipelines in one pass over the frames."""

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
_EVIDENCE_ROWS: dict[NirInput, str] = {"corrected": "lts+evidence", "flat": "flat+evidence"}


class TunedRow(NamedTuple):
    """The outcome of the search for one row."""

    pipeline: Pipeline
    candidates: list[Pipeline]
    """All pipelines that were compared."""


def tuned_rows(score: ScorePipelines, with_nir: bool) -> dict[str, TunedRow]:
    """Tune the fusion and the CRF for the highest `score`, and return the outcomes by row name."""
    search, rows = _PipelineSearch(score), {}
    if with_nir:
        histogram = search.best(Pipeline(fusion=fusion) for fusion in _HISTOGRAM_FUSIONS)
        rows["lts+tuned-histogram"] = search.finish(histogram)
    rows["lts+tuned-crf"] = search.finish(search.with_crf(Pipeline(), ("vis",), _CRF_SETTINGS))
    for nir, name in _EVIDENCE_ROWS.items() if with_nir else ():
        start = search.best(Pipeline(fusion=fusion, nir=nir) for fusion in _EVIDENCE_FUSIONS)
        rows[name] = search.finish(evidence := search.tune(start, _FUSION_SETTINGS))
        guide: tuple[Band, ...] = "vis", cast(Fusion, evidence.fusion).index
        rows[f"{name}+tuned-crf"] = search.finish(search.with_crf(evidence, guide, [*_GRID]))
    return rows


def max_trials(with_nir: bool) -> int:
    """Compute the highest number of pipelines that `tuned_rows` can try."""

    def trials(names: Iterable[str]) -> int:
        return sum(min(2 * r, len(_GRID[name]) - 1) for name in names for r in _SEARCH_RADII)

    # Each CRF search also tries its starting point, and the CRF that is switched off.
    evidence = len(_EVIDENCE_FUSIONS) + trials(_FUSION_SETTINGS) + 2 + trials(_GRID)
    fusions = len(_HISTOGRAM_FUSIONS) + len(_EVIDENCE_ROWS) * evidence
    return 2 + trials(_CRF_SETTINGS) + with_nir * fusions


class _PipelineSearch:
    """A coordinate search over the settings of a pipeline, which scores no pipeline twice."""

    def __init__(self, score: ScorePipelines) -> None:
        self._score = score
        self._scores: dict[Pipeline, float] = {}
        self._tried: list[Pipeline] = []

    def finish(self, winner: Pipeline) -> TunedRow:
        """End the search for one row, and start that for the next."""
        tried, self._tried = self._tried, []
        return TunedRow(winner, list(dict.fromkeys(tried)))

    def best(self, pipelines: Iterable[Pipeline]) -> Pipeline:
        """Return the pipeline with the highest score, or the first one if several are equal."""
        candidates = list(dict.fromkeys(pipelines))
        self._tried += candidates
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
        off, weak = (structs.replace(plain, crf=crf) for crf in crfs)
        return self.best([off, self.tune(weak, names)])
