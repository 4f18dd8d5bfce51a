"""The training loop."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from baselines.card import Card
from baselines.checkpoint import read_tensors
from baselines.class_presence import ClassPresence
from baselines.data.pixels import read_pixels
from baselines.training.batches import Batches
from baselines.training.team import Team, joined_team
from baselines.training.trainer import Trainer
from devkit.dataset import Dataset
from devkit.errors import DataError, Error, RequestError, reading
from devkit.writing import exclusive
from tasnir_a2d2.learning.monitor import Monitor
from tasnir_a2d2.learning.run_folder import RunFolder


def fit(
    card: Card,
    frames: Dataset,
    validation: Dataset,
    out: Path,
    device: str | None,
    workers: int | None,
    announce: Callable[[], None] | None = None,
) -> Card:
    """Train as the card says, from wherever the folder's run stands, and return the final card.

    Only one process calls `announce`, and only if there are steps left to take.
    """
    folder = RunFolder(out)
    with joined_team(device) as team, ExitStack() as stack:
        _lock(folder, team, stack)
        card = folder.progress(card)
        if team.total(torch.tensor(card.step)) != card.step * team.size:
            raise Error(f"{out} differs between the machines. To resume, they must share it.")
        if card.step == card.recipe.steps:
            return card
        if team.leads and announce:
            announce()
        classes = ClassPresence.search(frames, card.split)
        (classes.report if team.leads else classes.require_two)(card.taxonomy.names)
        batches = Batches(frames, card.recipe, team)
        trainer = _trainer(card, batches, team, folder)
        share = _readable(validation[team.rank :: team.size], card) if validation else None
        monitor = Monitor(card, trainer, share, folder, workers, stack)
        for batch in batches.from_step(card.step, workers):
            monitor.after_step(trainer.learn(batch))
        return monitor.card


def _lock(folder: RunFolder, team: Team, stack: ExitStack) -> None:
    """The leader locks the folder for all ranks. If it is refused, all of them stop."""
    refusal = None
    if team.leads and not folder.is_finished():  # a finished run may be read-only
        try:
            stack.enter_context(exclusive(folder.root))
        except Error as error:
            refusal = error
    if team.total(torch.tensor(int(refusal is not None))):
        raise refusal or RequestError(f"{folder.root} was refused. Rank 0 prints the cause.")


def _trainer(card: Card, batches: Batches, team: Team, folder: RunFolder) -> Trainer:
    trainer = Trainer(card.recipe, len(card.taxonomy), batches, team)
    if card.step:
        with reading(folder.state_file, "this run's state"):
            trainer.restore(read_tensors(folder.state_file), card.step)
    return trainer


def _readable(validation: Dataset, card: Card) -> Dataset:
    """Validation only watches, so a damaged frame of it must not end a run hours later."""
    kept = []
    for index, sample in enumerate(validation):
        try:
            read_pixels(sample, card.recipe.nir), sample.label()
            kept.append(index)
        except DataError as error:
            print(f"Validation leaves out {sample.key}. {error}", file=sys.stderr)
    return validation[kept]
