"""The folder of a training run.

What happens between training steps: logs, validation and saves.

The training loop.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from baselines.card import Card
from baselines.checkpoint import MODEL_FILE, encode_checkpoint, read_card, read_tensors
from baselines.inference.predictor import Predictor
from baselines.selection import ClassPresence
from baselines.torch_dataset import read_pixels
from baselines.training.trainer import Batches, ProcessGroup, Trainer, joined_team, learning_rate
from devkit.core.dataset import Dataset
from devkit.errors import DataError, Error, MissingError, RequestError, reading
from devkit.metrics.masks import Scores, summed_confusion
from devkit.reporting import progress_bar, status, warn
from devkit.writing import exclusive, write_file, writing

_STATE_FILE, _CARD_FILE, _LOGS = "resume.safetensors", "run.json", "logs"
_FREE_TO_CHANGE = "step", "validation_miou", "validate_every", "validation_frames", "save_every"


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def state_file(self) -> Path:
        return self.root / _STATE_FILE

    @property
    def model_file(self) -> Path:
        return self.root / MODEL_FILE

    @property
    def logs(self) -> Path:
        return self.root / _LOGS

    def is_finished(self) -> bool:
        """Whether the folder holds an intact model of a run's last step."""
        saved = self._model_card()
        return saved is not None and saved.step == saved.recipe.steps

    def saved_card(self) -> Card | None:
        """The card of the last save, or None if the folder holds no run."""
        if not (self.model_file.exists() or self.state_file.exists()):
            return None
        # Resuming needs the state alone, and its next save replaces a damaged model.
        resumes = self.state_file.exists() and not self.is_finished()
        return read_card(self.state_file if resumes else self.model_file)

    def progress(self, card: Card) -> Card:
        """How far this same run has come here. Anything else in the folder is an error."""
        if (earlier := self.saved_card()) is None:
            self._require_empty()
            return card
        self._require_same_run(earlier, card)
        if earlier.step == card.recipe.steps:
            return earlier
        if not self.state_file.exists():
            raise DataError(self.state_file, "is missing, so this run cannot be resumed")
        return msgspec.structs.replace(card, step=earlier.step)

    def save(self, card: Card, model: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        """In an order that leaves a run to resume wherever it is killed."""
        if earlier := self._model_card():  # deleting the folder lets another run past the lock
            self._require_same_run(earlier, card)
        finished = card.step == card.recipe.steps
        if not finished:
            write_file(self.state_file, encode_checkpoint(state, card))
        write_file(self.root / _CARD_FILE, msgspec.json.format(msgspec.json.encode(card), indent=1))
        write_file(self.model_file, encode_checkpoint(model, card))
        if finished:
            self.state_file.unlink(missing_ok=True)

    def _model_card(self) -> Card | None:
        """The card of the saved model, or None if that is missing or damaged."""
        with suppress(DataError):
            return read_card(self.model_file)
        return None

    def _require_same_run(self, earlier: Card, card: Card) -> None:
        if changed := _differences(earlier, card):
            raise RequestError(
                f"{self.root} holds a run with other settings or data ({', '.join(changed)}; "
                f"see its {_CARD_FILE}). Choose a new folder, or delete this one."
            )

    def _require_empty(self) -> None:
        ours = {_LOGS, _CARD_FILE} if self.logs.is_dir() else set()
        if others := {path.name for path in self.root.glob("[!.]*")} - ours:
            raise RequestError(
                f"{self.root} holds files that are no part of a run, such as {min(others)}. "
                "Choose a new or empty folder."
            )


def _differences(earlier: Card, card: Card) -> list[str]:
    def settings(of: Card) -> dict[str, Any]:
        plain = msgspec.json.decode(msgspec.json.encode(of))
        return {**plain.pop("recipe"), **plain, **dict.fromkeys(_FREE_TO_CHANGE)}

    old, new = settings(earlier), settings(card)
    return [name for name in new if old[name] != new[name]]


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
                warn(f"Training goes on without validation. {error}")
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
        status(f"{message}, {seconds:,.0f} s")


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
            monitor.after_step(trainer.train_step(batch))
        return monitor.card


def _lock(folder: RunFolder, team: ProcessGroup, stack: ExitStack) -> None:
    """The leader locks the folder for all ranks. If it is refused, all of them stop."""
    refusal = None
    if team.leads and not folder.is_finished():  # a finished run may be read-only
        try:
            stack.enter_context(exclusive(folder.root))
        except Error as error:
            refusal = error
    if team.total(torch.tensor(int(refusal is not None))):
        raise refusal or RequestError(f"{folder.root} was refused. Rank 0 prints the cause.")


def _trainer(card: Card, batches: Batches, team: ProcessGroup, folder: RunFolder) -> Trainer:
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
            warn(f"Validation leaves out {sample.key}. {error}")
    return validation[kept]
