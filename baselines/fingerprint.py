"""Recognise a data set by a few of its frames, wherever and however it is stored."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import cv2
import msgspec
import numpy as np

from devkit.arrays import Array
from devkit.dataset import Dataset
from devkit.errors import Error
from devkit.images import Size, as_8_bits
from devkit.sample import Sample
from devkit.view import View

PROBED_FRAMES = 16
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
        size, colors = sample.source.size(sample.row), _colors(image).tobytes()
        image_checksum = zlib.crc32(image.tobytes()) if traceable else None
        return cls(sample.key, size, colors, checksum, image_checksum)

    def differs_from(self, sample: Sample) -> bool:
        """A picture of another size may be a crop of this one, so it is not known to differ."""
        if sample.source.size(sample.row) != self.size:
            return False
        colors = _colors(_stored_image(sample)).ravel().astype(int)
        return bool(np.abs(colors - list(self.colors)).max() > _TOLERANCE)


def is_other_data(probes: Sequence[Probe], dataset: Dataset) -> bool:
    """Whether the probes' keys certainly name other pictures in this dataset's source."""
    whole, differing = Dataset.whole(dataset.source), False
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
    whole = Dataset.whole(dataset.source)

    def search() -> tuple[str, str] | None:
        exact = [probe for probe in probes if probe.image_checksum is not None]
        if not (lost := [p for p in exact if not (p.key in whole and _shown([p], whole[p.key]))]):
            return None
        still_refused = () if is_other_data(probes, whole) else set(trained)
        found = ((_shown(lost, s), s.key) for s in whole if s.key not in still_refused)
        return next(((probe.key, key) for probe, key in found if probe), None)

    return dataset.source.remember((tuple(probes), tuple(trained)), search)


def _shown(probes: Sequence[Probe], sample: Sample) -> Probe | None:
    """The probe with exactly this frame's picture."""
    with suppress(Error):  # a damaged frame says nothing
        size = sample.source.size(sample.row)
        if candidates := {probe.image_checksum: probe for probe in probes if probe.size == size}:
            return candidates.get(zlib.crc32(_stored_image(sample).tobytes()))
    return None


def _stored_image(sample: Sample) -> Array:
    return Sample(sample.source, View(), sample.row).image()


def _colors(image: Array) -> Array:
    return cv2.resize(as_8_bits(image), _CELLS, interpolation=cv2.INTER_AREA)
