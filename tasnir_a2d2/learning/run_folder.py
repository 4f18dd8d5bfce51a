"""The folder of a training run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from baselines.card import Card
from baselines.checkpoint import MODEL_FILE, encode_checkpoint, read_card
from devkit.errors import DataError, RequestError
from devkit.writing import write_file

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
