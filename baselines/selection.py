"""Which frames to train on and to score."""

from contextlib import suppress

import numpy as np

from devkit import splits
from devkit.arrays import Bools, Ints
from devkit.dataset import Dataset, require_frames
from devkit.errors import Error, MissingError, RequestError

EVERY_FRAME = "all"
_FOR_SCORING = "val", "valid", "validation", "test", "testing"


def choose_split(dataset: Dataset, split: str | None, default: str) -> tuple[str, Dataset]:
    """A split's name and its frames. A selection that is one split already needs no name."""
    require_frames(dataset)
    if split is None and (own := _own_split(dataset)):
        return own, dataset
    name = split or default
    return str(name), dataset if name == EVERY_FRAME else dataset.select(split=name)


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
