"""The division of a job into numbered tasks, and the rules for running a task again.

A rerun never replaces output with less, since the earlier output may be the last good copy.
"""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.datasets.pack.format import RigEntry
from devkit.errors import DataError, if_present
from devkit.writing import WriteError
from tasnir_a2d2.jobs.job import WORK_FOLDER, Job, Output, failures, file_checksum
from tasnir_a2d2.jobs.manifest import Journal, Task

_KEPT = "(earlier output is kept)"
_REMEMBERED_STAMPS = 8192  # more than the frames of all cameras in the longest accumulation


class Assignment(NamedTuple):
    """A task to run, with its record from an earlier run if there is one."""

    number: int
    earlier: Task | None


class Outcome(NamedTuple):
    """The record of a task that a worker has handled."""

    task: Task
    resumed: bool
    """Whether the earlier output was still valid, so that nothing was written."""


@dataclass(frozen=True)
class Plan:
    """A job, its prepared dataset and its output folder. Workers call it to run one task."""

    job: Job
    dataset: Dataset
    root: Path

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.job.frames_per_task)

    def __reduce__(self) -> tuple[object, ...]:
        return Plan, (self.job, self.dataset, self.root)  # omits the journal and the caches

    def __call__(self, assignment: Assignment) -> Outcome:
        """Run a task, unless its earlier output is valid or holds more than the new one would."""
        if not (self.root / WORK_FOLDER).is_dir():
            raise WriteError(
                f"A worker cannot see {self.root}. The data and the output must be at the same "
                "paths on every machine, and stay there during the run."
            )
        task, earlier = self._describe(assignment.number), assignment.earlier
        if earlier and (checksums := self._checksums_if_valid(earlier, task)) is not None:
            task.sizes, task.frames, task.checksums = earlier.sizes, earlier.frames, checksums
            task.frames_checksum = _frames_checksum(task)
            return Outcome(task if task == earlier else self._recorded(task), resumed=True)
        if earlier and not self._has_output(earlier):
            earlier = None
        if earlier and (causes := self._lost_inputs(earlier, task)):
            return Outcome(self._recorded(replace(earlier, withdrawn=causes)), resumed=False)
        output = Output(self.root)
        try:
            task.frames = self.job.write_task(self.dataset, self.span(task.number), output)
            if earlier and (causes := _lost_frames(earlier, task)):
                return Outcome(self._recorded(replace(earlier, withdrawn=causes)), resumed=False)
            task.sizes = {name: path.stat().st_size for name, path in output.staged.items()}
            task.checksums = output.checksums()
            task.frames_checksum = _frames_checksum(task)
            self._recorded(task)  # before the commit, so a kill leaves no unrecorded file
            output.commit()
            return Outcome(task, resumed=False)
        finally:
            output.discard()

    def stamp(self, number: int) -> str:
        """Compute a digest that changes when the source files of a task change."""
        samples = self.dataset[self.span(number)]
        with suppress(DataError):  # the frame of a missing file fails later
            drives = [self._drive_checksums[name] for name in samples.drives]
            return digest([drives, *map(self._stamp_of, self.job.rows_read(samples).tolist())])
        return ""

    def span(self, number: int) -> slice:
        """Return the positions in the dataset of a task's frames."""
        size = self.job.frames_per_task
        return slice(number * size, min((number + 1) * size, len(self.dataset)))

    def frame_count(self, numbers: list[int]) -> int:
        """Count the frames of the tasks with these numbers."""
        return sum(span.stop - span.start for span in map(self.span, numbers))

    def settings(self) -> dict[str, Any]:
        """Collect all that the output depends on, except for the state of the frames' files."""
        dataset = self.dataset
        roots = [r if "://" in r else str(Path(r).resolve()) for r in dataset.roots]
        settings = {
            **self.job.settings(),
            **view_settings(dataset),
            "stored": dataset.stored_override,
            "source": digest(sorted(roots)),
            "selection": digest(dataset.keys()),
        }
        plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str))
        return plain

    @cached_property
    def _stamp_of(self) -> Callable[[int], str]:
        """A cached `Dataset.stamp`, since neighbouring tasks read the same frames."""
        return lru_cache(_REMEMBERED_STAMPS)(self.dataset.stamp)

    @cached_property
    def _drive_checksums(self) -> dict[str, int]:
        """A checksum of each drive's modalities, so that new lidar files renew all its tasks."""
        whole = self.dataset.whole()
        parts = {name: whole.select(scene=name).modality_bits for name in self.dataset.drives}
        return {name: zlib.crc32(part.tobytes()) for name, part in parts.items()}

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self.root)

    @cached_property
    def _bus_size(self) -> Callable[[str], int | DataError]:
        """A cached function that gives the number of values in a scene's bus, or its error."""

        def count(scene: str) -> int | DataError:
            try:
                return sum(len(s.values) for s in self.dataset.raw_bus(scene).signals.values())
            except DataError as error:
                return error

        return cache(count)

    def _recorded(self, task: Task) -> Task:
        """Add a task to this worker's journal, and return it."""
        self._journal.add(task)
        return task

    def _describe(self, number: int) -> Task:
        """Make a task's record from the present state of its sources, without any output."""
        samples, task = self.dataset[self.span(number)], Task(number, self.stamp(number), {}, [])
        task.inputs, task.revision = [], self.job.revision
        if neighbours := self.job.count_neighbours(samples):
            task.shared_inputs["neighbours"] = neighbours
        for sample in samples:
            parts = self.job.inputs(sample)
            if "bus" in parts and isinstance(values := self._bus_size(str(sample.scene)), int):
                task.shared_inputs[f"{sample.scene}/bus"] = values
            elif "bus" in parts:
                parts.remove("bus")
            task.inputs.append(" ".join(parts))
        return task

    def _lost_inputs(self, earlier: Task, now: Task) -> dict[str, str]:
        """Return error messages by key, if the source has lost inputs of the earlier output."""
        if earlier.inputs is None and earlier.stamp == now.stamp:
            return {}
        causes, samples = {}, self.dataset[self.span(now.number)]
        for place, (frame, sample) in enumerate(zip(earlier.frames, samples, strict=True)):
            before, verb = self._inputs_before(earlier, place, sample)
            lost = [part for part in before if now.inputs and part not in now.inputs[place].split()]
            if not (frame.written and lost):
                continue
            names = " and ".join("camera JSON" if part == "info" else part for part in lost)
            causes[frame.key] = f"{verb} from its {names}, which the source lacks {_KEPT}"
            if lost == ["bus"] and "bus" in sample.modalities:
                causes[frame.key] = f"{self._bus_size(str(sample.scene))} {_KEPT}"
        for name, amount in earlier.shared_inputs.items():
            if not causes and (left := now.shared_inputs.get(name, 0)) < amount:
                what = (
                    "frames with lidar and a time" if name == "neighbours" else f"values of {name}"
                )
                cause = f"was written from {amount:,} {what}, but the source has {left:,} {_KEPT}"
                causes = {frame.key: cause for frame in earlier.frames if frame.written}
        return causes

    def _inputs_before(self, task: Task, place: int, sample: Sample) -> tuple[Sequence[str], str]:
        """Return a frame's earlier inputs, and a verb for messages that says how sure they are."""
        if task.inputs is not None:
            return task.inputs[place].split(), "was written"
        if (found := self.job.unrecorded_inputs(task.frames[place], self.root)) is not None:
            return found, "was written"
        possible = {"image", "lidar", "bus", "info"} if sample.scene else {"image", "nir", "label"}
        if sample.scene and not sample.in_drive:
            possible |= {"label", "instances", "boxes"}
        return [part for part in self.job.uses if part in possible], "may have been written"

    def _checksums_if_valid(self, earlier: Task, now: Task) -> dict[str, int] | None:
        """Return the checksums of a task's files if they are complete, current and undamaged."""
        is_current = (earlier.stamp, earlier.revision) == (now.stamp, now.revision)
        is_complete = not earlier.withdrawn and all(frame.written for frame in earlier.frames)
        if not (is_current and is_complete and earlier.has_sizes_in(self.root)):
            return None
        if earlier.frames_checksum not in (None, _frames_checksum(earlier)):
            return None
        paths = {name: self.root / name for name in earlier.sizes}
        if not earlier.checksums and not all(
            self.job.is_intact(earlier.frames, path) for path in paths.values()
        ):
            return None
        checksums = {name: file_checksum(path) for name, path in paths.items()}
        return checksums if earlier.checksums.items() <= checksums.items() else None

    def _has_output(self, task: Task) -> bool:
        """Check whether any file of a task exists. A damaged one may still be mostly intact."""
        return not task.sizes or any((self.root / name).is_file() for name in task.sizes)


