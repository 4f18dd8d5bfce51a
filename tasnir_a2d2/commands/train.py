"""The `train` command, which trains a segmentation network by a recipe."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from baselines.card import PROBED_FRAMES, Card, InputGeometry, Probe
from baselines.recipes import Recipe, RecipeLike, load_recipe
from baselines.selection import (
    MIN_BLOCK_SPLIT_FRAMES,
    BlockSplit,
    choose_split,
    evenly_spaced,
    having,
    training_split,
)
from devkit.core.dataset import Dataset, as_dataset, require_frames
from devkit.core.splits import EVERY_FRAME, beside
from devkit.core.view import Resize
from devkit.errors import RequestError, needs_extra
from devkit.reporting import warn
from devkit.writing import require_outside


@dataclass(frozen=True)
class Trained:
    """A finished training run. It can be passed wherever a checkpoint is expected."""

    out: Path
    """The run's folder."""
    card: Card
    """The recipe, the classes, the training frames and the last validation mIoU."""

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
    recipe: RecipeLike | None = None,
    init: str | PathLike[str] | None = None,
    split: str | None = None,
    exclude: str | Sequence[str] = (),
    limit: int | None = None,
    device: str | None = None,
    workers: int | None = None,
    trust_model: bool = False,
    **overrides: Any,
) -> Trained:
    """Train a segmentation network in a new folder, or resume from the last save in it.

    Args:
        dataset: The frames, in the view to train on. Each needs an image and a label.
        out: The run's folder.
        recipe: A built-in name, a TOML file or a `Recipe`. The default is `quick`, or the recipe
            of `init`.
        init: An earlier run to fine-tune: its folder, its model file or the result of `train`. The
            data may have other classes, and `nir=True` may add NIR.
        split: The split to train on. The default is `train`, or the training split that `dataset`
            lies in. `all` takes every frame. The `val` split of the same scheme is used for
            validation. Data without splits is divided into blocks of neighbouring frames, which
            the run records as `train`, `val` and `test`.
        exclude: Keys to leave out of both training and validation.
        limit: The largest number of frames to train on.
        device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one.
        workers: The number of processes that load batches. By default only a GPU has any.
        trust_model: Allow `init` to name the code of a plug-in model, which is then run.
        **overrides: Fields of the recipe to replace, such as `steps=200`.

    Returns:
        The run's folder and its card.

    Raises:
        RequestError: The recipe or the split is invalid, `init` does not fit the network, or
            `out` holds another run or other files.
        MissingError: No frame has what the recipe needs, or the labels show only one class.
        DataError: A training frame or a saved file is damaged, or `weights` does not fit.
        Error: The `baselines` extra is not installed, or the loss is not finite.
    """
    dataset = as_dataset(dataset)
    folder = require_outside(dataset.roots, out)
    with needs_extra("baselines"):
        from baselines.training.fine_tuning import InitialRun
        from baselines.training.loop import RunFolder, fit

    start = None if init is None else InitialRun.read(init)
    if recipe is None:
        recipe = start.inherited_recipe(trust_model) if start else "quick"
    settings, earlier = load_recipe(recipe, **overrides), start.card if start else None
    if start and settings.weights:
        raise RequestError("init and weights both give the initial weights. Pass only one of them.")
    needs = ("image", "label", *["nir"] * settings.nir)
    blocks, needs_split = None, split in (None, "train") and not dataset.has_splits
    if needs_split:
        usable = having(require_frames(dataset).select(exclude=exclude), needs, EVERY_FRAME)
        blocks = _block_split(usable, RunFolder(folder).saved_card())
        split, chosen = choose_split(dataset, "train" if blocks else EVERY_FRAME, "train", blocks)
    else:
        split, chosen = training_split(dataset, split)
    frames = having(chosen.select(exclude=exclude), needs, split)[:limit]
    frames = _in_recipe_view(frames, settings, earlier)
    card = _make_card(frames, split, settings.for_frames(len(frames)), needs, blocks, earlier)
    # A selection that lies within the training split does not restrict the validation frames.
    candidates = dataset if len(dataset) > len(chosen) else dataset.whole()
    validation = _validation_frames(candidates, frames, card).select(has=needs, exclude=exclude)
    if earlier and validation:
        validation = validation.select(exclude=earlier.seen(validation))
    validation = evenly_spaced(validation, settings.validation_frames)
    validation = card.geometry.match_undistortion(validation)
    announce = partial(_announce_split, usable, blocks) if needs_split else None
    return Trained(folder, fit(card, frames, validation, folder, device, workers, announce, start))


