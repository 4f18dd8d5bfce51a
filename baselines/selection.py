"""Which frames to train on and to score."""

from contextlib import suppress

import numpy as np

from baselines.block_split import BlockSplit, has_no_splits
from devkit import splits
from devkit.arrays import Bools, Ints
from devkit.dataset import Dataset, require_frames
from devkit.errors import Error, MissingError, RequestError, unknown
from devkit.splits import EVERY_FRAME
from devkit.visnir.patterns import UNLISTED

_FOR_SCORING = "val", "valid", "validation", "test", "testing"


def choose_split(
    dataset: Dataset, split: str | None, default: str, recorded: BlockSplit | None = None
) -> tuple[str, Dataset]:
    """A split's name and its frames. A selection that is one split already needs no name.

    `recorded` is the split that a run made for this data, which has none of its own.
    """
    require_frames(dataset)
    is_plain_name = split is None or splits.scheme_and_name(split)[0] is None
    if is_plain_name and split != EVERY_FRAME and has_no_splits(dataset):
        if recorded and (split or recorded.covers(dataset)):
            return _recorded_split(dataset, split, default, recorded)
        if split:
            raise RequestError(
                f"There is no split {split!r}: {', '.join(dataset.source.roots)} has no splits, "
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
        raise unknown("selected frame in the run's split", name, [*available, EVERY_FRAME])
    return name, blocks[name]


def scoring_split(
    dataset: Dataset, split: str | None, recorded: BlockSplit | None
) -> tuple[str, Dataset]:
    """As `choose_split`, with a warning if the data has changed since its split was recorded."""
    name, frames = choose_split(dataset, split, "test", recorded)
    if recorded and name in recorded.blocks and has_no_splits(dataset):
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
        masks = splits.partition(dataset.source, scheme)
        if name in masks:
            return np.asarray(np.any([*masks.values()], axis=0) & ~masks[name])[dataset.rows]
    return np.zeros(len(dataset), bool)


def _own_split(dataset: Dataset) -> str | None:
    for name in splits.available(dataset.source):
        members = splits.members(dataset.source, name)
        if name == UNLISTED and members.all():  # nobody selected these frames
            return None
        usual = splits.scheme_and_name(name)[0] in (None, splits.DEFAULT_SCHEME)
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
