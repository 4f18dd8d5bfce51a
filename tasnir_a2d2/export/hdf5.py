"""Export to a pack, the HDF5 format that `ta.open` reads back."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import msgspec
from typing_extensions import override

from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.datasets.pack import writer
from devkit.datasets.pack.format import NAME, encode_bus
from devkit.datasets.pack.source import PackSource, verify_shard
from devkit.errors import DataError, RequestError
from devkit.storage.folder import Folder, file_at
from tasnir_a2d2.export.shared import in_key_order, write_ids
from tasnir_a2d2.jobs import Job, JobFrame, Output, attempt


@dataclass(frozen=True)
class PackExport(Job):
    """The job that writes a pack: one HDF5 shard for each task, the bus files and `pack.json`."""

    format = "hdf5"
    frames_per_task = 32

    jpeg: int | None = None
    """The JPEG quality of the images, from 1 to 100. With None, they are stored without loss."""

    def __post_init__(self) -> None:
        if self.jpeg is not None and (type(self.jpeg) is not int or not 1 <= self.jpeg <= 100):
            raise RequestError(f"jpeg must be from 1 to 100, such as 95, not {self.jpeg!r}.")

    @property
    @override
    def losses(self) -> tuple[str, ...]:
        return ("Images are 8-bit JPEG.",) if self.jpeg else ()

    @override
    def prepare(self, dataset: Dataset) -> Dataset:
        return in_key_order(dataset)

    @override
    def unrecorded_inputs(self, frame: JobFrame, root: Path) -> Sequence[str] | None:
        with suppress(DataError):  # an unfinished pack has no table of contents
            table = root / NAME
            pack, rows = _earlier_pack(table, file_at(table).state())
            return pack.parts(rows[frame.key]) if frame.key in rows else None
        return None

    @override
    def is_intact(self, frames: Sequence[JobFrame], path: Path) -> bool:
        try:
            verify_shard(path, [frame.key for frame in frames])
        except DataError:
            return False
        return True

    @override
    def write_task(self, dataset: Dataset, span: slice, output: Output) -> list[JobFrame]:
        name, samples = self._shard_name(span.start), dataset[span]
        with output.file(name) as path, writer.new_shard(path) as shard:
            frames = [attempt(s.key, output, partial(self._add, s, shard)) for s in samples]
        if not any(frame.written for frame in frames):
            output.discard()
        return frames

    @override
    def finish(
        self, dataset: Dataset, frames: Sequence[JobFrame], output: Output
    ) -> list[JobFrame]:
        scenes = dataset.select(has="bus").scenes
        buses = {
            s: attempt(f"{s}/bus", output, partial(_add_bus, dataset, s, output)) for s in scenes
        }
        # An earlier run's file stays if the source has lost that bus.
        names = {scene: _bus_file(scene) for scene in dataset.scenes}
        available = {
            s: n for s, n in names.items() if n in output.staged or (output.root / n).is_file()
        }
        table = writer.ContentsBuilder(dataset, available)
        for index, frame in enumerate(frames):
            if frame.written:
                facts = msgspec.convert(frame.record, writer.FrameFacts)
                table.add(dataset[index], self._shard_name(index), facts)
        failed = [part.key for part in (*frames, *buses.values()) if part.failed]
        output.write(NAME, table.build([*failed, *dataset.damage]))
        write_ids(output, frames, dataset.keys())
        return list(buses.values())

    def _add(self, sample: Sample, shard: writer.Shard) -> writer.FrameFacts:
        facts = writer.FrameFacts.of(sample)
        shard.add(sample.key, writer.encode_parts(sample, self.jpeg))
        return facts

    def _shard_name(self, index: int) -> str:
        return f"shard-{index // self.frames_per_task:05d}.h5"


@lru_cache(maxsize=1)
def _earlier_pack(table: Path, state: object) -> tuple[PackSource, dict[str, int]]:
    """Open a pack, and map its keys to rows. `state` renews the cache when the table changes."""
    pack = PackSource(Folder(table.parent))
    return pack, {pack.catalog.key(row): row for row in range(len(pack.catalog))}


def _bus_file(scene: str) -> str:
    return f"bus-{scene}.h5"


def _add_bus(dataset: Dataset, scene: str, output: Output) -> None:
    content = encode_bus(dataset.raw_bus(scene))
    with output.file(_bus_file(scene)) as path, writer.new_shard(path) as shard:
        shard.add(scene, {"bus": content})
