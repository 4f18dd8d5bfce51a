"""The choice among several files that have the same name.

Audi's roots repeat each other's files, and users keep edited copies and predictions beside the
data. The location of a copy decides where possible (docs/a2d2.md lists the rules). Opening compares
a limited sample, to report copies that differ. Reading compares only copies of equal priority.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from devkit.arrays import Array
from devkit.errors import DataError, reading
from devkit.formats import images
from devkit.storage import File, Store
from devkit.storage.accounting import Unread
from devkit.storage.store import join_name
from devkit.storage.tar import Tar

_IN_ROOT, _IN_SCENE, _ELSEWHERE = range(3)
# A root may lie in one of Audi's tars, or in a folder that is named after one.
_TOP_AND_ROOT = re.compile(
    r"(.*?/)((?:camera_lidar(?:_semantic(?:_bboxes|_instance|_bus)?|-\d{14}_\w+)?(?:\.tar)?/)*)",
    re.DOTALL,
)
_TAIL_BYTES, _BLOCK_BYTES = 64 << 10, 1 << 20
_MIN_COMPARISONS, _FILES_PER_COMPARISON = 128, 1000
_MAX_MASK_COLORS = 64  # A2D2's labels have 55 colours.
_THUMBNAIL_SIZE, _MAX_JPEG_ERROR = (64, 40), 2.0


class Place(NamedTuple):
    """The location of a copy, as a sort key that puts the preferred copy first."""

    source: int
    """The position of the file's source among the arguments of `ta.open`."""
    level: int
    """Whether it is in a published root, only in a published scene layout, or elsewhere."""
    depth: int
    """The number of folders in `top`."""
    drawbacks: tuple[bool, ...]
    """Whether it is a JPEG, in the root with boxes, in a second-choice folder, and in a tar."""
    top: str
    """The folder that holds the file's root or scene."""

    @classmethod
    def of(cls, file: File, source: int, published: Sequence[str]) -> Self:
        """Rank a file, given the folders (from the scene down) in which Audi puts such files."""
        folder, _, name = str(file).lower().replace("\\", "/").rpartition("/")
        for number, ending in enumerate(published):
            above = folder.removesuffix(ending)
            if above != folder and (match := _TOP_AND_ROOT.fullmatch(above)):
                top, root = match.groups()
                is_jpeg, in_tar = name.endswith((".jpg", ".jpeg")), isinstance(file.store, Tar)
                drawbacks = is_jpeg, "_bboxes" in root, number > 0, in_tar
                return cls(source, _IN_ROOT if root else _IN_SCENE, top.count("/"), drawbacks, top)
        return cls(source, _ELSEWHERE, 0, (), "")

    def outranks(self, other: "Place") -> bool:
        """Decide whether this location is preferred over another, whatever the files contain.

        Returns:
            Whether it sorts first. Two layouts of the same source and level are compared only if
            one lies inside the other.
        """
        comparable = self[:2] != other[:2] or other.top.startswith(self.top)
        return comparable and self[:4] < other[:4]


@dataclass(frozen=True)
class Series:
    """The files of one folder whose names differ only in the frame number, or one bus file."""

    place: Place
    store: Store
    head: str
    suffix: str | None
    """The end of each path after the frame number, or None if `head` is the whole path."""

    def file(self, number: int = 0) -> File:
        """Return the file of a frame number. A bus file needs no number."""
        path = self.head if self.suffix is None else join_name(self.head, number, self.suffix)
        return File(self.store, path)


class Overlap(NamedTuple):
    """The frame numbers that two series share. No other series has priority over `first`."""

    first: Series
    second: Series
    part: str
    numbers: Array

    @property
    def is_tie(self) -> bool:
        """Whether the locations of the two series leave open which one is read."""
        return not self.first.place.outranks(self.second.place)


def best_placed(copies: Sequence[Series]) -> list[Series]:
    """Return the copies whose location is not outranked by that of any other copy."""
    return [copy for copy in copies if not any(c.place.outranks(copy.place) for c in copies)]


def differ(one: File, other: File, *, whole_json: bool = True) -> bool:
    """Compare two files by their sizes and last 64 KiB, where PNG and NPZ keep their checksums.

    Args:
        one: A file.
        other: A file of the same name.
        whole_json: Compare all bytes of JSON files, which have no checksum.

    Returns:
        Whether a difference was found.
    """
    (size, version), (other_size, other_version) = one.state(), other.state()
    if size != other_size:
        return True
    if one.store.is_remote and version and version == other_version:  # The versions are ETags.
        return False
    start = 0 if whole_json and one.name.lower().endswith(".json") else max(size - _TAIL_BYTES, 0)
    blocks = zip(_blocks(one, start, size), _blocks(other, start, size), strict=True)
    return any(mine != theirs for mine, theirs in blocks)


