"""A job over a dataset, cut into numbered tasks."""

import hashlib
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from devkit.dataset import Dataset
from devkit.errors import DataError, if_present
from devkit.pack.contents import RigEntry
from devkit.writing import WriteError
from tasnir_a2d2.jobs.job import Frame, Job, failures
from tasnir_a2d2.jobs.manifest import Task
from tasnir_a2d2.jobs.output import WORK_FOLDER, Output


@dataclass(frozen=True)
class Plan:
    job: Job
    dataset: Dataset
    root: Path
    at_stake: frozenset[str] = frozenset()
    """Keys with good output from an earlier run, which may be the last intact copy."""

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.job.frames_per_task)

    def __call__(self, number: int) -> Task:
        if not (self.root / WORK_FOLDER).is_dir():
            raise WriteError(
                f"A worker cannot see {self.root}. The data and the output must be at the same "
                "paths on every machine, and stay there during the run."
            )
        stamp, output = self.stamp(number), Output(self.root)
        try:
            frames = self.job.write_task(self.dataset, self.span(number), output)
            if not self.at_stake.isdisjoint(failed := failures(frames)):
                return Task(number, stamp, {}, frames, withdrawn=self._causes(frames, failed))
            return Task(number, stamp, output.commit(), frames)
        finally:
            output.discard()

    def _causes(self, frames: list[Frame], failed: dict[str, str]) -> dict[str, str]:
        """Of a withdrawn task, whose sound frames are not written either if they are new."""
        waiting = (f.key for f in frames if f.written and f.key not in self.at_stake)
        causes = dict.fromkeys(waiting, f"is sound, but is written together with {min(failed)}")
        return causes | {key: f"{cause} (earlier output is kept)" for key, cause in failed.items()}

    def span(self, number: int) -> slice:
        size = self.job.frames_per_task
        return slice(number * size, min((number + 1) * size, len(self.dataset)))

    def frame_count(self, numbers: list[int]) -> int:
        return sum(span.stop - span.start for span in map(self.span, numbers))

    def stamp(self, number: int) -> str:
        """It changes with the frames' files, and when a drive, whose lidar they share, grows."""
        samples, source = self.dataset[self.span(number)], self.dataset.source
        with suppress(DataError):  # a file that is gone fails its frame
            parts = (source.catalog.modalities[source.catalog.rows_of(d)] for d in samples.drives)
            extents = [zlib.crc32(part.tobytes()) for part in parts]
            return digest([extents, *map(source.stamp, self.job.rows_read(samples).tolist())])
        return ""

    def settings(self) -> dict[str, Any]:
        """All that the output depends on, apart from the state of the frames' files."""
        dataset, view = self.dataset, self.dataset.view
        taxonomy = if_present(lambda: dataset.taxonomy)
        roots = [r if "://" in r else str(Path(r).resolve()) for r in dataset.source.roots]
        settings = {
            **self.job.settings(),
            "undistort": view.undistort,
            "view": [{type(step).__name__.lower(): step._asdict()} for step in view.steps],
            "taxonomy": taxonomy and taxonomy.name,
            "classes": taxonomy and digest([taxonomy.names, taxonomy.colors, view.lookup]),
            "calibration": if_present(lambda: digest(RigEntry.of(dataset.rig))),
            "stored": dataset.source.stored_override,
            "source": digest(sorted(roots)),
            "selection": digest(dataset.keys()),
        }
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str))
        return plain


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
