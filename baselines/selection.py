"""Which frames to train on and to score.

The split that `train` makes for a folder without splits.

Neighbouring frames of a video are nearly the same picture, so a random split would score a network
on what it was trained on. Here each split is one block of frames, in the order of their keys.

Notice named classes that have no labelled pixel.

If labels lose their foreground when they are read, a prediction of all background scores 100 mIoU.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from devkit.arrays import Bools, Ints
from devkit.core import splits
from devkit.core.dataset import Dataset, require_frames
from devkit.core.splits import EVERY_FRAME
from devkit.core.taxonomy import Taxonomy
from devkit.datasets.image_folder.layout import UNLISTED
from devkit.errors import Error, MissingError, RequestError, unknown
from devkit.reporting import warn

FEWEST_FRAMES = 3
_FEWEST_FOR_GAPS = 10
_GAP_SHARE, _TRAIN_SHARE = 0.02, 0.7
_TRAIN_SHARES_AT_A_FOLDER = 0.5, 0.85

Keys = tuple[str, ...]


class BlockSplit(msgspec.Struct, frozen=True):
    """The keys of each split. They are stored, so that new frames never move a block's ends."""

    train: Keys
    val: Keys
    test: Keys
    gaps: Keys = ()
    """The frames between the blocks, which are in no split."""

    @classmethod
    def of(cls, frames: Dataset) -> Self:
        """Split at least three frames. A block ends with a sub-folder, if one ends nearby."""
        keys, count = tuple(frames.keys()), len(frames)
        folders = [key.rpartition("/")[0] for key in keys]
        starts = [place for place in range(1, count) if folders[place] != folders[place - 1]]

        def cut(wanted: int, lowest: float, highest: float) -> int:
            near = [place for place in starts if lowest <= place <= highest]
            return min(near, key=lambda place: abs(place - wanted), default=wanted)

        gap = math.ceil(_GAP_SHARE * count) if count >= _FEWEST_FOR_GAPS else 0
        latest = count - 2 * (gap + 1)  # leaves a frame for each of the other blocks
        lowest, highest = (share * count for share in _TRAIN_SHARES_AT_A_FOLDER)
        val = cut(min(round(_TRAIN_SHARE * count), latest), lowest, min(highest, latest))
        smallest = max(gap + 1, (count - val) / 4)
        test = cut((val + count) // 2, val + smallest, count - smallest)
        gaps = keys[val : val + gap] + keys[test : test + gap]
        return cls(keys[:val], keys[val + gap : test], keys[test + gap :], gaps)

    def __str__(self) -> str:
        sizes = ", ".join(f"{len(keys):,} {name}" for name, keys in self.blocks.items())
        return sizes + (f", and {len(self.gaps):,} unused between them" if self.gaps else "")

    @property
    def blocks(self) -> dict[str, Keys]:
        return {"train": self.train, "val": self.val, "test": self.test}

    def covers(self, dataset: Dataset) -> bool:
        """Whether the dataset has no splits of its own, and some of these keys."""
        return not dataset.has_splits and len(self._others(dataset)) < len(dataset)

    def frames(self, dataset: Dataset, split: str) -> Dataset:
        """The frames of `dataset` in one block."""
        wanted = set(self.blocks[split])
        return dataset[[place for place, key in enumerate(dataset.keys()) if key in wanted]]

    def report_changes(self, dataset: Dataset) -> None:
        """Warn of labelled frames that are in no block, and of held-out frames that are gone."""
        if new := self._others(dataset.select(has="label")):
            warn(
                f"Left out: {len(new):,} of the labelled frames, such as {min(new)}, since the "
                "run's split was made without them. --split all takes every frame."
            )
        if gone := {*self.val, *self.test}.difference(dataset.whole().keys()):
            warn(
                f"The data lacks {len(gone):,} of the run's val and test frames, "
                f"such as {min(gone)}."
            )

    def _others(self, dataset: Dataset) -> set[str]:
        return set(dataset.keys()).difference(self.train, self.val, self.test, self.gaps)


_FOR_SCORING = "val", "valid", "validation", "test", "testing"


def choose_split(
    dataset: Dataset, split: str | None, default: str, recorded: BlockSplit | None = None
) -> tuple[str, Dataset]:
    """A split's name and its frames. A selection that is one split already needs no name.

    `recorded` is the split that a run made for this data, which has none of its own.
    """
    require_frames(dataset)
    is_plain_name = split is None or splits.scheme_and_name(split)[0] is None
    if is_plain_name and split != EVERY_FRAME and not dataset.has_splits:
        if recorded and (split or recorded.covers(dataset)):
            return _recorded_split(dataset, split, default, recorded)
        if split:
            raise RequestError(
                f"There is no split {split!r}: {', '.join(dataset.roots)} has no splits, "
                f"and no run has recorded one for its frames. Use {EVERY_FRAME}, or a split of "
                "your own, as in FILE.toml/test."
            )
    if split is None and (own := _own_split(dataset)):
        return own, dataset
    name = split or default
    return str(name), dataset if name == EVERY_FRAME else dataset.select(split=name)


def _recorded_split(
    dataset: Dataset, split: str | None, default: str, recorded: BlockSplit
) -> tuple[str, Dataset]:
    blocks = {name: recorded.frames(dataset, name) for name in recorded.blocks}
    own = (name for name, frames in blocks.items() if len(frames) == len(dataset))
    if not blocks.get(name := split or next(own, default)):
        available = [name for name, frames in blocks.items() if frames]
        raise RequestError(
            unknown("selected frame in the run's split", name, [*available, EVERY_FRAME])
        )
    return name, blocks[name]


def scoring_split(
    dataset: Dataset, split: str | None, recorded: BlockSplit | None
) -> tuple[str, Dataset]:
    """As `choose_split`, with a warning if the data has changed since its split was recorded."""
    name, frames = choose_split(dataset, split, "test", recorded)
    if recorded and name in recorded.blocks and not dataset.has_splits:
        recorded.report_changes(dataset)
    return name, frames


def training_frames_note(training_frames: int) -> str:
    """A line to follow the title of scores, or nothing if all scored frames were held out."""
    if not training_frames:
        return ""
    return f"\nThe scores include training frames ({training_frames:,}), so they are too high."


def training_split(dataset: Dataset, split: str | None) -> tuple[str, Dataset]:
    """As `choose_split`, but frames that are meant for scoring must be asked for by name."""
    name, frames = choose_split(dataset, split, "train")
    if split is None and splits.scheme_and_name(name)[1].lower() in _FOR_SCORING:
        raise RequestError(
            f"All selected frames lie in {name}, which is meant for scoring. Select others, or "
            f"train on them with --split {name} (split={name!r})."
        )
    return name, frames


def held_out(dataset: Dataset, split: str) -> Bools:
    """(N,) the frames that the scheme of `split` puts in its other splits, if it is at hand."""
    scheme, name = splits.scheme_and_name(split)
    with suppress(Error):
        masks = dataset.split_masks(scheme)
        if name in masks:
            return np.asarray(np.any([*masks.values()], axis=0) & ~masks[name])
    return np.zeros(len(dataset), bool)


def _own_split(dataset: Dataset) -> str | None:
    default_scheme = next(iter(dataset.conventions.split_schemes), None)
    for name, members in dataset.whole().available_splits().items():
        if name == UNLISTED and members.all():  # nobody selected these frames
            return None
        usual = splits.scheme_and_name(name)[0] in (None, default_scheme)
        # The schemes overlap, so lying within a split of another one may be chance.
        if members[dataset.rows].all() and (usual or members.sum() == len(dataset)):
            return name
    return None


def having(dataset: Dataset, needs: tuple[str, ...], split: str) -> Dataset:
    """The frames with all of these modalities, of which there must be some."""
    if not (usable := dataset.select(has=needs)):
        counts = ", ".join(f"{len(dataset.select(has=need)):,} with {need}" for need in needs)
        raise MissingError(
            f"No frame of the split {split!r} has {' and '.join(needs)}: "
            f"of {len(dataset):,} selected, there are {counts}."
        )
    return usable


def thinned(dataset: Dataset, most: int) -> Dataset:
    """At most so many frames, evenly spread."""
    places: Ints = np.linspace(0, len(dataset) - 1, min(most, len(dataset))).round().astype(int)
    return dataset[places]


_SEARCHED_PIXELS = 1_000_000_000  # about 430 labels of A2D2
_NAMES_SHOWN = 5


@dataclass(frozen=True, eq=False)
class ClassPresence:
    """Which classes the labels of a split show."""

    taxonomy: Taxonomy
    present: Bools
    """(K,) by id."""
    labels: str
    """The labels that were read, in words: `the selected labels of test`."""

    @classmethod
    def search(cls, frames: Dataset, split: str) -> Self:
        """Read labels in a fixed random order until every class has turned up.

        A large split is not read to its end for a rare class, once two classes have turned up.
        """
        seen, pixels, labels = np.zeros(256, bool), 0, f"the selected labels of {split}"
        present = seen[: len(frames.taxonomy)]
        for count, sample in enumerate(frames[np.random.default_rng(0).permutation(len(frames))]):
            if present.all():
                break
            if pixels >= _SEARCHED_PIXELS and present.sum() > 1:
                labels = f"a sample of {count:,} of the {len(frames):,} labels of {split}"
                break
            label = sample.label()
            seen[label] = True
            pixels += label.size
        return cls(frames.taxonomy, present, labels)

    def require_two(self, named: Sequence[str]) -> None:
        """Stop if one of the named classes is absent, and at most one class is present."""
        if self._absent(named) and self.present.sum() < 2:
            rest = [self.taxonomy.names[id_] for id_ in np.flatnonzero(self.present)]
            raise MissingError(
                f"{self._described(named)}: all pixels are {' or '.join([*rest, 'ignored'])}. "
                "Check that the classes match the values in the label files, or select more frames."
            )

    def report(self, named: Sequence[str]) -> None:
        """Stop as `require_two` does, or else warn of the named classes that are absent."""
        self.require_two(named)
        if self._absent(named):
            warn(f"{self._described(named)}.")

    def _absent(self, named: Sequence[str]) -> list[str]:
        return [name for name in named if not self.present[self.taxonomy.index(name)]]

    def _described(self, named: Sequence[str]) -> str:
        absent = self._absent(named)
        more = f" and {len(absent) - _NAMES_SHOWN} more" if len(absent) > _NAMES_SHOWN else ""
        names = ", ".join(absent[:_NAMES_SHOWN]) + more
        subject = f"The class {names} has" if len(absent) == 1 else f"The classes {names} have"
        return f"{subject} no pixel in {self.labels}"
