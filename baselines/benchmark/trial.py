"""The whole benchmark of one checkpoint."""

import time
from dataclasses import dataclass

from baselines.benchmark.gallery import Example
from baselines.benchmark.results import Checkpoint, FrameCounts, Results, Settings
from baselines.benchmark.scoring import Tally
from baselines.benchmark.splits import Splits
from baselines.benchmark.validation import frames_of, validate
from baselines.inference.loading import Run
from baselines.models import BUILT_IN_MODELS
from baselines.stages.fitted import Stages
from devkit.arrays import Floats32
from devkit.sample import Sample


@dataclass(frozen=True, eq=False)
class Trial:
    run: Run
    results: Results
    stages: Stages
    examples: list[Example]


def run_trial(run: Run, splits: Splits, settings: Settings) -> Trial:
    clock, test = _Clock(run), splits.test
    validated = validate(clock.logits, splits.validation, settings, splits.with_nir)
    clock.book("fitting")
    tally = Tally(validated, test, settings.score_classes)
    for frame in frames_of(clock.logits, test, "score"):
        tally.add(frame)
    clock.book("scoring")
    counts = len(test), len(splits.validation), validated.held_out_frames, splits.skipped
    results = Results(
        data=tuple(test.source.roots),
        split=splits.split,
        fit_split=splits.fit_split,
        frames=FrameCounts(*counts, splits.training_frames),
        checkpoint=_described(run),
        settings=settings,
        best=validated.best,
        rows=tally.rows(),
        global_temperature=validated.stages.temperature.overall.item(),
        calibration=tally.calibration(),
        timings=clock.seconds,
    )
    return Trial(run, results, validated.stages, tally.examples)


class _Clock:
    """Keeps the network's time apart from that of the phase in which it runs."""

    def __init__(self, run: Run) -> None:
        self._run, self._start = run, time.perf_counter()
        self.seconds = {"network": 0.0}

    def logits(self, sample: Sample) -> Floats32:
        start = time.perf_counter()
        logits = self._run.logits(sample)
        self.seconds["network"] += time.perf_counter() - start
        return logits

    def book(self, phase: str) -> None:
        self.seconds[phase] = time.perf_counter() - self._start - sum(self.seconds.values())


def _described(run: Run) -> Checkpoint:
    card, recipe = run.card, run.card.recipe
    model = (
        f"{recipe.backbone} + {recipe.model}" if recipe.model in BUILT_IN_MODELS else recipe.model
    )
    start = "pre-trained" if recipe.pretrained else "from scratch"
    training = f"{start}, {card.step:,} steps on {len(card.frames):,} frames"
    precision = str(run.dtype).removeprefix("torch.")
    return Checkpoint(
        str(run.file), run.digest, model + " with NIR" * recipe.nir, training, precision
    )
