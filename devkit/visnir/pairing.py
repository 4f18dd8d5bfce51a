"""From a layout and a list of paths to frames."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from devkit.catalog import Catalog, Group, modality_bits
from devkit.visnir.layout import ROLES, Layout
from devkit.visnir.patterns import NO_SPLIT, Pattern, composed, natural_order

Key = tuple[str, str]
"""Split and id."""
Frame = dict[str, str]
"""A path for each role."""


@dataclass(frozen=True)
class Pairing:
    frames: dict[Key, Frame]
    """Those with an image, in key order."""
    orphans: list[str]
    """NIR images and labels without an image."""
    unmatched: list[str]
    clashes: list[tuple[str, str, str]]
    """A role, and two files that claim it in one frame."""

    def paths(self, role: str) -> list[str]:
        return [frame[role] for frame in self.frames.values() if role in frame]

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
        if self.orphans:
            yield f"left out, since they have no image: {listing(self.orphans)}"
        if self.unmatched:
            yield f"left out, since they fit no pattern: {listing(self.unmatched)}"


def pair(layout: Layout, paths: Sequence[str]) -> Pairing:
    frames: dict[Key, Frame] = defaultdict(dict)
    unmatched, clashes = [], []
    for path, (role, key) in zip(paths, _claims(layout, paths), strict=True):
        if key is None:
            unmatched.append(path)
        elif role != "exclude" and (first := frames[key].setdefault(role, path)) != path:
            clashes.append((role, first, path))
    if "nir" in map(str.lower, layout.bands or ()):
        for frame in (frame for frame in frames.values() if "image" in frame):
            if frame.setdefault("nir", frame["image"]) != frame["image"]:
                clashes.append(("nir", frame["image"], frame["nir"]))
    orphans = [path for frame in frames.values() if "image" not in frame for path in frame.values()]
    keys = sorted(frames, key=lambda key: (key[0], natural_order(key[1])))
    return Pairing(
        {k: frames[k] for k in keys if "image" in frames[k]}, orphans, unmatched, clashes
    )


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


def _claims(layout: Layout, paths: Sequence[str]) -> Iterator[tuple[str, Key | None]]:
    patterns = _by_precedence(layout)
    names = {composed(spelling).lower(): name for spelling, name in layout.splits.items()}
    for path in map(composed, paths):
        for role, pattern in patterns:
            if found := pattern.match(path):
                split = found[0] or NO_SPLIT
                yield role, (names.get(split.lower(), split), found[1])
                break
        else:
            yield "", None
