"""The `benchmark` command, which fits the TAS-NIR post-processing and scores each variant of it.

`baselines/benchmark/` does the work. This module checks the call, writes the output folder and
prints the tables. Only a checkpoint needs torch.
"""

import hashlib
import json
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, get_args

import msgspec

from baselines.benchmark.results import Reliability, Results, Row, Settings
from baselines.benchmark.splits import BenchmarkSplits
from baselines.inference.predictor import NetworkOptions, Run, RunLike, load_run
from baselines.postprocess.crf import dense_crf
from baselines.postprocess.pipeline import BEST, NETWORK, Architecture, Pipeline
from baselines.selection import training_frames_note
from devkit.core.dataset import Dataset, as_dataset
from devkit.errors import MAX_JSON_BYTES, DataError, RequestError, reading, unknown
from devkit.formats.text import parse_json
from devkit.metrics.masks import ScoreClasses, scored_classes
from devkit.storage.folder import file_at
from devkit.writing import exclusive, require_outside, write_file

if TYPE_CHECKING:
    from baselines.postprocess.external_model import ExternalModel, LogitSource

_RESULTS_FILE, _REPORT_FILE = "results.json", "report.html"
_MAX_CLASS_COLUMNS = 12
_LINE_WIDTH = 100


@dataclass(frozen=True)
class Benchmark:
    """The result of `benchmark`. Printing it shows the tables, with scores in percent."""

    out: Path
    """The folder that holds `results.json` and `report.html`."""
    results: tuple[Results, ...]
    """The results of each checkpoint, with the fields that `results.json` has."""

    @property
    def rows(self) -> dict[str, Row]:
        """The first checkpoint's rows by name, each with `miou`, `iou`, `gain` and `pipeline`."""
        return {row.name: row for row in self.results[0].rows}

    @property
    def comparison(self) -> list[dict[str, Any]]:
        """The table that compares the checkpoints: each one's plain `miou` and `best_miou`."""
        return [
            {
                "checkpoint": results.checkpoint.file,
                "model": results.checkpoint.model,
                "training": results.checkpoint.training,
                "classes": len(results.settings.score_classes),
                "miou": results.row(NETWORK).miou,
                "best_miou": results.row(BEST).miou,
            }
            for results in self.results
        ]

    def as_dict(self) -> dict[str, Any]:
        """Convert the results into plain JSON values.

        Returns:
            The first checkpoint's results, with the rest under `other_checkpoints` and the table
            of all under `comparison`.
        """
        first, *others = msgspec.to_builtins(self.results)
        return {**first, "comparison": self.comparison, "other_checkpoints": others}

    def __str__(self) -> str:
        parts = [part for results in self.results for part in _summary(results)]
        if len(lines := self.comparison) > 1:
            header = "checkpoint", "model", "training", "classes", "mIoU", "best"
            parts.append(_table([header, *(list(line.values()) for line in lines)], text_columns=3))
        return "\n\n".join([*parts, f"Report: {self.out / _REPORT_FILE}"])


