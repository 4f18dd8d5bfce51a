"""Base class of resumable jobs.

How a job is run. None of it changes what a frame's files hold.

The files that a task writes.

How a job went.
"""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import msgspec

from devkit.arrays import Ints
from devkit.core.catalog import MODALITIES
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import Error, MissingError, RequestError, unknown
from devkit.writing import WriteError, writing


class RunOptions(TypedDict, total=False):
    """What every job takes."""

    limit: int | None
    """At most this many of the frames that the job can use."""
    workers: int | None
    """Processes; by default one for each core. The output is the same for any number."""
    scheduler: str | None
    """The address of a Dask scheduler, whose workers then do the work."""
    shard: str | tuple[int, int] | None
    """`"I/N"` or `(I, N)`: do only the I-th of N shares. The last share to end completes it."""


def check(options: RunOptions) -> None:
    for name in options.keys() - RunOptions.__annotations__.keys():
        raise RequestError(unknown("option", name, RunOptions.__annotations__))
    for name, count in ("limit", options.get("limit")), ("workers", options.get("workers")):
        if count is not None and count < 1:
            raise RequestError(f"{name} must be 1 or more.")
    if options.get("scheduler") is not None and options.get("workers"):
        raise RequestError("Give workers or a scheduler, not both: a cluster has its own workers.")
    share(options)


def share(options: RunOptions) -> slice:
    """The tasks of this shard. Shard N is shard 0, so that arrays can count from 0 or from 1."""
    if (shard := options.get("shard")) is None:
        return slice(None)
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not count or index > count:
        raise RequestError(f"A shard is I/N with I from 0 to N-1 (or 1 to N), not {text!r}.")
    return slice(index % count, None, count)


WORK_FOLDER = ".unfinished"


class Output:
    """The files of one task. They appear together, when it commits."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.staged: dict[str, Path] = {}

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """A temporary path for the file that `name` gives, relative to the output folder."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise RequestError(f"{name} would lie outside {self.root}.")
        self.staged[name] = self.root / WORK_FOLDER / f"{uuid.uuid4().hex}.part"
        with writing(self.root / name):
            yield self.staged[name]

    def write(self, name: str, content: bytes | str) -> None:
        with self.file(name) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def discard(self, keep: int = 0) -> None:
        """Drop all staged files but the first `keep`."""
        for name in list(self.staged)[keep:]:
            self.staged.pop(name).unlink(missing_ok=True)

    def commit(self) -> None:
        """Give the files their names."""
        for name in list(self.staged):
            with writing(path := self.root / name):
                path.parent.mkdir(parents=True, exist_ok=True)
                self.staged[name].replace(path)
            del self.staged[name]


_LISTED = 20


@dataclass(frozen=True)
class Report:
    """How many frames a job wrote, skipped and failed on."""

    out: Path
    written: int
    """Frames in the output, of which an earlier run had finished `resumed`."""
    resumed: int
    skipped: int
    """Frames that lack what the job needs."""
    failed: dict[str, str]
    """The cause by key."""
    awaited: int = 0
    """Frames that other shards have yet to do. Until then the output is not complete."""

    def __str__(self) -> str:
        counts = {"done before": self.resumed, "skipped": self.skipped, "failed": len(self.failed)}
        counts["left to other shards"] = self.awaited
        details = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        frames = f"{self.written:,} frame{'s' * (self.written != 1)} in {self.out}"
        return f"{frames} ({details})" if details else frames


class FramesFailedError(Error):
    """Some frames failed. All others were finished, and `report` lists both."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        failed = self.report.failed
        lines = [f"  {key}: {cause}" for key, cause in list(failed.items())[:_LISTED]]
        if len(failed) > _LISTED:
            lines.append(f"  ... manifest.json lists all {len(failed):,}")
        advice = (
            "Mend or restore the files and run the same command again; finished frames are kept. "
            "To write only what the source has now, choose a new folder."
        )
        return "\n".join([f"{len(failed):,} failed:", *lines, advice])


class JobFrame(msgspec.Struct, omit_defaults=True):
    """What became of one frame."""

    key: str
    files: list[str] = []
    record: Any = None
    """What `write_frame` returned for `finish`, as plain JSON values."""
    skipped: str | None = None
    failed: str | None = None

    @property
    def written(self) -> bool:
        return self.skipped is None and self.failed is None


@dataclass(frozen=True)
class Job:
    """A job's fields are its settings. It is pickled to the workers, and must be deterministic."""

    format: ClassVar[str]
    frames_per_task: ClassVar[int] = 1
    revision: ClassVar[int] = 0
    """Raise it when a release corrects the output, so that a rerun writes older output anew."""

    def __post_init__(self) -> None:
        """Check and normalise the settings."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The modalities without which a frame is skipped."""
        return ()

    @property
    def uses(self) -> tuple[str, ...]:
        """The parts of a frame that go into its output: modalities, and `info` for its JSON.

        A rerun keeps the earlier output of a frame that has lost one of them.
        """
        return *MODALITIES, "info"

    @property
    def losses(self) -> tuple[str, ...]:
        """What the output cannot hold, for the manifest."""
        return ()

    def notes(self, dataset: Dataset) -> tuple[str, ...]:
        """Say what users should know about the output for these frames."""
        return ()

    def inputs(self, sample: Sample) -> list[str]:
        """List the parts of a frame that the source has and that go into its output."""
        uses = self.uses
        return [part for part in sample.parts if part in uses]

    def count_neighbours(self, samples: Dataset) -> int:
        """Count the frames whose files can add to a task's output, if it draws on others."""
        return 0

    def unrecorded_inputs(self, frame: JobFrame, root: Path) -> Sequence[str] | None:
        """Tell a frame's inputs from its output, if possible. Release 0.1 did not record them."""
        return None

    def is_intact(self, frames: Sequence[JobFrame], path: Path) -> bool:
        """Check a file of these frames. Release 0.1 recorded only its size, and no checksum."""
        return True

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def prepare(self, dataset: Dataset) -> Dataset:
        """The frames to work on, in the view that the job needs."""
        usable = dataset.select(has=self.needs)
        if not usable and dataset:
            counts = ", ".join(f"{len(dataset.select(has=n)):,} with {n}" for n in self.needs)
            raise MissingError(
                f"No frame has {' and '.join(self.needs)}: of {len(dataset):,}, there are {counts}."
            )
        return usable

    def rows_read(self, samples: Dataset) -> Ints:
        """The frames whose files a task draws on. It is done again when one of them changes."""
        return samples.rows

    def write_frame(self, sample: Sample, index: int, output: Output) -> object:
        """Write one frame's files. `index` is its place in the prepared dataset."""
        raise NotImplementedError

    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[JobFrame]:
        """Write a span of the prepared dataset. Override this where frames depend on each other."""
        return [
            attempt(sample.key, output, partial(self.write_frame, sample, index, output))
            for index, sample in enumerate(dataset[span], span.start)
        ]

    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        """Write what describes the whole. `frames` are in the order of `dataset`.

        Returns what became of anything else that could fail on its own.
        """
        return []


def failures(frames: Iterable[JobFrame]) -> dict[str, str]:
    """The cause by key."""
    return {frame.key: frame.failed for frame in frames if frame.failed}


def attempt(key: str, output: Output, write: Callable[[], object]) -> JobFrame:
    """Bad data costs one frame, and leaves none of its files."""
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
