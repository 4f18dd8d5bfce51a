"""The choice of frames to train on and to score, and a check that their labels show the classes."""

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
from devkit.metrics.masks import Scores
from devkit.reporting import warn

MIN_BLOCK_SPLIT_FRAMES = 3
_MIN_FRAMES_FOR_GAPS = 10
_GAP_SHARE, _TRAIN_SHARE = 0.02, 0.7
_TRAIN_SHARE_RANGE = 0.5, 0.85  # allowed if the block can then end with a sub-folder
_SCORING_SPLITS = "val", "valid", "validation", "test", "testing"
_SEARCHED_PIXELS = 1_000_000_000  # about 430 labels of A2D2
_NAMES_SHOWN = 5

Keys = tuple[str, ...]


class BlockSplit(msgspec.Struct, frozen=True):
    """The split that training makes for a folder that has none.

    Neighbouring frames of a video are nearly equal, so a random split would score a network on
    what it was trained on. Here each split is one block of frames in key order. The keys are
    stored, so that frames that are added later never move the ends of a block.
    """

    train: Keys
    val: Keys
    test: Keys
    gaps: Keys = ()
    """The frames between the blocks, which are in no split."""

    @classmethod
    def of(cls, frames: Dataset) -> Self:
        """Split three or more frames. A block ends with a sub-folder if one ends nearby."""
        keys, count = tuple(frames.keys()), len(frames)
        folders = [key.rpartition("/")[0] for key in keys]
        starts = [place for place in range(1, count) if folders[place] != folders[place - 1]]

        def cut(wanted: int, lowest: float, highest: float) -> int:
            near = [place for place in starts if lowest <= place <= highest]
            return min(near, key=lambda place: abs(place - wanted), default=wanted)

        gap = math.ceil(_GAP_SHARE * count) if count >= _MIN_FRAMES_FOR_GAPS else 0
        latest = count - 2 * (gap + 1)  # leaves a frame for each of the other blocks
        lowest, highest = (share * count for share in _TRAIN_SHARE_RANGE)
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
        """The keys of `train`, `val` and `test`, by split name."""
        return {"train": self.train, "val": self.val, "test": self.test}

    def covers(self, dataset: Dataset) -> bool:
        """Tell whether the dataset has no splits of its own, and has some of this split's keys."""
        return not dataset.has_splits and len(self._unlisted_keys(dataset)) < len(dataset)

    def frames(self, dataset: Dataset, split: str) -> Dataset:
        """Select the frames of `dataset` that lie in the block named `split`."""
        wanted = set(self.blocks[split])
        return dataset[[place for place, key in enumerate(dataset.keys()) if key in wanted]]

    def report_changes(self, dataset: Dataset) -> None:
        """Warn about labelled frames that are in no block, and about missing held-out frames."""
        if new := self._unlisted_keys(dataset.select(has="label")):
            warn(
                f"Left out: {len(new):,} of the labelled frames, such as {min(new)}, since the "
                "run's split was made without them. --split all takes every frame."
            )
        if gone := {*self.val, *self.test}.difference(dataset.whole().keys()):
            warn(
                f"The data lacks {len(gone):,} of the run's val and test frames, "
                f"such as {min(gone)}."
            )

    def _unlisted_keys(self, dataset: Dataset) -> set[str]:
        return set(dataset.keys()).difference(self.train, self.val, self.test, self.gaps)


