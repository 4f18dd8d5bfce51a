"""Open predictions in any form, and pair them with their task and with the frames to score."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

import msgspec
import numpy as np

from baselines.prediction_files import PredictionFolder
from baselines.selection import BlockSplit, having, scoring_split
from devkit.arrays import Array
from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.core.sample import Sample
from devkit.core.splits import EVERY_FRAME
from devkit.core.taxonomy import IGNORE
from devkit.datasets.a2d2.index import CATEGORIES, CONVENTIONS
from devkit.errors import DataError, MissingError, RequestError, corrected, reading
from devkit.metrics.masks import ScoreClasses, scored_classes
from devkit.reporting import warn
from devkit.storage import File
from tasnir_a2d2.export.objects import ObjectChoice
from tasnir_a2d2.export.shared import in_key_order
from tasnir_a2d2.scoring import result_files
from tasnir_a2d2.scoring.depth import DepthTask
from tasnir_a2d2.scoring.exports import TASKS_OF_FORMAT, ExportRecord
from tasnir_a2d2.scoring.mask_files import cityscapes_decoder, mask_decoder, recorded_split
from tasnir_a2d2.scoring.objects import Box2dTask, InstanceTask
from tasnir_a2d2.scoring.result_files import DETECTION_2D
from tasnir_a2d2.scoring.segmentation import MaskTask, PointTask
from tasnir_a2d2.scoring.task import MIN_SCORE, TASKS, ScoringTask, as_array, chosen_classes

PredictionsLike = str | PathLike[str] | Mapping[str, Any] | Callable[[Sample], Any]


class TaskOptions(TypedDict, total=False):
    """The settings of a task, as `evaluate` describes them."""

    score_classes: ScoreClasses
    objects: str | list[str]
    median_scaling: bool
    keep_hidden: bool
    min_score: float
    branch: str


_TASKS_OF_OPTION = {
    "score_classes": ("masks", "points", "boxes", *DETECTION_2D),
    "objects": DETECTION_2D,
    "median_scaling": ("depth",),
    "keep_hidden": ("points",),
    "min_score": ("boxes", *DETECTION_2D),
    "branch": ("points",),
}


@dataclass(frozen=True)
class Predictions:
    """One set of predictions, with its task and its frames."""

    task: ScoringTask[Any, Any]
    frames: Dataset
    """The frames to score, in key order. They have the view and the classes of any export."""
    name: str
    split: str
    skipped: Dataset
    """The split's frames that lack the ground truth, or an input of the network."""
    files: Mapping[str, File] | None = None
    """Each frame's file by key, if the frames have their own."""
    value_of: Callable[[Sample], Any] | None = None
    """The function that otherwise gives a frame's prediction."""
    runs_a_model: bool = False
    without_file: int = 0
    """The number of frames that count as having no detection, since the format omits them."""
    training_frames: int = 0
    export: Path | None = None
    scheme: str | None = None
    """The split scheme that was chosen for the export."""
    unscored: int = 0
    """The number of predicted frames that are in the export's other lists."""
    needs: tuple[str, ...] = ()
    """The modalities that a network needs, beside those of the task."""

    def of(self, sample: Sample) -> Any:
        """Read and check the prediction for one of `frames`."""
        if self.value_of is None:
            if (file := (self.files or {}).get(sample.key)) is None:
                return self.task.checked([], sample)
            with reading(file):
                return self.task.read(file, sample)
        value = self.value_of(sample)
        try:
            if self.runs_a_model and hasattr(value, "__array__"):
                value = as_array(value).copy()  # a model may write each result to the same memory
            return self.task.checked(value, sample)
        except (TypeError, ValueError, KeyError) as error:
            cause = str(error) if isinstance(error, RequestError) else f"is invalid: {error}"
            if Path(self.name).is_absolute():
                raise DataError(self.name, f"the prediction for {sample.key} {cause}") from error
            raise RequestError(f"The prediction for {sample.key} {cause.rstrip('.?')}.") from error

    def outcome(self, sample: Sample) -> Any:
        """Put a frame's prediction beside its truth, in the view of `frames`.

        Returns:
            A `ClassOutcome`, a `DepthOutcome` or a `DetectionOutcome`.

        Raises:
            MissingError: The frame is not among `frames`.
        """
        own = self.frames[sample.key]
        return self.task.outcome(own, self.of(own))

    def frame_score(self, sample: Sample) -> float | None:
        """Compute the task's `frame_figure`, or None if the frame has nothing to score."""
        own = self.frames[sample.key]
        return None if np.isnan(score := self.task.count(own, self.of(own))[0]) else score


