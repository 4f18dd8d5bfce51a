"""Base class of resumable jobs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from devkit.arrays import Ints
from devkit.catalog import MODALITIES
from devkit.dataset import Dataset
from devkit.errors import Error, MissingError
from devkit.sample import Sample
from devkit.writing import WriteError
from tasnir_a2d2.jobs.output import Output


class Frame(msgspec.Struct, omit_defaults=True):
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
        return [part for part in sample.source.present(sample.row) if part in uses]

    def count_neighbours(self, samples: Dataset) -> int:
        """Count the frames whose files can add to a task's output, if it draws on others."""
        return 0

    def unrecorded_inputs(self, frame: Frame, root: Path) -> Sequence[str] | None:
        """Tell a frame's inputs from its output, if possible. Release 0.1 did not record them."""
        return None

    def is_intact(self, frames: Sequence[Frame], path: Path) -> bool:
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

    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[Frame]:
        """Write a span of the prepared dataset. Override this where frames depend on each other."""
        return [
            attempt(sample.key, output, partial(self.write_frame, sample, index, output))
            for index, sample in enumerate(dataset[span], span.start)
        ]

    def finish(self, dataset: Dataset, frames: Sequence[Frame], output: Output) -> list[Frame]:
        """Write what describes the whole. `frames` are in the order of `dataset`.

        Returns what became of anything else that could fail on its own.
        """
        return []


def failures(frames: Iterable[Frame]) -> dict[str, str]:
    """The cause by key."""
    return {frame.key: frame.failed for frame in frames if frame.failed}


def attempt(key: str, output: Output, write: Callable[[], object]) -> Frame:
    """Bad data costs one frame, and leaves none of its files."""
    before = len(output.staged)
    try:
        record = msgspec.json.decode(msgspec.json.encode(write()))
    except WriteError:
        raise
    except Error as error:
        output.discard(keep=before)
        if isinstance(error, MissingError):
            return Frame(key, skipped=str(error))
        return Frame(key, failed=str(error))
    return Frame(key, list(output.staged)[before:], record)
