"""One training step and its parts: the process group, the batches, the loss and the optimiser.

Each step follows from the seed and the step number alone, so a run resumes exactly.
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

from baselines.augmentation import Augmentation
from baselines.card import Card
from baselines.hardware import autocast, choose_device, choose_dtype, default_workers, read_ahead
from baselines.models import BUILT_IN_MODELS, Network, build_network
from baselines.models.backbones import PAPER_RESNETS
from baselines.models.layers import MIN_NORM_VALUES, BatchNorm
from baselines.recipes import Recipe
from baselines.selection import evenly_spaced
from baselines.torch_dataset import TorchDataset, collate
from baselines.training.fine_tuning import InitialRun
from devkit.arrays import Floats, Ints
from devkit.core.dataset import Dataset
from devkit.core.taxonomy import IGNORE
from devkit.errors import RequestError

Batch = tuple[Tensor, Tensor]
"""Normalised (N, C, H, W) images, and their (N, H, W) uint8 class ids."""
_CACHED_PIXELS = 250_000_000  # a gigabyte of 8-bit images and labels
_COUNTED_FRAMES = 400  # the class weights come from at most this many labels
_RAREST_SHARE = 1e-3  # limits the weight of a class that is almost absent


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train together under torchrun, or the one process that trains alone."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the files and the messages."""
        return self.rank == 0

    def sync_batch_norms(self, network: nn.Module, batch_size: int) -> None:
        """Make the batch norms span the batch of all processes. PyTorch does that only on GPUs."""
        if self.size == 1 or self.device.type != "cuda":
            return
        names = [name for name, layer in network.named_modules() if isinstance(layer, BatchNorm)]
        # PyTorch's own conversion would drop the activations of timm's norms.
        convert_sync_batchnorm(network)  # type: ignore[no-untyped-call]
        for name in names:
            network.get_submodule(name).register_forward_pre_hook(partial(_check_size, batch_size))

    def parallel(self, network: nn.Module, unused_parameters: bool) -> nn.Module:
        """Wrap the network so that its gradients are averaged over all processes."""
        if self.size == 1:
            return network
        return DistributedDataParallel(network, find_unused_parameters=unused_parameters)

    def sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over all processes into a CPU tensor. Every process must call this."""
        values = values.to(self.device, copy=True)
        if self.size > 1:
            distributed.all_reduce(values)
        return values.cpu()

    def broadcast_buffers(self, network: nn.Module) -> None:
        """Give every process the batch-norm statistics of rank 0, which are the saved ones."""
        for buffer in network.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


def _check_size(batch_size: int, norm: nn.Module, inputs: tuple[Tensor]) -> None:
    """Apply `BatchNorm`'s rule for small inputs to the whole batch, so that all ranks agree."""
    norm.training &= batch_size * inputs[0][0, 0].numel() >= MIN_NORM_VALUES


@contextmanager
def join_group(device_name: str | None) -> Iterator[ProcessGroup]:
    """Choose the device, and join the other processes if torchrun started any."""
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # all batches have the same shape
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(device)
        return
    if started_here := not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if started_here:
            distributed.destroy_process_group()


class Batches:
    """This process's part of each training batch."""

    def __init__(self, dataset: Dataset, recipe: Recipe, group: ProcessGroup) -> None:
        if recipe.batch_size < group.size:
            raise RequestError(f"{group.size} processes need a batch_size of {group.size} or more.")
        width, height = dataset[0].size
        small = len(dataset) * width * height <= _CACHED_PIXELS
        augment = Augmentation.of(recipe, (width, height))
        self._items = TorchDataset(dataset, augment, nir=recipe.nir, cache=small)
        self._recipe, self._group = recipe, group

    def at(self, step: int) -> Batch:
        """Load the batch of a step, counted from 0."""
        size = self._recipe.batch_size
        places = range(step * size, (step + 1) * size)[self._group.rank :: self._group.size]
        batch = collate([self._item(place) for place in places])
        return batch["image"].contiguous(memory_format=torch.channels_last), batch["label"].byte()

    def from_step(self, first: int, workers: int | None = None) -> Iterator[Batch]:
        """Iterate over the batches from step `first` to the end, loaded by `workers` processes."""
        device = self._group.device
        workers = default_workers(device) if workers is None else workers
        return read_ahead(self.at, range(first, self._recipe.steps), device, workers)

    def class_shares(self) -> Floats:
        """Estimate the (256,) share of the pixels that each id has, from evenly spaced frames."""
        dataset = self._items.dataset
        counted = np.isin(dataset.rows, evenly_spaced(dataset, _COUNTED_FRAMES).rows)
        labels = (self._items.whole_label(int(index))[::4, ::4] for index in counted.nonzero()[0])
        counts = np.sum([np.bincount(label.ravel(), minlength=256) for label in labels], axis=0)
        return np.asarray(counts / counts.sum())

    def _item(self, place: int) -> dict[str, object]:
        epoch, index = divmod(place, len(self._items))
        order = _epoch_order(self._recipe.seed, epoch, len(self._items))
        random = np.random.default_rng([self._recipe.seed, 1, place])
        return self._items.item(int(order[index]), random)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, frames: int) -> Ints:
    return np.random.default_rng([seed, 0, epoch]).permutation(frames)


