"""The base class of jobs, and the types that a job and its caller work with.

To add an export format, subclass `Job`. `runner.run` then adds parallel workers, atomic writes and
resuming.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, ClassVar

import msgspec
from isal import isal_zlib

from devkit.arrays import Bools, Ints
from devkit.core.catalog import MODALITIES
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import Error, MissingError, RequestError
from devkit.writing import WriteError, writing

WORK_FOLDER = ".unfinished"
"""The subfolder of the output that holds temporary files while a job runs."""
_LISTED_FAILURES = 20
_CHUNK_BYTES = 1 << 18


class JobFrame(msgspec.Struct, omit_defaults=True):
    """The result of one frame in a job, as the manifest records it."""

    key: str
    """The frame's key, or the name of another input, such as `<scene>/bus`."""
    files: list[str] = []
    """The files that were written for the frame, relative to the output folder."""
    record: Any = None
    """The value that `write_frame` returned, converted to plain JSON values."""
    skipped: str | None = None
    """The error message, if the frame lacks something that the job needs."""
    failed: str | None = None
    """The error message, if the frame's data is damaged or invalid."""

    @property
    def written(self) -> bool:
        """Whether the frame was written, rather than skipped or failed."""
        return self.skipped is None and self.failed is None


class Output:
    """The files of one task. They have temporary names until the runner commits the task.

    Attributes:
        root: The output folder.
        staged: The temporary path of each uncommitted file, by its final name.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.staged: dict[str, Path] = {}
        self._checksums: dict[Path, int] = {}

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """Stage a file that is too large for `write`, or that a library writes by its path.

        Args:
            name: The final path, relative to the output folder. Subfolders are created as needed.

        Yields:
            The temporary path to write to.

        Raises:
            RequestError: The name leads outside the output folder.
        """
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise RequestError(f"{name} would lie outside {self.root}.")
        self.staged[name] = self.root / WORK_FOLDER / f"{uuid.uuid4().hex}.part"
        with writing(self.root / name):
            yield self.staged[name]

    def write(self, name: str, content: bytes | str) -> None:
        """Stage a file under a name relative to the output folder. Text is encoded as UTF-8."""
        data = content.encode() if isinstance(content, str) else content
        with self.file(name) as path:
            path.write_bytes(data)
        self._checksums[path] = isal_zlib.crc32(data)

    def checksums(self) -> dict[str, int]:
        """Return the CRC-32 of each staged file. Only those that `file` staged are read again."""
        known = self._checksums
        return {n: known[p] if p in known else file_checksum(p) for n, p in self.staged.items()}

    def discard(self, keep: int = 0) -> None:
        """Delete the staged files, except for the first `keep` of them."""
        for name in list(self.staged)[keep:]:
            self.staged.pop(name).unlink(missing_ok=True)

    def commit(self) -> None:
        """Move the staged files to their final names."""
        for name in list(self.staged):
            with writing(path := self.root / name):
                path.parent.mkdir(parents=True, exist_ok=True)
                self.staged[name].replace(path)
            del self.staged[name]


def file_checksum(path: Path) -> int:
    """Compute the CRC-32 of an output file."""
    checksum = 0
    with writing(path), path.open("rb", buffering=0) as file:
        for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
            checksum = isal_zlib.crc32(chunk, checksum)
    return checksum


@dataclass(frozen=True)
class Job:
    """Base class of resumable jobs, which write files for each frame of a dataset.

    A subclass is a frozen dataclass whose fields are its options. It sets `format`, `needs` and
    `uses`, and implements `write_frame`. `needs`, `uses` and `losses` can be plain class
    attributes, or properties if they depend on the options.

    The runner calls `prepare` once, then `write_frame` for each frame, and `finish` at the end.
    Frames are written in any order, by pickled copies of the job in other processes, and a rerun
    leaves out those that are finished. So a job must be deterministic, and cannot collect results
    in its attributes: `write_frame` returns what `finish` needs.
    """

    format: ClassVar[str]
    """The name of the format, as `--to` and the manifest give it."""
    frames_per_task: ClassVar[int] = 1
    """The number of frames in a task, which is the unit of parallel work and of resuming."""
    revision: ClassVar[int] = 0
    """The version of the output. Raise it after a correction, so that reruns rewrite old files."""

    def __post_init__(self) -> None:
        """Check and normalise the options. An override raises `RequestError` for a wrong one."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The modalities that a frame must have. Other frames are skipped."""
        return ()

    @property
    def uses(self) -> tuple[str, ...]:
        """All inputs that can go into a frame's output: modalities, and `info` for its time.

        If a frame has lost one of them since the last run, a rerun keeps the earlier output and
        reports a failure. The default is every input.
        """
        return *MODALITIES, "info"

    @property
    def losses(self) -> tuple[str, ...]:
        """Sentences for the manifest that say which information the format cannot hold."""
        return ()

    def prepare(self, dataset: Dataset) -> Dataset:
        """Select the frames to write, and apply any view that the format requires.

        This runs before anything is written, so it is the place to reject an unsuitable dataset.

        Args:
            dataset: The user's selection, in the user's view.

        Returns:
            The prepared dataset, which the other methods receive. By default it holds the frames
            that have all modalities in `needs`.

        Raises:
            MissingError: No frame has all of these modalities.
        """
        usable = dataset.select(has=self.needs)
        if not usable and dataset:
            counts = ", ".join(f"{len(dataset.select(has=n)):,} with {n}" for n in self.needs)
            raise MissingError(
                f"No frame has {' and '.join(self.needs)}: of {len(dataset):,}, there are {counts}."
            )
        return usable

    def write_frame(self, sample: Sample, index: int, output: Output) -> object:
        """Write the files of one frame.

        If this raises `MissingError`, the frame is skipped. With another `ta.Error`, such as
        `DataError`, the frame fails. In both cases its files are discarded, and the job continues.

        Args:
            sample: The frame.
            index: The frame's position in the prepared dataset, for formats that number files.
            output: Takes the files. All of them must be written through it.

        Returns:
            None, or a small value that can be stored as JSON. The manifest keeps it, and `finish`
            receives it as `JobFrame.record`.
        """
        raise NotImplementedError

    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        """Write the files that describe the whole output, such as an index or a list of splits.

        This runs once all tasks are done, and again on each rerun. The frames' files are then in
        `output.root`.

        Args:
            dataset: The prepared dataset.
            frames: The result of each frame of `dataset`, in the same order. It includes the frames
                that failed or were skipped, so check `written`.
            output: Takes the files.

        Returns:
            The results of `attempt` for other inputs that can fail on their own, such as a scene's
            bus file. Most jobs return an empty list.
        """
        return []

    # Most jobs need none of the methods below.

    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        """Return warnings about the output of these frames, which are shown and recorded."""
        return ()

    def settings(self) -> dict[str, Any]:
        """Return the options as JSON values. A folder is resumed only if they are unchanged."""
        return asdict(self)

    def skip_reasons(self, skipped: Dataset) -> dict[str, Bools]:
        """Explain why `prepare` left frames out. Extend this if it drops more than `needs` does.

        Args:
            skipped: The N frames that were left out.

        Returns:
            An (N,) mask for each reason. A reason describes one frame and starts with `has` or
            `is`. The report counts a frame under the first reason that applies.
        """
        return {f"has no {modality}": ~skipped.has(modality) for modality in self.needs}

    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[JobFrame]:
        """Write the frames of one task. Override this if several frames share a file.

        Args:
            dataset: The prepared dataset.
            span: The positions of the task's frames in `dataset`.
            output: Takes the files.

        Returns:
            One result for each frame of the task, in order. `attempt` makes such a result.
        """
        return [
            attempt(sample.key, output, partial(self.write_frame, sample, index, output))
            for index, sample in enumerate(dataset[span], span.start)
        ]

    def inputs(self, sample: Sample) -> list[str]:
        """List the inputs in `uses` that this frame has."""
        uses = self.uses
        return [part for part in sample.parts if part in uses]

    def rows_read(self, samples: Dataset) -> Ints:
        """Return the catalog rows that a task reads. It is redone when their files change."""
        return samples.rows

    def count_neighbours(self, samples: Dataset) -> int:
        """Count the nearby frames that a task reads. If some go missing, old output is kept."""
        return 0

    def unrecorded_inputs(self, frame: JobFrame, root: Path) -> Sequence[str] | None:
        """Infer a frame's inputs from output of release 0.1, or return None if they are unknown."""
        return None

    def is_intact(self, frames: Sequence[JobFrame], path: Path) -> bool:
        """Check an output file of release 0.1, whose manifest has sizes but no checksums."""
        return True


