"""A job over a dataset, cut into numbered tasks, and the rule for running a task again.

A rerun never replaces output with less, since the earlier output may be the last good copy.
"""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from isal import isal_zlib
from msgspec.structs import replace

from devkit.dataset import Dataset
from devkit.errors import DataError, if_present
from devkit.pack.contents import RigEntry
from devkit.writing import WriteError, writing
from tasnir_a2d2.jobs.job import Job, failures
from tasnir_a2d2.jobs.manifest import Task
from tasnir_a2d2.jobs.output import WORK_FOLDER, Output

KEPT = "(earlier output is kept)"
_REMEMBERED_STAMPS = 8192  # more than the frames of all cameras in the longest accumulation
_CHUNK_BYTES = 1 << 18


class Assignment(NamedTuple):
    number: int
    earlier: Task | None


class Outcome(NamedTuple):
    task: Task
    resumed: bool
    """Whether the earlier output was still good."""


@dataclass(frozen=True)
class Plan:
    job: Job
    dataset: Dataset
    root: Path

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.job.frames_per_task)

    def __reduce__(self) -> tuple[object, ...]:
        return Plan, (self.job, self.dataset, self.root)  # without the remembered stamps

    def __call__(self, assignment: Assignment) -> Outcome:
        """Do a task, unless its earlier output is still good or holds more than the new would."""
        if not (self.root / WORK_FOLDER).is_dir():
            raise WriteError(
                f"A worker cannot see {self.root}. The data and the output must be at the same "
                "paths on every machine, and stay there during the run."
            )
        task, earlier = self.describe(assignment.number), assignment.earlier
        if earlier and (checksums := self._checksums_if_good(earlier, task)) is not None:
            kept = replace(task, sizes=earlier.sizes, frames=earlier.frames, checksums=checksums)
            kept.frames_checksum = _frames_checksum(kept)
            return Outcome(kept, resumed=True)
        if earlier and not self._has_output(earlier):
            earlier = None
        if earlier and (causes := _lost_inputs(earlier, task)):
            return Outcome(replace(earlier, withdrawn=causes), resumed=False)
        output = Output(self.root)
        try:
            task.frames = self.job.write_task(self.dataset, self.span(task.number), output)
            task.sizes = {name: path.stat().st_size for name, path in output.staged.items()}
            if earlier and (causes := _lost_frames(earlier, task) or _maybe_less(earlier, task)):
                return Outcome(replace(earlier, withdrawn=causes), resumed=False)
            task.checksums = {name: _checksum(path) for name, path in output.staged.items()}
            task.frames_checksum = _frames_checksum(task)
            output.commit()
            return Outcome(task, resumed=False)
        finally:
            output.discard()

    def describe(self, number: int) -> Task:
        """Return a task's record with the present state of its sources, and no output yet."""
        samples, source, uses = self.dataset[self.span(number)], self.dataset.source, self.job.uses
        rows, stamp = self.job.rows_read(samples).tolist(), ""
        with suppress(DataError):  # a file that is gone fails its frame
            extents = [self._extents[name] for name in samples.drives]
            stamp = digest([extents, *map(self._stamp_of, rows)])
        present = map(source.present, samples.rows.tolist())
        inputs = [" ".join(part for part in parts if part in uses) for parts in present]
        return Task(
            number, stamp, {}, [], inputs=inputs, frames_read=len(rows), revision=self.job.revision
        )

    def span(self, number: int) -> slice:
        size = self.job.frames_per_task
        return slice(number * size, min((number + 1) * size, len(self.dataset)))

    def frame_count(self, numbers: list[int]) -> int:
        return sum(span.stop - span.start for span in map(self.span, numbers))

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

    @cached_property
    def _stamp_of(self) -> Callable[[int], str]:
        """Neighbouring tasks draw on the same frames, whose files are asked after only once."""
        return lru_cache(_REMEMBERED_STAMPS)(self.dataset.source.stamp)

    @cached_property
    def _extents(self) -> dict[str, int]:
        """A drive's frames share their lidar, so all stamps change when the drive grows."""
        catalog = self.dataset.source.catalog
        parts = {name: catalog.modalities[catalog.rows_of(name)] for name in self.dataset.drives}
        return {name: zlib.crc32(part.tobytes()) for name, part in parts.items()}

    def _checksums_if_good(self, earlier: Task, now: Task) -> dict[str, int] | None:
        """Return the checksums of a task's files if they are complete, current and undamaged."""
        is_current = (earlier.stamp, earlier.revision) == (now.stamp, now.revision)
        is_complete = not earlier.withdrawn and all(frame.written for frame in earlier.frames)
        if not (is_current and is_complete and earlier.has_sizes_in(self.root)):
            return None
        if earlier.frames_checksum not in (None, _frames_checksum(earlier)):
            return None
        paths = {name: self.root / name for name in earlier.sizes}
        if not earlier.checksums and not all(map(self.job.is_intact, paths.values())):
            return None
        checksums = {name: _checksum(path) for name, path in paths.items()}
        return checksums if earlier.checksums.items() <= checksums.items() else None

    def _has_output(self, task: Task) -> bool:
        """A damaged file still counts, since most of what it holds may be intact."""
        return not task.sizes or any((self.root / name).is_file() for name in task.sizes)


def _lost_inputs(earlier: Task, now: Task) -> dict[str, str]:
    """Return the causes by key, if the source no longer has all that a task was written from."""
    if earlier.inputs is None or now.inputs is None:
        return {}
    causes = {}
    for frame, before, present in zip(earlier.frames, earlier.inputs, now.inputs, strict=True):
        lost = [part for part in before.split() if part not in present.split()]
        if frame.written and lost:
            names = " and ".join("camera JSON" if part == "info" else part for part in lost)
            causes[frame.key] = f"no longer has its {names} in the source {KEPT}"
    if not causes and now.frames_read < earlier.frames_read:
        cause = f"was made with lidar files of the drive that are gone {KEPT}"
        return {frame.key: cause for frame in earlier.frames if frame.written}
    return causes


def _lost_frames(earlier: Task, now: Task) -> dict[str, str]:
    """Return the causes by key, if a frame that was written before could not be written now."""
    before = {frame.key for frame in earlier.frames if frame.written}
    if not (lost := [frame for frame in now.frames if frame.key in before and not frame.written]):
        return {}
    waiting = (frame.key for frame in now.frames if frame.written and frame.key not in before)
    causes = dict.fromkeys(
        waiting, f"was not written, because {lost[0].key} in the same file failed"
    )
    return causes | failures(now.frames) | {f.key: f"{f.failed or f.skipped} {KEPT}" for f in lost}


def _maybe_less(earlier: Task, now: Task) -> dict[str, str]:
    """Judge a task of release 0.1, whose inputs were not recorded, by the sizes of its files."""
    if earlier.inputs is not None or earlier.stamp == now.stamp:
        return {}
    shrinks = any(now.sizes.get(name, -1) < size for name, size in earlier.sizes.items())
    if not shrinks and earlier.revision == now.revision:  # else the sizes cannot be compared
        return {}
    cause = f"has changed since an earlier release wrote it, and may now give less {KEPT}"
    return {frame.key: cause for frame in earlier.frames if frame.written}


def _frames_checksum(task: Task) -> int:
    return zlib.crc32(msgspec.json.encode(task.frames))


def _checksum(path: Path) -> int:
    checksum = 0
    with writing(path), path.open("rb", buffering=0) as file:
        for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
            checksum = isal_zlib.crc32(chunk, checksum)
    return checksum


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
