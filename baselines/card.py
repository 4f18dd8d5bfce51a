"""What a checkpoint says about itself. Needs no torch.

The pixels that a network was trained on, and how other frames are brought to them.

Recognise a data set by a few of its frames, wherever and however it is stored.
"""

import math
import zlib
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Self
from weakref import WeakKeyDictionary

import cv2
import msgspec
import numpy as np

from baselines.recipes import Recipe
from baselines.selection import BlockSplit, held_out
from devkit.arrays import Array
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.core.view import Resize
from devkit.errors import Error, MissingError, RequestError, if_present
from devkit.formats.images import Size, as_8_bits
from devkit.lru import LruCache
from devkit.reporting import warn


class InputGeometry(msgspec.Struct, frozen=True):
    """Sizes and scale are the first training frame's."""

    stored_size: Size
    size: Size
    scale: tuple[float, float]
    """Training pixels for each stored pixel, across and down."""
    undistorted: bool
    """By the view, or as stored."""
    steps: tuple[dict[str, int], ...] = ()
    """The view's crops (left, top, width, height) and resizes (width, height), in order."""
    mixed_sizes: bool = False

    @classmethod
    def of(cls, first: Sample, *others: Sample) -> Self:
        stored = first.stored_size
        window = first.view.window(*stored)
        return cls(
            stored,
            first.size,
            scale=(float(1 / window.step_u), float(1 / window.step_v)),
            undistorted=all(map(_is_undistorted, (first, *others))),
            steps=tuple(step._asdict() for step in first.view.steps),
            mixed_sizes=any(other.stored_size != stored for other in others),
        )

    def input_size(self, sample: Sample) -> Size:
        """The size at which things look as large as in training, unless the view chose one."""
        self._require_lens_of(sample)
        if any(isinstance(step, Resize) for step in sample.view.steps):
            return sample.size
        width, height = np.multiply(sample.size, self._scale_of(sample)).round().clip(min=1)
        return int(width), int(height)

    def with_lens(self, dataset: Dataset) -> Dataset:
        """Undistorted, if the training frames were."""
        differs = any(map(self._other_lens, _one_of_each_camera(dataset)))
        return dataset.undistorted() if differs else dataset

    def require_lens(self, dataset: Dataset) -> None:
        for sample in _one_of_each_camera(dataset):
            self._require_lens_of(sample)

    def _scale_of(self, sample: Sample) -> tuple[float, float]:
        width, height = stored = sample.stored_size
        if self.steps and "left" not in self.steps[0]:  # every frame was brought to one size
            across, down = np.multiply(self.scale, self.stored_size)
            return across / width, down / height
        if stored == self.stored_size or self.mixed_sizes or sample.view.steps:
            return self.scale
        same_shape = math.isclose(width / height, self.size[0] / self.size[1], rel_tol=0.01)
        return (self.size[0] / width, self.size[1] / height) if same_shape else self.scale

    def _other_lens(self, sample: Sample) -> bool:
        """Image folders have no lens that we know of."""
        return self.undistorted and sample.scene is not None and not _is_undistorted(sample)

    def _require_lens_of(self, sample: Sample) -> None:
        if self._other_lens(sample):
            raise RequestError(
                f"The checkpoint was trained on undistorted frames, but {sample.key} is raw. "
                "Pass --undistort, or in Python use .undistorted()."
            )


def _is_undistorted(sample: Sample) -> bool:
    return sample.view.undistort or if_present(lambda: sample.camera.model) == "pinhole"


def _one_of_each_camera(dataset: Dataset) -> Dataset:
    return dataset[[places[0] for places in dataset.groups().values()]]


PROBED_FRAMES = 16
_searches = WeakKeyDictionary[Hashable, LruCache[Hashable, tuple[str, str] | None]]()
_CELLS = 4, 4
_TOLERANCE = 6  # of 255 in a cell's mean colour, which JPEG moves by much less


class Probe(msgspec.Struct, frozen=True):
    """One frame, as stored."""

    key: str
    size: Size
    colors: bytes
    """The mean RGB of 4x4 cells, which survives lossy packing."""
    checksum: int
    """Of the exact pixels of everything that training reads."""
    image_checksum: int | None = None
    """Of the image alone, to find it under another key. Only a run with its own split has it."""

    @classmethod
    def of(cls, sample: Sample, needs: Sequence[str], traceable: bool = False) -> Self:
        image = _stored_image(sample)
        others = [getattr(sample, need)() for need in needs if need != "image"]
        checksum = zlib.crc32(b"".join(pixels.tobytes() for pixels in (image, *others)))
        size, colors = sample.stored_size, _colors(image).tobytes()
        image_checksum = zlib.crc32(image.tobytes()) if traceable else None
        return cls(sample.key, size, colors, checksum, image_checksum)

    def differs_from(self, sample: Sample) -> bool:
        """A picture of another size may be a crop of this one, so it is not known to differ."""
        if sample.stored_size != self.size:
            return False
        colors = _colors(_stored_image(sample)).ravel().astype(int)
        return bool(np.abs(colors - list(self.colors)).max() > _TOLERANCE)


def is_other_data(probes: Sequence[Probe], dataset: Dataset) -> bool:
    """Whether the probes' keys certainly name other pictures in this dataset's source."""
    whole, differing = dataset.whole(), False
    for probe in probes:
        with suppress(Error):  # an absent or damaged frame says nothing
            if not probe.differs_from(whole[probe.key]):
                return False
            differing = True
    return differing


