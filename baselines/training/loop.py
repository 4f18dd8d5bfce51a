"""The training loop, with its run folder, logs, validation and saves."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from baselines.card import Card
from baselines.checkpoint import MODEL_FILE, encode_checkpoint, read_checkpoint
from baselines.inference.predictor import Predictor
from baselines.pixels import read_pixels
from baselines.selection import ClassPresence
from baselines.training.fine_tuning import InitialRun
from baselines.training.trainer import Batches, ProcessGroup, Trainer, join_group, learning_rate
from devkit.core.dataset import Dataset
from devkit.errors import DataError, Error, MissingError, RequestError, reading
from devkit.metrics.masks import Scores, summed_confusion
from devkit.reporting import progress_bar, status, warn
from devkit.writing import exclusive, write_file, writing

_CARD_FILE = "run.json"
# A run can be resumed although these fields of its card or recipe differ.
_MAY_CHANGE = "step", "validation_miou", "validate_every", "validation_frames", "save_every"
_LOG_EVERY = 10


class RunFolder:
    """The folder of a training run, with its model, its state for resuming and its logs."""

    def __init__(self, root: Path) -> None:
        self.root, self.logs = root, root / "logs"
        self.model_file, self.state_file = root / MODEL_FILE, root / "resume.safetensors"

    def is_finished(self) -> bool:
        """Tell whether the folder holds an intact model of a run's last step."""
        saved = self._model_card()
        return saved is not None and saved.step == saved.recipe.steps

    def saved_card(self) -> Card | None:
        """Read the card of the last save, or return None if the folder holds no run."""
        if not (self.model_file.exists() or self.state_file.exists()):
            return None
        # Resuming needs the state alone, and its next save replaces a damaged model.
        resumes = self.state_file.exists() and not self.is_finished()
        return read_checkpoint(self.state_file if resumes else self.model_file)[0]

    def resume(self, card: Card) -> Card:
        """Return the card with the step of the last save. Another run in the folder is an error."""
        if (earlier := self.saved_card()) is None:
            self._require_empty()
            return card
        if (
            earlier.format_version < card.format_version
        ):  # the card then applies that version's rules
            card = msgspec.structs.replace(card, format_version=earlier.format_version)
        self._require_same_run(earlier, card)
        if earlier.step == card.recipe.steps:
            return earlier
        if not self.state_file.exists():
            raise DataError(self.state_file, "is missing, so this run cannot be resumed")
        return msgspec.structs.replace(card, step=earlier.step)

    def save(self, card: Card, model: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        """Save the run, in an order that lets it resume after being killed at any point."""
        if earlier := self._model_card():  # another run may have replaced the folder and its lock
            self._require_same_run(earlier, card)
        finished = card.step == card.recipe.steps
        if not finished:
            write_file(self.state_file, encode_checkpoint(state, card))
        write_file(self.root / _CARD_FILE, msgspec.json.format(msgspec.json.encode(card), indent=1))
        write_file(self.model_file, encode_checkpoint(model, card))
        if finished:
            self.state_file.unlink(missing_ok=True)

    def _model_card(self) -> Card | None:
        """Read the card of the saved model, or return None if that is missing or damaged."""
        with suppress(DataError):
            return read_checkpoint(self.model_file)[0]
        return None

    def _require_same_run(self, earlier: Card, card: Card) -> None:
        if changed := _differences(earlier, card):
            raise RequestError(
                f"{self.root} holds a run with other settings or data ({', '.join(changed)}; "
                f"see its {_CARD_FILE}). Choose a new folder, or delete this one."
            )

    def _require_empty(self) -> None:
        ours = {self.logs.name, _CARD_FILE} if self.logs.is_dir() else set()
        if others := {path.name for path in self.root.glob("[!.]*")} - ours:
            raise RequestError(
                f"{self.root} holds files that are not part of a run, such as {min(others)}. "
                "Choose a new or empty folder."
            )


def _differences(earlier: Card, card: Card) -> list[str]:
    """List the fields in which two cards describe different runs."""

    def settings(of: Card) -> dict[str, Any]:
        plain = msgspec.json.decode(msgspec.json.encode(of))
        return {**plain.pop("recipe"), **plain, **dict.fromkeys(_MAY_CHANGE)}

    old, new = settings(earlier), settings(card)
    return [name for name in new if old[name] != new[name]]


class _Monitor:
    """The work between training steps. Every process validates, and rank 0 logs and saves.

    `validation` is this process's share of the validation frames, or None if the run has none.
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
        self._validation, self._folder, self._group = validation, folder, trainer.group
        self._losses: list[Tensor] = []
        self._start = time.monotonic()
        if self._group.is_main:
            with writing(folder.logs):
                self._log = SummaryWriter(folder.logs, purge_step=card.step + 1)
                stack.enter_context(self._log)
                self._log.flush()  # its thread would otherwise write at an unknown later time
            self._advance = stack.enter_context(progress_bar("train", card.recipe.steps, card.step))

    def after_step(self, loss: Tensor) -> None:
        """Record a step's loss, and then log, validate and save if they are due."""
        recipe = self.card.recipe
        self._losses.append(loss)
        validation = self._validation if self._due(recipe.validate_every) else None
        saves = validation is not None or self._due(recipe.save_every)
        if not (saves or self._due(_LOG_EVERY)):
            return
        mean_loss = self._log_loss()
        if saves:
            miou = None if validation is None else self._validate(validation)
            step = self._trainer.step
            self.card = msgspec.structs.replace(self.card, step=step, validation_miou=miou)
            if self._group.is_main:
                self._save(mean_loss)

    def _due(self, every: int) -> bool:
        step = self._trainer.step
        return every > 0 and (step % every == 0 or step == self.card.recipe.steps)

    def _log_loss(self) -> float:
        """Log and return the mean loss since the last call, which must be finite."""
        step, losses, self._losses = self._trainer.step, self._losses, []
        loss = self._group.sum(torch.stack(losses).mean()).item() / self._group.size
        if not math.isfinite(loss):
            raise Error(
                f"The loss is {loss} by step {step:,}. Train again with a lower --learning-rate."
            )
        if self._group.is_main:
            rate = learning_rate(self.card.recipe, step - 1)
            self._log.add_scalar("train/loss", loss, step)
            self._log.add_scalar("train/learning_rate", rate, step)
            self._advance(len(losses))
        return loss

    def _validate(self, frames: Dataset) -> float | None:
        """Log the validation scores and return the mIoU, or None if the labels show one class."""
        group, taxonomy = self._group, self.card.taxonomy
        group.broadcast_buffers(self._trainer.result)
        predictor = Predictor(self._trainer.result, self.card)
        share = summed_confusion(predictor.pairs(frames, self._workers), len(taxonomy))
        scores = Scores(group.sum(torch.from_numpy(share)).numpy(), taxonomy)
        try:
            ClassPresence.of_scores(scores, "val").require_two(taxonomy.names)
        except MissingError as error:
            self._validation = None  # the labels will be the same next time
            if group.is_main:
                warn(f"Training continues without validation. {error}")
            return None
        miou = scores.miou
        figures = {"validation/miou": miou, **{f"iou/{n}": iou for n, iou in scores.iou.items()}}
        for name, figure in figures.items():
            if group.is_main and figure is not None:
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
    init: InitialRun | None = None,
) -> Card:
    """Train a network, starting from the last save in its folder if there is one.

    Args:
        card: The recipe and the description of the data.
        frames: The training frames.
        validation: The validation frames, which may be empty.
        out: The run's folder.
        device: The name of the device, or None to choose one.
        workers: The number of loader processes, or None to choose it.
        announce: A function that rank 0 calls before training, if any steps are left.
        init: The run whose weights to start from, if any.

    Returns:
        The card of the finished run.

    Raises:
        Error: The machines do not share the folder, or the loss is not finite.
    """
    folder = RunFolder(out)
    with join_group(device) as group, ExitStack() as stack:
        _lock(folder, group, stack)
        card = folder.resume(card)
        if group.sum(torch.tensor(card.step)) != card.step * group.size:
            raise Error(f"{out} differs between the machines. To resume, they must share it.")
        if card.step == card.recipe.steps:
            return card
        if group.is_main and announce:
            announce()
        classes = ClassPresence.search(frames, card.split)
        (classes.report if group.is_main else classes.require_two)(card.taxonomy.names)
        batches = Batches(frames, card.recipe, group)
        trainer = Trainer(card, batches, group, init)
        if card.step:
            with reading(folder.state_file, "this run's state"):
                trainer.restore(read_checkpoint(folder.state_file)[1], card.step)
        share = _readable(validation[group.rank :: group.size], card) if validation else None
        monitor = _Monitor(card, trainer, share, folder, workers, stack)
        for batch in batches.from_step(card.step, workers):
            monitor.after_step(trainer.train_step(batch))
        return monitor.card


def _lock(folder: RunFolder, group: ProcessGroup, stack: ExitStack) -> None:
    """Let rank 0 lock the folder for all ranks. If it cannot, all of them raise an error."""
    refusal = None
    if group.is_main and not folder.is_finished():  # a finished run may be read-only
        try:
            stack.enter_context(exclusive(folder.root))
        except Error as error:
            refusal = error
    if group.sum(torch.tensor(int(refusal is not None))):
        raise refusal or RequestError(f"{folder.root} cannot be locked. Rank 0 says why.")


def _readable(validation: Dataset, card: Card) -> Dataset:
    """Leave out damaged validation frames, so that they cannot stop the run hours later."""
    kept = []
    for index, sample in enumerate(validation):
        try:
            read_pixels(sample, card.recipe.nir), sample.label()
            kept.append(index)
        except DataError as error:
            warn(f"Validation leaves out {sample.key}. {error}")
    return validation[kept]
