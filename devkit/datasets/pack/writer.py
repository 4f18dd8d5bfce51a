"""The writer of a pack's shards and of its table of contents."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from isal import isal_zlib

from devkit.arrays import Array
from devkit.core.catalog import Group, modality_bits
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.datasets.pack import format
from devkit.errors import if_present
from devkit.formats import images
from devkit.geometry.camera import Camera

# A pack is at most 1.25 times the size of its source. The rest is for HDF5's own structures.
_MAX_GROWTH = 1.2
_MASK_LEVEL = 6  # Masks have long runs, so a higher Zstandard level costs little time.


def encode_parts(sample: Sample, jpeg_quality: int | None = None) -> dict[str, bytes]:
    """Encode each part of a frame, in the pixels of its view and with its stored classes."""
    has, parts = sample.modalities, {}
    if "image" in has:
        parts["image"] = _encode_image(sample.image(), sample.encoded("image"), jpeg_quality)
    if "nir" in has:
        parts["nir"] = _encode_image(sample.nir(), sample.encoded("nir"), jpeg_quality)
        if not (mask := sample.nir_mask()).all():
            parts["nir_mask"] = format.encode_pixels(mask.view(np.uint8), _MASK_LEVEL)
    if "label" in has:
        finest = sample.relabeled(sample.stored_taxonomy)
        parts["label"] = format.encode_pixels(finest.label(), _MASK_LEVEL)
        parts |= _encode_derived(finest)
    if "instances" in has:
        parts["instances"] = format.encode_pixels(sample.instances(), _MASK_LEVEL)
    if "lidar" in has:
        parts["lidar"] = format.encode_cloud(sample.lidar())
    if "boxes" in has:
        parts["boxes"] = format.encode_boxes(sample.stored_boxes())
    return parts


def _encode_derived(sample: Sample) -> dict[str, bytes]:
    """Encode point labels and derived instances if the packed label cannot reproduce them."""
    source, row, parts = sample.source, sample.row, {}
    ids, derived = source.point_labels(row), source.derived_instances(row)
    if not sample.is_as_stored:
        ids = if_present(lambda: sample.point_labels(keep_hidden=True))
        derived = if_present(lambda: sample.instances(derived=True))
    if ids is not None:
        parts["point_labels"] = format.encode_ids(ids)
    if derived is not None:
        parts["derived_instances"] = format.encode_pixels(derived, _MASK_LEVEL)
    return parts


def _encode_image(values: Array, original: bytes | None, jpeg_quality: int | None) -> bytes:
    """Encode an image as JPEG or losslessly. Keep the original file if it is much smaller."""
    if jpeg_quality:
        return images.encode_jpeg(values, jpeg_quality)
    packed = format.encode_pixels(values)
    return original if original and len(packed) > _MAX_GROWTH * len(original) else packed


class Shard:
    """An HDF5 file of a pack that is open for writing."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def add(self, key: str, parts: Mapping[str, bytes]) -> None:
        """Store the encoded parts of one frame, each with its checksum."""
        for part, content in parts.items():
            data = np.frombuffer(content, np.uint8)
            name = format.entry_name(key, part)
            entry = self._file.create_dataset(name, data=data, track_times=False)
            entry.attrs[format.CHECKSUM] = np.uint32(isal_zlib.crc32(content))


@contextmanager
def new_shard(path: Path) -> Iterator[Shard]:
    """Create a shard file, and close it when the `with` block ends."""
    import h5py

    # Through a Python stream, a full disk is an ordinary OSError. The file format of HDF5 1.8
    # adds checksums to the names and offsets of the parts.
    with path.open("w+b") as stream, h5py.File(stream, "w", libver=("v108", "v108")) as file:
        file.attrs["format"], file.attrs["version"] = format.FORMAT, format.VERSION
        yield Shard(file)


class FrameFacts(msgspec.Struct, array_like=True):
    """The values from a frame's files that the table of contents needs."""

    timestamp_us: int | None
    size: tuple[int, int] | None
    modalities: tuple[str, ...] | None = None
    """The modalities that were packed. The source may have lost some of them since."""

    @classmethod
    def of(cls, sample: Sample) -> Self:
        """Read the time, size and modalities of a sample."""
        return cls(sample.timestamp_us, if_present(lambda: sample.size), sample.modalities)


class ContentsBuilder:
    """A builder of `pack.json`, given the dataset and the name of each scene's bus file."""

    def __init__(self, dataset: Dataset, buses: Mapping[str, str]) -> None:
        self._dataset, self._buses = dataset, dict(buses)
        self._cameras: dict[Camera, int] = {}
        self._frames: dict[int, format.FrameEntry] = {}

    def add(self, sample: Sample, shard: str, facts: FrameFacts) -> None:
        """List a frame that was written into the shard with this file name."""
        camera = if_present(lambda: sample.camera)
        has = {*(facts.modalities or sample.modalities)} - {"bus"}
        has |= {"bus"} if sample.scene in self._buses else set()
        self._frames[sample.row] = format.FrameEntry(
            sample.source.catalog.ids[sample.row].item(),
            shard,
            modality_bits(has),
            facts.timestamp_us,
            facts.size,
            self._cameras.setdefault(camera, len(self._cameras)) if camera else None,
        )

    def build(self, failed: Iterable[str]) -> bytes:
        """Return the content of `pack.json`, which also names what `failed` to be packed."""
        dataset = self._dataset
        groups: dict[Group, list[format.FrameEntry]] = defaultdict(list)
        for row in sorted(self._frames):
            groups[dataset.source.catalog.group(row)].append(self._frames[row])
        table = format.Contents(
            format.FORMAT,
            format.VERSION,
            if_present(lambda: _label_entry(dataset)),
            if_present(lambda: format.RigEntry.of(dataset.rig)),
            [format.CameraEntry.of(camera) for camera in self._cameras],
            list(dataset.drives),
            self._buses,
            {scene: dataset.source.origin_us(scene) for scene in dataset.scenes},
            list(failed),
            [format.GroupEntry(g.scene, g.camera, g.split, rows) for g, rows in groups.items()],
        )
        table.crc32 = table.checksum()
        return msgspec.json.encode(table)


def _label_entry(dataset: Dataset) -> format.LabelEntry:
    stored, shown = map(format.TaxonomyEntry.of, (dataset.stored_taxonomy, dataset.taxonomy))
    return format.LabelEntry(stored, shown, list(dataset.view.lookup))