def attempt(key: str, output: Output, write: Callable[[], object]) -> JobFrame:
    """Write one frame, so that missing or damaged data affects only that frame.

    Args:
        key: The frame's key.
        output: The output that `write` uses. After an error, the files that it added are discarded.
        write: The function that writes the frame and returns its record.

    Returns:
        The frame's result. It is skipped after a `MissingError`, and failed after another `Error`.

    Raises:
        WriteError: The output cannot be written, which stops the whole job.
    """
    before = len(output.staged)
    try:
        record = msgspec.json.decode(msgspec.json.encode(write()))
    except WriteError:
        raise
    except Error as error:
        output.discard(keep=before)
        if isinstance(error, MissingError):
            return JobFrame(key, skipped=str(error))
        return JobFrame(key, failed=str(error))
    return JobFrame(key, list(output.staged)[before:], record)


def failures(frames: Iterable[JobFrame]) -> dict[str, str]:
    """Return the error message of each failed frame, by its key."""
    return {frame.key: frame.failed for frame in frames if frame.failed}


@dataclass(frozen=True)
class Report:
    """The numbers of frames that a job wrote, skipped and failed on. It prints as one line."""

    out: Path
    """The output folder or file."""
    written: int
    """The number of frames in the output, including the `resumed` ones."""
    resumed: int
    """The number of frames that an earlier run had already finished."""
    skipped: int
    """The number of frames that the job could not use, usually because they lack a modality."""
    failed: dict[str, str]
    """The error message of each frame that failed, by its key."""
    awaited: int = 0
    """The number of frames that other shards must still write to complete the output."""
    skip_reasons: dict[str, int] = field(default_factory=dict)
    """The number of skipped frames by reason, such as `{"has no lidar": 3}`."""

    def __str__(self) -> str:
        counts = {"done before": self.resumed, "failed": len(self.failed)}
        counts |= {"left to other shards": self.awaited, "skipped": self.skipped}
        details = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        if self.skip_reasons:
            details += ": " + ", ".join(starmap(_with_count, self.skip_reasons.items()))
        frames = f"{self.written:,} frame{'s' * (self.written != 1)} in {self.out}"
        return f"{frames} ({details})" if details else frames


def _with_count(reason: str, count: int) -> str:
    """Turn `has no lidar` into `1 has no lidar` or `3 have no lidar`."""
    verb, _, rest = reason.partition(" ")
    plural = {"has": "have", "is": "are"}.get(verb, verb)
    return f"{count:,} {verb if count == 1 else plural} {rest}"


class FramesFailedError(Error):
    """Some frames of a job failed, and all the others were finished.

    Attributes:
        report: The job's `Report`, whose `failed` gives the cause for each frame.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        failed = self.report.failed
        lines = [f"  {key}: {cause}" for key, cause in list(failed.items())[:_LISTED_FAILURES]]
        if len(failed) > _LISTED_FAILURES:
            lines.append(f"  ... manifest.json lists all {len(failed):,}")
        advice = (
            "Repair or restore the files and run the same command again. Finished frames are kept. "
            "To write only what the source has now, choose a new folder."
        )
        return "\n".join([f"{len(failed):,} failed:", *lines, advice])
