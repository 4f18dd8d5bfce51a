"""The base class of a task's protocol, and the figures that a task reports."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from devkit.arrays import Array, Floats, Ints
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import MissingError, RequestError, corrected
from devkit.metrics.masks import ScoreClasses, Scores
from devkit.metrics.precision import mean_of_present
from devkit.storage import File

TASKS = "masks", "points", "depth", "boxes", "boxes2d", "instances"
MIN_SCORE = 0.3
"""The default score from which a detection is drawn, and counts among its frame's errors."""
MAX_DETECTIONS_PER_FRAME = 10_000  # detectors keep a few hundred
_RESAMPLES, _BLOCKS = 1000, 20

Row = dict[str, float]
"""Figures by name. NaN means that there is no ground truth for one."""
P = TypeVar("P")
C = TypeVar("C")
T = TypeVar("T")


class Figure(NamedTuple):
    """One number that a task reports."""

    name: str
    """The attribute of the result, and the key in its JSON."""
    title: str
    digits: int = 2
    lower_is_better: bool = False

    @property
    def of_class(self) -> str:
        """The name of the same figure for one class, such as `ap_3d` for `map_3d`."""
        return self.name[1:] if self.name.startswith(("map", "miou")) else self.name

    @property
    def class_title(self) -> str:
        """The title of the same figure for one class."""
        return self.title[1:] if self.name != self.of_class else self.title


ERROR_COUNT = Figure("errors", "misses and false alarms", 0, lower_is_better=True)


@dataclass(frozen=True)
class SceneBootstrap:
    """Resamples of whole scenes. Frames of one scene are too much alike to be drawn one by one."""

    groups: Ints
    """(N,) the number of each frame's group."""
    weights: Floats
    """(R, G) how often each resample draws each group."""
    unit: str
    """What a group is, in the plural."""

    @classmethod
    def of(cls, frames: Dataset) -> Self:
        """Group frames in key order by scene or, without several scenes, into blocks."""
        groups, unit = np.zeros(len(frames), np.int64), "scenes"
        numbers = {scene: number for number, scene in enumerate(frames.scenes)}
        if len(numbers) > 1:
            for group, positions in frames.groups().items():
                groups[positions] = numbers.get(str(group.scene), len(numbers))
        else:
            groups = np.arange(len(frames)) * min(_BLOCKS, len(frames)) // len(frames)
            unit = "blocks of neighbouring frames"
        count = int(groups.max()) + 1
        weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
        return cls(groups, weights.astype(np.float64), unit)

    @property
    def count(self) -> int:
        """The number of groups, G."""
        return int(self.weights.shape[1])


@dataclass(frozen=True)
class Summary:
    """The figures of one set of predictions."""

    figures: Row
    resamples: dict[str, Floats]
    """The (R,) values of some figures in the bootstrap's resamples."""
    by_class: dict[str, Row] = field(default_factory=dict)
    """The figures of each class, with the `count` of its true objects, points or pixels."""
    class_resamples: dict[str, Floats] = field(default_factory=dict)
    """The (R,) values of the task's first figure, by class."""
    by_range: dict[str, Row] = field(default_factory=dict)
    by_class_and_range: dict[str, dict[str, Row]] = field(default_factory=dict)
    curves: dict[str, dict[str, Floats]] = field(default_factory=dict)
    """The precision at 101 recalls, by class and by the way of matching."""
    scores: Scores | None = None
    """The confusion matrix of a segmentation task."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class DetectionOutcome(Generic[T]):
    """The sure detections and the true objects of one frame, by how they matched."""

    sample: Sample
    hits: list[T]
    found: list[T]
    """The true objects that were hit."""
    misses: list[T]
    false_alarms: list[T]
    ignored: list[T]
    """The true objects and the detections that count neither way."""
    in_3d: bool = False


class ScoringTask(ABC, Generic[P, C]):
    """The protocol of one task. P is a frame's checked prediction, and C what it adds to a score.

    An instance holds the protocol's settings, and is sent to the worker processes.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    """What the figures are, for the first line of the table."""
    version: ClassVar[int] = 1
    """The version of the protocol. It rises whenever a change could alter a score."""
    figures: ClassVar[tuple[Figure, ...]]
    """The reported figures, with the main one first."""
    frame_figure: ClassVar[Figure]
    """The figure by which frames are ranked."""
    counted: ClassVar[str]
    """What the ground truth consists of, in the plural."""
    ranges_are: ClassVar[str] = "range"
    uses_pixels: ClassVar[bool] = True
    """Whether the ground truth depends on the view's undistortion, crop and size."""

    @property
    @abstractmethod
    def needs(self) -> tuple[str, ...]:
        """The modalities that a frame needs to be scored."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Describe all that the scores depend on, apart from the frames and the predictions."""

    @abstractmethod
    def read(self, file: File, sample: Sample) -> P:
        """Read a frame's prediction from its file, and raise any error if that is invalid."""

    @abstractmethod
    def checked(self, value: Any, sample: Sample) -> P:
        """Convert a frame's prediction from Python, or raise an error that starts with a verb."""

    @abstractmethod
    def count(self, sample: Sample, prediction: P) -> tuple[float, C]:
        """Compare a prediction with the truth, and return the `frame_figure` and the counts."""

    @abstractmethod
    def summarize(self, counts: Iterable[tuple[int, C]], bootstrap: SceneBootstrap) -> Summary:
        """Compute the figures from each frame's position and counts, which come in any order."""

    @abstractmethod
    def outcome(self, sample: Sample, prediction: P) -> Any:
        """Put a prediction beside the truth, for drawing."""

    def hints(self, summary: Summary, pairs: Iterable[tuple[Sample, P]]) -> tuple[str, ...]:
        """Suggest why a score is near zero, from some frames with their predictions."""
        return ()