def choose_split(
    dataset: Dataset, split: str | None, default: str, recorded: BlockSplit | None = None
) -> tuple[str, Dataset]:
    """Select the frames of a split.

    Args:
        dataset: The frames to select from.
        split: The name that the user gave. Without one, a selection that already lies in one split
            is taken as it is.
        default: The split to take otherwise.
        recorded: The split that a training run made for this data, if it has none of its own.

    Returns:
        The split's name and its frames.

    Raises:
        RequestError: The data has no such split.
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
    if split is None and (own := _selected_split(dataset)):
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
    """Choose the split to score, `test` by default, and warn if a recorded one is outdated."""
    name, frames = choose_split(dataset, split, "test", recorded)
    if recorded and name in recorded.blocks and not dataset.has_splits:
        recorded.report_changes(dataset)
    return name, frames


def training_split(dataset: Dataset, split: str | None) -> tuple[str, Dataset]:
    """Choose the split to train on, `train` by default. A scoring split must be named."""
    name, frames = choose_split(dataset, split, "train")
    if split is None and splits.scheme_and_name(name)[1].lower() in _SCORING_SPLITS:
        raise RequestError(
            f"All selected frames lie in {name}, which is meant for scoring. Select others, or "
            f"train on them with --split {name} (split={name!r})."
        )
    return name, frames


def in_other_splits(dataset: Dataset, split: str) -> Bools:
    """Return the (N,) mask of the frames that the scheme of `split` puts in its other splits."""
    scheme, name = splits.scheme_and_name(split)
    with suppress(Error):  # the scheme's file may be gone
        masks = dataset.split_masks(scheme)
        if name in masks:
            return np.asarray(np.any([*masks.values()], axis=0) & ~masks[name])
    return np.zeros(len(dataset), bool)


def _selected_split(dataset: Dataset) -> str | None:
    """Return the name of the built-in split in which all selected frames lie, if there is one."""
    default_scheme = next(iter(dataset.conventions.split_schemes), None)
    for name, members in dataset.whole().available_splits().items():
        if name == UNLISTED and members.all():  # the user made no selection
            return None
        usual = splits.scheme_and_name(name)[0] in (None, default_scheme)
        # Schemes overlap, so frames may lie in a split of another scheme by chance.
        if members[dataset.rows].all() and (usual or members.sum() == len(dataset)):
            return name
    return None


def having(dataset: Dataset, needs: tuple[str, ...], split: str) -> Dataset:
    """Select the frames that have all these modalities, or raise `MissingError` if none has."""
    if not (usable := dataset.select(has=needs)):
        counts = ", ".join(f"{len(dataset.select(has=need)):,} with {need}" for need in needs)
        raise MissingError(
            f"No frame of the split {split!r} has {' and '.join(needs)}: "
            f"of {len(dataset):,} selected, there are {counts}."
        )
    return usable


def evenly_spaced(dataset: Dataset, most: int) -> Dataset:
    """Select at most `most` frames, evenly spaced over the dataset."""
    places: Ints = np.linspace(0, len(dataset) - 1, min(most, len(dataset))).round().astype(int)
    return dataset[places]


def training_frames_note(training_frames: int) -> str:
    """Return the line that follows the title of scores if they include training frames."""
    if not training_frames:
        return ""
    return f"\nThe scores include training frames ({training_frames:,}), so they are too high."


@dataclass(frozen=True, eq=False)
class ClassPresence:
    """The classes that occur in the labels of a split.

    This guards against labels that lose their foreground when they are read. A prediction of all
    background would score 100 mIoU on them.
    """

    taxonomy: Taxonomy
    present: Bools
    """A (K,) mask of the classes that have a labelled pixel, by id."""
    labels: str
    """A phrase for the labels that were read, such as `the selected labels of test`."""

    @classmethod
    def search(cls, frames: Dataset, split: str) -> Self:
        """Read labels in a fixed random order until every class is found.

        Returns:
            The classes that were found. Once there are two, at most a billion pixels are read.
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

    @classmethod
    def of_scores(cls, scores: Scores, split: str) -> Self:
        """Take the labelled classes from the confusion matrix of a split."""
        return cls(scores.taxonomy, scores.matrix.sum(1) > 0, f"the selected labels of {split}")

    def require_two(self, named: Sequence[str]) -> None:
        """Raise `MissingError` if a named class is absent and at most one class is present."""
        if self._absent(named) and self.present.sum() < 2:
            rest = [self.taxonomy.names[id_] for id_ in np.flatnonzero(self.present)]
            raise MissingError(
                f"{self._absence(named)}: all pixels are {' or '.join([*rest, 'ignored'])}. "
                "Check that the classes match the values in the label files, or select more frames."
            )

    def report(self, named: Sequence[str]) -> None:
        """Raise as `require_two` does, or else warn about the named classes that are absent."""
        self.require_two(named)
        if self._absent(named):
            warn(f"{self._absence(named)}.")

    def _absent(self, named: Sequence[str]) -> list[str]:
        return [name for name in named if not self.present[self.taxonomy.index(name)]]

    def _absence(self, named: Sequence[str]) -> str:
        absent = self._absent(named)
        more = f" and {len(absent) - _NAMES_SHOWN} more" if len(absent) > _NAMES_SHOWN else ""
        names = ", ".join(absent[:_NAMES_SHOWN]) + more
        subject = f"The class {names} has" if len(absent) == 1 else f"The classes {names} have"
        return f"{subject} no pixel in {self.labels}"
