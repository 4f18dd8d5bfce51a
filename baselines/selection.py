"""Which frames to train on and to score."""

import numpy as np

from devkit import splits
from devkit.arrays import Ints
from devkit.dataset import Dataset
from devkit.errors import MissingError

EVERY_FRAME = "all"


def choose_split(dataset: Dataset, split: str | None, default: str) -> tuple[str, Dataset]:
    """A split's name and its frames. A selection that is one split already needs no name."""
    if not dataset:
        raise MissingError("The selection holds no frames. `a2d2 info` shows what there is.")
    if split is None and (own := _own_split(dataset)):
        return own, dataset
    name = split or default
    return name, dataset if name == EVERY_FRAME else dataset.select(split=name)


def _own_split(dataset: Dataset) -> str | None:
    for name in splits.available(dataset.source):
        members = splits.members(dataset.source, name)
        usual = name.rpartition("/")[0] in ("", splits.DEFAULT_SCHEME)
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
