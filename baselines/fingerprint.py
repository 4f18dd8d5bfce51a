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

    @classmethod
    def of(cls, sample: Sample, needs: Sequence[str]) -> Self:
        image = _stored_image(sample)
        others = [getattr(sample, need)() for need in needs if need != "image"]
        checksum = zlib.crc32(b"".join(pixels.tobytes() for pixels in (image, *others)))
        return cls(sample.key, sample.source.size(sample.row), _colors(image).tobytes(), checksum)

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


def _stored_image(sample: Sample) -> Array:
    return Sample(sample.source, View(), sample.row).image()


def _colors(image: Array) -> Array:
    return cv2.resize(as_8_bits(image), _CELLS, interpolation=cv2.INTER_AREA)