@dataclass(frozen=True)
class _Found:
    """Predictions before their frames are chosen."""

    task: str
    name: str
    keys: Collection[str] | None
    """The frames that have a prediction, or None if a function makes them."""
    value_of: Callable[[Sample], Any] | None = None
    folder: PredictionFolder | None = None
    suffix: str = ""
    paths: Mapping[str, list[str]] = field(default_factory=dict)
    omits_empty_frames: bool = False
    block_split: BlockSplit | None = None

    @property
    def noun(self) -> str:
        """What messages call one frame's prediction."""
        return "mask" if self.task == "masks" else "prediction"

    def has(self, key: str) -> bool:
        """Tell whether a frame has a prediction."""
        return self.keys is None or key in self.keys


def open_predictions(
    dataset: Dataset,
    predictions: PredictionsLike,
    task: str | None = None,
    export: str | Path | None = None,
    *,
    split: str | None = None,
    limit: int | None = None,
    only_predicted: bool = False,
    **options: Unpack[TaskOptions],
) -> Predictions:
    """Find the task and the frames of some predictions. The arguments are those of `evaluate`.

    Args:
        dataset: The frames with their ground truth.
        predictions: A folder or a file, a mapping from keys, or a function of a sample.
        task: One of `TASKS`, or None if the files show it.
        export: The folder of the export that the predictions were made for.
        split: The split to score.
        limit: The largest number of frames.
        only_predicted: Take the frames of any split that have a prediction, as the viewers do.
            Scoring needs a prediction for every frame of one split.
        **options: The settings of the task.

    Returns:
        The predictions. Their files are read later, frame by frame.

    Raises:
        RequestError: The task is unknown or unclear, or the export does not fit.
        MissingError: A frame has no prediction, or no frame has the ground truth.
        DataError: A file is invalid, or belongs to another export.
    """
    dataset = in_key_order(require_frames(as_dataset(dataset)))
    task = None if task is None else corrected("task", task, TASKS)
    record = None if export is None else ExportRecord.open(export)
    if isinstance(predictions, str | PathLike):
        path = Path(predictions).expanduser().absolute()
        record = record or ExportRecord.around(path)
        found = _find_on_disk(path, dataset, task, record, options.get("branch", "3d"))
    else:
        found = _find_in_memory(predictions, dataset, task, record)
    for option, value in options.items():
        if value not in (None, False) and found.task not in _TASKS_OF_OPTION[option]:
            raise RequestError(f"{option} is no setting of the task {found.task}.")
    if record:
        dataset = record.viewed(dataset, with_classes=found.task in ("masks", "points"))
    unscored = 0
    if record and record.format in TASKS_OF_FORMAT:
        whole_lists = only_predicted and not found.omits_empty_frames
        name, chosen = record.chosen(dataset, EVERY_FRAME if whole_lists else split, found.keys)
        if split is None and found.keys:
            unscored = len({*dataset.keys()}.intersection(found.keys).difference(chosen.keys()))
    else:
        name, chosen = scoring_split(
            dataset, EVERY_FRAME if only_predicted else split, found.block_split
        )
    has_any = bool(found.keys)
    if found.folder:  # a short name may be ambiguous among all splits, and unique in this one
        paths = result_files.files_by_key(found.folder, chosen, found.suffix, record)
        found = replace(found, keys=paths.keys(), paths=paths)
    if only_predicted and found.keys is not None and not found.omits_empty_frames:
        chosen = chosen[[*filter(found.has, chosen.keys())]]
    protocol = _protocol(found, chosen, record, options)
    usable = having(chosen, protocol.needs, name)
    frames = require_frames(usable[:limit])
    files, without_file = _checked_files(found, frames, name, record)
    if found.omits_empty_frames and has_any and not any(map(found.has, usable.keys())):
        raise MissingError(_missing(found, usable.keys(), len(usable), name, record))
    if found.task == "masks" and found.folder and found.suffix == ".png":
        is_cityscapes = record and record.format == "cityscapes"
        decoder = cityscapes_decoder if is_cityscapes else partial(mask_decoder, found.folder)
        decode = decoder(files.values(), frames.taxonomy)
        protocol = MaskTask(frames.taxonomy, protocol.settings()["score_classes"], decode)
    if found.task == "boxes" and (count := np.count_nonzero(~frames.has("lidar"))):
        warn(f"In the {count:,} frames without lidar, boxes count even if they held no point.")
    trained_on = set(found.block_split.train if found.block_split else ())
    return Predictions(
        protocol,
        frames,
        found.name,
        name,
        skipped=chosen[~np.isin(chosen.rows, usable.rows)],
        files=files if found.folder else None,
        value_of=found.value_of,
        runs_a_model=found.keys is None,
        without_file=without_file,
        training_frames=len(trained_on.intersection(frames.keys())),
        export=record.root if record else None,
        scheme=record.scheme if record else None,
        unscored=unscored,
    )


