"""Start a network from the weights of an earlier run, also with other classes or with NIR added."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

import msgspec
import torch
from torch import Tensor, nn

from baselines.card import Card
from baselines.checkpoint import checkpoint_file, read_checkpoint
from baselines.models import BUILT_IN_MODELS, build_network
from baselines.models.pretrained import describe_misfit
from baselines.recipes import Recipe
from devkit.errors import DataError, RequestError
from devkit.reporting import status, warn


@dataclass(frozen=True, eq=False)
class InitialRun:
    """The run that fine-tuning starts from."""

    file: Path
    card: Card
    tensors: Mapping[str, Tensor]

    @classmethod
    def read(cls, run: str | PathLike[str]) -> Self:
        """Read a run's folder or its model file. An unfinished run gives a warning."""
        file = checkpoint_file(run)
        card, tensors = read_checkpoint(file)
        if card.step < card.recipe.steps:
            warn(f"{file} is unfinished, at step {card.step:,} of {card.recipe.steps:,}.")
        return cls(file, card, {name: torch.as_tensor(value) for name, value in tensors.items()})

    def inherited_recipe(self, trust_model: bool) -> Recipe:
        """Return the run's recipe, without the fields that describe its data and its files."""
        recipe = self.card.recipe
        if recipe.model not in BUILT_IN_MODELS and not trust_model:
            raise RequestError(
                f"{self.file} holds the model {recipe.model!r} with the options "
                f"{recipe.model_options}, and fine-tuning it runs that code. If you trust it, "
                "pass --trust-model."
            )
        reset = ["taxonomy", "region", "weights", *["nir_gain_range"] * (not recipe.nir)]
        return msgspec.structs.replace(recipe, **{name: getattr(Recipe(), name) for name in reset})

    def load_into(self, model: nn.Module, card: Card, announce: bool) -> None:
        """Copy the weights into a new model.

        A class keeps its weights if the run has a class of the same name. The filters of a NIR
        channel that the run lacks start at zero, so the model at first predicts as the run did.

        Args:
            model: The bare model that `card` describes.
            card: The card of the new run.
            announce: Whether to say which classes are new.

        Raises:
            RequestError: The run has another network, or takes NIR while the new one does not.
            DataError: Its weights are not finite.
        """
        if self.card.recipe.nir and not card.recipe.nir:
            raise RequestError(f"{self.file} takes NIR, so fine-tuning it needs --nir.")
        if not all(tensor.isfinite().all() for tensor in self.tensors.values()):
            raise DataError(self.file, "holds weights that are not finite. Train it again")
        fresh, old, new = model.state_dict(), _outputs(self.card), _outputs(card)
        if misfit := describe_misfit(fresh, self.tensors):
            raise self._misfit(card.recipe, misfit)
        class_axes = _class_axes(fresh, card) if old != new else {}
        for name, target in fresh.items():
            source = self.tensors[name]
            if name in class_axes and source.shape[class_axes[name]] == len(old):
                source = _with_classes(source, target, class_axes[name], old, new)
            elif card.recipe.nir and not self.card.recipe.nir:
                source = _with_nir(source, target)
            if source.shape != target.shape:
                shapes = f"{tuple(self.tensors[name].shape)}, not {tuple(target.shape)}"
                raise self._misfit(card.recipe, f"its {name} has the shape {shapes}")
            target.copy_(source)
        if announce and (added := [name for name in card.taxonomy.names if _key(name) not in old]):
            status(f"These classes are not in {self.file}, and start untrained: {', '.join(added)}")

    def _misfit(self, recipe: Recipe, cause: str) -> RequestError:
        ours = self.card.recipe
        return RequestError(
            f"{self.file} ({ours.model} on {ours.backbone}) does not fit the new network "
            f"({recipe.model} on {recipe.backbone}): {cause}. With --init, leave out --recipe "
            "and the options that change the network."
        )


def _key(name: str) -> str:
    return name.casefold()


def _outputs(card: Card) -> list[str | None]:
    """Name the outputs of a network. None stands for a learnt background."""
    return [*map(_key, card.taxonomy.names), *[None] * card.recipe.background]


def _class_axes(tensors: Mapping[str, Tensor], card: Card) -> dict[str, int]:
    """Find the tensors, and their axes, that grow when the network gets one more class."""
    untrained = msgspec.structs.replace(card.recipe, pretrained=False)
    larger = build_network(untrained, len(card.taxonomy) + 1).model.state_dict()
    return {
        name: axis
        for name, tensor in tensors.items()
        for axis, length in enumerate(tensor.shape)
        if larger[name].shape[axis] == length + 1
    }


def _with_classes(
    source: Tensor, target: Tensor, axis: int, old: Sequence[str | None], new: Sequence[str | None]
) -> Tensor:
    """Take each class's slice from `source`, or from `target` if the class is new."""
    slices = [
        source.select(axis, old.index(name)) if name in old else target.select(axis, place)
        for place, name in enumerate(new)
    ]
    return torch.stack(slices, axis) if len({s.shape for s in slices}) == 1 else source


def _with_nir(source: Tensor, target: Tensor) -> Tensor:
    """Widen a tensor that has a slice for each input channel. Any other is returned as it is."""
    if source.ndim != target.ndim:
        return source
    for axis, lengths in enumerate(zip(source.shape, target.shape, strict=True)):
        if lengths == (3, 4):
            # Filters have the input channel second. Other tensors, such as a normalisation's,
            # keep the value that the new model gave to NIR.
            nir = target.narrow(axis, 3, 1)
            is_filter = axis == 1 and source.shape[0] > 1
            extra = torch.zeros_like(source.narrow(axis, 0, 1)) if is_filter else nir
            fits = extra.shape == source.narrow(axis, 0, 1).shape
            return torch.cat([source, extra], axis) if fits else source
    return source