def _block_split(usable: Dataset, earlier: Card | None) -> BlockSplit | None:
    """Choose the split for data that has none, or return None to train on every frame."""
    # A stopped run keeps its split even if frames were added. A run without one stays so.
    if earlier:
        kept, stopped = earlier.block_split, earlier.step < earlier.recipe.steps
        if kept is None or (stopped and kept.covers(usable)):
            return kept
    return BlockSplit.of(usable) if len(usable) >= MIN_BLOCK_SPLIT_FRAMES else None


def _announce_split(usable: Dataset, blocks: BlockSplit | None) -> None:
    if blocks is None:
        few = len(usable) < MIN_BLOCK_SPLIT_FRAMES
        cause = "there are too few frames to make one" if few else "the run was started without one"
        warn(f"The data has no split, and {cause}, so every frame is trained on.")
        return
    warn(
        f"The data has no splits, so the run records its own, from blocks of neighbouring frames: "
        f"{blocks}. evaluate and benchmark use it. --split all trains on every frame."
    )
    blocks.report_changes(usable)


def _make_card(
    frames: Dataset,
    split: str,
    recipe: Recipe,
    needs: Sequence[str],
    blocks: BlockSplit | None,
    init: Card | None,
) -> Card:
    probed = evenly_spaced(frames, PROBED_FRAMES)
    return Card(
        recipe=recipe,
        taxonomy=frames.taxonomy,
        geometry=InputGeometry.of(*probed),
        split=split,
        frames=tuple(frames.keys()),
        fingerprint=tuple(Probe.of(sample, needs, blocks is not None) for sample in probed),
        block_split=blocks,
        init=init,
    )


def _in_recipe_view(frames: Dataset, recipe: Recipe, init: Card | None) -> Dataset:
    """Apply the recipe's classes, region and size, unless the dataset's view already sets them."""
    if recipe.taxonomy and not frames.view.chosen:
        frames = frames.relabeled(recipe.taxonomy)
    elif init and init.taxonomy.mapping and not frames.view.chosen:
        with suppress(RequestError):  # the run's merged classes apply only to data of its kind
            frames = frames.relabeled(init.taxonomy)
    resizes = any(isinstance(step, Resize) for step in frames.view.steps)
    if recipe.region and frames.view.steps == frames.whole().view.steps:
        width, height = np.minimum(recipe.region, frames[0].size).tolist()
        left, top = (np.subtract(frames[0].size, (width, height)) // 2).tolist()
        frames = frames.cropped(left=left, top=top, width=width, height=height)
    if not resizes and 0 < recipe.max_side < max(size := frames[0].size):
        width, height = (max(round(side * recipe.max_side / max(size)), 1) for side in size)
        frames = frames.resized(width=width, height=height)
    return frames


def _validation_frames(candidates: Dataset, frames: Dataset, card: Card) -> Dataset:
    """Select the training cameras' frames in the same scheme's `val`, if that split exists."""
    others = frames.whole().with_view(frames.view).with_rows(candidates.rows)
    others = others[~np.isin(others.rows, frames.rows)].select(camera=frames.cameras or None)
    with suppress(RequestError):
        if card.recipe.validate_every:
            if card.block_split:
                return card.block_split.frames(others, "val")
            return others.select(split=beside(card.split, "val"))
    return others[:0]
