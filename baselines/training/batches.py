"""Each step's batch follows from the seed and the step alone, so a run resumes exactly."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from baselines.data import Augmentation, TorchDataset, collate
from baselines.data.loader import default_workers, read_ahead
from baselines.recipes import Recipe
from baselines.selection import thinned
from baselines.training.team import Team
from devkit.arrays import Floats, Ints
from devkit.dataset import Dataset
from devkit.errors import RequestError

Batch = tuple[Tensor, Tensor]
_CACHED_PIXELS = 250_000_000  # a gigabyte of 8-bit images and labels
_COUNTED_FRAMES = 400


class Batches:
    """By step, this process's part of the batch: (N, C, H, W) images and (N, H, W) uint8 ids."""

    def __init__(self, dataset: Dataset, recipe: Recipe, team: Team) -> None:
        if recipe.batch_size < team.size:
            raise RequestError(f"{team.size} processes need a batch_size of at least {team.size}.")
        width, height = dataset[0].size
        small = len(dataset) * width * height <= _CACHED_PIXELS
        augment = Augmentation.of(recipe, (width, height))
        self._items = TorchDataset(dataset, augment, nir=recipe.nir, cache=small)
        self._recipe, self._team = recipe, team

    def at(self, step: int) -> Batch:
        size = self._recipe.batch_size
        places = range(step * size, (step + 1) * size)[self._team.rank :: self._team.size]
        batch = collate([self._item(place) for place in places])
        return batch["image"].contiguous(memory_format=torch.channels_last), batch["label"].byte()

    def from_step(self, first: int, workers: int | None = None) -> Iterator[Batch]:
        device = self._team.device
        workers = default_workers(device) if workers is None else workers
        return read_ahead(self.at, range(first, self._recipe.steps), device, workers)

    def class_shares(self) -> Floats:
        """(256,) the part of the pixels that each id has, in frames spread over the data."""
        dataset = self._items.dataset
        counted = np.flatnonzero(np.isin(dataset.rows, thinned(dataset, _COUNTED_FRAMES).rows))
        labels = (self._items.whole_label(int(index))[::4, ::4] for index in counted)
        counts = np.sum([np.bincount(label.ravel(), minlength=256) for label in labels], axis=0)
        return np.asarray(counts / counts.sum())

    def _item(self, place: int) -> dict[str, object]:
        epoch, index = divmod(place, len(self._items))
        order = _order(self._recipe.seed, epoch, len(self._items))
        return self._items.item(
            int(order[index]), np.random.default_rng([self._recipe.seed, 1, place])
        )


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, frames: int) -> Ints:
    return np.random.default_rng([seed, 0, epoch]).permutation(frames)
