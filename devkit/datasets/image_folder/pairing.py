"""Pairing of a folder's files into frames, by the patterns of a layout.

Opening must stay fast on large folders, so it reads only a few files, which `spread` chooses.
"""

import dataclasses
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from devkit.core.catalog import Catalog, Group, modality_bits, natural_order
from devkit.datasets.image_folder.layout import NO_SPLIT, ROLES, Layout, Pattern, composed, is_image
from devkit.errors import DataError
from devkit.storage import File, Store

Key = tuple[str, str]
"""The split and the id of a frame."""
Frame = dict[str, str]
"""The path of each file of a frame, by its role."""

T = TypeVar("T")
PROBED_FILES = 5


@dataclass(frozen=True)
class Pairing:
    """The frames that a layout finds in a list of paths, and the paths that are left over."""

    frames: dict[Key, Frame]
    """The frames that have an image."""
    orphans: list[str]
    """The paths of the NIR images and labels without an image."""
    unmatched: list[str]
    """The paths that no pattern fits."""
    excluded: dict[str, Key]
    """The paths that an `exclude` pattern fits, each with the key that this pattern gives."""
    clashes: list[tuple[str, str, str]]
    """The conflicts, each as a role and two paths that both have this role in one frame."""

    @property
    def is_paired(self) -> bool:
        """Whether any image has a second file."""
        with_more = (key for key, frame in self.frames.items() if len(frame) > 1)
        return any(key in self.frames for key in chain(with_more, self.excluded.values()))

    def paths(self, role: str) -> list[str]:
        """List the paths of all files with one role: `image`, `nir` or `label`."""
        return [frame[role] for frame in self.frames.values() if role in frame]

    def in_key_order(self) -> "Pairing":
        """Return a copy whose frames are sorted by split, and then by id in natural order."""
        keys = sorted(self.frames, key=lambda key: (key[0], natural_order(key[1])))
        return dataclasses.replace(self, frames={key: self.frames[key] for key in keys})

    def catalog(self) -> Catalog:
        """Build the catalog of the frames, which must be in key order."""
        counts = Counter(split for split, _ in self.frames)
        bits = cache(modality_bits)  # most frames have the same roles
        return Catalog(
            tuple(Group(split=split) for split in counts),
            np.cumsum([0, *counts.values()]),
            np.array([last for _, last in self.frames]),
            np.array([bits(tuple(frame)) for frame in self.frames.values()], np.uint8),
        )

    def notes(self) -> Iterator[str]:
        """Yield a note about the images without NIR or a label, if other images have one."""
        for role in filter(self.paths, ("nir", "label")):
            if lacking := [frame["image"] for frame in self.frames.values() if role not in frame]:
                yield f"images with no {role}: {listing(lacking)}"


def pair(layout: Layout, paths: Sequence[str]) -> Pairing:
    """Sort files into frames by a layout's patterns."""
    frames: dict[Key, Frame] = defaultdict(dict)
    unmatched, excluded, clashes = [], {}, []
    for path, (role, _, key) in zip(paths, _matches(layout, paths), strict=True):
        if key is None:
            unmatched.append(path)
        elif role == "exclude":
            excluded[path] = key
        elif (first := frames[key].setdefault(role, path)) != path:
            clashes.append((role, first, path))
    if layout.has_nir_band:
        for frame in (frame for frame in frames.values() if "image" in frame):
            if frame.setdefault("nir", frame["image"]) != frame["image"]:
                clashes.append(("nir", frame["image"], frame["nir"]))
    orphans = [path for frame in frames.values() if "image" not in frame for path in frame.values()]
    with_image = {key: frame for key, frame in frames.items() if "image" in frame}
    return Pairing(with_image, orphans, unmatched, excluded, clashes)


