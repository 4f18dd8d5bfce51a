"""A folder of predicted masks, written by `a2d2 predict` or by any other tool."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from baselines.selection import BlockSplit
from devkit.arrays import UInt8s
from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.core.taxonomy import Taxonomy
from devkit.datasets.image_folder.classes import Legend
from devkit.datasets.image_folder.labels import Palettes, read_label
from devkit.errors import (
    MAX_SETTINGS_BYTES,
    MAX_SPLIT_BYTES,
    DataError,
    MissingError,
    RequestError,
    UnknownClassError,
    reading,
)
from devkit.formats.text import parse_json
from devkit.reporting import warn
from devkit.storage import File
from devkit.storage.accounting import Unread, is_not_data
from devkit.storage.folder import Folder, file_at, names_a_file

MASKS_FOLDER, CLASSES_FILE, SPLIT_FILE = "masks", "classes.json", "split.json"
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
T = TypeVar("T")


class MaskFolder:
    """A folder of PNG masks, with the classes and the split that `predict` recorded in it."""

    def __init__(self, folder: str | Path) -> None:
        self.root = Path(folder).expanduser().absolute()
        if not self.root.is_dir():
            raise RequestError(f"{self.root} is not a folder.")
        inner = self.root / MASKS_FOLDER
        self._folder = Folder(inner if inner.is_dir() else self.root)
        self._classes = self._read_json(CLASSES_FILE, tuple[str, ...], MAX_SETTINGS_BYTES)
        self.block_split = self._read_json(SPLIT_FILE, BlockSplit, MAX_SPLIT_BYTES)

    def reader(self, frames: Dataset) -> Callable[[Sample], UInt8s]:
        """Find exactly one mask for each frame. Leaving a frame out could raise the score.

        Returns:
            A function that reads the mask of one of these frames as (H, W) class ids.

        Raises:
            RequestError: The folder lists other classes than the frames have.
            MissingError: A frame has no mask, or several.
        """
        taxonomy = frames.taxonomy
        if self._classes not in (None, taxonomy.names):
            raise RequestError(
                f"{self._folder.root / CLASSES_FILE} lists other classes than the data's "
                f"{taxonomy.name}. Choose the same classes with --taxonomy."
            )
        files = _MaskIndex(self._folder).matched(frames)
        binary = None if self._classes else _binary_legend(files.values(), taxonomy)
        legend = binary or Legend.of(taxonomy, ignore=[])
        return partial(_read_mask, files, legend, Palettes(taxonomy))

    def _read_json(self, name: str, kind: type[T], most_bytes: int) -> T | None:
        if not names_a_file(file := self._folder.root / name):
            return None
        with reading(file, f"the {name} of `a2d2 predict`"):
            return parse_json(file_at(file).read(most_bytes), kind)


def _read_mask(
    files: dict[str, File], legend: Legend, palettes: Palettes, sample: Sample
) -> UInt8s:
    """Read a frame's mask as (H, W) class ids."""
    file, names = files[sample.key], sample.taxonomy.names
    try:
        ids = read_label(file, legend)
    except UnknownClassError as error:
        raise DataError(file, f"{error.cause}. Does --taxonomy name the tool's classes?") from None
    if ids.shape[::-1] != sample.size:
        sizes = ["x".join(map(str, size)) for size in (ids.shape[::-1], sample.size)]
        raise DataError(file, f"is {sizes[0]}, but the label is {sizes[1]}. Resize one (--size)")
    # A quantiser or a PNG optimiser may have renumbered the palette indices.
    colors = palettes.add(file, ids)
    black_second = len(names) == len(colors) == 2 and colors[1] == _BLACK != colors[0]
    if black_second and not _is_bright_first(sample.taxonomy):
        cause = f"has black at index 1, which may mean {names[0]} or {names[1]}"
        raise DataError(file, f"{cause}. Save the masks as grey class ids")
    return ids


def _binary_legend(files: Iterable[File], taxonomy: Taxonomy) -> Legend | None:
    """Return the legend of two classes stored as 0 and 255, if the masks are stored that way."""
    if len(taxonomy) != 2:
        return None
    dark, bright = taxonomy.names[::-1] if _is_bright_first(taxonomy) else taxonomy.names
    legend = Legend.of({name: 255 * (name == bright) for name in taxonomy.names}, ignore=[])
    try:
        with_255 = sum(taxonomy.index(bright) in read_label(file, legend) for file in files)
    except UnknownClassError:
        return None
    if with_255:
        warn(f"The masks hold only 0 and 255. They are read as {dark} and {bright}.")
    return legend if with_255 else None


def _is_bright_first(taxonomy: Taxonomy) -> bool:
    """Tell whether the colours of two classes show that the second is the black background."""
    return taxonomy.colors[0] == _WHITE or taxonomy.colors[1] == _BLACK


class _MaskIndex:
    """An index that finds a PNG file by any trailing part of its path, without the suffix."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        paths = (parent + name for parent, names in folder.walk() for name in names)
        metadata = CLASSES_FILE, SPLIT_FILE
        self._paths = sorted(path for path in paths if not (path in metadata or is_not_data(path)))
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for path in (path for path in self._paths if path.lower().endswith(".png")):
            parts = _stem(path).split("/")
            for start in range(len(parts)):
                self._by_name["/".join(parts[start:])].append(path)

    def matched(self, frames: Dataset) -> dict[str, File]:
        """Return the mask file of each frame by key, and warn about files of no frame."""
        last_parts = Counter(map(_last_part, frames))
        found = {s.key: self._masks_of(s, last_parts[_last_part(s)] == 1) for s in frames}
        self._report_unread(frames, found.values())
        for key, paths in found.items():
            if len(paths) != 1:
                cause = f"several masks ({paths[0]}, {paths[1]})" if paths else "no mask"
                raise MissingError(f"{self._folder} has {cause} for {key}. Name it {key}.png.")
        return {key: File(self._folder, paths[0]) for key, paths in found.items()}

    def _masks_of(self, sample: Sample, by_last_part: bool = True) -> list[str]:
        for names in _mask_names(sample):
            if found := [path for name in names for path in self._by_name.get(name, [])]:
                return found
        # In a sub-folder, this short name could belong to another split's or camera's frame.
        last = _last_part(sample)
        return [p for p in self._by_name.get(last, []) if by_last_part and _stem(p) == last]

    def _report_unread(self, frames: Dataset, used: Iterable[list[str]]) -> None:
        """Warn about the files that match no frame, whether selected or not."""
        left = set(self._paths).difference(*used)
        if left:
            whole = frames.whole()
            left.difference_update(*map(self._masks_of, whole[~np.isin(whole.rows, frames.rows)]))
        remedy = f"A mask is one PNG file for each frame, such as {frames[0].key}.png."
        for unread in Unread.of(self._folder, [*left], "matched to no frame", remedy):
            warn(str(unread))


def _mask_names(sample: Sample) -> list[list[str]]:
    """List the names that a frame's mask may have, in groups of falling priority."""
    names = [[sample.key, sample.key.replace("/", "_")]]
    if sample.scene and sample.camera_name:
        scene, camera = sample.scene.replace("_", ""), sample.camera_name.replace("_", "")
        names += [
            [f"{scene}_{kind}_{camera}_{sample.frame_number:09d}"] for kind in ("label", "camera")
        ]
    return names


def _last_part(sample: Sample) -> str:
    """Return the key without its scene and camera, or without its split."""
    return sample.key.split("/", 2 if sample.scene else 1)[-1]


def _stem(path: str) -> str:
    return path.rpartition(".")[0]