def renamed_frame(
    probes: Sequence[Probe], trained: Sequence[str], dataset: Dataset
) -> tuple[str, str] | None:
    """The old and the new key of a probed frame that would now pass for one that is held out.

    Other frames of the source are read only if a probed picture is no longer under its own key.
    """
    whole = dataset.whole()

    def search() -> tuple[str, str] | None:
        exact = [probe for probe in probes if probe.image_checksum is not None]
        if not (lost := [p for p in exact if not (p.key in whole and _shown([p], whole[p.key]))]):
            return None
        still_refused = () if is_other_data(probes, whole) else set(trained)
        found = ((_shown(lost, s), s.key) for s in whole if s.key not in still_refused)
        return next(((probe.key, key) for probe, key in found if probe), None)

    searches = _searches.setdefault(dataset.identity, LruCache())
    return searches.get((tuple(probes), tuple(trained)), search)


def _shown(probes: Sequence[Probe], sample: Sample) -> Probe | None:
    """The probe with exactly this frame's picture."""
    with suppress(Error):  # a damaged frame says nothing
        size = sample.stored_size
        if candidates := {probe.image_checksum: probe for probe in probes if probe.size == size}:
            return candidates.get(zlib.crc32(_stored_image(sample).tobytes()))
    return None


def _stored_image(sample: Sample) -> Array:
    return sample.as_stored().image()


def _colors(image: Array) -> Array:
    return cv2.resize(as_8_bits(image), _CELLS, interpolation=cv2.INTER_AREA)


FORMAT_VERSION = 1


class Card(msgspec.Struct, frozen=True, kw_only=True):
    """A network's recipe, classes and geometry, and the frames that it has seen."""

    format_version: int = FORMAT_VERSION
    recipe: Recipe
    taxonomy: Taxonomy
    geometry: InputGeometry
    split: str
    step: int = 0
    """How many of the recipe's steps lie behind these weights."""
    validation_miou: float | None = None
    frames: tuple[str, ...]
    """The keys of the training frames."""
    fingerprint: tuple[Probe, ...] = ()
    block_split: BlockSplit | None = None
    """The split that training made, if the data had none."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The modalities that the network reads."""
        return ("image", "nir") if self.recipe.nir else ("image",)

    def matched(self, dataset: Dataset, *, allow_other_classes: bool = False) -> Dataset:
        """`dataset` with the lens and, if none were chosen, the classes of training."""
        dataset = self.geometry.with_lens(dataset)
        if dataset.taxonomy.names == self.taxonomy.names:
            return dataset
        if self.taxonomy.mapping and not dataset.view.chosen:
            try:
                return dataset.relabeled(self.taxonomy)
            except RequestError:
                pass
        if not allow_other_classes:
            raise RequestError(
                f"The checkpoint has the classes {_described(self.taxonomy)}, but the data has "
                f"{_described(dataset.taxonomy)}. Map the data's with --taxonomy, or match "
                "them by name with --allow-other-classes."
            )
        if not set(dataset.taxonomy.names) & set(self.taxonomy.names):
            raise MissingError(f"The data has none of the classes {_described(self.taxonomy)}.")
        return dataset

    def split_for(self, dataset: Dataset) -> BlockSplit | None:
        """The split that training made, if its keys still name the same frames in this data."""
        split = self.block_split
        if split is None or not split.covers(dataset.whole()):
            return None
        return None if is_other_data(self.fingerprint, dataset) or self._renamed(dataset) else split

    def seen(self, dataset: Dataset) -> list[str]:
        """The keys of training frames in `dataset`, and of other frames of their A2D2 scenes.

        If training frames were renamed, any frame may be one of them.
        """
        trained, keys = set(self.frames), dataset.keys()
        if self._renamed(dataset):
            return keys
        if not dataset.scenes:
            seen = [key for key in keys if key in trained]
            return [] if seen and is_other_data(self.fingerprint, dataset) else seen
        scenes = {key.partition("/")[0] for key in trained}.intersection(dataset.scenes)
        # A scheme may cut a scene in two on purpose, as that of A2D2's authors does.
        return [
            key
            for key, apart in zip(keys, held_out(dataset, self.split), strict=True)
            if key in trained or (key.partition("/")[0] in scenes and not apart)
        ]

    def require_unseen(self, dataset: Dataset) -> None:
        if renamed := self._renamed(dataset):
            raise RequestError(
                f"The checkpoint was trained on {renamed[0]}, which is now {renamed[1]}. Since "
                "frames were renamed, any of them may be a training frame. Restore their names, "
                "train anew, or pass --allow-training-frames."
            )
        if seen := self.seen(dataset):
            what = "" if set(seen) <= set(self.frames) else "the scenes of "
            raise RequestError(
                f"The checkpoint was trained on {what}{len(seen):,} of these {len(dataset):,} "
                f"frames, such as {seen[0]}, so the score would flatter it. Choose another "
                "--split, or pass --allow-training-frames."
            )
        if self.block_split and (namesakes := set(self.frames).intersection(dataset.keys())):
            warn(
                f"{min(namesakes)} has the key of a training frame but another picture, so this "
                "counts as other data, and the run's split is not used."
            )

    def _renamed(self, dataset: Dataset) -> tuple[str, str] | None:
        """A split that only the run records is lost when files are renumbered or moved."""
        return None if dataset.scenes else renamed_frame(self.fingerprint, self.frames, dataset)


def _described(taxonomy: Taxonomy) -> str:
    more = f", ... {len(taxonomy)} in all" if len(taxonomy) > 12 else ""
    return f"{taxonomy.name} ({', '.join(taxonomy.names[:12])}{more})"