def benchmark(
    dataset: Dataset,
    out: str | Path,
    *,
    checkpoint: RunLike | Sequence[RunLike] | None = None,
    logits: "LogitSource | None" = None,
    split: str = "test",
    fit_split: str | None = None,
    score_classes: ScoreClasses = None,
    fit_frames: int = 20,
    temperature_network: Architecture = "ranked",
    crf_backend: str = "numba",
    limit: int | None = None,
    allow_other_classes: bool = False,
    allow_training_frames: bool = False,
    **options: Unpack[NetworkOptions],
) -> Benchmark:
    """Fit temperature scaling, NIR fusion and the CRF, and score each combination of them.

    It writes `results.json` and `report.html`. It saves the fitted stages in `out` and beside each
    checkpoint, where `evaluate` and `predict` find them.

    Args:
        dataset: The frames of both splits. Data without splits uses those that the runs recorded.
        out: The output folder. It must hold no results, or those of the same call.
        checkpoint: A run's folder, a checkpoint, an ONNX file or a loaded run, or a list of them to
            compare.
        logits: Any other model, in place of a checkpoint: a folder with `KEY.npy` for each frame of
            both splits, or a function of a sample. Both give (K, H, W) logits or probabilities of
            the dataset's classes, which may have another resolution than the frame.
        split: The split to score.
        fit_split: The split to fit, tune and choose on. The default is the `val` of the scheme
            that `split` names.
        score_classes: The classes to average and to tune for, as names or as `tas-nir-9`. The
            default is all classes.
        fit_frames: The highest number of validation frames to fit temperatures and tune on.
        temperature_network: `published` predicts the local temperature from each class's logit,
            and `ranked` from the highest probabilities, whatever their classes.
        crf_backend: The implementation of the CRF: `numba` or `pydensecrf`.
        limit: The highest number of frames to use from each split.
        allow_other_classes: Match the classes by name, and ignore those that the network lacks.
        allow_training_frames: Fit on, or score, frames that a network was trained on. With
            `split="all"`, it also allows the validation frames to be scored.
        **options: The keywords of `load_run`, such as `device`, `window` and `flip`.

    Returns:
        The scores of every row, for each checkpoint.

    Raises:
        RequestError: An argument is invalid, the splits overlap or hold training frames, or `out`
            is in use or holds other results.
        MissingError: A checkpoint, its extra or a frame's logits are absent, or a split has no
            usable frame.
        DataError: A checkpoint, a frame or a file of logits is damaged.
    """
    from baselines.benchmark.score import benchmark_run
    from baselines.postprocess.external_model import external_model
    from baselines.postprocess.stages import save_stages
    from tasnir_a2d2.draw.report.benchmark import report_page

    several = isinstance(checkpoint, Sequence) and not isinstance(checkpoint, str | PathLike)
    named: Any = checkpoint if several else [] if checkpoint is None else [checkpoint]
    if bool(named) == (logits is not None) or (options and not named):
        raise RequestError(
            "Give either --checkpoint or --logits. Options of the network need the first."
        )
    if fit_frames < 1 or (limit is not None and limit < 1):
        raise RequestError("A benchmark needs fit_frames and limit of 1 or more.")
    if temperature_network not in (known := get_args(Architecture)):
        raise RequestError(unknown("temperature network", temperature_network, known))
    runs = [load_run(run, **options) for run in named]
    cards, dataset = [run.card for run in runs], as_dataset(dataset)
    chosen = BenchmarkSplits.choose(dataset, split, fit_split, cards, limit, allow_training_frames)
    splits = [chosen.matched(card, allow_other_classes, allow_training_frames) for card in cards]
    models: list[Run | ExternalModel] = [*runs]
    if logits is not None:
        splits, models = [chosen], [external_model(logits, chosen.both, len(dataset.taxonomy))]
    classes = [scored_classes(frames.test.taxonomy, score_classes) for frames in splits]
    for names, frames in dict(zip(classes, splits, strict=True)).items():
        frames.check_classes(names)
    settings = [Settings(names, fit_frames, crf_backend, temperature_network) for names in classes]
    with exclusive(root := require_outside(dataset.roots, out)):
        request = _request_hash(models, chosen, settings)
        _require_replaceable(root, request, chosen.nir_frames)
        dense_crf([[[1]]], [[0]], backend=crf_backend)  # a missing back end fails before the work
        benchmarks = list(map(benchmark_run, models, splits, settings))
        outcome = Benchmark(root, tuple(each.results for each in benchmarks))
        stored = {**outcome.as_dict(), "request": request, "nir_frames": chosen.nir_frames}
        write_file(root / _RESULTS_FILE, json.dumps(stored, indent=1).encode())
        page = report_page(benchmarks, outcome.comparison)
        write_file(root / _REPORT_FILE, page.encode(errors="replace"))
        for each, run in zip_longest(benchmarks, runs):
            save_stages(each.stages, run, root, dataset.roots)
    return outcome


def _request_hash(
    models: "Sequence[Run | ExternalModel]", splits: BenchmarkSplits, settings: list[Settings]
) -> str:
    """Hash the frames, weights and settings, so that a rerun of the same call is recognised."""
    keys, names = (splits.test.keys(), splits.validation.keys()), list(map(_identity, models))
    request = splits.test.roots, splits.test.view, keys, names, settings
    return hashlib.sha256(ascii(request).encode()).hexdigest()[:16]


