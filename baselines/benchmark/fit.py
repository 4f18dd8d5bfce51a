"""The part of a benchmark that fits, tunes and chooses, all on validation frames.

`fit_stages` fits the temperatures and the index histograms, and tunes the fusion and the CRF. It
chooses the best row by cross-validation: each frame is scored with the other frames' histograms,
and with the settings that were best on the other frames.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import msgspec
import numpy as np

from baselines.benchmark.results import Settings
from baselines.benchmark.tuning import TunedRow, max_trials, tuned_rows
from baselines.card import InputGeometry
from baselines.postprocess.frame import FrameImages, LogitFrame
from baselines.postprocess.nir_correction import Grid, NirReference
from baselines.postprocess.nir_fusion import count_cells
from baselines.postprocess.pipeline import (
    ABLATION_ROWS,
    BEST,
    CONTROL,
    INDICES,
    NETWORK,
    PAPER_ROWS,
    Histogram,
    NirInput,
    Pipeline,
    histograms_of,
)
from baselines.postprocess.runner import PipelineRunner, nir_input
from baselines.postprocess.stages import Stages
from baselines.postprocess.temperature_fit import fit_temperature
from baselines.selection import evenly_spaced
from devkit.arrays import Floats32, Ints
from devkit.core.dataset import Dataset
from devkit.errors import if_present
from devkit.metrics.masks import Scores, confusion
from devkit.reporting import progress_bar
from devkit.writing import writing

LogitFrames = Callable[[Dataset, str], Iterator[LogitFrame]]
"""A function that runs the model on frames, under a progress bar with the given title."""
MeanIou = Callable[[Ints], float | None]
"""A function that gives the mIoU of a confusion matrix, or None without a scored pixel."""

_MIN_LOGIT = -1000.0  # it fits in float16, and its softmax is 0 at any temperature
_CORRECTED: tuple[NirInput, ...] = "corrected", "flat"


@dataclass(frozen=True, eq=False)
class StageFit:
    """The fitted stages, and the scores of their rows on the validation frames."""

    stages: Stages
    best: str
    """The name of the chosen row, which the row `best` repeats."""
    miou: dict[str, float]
    """The mIoU of each row on all validation frames."""
    held_out_miou: dict[str, float | None]
    """The cross-validated mIoU of each row, or None if there is only one frame."""
    held_out_frames: int
    """The number of frames beyond `fit_frames`, which were only scored."""


def fit_stages(run: LogitFrames, frames: Dataset, settings: Settings, with_nir: bool) -> StageFit:
    """Fit and tune the stages on validation frames, and choose the best row and the control."""

    def miou(matrix: Ints) -> float | None:
        return if_present(lambda: Scores(matrix, frames.taxonomy, settings.score_classes).miou)

    fitting = evenly_spaced(frames, settings.fit_frames)
    with TemporaryFile() as file:
        cache = _LogitCache(file, fitting, run(fitting, "network"))
        stages = _untuned_stages(cache, frames, settings, with_nir)
        trials = _Trials(stages, cache, miou)
        rows = trials.all_rows(with_nir)
    pipelines = [row.pipeline for row in rows.values()]
    others = frames[~np.isin(frames.rows, fitting.rows)]
    unseen = sum(_confusions(stages, pipelines, frame) for frame in run(others, "choose"))
    overall, held_out = {}, {}
    for (name, row), extra in zip(
        rows.items(), unseen + np.zeros((len(rows), 1, 1), int), strict=True
    ):
        matrix = trials.matrices[row.pipeline].sum(0) + extra
        overall[name] = Scores(matrix, frames.taxonomy, settings.score_classes).miou
        candidates = np.array([trials.matrices[each] for each in row.candidates])
        held_out[name] = miou(cross_validated(candidates, miou) + extra)

    def choose(is_allowed: Callable[[Pipeline], bool]) -> str:
        allowed = {name: overall[name] for name, row in rows.items() if is_allowed(row.pipeline)}
        return choose_best(allowed, held_out)

    chosen = {CONTROL: choose(lambda pipeline: not pipeline.uses_nir)} if with_nir else {}
    chosen[BEST] = choose(lambda each: each.nir != "flat" and not each.needs_steady_exposure)
    shown = {name: name for name, row in rows.items() if row.pipeline.nir != "flat"} | chosen
    final = {name: rows[source].pipeline for name, source in shown.items()}
    used = {name: stages.histograms[name] for name in histograms_of(final.values())}
    return StageFit(
        replace(stages, histograms=used, rows=final),
        chosen[BEST],
        {name: overall[source] for name, source in shown.items()},
        {name: held_out[source] for name, source in shown.items()},
        len(others),
    )


def cross_validated(matrices: Ints, miou: MeanIou) -> Ints:
    """Score each frame with the candidate that is best on all other frames.

    Args:
        matrices: The (candidates, frames, K, K + 1) confusion matrices.
        miou: The score to maximise.

    Returns:
        The sum of the frames' matrices. It is empty if there is only one frame.
    """
    total, frames = np.zeros_like(matrices[0, 0]), matrices.swapaxes(0, 1)
    sums = frames.sum(0)
    for own in frames if len(frames) > 1 else ():
        total += own[np.argmax([miou(rest) or 0 for rest in sums - own])]
    return np.asarray(total)


def choose_best(overall: dict[str, float], held_out: dict[str, float | None]) -> str:
    """Choose the best row by its held-out score, of those no worse than `network` overall."""
    eligible = [row for row in overall if overall[row] >= overall[NETWORK]]
    return max(eligible, key=lambda row: (held_out[row] or 0, overall[row]))


class _LogitCache(Sequence[LogitFrame]):
    """Frames whose logits are kept in a temporary file, so that the network runs once for each.

    It stores each pixel's highest logit, and the gaps to it in 16 bits, which keeps the best class.
    """

    def __init__(self, file: IO[bytes], samples: Dataset, frames: Iterable[LogitFrame]) -> None:
        self._file, self._samples, self._offsets = file, samples, []
        for frame in frames:
            highest = frame.logits.max(0)
            with writing(Path(gettempdir())):
                self._offsets.append(file.tell())
                np.save(file, highest)
                np.save(file, np.maximum(frame.logits - highest, _MIN_LOGIT).astype(np.float16))

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, position: Any) -> Any:
        self._file.seek(self._offsets[position])
        return LogitFrame(self._samples[position], np.load(self._file) + np.load(self._file))


def _untuned_stages(
    cache: _LogitCache, frames: Dataset, settings: Settings, with_nir: bool
) -> Stages:
    """Fit the temperatures and the NIR statistics. The histograms count all frames with NIR."""
    # The scale alone matters here. Whether frames are undistorted is the network's concern.
    geometry = msgspec.structs.replace(InputGeometry.of(*frames), undistorted=False)
    temperature = fit_temperature(cache, settings.temperature_network)
    keys, backend = tuple(frames.keys()), settings.crf_backend
    stages = Stages(temperature, keys, frames.taxonomy, geometry, crf_backend=backend)
    if not with_nir:
        return stages

    def reference(nir: NirInput) -> NirReference:
        some = map(FrameImages, evenly_spaced(frames.select(has="nir"), settings.fit_frames))
        return NirReference.fit(((f.uncorrected(nir), f.label) for f in some), stages.classes)

    stages = replace(stages, references={nir: reference(nir) for nir in _CORRECTED})
    kinds: list[NirInput] = ["raw", *_CORRECTED]
    totals: dict[Histogram, Any] = dict.fromkeys(product(kinds, INDICES), 0)
    for frame in map(FrameImages, frames):
        for name, counts in _frame_counts(stages, frame, [*totals]).items():
            totals[name] += counts
    return replace(stages, histograms=totals)


def _frame_counts(
    stages: Stages, frame: FrameImages, names: Sequence[Histogram]
) -> dict[Histogram, Ints]:
    """Count one frame's pixels for some histograms. Its label tells its exposure."""

    def one_hot(grid: Grid) -> Floats32:
        ids = np.arange(stages.classes)[:, None, None]
        return np.asarray(frame.label[grid] == ids, np.float32)

    bands = {nir: nir_input(stages, frame, nir, one_hot) for nir in dict(names)}
    count = partial(count_cells, label=frame.label, classes=stages.classes)
    return {(nir, index): count(bands[nir].cells(index)) for nir, index in names}


