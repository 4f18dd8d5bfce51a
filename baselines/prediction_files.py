"""Find the file that another tool wrote for each frame, under the names that tools give them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import MissingError, RequestError
from devkit.reporting import warn
from devkit.storage import File
from devkit.storage.accounting import Unread, is_not_data
from devkit.storage.folder import Folder

MASKS_FOLDER, CLASSES_FILE, SPLIT_FILE = "masks", "classes.json", "split.json"
OUTPUT_FILES = RESULTS_FILE, REPORT_FILE = "results.json", "report.html"
"""What `evaluate` writes. Users may choose the folder of the predictions for it."""


class PredictionFolder:
    """A folder with one file of predictions for each frame.

    Attributes:
        root: The folder that the user named.
        store: That folder, or the `masks` in it if it is the output of `predict`.
        paths: The paths of all files in `store`, sorted.
    """

    def __init__(self, folder: str | Path, *, prefer_masks: bool = False) -> None:
        self.root = Path(folder).expanduser().absolute()
        if not self.root.is_dir():
            raise RequestError(f"{self.root} is not a folder.")
        inner = self.root / MASKS_FOLDER
        self.store = Folder(inner if prefer_masks and inner.is_dir() else self.root)
        paths = (parent + name for parent, names in self.store.walk() for name in names)
        ours = {CLASSES_FILE, SPLIT_FILE, *OUTPUT_FILES * (self.root / REPORT_FILE).exists()}
        self.paths = sorted(path for path in paths if path not in ours)

    def ending_in(self, suffix: str) -> list[str]:
        """List the paths with a suffix such as `.png`, in any case."""
        return [path for path in self.paths if path.lower().endswith(suffix)]

    def candidates(
        self, frames: Dataset, suffix: str, *, lenient: bool = False
    ) -> dict[str, list[str]]:
        """List, for each frame's key, the paths with this suffix that are named after the frame.

        Returns:
            The paths by key. A key's last part names a file only if no other of these frames has
            the same, or with `lenient`.
        """
        last_parts = Counter(() if lenient else map(_last_part, frames))
        index = _NameIndex(self.ending_in(suffix))
        return {s.key: index.paths_of(s, last_parts[_last_part(s)] <= 1) for s in frames}

    def matched(self, frames: Dataset, suffix: str, noun: str) -> dict[str, File]:
        """Find exactly one file for each frame. Leaving a frame out could raise the score.

        Args:
            frames: The frames.
            suffix: The ending of the files, such as `.png`.
            noun: What the messages call such a file, such as `mask`.

        Returns:
            The file of each frame, by key. Files of no frame are named in a warning.

        Raises:
            MissingError: A frame has no file, or several.
        """
        found = self.candidates(frames, suffix)
        self.report_unread(frames, suffix, noun, found.values())
        for key, paths in found.items():
            if len(paths) != 1:
                raise self.ambiguity(key, paths, noun, f"Name it {key}{suffix}.")
        return {key: File(self.store, paths[0]) for key, paths in found.items()}

    def ambiguity(self, key: str, paths: list[str], noun: str, remedy: str) -> MissingError:
        """Make the error for a frame that has no file, or several."""
        cause = f"several {noun}s ({paths[0]}, {paths[1]})" if paths else f"no {noun}"
        return MissingError(f"{self.store} has {cause} for {key}. {remedy}")

    def report_unread(
        self, frames: Dataset, suffix: str, noun: str, used: Iterable[Iterable[str]]
    ) -> None:
        """Warn about the files that are not `used` and match no frame, whether selected or not."""
        left = {path for path in set(self.paths).difference(*used) if not is_not_data(path)}
        if index := _NameIndex(path for path in left if path.lower().endswith(suffix)):
            whole = frames.whole()
            left.difference_update(*map(index.paths_of, whole[~np.isin(whole.rows, frames.rows)]))
        kind = suffix[1:].upper()
        remedy = f"A {noun} is one {kind} file for each frame, such as {frames[0].key}{suffix}."
        for unread in Unread.of(self.store, [*left], "matched to no frame", remedy):
            warn(str(unread))


class _NameIndex:
    """An index that finds a file by any trailing part of its path, without the suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            parts = _stem(path).split("/")
            for start in range(len(parts)):
                self._by_name["/".join(parts[start:])].append(path)

    def __len__(self) -> int:
        return len(self._by_name)

    def paths_of(self, sample: Sample, by_last_part: bool = True) -> list[str]:
        for names in _names_of(sample):
            if found := [path for name in names for path in self._by_name.get(name, [])]:
                return found
        # In a sub-folder, this short name could belong to another split's or camera's frame.
        last = _last_part(sample)
        return [p for p in self._by_name.get(last, []) if by_last_part and _stem(p) == last]


def _names_of(sample: Sample) -> list[list[str]]:
    """List the names that a frame's file may have, in groups of falling priority."""
    names = [[key := sample.key, key.replace("/", "_")]]
    if sample.scene and sample.camera_name:
        scene, camera = sample.scene.replace("_", ""), sample.camera_name.replace("_", "")
        kinds = "label", "camera", "lidar"
        names += [[f"{scene}_{kind}_{camera}_{sample.frame_number:09d}"] for kind in kinds]
    return names


def _last_part(sample: Sample) -> str:
    """Return the key without its scene and camera, or without its split."""
    return sample.key.split("/", 2 if sample.scene else 1)[-1]


def _stem(path: str) -> str:
    return path.rpartition(".")[0]