def _identity(model: "Run | ExternalModel") -> object:
    """Return a model's digest, with the windows, flips and scales if any were asked for."""
    settings = model.settings if isinstance(model, Run) else {}
    passes = {name: v for name, v in settings.items() if name not in ("checkpoint", "precision")}
    return (model.digest, passes) if passes else model.digest


class _StoredRow(msgspec.Struct):
    pipeline: Pipeline


class _StoredResults(msgspec.Struct):
    """The part of `results.json` that decides whether a rerun may replace it."""

    request: str
    rows: list[_StoredRow]
    nir_frames: int = 0
    """Release 0.1.0 did not store this count, so there the rows show whether NIR was used."""


def _require_replaceable(root: Path, request: str, nir_frames: int) -> None:
    """Raise if the folder holds the results of another request, or of more NIR images."""
    if not ((root / _RESULTS_FILE).exists() or (root / _REPORT_FILE).exists()):
        return
    earlier = None
    with suppress(DataError), reading(file := file_at(root / _RESULTS_FILE)):
        earlier = parse_json(file.read(MAX_JSON_BYTES), _StoredResults)
    if earlier is None or earlier.request != request:
        raise RequestError(
            f"{root} holds results for other data, checkpoints or settings. "
            "Choose a new folder, or delete this one."
        )
    used_nir = any(row.pipeline.uses_nir for row in earlier.rows)
    if nir_frames < max(earlier.nir_frames, used_nir):
        raise RequestError(
            f"{root} holds results from more NIR images than these frames have now. "
            "Restore the images, or choose a new folder."
        )


def _summary(results: Results) -> list[str]:
    """Format the results of one checkpoint as paragraphs of text."""
    frames = results.frames
    title = (
        f"{results.checkpoint.file}\nIoU in percent on {frames.test:,} frames of {results.split}, "
        f"fitted on {frames.validation:,} of {results.fit_split}"
    )
    if frames.skipped:
        title += f" ({frames.skipped:,} skipped: no label, or no input of a network)"
    title += training_frames_note(frames.training)
    choice = f"best is {results.best}, chosen on {results.fit_split}."
    return [
        title,
        textwrap.fill(f"Does NIR help? {results.nir_verdict()}", _LINE_WIDTH),
        _row_table(results),
        choice + _losses(results.row(BEST)),
        _calibration_table(results),
    ]


def _row_table(results: Results) -> str:
    names = results.settings.score_classes
    names = names if len(names) <= _MAX_CLASS_COLUMNS else ()
    lines = [
        [row.name, row.validation_miou, row.miou, f"{row.gain:+.2f}", *map(row.iou.get, names)]
        for row in results.rows
    ]
    return _table([["row", "validation", "mIoU", "gain", *names], *lines])


def _losses(row: Row) -> str:
    lost = sorted((gain, name) for name, gain in row.class_gain.items() if gain and gain <= -0.01)
    listed = ", ".join(f"{name} {gain:+.2f}" for gain, name in lost)
    return f" Classes whose IoU it lowers: {listed or 'none'}."


def _calibration_table(results: Results) -> str:
    def errors(of: Reliability | None) -> list[object]:
        return [of.ece, of.mce, f"{of.nll:.3f}"] if of else [None] * 3

    header = ["temperature", "ECE", "MCE", "NLL", "boundary ECE", "MCE", "NLL"]
    lines = [
        [c.temperature, *errors(c.everywhere), *errors(c.boundaries)] for c in results.calibration
    ]
    return _table([header, *lines])


def _table(lines: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """Format lines of cells as a table. The text columns come first, and are aligned left."""
    columns = [list(map(_cell, column)) for column in zip(*lines, strict=True)]
    aligned = [
        [
            (cell.ljust if number < text_columns else cell.rjust)(max(map(len, column)))
            for cell in column
        ]
        for number, column in enumerate(columns)
    ]
    return "\n".join(map("  ".join, zip(*aligned, strict=True)))


def _cell(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else "-" if value is None else str(value)
