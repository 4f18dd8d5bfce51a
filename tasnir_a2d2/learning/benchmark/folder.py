"""The files that a benchmark leaves: in its own folder, and with each run."""

import hashlib
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from baselines.benchmark.results import Settings
from baselines.benchmark.splits import Splits
from baselines.benchmark.trial import Trial
from baselines.inference.loading import Run
from baselines.stages.fitted import Stages
from baselines.stages.storing import encode_stages, load_stages, stages_file
from devkit.errors import DataError, MissingError, RequestError
from devkit.writing import WriteError, outside, write_file, writing
from tasnir_a2d2.draw.report import report_page
from tasnir_a2d2.learning.benchmark.outcome import REPORT_FILE, RESULTS_FILE, Benchmark


class BenchmarkFolder:
    """Fails before the work if it cannot be written, or holds the results of another request."""

    def __init__(
        self, root: Path, runs: Sequence[Run], splits: Splits, settings: Sequence[Settings]
    ) -> None:
        self._root, self._data = root, splits.test.source.roots
        keys = splits.test.keys(), splits.validation.keys()
        request = self._data, splits.test.view, keys, [run.digest for run in runs], settings
        self._request = hashlib.sha256(ascii(request).encode()).hexdigest()[:16]
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=root).close()
            self._require_no_other()

    def save(self, trials: Sequence[Trial]) -> Benchmark:
        outcome = Benchmark(self._root, tuple(trial.results for trial in trials))
        stored = {**outcome.as_dict(), "request": self._request}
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
            print(f"The stages were not saved with the run ({error}). {advice}", file=sys.stderr)

    def _require_no_other(self) -> None:
        results, report = self._root / RESULTS_FILE, self._root / REPORT_FILE
        ours = results.is_file() and self._request.encode() in results.read_bytes()
        if not ours and (results.exists() or report.exists()):
            raise RequestError(
                f"{self._root} holds results for other data, checkpoints or settings. "
                "Choose a new folder, or delete this one."
            )


def _require_no_better(run: Run, stages: Stages) -> None:
    """A quick trial must not take the place of a full fit."""
    with suppress(MissingError, DataError):
        if (count := len(load_stages(run).frames)) > len(stages.frames):
            raise RequestError(f"it has stages from more frames, {count:,}")
