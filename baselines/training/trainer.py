"""One training step, and all the state that it changes.

The processes that train together under torchrun, or the one that trains alone.

Each step's batch follows from the seed and the step alone, so a run resumes exactly.

Cross-entropy, with optional class weights and a Dice term.

The optimiser and its schedule.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from baselines.hardware import autocast, choose_device, choose_dtype
from baselines.models import BUILT_IN_MODELS, Network, build_network
from baselines.models.layers import _FEWEST_VALUES, BatchNorm
from baselines.recipes import Recipe
from baselines.selection import thinned
from baselines.torch_dataset import Augmentation, TorchDataset, collate, default_workers, read_ahead
from devkit.arrays import Floats, Ints
from devkit.core.dataset import Dataset
from devkit.core.taxonomy import IGNORE
from devkit.errors import RequestError


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files."""
        return self.rank == 0

    def share_norms(self, network: nn.Module, batch_size: int) -> None:
        """Make batch norms span the whole team's batch, which PyTorch can do only on GPUs."""
        if self.size == 1 or self.device.type != "cuda":
            return
        ours = [name for name, layer in network.named_modules() if isinstance(layer, BatchNorm)]
        # PyTorch's own conversion would drop the activations of timm's norms.
        convert_sync_batchnorm(network)  # type: ignore[no-untyped-call]
        for name in ours:
            network.get_submodule(name).register_forward_pre_hook(partial(_if_enough, batch_size))

    def parallel(self, network: nn.Module, unused_parameters: bool) -> nn.Module:
        """The network, with its gradients averaged over the team."""
        if self.size == 1:
            return network
        return DistributedDataParallel(network, find_unused_parameters=unused_parameters)

    def total(self, values: Tensor) -> Tensor:
        """The sum over the team, on the CPU. Every process waits here for the others."""
        values = values.to(self.device, copy=True)
        if self.size > 1:
            distributed.all_reduce(values)
        return values.cpu()

    def follow_leader(self, network: nn.Module) -> None:
        """Take the leader's batch-norm statistics, which are the ones that are saved."""
        for buffer in network.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


def _if_enough(batch_size: int, norm: nn.Module, inputs: tuple[Tensor]) -> None:
    """`BatchNorm`'s rule for too few values, by the whole batch so that all processes agree."""
    norm.training &= batch_size * inputs[0][0, 0].numel() >= _FEWEST_VALUES


@contextmanager
def joined_team(device_name: str | None) -> Iterator[ProcessGroup]:
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # every batch has one shape
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(device)
        return
    if ours := not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()


Batch = tuple[Tensor, Tensor]
_CACHED_PIXELS = 250_000_000  # a gigabyte of 8-bit images and labels
_COUNTED_FRAMES = 400


class Batches:
    """By step, this process's part of the batch: (N, C, H, W) images and (N, H, W) uint8 ids."""

    def __init__(self, dataset: Dataset, recipe: Recipe, team: ProcessGroup) -> None:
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


_RAREST_SHARE = 1e-3  # bounds the weight of a class that is all but absent


class SegmentationLoss(nn.Module):
    """`shares` is (K,), the part of all training pixels that each class has."""

    weights: Tensor

    def __init__(self, recipe: Recipe, shares: Floats) -> None:
        super().__init__()
        weights = np.maximum(shares, _RAREST_SHARE) ** -recipe.class_balance
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.background = len(shares) - 1 if recipe.background else None
        self.dice_weight = recipe.dice_weight
        self.auxiliary_weight = recipe.auxiliary_weight

    def forward(self, heads: list[Tensor], labels: Tensor) -> Tensor:
        """Logits (N, K, H, W) of the main head and any auxiliary ones, against (N, H, W) ids."""
        if self.background is not None:
            labels = labels.masked_fill(labels == IGNORE, self.background)
        main, *auxiliary = (self._of_head(logits, labels) for logits in heads)
        return main + self.auxiliary_weight * sum(auxiliary)

    def _of_head(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A batch with no labelled pixel gives zero, where torch's mean gives NaN."""
        counted = labels != IGNORE
        ids = labels * counted
        # Class planes, not channels-last: softmax is vectorised over pixels that way.
        log_probs = logits.contiguous().log_softmax(1)
        of_truth = log_probs.gather(1, ids[:, None])[:, 0]
        weights = self.weights[ids] * counted
        loss = -(of_truth * weights).sum() / weights.sum().clamp(min=1)
        if not self.dice_weight:
            return loss
        predicted = torch.einsum(
            "nkp,np->k", log_probs.exp().flatten(2), counted.flatten(1).float()
        )
        return loss + self.dice_weight * _dice(predicted, of_truth.exp() * counted, ids, counted)


def _dice(predicted: Tensor, of_truth: Tensor, ids: Tensor, counted: Tensor) -> Tensor:
    """One minus the soft Dice score, averaged over the classes in the batch."""
    zeros = torch.zeros_like(predicted)
    hits = zeros.scatter_add(0, ids.flatten(), of_truth.flatten())
    labelled = zeros.scatter_add(0, ids.flatten(), counted.flatten().float())
    present = labelled > 0
    misses = 1 - 2 * hits / (predicted + labelled).clamp(min=1)
    return (misses * present).sum() / present.sum().clamp(min=1)


def learning_rate(recipe: Recipe, step: int) -> float:
    """The head's rate at a step counted from 0: a linear warm-up, and polynomial decay."""
    warmed = min(1.0, (step + 1) / max(recipe.warmup * recipe.steps, 1))
    return float(recipe.learning_rate * warmed * (1 - step / recipe.steps) ** recipe.decay_power)


def make_optimizer(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    """Biases and norms do not decay. The backbone is a model's `backbone` or `encoder`."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.model.named_parameters():
        if parameter.requires_grad:
            pretrained = recipe.pretrained and name.startswith(("backbone.", "encoder."))
            ratio = recipe.backbone_lr_ratio if pretrained else 1.0
            decay = recipe.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((ratio, decay), []).append(parameter)
    settings = [
        {"params": parameters, "ratio": ratio, "weight_decay": decay}
        for (ratio, decay), parameters in groups.items()
    ]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(settings, betas=(recipe.momentum, 0.999), fused=True)
    return torch.optim.SGD(settings, momentum=recipe.momentum, foreach=True)


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float, steps: int) -> None:
    """Move `average` towards `network`, faster at first so that the random start is forgotten."""
    weight = 1 - min(decay, steps / (steps + 9))
    for old, new in zip(average.state_dict().values(), network.state_dict().values(), strict=True):
        if old.is_floating_point():
            old.lerp_(new, weight)


class Trainer:
    """`result` is the network to keep: the moving average, if the recipe has one."""

    def __init__(self, recipe: Recipe, classes: int, batches: Batches, team: ProcessGroup) -> None:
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

    def train_step(self, batch: Batch) -> Tensor:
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
