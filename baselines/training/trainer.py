"""One training step, and all the state that it changes."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from baselines.hardware import autocast, choose_dtype
from baselines.models import BUILT_IN_MODELS, build_network
from baselines.recipes import Recipe
from baselines.training.batches import Batch, Batches
from baselines.training.losses import SegmentationLoss
from baselines.training.optimizer import learning_rate, make_optimizer, update_average
from baselines.training.team import Team
from devkit.taxonomy import IGNORE


class Trainer:
    """`result` is the network to keep: the moving average, if the recipe has one."""

    def __init__(self, recipe: Recipe, classes: int, batches: Batches, team: Team) -> None:
        self.recipe, self.team, self.step = recipe, team, 0
        torch.manual_seed(recipe.seed)
        self.network = build_network(recipe, classes).to(team.device)
        team.share_norms(self.network, recipe.batch_size)
        self.network.to(memory_format=torch.channels_last)
        self.result = deepcopy(self.network) if recipe.ema_decay else self.network
        self._parallel = team.parallel(self.network, recipe.model not in BUILT_IN_MODELS)
        self._optimizer = make_optimizer(self.network, recipe)
        self._dtype = choose_dtype(team.device, recipe.precision)
        self._scaler = torch.GradScaler(team.device.type, enabled=self._dtype == torch.float16)
        shares = batches.class_shares() if recipe.class_balance else np.ones(256)
        outputs = [*range(classes), *[IGNORE] * recipe.background]
        self._loss = SegmentationLoss(recipe, shares[outputs]).to(team.device)

    def learn(self, batch: Batch) -> Tensor:
        """Take one step. The loss stays on the device, so that a GPU need not be waited for."""
        images, labels = (tensor.to(self.team.device, non_blocking=True) for tensor in batch)
        self._begin_step()
        with autocast(self.team.device, self._dtype):
            heads = self._parallel(images)
        loss: Tensor = self._loss(heads, labels.long())
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.step += 1
        if self.recipe.ema_decay:
            update_average(self.result, self.network, self.recipe.ema_decay, self.step)
        return loss.detach()

    def state(self) -> dict[str, Tensor]:
        parts = {"network": self.network.state_dict(), "scaler": self._scaler.state_dict()}
        parts |= {"average": self.result.state_dict()} if self.recipe.ema_decay else {}
        parts |= {f"optimizer{n}": v for n, v in self._optimizer.state_dict()["state"].items()}
        return {
            f"{part}/{name}": torch.as_tensor(value)
            for part, values in parts.items()
            for name, value in values.items()
        }

    def restore(self, state: Mapping[str, Tensor], step: int) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            pairs = ((key.partition("/"), value) for key, value in state.items())
            return {name: value for (first, _, name), value in pairs if first == prefix}

        self.step = step
        self.network.load_state_dict(part("network"))
        self.result.load_state_dict(part("average") or part("network"))
        if scaler := part("scaler"):
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        moments = {n: _laid_out_like(p, part(f"optimizer{n}")) for n, p in enumerate(parameters)}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": moments})

    def _begin_step(self) -> None:
        # Dropout too then depends on the step alone.
        place = self.recipe.seed, self.step, self.team.rank
        torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))
        self._parallel.train()
        self._optimizer.zero_grad()
        for group in self._optimizer.param_groups:
            group["lr"] = group["ratio"] * learning_rate(self.recipe, self.step)


def _laid_out_like(parameter: Tensor, moments: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fused optimisers walk a parameter and its moments in memory order, which must agree."""
    return {
        name: torch.empty_like(parameter).copy_(moment) if moment.ndim else moment.clone()
        for name, moment in moments.items()
    }