class SegmentationLoss(nn.Module):
    """Cross-entropy with optional class weights and an optional Dice term.

    Args:
        recipe: The settings of the loss.
        shares: The (K,) share of all training pixels that each class has.
    """

    weights: Tensor

    def __init__(self, recipe: Recipe, shares: Floats) -> None:
        super().__init__()
        weights = np.maximum(shares, _RAREST_SHARE) ** -recipe.class_balance
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))
        self.background = len(shares) - 1 if recipe.background else None
        self.dice_weight = recipe.dice_weight
        self.auxiliary_weight = recipe.auxiliary_weight

    def forward(self, heads: list[Tensor], labels: Tensor) -> Tensor:
        """Compute the loss from the (N, K, H, W) logits of each head and the (N, H, W) labels."""
        if self.background is not None:
            labels = labels.masked_fill(labels == IGNORE, self.background)
        main, *auxiliary = (self._head_loss(logits, labels) for logits in heads)
        return main + self.auxiliary_weight * sum(auxiliary)

    def _head_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute one head's loss. Without labelled pixels it is 0, where torch's mean is NaN."""
        counted = labels != IGNORE
        ids = labels * counted
        # With one plane for each class, the softmax is vectorised over the pixels.
        log_probs = logits.contiguous().log_softmax(1)
        true_class = log_probs.gather(1, ids[:, None])[:, 0]
        weights = self.weights[ids] * counted
        loss = -(true_class * weights).sum() / weights.sum().clamp(min=1)
        if not self.dice_weight:
            return loss
        probs = log_probs.exp().flatten(2)
        predicted = torch.einsum("nkp,np->k", probs, counted.flatten(1).float())
        return loss + self.dice_weight * _dice(predicted, true_class.exp() * counted, ids, counted)


def _dice(predicted: Tensor, true_class: Tensor, ids: Tensor, counted: Tensor) -> Tensor:
    """Compute one minus the soft Dice score, averaged over the classes in the batch."""
    zeros = torch.zeros_like(predicted)
    hits = zeros.scatter_add(0, ids.flatten(), true_class.flatten())
    labelled = zeros.scatter_add(0, ids.flatten(), counted.flatten().float())
    present = labelled > 0
    misses = 1 - 2 * hits / (predicted + labelled).clamp(min=1)
    return (misses * present).sum() / present.sum().clamp(min=1)


def learning_rate(recipe: Recipe, step: int) -> float:
    """Compute the head's rate at a step counted from 0, with warm-up and polynomial decay."""
    warmed = min(1.0, (step + 1) / max(recipe.warmup * recipe.steps, 1))
    return float(recipe.learning_rate * warmed * (1 - step / recipe.steps) ** recipe.decay_power)


