"""Samples into shards."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from isal import isal_zlib

from devkit.arrays import Array
from devkit.core.catalog import Group, modality_bits
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.datasets.pack import format as contents
from devkit.datasets.pack import format as pixels
from devkit.datasets.pack import format as records
from devkit.errors import if_present
from devkit.formats import images
from devkit.geometry.camera import Camera

_MOST_GROWTH = 1.2  # over the source's file, which leaves room for HDF5's own structure
_ID_LEVEL = 6  # long runs compress fast at any level


def encode_parts(sample: Sample, jpeg_quality: int | None = None) -> dict[str, bytes]:
    """All of a frame, in its view's pixels and its source's finest classes."""
    has, parts = sample.modalities, {}
    if "image" in has:
        parts["image"] = _picture(sample.image(), sample.encoded("image"), jpeg_quality)
    if "nir" in has:
        parts["nir"] = _picture(sample.nir(), sample.encoded("nir"), jpeg_quality)
        if not (mask := sample.nir_mask()).all():
            parts["nir_mask"] = pixels.encode_pixels(mask.view(np.uint8), _ID_LEVEL)
    if "label" in has:
        finest = sample.relabeled(sample.stored_taxonomy)
        parts["label"] = pixels.encode_pixels(finest.label(), _ID_LEVEL)
        parts |= _from_first_label(finest)
    if "instances" in has:
        parts["instances"] = pixels.encode_pixels(sample.instances(), _ID_LEVEL)
    if "lidar" in has:
        parts["lidar"] = records.encode_cloud(sample.lidar())
    if "boxes" in has:
        parts["boxes"] = records.encode_boxes(sample.source.boxes(sample.row))
    return parts


def _from_first_label(sample: Sample) -> dict[str, bytes]:
    """What comes from the label as it was first stored, where the packed one is not that."""
    source, row, parts = sample.source, sample.row, {}
    ids, derived = source.point_labels(row), source.derived_instances(row)
    if not sample.is_as_stored:
        ids = if_present(lambda: sample.point_labels(keep_hidden=True))
        derived = if_present(lambda: sample.instances(derived=True))
    if ids is not None:
        parts["point_labels"] = records.encode_ids(ids)
    if derived is not None:
        parts["derived_instances"] = pixels.encode_pixels(derived, _ID_LEVEL)
    return parts


def _picture(values: Array, original: bytes | None, jpeg_quality: int | None) -> bytes:
    if jpeg_quality:
        return images.encode_jpeg(values, jpeg_quality)
    packed = pixels.encode_pixels(values)
    return original if original and len(packed) > _MOST_GROWTH * len(original) else packed


class Shard:
    def __init__(self, file: Any) -> None:
        self._file = file

    def add(self, key: str, parts: Mapping[str, bytes]) -> None:
        for part, content in parts.items():
            data = np.frombuffer(content, np.uint8)
            name = contents.entry_name(key, part)
            entry = self._file.create_dataset(name, data=data, track_times=False)
            entry.attrs[contents.CHECKSUM] = np.uint32(isal_zlib.crc32(content))


@contextmanager
def new_shard(path: Path) -> Iterator[Shard]:
    import h5py

    # Through a Python stream, a full disk is an ordinary OSError. From the format of HDF5 1.8 on,
    # the names and places of the parts have checksums of their own.
    with path.open("w+b") as stream, h5py.File(stream, "w", libver=("v108", "v108")) as file:
        file.attrs["format"], file.attrs["version"] = contents.FORMAT, contents.VERSION
        yield Shard(file)


class FrameFacts(msgspec.Struct, array_like=True):
    """What the table of contents needs from a frame's files."""

    timestamp_us: int | None
    size: tuple[int, int] | None
    modalities: tuple[str, ...] | None = None
    """Those that were packed, which the source may since have lost."""

    @classmethod
    def of(cls, sample: Sample) -> "FrameFacts":
        return cls(sample.timestamp_us, if_present(lambda: sample.size), sample.modalities)


class ContentsBuilder:
    def __init__(self, dataset: Dataset, buses: Mapping[str, str]) -> None:
        """`buses` names the shard of each scene's bus signals."""
        self._dataset, self._buses = dataset, dict(buses)
        self._cameras: dict[Camera, int] = {}
        self._frames: dict[int, contents.FrameEntry] = {}

    def add(self, sample: Sample, shard: str, facts: FrameFacts) -> None:
        camera = if_present(lambda: sample.camera)
        has = {*(facts.modalities or sample.modalities)} - {"bus"}
        has |= {"bus"} if sample.scene in self._buses else set()
        self._frames[sample.row] = contents.FrameEntry(
            sample.source.catalog.ids[sample.row].item(),
            shard,
            modality_bits(has),
            facts.timestamp_us,
            facts.size,
            self._cameras.setdefault(camera, len(self._cameras)) if camera else None,
        )

    def build(self, failed: Iterable[str]) -> bytes:
        dataset = self._dataset
        groups: dict[Group, list[contents.FrameEntry]] = defaultdict(list)
        for row in sorted(self._frames):
            groups[dataset.source.catalog.group(row)].append(self._frames[row])
        table = contents.Contents(
            contents.FORMAT,
            contents.VERSION,
            if_present(lambda: _labels(dataset)),
            if_present(lambda: contents.RigEntry.of(dataset.rig)),
            [contents.CameraEntry.of(camera) for camera in self._cameras],
            list(dataset.drives),
            self._buses,
            {scene: dataset.source.origin_us(scene) for scene in dataset.scenes},
            list(failed),
            [contents.GroupEntry(g.scene, g.camera, g.split, rows) for g, rows in groups.items()],
        )
        table.crc32 = table.checksum()
        return msgspec.json.encode(table)


def _labels(dataset: Dataset) -> contents.LabelEntry:
    stored, shown = map(contents.TaxonomyEntry.of, (dataset.stored_taxonomy, dataset.taxonomy))
    return contents.LabelEntry(stored, shown, list(dataset.view.lookup))
