"""Local temperature scaling (Ding et al., 2021), as a correction to one global temperature."""

import numpy as np
import torch
from torch import Tensor, nn

from baselines.stages.pipeline import Temperature
from devkit.arrays import Array, Floats32, UInt8s

MARGIN = 4  # of a 5x5 convolution with dilation 2
_LOG_REACH = 2.0  # a local temperature stays within e**2 of the global one
_RANKS = 4
_FAINTEST = 8.0  # classes less likely than e**-8 all look alike to the network


class TemperatureNetwork(nn.Module):
    """The published tree of nine convolutions, run as two: five leaves, blended by four gates."""

    overall: Tensor

    def __init__(self, classes: int, overall: float = 1) -> None:
        super().__init__()
        self.classes = classes
        self.register_buffer("overall", torch.tensor(overall, dtype=torch.float32))
        self.on_logits = nn.Conv2d(min(classes, _RANKS), 8, 5, dilation=2)
        self.on_image = nn.Conv2d(3, 1, 5, dilation=2)
        with torch.no_grad():  # zero leaves give the global temperature; random gates part them
            for leaves in (
                *self.on_image.parameters(),
                *(p[:4] for p in self.on_logits.parameters()),
            ):
                leaves.zero_()

    def forward(self, logits: Tensor, image: Tensor) -> Tensor:
        """(N, 1, H, W) temperatures, from logits and 0..255 RGB that both include the margin."""
        # By rank, not by class: how far each class can be trusted does not carry to another drive.
        ranked = (logits / self.overall).log_softmax(1).topk(self.on_logits.in_channels, 1).values
        likely = ranked.clamp_(min=-_FAINTEST).div_(_FAINTEST)
        leaves, gates = self.on_logits(likely.add_(1)).contiguous().split(4, dim=1)
        gates = gates.sigmoid()
        pairs = leaves[:, 0::2].lerp(leaves[:, 1::2], gates[:, :2])
        from_logits = pairs[:, :1].lerp(pairs[:, 1:], gates[:, 2:3])
        blend: Tensor = from_logits.lerp(self.on_image(image / 255 - 0.5), gates[:, 3:])
        return self.overall * (_LOG_REACH * (blend / _LOG_REACH).tanh()).exp()

    @torch.no_grad()
    def scaled(self, logits: Floats32, image: UInt8s, temperature: Temperature) -> Tensor:
        """(K, H, W) logits over their temperature, which is positive and so keeps their order."""
        values = torch.tensor(logits)
        if temperature == "local":
            inputs = (with_margin(planes)[None] for planes in (logits, image.transpose(2, 0, 1)))
            return values.div_(self(*inputs)[0])
        return values.div_(self.overall) if temperature == "global" else values


def with_margin(planes: Array) -> Tensor:
    """(C, H, W), mirrored at the edges."""
    return torch.from_numpy(np.pad(planes, ((0, 0), (MARGIN,) * 2, (MARGIN,) * 2), "reflect"))
