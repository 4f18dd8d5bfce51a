"""Rewrite a built-in network for inference: the same function in fewer, larger operations."""

from copy import deepcopy
from functools import cached_property
from typing import Any, cast

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from baselines.inference.convolution import Convolution
from baselines.inference.pooling import BinMeans
from baselines.inference.winograd import Winograd
from baselines.models import Network
from baselines.models.backbone import Backbone
from baselines.models.layers import ConvUnit


def fused(network: Network, dtype: torch.dtype) -> Network:
    """A copy that computes in `dtype` on the network's device, and can no longer learn."""
    network = deepcopy(network).eval().requires_grad_(False)
    _rewrite(network, dtype, on_gpu=next(network.parameters()).is_cuda)
    return network


def _rewrite(module: Any, dtype: torch.dtype, on_gpu: bool) -> None:
    if isinstance(module, Backbone):
        conv, norm, _, pool = module.stem
        module.stem = nn.Sequential(FusedConv(conv, norm, dtype), pool)
    for name, child in module.named_children():
        if isinstance(child, ConvUnit):
            setattr(module, name, FusedConv(child.conv, child.norm, dtype))
        elif isinstance(child, BasicBlock | Bottleneck):
            setattr(module, name, FusedBlock(child, dtype))
        elif isinstance(child, nn.Conv2d):  # a classifier: 16-bit logits would tie too often
            setattr(module, name, FusedConv(child, None, torch.float32, relu=False))
        elif isinstance(child, nn.AdaptiveAvgPool2d) and on_gpu:
            setattr(module, name, BinMeans(cast(int, child.output_size)))
        else:
            _rewrite(child, dtype, on_gpu)


class FusedConv(nn.Module):
    """Convolution, batch norm, shortcut and ReLU, by the cheapest method for each input."""

    def __init__(self, conv: Any, norm: Any, dtype: torch.dtype, relu: bool = True) -> None:
        super().__init__()
        folded = conv if norm is None else fuse_conv_bn_eval(conv, norm)
        self._weight: Tensor = folded.weight.detach().to(dtype)
        self._bias: Tensor = folded.bias.detach().to(dtype)
        self._layout = conv.padding, conv.stride, conv.dilation, conv.groups
        self._dilation: int = conv.dilation[0]
        self._relu = relu
        plain_3x3 = (conv.kernel_size, conv.stride, conv.groups) == ((3, 3), (1, 1), 1)
        self.may_use_winograd: bool = plain_3x3 and dtype == torch.float32 and conv.weight.is_cpu

    def forward(self, features: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if self.may_use_winograd and Winograd.pays(self._weight, self._dilation, features):
            return self._winograd(features, self._relu, shortcut)
        return self._direct(features, self._relu, shortcut)

    @cached_property
    def _direct(self) -> Convolution:
        return Convolution(self._weight, self._bias, *self._layout)

    @cached_property
    def _winograd(self) -> Winograd:
        return Winograd(self._weight, self._bias, self._dilation)


class FusedBlock(nn.Module):
    """A residual block. It may overwrite its input, unless it starts a later stage."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()
        pairs = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
        pairs += [(block.conv3, block.bn3)] if isinstance(block, Bottleneck) else []
        *inner, last = (FusedConv(conv, norm, dtype) for conv, norm in pairs)
        self.inner, self.last = nn.Sequential(*inner), last
        self.shortcut: nn.Module = nn.Identity()
        if block.downsample is not None:
            conv, norm = block.downsample
            self.shortcut = FusedConv(conv, norm, dtype, relu=False)

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.last(self.inner(features), self.shortcut(features))
        return result
