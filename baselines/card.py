"""The model card that a checkpoint stores: its recipe, classes, input geometry and training frames.

The card scales other frames as in training, and keeps training frames out of a score. It
recognises its data by the pixels of a few frames, wherever and however that data is stored.
This module needs no torch.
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
from baselines.selection import BlockSplit, in_other_splits
from devkit.arrays import Array
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.core.view import Resize
from devkit.errors import Error, MissingError, RequestError, if_present
from devkit.formats.images import Size, as_8_bits
from devkit.lru import LruCache
from devkit.reporting import warn

FORMAT_VERSION = 2
PROBED_FRAMES = 16
"""The number of training frames in a card's fingerprint."""
_CELLS = 4, 4
_COLOR_TOLERANCE = 6  # out of 255; JPEG changes the mean colour of a cell by much less
_rename_searches = WeakKeyDictionary[Hashable, LruCache[Hashable, tuple[str, str] | None]]()


class InputGeometry(msgspec.Struct, frozen=True):
    """The size, scale and undistortion of the images that a network was trained on."""

    stored_size: Size
    """The width and height of the first training frame, before any crop or resize."""
    size: Size
    """The width and height of that frame as it was trained on."""
    scale: tuple[float, float]
    """The number of training pixels for each stored pixel, horizontally and vertically."""
    undistorted: bool
    """Whether the images were undistorted, either by the view or in their files."""
    steps: tuple[dict[str, int], ...] = ()
    """The view's crops (left, top, width, height) and resizes (width, height), in order."""
    mixed_sizes: bool = False
    """Whether the training frames have different stored sizes."""

    @classmethod
    def of(cls, first: Sample, *others: Sample) -> Self:
        """Describe the geometry of some training frames. The first one gives the sizes."""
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
        """Return the size at which objects are as large as in training, unless the view resizes."""
        self._refuse_raw(sample)
        if any(isinstance(step, Resize) for step in sample.view.steps):
            return sample.size
        width, height = np.multiply(sample.size, self._scale_of(sample)).round().clip(min=1)
        return int(width), int(height)

    def match_undistortion(self, dataset: Dataset) -> Dataset:
        """Undistort the dataset if the network was trained on undistorted frames."""
        differs = any(map(self._needs_undistortion, _one_of_each_camera(dataset)))
        return dataset.undistorted() if differs else dataset

    def require_undistortion(self, dataset: Dataset) -> None:
        """Raise `RequestError` if the frames are raw, but the training frames were undistorted."""
        for sample in _one_of_each_camera(dataset):
            self._refuse_raw(sample)

    def _scale_of(self, sample: Sample) -> tuple[float, float]:
        width, height = stored = sample.stored_size
        if self.steps and "left" not in self.steps[0]:  # training resized every frame to one size
            across, down = np.multiply(self.scale, self.stored_size)
            return across / width, down / height
        if stored == self.stored_size or self.mixed_sizes or sample.view.steps:
            return self.scale
        same_shape = math.isclose(width / height, self.size[0] / self.size[1], rel_tol=0.01)
        return (self.size[0] / width, self.size[1] / height) if same_shape else self.scale

    def _needs_undistortion(self, sample: Sample) -> bool:
        """Tell whether a frame is raw, unlike in training. Many image folders state no lens."""
        if not self.undistorted or _is_undistorted(sample):
            return False
        return sample.scene is not None or if_present(lambda: sample.camera) is not None

    def _refuse_raw(self, sample: Sample) -> None:
        if self._needs_undistortion(sample):
            raise RequestError(
                f"The checkpoint was trained on undistorted frames, but {sample.key} is raw. "
                "Pass --undistort, or in Python use .undistorted()."
            )


def _is_undistorted(sample: Sample) -> bool:
    return sample.view.undistort or if_present(lambda: sample.camera.model) == "pinhole"


def _one_of_each_camera(dataset: Dataset) -> Dataset:
    return dataset[[places[0] for places in dataset.groups().values()]]


