"""A bounded sample of small tiles from the frames, on which temperatures are fitted."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baselines.stages.frame import Frame
from baselines.stages.temperature import MARGIN, with_margin
from devkit.taxonomy import IGNORE

_SIDE = 24
_MOST_VALUES = 24_000_000  # over all frames


class Tiles(NamedTuple):
    """Logits (N, K, ...) and images (N, 3, ...) with their margin, and labels without."""

    logits: Tensor
    images: Tensor
    labels: Tensor

    @classmethod
    def of(cls, frame: Frame, frames: int, rng: np.random.Generator) -> Self:
        """One of so many frames' share, at random among its tiles that have a label."""
        labels = _cut(torch.from_numpy(frame.label)[None], _SIDE, IGNORE)[:, :, 0]
        places = (labels != IGNORE).flatten(2).any(2).nonzero()
        side = _SIDE + 2 * MARGIN
        share = max(1, _MOST_VALUES // (frames * (len(frame.logits) + 3) * side**2))
        rows, columns = places[rng.permutation(len(places))[:share]].T
        logits, images = (
            _cut(with_margin(planes), side, 0)[rows, columns]
            for planes in (frame.logits, frame.image.transpose(2, 0, 1))
        )
        return cls(logits, images, labels[rows, columns])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    @property
    def inner_logits(self) -> Tensor:
        return self.logits[..., MARGIN:-MARGIN, MARGIN:-MARGIN]

    def pick(self, which: Tensor) -> Self:
        return type(self)(*(tensor[which] for tensor in self))


def _cut(planes: Tensor, side: int, fill: int) -> Tensor:
    """(rows, columns, C, side, side), filled up past the right and lower edges."""
    below, right = ((side - length) % _SIDE for length in planes.shape[1:])
    filled = functional.pad(planes, (0, right, 0, below), value=fill)
    return filled.unfold(1, side, _SIDE).unfold(2, side, _SIDE).permute(1, 2, 0, 3, 4)
