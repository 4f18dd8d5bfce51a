"""From a layout and a list of paths to frames.

What a few of a folder's files tell about all of them.
"""

import dataclasses
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from devkit.arrays import Array
from devkit.core.catalog import Catalog, Group, modality_bits, natural_order
from devkit.datasets.image_folder.layout import NO_SPLIT, ROLES, Layout, Pattern, composed, is_image
from devkit.errors import DataError
from devkit.formats import images
from devkit.storage import File, Store

Key = tuple[str, str]
"""Split and id."""
Frame = dict[str, str]
"""A path for each role."""


@dataclass(frozen=True)
class Pairing:
    frames: dict[Key, Frame]
    """Those with an image."""
    orphans: list[str]
    """NIR images and labels without an image."""
    unmatched: list[str]
    excluded: dict[str, Key]
    clashes: list[tuple[str, str, str]]
    """A role, and two files that claim it in one frame."""

    @property
    def is_paired(self) -> bool:
        """Whether any image has a second file."""
        with_more = (key for key, frame in self.frames.items() if len(frame) > 1)
        return any(key in self.frames for key in chain(with_more, self.excluded.values()))

    def paths(self, role: str) -> list[str]:
        return [frame[role] for frame in self.frames.values() if role in frame]

    def in_key_order(self) -> "Pairing":
        keys = sorted(self.frames, key=lambda key: (key[0], natural_order(key[1])))
        return dataclasses.replace(self, frames={key: self.frames[key] for key in keys})

    def catalog(self) -> Catalog:
        counts = Counter(split for split, _ in self.frames)
        return Catalog(
            tuple(Group(split=split) for split in counts),
            np.cumsum([0, *counts.values()]),
            np.array([last for _, last in self.frames]),
            np.array([modality_bits(frame) for frame in self.frames.values()], np.uint8),
        )

    def notes(self) -> Iterator[str]:
        for role in filter(self.paths, ("nir", "label")):
            if lone := [frame["image"] for frame in self.frames.values() if role not in frame]:
                yield f"images with no {role}: {listing(lone)}"


class FrameNames:
    """Finds the frame that a split list or an annotation file names, by any ending of its path."""

    def __init__(self, pairing: Pairing) -> None:
        self._by_ending: dict[str, set[Key]] = defaultdict(set)
        self._by_path: dict[str, set[Key]] = defaultdict(set)
        for key, frame in pairing.frames.items():
            for path in frame.values():
                self._by_path[_endings(path)[0]].add(key)
            in_split = f"{key[0]}/{posixpath.basename(frame['image'])}"
            for name in ("/".join(key), in_split, *frame.values()):
                for ending in _endings(name):
                    self._by_ending[ending].add(key)

    def find(self, name: str, *folders: str) -> Key | None:
        """Return the one frame with this name, which may be relative to one of some folders.

        The name may have fewer or more folders in front than the frame's path. It may have other
        folders only if it points out of the data set, as a path of another machine does.
        """
        name = posixpath.normpath(composed(name).replace("\\", "/"))
        whole, *shorter = _endings(name)
        nearby = [posixpath.normpath(f"{folder}/{whole}") for folder in folders if folder]
        is_foreign = name.startswith(("/", "../", "~")) or ":/" in name
        found = chain(
            map(self._by_ending.get, [*nearby, whole]),
            map((self._by_ending if is_foreign else self._by_path).get, shorter),
        )
        return next((min(keys) for keys in found if keys and len(keys) == 1), None)


