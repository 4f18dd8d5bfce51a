"""The files that a benchmark leaves: in its own folder, and with each run."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from baselines.benchmark.fit import Splits
from baselines.benchmark.results import Settings
from baselines.benchmark.score import Trial
from baselines.inference.predictor import Run
from baselines.postprocess.pipeline import Pipeline
from baselines.postprocess.stages import Stages, encode_stages, load_stages, stages_file
from devkit.errors import MAX_JSON_BYTES, DataError, MissingError, RequestError, reading
from devkit.formats.text import parse_json
from devkit.reporting import warn
from devkit.storage.folder import file_at
from devkit.writing import WriteError, outside, write_file
from tasnir_a2d2.commands.benchmark import REPORT_FILE, RESULTS_FILE, Benchmark
from tasnir_a2d2.draw.report import report_page


class _StoredRow(msgspec.Struct):
    pipeline: Pipeline


class _Stored(msgspec.Struct):
    """The part of `results.json` that decides whether a rerun may replace it."""

    request: str
    rows: list[_StoredRow]
    nir_frames: int = 0
    """Release 0.1.0 did not store this count, so there the rows show whether NIR was used."""


class BenchmarkFolder:
    """Fails before the work if it holds the results of another request, or of more data."""

    def __init__(
        self, root: Path, runs: Sequence[Run], splits: Splits, settings: Sequence[Settings]
    ) -> None:
        self._root, self._data = root, splits.test.roots
        keys = splits.test.keys(), splits.validation.keys()
        request = self._data, splits.test.view, keys, [run.digest for run in runs], settings
        self._request = hashlib.sha256(ascii(request).encode()).hexdigest()[:16]
        with_nir = (splits.test, splits.validation) if splits.with_nir else ()
        self._nir_frames = sum(len(frames.select(has="nir")) for frames in with_nir)
        if (root / RESULTS_FILE).exists() or (root / REPORT_FILE).exists():
            self._require_replaceable()

    def save(self, trials: Sequence[Trial]) -> Benchmark:
        outcome = Benchmark(self._root, tuple(trial.results for trial in trials))
        stored = {**outcome.as_dict(), "request": self._request, "nir_frames": self._nir_frames}
        write_file(self._root / RESULTS_FILE, json.dumps(stored, indent=1).encode())
        page = report_page(trials, outcome.comparison)
        write_file(self._root / REPORT_FILE, page.encode(errors="replace"))
        for trial in trials:
            self._save_stages(trial.run, trial.stages)
        return outcome

    def _save_stages(self, run: Run, stages: Stages) -> None:
        write_file(stages_file(run, self._root), content := encode_stages(stages, run))
        try:
            _require_no_better(run, stages)
            write_file(outside(self._data, stages_file(run)), content)
        except (WriteError, RequestError) as error:
            advice = f"To apply them, pass --stages-from {self._root}"
            warn(f"The stages were not saved with the run ({error}). {advice}")

    def _require_replaceable(self) -> None:
        earlier = None
        with suppress(DataError), reading(file := file_at(self._root / RESULTS_FILE)):
            earlier = parse_json(file.read(MAX_JSON_BYTES), _Stored)
        if earlier is None or earlier.request != self._request:
            raise RequestError(
                f"{self._root} holds results for other data, checkpoints or settings. "
                "Choose a new folder, or delete this one."
            )
        used_nir = any(row.pipeline.uses_nir for row in earlier.rows)
        if self._nir_frames < max(earlier.nir_frames, used_nir):
            raise RequestError(
                f"{self._root} holds results from more NIR images than these frames have now. "
                "Restore the images, or choose a new folder."
            )


def _require_no_better(run: Run, stages: Stages) -> None:
    """A quick trial, or a fit without NIR, must not take the place of a full fit."""
    with suppress(MissingError, DataError):
        earlier = load_stages(run)
        if (count := len(earlier.frames)) > len(stages.frames):
            raise RequestError(f"it has stages from more frames, {count:,}")
        if lost := [name for name in earlier.rows if name not in stages.rows]:
            raise RequestError(f"it has stages with more rows, such as {lost[0]}")
