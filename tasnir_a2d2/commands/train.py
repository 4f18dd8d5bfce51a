"""Train a network by a recipe."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from baselines.card import PROBED_FRAMES, Card, InputGeometry, Probe
from baselines.recipes import Recipe, RecipeLike, load_recipe
from baselines.selection import (
    FEWEST_FRAMES,
    BlockSplit,
    choose_split,
    having,
    thinned,
    training_split,
)
from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.core.splits import EVERY_FRAME, beside
from devkit.errors import RequestError, needs_extra
from devkit.reporting import warn
from devkit.writing import outside


@dataclass(frozen=True)
class Trained:
    """A finished run. It can stand for its folder wherever a checkpoint is asked for."""

    out: Path
    card: Card

    def __fspath__(self) -> str:
        return str(self.out)

    def __str__(self) -> str:
        card, miou = self.card, self.card.validation_miou
        return (
            f"{card.recipe.model} after {card.step:,} steps on {len(card.frames):,} frames "
            f"of {card.split}, in {self.out}"
        ) + ("" if miou is None else f" (validation mIoU {miou:.2f})")


def train(
    dataset: Dataset,
    out: str | Path,
    *,
    recipe: RecipeLike = "quick",
    split: str | None = None,
    exclude: str | Sequence[str] = (),
    limit: int | None = None,
    device: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> Trained:
    """Train into a new folder, or go on from the last save in it.

    Args:
        recipe: A built-in name, a TOML file or a `Recipe`. `overrides` replace its fields.
        split: What to train on; by default `train`, or the training split that `dataset` lies in.
            `all` takes every frame. The `val` split beside it is scored now and then. For data
            without splits, `train`, `val` and `test` are made from blocks of neighbouring frames
            and recorded with the run.
        exclude: Keys to leave out of both training and validation.
        device: `cpu`, `cuda` or `cuda:N`; by default a GPU if there is one.
        workers: Processes that load batches; by default none on a CPU.
    """
    settings = load_recipe(recipe, **overrides)
    needs = ("image", "label", *["nir"] * settings.nir)
    dataset = as_dataset(dataset)
    folder = outside(dataset.roots, out)
    with needs_extra("baselines"):
        from baselines.training.loop import RunFolder, fit

    blocks, needs_split = None, split in (None, "train") and not dataset.has_splits
    if needs_split:
        usable = having(require_frames(dataset).select(exclude=exclude), needs, EVERY_FRAME)
        blocks = _block_split(usable, RunFolder(folder).saved_card())
        split, chosen = choose_split(dataset, "train" if blocks else EVERY_FRAME, "train", blocks)
    else:
        split, chosen = training_split(dataset, split)
    frames = _viewed(having(chosen.select(exclude=exclude), needs, split)[:limit], settings)
    card = _card(frames, split, settings, needs, blocks)
    # A selection within the training split says nothing about which frames may validate.
    offered = dataset if len(dataset) > len(chosen) else dataset.whole()
    validation = _validation(offered, frames, card).select(has=needs, exclude=exclude)
    validation = card.geometry.with_lens(thinned(validation, settings.validation_frames))
    announce = partial(_announce_split, usable, blocks) if needs_split else None
    return Trained(folder, fit(card, frames, validation, folder, device, workers, announce))


def _block_split(usable: Dataset, earlier: Card | None) -> BlockSplit | None:
    """The split for data without any, or None to train on every frame.

    A stopped run keeps its split, even if frames were added. One that had none goes on without.
    """
    if earlier:
        kept, stopped = earlier.block_split, earlier.step < earlier.recipe.steps
        if kept is None or (stopped and kept.covers(usable)):
            return kept
    return BlockSplit.of(usable) if len(usable) >= FEWEST_FRAMES else None


def _announce_split(usable: Dataset, blocks: BlockSplit | None) -> None:
    if blocks is None:
        few = len(usable) < FEWEST_FRAMES
        cause = "there are too few frames to make one" if few else "the run was started without one"
        warn(f"The data has no split, and {cause}, so every frame is trained on.")
        return
    warn(
        f"The data has no splits, so the run records its own, from blocks of neighbouring frames: "
        f"{blocks}. evaluate and benchmark use it. --split all trains on every frame."
    )
    blocks.report_changes(usable)


def _card(
    frames: Dataset, split: str, recipe: Recipe, needs: Sequence[str], blocks: BlockSplit | None
) -> Card:
    probed = thinned(frames, PROBED_FRAMES)
    return Card(
        recipe=recipe,
        taxonomy=frames.taxonomy,
        geometry=InputGeometry.of(*probed),
        split=split,
        frames=tuple(frames.keys()),
        fingerprint=tuple(Probe.of(sample, needs, blocks is not None) for sample in probed),
        block_split=blocks,
    )


def _viewed(frames: Dataset, recipe: Recipe) -> Dataset:
    """The recipe's classes and region, unless the dataset has a view of its own for them."""
    if recipe.taxonomy and not frames.view.chosen:
        frames = frames.relabeled(recipe.taxonomy)
    if recipe.region and frames.view.steps == frames.whole().view.steps:
        width, height = np.minimum(recipe.region, frames[0].size).tolist()
        left, top = (np.subtract(frames[0].size, (width, height)) // 2).tolist()
        frames = frames.cropped(left=left, top=top, width=width, height=height)
    return frames


def _validation(offered: Dataset, frames: Dataset, card: Card) -> Dataset:
    """The same cameras' unseen frames in the same scheme's `val`, which may not exist."""
    others = frames.whole().with_view(frames.view).with_rows(offered.rows)
    others = others[~np.isin(others.rows, frames.rows)].select(camera=frames.cameras or None)
    with suppress(RequestError):
        if card.recipe.validate_every:
            if card.block_split:
                return card.block_split.frames(others, "val")
            return others.select(split=beside(card.split, "val"))
    return others[:0]