def without_frame(stages: Stages, frame: FrameImages, names: Sequence[Histogram]) -> Stages:
    """Subtract a validation frame from these histograms, unless one would then be empty."""
    own = _frame_counts(stages, frame, names)
    rest = {name: stages.histograms[name] - counts for name, counts in own.items()}
    kept = {name: left if left.any() else own[name] for name, left in rest.items()}
    return replace(stages, histograms=kept)


def _confusions(stages: Stages, pipelines: Sequence[Pipeline], frame: LogitFrame) -> Ints:
    """Compute each pipeline's confusion matrix on a validation frame, without its own counts."""
    runner = PipelineRunner(without_frame(stages, frame, histograms_of(pipelines)), frame)
    return np.array([confusion(frame.label, runner.labels(p), stages.classes) for p in pipelines])


class _Trials:
    """The pipelines that were tried on the fitting frames.

    Attributes:
        matrices: The (frames, K, K + 1) confusion matrices of each pipeline.
    """

    def __init__(self, stages: Stages, frames: Sequence[LogitFrame], miou: MeanIou) -> None:
        self._stages, self._frames, self._miou = stages, frames, miou
        self.matrices: dict[Pipeline, Ints] = {}

    def all_rows(self, with_nir: bool) -> dict[str, TunedRow]:
        """Score the fixed rows, and tune the others. Without NIR, leave out those that need it."""
        fixed = {
            n: p for n, p in (PAPER_ROWS | ABLATION_ROWS).items() if with_nir or not p.uses_nir
        }
        with progress_bar("tune", len(fixed) + max_trials(with_nir)) as advance:
            score = partial(self._score, advance)
            score(list(fixed.values()))
            return {n: TunedRow(p, [p]) for n, p in fixed.items()} | tuned_rows(score, with_nir)

    def _score(self, advance: Callable[[int], None], pipelines: Sequence[Pipeline]) -> list[float]:
        found = np.stack([_confusions(self._stages, pipelines, f) for f in self._frames], axis=1)
        self.matrices.update(zip(pipelines, found, strict=True))
        advance(len(pipelines))
        return [self._miou(matrix) or 0 for matrix in found.sum(1)]
