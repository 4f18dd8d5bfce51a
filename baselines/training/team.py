"""The processes that train together under torchrun, or the one that trains alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from baselines.hardware import choose_device
from baselines.models.layers import _FEWEST_VALUES, BatchNorm


@dataclass(frozen=True)
class Team:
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
def joined_team(device_name: str | None) -> Iterator[Team]:
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # every batch has one shape
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(device)
        return
    if ours := not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()