def _make_optimizer(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    """Build the optimiser. Parameters under `backbone` or `encoder` get the backbone's rate."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.model.named_parameters():
        if parameter.requires_grad:
            pretrained = recipe.pretrained and name.startswith(("backbone.", "encoder."))
            pretrained &= recipe.model not in BUILT_IN_MODELS or "backbone.detail." not in name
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
def _update_average(average: nn.Module, network: nn.Module, decay: float, steps: int) -> None:
    """Move the exponential moving average of the weights towards the network."""
    # The average moves faster at first, so that it forgets the random start.
    weight = 1 - min(decay, steps / (steps + 9))
    for old, new in zip(average.state_dict().values(), network.state_dict().values(), strict=True):
        if old.is_floating_point():
            old.lerp_(new, weight)


class Trainer:
    """A network in training, with its optimiser and its loss.

    Args:
        card: The recipe and the classes. If its step is above 0, `restore` must give the weights.
        batches: The training data.
        group: The processes that train together.
        init: The run whose weights to start from, if any.

    Attributes:
        network: The network that the optimiser changes.
        result: The network to save, which is the moving average if the recipe has one.
        step: The number of finished steps.
    """

    def __init__(
        self, card: Card, batches: Batches, group: ProcessGroup, init: InitialRun | None = None
    ) -> None:
        recipe, classes = card.recipe, len(card.taxonomy)
        self.recipe, self.group, self.step = recipe, group, 0
        torch.manual_seed(recipe.seed)
        self.network = build_network(recipe, classes, load_backbone=not (card.step or init))
        if init and not card.step:
            init.load_into(self.network.model, card, announce=group.is_main)
        self.network.to(group.device)
        group.sync_batch_norms(self.network, recipe.batch_size)
        self.network.to(memory_format=torch.channels_last)
        self.result = deepcopy(self.network) if recipe.ema_decay else self.network
        all_used = recipe.model in BUILT_IN_MODELS and recipe.backbone in PAPER_RESNETS
        self._parallel = group.parallel(self.network, unused_parameters=not all_used)
        self._optimizer = _make_optimizer(self.network, recipe)
        self._dtype = choose_dtype(group.device, recipe.precision)
        self._scaler = torch.GradScaler(group.device.type, enabled=self._dtype == torch.float16)
        shares = batches.class_shares() if recipe.class_balance else np.ones(256)
        outputs = [*range(classes), *[IGNORE] * recipe.background]
        self._loss = SegmentationLoss(recipe, shares[outputs]).to(group.device)

    def train_step(self, batch: Batch) -> Tensor:
        """Take one optimiser step on a batch, and return its loss."""
        images, labels = (tensor.to(self.group.device, non_blocking=True) for tensor in batch)
        self._begin_step()
        with autocast(self.group.device, self._dtype):
            heads = self._parallel(images)
        loss: Tensor = self._loss(heads, labels.long())
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.step += 1
        if self.recipe.ema_decay:
            _update_average(self.result, self.network, self.recipe.ema_decay, self.step)
        return loss.detach()  # it stays on the device, so that the CPU need not wait for a GPU

    def state(self) -> dict[str, Tensor]:
        """Return all tensors that are needed to resume training, by name."""
        parts = {"network": self.network.state_dict(), "scaler": self._scaler.state_dict()}
        parts |= {"average": self.result.state_dict()} if self.recipe.ema_decay else {}
        parts |= {f"optimizer{n}": v for n, v in self._optimizer.state_dict()["state"].items()}
        return {
            f"{part}/{name}": torch.as_tensor(value)
            for part, values in parts.items()
            for name, value in values.items()
        }

    def restore(self, state: Mapping[str, Tensor], step: int) -> None:
        """Continue from the tensors that `state` returned after `step` steps."""

        def part(prefix: str) -> dict[str, Tensor]:
            pairs = ((key.partition("/"), value) for key, value in state.items())
            return {name: value for (first, _, name), value in pairs if first == prefix}

        self.step = step
        self.network.load_state_dict(part("network"))
        self.result.load_state_dict(part("average") or part("network"))
        if scaler := part("scaler"):
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
        parameters = [p for each in self._optimizer.param_groups for p in each["params"]]
        moments = {n: _in_layout_of(p, part(f"optimizer{n}")) for n, p in enumerate(parameters)}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": moments})

    def _begin_step(self) -> None:
        # Seeding each step makes the dropout repeat exactly when a run resumes.
        place = self.recipe.seed, self.step, self.group.rank
        torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))
        self._parallel.train()
        self._optimizer.zero_grad()
        for settings in self._optimizer.param_groups:
            settings["lr"] = settings["ratio"] * learning_rate(self.recipe, self.step)


def _in_layout_of(parameter: Tensor, moments: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy optimiser moments into their parameter's memory layout, as fused optimisers need."""
    return {
        name: torch.empty_like(parameter).copy_(moment) if moment.ndim else moment.clone()
        for name, moment in moments.items()
    }