class Probe(msgspec.Struct, frozen=True):
    """A summary of one training frame's stored pixels, by which the frame is recognised later."""

    key: str
    size: Size
    colors: bytes
    """The mean RGB values of a 4x4 grid of cells. Lossy packing hardly changes them."""
    checksum: int
    """The CRC-32 of the exact pixels of every modality that training reads."""
    image_checksum: int | None = None
    """The CRC-32 of the image alone, to find it under another key, if the run made its split."""

    @classmethod
    def of(cls, sample: Sample, needs: Sequence[str], traceable: bool = False) -> Self:
        """Summarise the modalities `needs` of a frame. `traceable` adds the `image_checksum`."""
        image = sample.as_stored().image()
        others = [getattr(sample, need)() for need in needs if need != "image"]
        checksum = zlib.crc32(b"".join(pixels.tobytes() for pixels in (image, *others)))
        size, colors = sample.stored_size, _cell_colors(image).tobytes()
        image_checksum = zlib.crc32(image.tobytes()) if traceable else None
        return cls(sample.key, size, colors, checksum, image_checksum)

    def differs_from(self, sample: Sample) -> bool:
        """Tell whether the sample certainly shows another image than the probed frame."""
        if sample.stored_size != self.size:  # it may be a crop of the same image
            return False
        colors = _cell_colors(sample.as_stored().image()).ravel().astype(int)
        return bool(np.abs(colors - list(self.colors)).max() > _COLOR_TOLERANCE)


def _is_other_data(probes: Sequence[Probe], dataset: Dataset) -> bool:
    """Tell whether the probes' keys certainly name other images in the dataset's source."""
    whole, differing = dataset.whole(), False
    for probe in probes:
        with suppress(Error):  # an absent or damaged frame is not evidence
            if not probe.differs_from(whole[probe.key]):
                return False
            differing = True
    return differing


def _matching_probe(probes: Sequence[Probe], sample: Sample) -> Probe | None:
    """Return the probe that has exactly this frame's image, if there is one."""
    with suppress(Error):  # a damaged frame matches no probe
        size = sample.stored_size
        if candidates := {probe.image_checksum: probe for probe in probes if probe.size == size}:
            return candidates.get(zlib.crc32(sample.as_stored().image().tobytes()))
    return None


def _cell_colors(image: Array) -> Array:
    return cv2.resize(as_8_bits(image), _CELLS, interpolation=cv2.INTER_AREA)


