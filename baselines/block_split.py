"""The split that `train` makes for a folder without splits.

Neighbouring frames of a video are nearly the same picture, so a random split would score a network
on what it was trained on. Here each split is one block of frames, in the order of their keys.
"""

import logging
import math
from typing import Self

import msgspec

from devkit.dataset import Dataset
from devkit.splits import EVERY_FRAME

FEWEST_FRAMES = 3
_FEWEST_FOR_GAPS = 10
_GAP_SHARE, _TRAIN_SHARE = 0.02, 0.7
_TRAIN_SHARES_AT_A_FOLDER = 0.5, 0.85
_log = logging.getLogger("tasnir_a2d2")

Keys = tuple[str, ...]


def has_no_splits(dataset: Dataset) -> bool:
    """Whether neither the data nor a split file puts these frames into splits."""
    groups = dataset.source.catalog.groups
    return dataset.scheme is None and all(group.split == EVERY_FRAME for group in groups)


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
        return has_no_splits(dataset) and len(self._others(dataset)) < len(dataset)

    def frames(self, dataset: Dataset, split: str) -> Dataset:
        """The frames of `dataset` in one block."""
        wanted = set(self.blocks[split])
        return dataset[[place for place, key in enumerate(dataset.keys()) if key in wanted]]

    def report_changes(self, dataset: Dataset) -> None:
        """Warn of labelled frames that are in no block, and of held-out frames that are gone."""
        if new := self._others(dataset.select(has="label")):
            _log.warning(
                f"Left out: {len(new):,} of the labelled frames, such as {min(new)}, since the "
                "run's split was made without them. --split all takes every frame."
            )
        if gone := {*self.val, *self.test}.difference(Dataset.whole(dataset.source).keys()):
            _log.warning(
                f"The data lacks {len(gone):,} of the run's val and test frames, "
                f"such as {min(gone)}."
            )

    def _others(self, dataset: Dataset) -> set[str]:
        return set(dataset.keys()).difference(self.train, self.val, self.test, self.gaps)