def _find_in_memory(
    predictions: object, dataset: Dataset, task: str | None, record: ExportRecord | None
) -> _Found:
    if not isinstance(predictions, Mapping) and not callable(predictions):
        raise RequestError(
            "predictions takes a folder or a file, a mapping from keys, or a function of a sample, "
            f"not {predictions!r:.60}."
        )
    tasks = (task,) if task else TASKS_OF_FORMAT.get(record.format if record else "", TASKS)
    if len(tasks) > 1:
        raise RequestError(f"Name the task of these predictions: {', '.join(tasks)}.")
    if isinstance(predictions, Mapping):
        if strays := sorted(map(repr, {*predictions}.difference(dataset.whole().keys()))):
            warn(f"{len(strays):,} of the predictions' keys name no frame, such as {strays[0]}.")
        return _Found(tasks[0], "predictions", predictions.keys(), partial(_by_key, predictions))
    return _Found(tasks[0], getattr(predictions, "__name__", "predictions"), None, predictions)


def _find_on_disk(
    path: Path, dataset: Dataset, task: str | None, record: ExportRecord | None, branch: str
) -> _Found:
    if (file := result_files.results_file(path, record)) is None:
        folder = PredictionFolder(path, prefer_masks=task in (None, "masks"))
        task, suffix, paths = result_files.frame_files(folder, dataset, task, record)
        return _Found(
            task, str(folder.root), paths.keys(), None, folder, suffix, paths,
            omits_empty_frames=task in DETECTION_2D, block_split=recorded_split(folder),
        )  # fmt: skip
    if task not in (None, *(("points",) if file.suffix.lower() == ".npy" else DETECTION_2D)):
        raise RequestError(f"{file} is one file, but the task {task} needs one for each frame.")
    if file.suffix.lower() == ".npy":
        labels = result_files.xmuda_results(file, record, branch)
        return _Found("points", str(file), labels.keys(), partial(_all_points, file, labels))
    results = result_files.coco_results(file, dataset, record)
    has_masks = any(entries[0].segmentation for entries in results.values())
    task = task or ("instances" if has_masks else "boxes2d")
    value_of = partial(_coco_entries, results)
    return _Found(task, str(file), results.keys(), value_of, omits_empty_frames=True)


def _by_key(values: Mapping[str, Any], sample: Sample) -> Any:
    return values[sample.key]


def _coco_entries(results: Mapping[str, list[Any]], sample: Sample) -> list[Any]:
    return [*map(msgspec.structs.asdict, results.get(sample.key, ()))]


