"""What happens between training steps: logs, validation and saves."""

import math
import sys
import time
from contextlib import ExitStack

import msgspec
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from baselines.card import Card
from baselines.class_presence import ClassPresence
from baselines.inference.predictor import Predictor
from baselines.metrics import Scores, summed_confusion
from baselines.training.optimizer import learning_rate
from baselines.training.trainer import Trainer
from devkit.dataset import Dataset
from devkit.errors import Error, MissingError
from devkit.writing import writing
from tasnir_a2d2.learning.run_folder import RunFolder
from tasnir_a2d2.progress import progress_bar

_LOG_EVERY = 10


class Monitor:
    """Every process validates; only the leader reports and saves.

    `validation` is this process's share of the frames, and None if the run has none.
    """

    def __init__(
        self,
        card: Card,
        trainer: Trainer,
        validation: Dataset | None,
        folder: RunFolder,
        workers: int | None,
        stack: ExitStack,
    ) -> None:
        self.card, self._trainer, self._workers = card, trainer, workers
        self._validation, self._folder, self._team = validation, folder, trainer.team
        self._losses: list[Tensor] = []
        self._start = time.monotonic()
        if self._team.leads:
            with writing(folder.logs):
                self._log = stack.enter_context(
                    SummaryWriter(folder.logs, purge_step=card.step + 1)
                )
                self._log.flush()  # its thread would otherwise write at an unknown later time
            self._advance = stack.enter_context(progress_bar("train", card.recipe.steps, card.step))

    def after_step(self, loss: Tensor) -> None:
        recipe = self.card.recipe
        self._losses.append(loss)
        validation = self._validation if self._due(recipe.validate_every) else None
        saves = validation is not None or self._due(recipe.save_every)
        if not (saves or self._due(_LOG_EVERY)):
            return
        mean_loss = self._logged_loss()
        if saves:
            miou = None if validation is None else self._validated(validation)
            self.card = msgspec.structs.replace(
                self.card, step=self._trainer.step, validation_miou=miou
            )
            if self._team.leads:
                self._save(mean_loss)

    def _due(self, every: int) -> bool:
        step = self._trainer.step
        return every > 0 and (step % every == 0 or step == self.card.recipe.steps)

    def _logged_loss(self) -> float:
        step, losses, self._losses = self._trainer.step, self._losses, []
        loss = self._team.total(torch.stack(losses).mean()).item() / self._team.size
        if not math.isfinite(loss):
            raise Error(
                f"The loss is {loss} by step {step:,}. Train anew with a lower --learning-rate."
            )
        if self._team.leads:
            self._log.add_scalar("train/loss", loss, step)
            self._log.add_scalar(
                "train/learning_rate", learning_rate(self.card.recipe, step - 1), step
            )
            self._advance(len(losses))
        return loss

    def _validated(self, frames: Dataset) -> float | None:
        team, taxonomy = self._team, self.card.taxonomy
        team.follow_leader(self._trainer.result)
        predictor = Predictor(self._trainer.result, self.card, self.card.recipe.precision)
        share = summed_confusion(predictor.pairs(frames, self._workers), len(taxonomy))
        scores = Scores(team.total(torch.from_numpy(share)).numpy(), taxonomy)
        classes = ClassPresence(taxonomy, scores.matrix.sum(1) > 0, "the selected labels of val")
        try:
            classes.require_two(taxonomy.names)
        except MissingError as error:
            self._validation = None  # the labels will be the same next time
            if team.leads:
                print(f"Training goes on without validation. {error}", file=sys.stderr)
            return None
        miou = scores.miou
        figures = {"validation/miou": miou, **{f"iou/{n}": iou for n, iou in scores.iou.items()}}
        for name, figure in figures.items():
            if team.leads and figure is not None:
                self._log.add_scalar(name, figure, self._trainer.step)
        return miou

    def _save(self, loss: float) -> None:
        card, miou = self.card, self.card.validation_miou
        self._log.flush()
        self._folder.save(card, self._trainer.result.model.state_dict(), self._trainer.state())
        score = "" if miou is None else f", validation mIoU {miou:.2f}"
        seconds = time.monotonic() - self._start
        message = f"step {card.step:,} of {card.recipe.steps:,}: loss {loss:.3f}{score}"
        print(f"{message}, {seconds:,.0f} s", file=sys.stderr)
