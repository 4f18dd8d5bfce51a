"""The PyTorch modules of inference: a network with its preprocessing, prepared for a device."""

from copy import deepcopy
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from baselines.card import Card
from baselines.models import Network
from baselines.models.layers import BatchNorm, ConvUnit
from baselines.pixels import MEAN, STD

_RESNET_PAIRS = ("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")
_PLAIN_NORMS = BatchNorm, nn.BatchNorm2d, nn.SyncBatchNorm  # timm's subclasses add an activation


class PixelNetwork(nn.Module):
    """A network that takes (1, H, W, C) float32 pixels in 0..255, and gives (1, K, H, W) logits."""

    gain: Tensor
    offset: Tensor

    def __init__(self, network: Network, card: Card) -> None:
        super().__init__()
        self.network, self._classes = network, len(card.taxonomy)
        self.channels = channels = card.recipe.in_channels
        device = next(network.parameters()).device
        self.register_buffer("gain", torch.tensor(1 / (255 * STD[:channels]), device=device))
        self.register_buffer("offset", torch.tensor((-MEAN / STD)[:channels], device=device))
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        """Normalise the pixels, and compute the logits of the main head."""
        # Whole rows are normalised, since broadcasting over three values is several times slower.
        width = image.shape[2]
        rows = image.flatten(2) * self.gain.repeat(width) + self.offset.repeat(width)
        logits: Tensor = self.network(rows.view_as(image).permute(0, 3, 1, 2))[0]
        return logits[:, : self._classes]  # a learnt background is not a class


def prepared(network: Network, dtype: torch.dtype) -> Network:
    """Copy a built-in network for inference under autocast to `dtype`. It cannot be trained."""
    network = deepcopy(network).eval().requires_grad_(False)
    on_gpu = next(network.parameters()).is_cuda
    for path, parent in list(network.named_modules()):
        _fold_norms(parent, dtype)
        in_head = "backbone" not in path
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.AdaptiveAvgPool2d) and on_gpu:
                setattr(parent, name, BinMeans(child.output_size))
            elif in_head and dtype != torch.float32 and _is_classifier(child, network.classes):
                setattr(parent, name, _InFloat32(child))
    return network.to(memory_format=torch.channels_last)


def _fold_norms(module: Any, dtype: torch.dtype) -> None:
    """Fold each batch norm of a module into its convolution, whose weights then get `dtype`."""
    pairs: Any = _RESNET_PAIRS if isinstance(module, BasicBlock | Bottleneck) else ()
    if isinstance(module, ConvUnit):
        pairs = [("conv", "norm")]
    elif type(module) is nn.Sequential:  # a ResNet's stem and shortcuts
        pairs = [("0", "1")]
    for first, second in pairs:
        conv, norm = getattr(module, first, None), getattr(module, second, None)
        if type(conv) is nn.Conv2d and type(norm) in _PLAIN_NORMS:
            setattr(module, first, fuse_conv_bn_eval(conv, norm).to(dtype))  # type: ignore[arg-type]
            setattr(module, second, nn.Identity())


def _is_classifier(layer: nn.Module, classes: int) -> bool:
    """Tell whether a layer gives the logits. A folded layer does not, and is in 16 bits by now."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.out_channels == classes and layer.weight.dtype == torch.float32


class _InFloat32(nn.Module):
    """A layer that autocast leaves in float32. In 16 bits, the logits of two classes often tie."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            result: Tensor = self.layer(features.float())
        return result


class BinMeans(nn.Module):
    """A replacement for `nn.AdaptiveAvgPool2d`, which is slow on a GPU with channels last."""

    def __init__(self, bins: Any) -> None:
        super().__init__()
        self._bins = bins

    def forward(self, features: Tensor) -> Tensor:
        """Pool (N, C, H, W) features."""
        return bin_means(features, self._bins)


def bin_means(features: Tensor, bins: Any) -> Tensor:
    """Compute `adaptive_avg_pool2d` by two matrix products, which ONNX has for any image size."""
    down, across = (bins, bins) if isinstance(bins, int) else bins
    if (down, across) == (1, 1):
        return features.mean((2, 3), keepdim=True)
    count, channels, height, width = features.shape
    rows = features.permute(0, 2, 3, 1).reshape(count, height, width * channels)
    rows = (_averaging(down, height, features) @ rows).reshape(count, -1, width, channels)
    return (_averaging(across, width, features) @ rows).permute(0, 3, 1, 2)


def _averaging(bins: int | None, length: int, like: Tensor) -> Tensor:
    """Return the (bins, length) matrix whose rows average the positions that a bin touches."""
    bins = length if bins is None else bins
    starts = torch.arange(bins, device=like.device)[:, None] * length
    positions = torch.arange(length, device=like.device) * bins
    touches = ((positions + bins > starts) & (positions < starts + length)).float()
    return (touches / touches.sum(1, keepdim=True)).to(like.dtype)