def view_settings(dataset: Dataset) -> dict[str, Any]:
    """Describe a dataset's pixels, classes and calibration, as a manifest records them."""
    view, taxonomy = dataset.view, if_present(lambda: dataset.taxonomy)
    return {
        "undistort": view.undistort,
        "view": [{type(step).__name__.lower(): step._asdict()} for step in view.steps],
        "taxonomy": taxonomy and taxonomy.name,
        "classes": taxonomy and digest([taxonomy.names, taxonomy.colors, view.lookup]),
        "calibration": if_present(lambda: digest(RigEntry.of(dataset.rig))),
    }


def _lost_frames(earlier: Task, now: Task) -> dict[str, str]:
    """Return error messages by key, if a frame that was written before has not been this time."""
    before = {frame.key for frame in earlier.frames if frame.written}
    if not (lost := [frame for frame in now.frames if frame.key in before and not frame.written]):
        return {}
    waiting = (frame.key for frame in now.frames if frame.written and frame.key not in before)
    causes = dict.fromkeys(
        waiting, f"was not written, because {lost[0].key} in the same file failed"
    )
    return causes | failures(now.frames) | {f.key: f"{f.failed or f.skipped} {_KEPT}" for f in lost}


def _frames_checksum(task: Task) -> int:
    return zlib.crc32(msgspec.json.encode(task.frames))


def digest(value: object) -> str:
    """Compute a hash of 16 hexadecimal digits from a value's JSON."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