def _endings(path: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c` for the picture `a/b/c.png`."""
    parts = (path.rpartition(".")[0] if is_image(path) else path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def pair(layout: Layout, paths: Sequence[str]) -> Pairing:
    """Sort files into frames by a layout's patterns."""
    frames: dict[Key, Frame] = defaultdict(dict)
    unmatched, excluded, clashes = [], {}, []
    for path, (role, _, key) in zip(paths, _claims(layout, paths), strict=True):
        if key is None:
            unmatched.append(path)
        elif role == "exclude":
            excluded[path] = key
        elif (first := frames[key].setdefault(role, path)) != path:
            clashes.append((role, first, path))
    if "nir" in map(str.lower, layout.bands or ()):
        for frame in (frame for frame in frames.values() if "image" in frame):
            if frame.setdefault("nir", frame["image"]) != frame["image"]:
                clashes.append(("nir", frame["image"], frame["nir"]))
    orphans = [path for frame in frames.values() if "image" not in frame for path in frame.values()]
    with_image = {key: frame for key, frame in frames.items() if "image" in frame}
    return Pairing(with_image, orphans, unmatched, excluded, clashes)


def without_clashes(
    layout: Layout, paths: Sequence[str], roles: Sequence[str] = ROLES
) -> tuple[Layout, Pairing]:
    """Drop the patterns that fit nothing, and exclude a later one that clashes with an earlier."""
    claims = dict(zip(paths, _claims(layout, paths), strict=True))
    used, beaten = {pattern for _, pattern, _ in claims.values()}, []
    for role, *both in (clash for clash in pair(layout, paths).clashes if clash[0] in roles):
        one, other = (claims[path][1] for path in both)
        if one != other:
            later = max(one, other, key=[p.text for p in layout.patterns(role)].index)
        else:
            later = f"{one.rpartition('.')[0]}.{both[1].rpartition('.')[2]}"
            later = both[1] if one != later and not one.endswith(".*") else later
        beaten.append(later)
    kept = {
        key: [p.text for p in layout.patterns(key) if p.text in used and p.text not in beaten]
        for key in (*ROLES, "exclude")
    }
    kept["exclude"] += dict.fromkeys(beaten)
    layout = replace(layout, signature=[], **kept)
    return layout, pair(layout, paths)


def listing(paths: Sequence[str], shown: int = 3) -> str:
    return f"{len(paths):,} ({', '.join(paths[:shown])}{', ...' * (len(paths) > shown)})"


def _by_precedence(layout: Layout) -> list[tuple[str, Pattern]]:
    """The strictest first. An exclusion beats them all, unless one is a special case of it."""
    wanted = [(role, pattern) for role in ROLES for pattern in layout.patterns(role)]
    first: list[tuple[str, Pattern]] = []
    broad: list[tuple[str, Pattern]] = []
    for excluded in layout.patterns("exclude"):
        is_broad = any(excluded.match(p.text.replace(".*", ".png")) for _, p in wanted)
        (broad if is_broad else first).append(("exclude", excluded))
    return first + sorted(broad + wanted, key=lambda entry: -entry[1].strictness)


def _claims(layout: Layout, paths: Sequence[str]) -> Iterator[tuple[str, str, Key | None]]:
    """Yield each path's role, the pattern that gives it, and its frame."""
    patterns = _by_precedence(layout)
    names = {composed(spelling).lower(): name for spelling, name in layout.splits.items()}
    for path in map(composed, paths):
        for role, pattern in patterns:
            if found := pattern.match(path):
                split = found[0] or NO_SPLIT
                yield role, pattern.text, (names.get(split.lower(), split), found[1])
                break
        else:
            yield "", "", None


T = TypeVar("T")
PROBED_FILES = 5
_MASK_FLATNESS = 0.85  # the share of pixels that equal the next; in photographs it is small
_JPEG_NOISE = 4


def spread(items: Sequence[T], most: int = PROBED_FILES) -> Sequence[T]:
    """Return some of the items, evenly spaced."""
    return items[:: max(1, -(-len(items) // most))]


def probe(
    store: Store, paths: Sequence[str], read: Callable[[File], T], most: int = PROBED_FILES
) -> Iterator[T]:
    """Read some files, spread over the folder. A damaged one fails its frame, not the opening."""
    for path in spread(paths, most):
        with suppress(DataError):
            yield read(File(store, path))


def are_masks(store: Store, paths: Sequence[str]) -> bool:
    """Whether the first of some files that is not blank has a few colours in flat regions."""
    return next((found for found in probe(store, paths, _is_mask) if found is not None), False)


def have_same_borders(one: File, other: File) -> bool:
    """Whether two masks divide a picture alike, so that they are one label in two forms."""
    try:
        first, second = (_steps(images.read(file)) > 0 for file in (one, other))
    except DataError:
        return False
    # Two classes may share a colour, so some borders may be missing.
    return first.shape == second.shape and bool(
        0.9 * np.sum(first | second) <= np.sum(first & second)
    )


def _is_mask(file: File) -> bool | None:
    pixels = np.atleast_3d(images.read(file))[::4]
    if (pixels == pixels[0, 0]).all():
        return None
    is_lossy = file.name.lower().endswith((".jpg", ".jpeg"))
    if np.mean(_steps(pixels) <= _JPEG_NOISE * is_lossy) < _MASK_FLATNESS:
        return False
    colors = pixels[:, ::3].reshape(-1, pixels.shape[2]) >> 4 * is_lossy
    counts = np.sort(np.unique(colors, axis=0, return_counts=True)[1])
    return bool(counts[-2:].sum() > 0.95 * counts.sum() if is_lossy else len(counts) <= 256)


def _steps(pixels: Array) -> Array:
    """Return how much each pixel differs from the next in its row."""
    return np.asarray(np.abs(np.diff(np.atleast_3d(pixels).astype(np.int32), axis=1)).max(axis=2))