def without_clashes(
    layout: Layout, paths: Sequence[str], roles: Sequence[str] = ROLES
) -> tuple[Layout, Pairing]:
    """Drop the patterns that fit no path, and exclude the later of two patterns that clash."""
    matches = dict(zip(paths, _matches(layout, paths), strict=True))
    used, losers = {pattern for _, pattern, _ in matches.values()}, []
    for role, *both in (clash for clash in pair(layout, paths).clashes if clash[0] in roles):
        one, other = (matches[path][1] for path in both)
        if one != other:
            later = max(one, other, key=[p.text for p in layout.patterns(role)].index)
        else:
            later = f"{one.rpartition('.')[0]}.{both[1].rpartition('.')[2]}"
            later = both[1] if one != later and not one.endswith(".*") else later
        losers.append(later)
    kept = {
        key: [p.text for p in layout.patterns(key) if p.text in used and p.text not in losers]
        for key in (*ROLES, "exclude")
    }
    kept["exclude"] += dict.fromkeys(losers)
    layout = replace(layout, signature=[], **kept)
    return layout, pair(layout, paths)


def _matches(layout: Layout, paths: Sequence[str]) -> Iterator[tuple[str, str, Key | None]]:
    """Yield the role, the matching pattern and the frame's key for each path."""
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


def _by_precedence(layout: Layout) -> list[tuple[str, Pattern]]:
    """Sort the patterns, strictest first. An exclusion leads, unless it covers a whole pattern."""
    wanted = [(role, pattern) for role in ROLES for pattern in layout.patterns(role)]
    first: list[tuple[str, Pattern]] = []
    broad: list[tuple[str, Pattern]] = []
    for excluded in layout.patterns("exclude"):
        is_broad = any(excluded.match(p.text.replace(".*", ".png")) for _, p in wanted)
        (broad if is_broad else first).append(("exclude", excluded))
    return first + sorted(broad + wanted, key=lambda entry: -entry[1].strictness)


class FrameNames:
    """An index that finds a frame by the name that a split list or an annotation file gives it."""

    def __init__(self, pairing: Pairing) -> None:
        self._by_suffix: dict[str, set[Key]] = defaultdict(set)
        self._by_path: dict[str, set[Key]] = defaultdict(set)
        for key, frame in pairing.frames.items():
            for path in frame.values():
                self._by_path[_path_suffixes(path)[0]].add(key)
            in_split = f"{key[0]}/{posixpath.basename(frame['image'])}"
            for name in ("/".join(key), in_split, *frame.values()):
                for suffix in _path_suffixes(name):
                    self._by_suffix[suffix].add(key)

    def find(self, name: str, *folders: str) -> Key | None:
        """Find the frame with an id or a path, which may be relative to one of `folders`.

        The name may have fewer or more leading folders than the frame's path. It may have other
        folders only if it points outside the data set, as a path from another machine does.

        Returns:
            The frame's key, or None if no frame or several frames have this name.
        """
        name = posixpath.normpath(composed(name).replace("\\", "/"))
        whole, *shorter = _path_suffixes(name)
        nearby = [posixpath.normpath(f"{folder}/{whole}") for folder in folders if folder]
        is_foreign = name.startswith(("/", "../", "~")) or ":/" in name
        found = chain(
            map(self._by_suffix.get, [*nearby, whole]),
            map((self._by_suffix if is_foreign else self._by_path).get, shorter),
        )
        return next((min(keys) for keys in found if keys and len(keys) == 1), None)


def _path_suffixes(path: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c` for the image `a/b/c.png`."""
    parts = (path.rpartition(".")[0] if is_image(path) else path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def listing(paths: Sequence[str], shown: int = 3) -> str:
    """Format the number of paths and the first few of them, for a message."""
    return f"{len(paths):,} ({', '.join(paths[:shown])}{', ...' * (len(paths) > shown)})"


def spread(items: Sequence[T], most: int = PROBED_FILES) -> Sequence[T]:
    """Return at most `most` of the items, evenly spaced."""
    return items[:: max(1, -(-len(items) // most))]


def probe(
    store: Store, paths: Sequence[str], read: Callable[[File], T], most: int = PROBED_FILES
) -> Iterator[T]:
    """Apply `read` to a few evenly spaced files. Damaged files are skipped, and fail later."""
    for path in spread(paths, most):
        with suppress(DataError):
            yield read(File(store, path))