class Card(msgspec.Struct, frozen=True, kw_only=True):
    """A network's recipe, classes and input geometry, and the frames that it was trained on."""

    format_version: int = FORMAT_VERSION
    """The version of the checkpoint's format."""
    recipe: Recipe
    """The settings of the training run."""
    taxonomy: Taxonomy
    """The classes that the network predicts."""
    geometry: InputGeometry
    """The size, scale and undistortion of the training images."""
    split: str
    """The name of the split that the network was trained on."""
    step: int = 0
    """The number of training steps that these weights have had."""
    validation_miou: float | None = None
    """The validation mIoU of these weights in percent, or None if they were not validated."""
    frames: tuple[str, ...]
    """The keys of the training frames."""
    fingerprint: tuple[Probe, ...] = ()
    """Summaries of up to 16 training frames, by which the training data is recognised."""
    block_split: BlockSplit | None = None
    """The split that training made, or None if it made none."""
    init: "Card | None" = None
    """The card of the run that this one was fine-tuned from, whose frames it has also seen."""

    def __post_init__(self) -> None:
        if self.format_version == 1:  # its runs did not vary the NIR gain
            recipe = msgspec.structs.replace(self.recipe, nir_gain_range=(1.0, 1.0))
            msgspec.structs.force_setattr(self, "recipe", recipe)

    @property
    def needs(self) -> tuple[str, ...]:
        """The modalities that the network reads."""
        return ("image", "nir") if self.recipe.nir else ("image",)

    def matched(self, dataset: Dataset, *, allow_other_classes: bool = False) -> Dataset:
        """Give a dataset the undistortion and the classes that the network was trained with.

        Args:
            dataset: The frames to score. Classes that were chosen with `relabeled` are kept.
            allow_other_classes: Accept other classes than the network's, if some names are equal.

        Returns:
            The same frames in the matching view.

        Raises:
            RequestError: The classes differ, and cannot be merged into the network's.
            MissingError: The data shares no class name with the network.
        """
        dataset = self.geometry.match_undistortion(dataset)
        if dataset.taxonomy.names == self.taxonomy.names:
            return dataset
        if self.taxonomy.mapping and not dataset.view.chosen:
            with suppress(RequestError):
                return dataset.relabeled(self.taxonomy)
        if not allow_other_classes:
            raise RequestError(
                f"The checkpoint has the classes {_class_list(self.taxonomy)}, but the data has "
                f"{_class_list(dataset.taxonomy)}. Map the data's classes with --taxonomy, "
                "or match them by name with --allow-other-classes."
            )
        if not set(dataset.taxonomy.names) & set(self.taxonomy.names):
            raise MissingError(f"The data has none of the classes {_class_list(self.taxonomy)}.")
        return dataset

    def split_for(self, dataset: Dataset) -> BlockSplit | None:
        """Find the split that training made for this data.

        Args:
            dataset: The frames to divide.

        Returns:
            `block_split` if its keys still name the same frames in this data, and otherwise None.
        """
        split = self.block_split
        if split is None or not split.covers(dataset.whole()):
            return None
        changed = _is_other_data(self.fingerprint, dataset) or self._renamed_frame(dataset)
        return None if changed else split

    def seen(self, dataset: Dataset) -> list[str]:
        """List the frames that are not held out from the network's training.

        Args:
            dataset: The frames to look through.

        Returns:
            The keys of the training frames, and of other frames of their scenes. If training frames
            were renamed, any frame may be one of them, so all keys are returned. A fine-tuned
            network has also seen the frames of the run that it started from.
        """
        seen = {*self._seen_in_this_run(dataset), *(self.init.seen(dataset) if self.init else ())}
        keys = dataset.keys()
        return [key for key in keys if key in seen]

    def _seen_in_this_run(self, dataset: Dataset) -> list[str]:
        trained, keys = set(self.frames), dataset.keys()
        if self._renamed_frame(dataset):
            return keys
        if not dataset.scenes:
            seen = [key for key in keys if key in trained]
            return [] if seen and _is_other_data(self.fingerprint, dataset) else seen
        scenes = {key.partition("/")[0] for key in trained}.intersection(dataset.scenes)
        # A split scheme may divide a scene on purpose, as the scheme of A2D2's authors does.
        return [
            key
            for key, apart in zip(keys, in_other_splits(dataset, self.split), strict=True)
            if key in trained or (key.partition("/")[0] in scenes and not apart)
        ]

    def require_unseen(self, dataset: Dataset) -> None:
        """Check that all frames are held out from the network's training.

        Args:
            dataset: The frames to score.

        Raises:
            RequestError: `seen` lists some of the frames.
        """
        if renamed := self._renamed_frame(dataset):
            raise RequestError(
                f"The checkpoint was trained on {renamed[0]}, which is now {renamed[1]}. Since "
                "frames were renamed, any of them may be a training frame. Restore their names, "
                "train again, or pass --allow-training-frames."
            )
        if self.init:
            self.init.require_unseen(dataset)
        if seen := self._seen_in_this_run(dataset):
            what = "" if set(seen) <= set(self.frames) else "the scenes of "
            raise RequestError(
                f"The checkpoint was trained on {what}{len(seen):,} of these {len(dataset):,} "
                f"frames, such as {seen[0]}, so the score would be too high. Choose another "
                "--split, or pass --allow-training-frames."
            )
        if self.block_split and (same_keys := set(self.frames).intersection(dataset.keys())):
            warn(
                f"{min(same_keys)} has the key of a training frame but another image, so this "
                "counts as other data, and the run's split is not used."
            )

    def _renamed_frame(self, dataset: Dataset) -> tuple[str, str] | None:
        """Find the old and new key of a probed training frame that would pass as held out."""
        # Only a split that the run recorded is lost when files are renumbered or moved.
        if dataset.scenes:
            return None
        searches = _rename_searches.setdefault(dataset.identity, LruCache())
        return searches.get((self.fingerprint, self.frames), lambda: self._search(dataset.whole()))

    def _search(self, whole: Dataset) -> tuple[str, str] | None:
        """Look for the probed images that are not under their own keys among the other frames."""
        exact = [probe for probe in self.fingerprint if probe.image_checksum is not None]
        lost = [p for p in exact if not (p.key in whole and _matching_probe([p], whole[p.key]))]
        if not lost:
            return None
        still_refused = () if _is_other_data(self.fingerprint, whole) else set(self.frames)
        found = ((_matching_probe(lost, s), s.key) for s in whole if s.key not in still_refused)
        return next(((probe.key, key) for probe, key in found if probe), None)


def _class_list(taxonomy: Taxonomy) -> str:
    more = f", ... {len(taxonomy)} in all" if len(taxonomy) > 12 else ""
    return f"{taxonomy.name} ({', '.join(taxonomy.names[:12])}{more})"