def _all_points(file: Path, labels: Mapping[str, Array], sample: Sample) -> Array:
    """Spread xMUDA's labels over all of a frame's points. It gets only those inside the image."""
    from tasnir_a2d2.export.xmuda import kept_points

    kept, ids = kept_points(sample), labels[sample.key]
    if np.shape(ids) != (count := np.count_nonzero(kept),):
        cause = f"has {np.size(ids):,} points for {sample.key}, but the export has {count:,}"
        raise DataError(file, f"{cause}. Is it a result for another export?")
    spread = np.full(len(kept), IGNORE, np.float64)
    spread[kept] = ids
    return spread


def _protocol(
    found: _Found, frames: Dataset, record: ExportRecord | None, options: TaskOptions
) -> ScoringTask[Any, Any]:
    """Make the task, with the classes and the settings of any export."""
    settings, wanted = record.settings if record else {}, options.get("score_classes")
    if found.task == "depth":
        return DepthTask(options.get("median_scaling", False))
    if found.task in ("masks", "points"):
        classes = frames.taxonomy, scored_classes(frames.taxonomy, wanted)
        keep_hidden = options.get("keep_hidden", False)
        return MaskTask(*classes) if found.task == "masks" else PointTask(*classes, keep_hidden)
    if not np.isfinite(min_score := options.get("min_score", MIN_SCORE)):
        raise RequestError(f"min_score must be a number, not {min_score}.")
    if found.task == "boxes":
        # These modules load Numba, which the other tasks do without.
        from tasnir_a2d2.export.kitti import KITTI_TYPES
        from tasnir_a2d2.scoring.boxes import BoxTask

        is_merged = record and record.format == "kitti" and not settings.get("a2d2_names")
        merged = KITTI_TYPES if is_merged else {}
        names = tuple(sorted({merged.get(name, name) for name in _box_categories(frames)}))
        return BoxTask(names, merged, chosen_classes(names, wanted), min_score)
    choice = record.objects(frames) if record else ObjectChoice()
    if "objects" in options:
        exported, choice = choice, ObjectChoice.parse(options["objects"], frames)
        if record and record.format in TASKS_OF_FORMAT and choice != exported:
            raise RequestError(f"{record.root} has other objects. Leave out --objects.")
    kind = InstanceTask if found.task == "instances" else Box2dTask
    return kind(choice, chosen_classes(choice.names, wanted), min_score)


def _box_categories(frames: Dataset) -> Collection[str]:
    """List A2D2's categories or, for other data, those that its frames have."""
    if frames.conventions == CONVENTIONS:
        return CATEGORIES
    return {box.category for s in frames.whole().select(has="boxes") for box in s.stored_boxes()}


def _checked_files(
    found: _Found, frames: Dataset, split: str, record: ExportRecord | None
) -> tuple[dict[str, File], int]:
    """Require one prediction for each frame, since leaving a frame out could raise the score.

    Returns:
        The files by key, if there is one for each frame, and the number of frames that have none.

    Raises:
        MissingError: A frame has several predictions, or none although its format needs one.
    """
    keys, folder = frames.keys(), found.folder
    absent = [key for key in keys if not found.has(key)]
    if folder:
        folder.report_unread(frames, found.suffix, found.noun, found.paths.values())
    if absent and not found.omits_empty_frames:
        raise MissingError(_missing(found, absent, len(keys), split, record))
    if folder is None:
        return {}, len(absent)
    paths = {key: found.paths[key] for key in keys if key in found.paths}
    for key in (key for key, several in paths.items() if len(several) > 1):
        remedy = "Name the folder of one set of predictions."
        raise folder.ambiguity(key, paths[key], found.noun, remedy)
    return {key: File(folder.store, one[0]) for key, one in paths.items()}, len(absent)


def _missing(
    found: _Found, absent: list[str], total: int, split: str, record: ExportRecord | None
) -> str:
    """Write the message for the frames of a split that have no prediction."""
    is_file = Path(found.name).is_absolute()
    where = found.folder.store if found.folder else found.name if is_file else "The mapping"
    count = f"{len(absent):,} of the {total:,} frames of {split} have none"
    remedy = " Name their split with --split." * (len(absent) == total)
    if record and not remedy:
        remedy = f" Are they results for another export than {record.root}?"
    return f"{where} has no {found.noun} for {absent[0]}: {count}.{remedy}"