def chosen_classes(names: tuple[str, ...], which: ScoreClasses) -> tuple[str, ...]:
    """Return the detection classes that the means cover. The default is all of `names`."""
    typed = which.split(",") if isinstance(which, str) else which or ()
    chosen = (corrected("class", name.strip(), names) for name in typed if name.strip())
    return tuple(dict.fromkeys(chosen)) or names


def class_ids(categories: Iterable[object], ids: Mapping[str, int], names: Iterable[str]) -> Ints:
    """Look up class names in `ids`, whose keys are lower case. An error lists the `names`."""
    try:
        return np.array([ids[str(name).lower()] for name in categories], np.int64)
    except KeyError as error:
        unknown = next(name for name in categories if str(name).lower() == error.args[0])
        raise RequestError(
            f"has the unknown class {unknown!r}. The classes are: {', '.join(names)}"
        ) from None


def as_array(value: Any) -> Array:
    """Convert a value to an array. A torch tensor may be on any device, and may have a gradient."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16
    return np.asarray(value)


def finite(values: Any, what: str) -> Floats:
    """Convert numbers to an array, or raise an error if one is NaN or infinite."""
    if isinstance(values, list) and values and hasattr(values[0], "detach"):
        values = [*map(as_array, values)]
    if not np.isfinite(numbers := np.asarray(values, np.float64)).all():
        raise RequestError(f"has {what} that is NaN or infinite")
    return numbers


def require_few(detections: int) -> None:
    """Refuse a frame with so many detections that they cannot have passed non-max suppression."""
    if detections > MAX_DETECTIONS_PER_FRAME:
        raise RequestError(
            f"has {detections:,} detections; the limit is {MAX_DETECTIONS_PER_FRAME:,} a frame"
        )


def detection_summary(
    figures: Iterable[Figure],
    by_class: dict[str, Row],
    by_class_and_range: dict[str, dict[str, Row]],
    resampled: Mapping[str, Mapping[str, Array]],
    curves: dict[str, dict[str, Floats]],
    never_predicted: Collection[str],
) -> Summary:
    """Average a detection task's figures over the classes that have a true object.

    Args:
        figures: The figures of the task.
        by_class: The figures of each class, by their `Figure.of_class` names.
        by_class_and_range: The same for each range.
        resampled: The (R,) resamples of some figures, for each class.
        curves: The `Summary.curves`.
        never_predicted: The classes that have a true object, but no detection.

    Returns:
        The summary.

    Raises:
        MissingError: No class has a true object.
    """
    if not resampled:
        raise MissingError("The frames have no true object of the scored classes.")
    names = {figure.of_class: figure.name for figure in figures}

    def means(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        present = [row for row in rows if row.get("count", 1)]
        shared = [name for name in names if not present or name in present[0]]
        return {names[n]: mean_of_present(np.array([row[n] for row in present])) for n in shared}

    def totals(rows: list[Row]) -> Row:
        count = sum(row["count"] for row in rows)
        return {**{name: float(mean) for name, mean in means(rows).items()}, "count": count}

    ranges = next(iter(by_class_and_range.values()))
    note = (
        f"These classes are never predicted, and count as 0: {', '.join(never_predicted)}. "
        "--score-classes chooses the classes."
    )
    return Summary(
        {name: float(mean) for name, mean in means(by_class.values()).items()},
        means(resampled.values()),
        by_class,
        {name: values[next(iter(names))] for name, values in resampled.items()},
        {name: totals([rows[name] for rows in by_class_and_range.values()]) for name in ranges},
        by_class_and_range,
        curves,
        notes=(note,) if 0 < len(never_predicted) < len(resampled) else (),
    )