def choose(files: Sequence[File], part: str) -> File:
    """Choose by content among copies whose locations have equal priority.

    Args:
        files: The copies.
        part: What they hold, such as `image` or `bus`.

    Returns:
        The file to read.

    Raises:
        DataError: The copies differ, and their content does not show which is the original.
    """
    if part == "image" and any(differ(files[0], other) for other in files[1:]):
        files = _original_photographs(files)
    for other in files[1:]:
        if differ(files[0], other):
            raise DataError(
                files[0],
                f"differs from {other}, and their locations do not show which is the original. "
                "Remove one, list it in .a2d2ignore, or name the folder of the original first",
            )
    return files[0]


def differing_copies(overlaps: Sequence[Overlap], file_count: int) -> Iterator[tuple[int, Unread]]:
    """Compare a sample of the repeated files, and describe those that differ.

    Yields:
        The position of the source that holds the example file, and the description.
    """
    found: dict[bool, list[tuple[Overlap, int, list[int]]]] = {False: [], True: []}
    budget = _MIN_COMPARISONS + file_count // _FILES_PER_COMPARISON
    for done, overlap in enumerate(sorted(overlaps, key=lambda each: len(each.numbers))):
        is_remote = overlap.first.store.is_remote or overlap.second.store.is_remote
        share = 1 if is_remote else max(budget // (len(overlaps) - done), 1)
        count = min(share, len(overlap.numbers))
        budget -= count
        sample = overlap.numbers[np.arange(count) * len(overlap.numbers) // count].tolist()
        if different := [number for number in sample if _seems_to_differ(overlap, number)]:
            found[overlap.is_tie].append((overlap, count, different))
    for samples in filter(None, found.values()):
        yield samples[0][0].second.place.source, _describe(samples)


def _seems_to_differ(overlap: Overlap, number: int) -> bool:
    with suppress(DataError):  # An unreadable file is reported when its frame is read.
        return differ(overlap.first.file(number), overlap.second.file(number), whole_json=False)
    return False


def _describe(samples: list[tuple[Overlap, int, list[int]]]) -> Unread:
    """Summarise overlaps, each given with its count of compared frames and those that differ."""
    total, compared, different = np.sum([(len(o.numbers), n, len(d)) for o, n, d in samples], 0)
    count, extent = different, ""
    if compared < total:
        count, extent = total, f" in {different:,} of {compared:,} compared"
    overlap, _, (number, *_) = samples[0]
    files = [overlap.first.file(number), overlap.second.file(number)]
    try:
        if overlap.is_tie and choose(files, overlap.part) != files[0]:
            files.reverse()
        remedy = f"{files[0]} is read instead. To read a copy, name its folder first."
    except DataError:
        remedy = f"Reading it fails, since {files[0]} could also be the original. Remove one."
    other = "another file of the same priority" if overlap.is_tie else "another file"
    reason = f"with the name of {other} but different content{extent}"
    return Unread(int(count), str(files[1]), reason, remedy)


def _blocks(file: File, start: int, stop: int) -> Iterator[bytes]:
    with reading(file), file.store.open(file.path) as stream:
        stream.seek(start)
        for position in range(start, stop, _BLOCK_BYTES):
            yield stream.read(min(_BLOCK_BYTES, stop - position))


def _original_photographs(files: Sequence[File]) -> Sequence[File]:
    """Leave out masks that are named after their images, and JPEGs that were made from a PNG."""
    pixels = {file: images.as_rgb(images.as_8_bits(images.read(file))) for file in files}
    photographs = [file for file, image in pixels.items() if not _is_mask(image)] or files
    pngs = [file for file in photographs if file.name.lower().endswith(".png")]
    return [
        file
        for file in photographs
        if file in pngs or not any(_is_jpeg_of(pixels[file], pixels[png]) for png in pngs)
    ]


def _is_mask(image: Array) -> bool:
    colors = image[::4, ::4].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    return len(np.unique(colors)) <= _MAX_MASK_COLORS


def _is_jpeg_of(jpeg: Array, png: Array) -> bool:
    """Return whether a JPEG shows the same image as a PNG, at the same or a smaller size."""
    one, other = (cv2.resize(p, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for p in (jpeg, png))
    return jpeg.size <= png.size and bool(cv2.absdiff(one, other).mean() <= _MAX_JPEG_ERROR)
